"""Random ops. They draw from parcomp's own stream, which is the same under every plan."""

from __future__ import annotations

import math
from typing import Any

from parcomp.dialects.nn.dropout import random_bits
from parcomp.importers.torch.ops.table import AtenBuilder, Operand, aten
from parcomp.ir.attributes import Value, spec_of

_PRECISION = {"bf16": 8, "f16": 11}


def dropped(b: AtenBuilder, x: Value, rate: float) -> Value:
    if rate in (0, 1):
        return b.mul(x, 0) if rate else x
    key, salt = b.next_draw()
    return b.dropout(x, key, rate=rate, salt=salt)


@aten("dropout")
def dropout(b: AtenBuilder, x: Value, rate: float, train: bool) -> Value:
    return dropped(b, x, rate) if train else x


@aten("native_dropout")
def native_dropout(b: AtenBuilder, x: Value, rate: float, train: bool | None) -> list[Value | None]:
    return [dropout(b, x, rate, train is not False), None]


@aten("feature_dropout")
def feature_dropout(b: AtenBuilder, x: Value, rate: float, train: bool) -> Value:
    if not train:
        return x
    shape, dtype = spec_of(x)
    return b.mul(x, dropped(b, b.full(shape[:2] + (1,) * (len(shape) - 2), 1, dtype), rate))


def _unit(b: AtenBuilder, bits: int = 24) -> Value:
    """Uniform in f32, from 0 up to but not including 1."""
    b.draws_noise = True
    drawn = b.shift_right(random_bits(b, b.out.shape, *b.next_draw()), 32 - bits)
    return b.mul(b.to(drawn, "f32"), 2.0**-bits)


@aten("rand rand_like")
def rand(b: AtenBuilder, _: Any, generator: Any = None) -> Value:
    # With more bits than the dtype holds, some values would round up to 1.
    return _unit(b, _PRECISION.get(b.out.dtype, 24))


@aten("uniform")
def uniform(b: AtenBuilder, x: Value, low: float, high: float, generator: Any) -> Value:
    return b.add(b.mul(_unit(b), high - low), low)


@aten("bernoulli")
def bernoulli(
    b: AtenBuilder, x: Value, chance: Operand | None = None, generator: Any = None
) -> Value:
    return b.compare(_unit(b), b.typed(x if chance is None else chance, "f32"), test="lt")


@aten("randn randn_like")
def randn(b: AtenBuilder, _: Any = None, generator: Any = None) -> Value:
    # Half a step keeps both ends of the interval finite.
    centred = b.add(b.mul(_unit(b), 2), 2.0**-24 - 1)
    return b.mul(b.erf_inv(centred), math.sqrt(2))


@aten("normal_functional")
def normal(b: AtenBuilder, x: Value, mean: float, deviation: float, generator: Any) -> Value:
    return b.add(b.mul(randn(b), deviation), mean)


@aten("exponential")
def exponential(b: AtenBuilder, x: Value, rate: float, generator: Any) -> Value:
    return b.div(b.log(b.add(_unit(b, 23), 2.0**-24)), -rate)
