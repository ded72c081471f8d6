"""Operands and attributes that make no op are refused, with the op's name and the cause."""

import re
from random import Random

import numpy as np
import pytest

import parcomp
from parcomp.engines.interpreter import evaluate
from parcomp.errors import ParcompError
from parcomp.ir.builder import KINDS
from parcomp.ir.op import declaration, signature_of
from parcomp.ir.template import decomposition
from parcomp.sharding.spec import DTYPES, Spec
from tests.op_examples import EXAMPLES, Operand, t


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "cause"),
    [
        ("add", "4x3xf32 4xf32", {}, "do not broadcast"),
        ("add", "4xf32 4xf16", {}, "operands are f32 and f16; cast one"),
        ("add", "4xf32", {}, "takes 2 operands, not 1"),
        ("exp", "4xi32", {}, "takes floats, not i32"),
        ("matmul", "4x3xf32 4x3xf32", {}, "inner sizes 3 and 4"),
        ("matmul", "4x4xf32 4x4xf32", {"transpose": True}, "did you mean 'transpose_b'"),
        ("reshape", "4x3xf32", {"shape": (5, 2)}, "12 elements"),
        ("transpose", "4x3xf32", {"perm": (0, 0)}, "repeats a dim"),
        ("reduce_sum", "4x3xf32", {"axes": (-1,)}, "count from 0"),
        ("reduce_sum", "4x3xf32", {}, "needs the attribute 'axes'"),
        ("slice", "4xf32", {"start": (1,), "stop": (5,)}, "within a dim of size 4"),
        ("conv", "1x3x8xf32 4x2x3xf32", {}, "takes 2 channels, not 3"),
        ("max_pool", "1x1x4x4xf32", {"window": (2, 2, 2), "stride": 1}, "1 or 2 entries, not 3"),
        ("gather", "4x3xf32 2xf32", {"dims": (0,)}, "takes i32 or i64"),
        ("argmax", "2147483648xf32", {"dim": 0}, "overflows i32"),
        ("dropout", "4xf32 i32", {"rate": 1.0}, "below 1"),
        ("constant", "", {"value": 300, "shape": (), "dtype": "i8"}, "i8"),
    ],
)
def test_the_message_names_the_cause(name, operands, attrs, cause):
    with pytest.raises(ParcompError, match=f"nn.{name}: .*{re.escape(cause)}"):
        signature_of(KINDS[f"nn.{name}"], tuple(t(text).spec for text in operands.split()), attrs)


def disturbed(rng, value):
    if isinstance(value, Spec):
        other = value._replace(dtype=rng.choice(DTYPES))
        shape = tuple(abs(size) for size in disturbed(rng, value.shape))
        return rng.choice([other, value._replace(shape=shape), value._replace(shape=shape)])
    if isinstance(value, tuple):
        if not value or rng.random() < 0.3:
            return rng.choice([value[1:], value + (value[-1:] or (1,)), ()])
        at = rng.randrange(len(value))
        return (*value[:at], disturbed(rng, value[at]), *value[at + 1 :])
    return rng.choice([-1, 0, 0, 1, 2, 3, 20])


def test_whatever_is_accepted_can_be_evaluated(rounds=30):
    for example in EXAMPLES:
        rng, found = Random(example.id), example.signature
        for _ in range(rounds):
            operands, attrs = list(found.operands), dict(found.attrs)
            for _ in range(rng.choice([1, 1, 2, 3])):
                key = rng.choice([*range(len(operands)), *declaration(found.kind).attrs])
                holder = operands if isinstance(key, int) else attrs
                holder[key] = disturbed(rng, holder[key])
            try:
                odd = signature_of(found.kind, tuple(operands), attrs)
            except ParcompError:
                continue
            arrays = [Operand(spec).draw(np.random.default_rng(0)) for spec in operands]
            results = odd.results_of(evaluate(odd, arrays))
            assert [x.shape for x in results] == [spec.shape for spec in odd.specs]
            if odd.kind.decompose:
                decomposition(odd)


def test_a_module_of_two_blocks_is_refused():
    with pytest.raises(ParcompError, match="a module must hold one block"):
        parcomp.parse('"builtin.module"() ({\n^a:\n^b:\n}) : () -> ()')
