"""`parcomp plan`."""

from __future__ import annotations

import argparse
import json

from parcomp.api import plan_file
from parcomp.cli import flags
from parcomp.cli.shell import write_output
from parcomp.report.text import plan_text
from parcomp.support.files import write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="PLAN.json", help="write a plan file")
    parser.add_argument("--report", metavar="PLAN.html", help="write a self-contained page")
    parser.add_argument("--export-problem", metavar="FILE", help="write the solver's problem")
    parser.add_argument("--all", action="store_true", help="do not fold long tables")
    flags.add_model(parser)


def run(args: argparse.Namespace) -> int:
    plan = flags.compiled(args).plan
    if args.output:
        write_output(args.output, plan_file.to_text(plan._graph, plan._options))
    if args.report:
        from parcomp.report.page import plan_page

        write_text(args.report, plan_page(plan, args.model))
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
