"""`parcomp plan`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any

from parcomp.api import plan_file
from parcomp.api.plan import Plan
from parcomp.api.plan_rows import HeldRow
from parcomp.cli import flags
from parcomp.cli.refusal import Refusal
from parcomp.cli.shell import ArgumentParser, check_outputs, write_output
from parcomp.report.text import plan_text, refusal_text
from parcomp.support.files import write_text

_TENSORS_IN_JSON = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="PLAN.json", help="write a plan file")
    parser.add_argument("--report", metavar="PLAN.html", help="write a self-contained page")
    parser.add_argument("--trace", metavar="FILE", help="write the step's timeline for Perfetto")
    about = "write the solver's problem"
    parser.mark_rare(parser.add_argument("--export-problem", metavar="FILE", help=about))
    parser.add_argument("--all", action="store_true", help="list every op, collective and tensor")
    flags.add_model(parser)


def _write_pictures(args: argparse.Namespace, plan: Plan, remedies: Sequence[str] = ()) -> None:
    if args.trace:
        from parcomp.report.trace import plan_trace

        write_text(args.trace, plan_trace(plan))
    if args.report:
        from parcomp.report.page import plan_page

        write_text(args.report, plan_page(plan, args.model, remedies))


def _explain(args: argparse.Namespace, refusal: Refusal) -> None:
    leanest, remedies = refusal.leanest, list(map(str, refusal.advice))
    _write_pictures(args, leanest, remedies)
    if args.output == "-":
        return
    if args.json:
        tensors = leanest.rows.largest[: None if args.all else _TENSORS_IN_JSON]
        details = {
            "largest_tensors": list(map(_tensor_json, tensors)),
            "would_fit": [
                {"flags": flags, "checked": checked} for flags, checked in refusal.advice
            ],
        }
        print(json.dumps(leanest.to_json() | details), flush=True)
    else:
        print(refusal_text(leanest, remedies, fold=not args.all), end="", flush=True)


def _tensor_json(row: HeldRow) -> dict[str, Any]:
    fields = row._asdict()
    local = fields.pop("local")
    return fields | local._asdict()


def run(args: argparse.Namespace) -> int:
    outputs = {"-o": args.output, "--report": args.report, "--trace": args.trace}
    outputs["--export-problem"] = args.export_problem
    check_outputs(outputs, [args.model, args.cluster])
    try:
        plan = flags.compiled(args).plan
    except Refusal as refusal:
        _explain(args, refusal)
        raise
    _write_pictures(args, plan)
    if args.output:
        write_output(args.output, plan_file.to_text(plan._graph, plan._options))
    if args.export_problem:
        from parcomp.solver.iopddl import write_problem

        write_problem(plan._outcome.problem(), args.export_problem, args.model)
    if args.output == "-":
        return 0
    if args.json:
        print(json.dumps(plan.to_json()))
    else:
        print(plan_text(plan, fold=not args.all), end="")
    return 0
