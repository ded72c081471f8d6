"""The flags of every command that compiles, made from the fields of `Options`."""

from __future__ import annotations

import argparse
import json
import sys
import time
from typing import Any

from parcomp.api.options import FIELDS, Options
from parcomp.api.program import ENGINES, Program
from parcomp.cli.job import Job
from parcomp.cli.shell import ArgumentParser
from parcomp.engines.limits import check_devices
from parcomp.errors import ParcompError
from parcomp.search.outcome import OutOfMemory
from parcomp.support import progress

MODEL_HELP = (
    "parcomp IR, StableHLO text, a torch.export archive, or a Hugging Face config, "
    "model folder or hub name"
)

_COMMON_OPTIONS = {
    *("cluster", "devices", "memory_limit"),
    *("mode", "pins", "plan", "recipe", "time_limit"),
    *("micro_batches", "recompute", "stages", "schedule"),
    *("train", "optimizer", "precision"),
}
"""What `--help` shows. The others are under `--help-all`."""


def add_options(parser: ArgumentParser) -> None:
    groups: dict[str, Any] = {}
    for name, option in FIELDS.items():
        about, default, title = (option.metadata[key] for key in ("about", "default", "group"))
        if title == "pipeline":
            continue  # Only parcomp-opt has these.
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        flag = "--" + name.replace("_", "-")
        shown = about if default is None else f"{about} (default: {default})"
        add = groups[title].add_argument
        if name == "pins":
            about = "arg0=4,2 fixes how an argument arrives, and 'fc1=[[8,1],[1,1]]' fixes an op"
            action = add("--pin", action="append", metavar="NAME=COUNTS", help=about)
        elif name == "recipe":
            action = add(flag, action="append", help=shown, metavar="RECIPE")
        elif isinstance(default, bool):
            action = add(flag, action=argparse.BooleanOptionalAction, help=shown)
        elif option.metadata.get("flag", True):
            action = add(flag, help=shown, metavar=name.rpartition("_")[2].upper())
        else:
            continue
        if name not in _COMMON_OPTIONS:
            parser.mark_rare(action)


def _pin(text: str) -> tuple[str, Any]:
    name, equals, counts = text.rpartition("=")
    try:
        if equals:
            counts = counts.strip().replace("(", "[").replace(")", "]")
            return name.strip(), json.loads(counts if counts.startswith("[") else f"[{counts}]")
    except (ValueError, RecursionError):
        pass
    raise ParcompError(f"cannot read --pin {text[:80]!r}; write arg0=4,2 or 'fc1=[[8,1],[1,1]]'")


def options_of(args: argparse.Namespace) -> Options:
    chosen = {name: getattr(args, name, None) for name in FIELDS}
    chosen["pins"] = dict(map(_pin, args.pin)) if args.pin else None
    chosen["recipe"] = chosen["recipe"] and ",".join(chosen["recipe"])
    return Options(**{name: value for name, value in chosen.items() if value is not None})


def add_sizes(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Hugging Face configs")
    group.add_argument("--batch", type=natural, help="the sequences of a whole step")
    group.add_argument("--seq", type=natural, help="the tokens of a sequence")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    add_sizes(parser)
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    add_options(parser)


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", type=str.lower, choices=ENGINES, default="numpy")
    parser.add_argument(
        "--seed", type=natural, default=0, help="for the arguments that are made up"
    )


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, not {text!r}")
    return int(text)


def has_sizes(args: argparse.Namespace) -> bool:
    """Whether the flags may give the sizes of a config, as a plan file does too."""
    return (args.batch, args.seq, args.plan) != (None, None, None)


def compiled(args: argparse.Namespace, keep_source: bool = False) -> Program:
    """Raises a `Refusal` if nothing fits."""
    options, start = options_of(args), time.perf_counter()
    devices = options.devices or (options.cluster and options.cluster.devices)
    if "engine" in args and devices:
        check_devices(args.engine, devices)
    with progress.shown(sys.stderr):
        job = Job(args.model, options, args.batch, args.seq)
        try:
            return job.compiled(keep_source)
        except OutOfMemory as error:
            from parcomp.cli.refusal import Refusal

            raise Refusal(job, error, time.perf_counter() - start) from None
