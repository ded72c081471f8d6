"""The search under the classic model: one solver problem, with all splits of each op at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from parcomp.analysis.graph import Graph, arrival, normalized
from parcomp.analysis.strategies import strategy_of
from parcomp.api.options import Options, objectives_of
from parcomp.errors import ParcompError
from parcomp.ir.op import Signature
from parcomp.search.classic import costs as classic
from parcomp.search.outcome import Alternative, Outcome, out_of_memory
from parcomp.sharding.layout import Layout, is_plain, shard_bytes
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Spec
from parcomp.solver import FORBIDDEN, Infeasible, Interrupted, Problem, Solution, solve


class _Menu:
    """The candidates of a variable. Equal nodes share one, and tables are memoised on them."""

    def __init__(self, signature: Signature, placements: Sequence[Placement]) -> None:
        self.signature, self.placements = signature, placements
        self.layouts = list(zip(*map(signature.rule.layouts, placements)))
        self.zeros = np.zeros(len(placements), np.int64)


class _End(NamedTuple):
    """A tensor as one variable lays it out."""

    variable: int
    slot: int


def _trained(graph: Graph, node: int) -> tuple[int, ...]:
    """The slots in which an op reads a trainable parameter."""
    arguments = ((slot, x) for slot, x in enumerate(graph.operands[node]) if x < graph.first_op)
    return tuple(slot for slot, x in arguments if graph.arguments[x].role == "parameter")


class Formulation:
    """A graph's undecided nodes as a solver problem.

    An argument whose uses must agree has no variable of its own but takes its first use's,
    so that only ops count in the tie-break.
    """

    def __init__(self, graph: Graph, options: Options, constrained: bool = True) -> None:
        self.graph, self.options, self.constrained = graph, options, constrained
        self.menus: list[_Menu] = []
        self.costs: list[np.ndarray] = []
        self.edges: list[tuple[int, int, int]] = []
        self.tables: list[np.ndarray] = []
        self.ends: dict[int, _End] = {}
        self.unfiltered: list[int] = []
        for method in ("_menu", "_op_costs", "_table", "_arrivals", "_shards"):
            setattr(self, method, cache(getattr(self, method)))
        for node in graph.computed:
            self._add_op(node)
        bound = [self._add_argument(node) for node in range(graph.first_op)]
        for node, end in self.ends.items():
            binding = bound[node] if node < graph.first_op else graph.op(node).attribute("follows")
            for user, slot in graph.uses[node]:
                self._add_edge(node, end, _End(self.ends[user].variable, slot), bool(binding))
        for k, node in enumerate(graph.outputs):
            if not graph.is_source(node):
                self._add_output(k, node)

    def _menu(self, signature: Signature, fixed: Placement | None) -> tuple[_Menu, bool]:
        if fixed:
            return _Menu(signature, [fixed]), True
        placements, filtered = classic.candidates(signature, self.options, self.graph.devices)
        return _Menu(signature, placements), filtered

    def _op_costs(self, menu: _Menu, trained: tuple[int, ...]) -> np.ndarray:
        devices = self.graph.devices
        return classic.op_costs(menu.signature, menu.placements, trained, self.options, devices)

    def _arrivals(self, signature: Signature, uses: tuple[tuple[_Menu, int], ...]) -> _Menu:
        layouts = [layout for menu, slot in uses for layout in menu.layouts[slot]]
        if self.options.plain_boundaries:
            layouts = [layout for layout in layouts if is_plain(signature.spec.shape, layout)]
        placements = dict.fromkeys(Placement(layout.dims) for layout in layouts)
        return _Menu(signature, list(placements or [signature.rule.replicated]))

    def _table(self, spec: Spec, u: _Menu, i: int, v: _Menu, j: int, binding: bool) -> int:
        costs, same = classic.edge_costs(spec, u.layouts[i], v.layouts[j], self.options)
        self.tables.append(np.where(same, 0, FORBIDDEN) if binding else costs)
        return len(self.tables) - 1

    def _shards(self, spec: Spec, menu: _Menu, slot: int) -> np.ndarray:
        return np.array([shard_bytes(spec, layout) for layout in menu.layouts[slot]])

    def _variable(self, menu: _Menu, costs: np.ndarray | None = None) -> _End:
        self.menus.append(menu)
        self.costs.append(menu.zeros if costs is None else costs)
        return _End(len(self.menus) - 1, RESULT)

    def _add_op(self, node: int) -> None:
        graph = self.graph
        menu, filtered = self._menu(graph.signatures[node], graph.placements[node])
        self.ends[node] = self._variable(menu, self._op_costs(menu, _trained(graph, node)))
        if not filtered:
            self.unfiltered.append(node)

    def _add_argument(self, node: int) -> bool:
        """Whether all its uses must need exactly the layout in which it is held."""
        graph, signature = self.graph, self.graph.signatures[node]
        if graph.placements[node] or not graph.uses[node]:
            fixed = graph.placements[node] or signature.rule.replicated
            self.ends[node] = self._variable(self._menu(signature, fixed)[0])
            return False
        ends = [_End(self.ends[user].variable, slot) for user, slot in graph.uses[node]]
        pinned = {graph.layouts(u)[slot] for u, slot in graph.uses[node] if graph.placements[u]}
        binding = len(pinned) < 2 and not self.options.plain_boundaries
        binding &= self.constrained or len(ends) == 1
        if binding and self.options.memory_limit is None:
            self.ends[node] = ends[0]
        else:
            uses = tuple((self.menus[variable], slot) for variable, slot in ends)
            self.ends[node] = self._variable(self._arrivals(signature, uses))
        return binding

    def _add_edge(self, node: int, source: _End, target: _End, binding: bool) -> None:
        if source != target:
            u, v = self.menus[source.variable], self.menus[target.variable]
            binding &= self.constrained and len(u.placements) * len(v.placements) > 1
            table = self._table(self.graph.spec(node), u, source.slot, v, target.slot, binding)
            self.edges.append((source.variable, target.variable, table))

    def _add_output(self, k: int, node: int) -> None:
        graph, result = self.graph, self.graph.results[k]
        if result.pin:
            fixed = Placement(normalized(result.pin, graph.spec(node).shape).dims)
            target = self._variable(self._menu(arrival(graph.spec(node)), fixed)[0])
            self._add_edge(node, self.ends[node], target, False)
        elif result.partner is not None:
            self._add_edge(node, self.ends[node], self.ends[result.partner], False)

    def shards(self, node: int) -> np.ndarray:
        variable, slot = self.ends[node]
        return self._shards(self.graph.spec(node), self.menus[variable], slot)

    def problem(self, lives: dict[int, tuple[int, int, int]], limit: int | None) -> Problem:
        """`lives` gives the nodes that take memory: their copies, start and end."""
        usages = [menu.zeros for menu in self.menus]
        intervals = [(0, 0)] * len(usages)
        for node, (copies, start, end) in lives.items():
            variable = self.ends[node].variable
            usages[variable] = usages[variable] + copies * self.shards(node)
            intervals[variable] = start, end
        return Problem.build(self.costs, self.edges, self.tables, usages, intervals, limit)

    def breaks_constraints(self, solution: Solution) -> bool:
        chosen = solution.choices
        entries = (self.tables[table][chosen[u], chosen[v]] for u, v, table in self.edges)
        return solution.cost >= FORBIDDEN and FORBIDDEN in entries

    def cost_of(self, node: int, solution: Solution) -> int:
        """An op's own cost, and that of the edges into it."""
        variable, chosen = self.ends[node].variable, solution.choices
        edges = (self.tables[t][chosen[u], chosen[v]] for u, v, t in self._entering[variable])
        return int(self.costs[variable][chosen[variable]]) + sum(map(int, edges))

    @cached_property
    def _entering(self) -> list[list[tuple[int, int, int]]]:
        entering: list[list[tuple[int, int, int]]] = [[] for _ in self.menus]
        for edge in self.edges:
            entering[edge[1]].append(edge)
        return entering

    def place(self, solution: Solution) -> None:
        chosen = solution.choices.tolist()
        for node, (variable, slot) in self.ends.items():
            menu, choice = self.menus[variable], chosen[variable]
            layout: Layout = menu.layouts[slot][choice]
            own = slot == RESULT
            self.graph.placements[node] = menu.placements[choice] if own else Placement(layout.dims)


