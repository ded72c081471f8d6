"""Every known fault's case gives the right values, on every device, on every engine."""

from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module

import numpy as np
import pytest

from fuzz.differential import poisoned_pieces
from parcomp.ir.function import Function
from parcomp.sharding.shards import cut, trimmed
from tests.faults.cases import CASES, prepared

planned = cache(prepared)


@pytest.fixture(scope="module")
def torch_ranks():
    """Starts the processes for a device count once."""
    from parcomp.engines.torch.ranks import LocalRanks

    with ExitStack() as stack:
        yield cache(lambda count: stack.enter_context(LocalRanks(count)))


def check(run, program, arrays, expected):
    function = Function(program.lowered)
    results = run(program.lowered, poisoned_pieces(function, arrays))
    for record, pieces, right in zip(function.results, results, expected, strict=True):
        right = np.asarray(right, np.float64)
        for rank, piece in enumerate(pieces):
            found, wanted = (
                trimmed(x, record.layout, right.shape, rank)
                for x in (piece, cut(right, record.layout, rank))
            )
            np.testing.assert_allclose(found, wanted, 0, 1e-5 * np.abs(right).max())


@pytest.mark.parametrize("mode", ["propagate", "auto"])
@pytest.mark.parametrize("cost_model", ["classic", "time"])
@pytest.mark.parametrize("name", CASES)
def test_simulator(name, cost_model, mode):
    run = import_module("parcomp.engines.simulator").run
    check(run, *prepared(name, cost_model=cost_model, mode=mode))


@pytest.mark.parametrize("name", CASES)
def test_xla(name):
    pytest.importorskip("jax")
    check(import_module("parcomp.engines.xla").run, *planned(name))


@pytest.mark.parametrize("name", CASES)
def test_torch(name, torch_ranks):
    pytest.importorskip("torch")
    run = import_module("parcomp.engines.torch").run
    check(partial(run, ranks=torch_ranks(CASES[name][0])), *planned(name))
