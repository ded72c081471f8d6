"""The `parcomp` command. A subcommand's module loads only when it is chosen."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from parcomp import __version__
from parcomp.cli.shell import ArgumentParser, guarded

COMMANDS = {
    "plan": ("plan", "show how a model is split, and what that costs"),
    "explain": ("explain", "show an op's best other strategies"),
    "run": ("run", "run the partitioned model on local devices"),
    "verify": ("verify", "compare the partitioned model with the single-device one"),
    "import": ("import_model", "write a StableHLO, PyTorch or Hugging Face model as parcomp IR"),
    "solve": ("solve", "solve a strategy problem in the IOPDDL format"),
    "calibrate": ("calibrate", "measure local devices, and write a cluster file"),
}


def _dispatch(argv: Sequence[str]) -> int:
    if argv and argv[0] in COMMANDS:
        home, about = COMMANDS[argv[0]]
        command = importlib.import_module(f"parcomp.cli.{home}")
        parser = ArgumentParser(prog=f"parcomp {argv[0]}", description=about)
        command.add_arguments(parser)
        return command.run(parser.parse_args(argv[1:]))
    parser = ArgumentParser(prog="parcomp", description="An auto-parallel compiler.")
    parser.add_argument("--version", action="version", version=f"parcomp {__version__}")
    subcommands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (_, about) in COMMANDS.items():
        subcommands.add_parser(name, help=about)
    parser.parse_args(argv)
    parser.error("the command comes first")


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
