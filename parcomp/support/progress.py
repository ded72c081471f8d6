"""What long work is doing now. The library only notes it; a command may show it on a terminal."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from parcomp.errors import printable

QUIET_SECONDS = 2.0
"""Work that ends sooner shows nothing."""
_REDRAW_SECONDS = 0.2
_ERASE_LINE = "\r\x1b[K"
_USUAL_COLUMNS = 80


class _Line:
    """The last line of a terminal. A thread redraws it, as the work may not pause for seconds."""

    def __init__(self, terminal: TextIO) -> None:
        self.terminal, self.start = terminal, time.monotonic()
        self.task, self.plans = "starting", 0
        self.lock, self.done = threading.Lock(), threading.Event()
        self._is_drawn = False

    def keep_drawing(self) -> None:
        wait = QUIET_SECONDS
        while not self.done.wait(wait):
            wait = _REDRAW_SECONDS
            text = f"{time.monotonic() - self.start:.0f} s: {printable(self.task)}"
            if self.plans:
                text += f"; {self.plans:,} plans priced"
            # A line that wraps could not be erased.
            columns = os.get_terminal_size(self.terminal.fileno()).columns or _USUAL_COLUMNS
            with self.lock:
                print(_ERASE_LINE + text[: columns - 1], end="", file=self.terminal, flush=True)
                self._is_drawn = True

    def erase(self) -> None:
        if self._is_drawn:
            print(_ERASE_LINE, end="", file=self.terminal, flush=True)
            self._is_drawn = False


_line: _Line | None = None


def doing(task: str) -> None:
    if _line:
        _line.task = task


def count_plan() -> None:
    if _line:
        _line.plans += 1


@contextmanager
def shown(stream: TextIO) -> Iterator[None]:
    """Shows the progress of the work within if `stream` is a terminal, and erases it afterwards."""
    global _line
    if _line or not stream.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    line = _line = _Line(stream)
    drawing = threading.Thread(target=line.keep_drawing, daemon=True)
    drawing.start()
    try:
        yield
    finally:
        _line = None
        line.done.set()
        drawing.join()
        line.erase()


@contextmanager
def paused() -> Iterator[None]:
    """Makes room for a message."""
    if _line is None:
        yield
        return
    with _line.lock:
        _line.erase()
        yield
