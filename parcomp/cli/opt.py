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
    if code := main():
        sys.exit(code)
    from parcomp.passes.external import REGISTERED

    if REGISTERED:
        sys.exit()  # A user's pass may have open files, which only the usual exit closes.
    exit_at_once()


if __name__ == "__main__":
    script()
