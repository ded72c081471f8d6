"""Every op on XLA against its `evaluate` or `collect`."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parcomp.dialects.dist import DistOp
from parcomp.dialects.nn.elementwise import Binary, Unary
from parcomp.engines import xla
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError
from parcomp.ir.builder import KINDS, Builder
from parcomp.ir.function import Argument, Function
from parcomp.sharding.layout import Axis, Layout
from parcomp.sharding.shards import cut
from parcomp.sharding.spec import BOOL, DTYPES, FLOATS, NUMBERS, Spec, dtype_of, numpy_dtype
from tests.op_examples import EXAMPLES, assert_close


class Batch:
    """Many ops in one module, as each compilation costs far more than an op."""

    def __init__(self, devices=1):
        self.b, self.devices, self.pieces = Builder(), devices, []

    def input(self, *pieces):
        self.pieces.append([np.asarray(piece) for piece in pieces])
        return self.b.input(Spec(np.shape(pieces[0]), dtype_of(self.pieces[-1][0])))

    def module(self, outputs):
        arguments = [Argument(f"x{i}") for i in range(len(self.pieces))]
        module = Function.build(self.b, arguments, outputs)
        Function(module).set("dist.devices", self.devices)
        return module

    def check(self, outputs):
        module = self.module(outputs)
        if self.devices == 1:
            expected = [[x] for x in interpret(module, [piece for (piece,) in self.pieces])]
        else:
            expected = [self._collected(output.owner) for output in outputs]
        for output, found, wanted in zip(outputs, xla.run(module, self.pieces), expected):
            text = f"{output.owner.name}{output.owner.signature.attrs_text}"
            for ours, theirs in zip(found, wanted, strict=True):
                assert_close(ours, theirs, text + output.owner.signature.type_text)

    def _collected(self, op):
        if not op.inputs:
            return [op.on(rank, **op.signature.attrs) for rank in range(self.devices)]
        with np.errstate(all="ignore"):
            return op.collect(self.pieces[op.inputs[0].index], **op.signature.attrs)


def corners(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        numbers = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3, 49, 300]
    else:
        limits = np.iinfo(numpy_dtype(dtype))
        numbers = [0, 1, 2, 3, 7, 65, limits.max, limits.min, *([-1, -7] if limits.min else [])]
    return np.array(numbers, numpy_dtype(dtype))


@pytest.mark.parametrize("name", [name for name in KINDS if name.startswith("nn.")])
def test_examples_match_the_interpreter(name):
    batch = Batch()
    examples = [example for example in EXAMPLES if example.kind.name == name]
    assert examples
    outputs = []
    for example in examples:
        made = batch.b.op(example.kind, *map(batch.input, example.inputs()), **example.attrs)
        outputs += example.signature.results_of(made)
    batch.check(outputs)


@pytest.mark.parametrize("dtype", ["bf16", "f32", "i8", "i64", "ui32", BOOL])
def test_corner_values(dtype):
    batch, values = Batch(), corners(dtype)
    b, row, column = batch.b, batch.input(values), batch.input(values[:, None])
    outputs = [b.cast(row, dtype=other) for other in DTYPES]
    outputs += [b.compare(row, column, test=test) for test in ("eq", "ne", "lt", "ge")]
    for kind in KINDS.values():
        if issubclass(kind, Unary | Binary) and dtype in kind.dtypes:
            outputs.append(b.op(kind, *[row, column][: 1 + issubclass(kind, Binary)]))
    pairs = batch.input(np.array(list(itertools.product(values, values))))
    ties = batch.input(np.tile(values, 3))
    outputs += [b.argsort(ties, dim=0, descending=descending) for descending in (False, True)]
    slots = batch.input(np.arange(len(values) ** 2, dtype=np.int32)[:, None].repeat(2, 1) - 1)
    for reduce in ("max", "min", "sum", "prod")[: 2 if dtype == BOOL else 4]:
        outputs.append(getattr(b, f"reduce_{reduce}")(pairs, axes=(1,)))
        outputs.append(b.cumulative(pairs, dim=1, reduce=reduce))
        outputs.append(b.reduce_window(pairs, reduce=reduce, window=(1, 2)))
        outputs.append(b.scatter(pairs, slots, dims=(0,), reduce=reduce, shape=(70,)))
    batch.check(outputs)


def test_long_reductions_keep_nan_and_small_terms():
    batch, long = Batch(), np.ones((3, 4100), np.float32)
    long[0, 7] = long[1, -1] = np.nan
    outputs = []
    for dtype in FLOATS:
        x = batch.input(long.astype(numpy_dtype(dtype)))
        outputs += [
            op(x, axes=(1,)) for op in (batch.b.reduce_max, batch.b.reduce_min, batch.b.reduce_sum)
        ]
        outputs += [batch.b.matmul(x, x, transpose_b=True), batch.b.argmax(x, dim=1)]
        outputs.append(batch.b.reduce_sum(batch.b.minimum(x, 0), axes=(1,)))
        outputs.append(batch.b.reduce_window(x, reduce="max", window=(1, 4100)))
    batch.check(outputs)


def test_floor_division_by_a_constant_is_exact():
    batch = Batch()
    x = batch.input(np.arange(1, 200, dtype=np.float32)[:, None] * np.float32([41, 47, 55]))
    batch.check([batch.b.floor_div(x, divisor) for divisor in (41, 47, 55)])


def test_indices_far_outside_read_zero_and_write_nothing():
    batch = Batch()
    b, table = batch.b, batch.input(np.arange(1.0, 7.0))
    far = [-(1 << 63), -(1 << 32) + 1, -1, 2, (1 << 32) + 1, (1 << 63) - 1]
    index = batch.input(np.array(far))
    outputs = [b.gather(table, index, dims=(0,)), b.scatter(table, index, dims=(0,), shape=(4,))]
    for start in (*map(np.int64, far), np.uint64(2**64 - 1), np.uint8(200), np.int8(-3)):
        outputs.append(b.dynamic_slice(table, batch.input(start), dims=(0,), sizes=(2,)))
    batch.check(outputs)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    size=st.integers(0, 6),
    taps=st.integers(1, 3),
    steps=st.tuples(*[st.integers(1, 3)] * 3),
    padding=st.tuples(*[st.integers(-3, 6)] * 2),
)
def test_any_window(size, taps, steps, padding):
    batch, rng = Batch(), np.random.default_rng(size)
    b, image = batch.b, rng.choice(np.float32([np.nan, -np.inf, 1, 1, 2, 3]), size)
    attrs = {key: (n,) for key, n in zip(("strides", "dilation", "spread"), steps)}
    attrs["padding"] = (padding,)
    x = batch.input(image)
    pooled = b.reduce_window(x, reduce="max", window=(taps,), **attrs)
    g = batch.input(rng.random(pooled.type.get_shape(), np.float32))
    pulled = b.window_gradient(x, g, reduce="max", window=(taps,), **attrs)
    operands = (batch.input(rng.random((2, 2, n), np.float32)) for n in (size, taps))
    batch.check([pooled, pulled, b.conv(*operands, **attrs)])


GROUPS = [(Axis(6, 1),), (Axis(3, 2),), (Axis(2, 1), Axis(3, 2))]


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64", "i8", "ui64", BOOL])
def test_collectives(dtype):
    batch, rng = Batch(6), np.random.default_rng(0)
    x = batch.input(*rng.choice(corners(dtype), (6, 6, 12)))
    b, outputs = batch.b, []
    for over in GROUPS if dtype == "f32" else GROUPS[-1:]:
        for reduce in ("max", "min", "sum", "prod")[: 4 if dtype in NUMBERS else 2]:
            outputs.append(b.dist_all_reduce(x, over=over, reduce=reduce))
            outputs.append(b.dist_reduce_scatter(x, over=over, dim=1, reduce=reduce))
        outputs += [b.dist_all_gather(x, over=over, dim=dim) for dim in (0, 1)]
        outputs.append(b.dist_all_to_all(x, over=over, gather=0, split=1))
        outputs.append(b.dist_permute(x, over=over, to=over[::-1], shift=1))
        outputs.append(b.dist_slice(x, over=over, dim=1))
        outputs.append(b.dist_offset(over=over, step=-5))
        outputs.append(b.dist_offset(over=over, step=1 << 40, dtype="i64"))
    outputs.append(b.dist_all_gather(batch.input(*np.zeros((6, 0, 2))), over=GROUPS[0], dim=1))
    batch.check(outputs)
    untested = {kind for kind in KINDS.values() if issubclass(kind, DistOp)}
    untested -= {type(output.owner) for output in outputs}
    assert {kind.name for kind in untested} == {
        "dist.exchange",
        "dist.grouped_matmul",
        "dist.grouped_outer",
        "dist.reshard",
        "dist.wait",
        "dist.optimization_barrier",
    }


def test_all_to_all_of_parts_that_xla_would_lay_out_differently():
    """The first part is a transpose and the others are constants, as when padding is added."""
    batch, xs = Batch(3), np.random.default_rng(0).random((3, 2, 3, 1, 8))
    b, x = batch.b, batch.input(*xs)
    padded = b.concat(b.transpose(x, perm=(2, 1, 3, 0)), b.full((2, 3, 8, 2), 0, "f64"), dim=0)
    module = batch.module([b.dist_all_to_all(padded, over=(Axis(3, 1),), gather=3, split=0)])
    ((first, *others),) = xla.run(module, batch.pieces)
    np.testing.assert_array_equal(first, np.concatenate([x.transpose(2, 1, 3, 0) for x in xs], 3))
    assert not np.any(others)


def test_all_to_all_between_any_two_dims():
    batch, over = Batch(3), (Axis(3, 1),)
    x = batch.input(*np.random.default_rng(0).random((3, 3, 6, 9)))
    pairs = itertools.permutations(range(3), 2)
    batch.check([batch.b.dist_all_to_all(x, over=over, gather=g, split=s) for g, s in pairs])


def test_exchange_between_uneven_strided_and_crossed_layouts():
    whole, batch = np.arange(60.0).reshape(5, 12), Batch(6)
    layouts = [
        ((Axis(2, 3),), (Axis(3, 1),)),
        ((Axis(3, 2),), (Axis(2, 0), Axis(2, 1))),
        ((Axis(6, 1),), ()),
        ((), (Axis(2, 1),)),
    ]
    outputs = []
    for source, target in itertools.permutations(layouts, 2):
        x = batch.input(*(cut(whole, Layout(source), rank) for rank in range(6)))
        outputs.append(batch.b.dist_exchange(x, whole=whole.shape, source=source, target=target))
    batch.check(outputs)


def random_dims(rng, ndim):
    dims, inner = [()] * ndim, rng.choice([2, 3, 4, 6])
    for axis in (Axis(inner, 1), Axis(12 // inner, inner))[:: rng.choice([1, -1])]:
        if (dim := rng.randrange(ndim + 1)) < ndim:
            dims[dim] += (axis,)
    return tuple(dims)


def test_exchange_between_random_layouts():
    rng, batch, outputs = random.Random(0), Batch(12), []
    for shape in [(), (12,), (7, 24), (4, 5, 18), (2, 48, 3)] * 3:
        whole = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
        source, target = (random_dims(rng, len(shape)) for _ in range(2))
        x = batch.input(*(cut(whole, Layout(source), rank) for rank in range(12)))
        outputs.append(batch.b.dist_exchange(x, whole=shape, source=source, target=target))
    batch.check(outputs)


def test_wrong_pieces_are_refused_before_any_collective():
    batch = Batch(2)
    x = batch.input(*np.ones((2, 3), np.float32))
    module = batch.module([batch.b.dist_all_reduce(x, over=(Axis(2, 1),))])
    for pieces in (np.ones((3, 3), np.float32), np.ones((2, 4), np.float32), np.ones((2, 3))):
        with pytest.raises(ParcompError, match="one tensor<3xf32> for each of the 2 devices"):
            xla.run(module, [list(pieces)])
