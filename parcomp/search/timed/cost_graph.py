"""The time model's solver problem: all choices on some mesh axes, while the others are held.

All axes at once would give an op thousands of candidates on a large cluster. One axis gives it a
handful, whatever the number of devices.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from parcomp.analysis.factor_groups import Atom, FactorAtoms
from parcomp.cost.step import Flow, Kind, Reader, Step
from parcomp.dialects.nn.unary import NegOp, StopGradientOp
from parcomp.ir.op import Signature, signature_of
from parcomp.search.timed import mesh as meshes
from parcomp.search.timed.mesh import COPY, PEND, Choices, Mesh
from parcomp.search.timed.recipes import Recipe
from parcomp.sharding.layout import Layout, is_plain
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Spec
from parcomp.solver import Problem

UNIT = 1e12
"""Costs are whole picoseconds."""

_MAX_COST = 1e16


class Menu:
    """The candidates of a variable. Equal variables share one, and tables are memoised on them."""

    def __init__(self, kind: Kind, entries: dict[Placement, Choices], step: Step) -> None:
        self.placements, self.choices = list(entries), list(entries.values())
        self.layouts = list(zip(*map(kind.signature.rule.layouts, self.placements)))
        spec, timing = kind.signature.spec, step.timing
        prices = (timing.op(kind.signature, p, kind.touches) for p in self.placements)
        self.seconds = np.array([price.compute + price.traffic for price in prices])
        self.shards = np.array([timing.shard(spec, layout) for layout in self.layouts[RESULT]])


class _Edge(NamedTuple):
    source: int
    target: int
    slot: int
    returned: bool
    layout: Layout | None
    phases: int
    """How many times a gather here would be repeated."""


@lru_cache(maxsize=1 << 12)
def _result_atoms(signature: Signature, atoms: FactorAtoms) -> FactorAtoms:
    dims = []
    for dim in signature.rule.slots[RESULT]:
        own, above = [], 1
        for part, factor in dim:
            inner = atoms[factor] if factor >= 0 else [Atom(1, part, "other", 0)] * (part > 1)
            own += [a._replace(start=a.start * above, end=a.end * above) for a in inner]
            above *= part
        dims.append(tuple(own))
    return tuple(dims)


def _copy_kind(kind: Kind, may_pend: bool) -> Kind:
    """A variable for the layout in which a value is held for several readers."""
    spec = kind.signature.spec
    may_pend &= spec.dtype != "i1"
    identity = signature_of(NegOp if may_pend else StopGradientOp, (spec,), {})
    atoms = _result_atoms(kind.signature, kind.atoms)
    return Kind(identity, atoms, "copy", (), may_pend, kind.background, None)


class Network:
    """The variables of a step: its classes, and then the copies that their readers share."""

    def __init__(self, step: Step, plain_boundaries: bool) -> None:
        self.step, self.plain_boundaries = step, plain_boundaries
        self.kinds, self.members = list(step.kinds), step.members.tolist()
        self.resident = list(range(len(self.kinds)))
        """For each class, the variable in whose layout its values wait for their readers."""
        self._copies: dict[tuple[int, str], int] = {}
        self._edges: Counter[_Edge] = Counter()
        for flow in step.flows:
            if self.kinds[flow.producer].role != "source":
                self._connect(flow)
        self._numbers: dict[Kind, int] = {}
        self._kind_numbers = [self._numbers.setdefault(k, len(self._numbers)) for k in self.kinds]
        self._distinct = list(self._numbers)
        self._menu, self._table = cache(self._menu), cache(self._table)  # type: ignore[method-assign]
        self._shared: dict[tuple, Menu] = {}

    def _copy(self, flow: Flow, source: int, key: str, may_pend: bool, phases: int) -> int:
        if (flow.producer, key) not in self._copies:
            self._copies[flow.producer, key] = len(self.kinds)
            self.kinds.append(_copy_kind(self.kinds[flow.producer], may_pend))
            self.members.append(0)
        copy = self._copies[flow.producer, key]
        self._edges[_Edge(source, copy, 0, False, None, phases)] += len(flow.nodes)
        return copy

    def _connect(self, flow: Flow) -> None:
        """A pending sum is reduced once for all readers, and a gather serves one phase."""
        kind, source = self.kinds[flow.producer], flow.producer
        by_phase: dict[str, list[Reader]] = {}
        for reader in flow.readers:
            by_phase.setdefault(reader.phase, []).append(reader)
        several = len(flow.readers) > 1
        reduced = kind.may_pend and (several or kind.role not in by_phase)
        if reduced:
            source = self._copy(flow, source, f"reduced{several}", not several, len(by_phase))
            self.resident[flow.producer] = source
        for phase, readers in by_phase.items():
            shares = len(readers) > 1 and not (reduced and len(by_phase) == 1)
            held = self._copy(flow, source, phase, False, 1) if shares else source
            for node, slot, _, returned, layout in readers:
                target = held if returned and node == flow.producer else node
                self._edges[_Edge(held, target, slot, returned, layout, 1)] += len(flow.nodes)

    def _menu(
        self,
        number: int,
        mesh: Mesh,
        held: tuple,
        recipes: tuple[tuple[int, Recipe], ...],
        now: Choices,
    ) -> Menu:
        kind = self._distinct[number]
        rule = kind.signature.rule
        if kind.fixed or kind.role == "source":
            entries = {kind.fixed or rule.replicated: held}
        else:
            rows = [held]
            for axis, recipe in recipes:
                rows = [
                    row for base in rows for row in self._varied(kind, mesh, base, axis, recipe)
                ]
            entries = {}
            for row in (*rows, now) if now else rows:
                entries.setdefault(meshes.placement_of(rule, mesh, row) or rule.replicated, row)
        key = kind.signature, kind.touches, tuple(entries.items())
        if key not in self._shared:
            self._shared[key] = Menu(kind, entries, self.step)
        return self._shared[key]

    def _varied(
        self, kind: Kind, mesh: Mesh, base: Choices, axis: int, recipe: Recipe
    ) -> list[Choices]:
        rule, rows = kind.signature.rule, {}
        plain = self.plain_boundaries and kind.role in ("data", "weight", "state")
        for choice in (
            *meshes.options(kind.atoms),
            COPY,
            *[PEND] * (kind.may_pend and rule.linear),
        ):
            row = (*base[:axis], choice, *base[axis + 1 :])
            placement = meshes.placement_of(rule, mesh, row)
            if placement and (
                not plain or is_plain(rule.spec.shape, rule.layouts(placement)[RESULT])
            ):
                rows[choice] = (
                    row,
                    choice.kind == "batch" and meshes.leaves_devices_empty(rule, placement),
                )
        allowed = recipe(kind, tuple(rows)) or tuple(rows)
        full = [rows[choice][0] for choice in allowed if not rows[choice][1]]
        return full or [rows[choice][0] for choice in allowed] or [base]

    def menus(
        self, mesh: Mesh, choices: Sequence[Choices], recipes: dict[int, Recipe], keep: bool
    ) -> list[Menu]:
        """The candidates when `recipes` rule their axes. With `keep`, what is chosen now is one."""
        cleared = {
            row: tuple(COPY if axis in recipes else choice for axis, choice in enumerate(row))
            for row in set(choices)
        }
        ruled = tuple(recipes.items())
        return [
            self._menu(number, mesh, cleared[row], ruled, row if keep else ())
            for number, row in zip(self._kind_numbers, choices)
        ]

    def _table(
        self, spec: Spec, background: bool, sources: tuple, targets: tuple, phases: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The seconds of local work and of traffic for each change of layout."""
        reshard = self.step.timing.reshard
        prices = np.array([[reshard(spec, a, b, background)[:2] for b in targets] for a in sources])
        prices *= np.array([1 if a.partial else phases for a in sources])[:, None, None]
        return prices[..., 0], prices[..., 1]

    def problem(
        self, menus: Sequence[Menu], weight: float, alive: np.ndarray | None, limit: int | None
    ) -> Problem:
        """`weight` is the share of background traffic that counts; `alive` weighs the memory."""
        numbers: dict[tuple, int] = {}
        tables: list[np.ndarray] = []
        edges = []
        for edge, times in self._edges.items():
            source, target = menus[edge.source], menus[edge.target]
            kind = self.kinds[edge.source]
            key = source, target, kind.background, edge[2:], times
            if key not in numbers:
                wanted = target.layouts[edge.slot]
                if edge.returned:
                    wanted = tuple(edge.layout or layout.without_partial for layout in wanted)
                ends = source.layouts[RESULT], wanted
                local, traffic = self._table(
                    kind.signature.spec, kind.background, *ends, edge.phases
                )
                numbers[key] = len(tables)
                tables.append(times * (local + traffic * (weight if kind.background else 1)))
            edges.append((edge.source, edge.target, numbers[key]))
        sizes = [len(menu.placements) for menu in menus]
        seconds = _joined(menu.seconds for menu in menus) * np.repeat(self.members, sizes)
        usages = None
        if alive is not None:
            weights = np.bincount(self.resident, alive, len(menus))
            weights[[kind.role == "source" for kind in self.kinds]] = 0
            usages = _joined(menu.shards for menu in menus) * np.repeat(weights, sizes)
        return Problem(
            _starts(sizes),
            _whole(seconds * UNIT),
            np.array(edges, np.int32).reshape(-1, 3),
            _starts([table.size for table in tables]),
            _whole(_joined(table.ravel() for table in tables) * UNIT),
            None if usages is None else _whole(usages),
            None,
            limit,
        )


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *arrays])


def _starts(sizes: Sequence[int]) -> np.ndarray:
    return np.array([0, *itertools.accumulate(sizes)], np.int64)


def _whole(values: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(values, _MAX_COST)).astype(np.int64)
