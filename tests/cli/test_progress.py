import io
import os
import select
import sys

import pytest

from parcomp.cli import main
from parcomp.passes.lowering.shard import ShardPass
from parcomp.support import progress
from tests.commands import MLP

COMMAND = ["plan", str(MLP), "--cluster", "a100:1x2"]


@pytest.fixture
def terminal(monkeypatch):
    """The stream that a program writes to, and the descriptor that shows what it wrote."""
    monkeypatch.setenv("TERM", "xterm")
    screen, device = os.openpty()
    with open(device, "w") as stream:
        yield stream, screen
    os.close(screen)


def written(screen, wait=0.2):
    text = ""
    while select.select([screen], [], [], wait)[0]:
        text += os.read(screen, 4096).decode()
    return text


def test_a_long_search_shows_progress_and_erases_it(terminal, monkeypatch):
    (stream, screen), transform, seen = terminal, ShardPass.transform, []

    def slow_transform(self, function):
        while not any("shard; " in text for text in seen):
            assert select.select([screen], [], [], 60)[0]
            seen.append(os.read(screen, 4096).decode())
        transform(self, function)

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(ShardPass, "transform", slow_transform)
    monkeypatch.setattr(sys, "stderr", stream)
    assert main.main(COMMAND) == 0
    text = "".join(seen) + written(screen)
    assert "plans priced" in text and text.endswith("\r\x1b[K") and "\n" not in text


def test_a_short_search_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    monkeypatch.setattr(sys, "stderr", terminal[0])
    assert main.main(COMMAND) == 0 and not written(terminal[1])


def test_a_pipe_gets_no_progress(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    assert main.main(COMMAND) == 0 and not sys.stderr.getvalue()
