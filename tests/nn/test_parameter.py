import tracemalloc

import numpy as np
import pytest

from parcomp import nn
from parcomp.errors import ParcompError
from parcomp.initializers import Constant, Normal
from parcomp.sharding.layout import Layout, grid


def weight(counts=(4, 1), seed=0):
    return nn.Parameter((10, 6), "normal", name="w").shard(counts).initialize(seed)


def test_only_the_slice_that_is_asked_for_is_allocated():
    Normal().whole(nn.Batch((1,)))  # Loads SciPy.
    tracemalloc.start()
    huge = nn.Parameter((10**6, 10**6), "normal").shard([1000, 1000]).initialize()
    declared = tracemalloc.get_traced_memory()[1]
    piece = huge.piece(12_345)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert declared < 100_000
    assert piece.shape == (1000, 1000)
    assert peak < 3 * piece.nbytes


def test_slices_join_to_the_single_device_tensor():
    whole = weight((1, 1)).numpy()
    assert np.concatenate([weight().piece(r) for r in range(4)]).tobytes() == whole.tobytes()
    assert weight((3, 2)).numpy().tobytes() == whole.tobytes()
    assert not np.any(weight(seed=1).numpy() == whole)


@pytest.mark.parametrize("value", [np.zeros(3, np.float32), Constant(1.0)])
def test_assigning_before_initialisation_is_a_type_error(value):
    with pytest.raises(TypeError, match=r"test_parameter.py:\d+:1: .*initialize"):
        nn.Parameter(3).assign(value)


def test_another_dtype_is_a_type_error():
    with pytest.raises(TypeError, match="cast it to float32"):
        weight().assign(np.zeros((10, 6), np.float16))


def test_another_shape_is_a_value_error_unless_it_is_called_a_slice():
    w, rows = weight(), np.ones((3, 6), np.float32)
    expected = w.numpy()
    with pytest.raises(ValueError, match="slice_of"):
        w.assign(rows)
    with pytest.raises(ValueError, match=r"to \[1, 6\]"):
        w.assign(rows, slice_of=3)
    w.assign(rows, slice_of=1).assign(2 * rows[:1], slice_of=3)
    expected[3:6], expected[9:] = 1, 2
    np.testing.assert_array_equal(w.numpy(), expected)
    np.testing.assert_array_equal(w.piece(5), rows, "the copy on a spare device changes too")


def test_initialising_twice_changes_nothing():
    w, ones = weight(), np.ones((10, 6), np.float32)
    np.testing.assert_array_equal(w.initialize(seed=5).numpy(), weight().numpy())
    np.testing.assert_array_equal(w.assign(ones).initialize().numpy(), ones)


def test_an_initialiser_takes_effect_at_once():
    w = weight().assign(np.ones((10, 6), np.float32))
    assert (w.assign(Constant(3.0)).piece(2) == 3).all()
    np.testing.assert_array_equal(w.assign(Normal()).numpy(), weight().numpy())


def test_values_are_copied_in_and_out():
    given = np.ones((10, 6), np.float32)
    w = weight((1, 1)).assign(given)
    given[...] = w.numpy()[...] = w.piece(0)[...] = 7
    assert (w.numpy() == 1).all()


def test_values_survive_another_layout():
    values = np.arange(60, dtype=np.float32).reshape(10, 6)
    pieces = weight().assign(values).pieces(Layout(grid((1, 2))), 4)
    np.testing.assert_array_equal(np.concatenate(pieces[2:], axis=1), values)


def test_scalar():
    scalar = nn.Parameter((), "ones").initialize()
    assert scalar.numpy() == 1
    assert scalar.assign(np.float32(2)).piece(0) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Parameter((3, -1)), "not static"),
        (lambda: nn.Parameter((3, None)), "whole numbers"),
        (lambda: nn.Parameter(np.zeros((2, 2))), "whole numbers"),
        (lambda: nn.Parameter(3, "gaussian"), "no initialiser"),
        (lambda: nn.Parameter(3, np.zeros(3)), "assign"),
        (lambda: nn.Parameter(3, "normal", "i32"), "float type"),
        (lambda: nn.Parameter(3, dtype="complex64"), "dtype must be"),
        (lambda: nn.Parameter(3).shard([2, 2]), "cannot split"),
        (lambda: nn.Parameter(3).numpy(), "uninitialised"),
    ],
)
def test_bad_parameter(make, message):
    with pytest.raises(ParcompError, match=rf"test_parameter.py:\d+:1: .*{message}"):
        make()
