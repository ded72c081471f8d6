"""The `parcomp-opt` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NoReturn

from parcomp.cli.shell import exit_at_once, guarded


def main(argv: Sequence[str] | None = None) -> int:
    def work() -> int:
        # Imported under the guard, whose paused collector shortens the start.
        from parcomp.cli.opt_driver import run_command

        return run_command(argv)

    return guarded(work)


def script() -> NoReturn:
    code = main()
    # A plugin may have open files, which only the usual exit closes.
    if any(argument.startswith("--load-pass-plugin") for argument in sys.argv):
        sys.exit(code)
    exit_at_once(code)


if __name__ == "__main__":
    script()
