"""From the placed global program to the program of one device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.ir import Attribute

from parcomp.analysis.graph import Graph, Loop
from parcomp.analysis.split_steps import split_steps
from parcomp.dialects.control import LoopBuilder
from parcomp.dialects.nn.attention import Attention
from parcomp.dialects.nn.elementwise import CastOp
from parcomp.dialects.nn.sources import is_zero
from parcomp.dialects.xla import OWN_PRECISION
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import PHASES, Op, Signature, literal_attribute
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.lowering.base import LoweringPass
from parcomp.passes.lowering.borders import local_op
from parcomp.passes.lowering.wide_parts import runs_in_f32, wide_part
from parcomp.passes.memory.recompute import RecomputePass
from parcomp.passes.settings import Lowering
from parcomp.passes.training.decompose import DecomposePass
from parcomp.passes.training.expansion import step_name
from parcomp.sharding.layout import Layout, held_spec, is_plain
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Spec

_KEPT_ATTRIBUTES = ("name", "phase", "chunk", "named_scope", OWN_PRECISION)


_OF_PHASE = {
    phase: {} if phase == "forward" else {"phase": literal_attribute("phase", phase)}
    for phase in PHASES
}


def _kept(op: Op) -> dict[str, Attribute]:
    attributes = op.attributes
    return {key: attributes[key] for key in _KEPT_ATTRIBUTES if key in attributes}


class _PlacedProgram:
    """What all blocks of the per-device program are built from."""

    def __init__(self, graph: Graph, regather: bool) -> None:
        self.graph, self.regather = graph, regather
        self.needed = graph.ancestors(graph.outputs)
        self.layouts = graph.all_layouts()
        nodes = zip(self.layouts, graph.slots, graph.source_mask.tolist())
        self.held = [None if is_source else layouts[slot] for layouts, slot, is_source in nodes]
        """The layout of each value. A source has none, as each use makes its own shard."""
        self.plain: dict[tuple[Signature, int], tuple[Signature, dict[str, Attribute]]] = {}
        """For an op that needs no other around it, the local op and its further attributes. The
        keys are its signature and the `id` of its layouts."""


class _Sharder:
    """Builds one block of the per-device program: the function's, or a loop's body."""

    def __init__(self, program: _PlacedProgram, b: Builder) -> None:
        self.program, self.graph, self.needed, self.b = program, program.graph, program.needed, b
        self.shards: dict[int, Value] = {}
        self._copies: dict[tuple[int, Layout, str], Value] = {}

    def _stand_in_for(self, node: int) -> None:
        self.b.location = self.graph.op(node).location
        self.b.attributes = _OF_PHASE[self.graph.phases[node]]

    def laid_out(self, node: int, layout: Layout, phase: str, user: str) -> Value:
        """The shard of a value under `layout`, for a use in `phase`."""
        held = self.program.held[node]
        if held is None:
            return self._held(node, self._source(node, layout, phase, user), layout)
        if held == layout:
            return self.shards[node]
        if (node, layout, phase) not in self._copies:
            spec, reason = self.graph.spec(node), f"{self.graph.name(node)} to {user}"
            copy = self._reshard(spec, self.shards[node], held, layout, phase, reason)
            self._copies[node, layout, phase] = self._held(node, copy, layout)
        return self._copies[node, layout, phase]

    def _held(self, node: int, shard: Value, layout: Layout) -> Value:
        return self.b.to(shard, held_spec(self.graph.spec(node), layout).dtype)

    def _source(self, node: int, layout: Layout, phase: str, user: str) -> Value:
        signature = self.graph.signatures[node]
        if not signature.spec.shape and not layout.partial:
            return self.b.shared(signature)
        rule = signature.rule
        layouts = rule.layouts(rule.adopt(rule.replicated, RESULT, layout, self.graph.devices))
        shard, made = local_op(self.b, signature, layouts, []), layouts[RESULT]
        if layout.partial and made.dims == layout.dims and is_zero(shard):
            shard.owner.set_attribute("pending", layout.partial)  # Zeros are their own sum.
            return shard
        reason = f"{self.graph.name(node) or 'a constant'} to {user}"
        return self._reshard(signature.spec, shard, made, layout, phase, reason)

    def _reshard(
        self, spec: Spec, shard: Value, source: Layout, target: Layout, phase: str, reason: str
    ) -> Value:
        if source == target:
            return shard
        return self.b.dist_reshard(
            shard,
            whole=spec.shape,
            source=source,
            target=target,
            reason=reason,
            scope=phase if self.program.regather else None,
        )

    def _operands(self, node: int) -> list[Value]:
        graph, held, shards = self.graph, self.program.held, []
        self._stand_in_for(node)
        for operand, layout in zip(graph.operands[node], self.program.layouts[node]):
            if held[operand] == layout:
                shards.append(self.shards[operand])
            else:
                shards.append(self.laid_out(operand, layout, graph.phases[node], graph.name(node)))
        return shards

    def add(self, op: Op) -> Sequence[int]:
        """Appends what a result needs of an op, and gives the nodes of the op's results."""
        if op.has_body:
            return self._add_loop(self.graph.loop_of(op))
        node = self.graph.node_of(op.result)
        nodes = range(node, node + len(op.results))
        if self.needed[node] and op.inputs:
            operands, key = self._operands(node), (op.signature, id(self.program.layouts[node]))
            if key in self.program.plain:
                local, attributes = self.program.plain[key]
                shards = self.b.emit_op(local, operands, _kept(op) | attributes).results
            else:
                shards = self._first_of_its_kind(op, nodes, operands)
            self.shards.update(zip(nodes, shards))
        return nodes

    def _first_of_its_kind(self, op: Op, nodes: range, operands: list[Value]) -> Any:
        graph, previous = self.graph, self.b.block.last_op
        placement, layouts = graph.placements[nodes[0]], self.program.layouts[nodes[0]]
        if placement and op.signature.rule.splits_inner(placement):
            shards = self._in_steps(op, placement, list(operands))
        else:
            shards = self._local(op.signature, _kept(op), layouts, operands)
        shards = tuple([self._held(n, shard, graph.layout(n)) for n, shard in zip(nodes, shards)])
        made: Any = self.b.block.last_op
        is_alone = made is not previous and made.prev_op is previous
        if is_alone and (made.inputs, made.results) == (tuple(operands), shards):
            own = {key: x for key, x in made.attributes.items() if key not in _KEPT_ATTRIBUTES}
            self.program.plain[op.signature, id(layouts)] = made.signature, own
        return shards

    def _in_steps(self, op: Op, placement: Placement, shards: list[Value]) -> Sequence[Value]:
        """A fused op as its decomposition, whose reductions are then completed across devices."""
        steps = split_steps(op.signature, placement, self.graph.devices)
        specs = list(op.signature.operands)
        held = list(op.signature.rule.layouts(placement)[:RESULT])

        def laid_out(value: int, layout: Layout) -> Value:
            reason = f"inside {op.label}"
            return self._reshard(specs[value], shards[value], held[value], layout, op.phase, reason)

        for position, step in enumerate(steps):
            attributes = _kept(op)
            if step is not steps[-1]:
                attributes["name"] = literal_attribute("name", step_name(op.label, position))
            if step.operands:
                operands = list(map(laid_out, step.operands, step.layouts))
                shards += self._local(step.signature, attributes, step.layouts, operands)
            else:
                shards.append(self.b.shared(step.signature))
            specs.append(step.signature.spec)
            held.append(step.layouts[RESULT])
        return shards[-1:]

    def _local(
        self,
        signature: Signature,
        attributes: dict[str, Attribute],
        layouts: tuple[Layout, ...],
        shards: list[Value],
    ) -> Sequence[Value]:
        b = self.b
        results = layouts[len(shards) :][::-1]
        pending = tuple([layout.partial for layout in results])
        if any(pending):
            key, axes = ("pending", pending[0]) if len(pending) == 1 else ("pending_each", pending)
            attributes[key] = literal_attribute(key, axes)
        build = wide_part if runs_in_f32(signature, layouts) else local_op
        if build is local_op and any(pending) and signature.kind is not CastOp:
            shards = [b.to(x, spec.dtype) for x, spec in zip(shards, signature.operands)]
        values = signature.results_of(build(b, signature, layouts, shards))
        for value, layout, spec in zip(values, results, signature.specs):
            assert spec_of(value).shape == layout.local_shape(spec.shape), signature.kind.name
        made: Any = values[0].owner
        while issubclass(signature.kind, Attention) and not isinstance(made, Attention):
            made = made.prev_op  # The ops after it only send queries' results back.
        assert isinstance(made, Op)
        for k, axes in enumerate(pending):
            assert not axes or made.results[k] is values[k], signature.kind.name
        made.attributes.update(attributes)
        return values

    def _add_loop(self, loop: Loop) -> Sequence[int]:
        """Operands and results that nothing needs are left out."""
        op, builder = loop.op, LoopBuilder()
        results = [node for node in loop.results if self.needed[node]]
        if not results:
            return ()
        inner = _Sharder(self.program, builder.b)
        entries = builder.carry, builder.slice, builder.invariant
        for enter, ports in zip(entries, op.roles(loop.inputs)):
            for port in ports:
                if self.needed[port]:
                    inner.shards[port] = enter(*self._operands(port))
        for nested in op.body.ops:
            inner.add(nested)
        yielded = [inner._operands(node)[0] for node in results]
        carries = sum(self.needed[port] for port in loop.inputs[: op.carries])
        self._stand_in_for(results[0])
        local = builder.finish(self.b, yielded[:carries], yielded[carries:], **op.course)
        local.set_attribute("name", op.label)
        local.set_attribute("pipelined", op.attribute("pipelined"))
        self.shards.update(zip(results, local.results))
        return results


