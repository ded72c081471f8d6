"""The `parcomp-opt` command, which follows `xdsl-opt`'s conventions."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from parcomp import __version__
from parcomp.api.loading import from_bytes, from_text, read_model
from parcomp.api.options import objectives_of
from parcomp.api.program import EMITTERS
from parcomp.cli import flags
from parcomp.cli.shell import ArgumentParser, guarded, write_output
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.printer import to_text
from parcomp.passes.manager import PassManager, run_in_place
from parcomp.passes.pipelines import PASSES, training_passes
from parcomp.support.files import decode_text

_SEPARATOR = "// -----"
_SWITCHES = {
    "--auto-parallel": "plan and lower, after any passes of -p",
    "--split-input-file": f"treat each part between `{_SEPARATOR}` lines as a file",
    "--verify-diagnostics": "print an error as the output, and exit with 0",
    "--parsing-diagnostics": "the same, for errors in reading",
    "--print-between-passes": "print the IR after each pass but the last",
    "--time-passes": "print each pass's time to standard error",
    "--print-op-generic": "print MLIR's generic form",
    "--print-debuginfo": "print source locations",
}


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="parcomp-opt", description="Runs parcomp's passes on a module.")
    parser.add_argument("input", nargs="?", default="-", help="a model; by default standard input")
    parser.add_argument("-o", "--output-file", metavar="FILE")
    parser.add_argument("-p", "--passes", default="", help=f"among {', '.join(PASSES)}")
    parser.add_argument("--rank", help="specialise the program to this device")
    parser.add_argument("--emit", type=str.lower, choices=["mlir", *EMITTERS], default="mlir")
    parser.add_argument("-v", "--version", action="version", version=f"parcomp {__version__}")
    for switch, about in _SWITCHES.items():
        parser.add_argument(switch, action="store_true", help=about)
    flags.add_sizes(parser)
    flags.add_options(parser)
    return parser


def _readers(args: argparse.Namespace) -> Iterator[Callable[[], ModuleOp]]:
    batch, seq = args.batch, args.seq
    sized = (batch, seq) != (None, None)
    data, name = read_model(args.input, sized)
    if not args.split_input_file:
        yield partial(from_bytes, data, name, batch, seq)
        return
    if sized:
        raise ParcompError(
            "--split-input-file reads IR, which has its shapes; drop --batch and --seq"
        )
    line = 1
    for part in decode_text(data, name).split(_SEPARATOR):
        yield partial(from_text, part, name, line)
        line += part.count("\n")


def _managers(args: argparse.Namespace) -> list[PassManager]:
    options = flags.options_of(args)
    if args.auto_parallel:
        return [
            *[PassManager(args.passes, options)] * bool(args.passes),
            PassManager(None, options),
        ]
    passes = [args.passes.strip().rstrip(",")] if args.passes.strip() else []
    if not passes and objectives_of(options):
        passes = [kind.name for kind in training_passes(options)]
    passes = ["apply-pins"] * (bool(options.pins) and "apply-pins" not in args.passes) + passes
    passes += ["specialize-rank"] * (options.rank is not None and "specialize" not in args.passes)
    return [PassManager(passes, options)]


def _compile(args: argparse.Namespace, managers: list[PassManager], module: ModuleOp) -> str:
    show = partial(to_text, generic=args.print_op_generic, locations=args.print_debuginfo)
    stages, clock = [], time.perf_counter()

    def after_pass(name: str, current: ModuleOp) -> None:
        nonlocal clock
        if args.time_passes:
            print(f"Pass {name} took {time.perf_counter() - clock:.3f} seconds", file=sys.stderr)
        if args.print_between_passes:
            stages.append(f"IR after {name}:\n{show(current)}\n")
        clock = time.perf_counter()

    for manager in managers:
        program = run_in_place(manager, module, after_pass, lambda: module)
    sys.stdout.writelines(stages[:-1])
    if args.emit != "mlir" and not Function(module).is_local:
        raise ParcompError(f"--emit {args.emit} needs a per-device program; add --auto-parallel")
    return show(module) if args.emit == "mlir" else program.emit(args.emit)


def _run(args: argparse.Namespace) -> int:
    managers, outputs = _managers(args), []
    for read in _readers(args):
        module = None
        try:
            module = read()
            outputs.append(_compile(args, managers, module))
        except ParcompError as error:
            if not (args.verify_diagnostics or (args.parsing_diagnostics and module is None)):
                raise
            outputs.append(f"{error}\n")
    write_output(args.output_file, f"{_SEPARATOR}\n".join(outputs))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _run(_parser().parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
