"""Merges sums of the backward pass and the update with their terms, into single kernels of torch.

A merged kernel rounds differently. The forward pass is therefore left alone, and so is all that
feeds a decision: a recomputed value must equal the first one, or the gradient of a maximum or of
a router's choice would not find its place.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from parcomp.dialects.nn.contractions import DotOp, MatmulOp
from parcomp.engines.torch.spelling import call
from parcomp.engines.torch.statements import Listing, Statement, Variable, needed_for
from parcomp.engines.torch.table import Code, as_matrices, gradient_kernel
from parcomp.ir.op import Signature
from parcomp.sharding.spec import FLOATS, Pairs

FUSED = "fused"
_STEPWISE = {
    f"nn.{name}"
    for name in ("floor", "ceil", "round", "sign", "rem", "floor_div", "window_gradient")
}


class Merge(NamedTuple):
    """What can stand for a sum."""

    code: Code
    operands: tuple[Variable, ...]
    parts: tuple[Statement, ...]
    """The statements that it takes in."""


def fuse(listing: Listing) -> None:
    """Rewrites the listing and the bodies of its loops."""
    statements = listing.statements
    exact = needed_for([x for s in statements if _decides(s) for x in s.operands])
    uses = Counter([*(x for s in statements for x in s.operands), *listing.outputs])
    time_of = {statement: time for time, statement in enumerate(statements)}
    at: dict[int, Statement] = dict(enumerate(statements))

    def start_of(merge: Merge) -> int | None:
        """It runs where its first part did, so that no operand is held longer than planned."""
        if any(part.phase == "forward" or uses[part.results[0]] > 1 for part in merge.parts):
            return None
        start = min(time_of[part] for part in merge.parts)
        return start if all(time_of[x.maker] < start for x in merge.operands if x.maker) else None

    for statement in statements:
        if statement in exact:
            continue
        if statement.loop:
            fuse(statement.loop)
        for merge in _merges(statement):
            if (start := start_of(merge)) is not None:
                phase, (result,) = at[start].phase, statement.results
                for old in (statement, *merge.parts):
                    del at[time_of[old]]
                    uses.subtract(old.operands)
                at[start] = result.maker = Statement(
                    merge.code, merge.operands, (result,), FUSED, phase
                )
                time_of[result.maker] = start
                uses.update(merge.operands)
                break
    listing.statements = [at[time] for time in sorted(at)]


def _decides(statement: Statement) -> bool:
    """Whether the last bit of an operand can change the result a lot, as in a comparison, a sort
    or a cast to integers. A test of scalars, as in clipping, matches no elements."""
    if statement.loop:
        return any(map(_decides, statement.loop.statements))
    if not any(x.spec and x.spec.ndim and x.spec.dtype in FLOATS for x in statement.operands):
        return False
    gives_integers = any(x.spec and x.spec.dtype not in FLOATS for x in statement.results)
    return gives_integers or statement.kind in _STEPWISE


def _merges(total: Statement) -> Iterator[Merge]:
    """The ways to merge a sum or a difference of floats, of which neither side is broadcast."""
    if total.kind not in ("nn.add", "nn.sub") or len(total.operands) != 2:
        return
    spec = total.results[0].spec
    if not spec or spec.dtype not in FLOATS or any(x.spec != spec for x in total.operands):
        return
    sign = 1 if total.kind == "nn.add" else -1
    orders = [total.operands, total.operands[::-1]] if sign == 1 else [total.operands]
    for base, term in orders if sign == 1 else ():
        yield from _silu_gradient(base, term)
    for base, term in orders:
        if term.maker and term.maker.kind == "nn.mul":
            yield from _added_multiple(base, term.maker, sign)
        elif term.maker and sign == 1:
            yield from _added_contraction(base, term.maker)


def _made_by(x: Variable, kind: str) -> tuple[Variable, ...]:
    """The operands of the op that makes `x`, if it is of that kind and broadcasts none."""
    if x.maker and x.maker.kind == kind and all(y.spec == x.spec for y in x.maker.operands):
        return x.maker.operands
    return ()


def _silu_gradient(direct: Variable, through_gate: Variable) -> Iterator[Merge]:
    """`g * s + sigmoid_gradient(g * x, s)`, where `s` is the sigmoid of `x`. It needs no `s`."""
    if not (operands := _made_by(through_gate, "nn.sigmoid_gradient")):
        return
    scaled, gate = operands
    for x in _made_by(gate, "nn.sigmoid"):
        for g in _made_by(scaled, "nn.mul"):
            factors = [Counter(_made_by(each, "nn.mul")) for each in (direct, scaled)]
            if factors == [Counter([g, gate]), Counter([g, x])]:
                parts = tuple(v.maker for v in (direct, scaled, through_gate) if v.maker)
                yield Merge(gradient_kernel("silu", "$0", "$1"), (g, x), parts)


def _added_multiple(base: Variable, product: Statement, sign: int) -> Iterator[Merge]:
    """`base + sign * x * y`, where `y` may be a number."""
    if product.number is None:
        kernel, slots, options = "addcmul", ["$1", "$2"], {"value": None if sign == 1 else sign}
    elif math.isfinite(product.number):
        kernel, slots, options = "add", ["$1"], {"alpha": sign * product.number}
    else:
        return
    text = call(f"torch.{kernel}", "$0", *slots, **options)
    into = {slot: f"{text[:-1]}, out={slot})" for slot in slots}
    into["$0"] = call(f"$0.{kernel}_", *slots, **options)
    yield Merge(Code(text, into), (base, *product.operands), (product,))


def _contracted(op: Signature) -> Pairs:
    """The pairs of dims that an op sums over, if it is one product of matrices in one dtype."""
    if any(spec.dtype != op.spec.dtype for spec in op.operands):
        return ()
    if op.kind is DotOp and not op.attrs["batch"]:
        return op.attrs["contract"]
    if op.kind is MatmulOp and op.operands[0].ndim >= op.operands[1].ndim == 2:
        return ((op.operands[0].ndim - 1 - op.attrs["transpose_a"], int(op.attrs["transpose_b"])),)
    return ()


def _added_contraction(base: Variable, product: Statement) -> Iterator[Merge]:
    """The kernel writes over `base`, so it must not read that too."""
    if product.op and (contract := _contracted(product.op)) and base not in product.operands:
        into = {"$2": call("add_product", "$2", *as_matrices(product.op, "$0", "$1", contract))}
        code = Code(f"({product.code.text}).add_($2)", into)
        yield Merge(code, (*product.operands, base), (product,))
