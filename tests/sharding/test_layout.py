import math
from random import Random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.layouts import SIZES, owned, piece_of, random_axes, random_digits, random_layout
from parcomp.sharding import shards
from parcomp.sharding.layout import canonical, divided, groups, held, joined

seeded = settings(derandomize=True, deadline=None, max_examples=200)
shapes = st.lists(st.sampled_from(SIZES[:12]), max_size=3).map(tuple)
devices = st.integers(1, 16)
generators = st.integers(0, 1 << 32).map(Random)


@seeded
@given(shapes, devices, generators)
def test_pieces_hold_what_the_layout_says_and_reassemble(shape, devices, rng):
    layout = random_layout(rng, shape, devices)
    array = np.arange(1.0, math.prod(shape) + 1).reshape(shape)
    cut = [shards.cut(array, layout, rank) for rank in range(devices)]
    for rank, piece in enumerate(cut):
        assert np.array_equal(piece, np.nan_to_num(piece_of(array, layout, rank)))
    assert np.array_equal(shards.assemble(cut, layout, shape), array)


@seeded
@given(shapes, devices, generators)
def test_groups_partition_the_devices(shape, devices, rng):
    found = groups(random_layout(rng, shape, devices).axes, devices)
    assert sorted(rank for group in found for rank in group) == list(range(devices))


@seeded
@given(st.sampled_from(SIZES), devices, generators)
def test_the_canonical_spelling_is_final(size, devices, rng):
    axes = random_axes(rng, size, random_digits(rng, devices))
    assert canonical(size, axes) == axes


@seeded
@given(st.lists(st.integers(2, 8), min_size=2, max_size=3).map(tuple), devices, generators)
def test_joining_and_dividing_dims_moves_no_element(sizes, devices, rng):
    total = math.prod(sizes)
    whole = np.arange(float(total)).reshape(sizes)
    parts = random_layout(rng, sizes, devices)
    (flat,) = random_layout(rng, (total,), devices).dims
    for shares, axes in (
        (parts.dims, joined(list(zip(sizes, parts.dims)))),
        (divided(sizes, flat), flat),
    ):
        for rank in range(devices) if shares is not None and axes is not None else ():
            local = np.nan_to_num(piece_of(whole, parts._replace(dims=shares), rank), nan=-1)
            assert np.array_equal(local.ravel(), owned(total, axes, rank))
            assert np.array_equal(local[local >= 0], held(total, axes, rank))
