"""Merges the reductions of gradients into few large ones."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from parcomp.analysis.liveness import memory_profile
from parcomp.dialects.dist import REDUCING_COLLECTIVES, ReduceScatterOp, is_async
from parcomp.dialects.nn.base import inverse
from parcomp.dialects.nn.slicing import sliced
from parcomp.errors import ParcompWarning
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.editing import Edit
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op, literal_attribute
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.lowering.base import LoweringPass
from parcomp.passes.settings import Lowering
from parcomp.sharding.layout import count
from parcomp.support.units import show_bytes

_SHARED = -1
_SHRINKING = 4
"""Buckets that take too much memory are made this many times smaller."""


def gradient_reductions(function: Function) -> dict[Op, int]:
    """The reductions that serve only one parameter's update or gradient, with that parameter."""
    owners: dict[int, int] = {}

    def claim(value: object, owner: int) -> None:
        owners[id(value)] = owner if owners.get(id(value), owner) == owner else _SHARED

    for output, result in zip(function.outputs, function.results):
        if (partner := result.partner) is not None:
            like = function.arguments[partner].like
            claim(output, partner if like is None else like)
    reductions = {}

    def visit(body: Body) -> None:
        for op in reversed(body.ops):
            if op.has_body:
                for yielded, result in zip(op.body.outputs, op.results):
                    claim(yielded, owners.get(id(result), _SHARED))
                visit(op.body)
            owner = owners.get(id(op.result), _SHARED) if len(op.results) == 1 else _SHARED
            reduces = isinstance(op, REDUCING_COLLECTIVES)
            if reduces and owner != _SHARED and op.phase != "forward":
                reductions[op] = owner
            if op.phase == "update" and owner == _SHARED:
                continue  # Such as the global norm, which can wait for the buckets.
            summing = op.has_body or (op.declared_by == "rule" and op.signature.rule.reduced)
            for operand in op.inputs:
                if op.phase != "update" or id(operand) not in owners:
                    claim(operand, _SHARED if reduces or summing else owner)

    visit(function)
    return dict(reversed(reductions.items()))


def _buckets(function: Function, reductions: dict[Op, int], limit: int | None) -> list[list[Op]]:
    """By the parameters' groups if they have any, and in runs of at most `limit` bytes."""
    grouped = any(argument.bucket for argument in function.arguments)
    buckets: list[list[Op]] = []
    filling: dict[Hashable, tuple[list[Op], int]] = {}
    for op, owner in reductions.items():
        attrs, (spec,) = op.signature.attrs, op.signature.operands
        group = function.arguments[owner].bucket
        if (group if grouped else limit) is None:
            continue
        key = op.parent, group, op.name, attrs["over"], attrs["reduce"], spec.dtype
        members, size = filling.get(key, ([], 0))
        if not members or (limit is not None and size + spec.nbytes > limit):
            members, size = [], 0
            buckets.append(members)
        members.append(op)
        filling[key] = members, size + spec.nbytes
    return buckets


def _merged(b: Builder, members: list[Op]) -> list[Value]:
    """One collective on one flat buffer, which has a row for each device that gets a part."""
    last = members[-1]
    attrs = dict(last.signature.attrs)
    b.location, b.attributes = last.location, {"phase": literal_attribute("phase", last.phase)}
    scatters = isinstance(last, ReduceScatterOp)
    rows = (count(attrs["over"]),) if scatters else ()
    perms, parts = [], []
    for op in members:
        dims, first = range(spec_of(op.result).ndim), op.signature.attrs.get("dim", 0)
        perms.append(sorted(dims, key=lambda d: d != first))
        moved = b.permuted(op.inputs[0], perms[-1])
        parts.append(b.shaped(moved, (*rows, spec_of(op.result).size)))
    reason = f"{len(members)} gradients, up to {last.attribute('reason', 'the last')}"
    attrs |= {"dim": 0} if scatters else {}
    flat = b.op(type(last), b.concat(*parts, dim=len(rows)), reason=reason, **attrs)
    ends = itertools.accumulate((spec_of(op.result).size for op in members), initial=0)
    results = []
    for op, perm, span in zip(members, perms, itertools.pairwise(ends)):
        shape = [spec_of(op.result).shape[d] for d in perm]
        part = b.shaped(sliced(b, flat, len(rows), *span), shape)
        results.append(b.permuted(part, inverse(perm)))
    return results


