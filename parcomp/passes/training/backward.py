"""Building the backward pass of a block, and of the loops in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from parcomp.analysis.graph import Graph, Loop
from parcomp.dialects.control import LoopBuilder
from parcomp.dialects.nn.base import Fused, widened
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Op, Signature, literal_attribute
from parcomp.ir.template import Template, replay_decomposed, trace
from parcomp.passes.training.expansion import expand
from parcomp.passes.training.opening import is_opened
from parcomp.passes.training.wide_gradients import weight_copies, with_wide_outputs
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import FLOATS, Spec

_BACKWARD = {"phase": literal_attribute("phase", "backward")}


@lru_cache(maxsize=1 << 12)
def _gradients(
    signature: Signature, wanted: tuple[bool, ...], reached: tuple[bool, ...]
) -> Template:
    """Takes the gradient of each result, the results, and the operands.

    For a result that no gradient has `reached`, the op's `vjp` gets a constant zero.
    """
    kind: Any = signature.kind
    count = len(signature.specs)

    def build(b: Builder, *inputs: Value) -> list[Value | None]:
        given = tuple(g if is_given else b.zeros_like(g) for g, is_given in zip(inputs, reached))
        ends = inputs[:2] if count == 1 else (given, inputs[count : 2 * count])
        grads = kind.vjp(b, *ends, *inputs[2 * count :], **signature.attrs)
        return [grad if needed else None for grad, needed in zip(grads, wanted, strict=True)]

    return trace([*signature.specs, *signature.specs, *signature.operands], build)


@lru_cache(maxsize=1 << 12)
def _opened(template: Template) -> Template:
    """The template with each fused op's steps in that op's place."""

    def build(b: Builder, *inputs: Value) -> list[Value | None]:
        def emit(_: int, signature: Signature, operands: list[Value]) -> Any:
            if issubclass(signature.kind, Fused):
                return replay_decomposed(signature, operands, b.emit)
            return b.emit(signature, operands)

        return template.replay(inputs, emit)

    return trace(template.inputs, build)


@lru_cache(maxsize=1 << 12)
def _sum(spec: Spec) -> Template:
    return trace([spec, spec], lambda b, x, y: [b.add(x, y)])


def active_nodes(graph: Graph, wrt: Sequence[int]) -> list[bool]:
    """For each node, whether it is a float that depends on `wrt` through floats."""
    active, pending = [False] * len(graph), list(wrt)
    while pending:
        node = pending.pop()
        if not active[node]:
            active[node] = True
            pending += [n for n in graph.dependents[node] if _has_float(graph.signatures[n])]
    return [reached and graph.spec(node).dtype in FLOATS for node, reached in enumerate(active)]


def _has_float(signature: Signature) -> bool:
    return any([spec.dtype in FLOATS for spec in signature.specs])


class Backward:
    """Appends one block's backward ops to `b`. `grads` has each node's gradient so far.

    `recall` gives a value of the forward pass as that block can read it.
    """

    def __init__(
        self,
        graph: Graph,
        b: Builder,
        active: Sequence[bool],
        suffix: str,
        recall: Callable[[Value], Value] = lambda value: value,
    ) -> None:
        self.graph, self.b, self.active = graph, b, active
        self.suffix, self.recall = suffix, recall
        self.grads: dict[int, Value] = {}
        self.placed = all(graph.placements[node] for node in graph.computed)
        self._sums: dict[int, int] = {}
        self._is_opened = is_opened(graph.function)
        self._weight_copies = weight_copies(graph.function)

    def emit(
        self,
        template: Template,
        inputs: Sequence[Value],
        name: str,
        origin: str,
        *boundary: Sequence[Layout],
    ) -> list[Value | None]:
        layouts: Any = boundary if self.placed else None
        return expand(
            self.b, template, inputs, name, origin, "backward", layouts, self.graph.devices
        )

    def add(self, node: int, grad: Value) -> None:
        if node in self.grads:
            self._sums[node] = self._sums.get(node, 0) + 1
            name = f"{self.graph.name(node)}{self.suffix}.sum{self._sums[node]}"
            held, terms = self.graph.layout(node).without_partial, [self.grads[node], grad]
            template, origin = _sum(spec_of(grad)), self.graph.origin(node)
            (total,) = self.emit(template, terms, name, origin, [held, held], [held])
            assert total is not None
            grad = total
        self.grads[node] = grad

    def take(self, node: int) -> Value:
        """The node's gradient, which is zero if nothing has reached it."""
        spec = self.graph.spec(node)
        return self.grads.pop(node, None) or self.b.full(spec.shape, 0, spec.dtype)

    def _is_reached(self, node: int) -> bool:
        return node in self.grads and self.active[node]

    def run(self, ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if op.has_body:
                self._differentiate_loop(self.graph.loop_of(op))
            elif op.inputs:
                self._differentiate(op)

    def _differentiate(self, op: Op) -> None:
        graph, node = self.graph, self.graph.node_of(op.result)
        results, operands = range(node, node + len(op.results)), graph.operands[node]
        reached = tuple(map(self._is_reached, results))
        if not any(reached):
            return
        if op.result in self._weight_copies:
            self.add(operands[0], self.take(node))
            return
        if getattr(op, "vjp", None) is None:
            raise op.error("has no gradient; put nn.stop_gradient after it, or give it a vjp")
        try:
            template = _gradients(op.signature, tuple(self.active[x] for x in operands), reached)
        except ParcompError as error:
            raise op.error(error.message) from None
        if self._is_opened:
            template = _opened(template)
        if not self._weight_copies.isdisjoint(op.inputs):
            wide = tuple(x in self._weight_copies for x in op.inputs)
            template = with_wide_outputs(template, wide)
        self.b.location = op.location
        inputs: list[Any] = [self.take(n) if r else None for n, r in zip(results, reached)]
        for value in (*op.results, *op.inputs):
            # In a loop, each value that is recalled must be kept for every trip.
            inputs.append(self.recall(value) if len(inputs) in template.read else value)
        needed, given = graph.boundary(node)
        held = [layout.without_partial for layout in given]
        name = op.label + self.suffix
        grads = self.emit(template, inputs, name, op.origin, [*held, *held, *needed], needed)
        for operand, grad in zip(operands, grads):
            if grad is not None:
                self.add(operand, grad)

    def _differentiate_loop(self, loop: Loop) -> None:
        """A loop in the other direction. It carries the gradients of the carried values, stacks
        those of the sliced ones, and sums those of the invariants in at least 32 bits."""
        if not any(map(self._is_reached, loop.results)):
            return
        graph, op, builder = self.graph, loop.op, LoopBuilder()
        if op.conditional:
            raise op.error(
                "has no gradient, as its trip count depends on the data; give it a bound"
            )
        builder.b.location, builder.b.attributes = op.location, _BACKWARD
        recall = _recall_in_loop(loop, builder, self.recall)
        inner = Backward(graph, builder.b, self.active, self.suffix, recall)
        for node in loop.results:
            is_carry, (yielded,) = graph.leaders[node] != node, graph.operands[node]
            if is_carry and self.active[node]:
                inner.add(yielded, builder.carry(self.take(node)))
            elif self._is_reached(node):
                inner.add(yielded, builder.slice(self.take(node)))
        inner.run(op.body.ops)

        carries, slices, invariants = op.roles(loop.inputs)
        carries = [port for port in carries if self.active[port]]
        slices = list(filter(inner._is_reached, slices))
        invariants = list(filter(inner._is_reached, invariants))
        carried = list(map(inner.take, carries))
        for port in invariants:
            term = widened(builder.b, inner.take(port))
            carried.append(builder.b.add(builder.carry(self.b.zeros_like(term)), term))
        stacked = list(map(inner.take, slices))
        if not carried and not stacked:
            return
        self.b.location, self.b.attributes = op.location, _BACKWARD
        back = builder.finish(self.b, carried, stacked, trips=op.trips, reverse=not op.reverse)
        back.set_attribute("name", op.label + self.suffix)
        back.set_attribute("origin", op.origin)
        for port, grad in zip((*carries, *invariants, *slices), back.results):
            self.add(graph.operands[port][0], self.b.to(grad, graph.spec(port).dtype))
        self.b.attributes = {}


def _recall_in_loop(
    loop: Loop, builder: LoopBuilder, outside: Callable[[Value], Value]
) -> Callable[[Value], Value]:
    """How the backward loop gets at the forward body's values: most are stacked for it."""
    operands = dict(zip(loop.op.body.inputs, loop.op.inputs))
    _, sliced, invariant = map(set, loop.op.roles(loop.op.body.inputs))

    @cache
    def recall(value: Value) -> Value:
        maker = value.owner
        if value in invariant:
            return builder.invariant(outside(operands[value]))
        if value in sliced:
            return builder.slice(outside(operands[value]))
        if isinstance(maker, Op) and not maker.has_body:
            if not maker.inputs:
                return builder.b.shared(maker.signature)
            if maker.signature.rule.view:
                return builder.b.emit(maker.signature, list(map(recall, maker.inputs)))
        return builder.slice(outside(loop.op.stack_of(value)))

    return recall
