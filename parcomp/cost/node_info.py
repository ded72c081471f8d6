"""What the time model knows of each node before any is placed."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.analysis.sub_factors import IndexKind, SubFactors, analyze_sub_factors, single_example
from parcomp.cost.kernel_fusion import materialized_slots, values_in_memory
from parcomp.ir.function import Argument
from parcomp.ir.op import Signature
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Spec


class Role(StrEnum):
    DATA = "data"
    WEIGHT = "weight"
    OPTIMIZER_STATE = "optimizer state"
    OP = "op"
    SOURCE = "source"
    """An op without operands, or one that no result needs. It costs nothing where it stands, as
    each use makes its own shard."""
    COPY = "copy"
    """No node of the program, but a resharded copy that several uses share."""


ARGUMENT_ROLES = (Role.DATA, Role.WEIGHT, Role.OPTIMIZER_STATE)


class NodeInfo(NamedTuple):
    """All that the search needs to know of a node. The nodes of a node group agree on it."""

    signature: Signature
    sub_factors: SubFactors
    role: Role
    phase: str | None
    """None unless the role is `OP`."""
    materialized: tuple[bool, ...]
    """For each slot, whether it goes through memory rather than stays inside a fused kernel.
    Empty for a node that runs no kernel."""
    may_be_partial: bool
    """Whether some plan leaves its value as a partial result, with a reduction still to do."""
    overlappable: bool
    """Whether its value's collectives can run beside computation, as a weight's or gradient's."""
    fixed: Placement | None
    """Its placement, if a pin or an earlier pass has decided it. A follower's is a stand-in."""
    value_slot: int = RESULT
    """Which slot of its rule is its value: `RESULT`, unless it is an op's further result."""
    trips: int = 1
    """How often a step makes its value."""
    is_weight_port: bool = False
    """Whether it is a loop's port for weights or their gradients, which FSDP keeps split."""

    @property
    def spec(self) -> Spec:
        """The global shape and dtype of its value."""
        return self.signature.tensors[self.value_slot]

    @property
    def runs(self) -> int:
        """How often a step runs it where it stands, which for a source is never."""
        return 0 if self.role is Role.SOURCE else self.trips

    @property
    def bucketed(self) -> bool:
        """Whether its reductions share a bucket's latency. No bucket spans a loop's trips."""
        return self.overlappable and self.trips == 1

    def layouts(self, placement: Placement) -> tuple[Layout, ...]:
        """The layout of each slot."""
        return self.signature.rule.layouts(placement)


def node_infos(
    graph: Graph, fixed: Sequence[Placement | None], needed: Sequence[bool]
) -> list[NodeInfo]:
    """One for each node, and one object for equal ones. `needed` says which nodes a result of the
    program depends on."""
    analysis = analyze_sub_factors(graph)
    has_batch = graph.descendants(analysis.batch_arguments or single_example(graph))
    # A step on a single sequence has no batch, but its activations still wait for its data.
    data = [node for node, argument in enumerate(graph.arguments) if argument.role == "data"]
    has_data = has_batch if analysis.batch_arguments else graph.descendants(data)
    is_op = np.array(needed, bool) & ~graph.source_mask
    is_op[: graph.first_op] = False
    roles = _roles(graph, has_batch, is_op)
    materialized = materialized_slots(graph, values_in_memory(graph, graph.edges))
    phases: list[str | None] = list(graph.phases)
    for node in (~is_op).nonzero()[0].tolist():
        phases[node], materialized[node] = None, ()
    own_fixed = list(fixed)
    for node in graph.followers:
        # A follower has no choice of its own; `StepCostModel` gives it its leader's.
        own_fixed[node], materialized[node] = graph.signatures[node].rule.replicated, ()
    fields = (
        graph.signatures,
        analysis.of_node,
        roles,
        phases,
        materialized,
        _may_be_partial(graph, fixed).tolist(),
        _overlappable(graph, roles, is_op, np.array(has_data, bool)).tolist(),
        own_fixed,
        graph.slots,
        graph.trips,
        graph.mask(_weight_ports(graph, analysis.of_node)).tolist(),
    )
    return list(map(cache(NodeInfo), *fields))


def argument_role(argument: Argument, has_batch: bool, feeds_contraction: bool) -> Role:
    """An import marks all donated arguments as state. Those that feed a contraction are weights."""
    if has_batch:
        return Role.DATA
    if argument.role == "state" and not feeds_contraction:
        return Role.OPTIMIZER_STATE
    return Role.WEIGHT


def _roles(graph: Graph, has_batch: Sequence[bool], is_op: np.ndarray) -> list[Role]:
    contractions = graph.contraction_mask & graph.mask(graph.computed)
    feeds_contraction = graph.dependency_edges.ancestors(contractions).tolist()
    op_roles = map((Role.SOURCE, Role.OP).__getitem__, is_op[graph.first_op :].tolist())
    return [*map(argument_role, graph.arguments, has_batch, feeds_contraction), *op_roles]


def _may_be_partial(graph: Graph, fixed: Sequence[Placement | None]) -> np.ndarray:
    """A split reduction makes a partial result, and linear ops can pass it on."""
    pinned = graph.mask(n for n, placement in enumerate(fixed) if placement and placement.partial)
    edges, is_linear = graph.dependency_edges, graph.of_rules(lambda rule: rule.linear)
    is_reduction = graph.of_rules(lambda rule: bool(rule.reduced))
    return edges.where(is_linear[edges.users]).descendants(is_reduction | pinned)


def _gradients(graph: Graph) -> np.ndarray:
    """For each value, whether only the update waits for it.

    The way there may lead through casts and views, and in a loop through the linear ops that sum
    or stack it.
    """
    in_loop = (np.array(graph.trips) > 1) | graph.port_mask
    only_converts = graph.of_signatures(lambda op: op.rule.view or op.kind.name == "nn.cast")
    passes_on = only_converts | (in_loop & graph.of_rules(lambda rule: rule.linear))
    waits = ~graph.in_phase("update") & ~passes_on
    awaited = np.zeros(len(graph), bool)
    awaited[graph.edges.values[waits[graph.edges.users]]] = True
    edges = graph.dependency_edges
    return ~edges.where(passes_on[edges.users]).ancestors(awaited)


def _weight_ports(graph: Graph, sub_factors: Sequence[SubFactors]) -> set[int]:
    """The ports for weights or their gradients. None of them has a batch.

    In a loop over layers they are slices and stacks, with a row for each layer. In a loop over
    micro-batches, which is told by its having several phases, they may be of any kind.
    """
    ports = set()
    for loop in graph.loops:
        if len({graph.phases[node] for node in loop.body if not graph.is_source(node)}) > 1:
            candidates = loop.ports
        else:
            candidates = [*loop.op.roles(loop.inputs).sliced, *loop.stacks]
        for port in candidates:
            if all(sub.kind != IndexKind.BATCH for subs in sub_factors[port] for sub in subs):
                ports.add(port)
    return ports


def _overlappable(
    graph: Graph, roles: Sequence[Role], is_op: np.ndarray, has_data: np.ndarray
) -> np.ndarray:
    """Weights can be fetched early and gradients reduced late. Activations are awaited at once."""
    is_data = graph.mask(node for node in range(graph.first_op) if roles[node] is Role.DATA)
    is_activation = is_data | (is_op & graph.in_phase("forward"))
    is_gradient = ~is_activation & _gradients(graph)
    return graph.of_specs(lambda spec: spec.ndim > 0) & (~has_data | is_gradient)
