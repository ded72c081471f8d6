"""Small programs on which other partitioners gave a wrong value or crashed, with the right values.

A case builds its program on a `Script`, and returns each result with what it must be. The
gradients are those of the first result.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import parcomp
from parcomp.dialects.nn.dropout import DropoutOp
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.verifier import name_ops
from parcomp.sharding.layout import Layout, grid
from parcomp.sharding.spec import Spec, dtype_of

CASES = {}


class Script(Builder):
    def __init__(self, devices):
        super().__init__()
        self.devices, self.arguments, self.arrays = devices, [], []
        self.gradients, self.result_splits, self.options = {}, {}, {}
        self.rng = np.random.default_rng(0)

    def given(self, values, split=None, gradient=None):
        """An argument that arrives cut into `split` pieces."""
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        name = f"x{len(self.arrays)}"
        if gradient is not None:
            self.gradients[name] = gradient
        role = "data" if gradient is None else "parameter"
        self.arguments.append(Argument(name, role, pin=split and Layout(grid(split))))
        self.arrays.append(array)
        return self.input(Spec(array.shape, dtype_of(array)))

    def random(self, *shape):
        return self.rng.standard_normal(shape) + 0.5

    def planned(self, outputs, **options):
        results = [Result(pin=self.result_splits.get(output)) for output in outputs]
        module = Function.build(self, self.arguments, outputs, results)
        name_ops(Function(module))
        if self.gradients:
            options["objectives"] = (parcomp.Objective(0, tuple(self.gradients), None),)
        options = {"mode": "propagate"} | options | self.options
        return parcomp.parallelize(module, devices=self.devices, **options)


def case(devices, *variants):
    def register(build):
        for variant in variants or [None]:
            name = build.__name__ + (f"-{variant}".replace(" ", "") if variants else "")
            CASES[name] = devices, (lambda s, v=variant: build(s, v)) if variants else build
        return build

    return register


def total(s, x):
    return s.reduce_sum(x, axes=tuple(range(len(x.type.get_shape()))))


@case(2, 3, 1)
def mean_of_unequal_pieces(s, rows):
    x = s.given(np.arange(rows * 4.0).reshape(rows, 4), (2, 1))
    strategy = [[2, 1]] if rows > 1 else None
    return [(s.reduce_mean(x, axes=(0, 1), strategy=strategy), {3: 5.5, 1: 1.5}[rows])]


@case(4)
def mean_with_an_empty_piece(s):
    """A dim of 1 is gathered first, so this takes a longer one to reduce an empty piece."""
    x = s.given(np.arange(12.0).reshape(3, 4), (4, 1))
    return [(s.reduce_mean(x, axes=(0, 1), strategy=[[4, 1]]), 5.5)]


@case(2, "literal", "tensor")
def constant_added_to_a_pending_sum(s, form):
    x = s.reduce_sum(s.given(np.arange(10.0)[:, None], (2, 1)), axes=(0, 1), strategy=[[2, 1]])
    return [(s.add(x, 10 if form == "literal" else s.given(10.0)), 55)]


@case(2)
def argmax_across_pieces(s):
    return [(s.argmax(s.given([9.0, 2, 1, 7], (2,)), dim=0, strategy=[[2]]), 0)]


@case(8)
def softmax_of_large_split_logits(s):
    logits = 30 + s.random(2, 64)
    weights = np.exp(logits - 30)
    found = s.softmax(s.given(logits, (1, 8)), dim=1, strategy=[[1, 8]])
    return [(found, weights / weights.sum(1, keepdims=True))]


@case(4)
def flattening_unequal_and_empty_pieces(s):
    x = s.random(6, 256)
    flat = s.reshape(s.given(x, (4, 1)), shape=(1536,))
    return [(s.neg(flat, strategy=[[4]]), -x.ravel())]


@case(4)
def factoring_a_split_dim(s):
    x = s.random(3, 30720)
    return [(s.reshape(s.given(x, (1, 4)), shape=(3, 6, 5120)), x.reshape(3, 6, 5120))]


@case(2, 6, 1)
def padding_row_of_a_split_table(s, padding):
    table, ids = s.random(8, 4), np.array([1, 5, 6, 5, 0, 2, 3, 4, 7])
    uses = np.bincount(ids)[:, None] * (np.arange(8) != padding)[:, None] * np.ones(4)
    rows = s.given(table, (2, 1), gradient=uses)
    index = s.given(ids)
    found = s.gather(rows, index, dims=(0,), strategy=[[2, 1], [1]])
    frozen = s.shaped(s.compare(index, padding, test="eq"), (9, 1))
    return [(total(s, s.select(frozen, s.stop_gradient(found), found)), table[ids].sum())]


@case(2, 4, 6)
def two_lookups_split_by_vocabulary(s, width):
    lookups = (s.random(10, 4), [0, 9, 3]), (s.random(10, width), [7, 2, 5])
    return [
        (s.gather(s.given(t, (2, 1)), s.given(i), dims=(0,), strategy=[[2, 1], [1]]), t[i])
        for t, i in lookups
    ]


def dropped(shape):
    return DropoutOp.evaluate(np.ones(shape), np.array(5), rate=0.5, salt=0)


@case(8, (1, 1), (4, 1), (1, 4), (8, 1))
def dropout_under_any_split(s, split):
    x = s.given(np.ones((8, 8)), split)
    return [(s.dropout(x, s.given(5), rate=0.5, strategy=[split, []]), dropped((8, 8)))]


@case(4)
def dropout_on_halves_with_copies(s):
    expected = dropped((8, 16))
    assert 0.3 < np.mean(expected[:4] == expected[4:]) < 0.7
    x = s.given(np.ones((8, 16)), (2, 1))
    return [(s.dropout(x, s.given(5), rate=0.5, strategy=[[2, 1], []]), expected)]


@case(2)
def bias_after_a_split_contraction(s):
    x, w, bias = s.random(2, 4), s.random(4, 3), s.random(3)
    product = s.matmul(s.given(x, (1, 2)), s.given(w, (2, 1)), strategy=[[1, 2], [2, 1]])
    y = s.add(product, s.given(bias, gradient=[2, 2, 2]))
    return [(total(s, y), (x @ w + bias).sum()), (y, x @ w + bias)]


@case(2)
def epsilon_after_a_split_norm(s):
    g = s.given([[1.0, 1], [2, 2]], (2, 1))
    squares = s.reduce_sum(s.mul(g, g), axes=(0, 1), strategy=[[2, 1]])
    return [(s.add(s.sqrt(squares), 1), math.sqrt(10) + 1)]


@case(2)
def clipping_by_the_global_norm(s):
    slope = np.array([[1.0, 1], [2, 2]])
    loss = total(s, s.mul(s.given(np.ones((2, 2)), (2, 1)), s.given(slope), strategy=[[2, 1]] * 2))
    s.arguments[0] = replace(s.arguments[0], role="parameter")
    s.options = {"train": True, "optimizer": parcomp.SGD(learning_rate=1, clip_norm=1)}
    return [(loss, 6), (None, 1 - slope / math.sqrt(10))]


@case(2)
def clipping_a_gradient_as_small_as_epsilon(s):
    slope = 1e-6 * np.array([[1.0, 1], [2, 2]])
    loss = total(s, s.mul(s.given(np.ones((2, 2)), (2, 1)), s.given(slope), strategy=[[2, 1]] * 2))
    s.arguments[0] = replace(s.arguments[0], role="parameter")
    s.options = {"train": True, "optimizer": parcomp.SGD(learning_rate=1e6, clip_norm=1e-6)}
    return [(loss, 6e-6), (None, 1 - 1e6 * slope / (math.sqrt(10) + 1))]


@case(2)
def extremes_of_a_pending_sum(s):
    x = s.reduce_sum(s.given([[5.0, 0], [-5, 1]], (2, 1)), axes=(0,), strategy=[[2, 1]])
    return [(s.reduce_max(x, axes=(0,)), 1), (s.reduce_min(x, axes=(0,)), 0), (s.l2_loss(x), 0.5)]


@case(2)
def batch_norm_over_a_split_batch(s):
    x = s.given([[0.0], [0], [2], [2]], (2, 1))
    vectors = [s.given([value]) for value in (2.0, 3.0, 7.0, 7.0)]
    y = s.batch_norm(x, *vectors, training=True, epsilon=3, strategy=[[2, 1], *[[1]] * 4])
    return [(y, [[2], [2], [4], [4]])]


@case(4)
def stretching_a_split_dim_of_one(s):
    row = s.random(1, 4)
    return [(s.neg(s.expanded(s.given(row, (4, 1)), (4, 4)), strategy=[[4, 1]]), -row[[0] * 4])]


@case(6)
def contraction_of_unequal_pieces(s):
    x, w = s.random(9, 16), s.random(16, 10)
    return [(s.matmul(s.given(x, (1, 6)), s.given(w, (6, 1)), strategy=[[1, 6], [6, 1]]), x @ w)]


@case(8, (8, 1), (2, 4))
def shifting_rows_across_pieces(s, split):
    x = s.random(16, 16)
    held = s.given(x, split)
    moved = s.dynamic_update(
        held, s.slice(held, start=(1, 0), stop=(16, 16)), s.given(0), dims=(0,)
    )
    filled = s.dynamic_update(moved, s.full((1, 16), 7, "f32"), s.given(15), dims=(0,))
    s.result_splits[filled] = Layout(grid(split))
    return [(filled, np.vstack([x[1:], np.full(16, 7)]))]


@case(8, 1, 2)
def strided_convolution_with_split_kernel_and_bias(s, stride):
    x, w, bias = s.random(8, 32, 8, 8), s.random(16, 32, 3, 3), s.random(16, 1, 1)
    patches = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.einsum("nchwij,ocij->nohw", patches[:, :, ::stride, ::stride], w) + bias
    split = (8, 1, 1, 1)
    y = s.conv(s.given(x, split), s.given(w, split), strides=[stride] * 2, padding=[(1, 1)] * 2)
    return [(s.add(y, s.given(bias, (8, 1, 1))), expected)]


@case(2, "gradient", "update")
def tied_table(s, wanted):
    table, ids, weights = s.random(16, 8), np.array([3, 12, 3, 9]), s.random(4, 16)
    gradient = weights.T @ table[ids]
    np.add.at(gradient, ids, weights @ table)
    tied = s.given(table, (2, 1), gradient=gradient)
    rows = s.gather(tied, s.given(ids), dims=(0,), strategy=[[2, 1], [1]])
    logits = s.matmul(rows, tied, transpose_b=True, strategy=[[1, 1], [2, 1]])
    loss = total(s, s.mul(logits, s.given(weights))), (table[ids] @ table.T * weights).sum()
    if wanted == "gradient":
        return [loss]
    s.gradients, s.options = {}, {"train": True, "optimizer": parcomp.SGD(learning_rate=0.5)}
    return [loss, (None, table - 0.5 * gradient)]


@case(4)
def sum_pending_over_two_axes(s):
    x, w = s.random(8, 16), s.random(16, 8)
    y = s.matmul(s.given(x, (1, 4)), s.given(w, (4, 1)), strategy=[[1, 4], [4, 1]])
    s.result_splits[y] = Layout(grid((2, 1)))
    return [(y, x @ w)]


@case(8)
def reshard_between_unrelated_splits(s):
    x = s.random(16, 16, 16)
    held = s.given(x, (2, 1, 4))
    twice = s.add(held, held, strategy=[[2, 1, 4]] * 2)
    return [(s.add(twice, twice, strategy=[[1, 8, 1]] * 2), 4 * x)]


@case(8)
def scalar_beside_split_router_scores(s):
    scores = s.random(8, 4, 8)
    best = s.top_k(s.given(scores, (8, 1, 1)), dim=2, k=2, strategy=[[8, 1, 1]])
    return [(s.mul(best, 2.5), 2.5 * np.sort(scores)[..., :-3:-1])]


@case(8)
def pin_that_does_not_divide(s):
    x = s.random(17, 16)
    return [(s.relu(s.given(x, (8, 1))), np.maximum(x, 0))]


@case(4)
def gradient_that_pads_the_front_of_a_dim(s):
    x, weights = s.random(8, 4, 36), s.random(8, 4, 12)
    held = s.given(x, gradient=np.pad(weights, [(0, 0), (0, 0), (24, 0)]))
    third = s.slice(held, start=(0, 0, 24), stop=(8, 4, 36))
    s.options = {"mode": "auto"}
    return [(total(s, s.mul(third, s.given(weights))), (x[..., 24:] * weights).sum())]


@case(8, "free", "apart")
def parameter_read_directly_and_through_a_reshape(s, readers):
    """Left free, so small a program is not split at all."""
    p, x = s.random(4, 1024, 1), s.random(4, 1024, 1)
    held = s.given(p, gradient=2 * (p + x) + (p > 0) + 3)
    by_rows, by_columns = ([[4, 2, 1]] * 2, [[1, 8, 1]]) if readers == "apart" else (None, None)
    shifted = s.add(held, s.given(x), strategy=by_rows)
    flat = s.reshape(held, shape=(4, 1024), strategy=by_columns)
    loss = s.add(total(s, s.mul(shifted, shifted)), total(s, s.add(s.relu(flat), s.mul(flat, 3))))
    s.options = {"mode": "auto"}
    return [(loss, ((p + x) ** 2 + np.maximum(p, 0) + 3 * p).sum())]


def on_two_devices_by_expert(s, rows, w, ids):
    """Rows `[groups, 2, rows, 1]` times the two experts' numbers, which are on a device each."""
    strategy = [[1, 2, 1, 1], [2, 1, 1], [1, 2, 1]]
    return s.grouped_matmul(rows, w, ids, home=1, dtype="f32", strategy=strategy)


