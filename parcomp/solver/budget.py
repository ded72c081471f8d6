"""Runs tasks within a limit on time or work, alone or on several threads."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial

from parcomp.solver.incumbent import T, Task

DEFAULT_WORK = 3_000_000_000
_MAX_WORKERS = 16
_SLICE_WORK = 1e8


class Spent(Exception):
    """The budget ran out before a task ended."""


class Budget:
    def __init__(self, seconds: float | None, work: int | None) -> None:
        self.deadline = math.inf if seconds is None else time.monotonic() + seconds
        if work is None and seconds is None:
            work = DEFAULT_WORK
        self.work: float = math.inf if work is None else work
        self._stopping = False

    @property
    def left(self) -> float:
        """Roughly the work that one core can still do."""
        return max(0, min(self.work, 1e9 * (self.deadline - time.monotonic())))

    def workers(self) -> tuple[int, float]:
        """How many tasks to run side by side, and the work that each can expect to do."""
        if self.left < 2 * _SLICE_WORK:
            return 1, self.left
        if self.work < math.inf:  # The result must not depend on the machine.
            return 2, self.left / 2
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(max(cores or 1, 2), _MAX_WORKERS), self.left

    def check_clock(self) -> None:
        if time.monotonic() >= self.deadline:
            raise Spent

    def finish(self, task: Task[T]) -> T:
        """Runs a task that was sized to fit the work. Only the clock can stop it."""
        while True:
            self.check_clock()
            try:
                self.work -= next(task)
            except StopIteration as stop:
                return stop.value

    def share(
        self,
        tasks: Sequence[Task[None]],
        pause: Callable[[int], bool],
        meet: Callable[[list[int]], bool],
    ) -> None:
        """Runs endless tasks in slices until the budget is spent or `meet` returns true.

        `pause(i)` ends task i's slice early. `meet` is told which tasks are at rest. Under a work
        limit they all rest together, so that what they learn from each other is reproducible.
        """
        # Most problems are settled in the first slice, so it goes without threads.
        while self.left > 0:
            self.work -= self._slice(tasks[0], min(_SLICE_WORK, self.work), partial(pause, 0))
            if meet([0]):
                return
            if len(tasks) > 1:
                break
        if self.left > 0:
            self._share_on_threads(tasks, pause, meet)
        meet(list(range(len(tasks))))

    def _share_on_threads(
        self,
        tasks: Sequence[Task[None]],
        pause: Callable[[int], bool],
        meet: Callable[[list[int]], bool],
    ) -> None:
        from concurrent.futures import (
            ALL_COMPLETED,
            FIRST_COMPLETED,
            Future,
            ThreadPoolExecutor,
            wait,
        )

        when = ALL_COMPLETED if self.work < math.inf else FIRST_COMPLETED
        running: dict[Future[float], int] = {}
        resting = list(range(len(tasks)))
        with ThreadPoolExecutor(len(tasks), "parcomp-solver") as pool:
            try:
                while self.left > 0:
                    work = min(_SLICE_WORK, self.work / len(tasks))
                    for index in resting:
                        running[
                            pool.submit(self._slice, tasks[index], work, partial(pause, index))
                        ] = index
                    done = sorted(wait(running, return_when=when).done, key=running.__getitem__)
                    self.work -= sum(future.result() for future in done)
                    resting = [running.pop(future) for future in done]
                    if meet(resting):
                        break
            finally:
                self._stopping = True
        self._stopping = False

    def _slice(self, task: Task[None], work: float, pause: Callable[[], bool]) -> float:
        done = 0.0
        while done < work and not self._stopping and time.monotonic() < self.deadline:
            done += next(task)
            if pause():
                break
        return done
