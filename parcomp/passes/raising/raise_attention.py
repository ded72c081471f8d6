"""The pass that puts attention ops in the place of products and a softmax."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parcomp.api import plan_format
from parcomp.api.options import default_of
from parcomp.dialects.nn.attention import AttentionOp, Form
from parcomp.errors import ParcompWarning
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.memory_record import UNRAISED
from parcomp.ir.op import Op, place_of
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.planning.pricing import SUMMARY
from parcomp.passes.raising.emission import NewOps, emit, lead_dims
from parcomp.passes.raising.indices import Mismatch, overlap, size_of
from parcomp.passes.raising.matching import Match, match_op, match_region
from parcomp.passes.raising.regions import PRODUCTS, Region, is_empty, score_products
from parcomp.passes.raising.values import Values
from parcomp.passes.simplifying.dce import eliminate_dead_code
from parcomp.passes.training.opening import is_opened, names_opened_step

_LONG_SEQUENCE = 1024
"""From this length, stored scores are worth a warning."""


class _Pins:
    """Tells which ops must stay because a pin speaks of them, and notes those that came up."""

    def __init__(self, names: set[str], spared: set[str]) -> None:
        self._names, self._spared = names, spared
        self.met: dict[str, None] = {}

    def holds(self, op: Any) -> bool:
        if not isinstance(op, Op) or (op.label in self._spared and isinstance(op, AttentionOp)):
            return False
        if "strategy" in op.attributes or "placement" in op.attributes or op.label in self._names:
            self.met[op.label] = None
            return True
        return False


def _is_plain(op: Op) -> bool:
    """Whether it is an attention op in the form that knows only biases and `causal`."""
    if not isinstance(op, AttentionOp) or is_empty(op):
        return False
    form = Form.of(op.signature.attrs)
    return form == Form(form.scale, form.causal) and form.scale != 0


def _gains_structure(op: Op, match: Match) -> bool:
    visibility, (_, key_lead) = match.logits.visibility, lead_dims(match)
    has_fewer_heads = size_of(sum(key_lead, ())) < math.prod(op.signature.operands[1].shape[:-2])
    is_band = visibility.band != Form.of(op.signature.attrs).band
    has_mask = visibility.segments or visibility.positions or visibility.masks
    loses_bias = len(op.inputs) > 3 and (is_band or has_mask or not match.logits.biases)
    return has_fewer_heads or bool(loses_bias)


def _is_weight(function: Function, value: Value) -> bool:
    if value.owner is not function.block or spec_of(value).ndim != 2:
        return False
    return function.arguments[function.inputs.index(value)].role in ("parameter", "state")


def _looks_like_long_attention(product: Op) -> bool:
    """Both operands have a batch dim, and a long dim of their own."""
    if not isinstance(product, PRODUCTS):
        return False
    rule = product.signature.rule
    left, right, result = ({f for dim in dims for _, f in dim if f >= 0} for dims in rule.slots)
    own = [max((rule.factors[f].size for f in x), default=1) for x in (left - right, right - left)]
    return bool(left & right & result) and min(own) >= _LONG_SEQUENCE


def _matches(
    function: Function, values: Values, refused: dict[Op, str]
) -> Iterator[tuple[Op, Match]]:
    for op in function.find(AttentionOp):
        if _is_plain(op):
            try:
                match = match_op(values, op)
            except Mismatch:
                continue
            if _gains_structure(op, match) and not values.is_pinned(op):
                yield op, match
    for product in score_products(function):
        try:
            region = Region(product, values.position)
            if pinned := next(filter(values.is_pinned, region.ops), None):
                raise Mismatch(f"{pinned.label} is pinned")
            match = match_region(values, region)
        except Mismatch as mismatch:
            refused[product] = str(mismatch)
            continue
        # A softmax between two layers of weights is better split as any other layers are.
        if not (_is_weight(function, match.k.value) and _is_weight(function, match.v.value)):
            yield product, match


def _has_long_square_mask(match: Match) -> bool:
    flags = (flag for mask in match.logits.visibility.masks for flag in mask.flags)
    is_long = min(size_of(match.queries), size_of(match.keys)) >= _LONG_SEQUENCE
    orders = (flag.of[0].order for flag in flags)
    return is_long and any(overlap(x, match.queries) and overlap(x, match.keys) for x in orders)


def _warn(ops: Sequence[Op], message: str) -> None:
    """Once for all layers."""
    subject = ops[0].label + f" (and {len(ops) - 1} more like it)" * (len(ops) > 1)
    place = place_of(ops[0].location)
    warnings.warn(f"{place}: " * bool(place) + f"{subject} {message}", ParcompWarning, stacklevel=2)


def raise_attention(function: Function, pins: _Pins) -> None:
    if not any(map(_is_plain, function.find(AttentionOp))) and not any(score_products(function)):
        return
    values = Values(function, pins.holds)
    refused: dict[Op, str] = {}
    matches = list(_matches(function, values, refused))
    matches.sort(key=lambda found: values.position[found[0]])
    new = NewOps(values, {op.label for op in function.walk()})
    replacements: dict[Value, Value] = {}
    for op, match in matches:
        if any(output.view.value in replacements for output in match.outputs):
            refused[op] = "they are a bias on those of another product; join the two into one"
            continue
        scope = op.label[: op.label.rfind(".") + 1]
        name = op.label if isinstance(op, AttentionOp) else new.name(f"{scope}attention")
        try:
            replacements |= emit(new, match, op, name)
        except Mismatch as mismatch:
            refused[op] = str(mismatch)
    # Only now, as one attention may read what another one gives.
    for old, replacement in replacements.items():
        old.replace_all_uses_with(replacement)
    for op, match in matches:
        if match.dropout and op not in refused:
            _erase_with_users(match.dropout)
    if matches:
        eliminate_dead_code(Function(function.module))
    if stored := list(filter(_looks_like_long_attention, refused)):
        scores = stored[0].signature.spec
        _warn(stored, f"stores its attention scores, {scores}, as {refused[stored[0]]}")
    if dense := [op for op, match in matches if _has_long_square_mask(match)]:
        _warn(
            dense,
            "has a mask of all queries by all keys, so the plan assumes that no score is masked; "
            "where you can, build the mask inside the model by comparing positions",
        )


def _erase_with_users(op: Any) -> None:
    """Dead code elimination would keep a dropout, as that advances its key."""
    for result in op.results:
        while (use := result.first_use) is not None:
            _erase_with_users(use.operation)
    op.detach()
    op.erase()


@dataclass(frozen=True)
class RaiseAttentionPass(Pass):
    """Replaces attention that is written out as products and a softmax by the attention ops.

    The backward pass is replaced too where the function holds it, also in another loop. Masks
    become a band, segments or small operands, and repeated keys and values become grouped heads,
    as they do for an `nn.attention` that is already there. It replaces only what it has proved
    equal, and leaves alone what is pinned. See [Long context](long-context.md#what-is-recognised).
    """

    name = "raise-attention"
    keeps_plan = False

    fused_attention: bool = True
    plan: str | None = None
    opened_plan: bool = False
    pins: Mapping[str, Any] = default_of("pins")

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        if not self.fused_attention or function.is_local or SUMMARY in function.module.attributes:
            return
        # Plans and pins of release 1 are about the ops as they were imported.
        if self.opened_plan or is_opened(function) or names_opened_step(function, self.pins):
            return
        named = {name.partition("$")[0] for name in self.pins}
        if self.plan:
            stored = set(plan_format.read(self.plan).unraised)
            pins = _Pins(stored, spared=named - stored)
        else:
            pins = _Pins(named, spared=set())
        raise_attention(function, pins)
        if pins.met:
            function.set(UNRAISED, tuple(pins.met))