def _output_layout(graph: Graph, k: int, plain: bool) -> Layout:
    layout, shape = graph.output_layout(k), graph.spec(graph.outputs[k]).shape
    result = graph.results[k]
    if not plain or result.pin or result.partner is not None:
        return layout
    dims = zip(shape, layout.dims)
    return Layout(tuple(axes if is_plain((n,), Layout((axes,))) else () for n, axes in dims))


def to_primitives(opened_plan: bool = False) -> Sequence[Pass]:
    """The passes that leave only ops which `shard` can split."""
    return (InlinePass(), DecomposePass(opened_plan=opened_plan))


@dataclass(frozen=True)
class ShardPass(LoweringPass):
    """Gives each op the local shapes of its placement; one without a placement runs whole.

    A `dist.reshard` stands wherever a use needs another layout than its operand has. Padding is
    masked before a reduction, a window fetches its halo, and an op whose result is a pending
    reduction is marked `pending`. A norm or a softmax that is split along a dim that it reduces
    becomes its steps. If `dist.lowering` says `regather`, each reshard's `scope` is its phase.
    The parts of a pending f16 sum or product are f32, and are rounded once combined.
    """

    name = "shard"

    plain_boundaries: bool = False

    def prerequisites(self) -> Sequence[Pass]:
        return (*to_primitives(), RecomputePass())

    def transform(self, function: Function) -> None:
        graph, lowering = Graph(function), Lowering.of(function)
        graph.arrive_as_first_used()
        arrivals = [(graph.spec(n), graph.layout(n)) for n in range(graph.first_op)]
        b = Builder(Spec(held.local_shape(spec.shape), spec.dtype) for spec, held in arrivals)
        sharder = _Sharder(_PlacedProgram(graph, lowering.regather), b)
        sharder.shards.update(enumerate(b.block.args))
        plain = self.plain_boundaries or lowering.plain_boundaries
        layouts = [_output_layout(graph, k, plain) for k in range(len(graph.outputs))]
        returned: dict[int, list[int]] = {}
        for k, node in enumerate(graph.outputs):
            returned.setdefault(node, []).append(k)
        outputs: dict[int, Value] = {}
        for nodes in itertools.chain([range(graph.first_op)], map(sharder.add, function.ops)):
            for node in nodes:
                for k in returned.get(node, ()):
                    phase, user = graph.phases[node], f"result {k}"
                    outputs[k] = sharder.laid_out(node, layouts[k], phase, user)
        arguments = [
            replace(argument, pin=None, layout=graph.layout(n), whole=graph.spec(n).shape)
            for n, argument in enumerate(graph.arguments)
        ]
        results = [
            replace(result, pin=None, layout=layout, whole=graph.spec(node).shape)
            for result, layout, node in zip(graph.results, layouts, graph.outputs)
        ]
        function.replace(sharder.b, [outputs[k] for k in range(len(results))], arguments, results)
        function.set("dist.local", True)
