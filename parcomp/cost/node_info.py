"""What the time model knows of each node before any is placed."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from parcomp.analysis.graph import Graph, Use
from parcomp.analysis.sub_factors import IndexKind, SubFactors, analyze_sub_factors, single_example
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
    """One for each node. `needed` says which nodes a result of the program depends on."""
    analysis = analyze_sub_factors(graph)
    has_batch = graph.descendants(analysis.batch_arguments or single_example(graph))
    # A step on a single sequence has no batch, but its activations still wait for its data.
    data = [node for node, argument in enumerate(graph.arguments) if argument.role == "data"]
    has_data = has_batch if analysis.batch_arguments else graph.descendants(data)
    roles = _roles(graph, has_batch, needed)
    in_memory = values_in_memory(graph, graph.uses)
    may_be_partial = _may_be_partial(graph, fixed)
    gradients = _gradients(graph)
    weight_ports = _weight_ports(graph, analysis.of_node)
    infos = []
    for node, role in enumerate(roles):
        is_op, signature = role is Role.OP, graph.signatures[node]
        is_follower = graph.leaders[node] != node
        info = NodeInfo(
            signature=signature,
            sub_factors=analysis.of_node[node],
            role=role,
            phase=graph.phases[node] if is_op else None,
            materialized=materialized_slots(graph, node, in_memory)
            if is_op and not is_follower
            else (),
            may_be_partial=may_be_partial[node],
            overlappable=_is_overlappable(graph, node, role, has_data[node], gradients[node]),
            # A follower has no choice of its own; `StepCostModel` gives it its leader's.
            fixed=signature.rule.replicated if is_follower else fixed[node],
            value_slot=graph.slots[node],
            trips=graph.trips[node],
            is_weight_port=node in weight_ports,
        )
        infos.append(info)
    return infos


def argument_role(argument: Argument, has_batch: bool, feeds_contraction: bool) -> Role:
    """An import marks all donated arguments as state. Those that feed a contraction are weights."""
    if has_batch:
        return Role.DATA
    if argument.role == "state" and not feeds_contraction:
        return Role.OPTIMIZER_STATE
    return Role.WEIGHT


def _roles(graph: Graph, has_batch: Sequence[bool], needed: Sequence[bool]) -> list[Role]:
    contractions = (node for node in graph.computed if graph.signatures[node].rule.flops)
    roles = list(map(argument_role, graph.arguments, has_batch, graph.ancestors(contractions)))
    for node in range(graph.first_op, len(graph)):
        roles.append(Role.OP if needed[node] and not graph.is_source(node) else Role.SOURCE)
    return roles


def _read_from_memory(graph: Graph, uses: Sequence[Sequence[Use]]) -> list[bool]:
    """For each value, whether some user cannot take it straight from the kernel that makes it."""
    is_read = [len(own) > 1 for own in uses]
    for node in graph.outputs:
        is_read[node] = True
    ports = {port for loop in graph.loops for port in (*loop.inputs, *loop.results)}
    for node in reversed(range(len(graph))):
        for user, _ in () if is_read[node] else uses[node]:
            rule = graph.signatures[user].rule
            reads_memory = (
                rule.flops or rule.inner or rule.is_kernel or (rule.view and is_read[user])
            )
            if reads_memory or user in ports or graph.phases[node] != graph.phases[user]:
                is_read[node] = True
    return is_read


def values_in_memory(graph: Graph, uses: Sequence[Sequence[Use]]) -> list[bool]:
    """For each value, whether it is written to memory, if it has these `uses`.

    Engines fuse an op into its only user, unless the op is a reduction, either is a contraction
    or reduces inside like a norm, or they lie in different phases.
    """
    is_read = _read_from_memory(graph, uses)
    in_memory = [node < graph.first_op for node in range(len(graph))]
    for node in graph.followers:
        in_memory[node] = True
    for node in graph.computed:
        rule = graph.signatures[node].rule
        if graph.is_port(node) or len(rule.specs) > 1 or rule.is_kernel:
            in_memory[node] = True
        elif rule.view:
            # A broadcast is not in memory at its own size.
            viewed = graph.operands[node][0]
            in_memory[node] = in_memory[viewed] and rule.spec.size == graph.spec(viewed).size
        else:
            in_memory[node] = is_read[node] or bool(rule.flops or rule.reduced or rule.inner)
    return in_memory


def _accumulates_contraction(graph: Graph, node: int) -> bool:
    """Whether it adds a contraction to a loop's running sum.

    The contraction's kernel does that as it writes, so only the reading of the sum is extra.
    """
    if graph.trips[node] == 1 or graph.signatures[node].kind.name != "nn.add":
        return False
    total, term = sorted(graph.operands[node])  # A port comes before the ops of the body.
    if any(len(graph.uses[each]) != 1 for each in (total, term, node)):
        return False
    ((user, _),) = graph.uses[node]
    is_carried = graph.is_port(total) and graph.leaders[user] == total
    contracts = graph.signatures[term].rule.flops > 0 and graph.spec(term) == graph.spec(node)
    return is_carried and contracts


def materialized_slots(graph: Graph, node: int, in_memory: Sequence[bool]) -> tuple[bool, ...]:
    rule = graph.signatures[node].rule
    if rule.view:
        return ()
    if _accumulates_contraction(graph, node):
        return (*map(graph.is_port, graph.operands[node]), False)
    operands = [in_memory[operand] or rule.flops > 0 for operand in graph.operands[node]]
    return (*operands, *[in_memory[node]] * len(rule.specs))


def _may_be_partial(graph: Graph, fixed: Sequence[Placement | None]) -> list[bool]:
    """A split reduction makes a partial result, and linear ops can pass it on."""
    partial, pending = [False] * len(graph), []
    for node, (signature, placement) in enumerate(zip(graph.signatures, fixed)):
        if signature.rule.reduced or (placement and placement.partial):
            pending.append(node)
    while pending:
        node = pending.pop()
        if not partial[node]:
            partial[node] = True
            pending += [n for n in graph.dependents[node] if graph.signatures[n].rule.linear]
    return partial


def _gradients(graph: Graph) -> list[bool]:
    """For each value, whether only the update waits for it.

    The way there may lead through casts and views, and in a loop through the linear ops that sum
    or stack it.
    """
    urgent = [False] * len(graph)
    pending: list[int] = []

    def passes_on(node: int) -> bool:
        in_loop = graph.trips[node] > 1 or graph.is_port(node)
        signature = graph.signatures[node]
        only_converts = signature.rule.view or signature.kind.name == "nn.cast"
        return only_converts or (in_loop and signature.rule.linear)

    for node, operands in enumerate(graph.operands):
        if graph.phases[node] != "update" and not passes_on(node):
            pending += operands
    while pending:
        node = pending.pop()
        if not urgent[node]:
            urgent[node] = True
            if passes_on(node):
                pending += graph.dependencies[node]
    return [not is_urgent for is_urgent in urgent]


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


def _is_overlappable(
    graph: Graph, node: int, role: Role, has_data: bool, is_gradient: bool
) -> bool:
    """Weights can be fetched early and gradients reduced late. Activations are awaited at once."""
    if not graph.spec(node).shape:
        return False
    if not has_data:
        return True
    if role is Role.DATA or (role is Role.OP and graph.phases[node] == "forward"):
        return False
    return is_gradient
