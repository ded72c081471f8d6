"""Local ranks that meet on loopback and do what the caller sends them.

The caller may have threads, so it never forks. It starts one fresh interpreter, the keeper, which
imports torch once and forks the ranks. The keeper ends them all as soon as one dies or the
caller's end of its pipe closes, be it by a kill.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, Self

from parcomp.engines.limits import check_devices
from parcomp.errors import ParcompError
from parcomp.support.extras import require

_GRACE_SECONDS = 0.3
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class LocalRanks:
    """`count` processes in one process group, for the length of a `with` block.

    The modules `preload` are imported once for all ranks. They must start no threads.
    """

    def __init__(self, count: int, preload: Sequence[str] = ()) -> None:
        check_devices("torch", count)
        self.count = count
        self._folder = tempfile.mkdtemp(prefix="parcomp-ranks-")
        ours, theirs = zip(*(Pipe() for _ in range(count + 1)))
        self._lifeline, *self._pipes = ours
        descriptors = [end.fileno() for end in theirs]
        environment = {
            "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1)),
            **os.environ,
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "NCCL_SOCKET_IFNAME": LOOPBACK,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        start = f"from {__name__} import keep; keep({['torch', *preload]!r})"
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-c", start, self._folder, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            env=environment,
            pass_fds=descriptors,
            start_new_session=True,
        )
        for end in theirs:
            end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """What an importable function gives on each rank, for the same arguments."""
        return self.map(function, [arguments] * self.count)

    def map(self, function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """The same with each rank's own arguments. An error on one rank ends them all."""
        try:
            with contextlib.suppress(ConnectionError):
                for pipe, own in zip(self._pipes, arguments, strict=True):
                    pipe.send((function, own))
            answers: dict[int, Any] = {}
            while len(answers) < self.count:
                for pipe in wait([self._lifeline, *self._pipes]):
                    self._receive(pipe, answers)
            return [answers[rank] for rank in range(self.count)]
        except BaseException:
            self.close()
            raise

    def _receive(self, pipe: Any, answers: dict[int, Any]) -> None:
        if pipe is not self._lifeline:
            with contextlib.suppress(EOFError, OSError):
                rank = self._pipes.index(pipe)
                failure, answers[rank] = pipe.recv()
                if failure is None:
                    return
                # When a rank dies its peers fail too, and may be the first to say so.
                if not self._lifeline.poll(_GRACE_SECONDS):
                    error = ParcompError(f"rank {rank} failed: {failure}")
                    error.add_note(answers[rank])
                    raise error
        try:
            raise ParcompError(self._lifeline.recv())
        except (EOFError, OSError):
            raise ParcompError("the process that supervises the ranks has died") from None

    def close(self) -> None:
        if self._lifeline.closed:
            return
        for pipe in (self._lifeline, *self._pipes):
            pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(10)
        if self._keeper.returncode != 0:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def keep(modules: Sequence[str]) -> None:
    """The keeper's whole life."""
    for module in modules:
        # A rank that needs the module meets the error again, and reports it.
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    folder = sys.argv[1]
    lifeline, *pipes = (Connection(int(descriptor)) for descriptor in sys.argv[2:])
    ranks = {}
    for rank, pipe in enumerate(pipes):
        if not (pid := os.fork()):
            for other in (lifeline, *pipes[rank + 1 :]):
                other.close()
            _serve(pipe, rank, len(pipes), folder)
        ranks[pid] = rank
        pipe.close()

    def end_all() -> None:
        for pid in list(ranks):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def end_with_caller() -> None:
        wait([lifeline])
        end_all()

    threading.Thread(target=end_with_caller, daemon=True).start()
    pid, status = os.wait()
    code = os.waitstatus_to_exitcode(status)
    cause = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
    hint = "; the machine may be out of memory" if code == -signal.SIGKILL else ""
    with contextlib.suppress(OSError):
        lifeline.send(f"rank {ranks.pop(pid)} died {cause}{hint}")
    end_all()
    while ranks:
        del ranks[os.wait()[0]]
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _join(rank: int, count: int, folder: str) -> None:
    torch = require("torch")
    if not (dist := torch.distributed).is_initialized():
        os.environ["LOCAL_RANK"] = str(rank)
        backend = "nccl" if torch.cuda.device_count() >= count else "gloo"
        store = dist.FileStore(os.path.join(folder, "store"), count)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)


def _serve(pipe: Connection, rank: int, count: int, folder: str) -> NoReturn:
    try:
        while True:
            try:
                function, arguments = pipe.recv()
                _join(rank, count, folder)
                pipe.send((None, function(*arguments)))
                del arguments
            except Exception as error:
                # Staying alive keeps the peers quiet, so that the first error is the cause.
                kind = "" if isinstance(error, ParcompError) else f"{type(error).__name__}: "
                pipe.send((kind + getattr(error, "message", str(error)), traceback.format_exc()))
    finally:
        os._exit(1)
