"""The `parcomp-opt` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from parcomp.cli.shell import guarded


def main(argv: Sequence[str] | None = None) -> int:
    def work() -> int:
        # Imported under the guard, whose paused collector shortens the start.
        from parcomp.cli.opt_driver import run_command

        return run_command(argv)

    return guarded(work)


if __name__ == "__main__":
    sys.exit(main())
