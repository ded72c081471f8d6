"""What each value of a step is to its user: a weight, a gradient, optimizer state or an activation.

Roles say so for the arguments of a step that parcomp builds. An imported step has none, so there
the batch tells the data from the rest, and a weight is what the model computes with.
"""

from __future__ import annotations

from functools import cached_property

from parcomp.analysis.batch import batch_dims
from parcomp.analysis.factor_groups import FactorGroups, factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import returns_like_arguments
from parcomp.sharding.spec import FLOATS

WEIGHTS, GRADIENTS, OPTIMIZER_STATE = "weights", "gradients", "optimizer_state"
ACTIVATIONS, BUFFERS = "activations", "buffers"
TENSOR_KINDS = WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, BUFFERS


class TensorKinds:
    """`of_node` holds the kind of each value. Constants and the update's scratch are buffers."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._has_phases = "backward" in graph.phases
        self._has_roles = any(argument.role == "parameter" for argument in graph.arguments)
        self._is_step = self._has_phases or (
            not self._has_roles and len(graph.outputs) > 1 and returns_like_arguments(graph)
        )

    @cached_property
    def groups(self) -> FactorGroups:
        return factor_groups(self.graph)

    @cached_property
    def batch_dims(self) -> dict[int, int]:
        return batch_dims(self.graph, self.groups)

    @property
    def examples(self) -> int | None:
        """How many the whole step takes, if it has a batch."""
        sizes = (self.graph.spec(node).shape[dim] for node, dim in self.batch_dims.items())
        return min(sizes, default=None)

    @cached_property
    def _data(self) -> list[int]:
        graph = self.graph
        plain = [n for n, argument in enumerate(graph.arguments) if argument.role == "data"]
        if self._has_roles:
            return sorted({*plain, *self.batch_dims})
        if self.batch_dims:
            return list(self.batch_dims)
        # A batch of one has no dim of its own.
        specs = {node: graph.spec(node) for node in plain}
        likely = [n for n, x in specs.items() if x.shape[:1] == (1,) or x.dtype not in FLOATS]
        return likely or plain

    @cached_property
    def _from_data(self) -> list[bool]:
        return self.graph.descendants(self._data)

    @cached_property
    def _of_arguments(self) -> list[str]:
        graph, data = self.graph, set(self._data)
        on_data = [node for node in graph.computed if self._from_data[node]]
        if self._has_phases:
            model = [node for node in on_data if graph.phases[node] == "forward"]
        else:
            model = [node for node in on_data if graph.signatures[node].rule.flops]
        is_used_by_model = graph.ancestors(model)
        kinds = []
        for node, argument in enumerate(graph.arguments):
            if node in data:
                kinds.append(ACTIVATIONS)
            elif argument.role in ("parameter", "buffer"):
                kinds.append(WEIGHTS)
            elif argument.like is not None or (self._is_step and not is_used_by_model[node]):
                kinds.append(OPTIMIZER_STATE)
            else:
                kinds.append(WEIGHTS)
        return kinds

    def arguments(self, kind: str) -> list[int]:
        return [node for node, own in enumerate(self._of_arguments) if own == kind]

    @cached_property
    def weight_of(self) -> dict[int, int]:
        """For each weight, and each value made of weights alone, the largest argument behind it."""
        graph = self.graph
        weights = {node: node for node in self.arguments(WEIGHTS)}
        for node in range(graph.first_op, len(graph)):
            if not self._from_data[node]:
                behind = [weights[x] for x in graph.dependencies[node] if x in weights]
                if behind:
                    weights[node] = max(behind, key=lambda argument: graph.spec(argument).size)
        return weights

    def _past_backward_pass(self) -> list[bool]:
        """Whether a value and all that follow from it have the size of a weight, or of a layer of a
        stacked one, and enter no product."""
        graph = self.graph
        specs = {graph.spec(node) for node in self.arguments(WEIGHTS)}
        sizes = {1, *(spec.size for spec in specs)}
        for loop in graph.loops:
            sizes |= {x.size // loop.op.trips for x in specs if x.shape[:1] == (loop.op.trips,)}
        others = [node for node in range(len(graph)) if graph.spec(node).size not in sizes]
        for node in graph.computed:
            if graph.signatures[node].rule.flops:
                others += graph.operands[node]
        return [not feeds_other for feeds_other in graph.ancestors(others)]

    @cached_property
    def of_node(self) -> list[str]:
        graph = self.graph
        kinds = list(self._of_arguments)
        # Scalars do not count, since every gradient follows from a loss scale.
        slots = [node for node in self.arguments(OPTIMIZER_STATE) if graph.spec(node).shape]
        from_state = graph.descendants(slots)
        is_late = self._past_backward_pass() if self._is_step else [False] * len(graph)
        for node in range(graph.first_op, len(graph)):
            if is_late[node] and from_state[node]:
                kinds.append(BUFFERS)
            elif not self._from_data[node]:
                kinds.append(WEIGHTS if node in self.weight_of else BUFFERS)
            elif is_late[node] and graph.spec(node).shape:
                kinds.append(GRADIENTS)
            else:
                kinds.append(ACTIVATIONS)
        for node, result in zip(graph.outputs, graph.results):
            if result.updates is not None:
                kinds[node] = kinds[result.updates]
            elif result.gradient is not None and node >= graph.first_op:
                kinds[node] = GRADIENTS
        return kinds
