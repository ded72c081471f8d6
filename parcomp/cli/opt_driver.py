"""What `parcomp-opt` does. Its flags follow those of `xdsl-opt`."""

from __future__ import annotations

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from parcomp import __version__
from parcomp.api.loading import display_name, from_bytes, from_text, is_archive, read_model
from parcomp.api.options import AUTO, FIELDS, objectives_of
from parcomp.api.program import EMITTERS
from parcomp.cli import flags
from parcomp.cli.diagnostics import Diagnostic, expectations, mismatches
from parcomp.cli.shell import ArgumentParser, complain, write_output
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.ir.function import Function
from parcomp.ir.printer import to_text
from parcomp.passes.builtin import AUTO_PARALLEL, PASSES
from parcomp.passes.external import load_plugin
from parcomp.passes.manager import PassManager, run_in_place
from parcomp.passes.pipelines import training_passes
from parcomp.support.files import decode_text

_SEPARATOR = "// -----"
_SWITCHES = {
    "--auto-parallel": "plan and lower, after any passes of -p",
    "--split-input-file": f"treat each part between `{_SEPARATOR}` lines as a file",
    "--verify-diagnostics": "check expected-error comments; without any, print an error as output",
    "--parsing-diagnostics": "print an error in reading as the output, and exit with 0",
    "--print-between-passes": "print the IR after each pass but the last",
    "--time-passes": "print each pass's time to standard error",
    "--print-op-generic": "print MLIR's generic form",
    "--print-debuginfo": "print source locations",
}
_COMMON_SWITCHES = ("--auto-parallel", "--print-between-passes", "--time-passes")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="parcomp-opt", description="Runs parcomp's passes on a module.")
    parser.add_argument("input", nargs="?", default="-", help="a model; by default standard input")
    parser.add_argument("-o", "--output-file", metavar="FILE")
    parser.add_argument("-p", "--passes", default="", help=f"among {', '.join(PASSES)}")
    parser.add_argument("--rank", help="specialise the program to this device")
    for name in ("start_after", "stop_after"):
        about = FIELDS[name].metadata["about"]
        parser.add_argument("--" + name.replace("_", "-"), metavar="PASS", help=about)
    about = FIELDS["verify_each"].metadata["about"]
    parser.add_argument("--verify-each", action=argparse.BooleanOptionalAction, help=about)
    parser.add_argument(
        "--load-pass-plugin",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help="a .py file or a module whose passes -p may then name",
    )
    parser.add_argument("--emit", type=str.lower, choices=["mlir", *EMITTERS], default="mlir")
    parser.add_argument("-v", "--version", action="version", version=f"parcomp {__version__}")
    for switch, about in _SWITCHES.items():
        action = parser.add_argument(switch, action="store_true", help=about)
        if switch not in _COMMON_SWITCHES:
            parser.mark_rare(action)
    flags.add_sizes(parser)
    flags.add_options(parser)
    return parser


class _Part(NamedTuple):
    """The input, or a part of it under `--split-input-file`."""

    read: Callable[[], ModuleOp]
    text: str
    """Empty unless its comments may matter."""
    first_line: int


def _parts(args: argparse.Namespace) -> Iterator[_Part]:
    batch, seq = args.batch, args.seq
    data, name = read_model(args.input, flags.has_sizes(args))
    if not args.split_input_file:
        has_comments = args.verify_diagnostics and not is_archive(data) and b"expected-" in data
        text = decode_text(data, name) if has_comments else ""
        yield _Part(partial(from_bytes, data, name, batch, seq, args.plan), text, 1)
        return
    if (batch, seq) != (None, None):
        raise ParcompError(
            "--split-input-file reads IR, which has its shapes; drop --batch and --seq"
        )
    line = 1
    for text in decode_text(data, name).split(_SEPARATOR):
        yield _Part(partial(from_text, text, name, line), text, line)
        line += text.count("\n")


