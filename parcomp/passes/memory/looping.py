"""Rewrites a function so that its ops run in the loops that a `TimeSplit` gives them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeGuard

from parcomp.analysis.split_in_time import Read, TimeSplit
from parcomp.dialects.control import LoopBuilder, trip_index
from parcomp.dialects.nn.base import inverse, replaced, widened
from parcomp.dialects.nn.slicing import sliced
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function, erase_unused
from parcomp.ir.op import Op, literal_attribute
from parcomp.ir.rewriting import Rewriter
from parcomp.ir.verifier import name_ops
from parcomp.passes.lowering.borders import local_op
from parcomp.passes.lowering.wide_parts import runs_in_f32, wide_part
from parcomp.sharding.layout import Axes, Layout, block
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Dims, DType, identity

_COMBINE = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


class _TripBuilder(Builder):
    """Builds ops on one trip's parts. Where a device would ask for its offset, a trip counts."""

    def __init__(self, index: Callable[[], Value] | None = None) -> None:
        """In a nested loop, `index` gives that of the trip around it."""
        super().__init__()
        self.index = index or (lambda: trip_index(self))

    def dist_offset(self, *, over: Axes, step: int, dtype: DType) -> Value:
        return self.mul(self.to(self.index(), dtype), step)


def _cut_dim(layout: Layout) -> int:
    return next(dim for dim, axes in enumerate(layout.dims) if axes)


def _by_trips(shape: Dims, layout: Layout, trips: int) -> tuple[Dims, Dims]:
    """The padded shape with a dim of its own for the trips, and the order that puts that first."""
    dim = _cut_dim(layout)
    axes = layout.dims[dim]
    above = () if axes[0].stride else (axes[0].size,)
    below = block(shape[dim], axes) // math.prod(above)
    apart = (*shape[:dim], *above, trips, below, *shape[dim + 1 :])
    position = dim + len(above)
    return apart, (position, *(d for d in range(len(apart)) if d != position))


def _as_stack(b: Builder, whole: Value, layout: Layout, trips: int) -> Value:
    """The part of each trip along a new dim 0. Where they do not divide, zeros fill the last."""
    shape, dim = spec_of(whole).shape, _cut_dim(layout)
    part = layout.local_shape(shape)
    if missing := part[dim] * trips - shape[dim]:
        nothing = (0,) * len(shape)
        whole = b.pad(whole, 0, low=nothing, high=replaced(nothing, dim, missing))
    apart, order = _by_trips(shape, layout, trips)
    return b.shaped(b.permuted(b.shaped(whole, apart), order), (trips, *part))


def _from_stack(b: Builder, stack: Value, shape: Dims, layout: Layout) -> Value:
    """The inverse of `_as_stack`."""
    (trips, *part), dim = spec_of(stack).shape, _cut_dim(layout)
    apart, order = _by_trips(shape, layout, trips)
    ordered = b.permuted(b.shaped(stack, [apart[d] for d in order]), inverse(order))
    return sliced(b, b.shaped(ordered, replaced(part, dim, part[dim] * trips)), dim, 0, shape[dim])


def _is_view(op: object) -> TypeGuard[Op]:
    return isinstance(op, Op) and not op.has_body and op.signature.rule.view


