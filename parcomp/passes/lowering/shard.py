"""From the placed global program to the program of one device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from parcomp.analysis.graph import Graph
from parcomp.dialects.nn.base import Site, TensorOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Signature, literal_attribute
from parcomp.passes.base import Pass
from parcomp.passes.lowering.base import LoweringPass
from parcomp.passes.lowering.borders import masked, with_halo
from parcomp.passes.settings import Lowering
from parcomp.passes.training.decompose import DecomposePass
from parcomp.sharding.layout import Layout, is_even, is_plain
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Spec

_KEPT_ATTRIBUTES = ("name", "phase")


def _local_op(
    b: Builder, signature: Signature, layouts: tuple[Layout, ...], shards: list[Value]
) -> Value:
    rule = signature.rule
    for slot, (spec, layout) in enumerate(zip(signature.operands, layouts)):
        for d, axes in enumerate(layout.dims):
            if axes and (slot, d) in rule.halos:
                shards[slot] = with_halo(b, shards[slot], d, rule.halos[slot, d], axes, rule.reduce)
            elif not is_even(spec.shape[d], axes) and any(
                factor in rule.reduced for _, factor in rule.slots[slot][d]
            ):
                shards[slot] = masked(b, shards[slot], d, spec.shape[d], axes, rule.reduce)
    kind: Any = signature.kind
    return kind.localize(b, Site(signature, layouts), *shards, **signature.attrs)


class _Sharder:
    def __init__(self, graph: Graph, regather: bool) -> None:
        arrivals = ((graph.spec(n), graph.layouts(n)[RESULT]) for n in range(graph.first_op))
        self.b = Builder(Spec(held.local_shape(s.shape), s.dtype) for s, held in arrivals)
        self.graph, self.regather = graph, regather
        self.shards: dict[int, Value] = dict(enumerate(self.b.block.args))
        self.copies: dict[tuple[int, Layout, str], Value] = {}
        self.plain: dict[tuple[Signature, tuple[Layout, ...]], Signature] = {}

    def _during(self, phase: str) -> None:
        self.b.attributes = (
            {} if phase == "forward" else {"phase": literal_attribute("phase", phase)}
        )

    def laid_out(self, node: int, layout: Layout, phase: str, user: str) -> Value:
        graph, signature = self.graph, self.graph.signatures[node]
        if graph.is_source(node):
            if not signature.spec.shape and not layout.partial:
                return self.b.shared(signature)
            layouts = signature.rule.layouts(
                signature.rule.adopt(signature.rule.replicated, RESULT, layout, graph.devices)
            )
            shard = _local_op(self.b, signature, layouts, [])
            return self._reshard(node, shard, layouts[RESULT], layout, phase, user)
        held = graph.layouts(node)[RESULT]
        if held == layout:
            return self.shards[node]
        if (node, layout, phase) not in self.copies:
            copy = self._reshard(node, self.shards[node], held, layout, phase, user)
            self.copies[node, layout, phase] = copy
        return self.copies[node, layout, phase]

    def _reshard(
        self, node: int, shard: Value, source: Layout, target: Layout, phase: str, user: str
    ) -> Value:
        if source == target:
            return shard
        whole, reason = (
            self.graph.spec(node).shape,
            f"{self.graph.name(node) or 'a constant'} to {user}",
        )
        scope = phase if self.regather else None
        return self.b.dist_reshard(
            shard, whole=whole, source=source, target=target, reason=reason, scope=scope
        )

    def add(self, node: int) -> None:
        graph, b = self.graph, self.b
        op, signature, layouts = graph.op(node), graph.signatures[node], graph.layouts(node)
        b.location, phase = op.location, graph.phases[node]
        self._during(phase)
        needs = zip(graph.operands[node], layouts)
        shards = [self.laid_out(operand, layout, phase, op.label) for operand, layout in needs]
        attributes = {key: op.attributes[key] for key in _KEPT_ATTRIBUTES if key in op.attributes}
        if pending := layouts[RESULT].partial:
            attributes["pending"] = literal_attribute("pending", pending)
        if local := self.plain.get((signature, layouts)):
            self.shards[node] = b.emit(local, shards, attributes)
            return
        previous = b.block.last_op
        self.shards[node] = shard = _local_op(b, signature, layouts, shards)
        made = shard.owner
        assert isinstance(made, TensorOp)
        assert spec_of(shard).shape == layouts[RESULT].local_shape(signature.spec.shape), op.name
        made.attributes.update(attributes)
        if made.prev_op is previous and made.inputs == tuple(shards):
            self.plain[signature, layouts] = made.signature


def _output_layout(graph: Graph, k: int, plain: bool) -> Layout:
    layout, shape = graph.output_layout(k), graph.spec(graph.outputs[k]).shape
    result = graph.results[k]
    if not plain or result.pin or result.partner is not None:
        return layout
    dims = zip(shape, layout.dims)
    return Layout(tuple(axes if is_plain((n,), Layout((axes,))) else () for n, axes in dims))


@dataclass(frozen=True)
class ShardPass(LoweringPass):
    """Gives each op the local shapes of its placement; one without a placement runs whole.

    A `dist.reshard` stands wherever a use needs another layout than its operand has. Padding is
    masked before a reduction, a window fetches its halo, and an op whose result is a pending
    reduction is marked `pending`. If `dist.lowering` says `regather`, each reshard's `scope` is
    its phase.
    """

    name = "shard"

    plain_boundaries: bool = False

    def prerequisites(self) -> Sequence[Pass]:
        return (DecomposePass(),)

    def transform(self, function: Function) -> None:
        graph, lowering = Graph(function), Lowering.of(function)
        graph.arrive_as_first_used()
        sharder, needed = _Sharder(graph, lowering.regather), graph.ancestors(graph.outputs)
        plain = self.plain_boundaries or lowering.plain_boundaries
        layouts = [_output_layout(graph, k, plain) for k in range(len(graph.outputs))]
        returned: dict[int, list[int]] = {}
        for k, node in enumerate(graph.outputs):
            returned.setdefault(node, []).append(k)
        outputs: dict[int, Value] = {}
        for node in range(len(graph)):
            if needed[node] and graph.operands[node]:
                sharder.add(node)
            for k in returned.get(node, ()):
                outputs[k] = sharder.laid_out(node, layouts[k], graph.phases[node], f"result {k}")
        arguments = [
            replace(argument, pin=None, layout=graph.layouts(n)[RESULT], whole=graph.spec(n).shape)
            for n, argument in enumerate(graph.arguments)
        ]
        results = [
            replace(result, pin=None, layout=layout, whole=graph.spec(node).shape)
            for result, layout, node in zip(graph.results, layouts, graph.outputs)
        ]
        function.replace(sharder.b, [outputs[k] for k in range(len(results))], arguments, results)
        function.set("dist.local", True)