def _manager(args: argparse.Namespace) -> PassManager:
    options = flags.options_of(args)
    passes = [args.passes] if args.passes.strip() else []
    if args.auto_parallel:
        return PassManager([*passes, AUTO_PARALLEL], options)
    if AUTO_PARALLEL in args.passes:
        return PassManager(passes, options)
    makes_step = not passes and objectives_of(options)
    if makes_step:
        passes = [kind.name for kind in training_passes(options)]
    if not options.fused_attention and "unfuse-attention" not in args.passes:
        passes.insert(0, "unfuse-attention")
    # A module may bring its own precision.
    if makes_step or (options.precision and "set-precision" not in args.passes):
        passes.insert(0, "set-precision")
    if options.pins and "apply-pins" not in args.passes:
        passes.insert(0, "apply-pins")
    if options.rank is not None and "specialize" not in args.passes:
        passes.append("specialize-rank")
    return PassManager(passes, options)


def _forgo_default_stages(function: Function) -> None:
    """StableHLO cannot hold the pipeline that a config would otherwise be free to get."""
    options = function.setting("parcomp.options")
    if isinstance(options, dict) and options.get("stages") == AUTO:
        del options["stages"]
        function.set("parcomp.options", options)


def _compile(args: argparse.Namespace, manager: PassManager, module: ModuleOp) -> str:
    show = partial(to_text, generic=args.print_op_generic, locations=args.print_debuginfo)
    # The IR after the last pass is the output, so each is printed only when another pass starts.
    unprinted, clock = "", time.perf_counter()

    def before_pass(*_: object) -> None:
        nonlocal unprinted, clock
        print(unprinted, end="", flush=True)
        unprinted, clock = "", time.perf_counter()

    def after_pass(name: str, current: ModuleOp) -> None:
        nonlocal unprinted
        if args.time_passes:
            print(f"Pass {name} took {time.perf_counter() - clock:.3f} seconds", file=sys.stderr)
        if args.print_between_passes:
            unprinted = f"IR after {name}:\n{show(current)}\n"

    try:
        if args.emit == "stablehlo":
            _forgo_default_stages(Function(module))
        program = run_in_place(manager, module, after_pass, lambda: module, before_pass)
        if args.emit == "mlir":
            return show(module)
        if not Function(module).is_local:
            fix = "leave out --stop-after" if args.stop_after else "add --auto-parallel"
            raise ParcompError(f"--emit {args.emit} needs a per-device program; {fix}")
        return program.emit(args.emit)
    except ParcompError:
        before_pass()
        raise


def _diagnose(
    args: argparse.Namespace, manager: PassManager, part: _Part
) -> tuple[str, list[Diagnostic]]:
    """The output for a part, which is empty after an error, and all that was said about it."""
    output, emitted = "", []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ParcompWarning)
        try:
            output = _compile(args, manager, part.read())
        except ParcompError as error:
            emitted.append(Diagnostic("error", error.place, error.message))
    for warning in caught:
        warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
        if issubclass(warning.category, ParcompWarning):
            emitted.append(Diagnostic.of_warning(str(warning.message)))
    return output, emitted


def _run(args: argparse.Namespace) -> int:
    for plugin in args.load_pass_plugin:
        load_plugin(plugin)
    manager, name = _manager(args), display_name(args.input)
    parts, outputs, problems = list(_parts(args)), [], []
    expected = []
    if args.verify_diagnostics:
        expected = [expectations(part.text, name, part.first_line) for part in parts]
    if any(expected):
        for part, wanted in zip(parts, expected):
            output, emitted = _diagnose(args, manager, part)
            outputs.append(output)
            problems += mismatches(wanted, emitted, name)
    else:
        outputs = [_output_or_error(args, manager, part) for part in parts]
    for problem in problems:
        complain(str(problem))
    if problems:
        return 1
    write_output(args.output_file, f"{_SEPARATOR}\n".join(outputs))
    return 0


def _output_or_error(args: argparse.Namespace, manager: PassManager, part: _Part) -> str:
    module = None
    try:
        module = part.read()
        return _compile(args, manager, module)
    except ParcompError as error:
        if args.verify_diagnostics or (args.parsing_diagnostics and module is None):
            return f"{error}\n"
        raise


def run_command(argv: Sequence[str] | None) -> int:
    return _run(_parser().parse_args(argv))
