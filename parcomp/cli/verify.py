"""`parcomp verify`."""

from __future__ import annotations

import argparse
import json
import sys

from parcomp.cli import flags
from parcomp.cli.shell import ArgumentParser, complain
from parcomp.engines.inputs import read_arrays


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--inputs", metavar="IN.npz", help="what is left out is drawn at random")
    flags.add_engine(parser)
    flags.add_model(parser)


def run(args: argparse.Namespace) -> int:
    arrays = read_arrays(args.inputs) if args.inputs else None
    program = flags.compiled(args, keep_source=True)
    verdict = program.verify(arrays, args.engine, args.seed)
    if args.json:
        # JSON has no infinity.
        finite = verdict._replace(max_error=min(verdict.max_error, sys.float_info.max))
        print(json.dumps(finite._asdict() | {"engine": args.engine, "devices": program.devices}))
    elif verdict.ok:
        print(f"ok: {verdict.message}")
    if not verdict.ok:
        complain(f"{args.model}: mismatch: {verdict.message}")
    return int(not verdict.ok)
