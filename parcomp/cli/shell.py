"""What both commands do around their work: short errors, warnings and exit codes."""

from __future__ import annotations

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from parcomp.errors import ParcompError, ParcompWarning, printable, suggest_option
from parcomp.support import progress


class ArgumentParser(argparse.ArgumentParser):
    """Answers a wrong flag in one line rather than with the whole usage."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        fix = f"see {self.prog} --help"
        if message.startswith("unrecognized arguments: -"):
            fix = suggest_option(message.split()[2].partition("=")[0], self._option_string_actions)
        self.exit(2, f"{self.prog}: error: {message}; {fix}\n")


def complain(message: str) -> None:
    with progress.paused():
        print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def guarded(work: Callable[[], int]) -> int:
    """Runs a command, and gives its exit code."""

    def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, ParcompWarning):
            complain(f"warning: {message}")
        else:
            usual(message, category, *args, **kwargs)

    # A command makes millions of objects that live until it ends.
    collecting = gc.isenabled()
    gc.disable()
    with warnings.catch_warnings():
        usual, warnings.showwarning = warnings.showwarning, show
        warnings.simplefilter("default", ParcompWarning)
        try:
            code = work()
            sys.stdout.flush()
            return code
        except ParcompError as error:
            complain(str(error))
        except MemoryError:
            print("error: this machine ran out of memory; use a smaller model", file=sys.stderr)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except KeyboardInterrupt:
            return 130
        finally:
            # Frozen objects are spared the last collection, which takes seconds for a large model.
            gc.freeze()
            if collecting:
                gc.enable()
    return 1


def check_outputs(outputs: dict[str, str | None], inputs: Iterable[str | None]) -> None:
    """Refuses, before any work, to write over an input or twice to one file. Keys are flags."""
    taken = {os.path.realpath(path): "an input" for path in inputs if path and os.path.isfile(path)}
    for flag, path in outputs.items():
        if not path or path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            continue
        if (real := os.path.realpath(path)) in taken:
            raise ParcompError(f"{flag} would overwrite {taken[real]}; give another name", path)
        taken[real] = f"the file of {flag}"


def write_output(path: str | None, text: str) -> None:
    from parcomp.support.files import write_text

    if path in (None, "-"):
        sys.stdout.write(text)
    else:
        write_text(str(path), text)
