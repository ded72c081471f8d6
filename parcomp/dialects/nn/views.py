"""Ops that give the same elements another shape or order."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Gradients, TensorOp, check_dims, check_lengths, inverse
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Dim, Factor, Rule, factors_of
from parcomp.sharding.spec import BOOL, Dims, Spec


def view_rule(x: Spec, operand: list[Any], result: list[Any]) -> Rule:
    return Rule([operand], result, x.dtype, linear=x.dtype != BOOL, view=True)


def _common_parts(old: Dims, new: Dims) -> tuple[list[Dim], list[Dim]]:
    """Cuts two shapes of one size into shared factors. What they cannot share stays whole."""
    rests = list(old), list(new)
    parts: tuple[list[list[Factor | int]], ...] = [[] for _ in old], [[] for _ in new]
    at = [0, 0]
    done = [1, 1]
    while 0 not in old and done != [math.prod(old)] * 2:
        for side in (0, 1):
            while at[side] < len(rests[side]) and rests[side][at[side]] == 1:
                at[side] += 1
        shared = math.gcd(rests[0][at[0]], rests[1][at[1]]) if done[0] == done[1] else 1
        # Where the two cannot move together, the one behind catches up alone.
        behind = int(done[1] < done[0])
        size = shared if shared > 1 else rests[behind][at[behind]]
        part = Factor(size) if shared > 1 else size
        for side in (0, 1) if shared > 1 else (behind,):
            parts[side][at[side]].append(part)
            rests[side][at[side]] //= size
            done[side] *= size
    before, after = ([(*p, r) for p, r in zip(parts[side], rests[side])] for side in (0, 1))
    return list(before), list(after)


class Reshaping(TensorOp):
    """A reshape, however its result shape is given."""

    @classmethod
    def evaluate(cls, x: np.ndarray, **attrs: Any) -> np.ndarray:
        return x.reshape(cls.rule(Spec(x.shape, "f32"), **attrs).spec.shape)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, **attrs: Any) -> Gradients:
        return (b.shaped(g, spec_of(x).shape),)

    @classmethod
    def decompose(cls, b: Builder, x: Value, **attrs: Any) -> Value:
        return b.shaped(x, cls.rule(spec_of(x), **attrs).spec.shape)


@register
class ReshapeOp(Reshaping):
    """The same elements in row-major order, in the result's shape."""

    name = "nn.reshape"
    decompose = None  # type: ignore[assignment]

    @staticmethod
    def rule(x: Spec, *, shape: Dims) -> Rule:
        fitting = math.prod(shape) == x.size and min(shape, default=0) >= 0
        require(fitting, f"{x} has {x.size} elements, which do not fill the shape {list(shape)}")
        return view_rule(x, *_common_parts(x.shape, shape))

    @staticmethod
    def evaluate(x: np.ndarray, **attrs: Any) -> np.ndarray:
        return x.reshape(attrs["shape"])


@register
class FlattenOp(Reshaping):
    """Keeps dim 0 and merges the others."""

    name = "nn.flatten"

    @staticmethod
    def rule(x: Spec) -> Rule:
        require(x.ndim > 0, "takes a tensor with a batch dim, not a scalar")
        factors = factors_of(x)
        return view_rule(x, factors, [factors[0], tuple(factors[1:])])


@register
class SqueezeOp(Reshaping):
    """Drops the dims `axes`, which have size 1."""

    name = "nn.squeeze"

    @staticmethod
    def rule(x: Spec, *, axes: Dims) -> Rule:
        check_dims("axes", axes, x.ndim)
        require(all(x.shape[d] == 1 for d in axes), f"axes must name dims of size 1 in {x}")
        factors = factors_of(x)
        return view_rule(x, factors, [f for d, f in enumerate(factors) if d not in axes])


@register
class TransposeOp(TensorOp):
    """Reorders dims: dim `i` of the result is dim `perm[i]` of the operand."""

    name = "nn.transpose"

    @staticmethod
    def rule(x: Spec, *, perm: Dims) -> Rule:
        check_lengths(x.ndim, perm=perm)
        check_dims("perm", perm, x.ndim)
        factors = factors_of(x)
        return view_rule(x, factors, [factors[d] for d in perm])

    @staticmethod
    def evaluate(x: np.ndarray, *, perm: Dims) -> np.ndarray:
        return x.transpose(perm)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, perm: Dims) -> Gradients:
        return (b.transpose(g, perm=inverse(perm)),)


@register
class BroadcastOp(TensorOp):
    """Dim `i` becomes dim `dims[i]` of the result, in rising order; dims of size 1 stretch."""

    name = "nn.broadcast"

    @staticmethod
    def rule(x: Spec, *, dims: Dims, shape: Dims) -> Rule:
        check_lengths(x.ndim, dims=dims)
        check_dims("dims", dims, len(shape))
        require(
            list(dims) == sorted(dims),
            "dims must be in increasing order; transpose the operand first",
        )
        require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
        stretches = all(size in (1, shape[d]) for size, d in zip(x.shape, dims))
        require(stretches, f"{x} does not broadcast to {list(shape)} along dims {list(dims)}")
        factors = [Factor(size) for size in shape]
        operand = [factors[d] if size == shape[d] else 1 for size, d in zip(x.shape, dims)]
        return Rule([operand], factors, x.dtype, order=factors, view=True)

    @staticmethod
    def evaluate(x: np.ndarray, *, dims: Dims, shape: Dims) -> np.ndarray:
        added = tuple(d for d in range(len(shape)) if d not in dims)
        return np.broadcast_to(np.expand_dims(x, added), shape)

    @staticmethod
    def vjp(b: Builder, g: Value, y: Value, x: Value, *, dims: Dims, shape: Dims) -> Gradients:
        kept = [d for size, d in zip(spec_of(x).shape, dims) if size == shape[d]]
        axes = tuple(d for d in range(len(shape)) if d not in kept)
        return (b.shaped(b.reduce_sum(g, axes=axes), spec_of(x).shape),)
