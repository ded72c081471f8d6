"""Reshards are carried out step by step on NumPy and compared with the target's true pieces."""

import math
from random import Random

import numpy as np
import pytest

from fuzz.layouts import SIZES, piece_of, random_layout
from parcomp.dialects.nn.reductions import COMBINE
from parcomp.ir.builder import KINDS
from parcomp.ir.op import signature_of
from parcomp.sharding.layout import Axis, Layout, coordinate, count, grid, group
from parcomp.sharding.reshard import plan_reshard
from parcomp.sharding.spec import Spec, identity

DEVICES = [*range(1, 13), 16]


def perform(step, pieces, reduce):
    if step.kind == "reshape":
        return [piece.reshape(step.shape) for piece in pieces]
    if step.kind == "resize":
        room = [(0, size) for size in step.shape]
        window = tuple(map(slice, step.shape))
        return [np.pad(piece, room, constant_values=np.nan)[window] for piece in pieces]
    if step.kind == "keep_first":
        idle = np.full(step.shape, identity(reduce, "f64"), float)
        return [idle if coordinate(r, step.attrs["over"]) else x for r, x in enumerate(pieces)]
    found = signature_of(KINDS[f"dist.{step.kind}"], (Spec(pieces[0].shape, "f64"),), step.attrs)
    assert found.spec.shape == step.shape
    return found.kind.collect(pieces, **found.attrs)


def check_reshard(shape, source, target, devices):
    rng = np.random.default_rng(0)
    terms = rng.integers(1, 4 if source.reduce == "prod" else 999, (count(source.partial), *shape))
    terms = terms.astype(float)
    whole = np.asarray(COMBINE[source.reduce].reduce(terms))
    ranks = range(devices)
    pieces = [piece_of(terms[coordinate(r, source.partial), ...], source, r) for r in ranks]
    steps = plan_reshard(shape, source, target)
    for step in steps:
        pieces = perform(step, pieces, target.reduce)
        assert {piece.shape for piece in pieces} == {step.shape}
    for rank in ranks:
        found = COMBINE[target.reduce].reduce([pieces[r] for r in group(rank, target.partial)])
        expected = piece_of(whole, target, rank)
        assert found.shape == expected.shape
        assert np.array_equal(found[expected == expected], expected[expected == expected])
    return steps


def most_held(shape, *ends):
    """The larger end, if each dim were padded as far as either end pads it."""
    extents = ([n * c for n, c in zip(end.local_shape(shape), end.counts)] for end in ends)
    return math.prod(map(max, *extents)) // min(count(end.axes) for end in ends)


def check_random_pair(seed, devices):
    rng = Random(seed)
    shape = tuple(rng.choice(SIZES[: len(SIZES) - 3 * d]) for d in range(rng.randrange(4)))
    reduce = rng.choice(["sum", "sum", "sum", "max", "min", "prod"])
    source = random_layout(rng, shape, devices, rng.random() < 0.5, reduce)
    target = random_layout(rng, shape, devices, rng.random() < 0.25)
    try:
        for step in check_reshard(shape, source, target, devices):
            assert math.prod(step.shape) <= most_held(shape, source, target)
    except Exception as error:
        error.add_note(f"{shape} on {devices} devices: {source} -> {target}")
        raise


@pytest.mark.parametrize("devices", DEVICES)
def test_any_layout_reaches_any_other_within_the_larger_end(devices):
    for seed in range(40 if devices in (1, 2, 3, 5, 7, 11) else 400):
        check_random_pair(seed, devices)


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        (Layout(grid((8, 1))), Layout(grid((1, 8))), ["all_to_all"]),
        (Layout(grid((8, 1))), Layout.whole(2), ["all_gather"]),
        (Layout.whole(2), Layout(grid((1, 8))), ["slice"]),
        (Layout(((), ()), (Axis(8, 1),)), Layout.whole(2), ["all_reduce"]),
        (Layout(((), ()), (Axis(8, 1),)), Layout(grid((8, 1))), ["reduce_scatter"]),
        (Layout(grid((8, 1))), Layout(((Axis(2, 1),), (Axis(4, 2),))), ["exchange"]),
        (Layout(grid((2, 4))), Layout(((Axis(2, 1),), (Axis(4, 2),))), ["permute"]),
    ],
)
def test_plain_changes_take_one_step(source, target, kinds):
    assert [step.kind for step in check_reshard((16, 16), source, target, 8)] == kinds
