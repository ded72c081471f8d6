"""`parcomp run`."""

from __future__ import annotations

import argparse
import json

from parcomp.api.plan import collective_json
from parcomp.cli import flags
from parcomp.cli.shell import ArgumentParser, check_outputs
from parcomp.engines.inputs import read_arrays, write_arrays
from parcomp.errors import ParcompError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--inputs", metavar="IN.npz", help="arrays by name, or as arg0, arg1, ...")
    parser.add_argument("--outputs", metavar="OUT.npz", help="gets the results as out0, out1, ...")
    flags.add_engine(parser)
    flags.add_model(parser)


def run(args: argparse.Namespace) -> int:
    check_outputs({"--outputs": args.outputs}, [args.model, args.cluster, args.plan])
    arrays = read_arrays(args.inputs) if args.inputs else {}
    program = flags.compiled(args)
    try:
        results = program.run(arrays, args.engine, args.seed)
    except ParcompError as error:
        raise ParcompError(error.message, error.place or args.inputs) from None
    if args.outputs:
        write_arrays(args.outputs, results)
    plan = program.plan
    if args.json:
        report = {
            "engine": args.engine,
            "devices": program.devices,
            "micro_batches": plan.micro_batches,
            "recompute": plan.recompute,
            "stages": plan.stages,
            "schedule": plan.schedule,
            "local_shapes": list(plan.slices.values()),
            "collectives": [collective_json(collective) for collective in plan.collectives],
        }
        print(json.dumps(report))
        return 0
    print(f"ran on {program.devices} {args.engine} devices; collectives: {len(plan.collectives)}")
    for k, result in enumerate([] if args.outputs else results):
        print(f"out{k}:", result if result.size == 1 else f"{result.dtype} {list(result.shape)}")
    return 0