def _lives(graph: Graph, options: Options) -> dict[int, tuple[int, int, int]]:
    """How long each tensor lives. Training keeps results for the backward pass, and keeps a
    gradient and the optimizer's state beside each parameter."""
    objectives, end = objectives_of(options), len(graph)
    slots = max((len(o.optimizer.slots) for o in objectives if o.optimizer), default=0)
    saved = classic.resident(graph) if objectives else [False] * end
    lives = {}
    for node, argument in enumerate(graph.arguments):
        lives[node] = (2 + slots if objectives and argument.role == "parameter" else 1, 0, end)
    outputs = set(graph.outputs)
    for node in graph.computed:
        last = graph.uses[node][-1][0] if graph.uses[node] else node
        lives[node] = (1, node, end if saved[node] or node in outputs else last + 1)
    return lives


def _peak(graph: Graph, lives: dict[int, tuple[int, int, int]]) -> int:
    changes = [0] * (len(graph) + 1)
    shard = cache(shard_bytes)
    for node, (copies, start, end) in lives.items():
        size = copies * shard(graph.spec(node), graph.layouts(node)[RESULT])
        changes[start] += size
        changes[end] -= size
    return int(max(np.array(changes, object).cumsum()))


def _alternatives(graph: Graph, options: Options, node: int, total: int) -> list[Alternative]:
    """An argument that only this op reads moves with it; every other neighbour reshards."""
    signature, own = graph.signatures[node], graph.placements[node]
    assert own is not None
    placements = list(
        dict.fromkeys([own, *classic.candidates(signature, options, graph.devices)[0]])
    )
    layouts = [signature.rule.layouts(placement) for placement in placements]
    costs = classic.op_costs(signature, placements, _trained(graph, node), options, graph.devices)
    for slot, x in enumerate(graph.operands[node]):
        argument = graph.arguments[x] if x < graph.first_op else None
        free = argument and not argument.pin and argument.role != "batch"
        if not graph.is_source(x) and not (free and len(graph.uses[x]) == 1):
            ends = [graph.layouts(x)[RESULT]], [option[slot] for option in layouts]
            costs = costs + classic.edge_costs(graph.spec(x), *ends, options)[0][0]
    for user, slot in graph.uses[node]:
        ends = [option[RESULT] for option in layouts], [graph.layouts(user)[slot]]
        costs = costs + classic.edge_costs(signature.spec, *ends, options)[0][:, 0]
    totals = [(total + int(cost) - int(costs[0])) / classic.UNIT for cost in costs]
    first, *others = (
        Alternative(strategy_of(signature, option), option, cost, placement == own)
        for placement, option, cost in zip(placements, layouts, totals)
    )
    return [first, *sorted(others, key=lambda alternative: alternative.cost)]


