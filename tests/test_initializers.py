import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from parcomp.errors import ParcompError
from parcomp.initializers import Constant, He, Normal, Ones, Uniform, Xavier, Zeros, parse
from parcomp.sharding.layout import Axis, Layout, grid
from parcomp.sharding.shards import cut
from parcomp.sharding.spec import Spec

RANDOM = [Uniform(-1.0, 2.0), Normal(0.5, 0.02), Xavier(2.0), He(0.1)]
ALL = [Zeros(), Ones(), Constant(0.25), *RANDOM]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(ALL),
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3)), min_size=1, max_size=3),
    st.sampled_from(["f16", "bf16", "f32", "f64"]),
    st.integers(1, 2),
)
def test_pieces_are_the_bits_of_the_whole(init, dims, dtype, copies):
    shape, counts = zip(*dims)
    spec, layout = Spec(shape, dtype), Layout(grid(counts))
    whole = init.whole(spec, 7, "w")
    for rank in range(math.prod(counts) * copies):
        piece = init.piece(spec, layout, rank, 7, "w")
        assert piece.dtype == whole.dtype
        assert piece.tobytes() == cut(whole, layout, rank).tobytes()


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((24, 5), ((Axis(3, 0), Axis(4, 1)), ())), ((3, 70_001), ((), (Axis(2, 1),))), ((), ())],
    ids=["strided", "several chunks", "scalar"],
)
def test_unusual_pieces(shape, dims):
    spec, layout = Spec(shape, "f32"), Layout(dims)
    for rank in range(4):
        expected = cut(Normal().whole(spec), layout, rank)
        np.testing.assert_array_equal(Normal().piece(spec, layout, rank), expected)


@pytest.mark.parametrize("init", RANDOM, ids=str)
def test_seed_and_name_give_unrelated_values(init):
    spec = Spec((100, 100), "f32")
    draws = [init.whole(spec, *key).ravel() for key in [(0, "a"), (1, "a"), (0, "b")]]
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.04


@pytest.mark.parametrize(
    ("init", "distribution"),
    [
        (Uniform(-1, 2), stats.uniform(-1, 3)),
        (Normal(0.5, 0.02), stats.norm(0.5, 0.02)),
        (Xavier(), stats.uniform(-math.sqrt(6 / 1350), 2 * math.sqrt(6 / 1350))),
        (He(), stats.norm(0, math.sqrt(2 / 450))),
        (He(1.0, 1), stats.norm(0, math.sqrt(1 / 900))),
    ],
)
def test_distribution(init, distribution):
    values = init.whole(Spec((100, 50, 3, 3), "f64")).ravel()
    assert stats.kstest(values, distribution.cdf).pvalue > 0.01


def test_a_seed_means_the_same_in_every_version():
    assert Uniform(0, 1000).whole(Spec((4,), "i32"), 0, "w").tolist() == [606, 365, 116, 96]


def test_integer_uniform_leaves_out_its_top():
    assert set(Uniform(-2, 2).whole(Spec((1000,), "i8")).tolist()) == {-2, -1, 0, 1}


def test_memory_follows_the_piece_not_the_tensor():
    spec, layout = Spec((10**6, 10**6), "f32"), Layout(grid((1000, 1000)))
    tracemalloc.start()
    piece = Normal().piece(spec, layout, 999_999)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert piece.shape == (1000, 1000)
    assert peak < 2 * piece.nbytes


@pytest.mark.parametrize("init", [*ALL, Constant(-math.inf), Constant(2**62 + 1)], ids=str)
def test_text_round_trips(init):
    assert parse(str(init)) == init


def test_stored_text():
    assert list(map(str, ALL)) == [
        *("zeros", "ones", "constant(0.25)", "uniform(-1.0, 2.0)"),
        *("normal(0.5, 0.02)", "xavier(2.0)", "he(0.1, 0)"),
    ]


@pytest.mark.parametrize(
    ("text", "dtype", "message"),
    [
        ("", "f32", "write it as"),
        ("norml", "f32", "did you mean 'normal'"),
        ("normal(a, b)", "f32", r"write normal\(mean, std\)"),
        ("zeros(1)", "f32", "write just zeros"),
        ("constant", "f32", r"write constant\(value\)"),
        ("normal(0, -1)", "f32", "std is negative"),
        ("normal(nan)", "f32", "finite"),
        ("uniform(2, 1)", "f32", "swap"),
        ("he(0, 2)", "f32", "has no dim 2"),
        ("normal", "i32", "use a float type"),
        ("constant(0.5)", "i32", "cannot hold"),
        ("constant(nan)", "i32", "cannot hold"),
        ("uniform(0, 1000)", "i8", "within -128 to 128"),
    ],
)
def test_bad_initialiser(text, dtype, message):
    with pytest.raises(ParcompError, match=message):
        parse(text).whole(Spec((2, 2), dtype))
