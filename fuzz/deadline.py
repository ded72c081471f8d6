"""A limit on the CPU time of one case, so that a hang is a failure and the run goes on."""

import signal
from contextlib import contextmanager


class Hang(BaseException):
    """No `except Exception` in parcomp can take it for a fault of the input."""


@contextmanager
def deadline(cpu_seconds):
    def interrupt(*_):
        raise Hang

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
