"""A device as two streams: one computes, and the other runs collectives in the order of issue."""

from __future__ import annotations


class Streams:
    """`now` is the clock of the compute stream, and `link_free` that of the link stream.

    While a collective runs, computation goes on at the share `overlap` of its speed.
    """

    def __init__(self, overlap: float) -> None:
        self.overlap = overlap
        self.now = self.link_free = 0.0

    def compute(self, seconds: float) -> None:
        shared = self.link_free - self.now
        if shared <= 0:
            self.now += seconds
        elif seconds < self.overlap * shared:
            self.now += seconds / self.overlap
        elif seconds:
            self.now = self.link_free + seconds - self.overlap * shared

    def start(self, seconds: float) -> float:
        """Queues a collective, and returns the time at which it ends."""
        self.link_free = max(self.link_free, self.now) + seconds
        return self.link_free

    def wait(self, end: float) -> None:
        self.now = max(self.now, end)