def _fuse(edit: Edit, body: Body, buckets: list[list[Op]]) -> None:
    """An op that needs a reduction waits for its bucket; a bucket that needs itself is cut."""
    bucket_of = {op: i for i, members in enumerate(buckets) for op in members}
    order: list[Op] = []
    waiting: list[Op] = []
    filling: dict[int, list[Op]] = {}
    unmade: set[int] = set()  # The results of the ops that wait or fill a bucket.

    def ready(op: Op) -> bool:
        return unmade.isdisjoint(map(id, op.inputs))

    def close(bucket: int) -> None:
        members = filling.pop(bucket)
        unmade.difference_update(id(op.result) for op in members)
        if len(members) == 1:
            order.extend(members)
        else:
            order.extend(edit.replace(members, partial(_merged, members=members)))
        blocked, waiting[:] = list(waiting), []
        for op in blocked:
            if ready(op):
                order.append(op)
                unmade.difference_update(map(id, op.results))
            else:
                waiting.append(op)

    for op in body.ops:
        if op.has_body:
            _fuse(edit, op.body, buckets)
        if (bucket := bucket_of.get(op)) is not None:
            while not ready(op):
                close(next(iter(filling)))
            filling.setdefault(bucket, []).append(op)
            unmade.add(id(op.result))
            if op is buckets[bucket][-1]:
                close(bucket)
        elif not filling or ready(op):
            order.append(op)
        else:
            waiting.append(op)
            unmade.update(map(id, op.results))
    edit.reorder(body, order)


def _warn_of_cut_groups(function: Function, limit: int) -> None:
    message = (
        f"the fusion groups do not fit in {show_bytes(limit)} a device, so they travel in smaller "
        "buckets; raise the memory limit to keep them whole"
    )
    place = f"{function.place}: " if function.place else ""
    warnings.warn(place + message, ParcompWarning, stacklevel=2)


@dataclass(frozen=True)
class FuseCollectivesPass(LoweringPass):
    """Gives the gradients of a bucket one collective, right after the last of them.

    Buckets are the groups that `assign-buckets` gave, or else runs of `fusion_bytes`. Gradients
    that differ in devices or dtype are sent separately. Buckets shrink to fit the memory limit.
    Both sizes default to those in the module's `dist.lowering`. A program with stages is left
    alone, as each of its tasks is fused and scheduled by itself when an engine takes it.
    """

    name = "fuse-collectives"

    fusion_bytes: int | None = None
    memory_limit: int | None = None

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        if function.stages > 1:
            return
        lowering = Lowering.of(function)
        size = self.fusion_bytes or lowering.bucket_bytes
        limit = self.memory_limit or lowering.memory_limit
        reductions = gradient_reductions(function) if function.is_local else {}
        for op in filter(is_async, reductions):
            raise op.error("is already scheduled; run fuse-collectives before schedule")
        position = {op: i for i, op in enumerate(reductions)}
        grouped = any(argument.bucket for argument in function.arguments)
        if grouped:
            size = None
            # Groups that the user chose are cut only if that saves memory.
            limit = limit and max(limit, int(memory_profile(function).max()))
        while buckets := _buckets(function, reductions, size):
            arguments = list(function.arguments)
            buckets.sort(key=lambda members: -position[members[-1]])
            for group, members in enumerate(buckets, 1):
                for owner in () if grouped else map(reductions.__getitem__, members):
                    arguments[owner] = replace(arguments[owner], bucket=group)
            if all(len(members) == 1 for members in buckets):
                function.annotate(arguments, function.results)
                return
            edit = Edit()
            _fuse(edit, function, buckets)
            if not limit or memory_profile(Function(function.module)).max() <= limit:
                edit.keep()
                function.annotate(arguments, function.results)
                return
            edit.undo()
            sizes = [
                sum(op.signature.operands[0].nbytes for op in ops) for ops in buckets if ops[1:]
            ]
            if grouped and size is None:
                _warn_of_cut_groups(function, limit)
            size = max(sizes) // _SHRINKING
