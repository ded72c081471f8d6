"""`parcomp import`."""

from __future__ import annotations

import argparse

from parcomp.api.loading import load
from parcomp.cli import flags
from parcomp.cli.shell import write_output
from parcomp.ir.printer import to_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=flags.MODEL_HELP)
    flags.add_sizes(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="by default standard output")
    parser.add_argument("--locations", action="store_true", help="keep each op's source line")


def run(args: argparse.Namespace) -> int:
    module = load(args.model, batch=args.batch, seq=args.seq)
    write_output(args.output, to_text(module, locations=args.locations))
    return 0
