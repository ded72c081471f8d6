"""`parcomp calibrate`: measures an engine's local devices and writes a cluster file."""

from __future__ import annotations

import argparse
import sys

from parcomp.support.files import write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine", type=str.lower, choices=("xla", "torch"), default="xla", help="default xla"
    )
    parser.add_argument(
        "--devices",
        metavar="N",
        help="how many; else every accelerator, or on a CPU 8 for xla and 4 for torch",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="for --cluster; else it is printed")


def run(args: argparse.Namespace) -> int:
    from parcomp.api.options import Options
    from parcomp.engines.calibration import calibrate
    from parcomp.engines.stopwatch import stopwatch

    with stopwatch(args.engine, Options(devices=args.devices).devices) as watch:
        print(f"measuring {watch.devices} x {watch.device}; keep the machine idle", file=sys.stderr)
        text = (
            f"# Measured by parcomp calibrate --engine {args.engine}\n{calibrate(watch).to_toml()}"
        )
    if args.output in (None, "-"):
        print(text, end="")
    else:
        write_text(args.output, text)
    return 0
