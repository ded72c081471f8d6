"""`parcomp explain`."""

from __future__ import annotations

import argparse
import json

from parcomp.cli import flags
from parcomp.cli.shell import ArgumentParser
from parcomp.report.text import alternatives_text

_SHOWN = 12


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("op", help="its name, as parcomp plan prints it")
    parser.add_argument("--all", action="store_true", help=f"list more than the best {_SHOWN}")


def run(args: argparse.Namespace) -> int:
    plan = flags.compiled(args).plan
    alternatives = plan.explain(args.op)
    if args.json:
        entries = [
            alternative._asdict() | {"layouts": list(map(str, alternative.layouts))}
            for alternative in alternatives
        ]
        print(json.dumps({"op": args.op, "cost_model": plan.cost_model, "alternatives": entries}))
    else:
        print(
            alternatives_text(plan, args.op, alternatives[: None if args.all else _SHOWN]), end=""
        )
    return 0
