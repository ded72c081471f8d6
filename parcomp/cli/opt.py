"""The `parcomp-opt` command."""

from __future__ import annotations

import gc
import os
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
    # This command multiplies no large matrices, and idle BLAS threads spin as NumPy starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    code = main()
    external = sys.modules.get("parcomp.passes.external")  # Ctrl-C may have stopped its import.
    if external and external.REGISTERED:
        gc.unfreeze()  # A user's pass may have open files, which only a last collection closes.
    elif code == 0 and not (sys.getprofile() or sys.gettrace()):
        exit_at_once()
    sys.exit(code)


if __name__ == "__main__":
    script()
