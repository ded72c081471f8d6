"""Runs a test's body on every rank. Starting ranks takes seconds, so all tests share them."""

import atexit
import functools
import importlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from parcomp.engines import torch as engine
from parcomp.engines.torch.ranks import LOOPBACK, LocalRanks

_STARTED = {}


def call(count, function, *arguments):
    # A failure ends the ranks, so they go back only after a success.
    ranks = _STARTED.pop(count, None) or LocalRanks(count, preload=["tests.torch.warm_up"])
    results = ranks.call(function, *arguments)
    _STARTED[count] = ranks
    return results


def run_on_ranks(program, arrays):
    """`program.run(arrays, "torch")`, on the shared ranks."""
    count = program.devices
    ranks = _STARTED.pop(count, None) or LocalRanks(count, preload=["tests.torch.warm_up"])
    with mock.patch.object(engine, "run", functools.partial(engine.run, ranks=ranks)):
        results = program.run(arrays, "torch")
    _STARTED[count] = ranks
    return results


@atexit.register
def _close():
    for ranks in _STARTED.values():
        ranks.close()


def _run_body(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:
        raise AssertionError(str(failure)) from failure


def on_ranks(count):
    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            call(count, _run_body, body.__module__, body.__name__, arguments)

        return test

    return decorate


def _launched(count, nodes, command):
    """What the first node prints."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    launcher += [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={port}"]

    def run(node):
        return subprocess.run(
            [*launcher, f"--node-rank={node}", *map(str, command)],
            env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )

    with ThreadPoolExecutor(nodes) as pool:
        done = list(pool.map(run, range(nodes)))
    for each in done:
        assert each.returncode == 0, each.stderr
    return done[0].stdout


def torchrun(count, *command):
    """What a script prints when torchrun starts it on loopback."""
    return _launched(count, 1, command)


def torchrun_on_two_nodes(*command):
    """The same with two launchers of one rank each."""
    return _launched(1, 2, command)