class _Trip:
    """Builds the body of one loop, or of a loop of the program that runs inside it."""

    def __init__(
        self,
        split: TimeSplit,
        loop: LoopBuilder,
        suffix: Callable[[Op], str],
        outside: _Outside | None = None,
    ) -> None:
        """`suffix` tells apart the names of an op's copies in several loops."""
        self.split, self.graph, self.loop, self.b = split, split.graph, loop, loop.b
        self.suffix, self.outside = suffix, outside
        self.values: dict[int, Value] = {}
        self.cut_dims: dict[Value, int] = {}
        """For each slice that the body takes, the dim that the loop cuts."""
        self._whole = cache(self._take_whole)

    def _stand_in_for(self, op: Op) -> None:
        self.b.location = op.location
        self.b.attributes = {k: v for k, v in op.attributes.items() if k in ("phase", "recompute")}

    def _take(self, read: Read) -> Value:
        node, layout = read
        if self.graph.is_source(node):
            rule = self.graph.signatures[node].rule
            made = rule.layouts(rule.adopt(rule.replicated, RESULT, layout, self.split.trips))
            if not self.graph.spec(node).shape:
                return self.b.shared(self.graph.signatures[node])
            if made[RESULT].dims == layout.dims:
                return local_op(self.b, self.graph.signatures[node], made, [])
            return self._own_part(self.b.shared(self.graph.signatures[node]), layout)
        if self.split.is_direct(read):
            return self.values[node]
        if not any(layout.dims):
            return self._whole(node)
        assert self.outside is not None
        part = self.loop.slice(self.outside.stack(node, layout))
        self.cut_dims[part] = _cut_dim(layout)
        return part

    def _own_part(self, whole: Value, layout: Layout) -> Value:
        """This trip's part of a constant that cannot be made in parts."""
        b: Any = self.b
        stack = _as_stack(b, whole, layout, self.split.trips)
        part = b.dynamic_slice(stack, b.index(), dims=(0,), sizes=(1,))
        return b.shaped(part, spec_of(stack).shape[1:])

    def _take_whole(self, node: int) -> Value:
        """A view is made again in the loop, which then holds only the weight that it views."""
        op = self.graph.values[node].owner
        if _is_view(op) and not self.split.given(node) and not op.placement:
            operands = [self._take(read) for read in self.split.reads_of(node)]
            return self.b.emit(op.signature, operands)
        assert self.outside is not None
        return self.loop.invariant(self.outside.whole(node))

    def _name(self, copy: Op, op: Op) -> None:
        copy.attributes.update(op.attributes)
        copy.set_attribute("name", op.label + self.suffix(op))

    def add(self, op: Op) -> None:
        if op.has_body:
            self._add_loop(op)
            return
        node = self.graph.node_of(op.result)
        self._stand_in_for(op)
        layouts = self.split.layouts[node]
        parts = [self._take(read) for read in self.split.reads_of(node)]
        is_outermost = self.outside is not None  # A nested loop's types must stay as they are.
        build = wide_part if is_outermost and runs_in_f32(op.signature, layouts) else local_op
        made = op.signature.results_of(build(self.b, op.signature, layouts, parts))
        self._name(made[0].owner, op)
        self.values.update(enumerate(made, node))

    def _add_loop(self, op: Op) -> None:
        split, loop, outer = self.split, self.graph.loop_of(op), self.b
        builder = LoopBuilder(_TripBuilder(lambda: builder.invariant(outer.index())))  # type: ignore[has-type]
        inner = _Trip(split, builder, lambda _: self.suffix(op))
        self._stand_in_for(op)
        entries = builder.carry, builder.slice, builder.invariant
        for enter, ports in zip(entries, loop.op.roles(loop.inputs)):
            for port in filter(split.needed.__getitem__, ports):
                inner.values[port] = enter(*map(self._take, split.reads_of(port)))
        for nested in op.body.ops:
            if (nested.inputs or nested.has_body) and split.results(nested):
                inner.add(nested)
        results = split.results(op)
        yielded = [inner._take(*split.reads_of(node)) for node in results]
        carries = sum(node not in loop.stacks for node in results)
        copy = builder.finish(outer, yielded[:carries], yielded[carries:], **loop.op.course)
        self._name(copy, op)
        copy.set_attribute("layouts", None)
        copy.set_attribute("batch_dims", None)
        self.values.update(zip(results, copy.results))

    def accumulate(self, node: int, reduce: str, outer: Builder, name: str) -> Value:
        """The running reduction of a value's terms. A sum is kept in at least 32 bits."""
        self._stand_in_for(self.graph.op(node))
        self.b.attributes = _phase_attributes(self.graph.phases[node])
        term = widened(self.b, self.values[node]) if reduce == "sum" else self.values[node]
        shape, dtype = spec_of(term)
        so_far = self.loop.carry(outer.full(shape, identity(reduce, dtype), dtype))
        return getattr(self.b, _COMBINE[reduce])(
            so_far, term, name=name, origin=self.graph.origin(node)
        )


def _phase_attributes(phase: str) -> dict[str, Any]:
    return {} if phase == "forward" else {"phase": literal_attribute("phase", phase)}


