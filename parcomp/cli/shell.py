"""What both commands do around their work: short errors, warnings and exit codes."""

from __future__ import annotations

import argparse
import atexit
import copy
import errno
import gc
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from parcomp.errors import ParcompError, ParcompWarning, printable, suggest_option
from parcomp.support import progress

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(argparse.ArgumentParser.format_help(parser), end="")
        parser.exit()


class ArgumentParser(argparse.ArgumentParser):
    """Keeps rare flags out of `--help`, and answers a wrong flag in one line."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self._rare: list[argparse.Action] = []
        about = "show every flag and exit"
        self.add_argument(
            "--help-all", action=_HelpAll, nargs=0, dest=argparse.SUPPRESS, help=about
        )

    def mark_rare(self, action: argparse.Action) -> None:
        self._rare.append(action)

    def format_help(self) -> str:
        if not self._rare:
            return super().format_help()
        brief = copy.deepcopy(self)
        for action in brief._rare:
            action.help = argparse.SUPPRESS
        operands = (x.dest for x in self._actions if not x.option_strings)
        brief.usage = f"%(prog)s {' '.join(operands)} [flags]"
        brief.epilog = f"--help-all shows {len(self._rare)} more flags."
        return argparse.ArgumentParser.format_help(brief)

    def error(self, message: str) -> NoReturn:
        fix = f"see {self.prog} --help"
        if message.startswith("unrecognized arguments: -"):
            fix = suggest_option(message.split()[2].partition("=")[0], self._option_string_actions)
        self.exit(2, f"{self.prog}: error: {message}; {fix}\n")


def complain(message: str) -> None:
    with progress.paused():
        print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def _discard_output() -> None:
    """Python flushes the output once more as it exits, which would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def guarded(work: Callable[[], int]) -> int:
    """Runs a command, and gives its exit code."""

    def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, ParcompWarning):
            complain(f"warning: {message}")
        else:
            usual(message, category, *args, **kwargs)

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names may be any Unicode, and redirected IR must be a file that parcomp reads.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # A command makes millions of objects that live until it ends.
    collecting = gc.isenabled()
    gc.disable()
    with warnings.catch_warnings():
        usual, warnings.showwarning = warnings.showwarning, show
        warnings.simplefilter("default", ParcompWarning)
        try:
            try:
                return work()
            finally:
                sys.stdout.flush()
        except ParcompError as error:
            complain(str(error))
        except MemoryError:
            print("error: this machine ran out of memory; use a smaller model", file=sys.stderr)
        except BrokenPipeError:
            _discard_output()
        except OSError as error:
            # Files that the user names have their own messages.
            if error.errno in _NO_ROOM and not error.filename:
                _discard_output()
                cause = os.strerror(error.errno).lower()
                complain(f"error: cannot write the output: {cause}; send it somewhere else")
            else:
                complain(f"error: {error}")
        except KeyboardInterrupt:
            complain("interrupted")
            return 130
        finally:
            # Frozen objects are spared the last collection, which takes seconds for a large model.
            gc.freeze()
            if collecting:
                gc.enable()
    return 1


def exit_at_once() -> NoReturn:
    """Ends the process without freeing its objects one by one, which takes long after a plan."""
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)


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
