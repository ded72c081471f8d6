"""Sums that the torch engine merges with their terms, and inputs that it overwrites."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parcomp
from parcomp import nn
from parcomp.ir.op import literal_attribute
from tests.engines.test_torch_ops import check_built, gradient_step

SIZE = 3


def backward(build):
    """`build`, with its ops in the backward pass."""

    def marked(b, *inputs):
        b.attributes = {"phase": literal_attribute("phase", "backward")}
        return build(b, *inputs)

    return marked


def code_of(build, shapes=((SIZE, SIZE),) * 3, dtype=np.float64):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(0.1, 0.6, shape).astype(dtype) for shape in shapes]
    return check_built(build, *arrays).split("\n\n\n")[1]


def silu_gradient(b, g, x):
    gate = b.sigmoid(x)
    return b.add(b.mul(g, gate), b.sigmoid_gradient(b.mul(g, x), gate))


@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.data())
def test_merged_sums_never_change_a_result(data):
    def build(b, *values):
        values = list(values)
        half = b.full((), 0.5, "f64")
        moves = [
            lambda x, y, z: b.add(x, b.mul(y, z)),
            lambda x, y, z: b.sub(x, b.mul(y, z)),
            lambda x, y, z: b.sub(b.mul(y, half), x),
            lambda x, y, z: b.sub(x, b.mul(half, y)),
            lambda x, y, z: b.add(b.matmul(y, z, transpose_a=True), x),
            lambda x, y, z: b.add(x, b.matmul(y, z, transpose_b=True)),
            lambda x, y, z: b.sub(x, b.matmul(y, z)),
            lambda x, y, z: silu_gradient(b, x, y),
            lambda x, y, z: b.add(x, y),
            lambda x, y, z: b.mul(x, y),
            lambda x, y, z: b.transpose(x, perm=(1, 0)),
            lambda x, y, z: b.tanh(x),
        ]
        for _ in range(7):
            operands = (data.draw(st.sampled_from(values[-3:])) for _ in range(3))
            values.append(data.draw(st.sampled_from(moves))(*operands))
        return [values[-1], data.draw(st.sampled_from(values))]

    code_of(backward(build))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("build", "kernel"),
    [
        (lambda b, x, y, z: b.sub(x, b.mul(y, z)), "addcmul("),
        (lambda b, x, y, z: b.sub(x, b.mul(b.exp(y), 0.125)), "alpha=-0.125, out="),
        (lambda b, x, y, z: b.add(b.exp(x), b.matmul(y, z)), "add_product("),
    ],
)
def test_only_sums_after_the_forward_pass_are_merged(build, kernel, dtype):
    def listed(b, *inputs):
        return [build(b, *inputs)]

    assert kernel in code_of(backward(listed), dtype=dtype)
    assert kernel not in code_of(listed, dtype=dtype)


@pytest.mark.parametrize(
    ("shapes", "contract"),
    [
        ([(2, 3, 5), (2, 3, 4), (4, 5)], ((2, 0),)),
        ([(4, 5), (2, 3, 4), (2, 3, 5)], ((0, 0), (1, 1))),
        ([(3, 5), (2, 3, 4), (4, 5, 2)], ((0, 2), (2, 0))),
        ([(2, 3), (2, 3, 4), (4,)], ((2, 0),)),
    ],
)
def test_any_contraction_adds_to_a_dead_buffer(shapes, contract):
    def build(b, total, x, y):
        return [b.add(b.exp(total), b.dot(x, y, contract=contract, dtype="f64"))]

    assert "add_product(" in code_of(backward(build), shapes)


@pytest.mark.parametrize(
    "decide",
    [
        lambda b, x: b.compare(x, 0.5, test="gt"),
        lambda b, x: b.argsort(x, dim=1),
        lambda b, x: b.cast(x, dtype="i32"),
        lambda b, x: b.floor(x),
    ],
)
def test_what_feeds_a_decision_rounds_as_it_did_the_first_time(decide):
    def build(b, x, y, z):
        return [decide(b, b.tanh(b.add(x, b.mul(y, z))))]

    assert "addcmul" not in code_of(backward(build))


def test_the_gradient_of_silu_is_one_kernel_that_keeps_no_sigmoid():
    x = np.random.default_rng(0).standard_normal((4, 4)).astype(np.float32)
    step = gradient_step(lambda b, x: [b.mul(x, b.sigmoid(x))], x)
    assert "silu_backward" in step and "sigmoid_backward" not in step and ".mul_(x0)" in step


class Deep(nn.Layer):
    def __init__(self):
        self.layers = [nn.Dense(8, 8) for _ in range(4)]

    def forward(self, x, labels):
        for layer in self.layers:
            x = nn.tanh(layer(x))
        return nn.cross_entropy(x, labels)


@pytest.mark.parametrize("stages", [1, 2])
def test_each_micro_batch_adds_its_weight_gradients_in_place(stages):
    module = nn.trace(Deep(), np.zeros((8, 8), np.float32), np.zeros(8, np.int32))
    options = {"devices": stages, "stages": stages, "micro_batches": 4, "optimizer": "sgd"}
    source = parcomp.parallelize(module, **options).emit("torch")
    assert source.count("= add_product(") == 4
