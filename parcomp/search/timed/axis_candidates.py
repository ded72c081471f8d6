"""The candidates of each variable when some mesh axes are open and the others are held.

Opening all axes at once would give an op thousands of candidates on a large cluster. One axis
gives it a handful, whatever the number of devices.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache

import numpy as np

from parcomp.analysis.sub_factors import IndexKind, SubFactors
from parcomp.cost.node_info import ARGUMENT_ROLES, NodeInfo, Role
from parcomp.cost.prices import Prices
from parcomp.search.timed.choices import (
    PARTIAL,
    REPLICATE,
    AxisChoices,
    Choice,
    all_replicated,
    leaves_devices_empty,
    placement_of,
    splitting_choices,
)
from parcomp.search.timed.mesh import Mesh
from parcomp.search.timed.recipes import AxisRecipe
from parcomp.sharding.layout import Layout, is_plain
from parcomp.sharding.rule import RESULT, Placement, Rule


class SlotLayouts:
    """The layout of one slot under each candidate of a variable.

    There is one object for equal layouts, which makes it a quick key for a table of reshards.
    """

    def __init__(self, layouts: tuple[Layout, ...]) -> None:
        self.layouts = layouts


class _Options:
    """Placements with the choices that make them. Ops whose rules are twins share the object."""

    def __init__(
        self,
        rule: Rule,
        by_placement: Mapping[Placement, AxisChoices],
        intern: Callable[[tuple[Layout, ...]], SlotLayouts],
    ) -> None:
        self.placements, self.choices = list(by_placement), list(by_placement.values())
        self.slots = list(map(intern, zip(*map(rule.layouts, self.placements))))


class AxisCandidates:
    """The candidates of one variable. Equal variables share one object.

    Each has the `choices` that make its placement, and a row of `prices`: the seconds of local
    work and of communication in one run of the op, and the bytes of a shard of its value.
    """

    def __init__(self, info: NodeInfo, options: _Options, prices: Prices) -> None:
        self.placements, self.choices = options.placements, options.choices
        self.slots = options.slots
        rows = []
        for placement, layout in zip(self.placements, self.slots[info.value_slot].layouts):
            price = prices.op(info.signature, placement, info.materialized)
            size = prices.shard_bytes(info.spec, layout)
            rows.append((price.compute, price.communication, size))
        self.prices = np.array(rows)

    def __len__(self) -> int:
        return len(self.placements)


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
        self._carried = cache(self._carry_variable)
        self._slot_layouts = cache(SlotLayouts)
        self._options = cache(self._list_options)
        self._interned: dict[tuple, AxisCandidates] = {}

    def generate(
        self,
        mesh: Mesh,
        current: Sequence[AxisChoices],
        open_axes: Mapping[int, AxisRecipe],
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

    def carried_over(
        self, mesh: Mesh, wanted: Sequence[AxisChoices], recipe: AxisRecipe
    ) -> list[AxisCandidates]:
        """The candidates that keep the choices `wanted`, which were made for another mesh.

        An axis whose choice is not legal on this mesh is open instead.
        """
        return [
            self._carried(number, mesh, choices, recipe)
            for number, choices in zip(self._info_numbers, wanted)
        ]

    def _carry_variable(
        self, info_number: int, mesh: Mesh, wanted: AxisChoices, recipe: AxisRecipe
    ) -> AxisCandidates:
        info = self._distinct_infos[info_number]
        held, reopened = wanted, []
        if not self._is_legal(info, mesh, wanted):
            held = all_replicated(mesh)
            for axis, choice in enumerate(wanted):
                trial = (*held[:axis], choice, *held[axis + 1 :])
                if self._is_legal(info, mesh, trial):
                    held = trial
                else:
                    reopened.append(axis)
        if info.signature.rule.flops:
            # An axis that could split nothing on the other mesh must do so here if it can.
            reopened = [axis for axis, choice in enumerate(held) if choice == REPLICATE]
        recipes = tuple((axis, recipe) for axis in reopened)
        return self._memoised(info_number, mesh, held, recipes, None)

    def _is_legal(self, info: NodeInfo, mesh: Mesh, choices: AxisChoices) -> bool:
        only_plain = self._plain_boundaries and info.role in ARGUMENT_ROLES
        return bool(_legal_placement(info.signature.rule.twin, only_plain, mesh, choices))

    def _for_variable(
        self,
        info_number: int,
        mesh: Mesh,
        held: AxisChoices,
        recipes: tuple[tuple[int, AxisRecipe], ...],
        current: AxisChoices | None,
    ) -> AxisCandidates:
        """`held` has the choices of the held axes, and `REPLICATE` for the open ones."""
        info = self._distinct_infos[info_number]
        rule = info.signature.rule.twin
        if info.fixed or info.role is Role.SOURCE:
            return self._intern(info, self._options(rule, None, (held,), info.fixed))
        combinations = [held]
        for axis, recipe in recipes:
            combinations = [
                varied
                for base in combinations
                for varied in self._vary_axis(info, mesh, base, axis, recipe)
            ]
        if current is not None and current not in combinations:
            combinations.append(current)
        return self._intern(info, self._options(rule, mesh, tuple(combinations), None))

    def _list_options(
        self,
        rule: Rule,
        mesh: Mesh | None,
        combinations: tuple[AxisChoices, ...],
        fixed: Placement | None,
    ) -> _Options:
        """Without a mesh the choices decide nothing, and the op is as `fixed` or replicated."""
        by_placement: dict[Placement, AxisChoices] = {}
        for choices in combinations:
            placement = fixed if mesh is None else placement_of(rule, mesh, choices)
            by_placement.setdefault(placement or rule.replicated, choices)
        return _Options(rule, by_placement, self._slot_layouts)

    def _intern(self, info: NodeInfo, options: _Options) -> AxisCandidates:
        key = info.signature, info.value_slot, info.materialized, options
        if key not in self._interned:
            self._interned[key] = AxisCandidates(info, options, self._prices)
        return self._interned[key]

    def _vary_axis(
        self, info: NodeInfo, mesh: Mesh, base: AxisChoices, axis: int, recipe: AxisRecipe
    ) -> list[AxisChoices]:
        """`base` with each choice for `axis` that is legal and that the recipe allows.

        A split of the batch that leaves devices empty is offered only if nothing else is allowed.
        """
        rule = info.signature.rule.twin
        only_plain = self._plain_boundaries and info.role in ARGUMENT_ROLES
        legal, wasteful = _legal_choices(
            rule,
            info.sub_factors,
            info.may_be_partial and rule.linear,
            only_plain,
            mesh,
            base,
            axis,
        )
        if not legal:
            return [base]
        allowed = recipe(info, list(legal)) or list(legal)
        preferred = [choice for choice in allowed if choice not in wasteful] if wasteful else []
        return [legal[choice] for choice in preferred or allowed]


@lru_cache(maxsize=1 << 14)
def _legal_choices(
    rule: Rule,
    sub_factors: SubFactors,
    may_be_partial: bool,
    only_plain: bool,
    mesh: Mesh,
    base: AxisChoices,
    axis: int,
) -> tuple[dict[Choice, AxisChoices], set[Choice]]:
    """`base` with each legal choice for `axis`, and the choices that leave devices empty."""
    offered = [*splitting_choices(sub_factors), REPLICATE, *[PARTIAL] * may_be_partial]
    legal, wasteful = {}, set()
    for choice in offered:
        choices = (*base[:axis], choice, *base[axis + 1 :])
        if placement := _legal_placement(rule, only_plain, mesh, choices):
            legal[choice] = choices
            if choice.kind == IndexKind.BATCH and leaves_devices_empty(rule, placement):
                wasteful.add(choice)
    return legal, wasteful


def _legal_placement(
    rule: Rule, only_plain: bool, mesh: Mesh, choices: AxisChoices
) -> Placement | None:
    placement = placement_of(rule, mesh, choices)
    if placement and only_plain and not is_plain(rule.spec.shape, rule.layouts(placement)[RESULT]):
        return None
    return placement