@case(2)
def gradients_of_experts_are_divided_like_the_others(s):
    x = np.arange(1.0, 5).reshape(1, 2, 2, 1)
    w = s.given(np.ones((2, 1, 1)), (2, 1, 1), gradient=[[[1]], [[1.5]]])
    ids = s.given([[[0, 1], [0, 1]]], (1, 2, 1))
    y = on_two_devices_by_expert(s, s.given(x, (1, 2, 1, 1)), w, ids)
    return [(s.reduce_mean(y, axes=(0, 1, 2, 3)), 2.5)]


@case(2, "at home", "strays")
def gradient_of_the_router_counts_all_experts(s, where):
    order = slice(None, None, 1 if where == "at home" else -1)
    scale, w = s.given(1.0, gradient=12), s.given([[[2.0]], [[5.0]]], (2, 1, 1))
    gates = s.mul(scale, s.given(np.reshape([1.0, 2][order], (1, 2, 1, 1))))
    token = s.broadcast(s.given(1.0), dims=(), shape=(1, 2, 1, 1))
    y = on_two_devices_by_expert(s, token, w, s.given(np.reshape([0, 1][order], (1, 2, 1))))
    return [(total(s, s.mul(y, gates)), 12)]


@case(2)
def labels_shifted_across_a_balanced_sequence(s):
    """Each position attends only to the embedding of its own label."""
    tokens = s.given([10, 11, 12, 13], (2,))
    labels = s.pad(s.slice(tokens, start=(1,), stop=(4,)), -100, low=(0,), high=(1,), interior=(0,))
    column = s.reshape(s.to(labels, "f32"), shape=(4, 1))
    q, itself = s.given(np.zeros((4, 1)), (2, 1)), s.given(np.where(np.eye(4), 0, -np.inf))
    strategy = [[2, 1], [1, 1], [1, 1], [2, 1]]
    y = s.attention(q, q, column, itself, scale=1.0, causal=True, strategy=strategy)
    return [(y, [[11], [12], [13], [-100]])]


@case(2, 7, 6)
def causal_attention_over_a_length_that_does_not_divide(s, length):
    """Of 7 tokens the pieces are unequal, and of 6 the halves of each piece are."""
    shares, values = 1 / np.arange(1.0, length + 1), np.arange(float(length))[:, None]
    q, k = s.given(np.zeros((length, 1)), (2, 1)), s.given(s.random(length, 1), (2, 1))
    v = s.given(values, (2, 1), gradient=shares[::-1].cumsum()[::-1, None])
    y = s.attention(q, k, v, scale=1.0, causal=True, strategy=[[2, 1], [1, 1], [1, 1]])
    return [(total(s, y), values.sum() / 2), (y, values / 2)]


def prepared(name, **options):
    """The planned case, its arguments, and all its right results. None stands for an update."""
    devices, build = CASES[name]
    script = Script(devices)
    outputs, expected = zip(*build(script))
    program = script.planned([x for x in outputs if x is not None], **options)
    return program, script.arrays, [*expected, *script.gradients.values()]