class _Outside:
    """Builds the new function: the ops outside the loops, and the loops between them."""

    def __init__(self, split: TimeSplit) -> None:
        self.split, self.graph = split, split.graph
        self.rewriter = Rewriter(split.graph.function)
        self.b = self.rewriter.b
        self.stack = cache(self._stack)
        self._names = {op.label for op in split.graph.function.walk()}

    def _unused_name(self, name: str) -> str:
        """An earlier split, such as that of the loss, may have reduced the same value."""
        while name in self._names:
            name += "_"
        return name

    def whole(self, node: int) -> Value:
        value = self.graph.values[node]
        if id(value) not in self.rewriter.values:
            self.rewriter.copy(self.graph.op(node))  # A source is made where it is first needed.
        return self.rewriter.values[id(value)]

    def _stack(self, node: int, layout: Layout) -> Value:
        self.b.attributes = _phase_attributes(self.graph.phases[node])
        return _as_stack(self.b, self.whole(node), layout, self.split.trips)

    def add(self, op: Op) -> None:
        for operand in op.inputs:
            if self.split.needed[node := self.graph.node_of(operand)]:
                self.whole(node)
            else:  # Only a dead operand of a loop is not needed.
                self.rewriter.values.setdefault(id(operand), self.b.zeros_like(operand))
        self.rewriter.copy(op)

    def add_loop(self, number: int, ops: Sequence[Op], name: str) -> tuple[Op, Dims]:
        """The loop, and the dim that it cuts in each slice."""
        split, graph, b = self.split, self.graph, self.b

        def suffix(op: Op) -> str:
            return "" if number == max(split.loops_of[op]) else f"${name}"

        trip = _Trip(split, LoopBuilder(_TripBuilder()), suffix, self)
        reduced: dict[int, Value] = {}
        stacked: dict[int, Layout] = {}
        for op in ops:
            trip.add(op)
            for node in split.results(op):
                layout = split.given(node)
                if layout is None or split.finished_in.get(node) != number:
                    continue
                if layout.partial:
                    total = self._unused_name(f"{graph.name(node)}${layout.reduce}")
                    reduced[node] = trip.accumulate(node, layout.reduce, b, total)
                else:
                    stacked[node] = layout
        b.location, b.attributes = ops[0].location, {}
        parts = [trip.values[node] for node in stacked]
        loop = trip.loop.finish(b, list(reduced.values()), parts, trips=split.trips)
        loop.set_attribute("name", name)
        for node, result in zip((*reduced, *stacked), loop.results):
            b.location, b.attributes = (
                graph.op(node).location,
                _phase_attributes(graph.phases[node]),
            )
            shape, dtype = graph.spec(node)
            if node in reduced:
                whole = b.to(result, dtype)
            elif any(stacked[node].dims):
                whole = _from_stack(b, result, shape, stacked[node])
            else:  # A nested loop has made the same in every trip.
                whole = b.shaped(sliced(b, result, 0, 0, 1), shape)
            self.rewriter.values[id(graph.values[node])] = whole
        cut = trip.cut_dims
        return loop, tuple(cut[value] for value in loop.body.inputs if value in cut)


def run_in_loops(split: TimeSplit, name: str, cuts_batch: bool) -> None:
    """Rewrites the function of the split's graph. Its last loop is called `name`."""
    graph, outside = split.graph, _Outside(split)
    stages: list[tuple[list[Op], list[Op]]] = [([], []) for _ in range(split.loop_count + 1)]
    for op in split.ops:
        if op in split.runs_before:
            stages[split.runs_before[op]][0].append(op)
        for number in split.loops_of.get(op, ()):
            stages[number][1].append(op)
    for number, (before, inside) in enumerate(stages):
        for op in before:
            outside.add(op)
        if inside:
            own_name = name if number == split.loop_count - 1 else f"{name}{number}"
            loop, cut_dims = outside.add_loop(number, inside, own_name)
            if cuts_batch:
                loop.set_attribute("batch_dims", cut_dims)
                loop.set_attribute("pipelined", graph.function.stages > 1 or None)
            if number + 1 < split.loop_count:
                awaited = graph.name(split.reasons[number + 1])
                loop.set_attribute("reason", f"later ops need all of {awaited}")
    outputs = list(map(outside.whole, graph.outputs))
    erase_unused(outside.b, outputs)
    graph.function.replace(outside.b, outputs)
    name_ops(Function(graph.function.module))
