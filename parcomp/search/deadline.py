"""What ends a search early: its time limit, or Ctrl-C.

A search is several nested loops, and each asks `has_passed` before it starts more work. A loop goes
on all the same while it has no plan that fits.
"""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NOTABLY_LATE = 1.5
"""A search that takes this many times its limit says why."""


class Deadline:
    def __init__(self, time_limit: float | None) -> None:
        self._time_limit, self._start = time_limit, time.monotonic()
        self._is_interrupted = self._has_stopped_work = False
        self.has_plan = False
        """Whether Ctrl-C would leave anything to give."""

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float | None:
        return self._time_limit and max(self._time_limit - self._elapsed, 0)

    def has_passed(self) -> bool:
        """Ask only before work that is left out if so, as the search then counts as cut short."""
        if self._is_interrupted or self._elapsed > (self._time_limit or math.inf):
            self._has_stopped_work = True
        return self._has_stopped_work

    def interrupt(self) -> None:
        self._is_interrupted = self._has_stopped_work = True

    def on_ctrl_c(self, *_: object) -> None:
        if self._is_interrupted or not self.has_plan:
            raise KeyboardInterrupt
        self.interrupt()

    @property
    def cut_short(self) -> str | None:
        """What ended the search early, as a sentence, if anything did."""
        if not self._has_stopped_work:
            return None
        if self._is_interrupted or self._time_limit is None:
            return "the search was interrupted and cut short, so a faster plan may exist"
        text = f"the time limit of {self._time_limit:g} s cut the search short"
        text += ", so a faster plan may exist"
        if self._elapsed > _NOTABLY_LATE * self._time_limit:
            text += f"; finding and checking a plan that fits took {self._elapsed:.2g} s"
        return text


_current: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def has_passed() -> bool:
    deadline = _current.get()
    return deadline is not None and deadline.has_passed()


def note_plan() -> None:
    if deadline := _current.get():
        deadline.has_plan = True


@contextmanager
def searching(time_limit: float | None) -> Iterator[Deadline]:
    """The first Ctrl-C within ends the search with its best plan, and a second one raises."""
    deadline = Deadline(time_limit)
    token = _current.set(deadline)
    # A program that handles the signal itself keeps doing so.
    takes_signal = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if takes_signal:
        signal.signal(signal.SIGINT, deadline.on_ctrl_c)
    try:
        yield deadline
    finally:
        _current.reset(token)
        if takes_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