def search(graph: Graph, options: Options, searched: bool) -> Outcome:
    """Places all undecided nodes at the least cost. Unless `searched`, only arguments are left."""
    lives = _lives(graph, options)
    limit, counted = options.memory_limit, lives
    if limit is None:
        limit = options.device_memory_capacity if searched else None
        resident = classic.resident(graph)
        counted = {node: (1, 0, 1) for node in lives if resident[node]}
    for constrained in (True, False):
        formulation = Formulation(graph, options, constrained)
        problem = formulation.problem(counted, limit)
        try:
            solution = solve(problem, time_limit=options.time_limit, gap=options.gap)
        except Interrupted as interruption:
            solution = interruption.solution
        except Infeasible as error:
            live = (node for node, (_, start, end) in counted.items() if start <= error.time < end)
            held = [(n, counted[n][0] * int(formulation.shards(n).min())) for n in live]
            refusal = out_of_memory(graph, limit or 0, error.least_usage, held)
            scope = ". This is among the classic model's splits; --cost-model time has more"
            raise ParcompError(refusal.message + scope, refusal.place) from None
        if not formulation.breaks_constraints(solution):
            break
        cause = "no plan keeps each shared input in one layout and each follower as its uses need"
        graph.warn(f"{cause}, so those uses reshard")
    if unfiltered := formulation.unfiltered:
        names = ", ".join(map(graph.name, unfiltered[:5])) + ", ..." * (len(unfiltered) > 5)
        graph.warn(f"no split passes the filters for {names}, so any split may be taken there")
    formulation.place(solution)
    return Outcome(
        solution.cost / classic.UNIT,
        solution.lower_bound / classic.UNIT if searched else 0.0,
        solution.optimal and searched,
        "all splits that the classic model offers" if searched else "none: there was no search",
        lambda: problem,
        _peak(graph, lives),
        lambda node: formulation.cost_of(node, solution) / classic.UNIT,
        lambda node: _alternatives(graph, options, node, solution.cost),
    )
