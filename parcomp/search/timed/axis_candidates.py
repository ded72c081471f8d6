"""The candidates of each variable when some mesh axes are open and the others are held.

Opening all axes at once would give an op thousands of candidates on a large cluster. One axis
gives it a handful, whatever the number of devices.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from parcomp.analysis.sub_factors import IndexKind
from parcomp.cost.node_info import ARGUMENT_ROLES, NodeInfo, Role
from parcomp.cost.prices import Prices
from parcomp.search.candidates import Candidates
from parcomp.search.timed.choices import (
    PARTIAL,
    REPLICATE,
    AxisChoices,
    Choice,
    leaves_devices_empty,
    placement_of,
    splitting_choices,
)
from parcomp.search.timed.mesh import Mesh
from parcomp.search.timed.recipes import Recipe
from parcomp.sharding.layout import is_plain
from parcomp.sharding.rule import Placement


class AxisCandidates(Candidates):
    """The candidates of one variable.

    Each has the `choices` that make it, the `seconds` of one run of the op, and the `shard_bytes`
    of its value.
    """

    def __init__(
        self, info: NodeInfo, choices: Mapping[Placement, AxisChoices], prices: Prices
    ) -> None:
        super().__init__(info.signature, list(choices))
        self.choices = list(choices.values())
        op_prices = [prices.op(info.signature, p, info.materialized) for p in self.placements]
        self.seconds = np.array([price.compute + price.communication for price in op_prices])
        self.value_layouts = self.layouts[info.value_slot]
        self.shard_bytes = np.array(
            [prices.shard_bytes(info.spec, layout) for layout in self.value_layouts]
        )


class CandidateGenerator:
    """Lists candidates for a fixed sequence of variables, and remembers them."""

    def __init__(self, infos: Sequence[NodeInfo], prices: Prices, plain_boundaries: bool) -> None:
        """With `plain_boundaries`, arguments take only layouts that a JAX sharding can say."""
        self._prices, self._plain_boundaries = prices, plain_boundaries
        # A NodeInfo is slow to hash, so the memo is keyed on its number among the distinct ones.
        numbers: dict[NodeInfo, int] = {}
        self._info_numbers = [numbers.setdefault(info, len(numbers)) for info in infos]
        self._distinct_infos = list(numbers)
        self._memoised = cache(self._for_variable)
        self._interned: dict[tuple, AxisCandidates] = {}

    def generate(
        self,
        mesh: Mesh,
        current: Sequence[AxisChoices],
        open_axes: Mapping[int, Recipe],
        keep_current: bool,
    ) -> list[AxisCandidates]:
        """The candidates of each variable. `open_axes` is keyed by position in the mesh.

        Each open axis may do what its recipe allows, and the others do as in `current`.
        With `keep_current`, a variable's current choices are a candidate whatever the recipes say.
        """
        held = {
            choices: tuple(REPLICATE if axis in open_axes else c for axis, c in enumerate(choices))
            for choices in set(current)
        }
        recipes = tuple(open_axes.items())
        return [
            self._memoised(number, mesh, held[choices], recipes, choices if keep_current else None)
            for number, choices in zip(self._info_numbers, current)
        ]

    def _for_variable(
        self,
        info_number: int,
        mesh: Mesh,
        held: AxisChoices,
        recipes: tuple[tuple[int, Recipe], ...],
        current: AxisChoices | None,
    ) -> AxisCandidates:
        """`held` has the choices of the held axes, and `REPLICATE` for the open ones."""
        info = self._distinct_infos[info_number]
        rule = info.signature.rule
        if info.fixed or info.role is Role.SOURCE:
            return self._intern(info, {info.fixed or rule.replicated: held})
        combinations = [held]
        for axis, recipe in recipes:
            combinations = [
                varied
                for base in combinations
                for varied in self._vary_axis(info, mesh, base, axis, recipe)
            ]
        if current is not None:
            combinations.append(current)
        by_placement: dict[Placement, AxisChoices] = {}
        for choices in combinations:
            by_placement.setdefault(placement_of(rule, mesh, choices) or rule.replicated, choices)
        return self._intern(info, by_placement)

    def _intern(self, info: NodeInfo, choices: dict[Placement, AxisChoices]) -> AxisCandidates:
        """One object for equal candidates, so that their variables can share cost tables."""
        key = info.signature, info.value_slot, info.materialized, tuple(choices.items())
        if key not in self._interned:
            self._interned[key] = AxisCandidates(info, choices, self._prices)
        return self._interned[key]

    def _vary_axis(
        self, info: NodeInfo, mesh: Mesh, base: AxisChoices, axis: int, recipe: Recipe
    ) -> list[AxisChoices]:
        """`base` with each choice for `axis` that is legal and that the recipe allows.

        A split of the batch that leaves devices empty is offered only if nothing else is allowed.
        """
        rule = info.signature.rule
        offered = [*splitting_choices(info.sub_factors), REPLICATE]
        if info.may_be_partial and rule.linear:
            offered.append(PARTIAL)
        legal: dict[Choice, AxisChoices] = {}
        wasteful = set()
        for choice in offered:
            choices = (*base[:axis], choice, *base[axis + 1 :])
            placement = placement_of(rule, mesh, choices)
            if placement and self._suits_boundary(info, placement):
                legal[choice] = choices
                if choice.kind == IndexKind.BATCH and leaves_devices_empty(rule, placement):
                    wasteful.add(choice)
        if not legal:
            return [base]
        allowed = recipe(info, list(legal)) or list(legal)
        preferred = [choice for choice in allowed if choice not in wasteful]
        return [legal[choice] for choice in preferred or allowed]

    def _suits_boundary(self, info: NodeInfo, placement: Placement) -> bool:
        if not self._plain_boundaries or info.role not in ARGUMENT_ROLES:
            return True
        return is_plain(info.spec.shape, info.layouts(placement)[info.value_slot])
