"""What the knobs of a `Recipe` allow each mesh axis to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from parcomp.analysis.ports import CarryPort
from parcomp.analysis.sub_factors import IndexKind, SubFactor
from parcomp.api.recipe import FSDP, Recipe
from parcomp.cost.node_info import NodeInfo, Role
from parcomp.cost.step import StepCostModel
from parcomp.dialects.nn.attention import AttentionRule
from parcomp.dialects.nn.indexing import GatherOp, ScatterOp
from parcomp.ir.memory_record import MICRO_BATCHES
from parcomp.search.timed import recipes
from parcomp.search.timed.choices import PARTIAL, Choice
from parcomp.search.timed.descent import CandidatePlan, CoordinateDescent
from parcomp.search.timed.mesh import mesh_with_borders
from parcomp.search.timed.recipes import AxisRecipe, Choices, any_split, batch_split, no_split
from parcomp.sharding.layout import Axis
from parcomp.sharding.spec import FLOATS

_MOST_MATRICES = 0.75
"""The residual stream runs through at least this share of the weight matrices."""
_GRADIENTS_SHARDED = 2
"""The stage of ZeRO."""

Index = tuple[IndexKind, int]
"""The kind and the reach of a sub-factor, which tell its index from nearly all others."""


def _index(sub_factor: SubFactor) -> Index:
    return sub_factor.kind, sub_factor.reach


def _sub_factors(node: NodeInfo) -> Iterator[SubFactor]:
    return (part for parts in node.sub_factors for part in parts if part.size > 1)


def _indices(node: NodeInfo) -> set[Index]:
    return set(map(_index, _sub_factors(node)))


def _split_by(node: NodeInfo, choice: Choice) -> Index | None:
    parts = node.sub_factors[choice.factor] if choice.splits else ()
    return next((_index(part) for part in parts if part.start == choice.start), None)


def _splits_of(indices: set[Index], node: NodeInfo, legal: Choices) -> Choices:
    return [choice for choice in legal if _split_by(node, choice) in indices]


def _is_matrix_state(node: NodeInfo) -> bool:
    is_state = node.role in (Role.WEIGHT, Role.OPTIMIZER_STATE)
    return is_state and len(node.signature.rule.factors) > 1


class Indices:
    """The parts that the indices of a step play. A set is empty if the step has no such index."""

    def __init__(self, model: StepCostModel) -> None:
        self._infos = model.infos
        weights = {x for node in self._infos for x in _indices(node) if x[0] == IndexKind.WEIGHT}
        stream = self._find_stream()
        self.stream = stream if weights - stream else set()
        """The width of the residual stream, which tensor parallelism leaves whole."""
        self.sequence, self.sequence_length = self._find_sequence()
        self.experts, self.expert_count = self._find_experts()
        self.inner = weights - self.stream - self.experts
        """What tensor parallelism splits: heads, hidden units and the vocabulary."""

    def has_experts(self, node: NodeInfo) -> bool:
        return not self.experts.isdisjoint(_indices(node))

    def _find_stream(self) -> set[Index]:
        matrices = [x for x in self._infos if x.role is Role.WEIGHT and _is_matrix_state(x)]
        counts = Counter(index for node in matrices for index in _indices(node))
        usual = [index for index, n in counts.items() if n >= _MOST_MATRICES * len(matrices)]
        # A hidden layer runs through the matrix before it and the one after it, and no others.
        usual = [index for index in usual if index[0] != IndexKind.WEIGHT or counts[index] > 2]
        ranked = sorted(usual, key=lambda x: (counts[x], x[0] == IndexKind.OTHER, x[1]))
        return set(ranked[-1:])

    def _find_sequence(self) -> tuple[set[Index], int]:
        """The indices of the data, beside the batch, that no product with a weight sums over."""
        summed = {
            _index(part)
            for node in self._infos
            if node.phase == "forward" and node.signature.rule.flops
            for factor in node.signature.rule.reduced
            for part in node.sub_factors[factor]
        }
        attended = {
            index
            for node in self._infos
            if isinstance(node.signature.rule, AttentionRule)
            for index in _indices(node)
        }
        in_weights = {x for node in self._infos if node.role is Role.WEIGHT for x in _indices(node)}
        data = (part for x in self._infos if x.role is Role.DATA for part in _sub_factors(x))
        found = [
            part
            for part in data
            if part.kind == IndexKind.OTHER
            and (_index(part) in attended or _index(part) not in summed & in_weights)
        ]
        return set(map(_index, found)), max((part.end for part in found), default=1)

    def _find_experts(self) -> tuple[set[Index], int]:
        found = [
            part
            for node in self._infos
            if (home := node.signature.rule.home) is not None
            for part in node.sub_factors[home]
        ]
        return set(map(_index, found)), max((part.end for part in found), default=1)


class _Knobs:
    def __init__(self, recipe: Recipe, model: StepCostModel) -> None:
        self.recipe, self.indices = recipe, Indices(model)
        graph = model.graph
        self._has_micro_batches = graph.function.setting(MICRO_BATCHES, 1) > 1
        matrices = (n for n in range(graph.first_op) if graph.arguments[n].role == "parameter")
        readers = (user for node in matrices for user, _ in graph.uses[node])
        self._casts_weights = any(
            graph.phases[user] == "forward" and graph.signatures[user].kind.name == "nn.cast"
            for user in readers
        )

    def of_axis(self, axis: Axis) -> AxisRecipe:
        recipe = self.recipe
        zero = recipe.zero if axis.stride < recipe.tp * recipe.shards else 0
        usual: AxisRecipe = partial(self._copies, batch_split, zero)
        if axis.stride < recipe.tp:
            usual = self._tensor_parallel
        elif axis.stride < recipe.tp * recipe.cp:
            usual = partial(self._copies, self._context_parallel, zero)
        return partial(self._expert_parallel, usual) if axis.stride < recipe.ep else usual

    def _expert_parallel(self, usual: AxisRecipe, node: NodeInfo, legal: Choices) -> Choices:
        """What has an index of experts is split by it, but rows are sorted where they are made."""
        by_expert = _splits_of(self.indices.experts, node, legal)
        is_sorting = node.signature.kind in (GatherOp, ScatterOp) and node.spec.ndim > 2
        if is_sorting or not by_expert:
            return usual(node, legal)
        return by_expert if node.spec.dtype in FLOATS else [*by_expert, *usual(node, legal)]

    def _context_parallel(self, node: NodeInfo, legal: Choices) -> Choices:
        """Attention gathers its keys, or trades the sequence for heads."""
        along_sequence = _splits_of(self.indices.sequence, node, legal)
        if isinstance(node.signature.rule, AttentionRule):
            return [*along_sequence, *_splits_of(self.indices.inner, node, legal)]
        return along_sequence

    def _tensor_parallel(self, node: NodeInfo, legal: Choices) -> Choices:
        indices, inner = self.indices, _splits_of(self.indices.inner, node, legal)
        if node.signature.rule.flops:
            return inner or recipes.megatron(node, legal)
        if node.role is Role.DATA:
            return no_split(legal)
        if _is_matrix_state(node):
            return inner or no_split(legal)
        along_sequence = _splits_of(indices.sequence, node, legal) if self.recipe.sp else []
        if along_sequence and not inner and indices.stream & _indices(node):
            return [*along_sequence, *(choice for choice in legal if choice == PARTIAL)]
        return [*inner, *along_sequence, *no_split(legal)]

    def _copies(self, data_split: AxisRecipe, zero: int, node: NodeInfo, legal: Choices) -> Choices:
        """An axis along which the model is copied, but for what ZeRO shards."""
        if own := data_split(node, legal):
            return own
        if zero < _GRADIENTS_SHARDED and node.is_weight_port and PARTIAL in legal:
            return [PARTIAL]  # Gradients are reduced once a step.
        if not zero or node.role is Role.DATA:
            return no_split(legal)
        if zero == FSDP:
            is_held = _is_matrix_state(node) or node.is_weight_port
            return any_split(legal) if is_held and len(node.spec.shape) > 1 else legal
        return self._zero(zero, node, legal)

    def _zero(self, zero: int, node: NodeInfo, legal: Choices) -> Choices:
        """The weights that products read are whole for all of the step. If those are copies, as
        after a cast, the originals are sharded with the optimizer's state."""
        if node.signature.kind is CarryPort and zero == _GRADIENTS_SHARDED:
            return any_split(legal) if len(node.spec.shape) > 1 else legal
        if node.trips > 1 and zero != _GRADIENTS_SHARDED:
            return no_split(legal)
        if node.role is Role.WEIGHT and not (self._has_micro_batches or self._casts_weights):
            return no_split(legal)
        if _is_matrix_state(node):
            return any_split(legal)
        is_copy = node.phase == "forward" and (node.trips > 1 or not self._has_micro_batches)
        return no_split(legal) if is_copy else legal


def follow(descent: CoordinateDescent, recipe: Recipe) -> CandidatePlan:
    """The fastest placements of one stage that keep to the recipe, whatever memory they take."""
    mesh = mesh_with_borders(descent.devices, sorted(recipe.borders))
    knobs = _Knobs(recipe, descent.model)
    of_axes = list(map(knobs.of_axis, mesh))
    plan = descent.follow_recipes(mesh, of_axes)
    # Where gradients are summed over several axes, an inner one was planned too early to see that.
    for axis in range(1, len(mesh)):
        if mesh[axis].stride >= recipe.tp or mesh[axis].stride < recipe.ep:
            plan = descent.with_recipe(plan, axis, of_axes[axis])
    return plan
