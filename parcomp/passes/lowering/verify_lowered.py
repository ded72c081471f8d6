"""Checks a per-device program without running it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from parcomp._native.ops import map_alike
from parcomp.dialects.control import ScanOp
from parcomp.dialects.dist import (
    REDUCING_COLLECTIVES,
    BarrierOp,
    DistOp,
    ExchangeOp,
    ReshardOp,
    WaitOp,
    is_async,
    is_collective,
)
from parcomp.dialects.nn.elementwise import SelectOp
from parcomp.dialects.nn.slicing import ConcatOp, SliceOp
from parcomp.dialects.nn.sources import is_zero
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op, Signature
from parcomp.passes.base import Pass
from parcomp.sharding.layout import Axes, Layout, as_set, group, nests, show_axes

Pending = tuple[frozenset[int], str]
"""The devices over which rank 0's value is still to be reduced, and how."""

_SETTLED: Pending = frozenset([0]), "sum"


@lru_cache(maxsize=1 << 12)
def _partners(axes: Axes) -> frozenset[int]:
    return frozenset(group(0, axes))


@lru_cache(maxsize=1 << 12)
def _first_partners(devices: frozenset[int], axes: Axes) -> frozenset[int]:
    return frozenset(r for r in devices if all(r // a.stride % a.size == 0 for a in axes))


@lru_cache(maxsize=1 << 12)
def _group_fault(signature: Signature, devices: int) -> str | None:
    attrs = signature.attrs
    lists = [attrs[key] for key in ("over", "to") if key in attrs]
    if issubclass(signature.kind, ExchangeOp):
        lists = [Layout(attrs[key]).axes for key in ("source", "target")]
    for axes in lists:
        if not nests(axes, devices):
            return f"the groups of {show_axes(axes)} do not partition {devices} devices"
    if "to" in attrs and as_set(attrs["to"]) != as_set(attrs["over"]):
        return "over and to list different digits, so some devices would get nothing"
    return None


def _after_reduction(op: Op, pending: Pending) -> Pending:
    (devices, reduce), attrs = pending, op.signature.attrs
    summed = _partners(attrs["over"])
    if not summed <= devices:
        raise op.error("reduces over devices that hold copies, not parts; remove it or fix 'over'")
    if attrs["reduce"] != reduce:
        raise op.error(f"takes the {attrs['reduce']} of a pending {reduce}; fix 'reduce'")
    rest = _first_partners(devices, attrs["over"])
    return (rest, reduce) if len(rest) > 1 else _SETTLED


def _passed_through(op: Op, operands: list[Pending]) -> Pending:
    """What is pending after an op that has a pending operand."""
    if isinstance(op, REDUCING_COLLECTIVES):
        return _after_reduction(op, operands[0])
    if isinstance(op, DistOp) and op.declared_by != "rule":
        return operands[0]
    terms = {state for state, x in zip(operands, op.inputs) if state != _SETTLED or not is_zero(x)}
    if isinstance(op, SelectOp) and operands[0] == _SETTLED and is_zero(op.inputs[2]):
        return operands[1]
    rule, (_, reduce) = op.signature.rule, next(iter(terms))
    moves = rule.view or isinstance(op, SliceOp | ConcatOp)
    if not (moves or (rule.linear and reduce == "sum")):
        raise op.error("is not linear, but takes a pending reduction; all-reduce its operand first")
    if len(terms) > 1:
        raise op.error(
            "mixes operands that are pending on different devices; all-reduce them first"
        )
    return terms.pop()


def _with_added(op: Op, state: Pending, axes: Axes, devices: int) -> Pending:
    """`state`, and what the op itself leaves pending on `axes`."""
    if op.declared_by != "rule" or not nests(axes, devices):
        raise op.error(f"cannot be pending on {show_axes(axes)}; fix it")
    added = _partners(axes)
    joint = added if state[0] <= added else {a + b for a in added for b in state[0]}
    return frozenset(joint), op.signature.rule.reduce


def _check_groups(op: Op, devices: int, rank: int | None) -> None:
    if isinstance(op, ReshardOp):
        raise op.error("has not been lowered to collectives; run insert-collectives")
    if fault := _group_fault(op.signature, devices):
        raise op.error(f"{fault}; fix its axes")
    listed, over = op.attribute("group"), op.signature.attrs.get("over", ())
    if listed and (type(rank) is not int or listed != group(rank, over)):
        raise op.error("lists a group that differs from the other ranks' group; remove it")


def _is_local(op: Op) -> bool:
    """Whether it concerns no other device, as long as its operands are settled."""
    leaves_pending = "pending" in op.attributes or "pending_each" in op.attributes
    return not leaves_pending and not isinstance(op, DistOp | ScanOp)


def _check_body(body: Body, inputs: list[Pending], devices: int, rank: int | None) -> list[Pending]:
    """What is pending in the body's outputs, given what is in its inputs."""
    pending: dict[int, Pending] = {}  # It leaves out what is settled.

    def note(values: Iterable[Value], states: Iterable[Pending]) -> None:
        pending.update((id(x), state) for x, state in zip(values, states) if state != _SETTLED)

    note(body.inputs, inputs)
    for op, is_local in zip(body.ops, map_alike(_is_local, body.ops, "pending", "pending_each")):
        if is_local and pending.keys().isdisjoint(map(id, op.inputs)):
            continue
        operands = [pending.get(id(operand), _SETTLED) for operand in op.inputs]
        if isinstance(op, ScanOp):
            yielded = _check_body(op.body, operands, devices, rank)
            if yielded[: op.carries] != operands[: op.carries]:
                raise op.error(
                    "an iteration changes the pending reduction of a carried value; all-reduce it"
                )
            note(op.results, yielded)
            continue
        if isinstance(op, BarrierOp):
            note(op.results, operands)
            continue
        if isinstance(op, DistOp):
            _check_groups(op, devices, rank)
        state = _SETTLED
        reduces = isinstance(op, REDUCING_COLLECTIVES)
        if reduces or operands.count(_SETTLED) < len(operands):
            state = _passed_through(op, operands)
        added = map(op.pending_axes, range(len(op.results)))
        note(op.results, [_with_added(op, state, x, devices) if x else state for x in added])
    return [pending.get(id(output), _SETTLED) for output in body.outputs]


def check_waits(function: Function) -> None:
    """Each `async` collective must be read by one `dist.wait`, and by nothing else."""
    for op in function.find(WaitOp):
        started = op.inputs[0].owner
        if not isinstance(started, Op) or not is_async(started):
            raise op.error("its operand is not the result of an async collective; remove it")
    for op in filter(is_async, function.having("async")):
        if not is_collective(op):
            raise op.error("only a collective can be async; remove the attribute")
        readers = [use.operation for use in op.result.uses]
        waits = sum(isinstance(reader, WaitOp) for reader in readers)
        if waits != 1:
            raise op.error(f"is async and is awaited {waits} times; give it one dist.wait")
        if len(readers) > 1:
            raise op.error("is read before it has arrived; read the result of its dist.wait")


def verify_lowered(function: Function) -> None:
    if not function.is_local:
        raise ParcompError("this is a single-device program; run shard first", function.place)
    function = without_calls(function.module)
    check_waits(function)
    devices, rank = function.devices, function.setting("dist.rank")
    for layout in [a.layout for a in function.arguments] + [r.layout for r in function.results]:
        if layout and not nests(layout.axes, devices):
            raise ParcompError(f"{devices} devices cannot hold {layout}; fix it", function.place)
    outputs = _check_body(function, [_SETTLED] * len(function.inputs), devices, rank)
    for k, state in enumerate(outputs):
        if state != _SETTLED:
            raise ParcompError(f"result {k} is a pending reduction; all-reduce it", function.place)


@dataclass(frozen=True)
class VerifyLoweredPass(Pass):
    """Checks that groups partition the devices, and that each pending reduction is done once.

    A pending value may pass only through linear ops, and never reaches a result. All ranks run one
    list of ops without branches, so they meet in the same collectives in the same order; in a
    specialised program, each listed group must be the one that its axes give. An `async` collective
    is awaited once, and only its wait reads it.
    """

    name = "verify-lowered"

    def transform(self, function: Function) -> None:
        verify_lowered(function)
