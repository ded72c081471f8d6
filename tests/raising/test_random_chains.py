"""Random ops around a softmax, with equal sizes so that mixing up dims goes unnoticed by shapes."""

import itertools
import math
import random

import numpy as np
import pytest

import parcomp
from parcomp import Argument, Spec
from parcomp.engines.interpreter import interpret
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from tests.raising.spellings import attention_ops, raised

SIZE = 4
CUBE = (SIZE,) * 3


def random_mask(b, r, ids):
    def side():
        dim = r.randrange(3)
        if r.random() < 0.6:
            return b.add(b.positions(CUBE, dim), r.choice([0, 0, 1, -2]))
        return b.reshape(ids, shape=tuple(SIZE if d == dim else 1 for d in range(3)))

    left = b.sub(side(), side()) if r.random() < 0.3 else side()
    mask = b.compare(left, side(), test=r.choice(["eq", "ne", "lt", "le", "gt", "ge"]))
    if r.random() < 0.4:
        mask = r.choice([b.bit_and, b.bit_and, b.bit_or])(mask, random_mask(b, r, ids))
    return b.bit_not(mask) if r.random() < 0.2 else mask


def random_step(b, r, x, bias, ids):
    fill, dim = r.choice([-math.inf, -1e30, -1e30, -2.0]), r.randrange(3)
    thin = b.reduce_sum(bias, axes=tuple(r.sample(range(3), r.randrange(3))), keep_dims=True)
    steps = [
        lambda: b.select(random_mask(b, r, ids), x, fill),
        lambda: b.select(random_mask(b, r, ids), x, fill),
        lambda: b.add(x, b.select(random_mask(b, r, ids), b.scalar(0, "f64"), fill)),
        lambda: b.mul(x, b.to(random_mask(b, r, ids), "f64")),
        lambda: b.transpose(x, perm=tuple(r.sample(range(3), 3))),
        lambda: b.reshape(b.transpose(b.reshape(x, shape=(2, 8, 4)), perm=(1, 0, 2)), shape=CUBE),
        lambda: b.mul(x, r.choice([0.5, -2.0])),
        lambda: r.choice([b.add, b.sub, b.mul])(x, thin),
        lambda: b.tanh(x),
        lambda: b.sub(x, b.reduce_max(x, axes=(dim,), keep_dims=True)),
    ]
    return r.choice(steps)()


def random_module(seed):
    r, b = random.Random(seed), Builder()
    q, k, v, bias = (b.input(Spec(CUBE, "f64")) for _ in range(4))
    ids = b.input(Spec((SIZE,), "i32"))
    x = b.matmul(q, k, transpose_b=r.random() < 0.5)
    for _ in range(r.randrange(4)):
        x = random_step(b, r, x, bias, ids)
    dim = r.choice([2, 2, 2, 1, 0])
    if r.random() < 0.5:
        x = b.softmax(x, dim=dim)
    else:
        x = b.exp(b.sub(x, b.reduce_max(x, axes=(dim,), keep_dims=True)))
        x = b.div(x, b.reduce_sum(x, axes=(r.choice([dim, 2]),), keep_dims=True))
    if r.random() < 0.3:
        x = random_step(b, r, x, bias, ids)
    loss = b.reduce_sum(b.sin(b.matmul(x, v, transpose_a=r.random() < 0.2)), axes=(0, 1, 2))
    arguments = [
        *(Argument(name, "parameter") for name in ("q", "k", "v", "bias")),
        Argument("ids"),
    ]
    return Function.build(b, arguments, [loss])


def step_of(module):
    return parcomp.PassManager("decompose,autodiff", train=True).run(module).lowered


def count_raised(seed):
    """Raises it before and after differentiating it. The ops as they were are the reference."""
    rng, module = np.random.default_rng(seed), random_module(seed)
    arrays = [*rng.normal(size=(4, *CUBE)), rng.integers(0, 3, SIZE, np.int32)]
    step = step_of(module)
    wanted = interpret(step, arrays)
    forms = step_of(raised(module)), raised(step)
    for form in forms:
        for ours, theirs in zip(interpret(form, arrays), wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-8, err_msg=f"seed {seed}")
            if np.isnan(wanted[0]):
                break
    return sum(bool(attention_ops(form)) for form in forms)


def test_whatever_is_raised_computes_the_same():
    seeds = range(80)
    assert sum(map(count_raised, seeds)) > len(seeds) // 4


@pytest.mark.parametrize("test", ["eq", "lt", "le", "gt", "ge"])
def test_each_comparison_of_positions_becomes_its_own_band(test):
    rng = np.random.default_rng(0)
    arrays = list(rng.normal(size=(3, *CUBE)))
    for shift, dims, negated in itertools.product((-1, 0, 2), ((1, 2), (2, 1)), (False, True)):
        b = Builder()
        q, k, v = (b.input(Spec(CUBE, "f64")) for _ in arrays)
        left, right = (b.positions(CUBE, dim) for dim in dims)
        mask, scores = b.compare(b.add(left, shift), right, test=test), b.matmul(q, k)
        scores = b.select(mask, -1e30, scores) if negated else b.select(mask, scores, -1e30)
        y = b.matmul(b.softmax(scores, dim=2), v)
        module = Function.build(b, list(map(Argument, "qkv")), [y])
        (op,) = attention_ops(after := raised(module))
        assert len(op.inputs) == 3 or (negated and test == "eq")
        np.testing.assert_allclose(interpret(after, arrays), interpret(module, arrays), atol=1e-9)
