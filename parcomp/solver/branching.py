"""Deciding the largest users of memory by force.

Prices cannot choose between a few huge tensors: the bound takes a fraction of each, and the
neighborhood search rarely swaps one for another. Branching on them fixes the bound, and kicking
them fixes the plan.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import numpy as np

from parcomp.solver.episodes import Episodes
from parcomp.solver.incumbent import Incumbent, Task
from parcomp.solver.multipliers import MultiplierUpdate
from parcomp.solver.problem import Floats, Mask

_BRANCH_SWEEPS = 60
_KICK_SWEEPS = 40
_MAX_BYTES = 3e8  # Of the open branches' messages.


@dataclass(order=True)
class _Branch:
    """Some choices of each node, with the prices and messages that its parent ended on."""

    bound: int
    allowed: Mask = field(compare=False)
    multipliers: MultiplierUpdate = field(compare=False)
    messages: Floats = field(compare=False)
    sweeps: int = field(compare=False, default=_BRANCH_SWEEPS)

    @classmethod
    def of(cls, parent: Episodes, allowed: Mask, sweeps: int = _BRANCH_SWEEPS) -> _Branch:
        return cls(
            parent.incumbent.bound, allowed, parent.multipliers, parent.messages.save(), sweeps
        )

    def open(self, root: Episodes) -> Episodes:
        """A search in which the other choices are forbidden, for plans that beat the root's."""
        incumbent = root.incumbent
        graph = incumbent.graph.restricted(self.allowed.view(np.uint8))
        local = Incumbent(graph, incumbent.memory, None, incumbent.cost, self.bound)
        episodes = Episodes(local, root.random, by_favourites=False)
        episodes.multipliers.adopt(self.multipliers)
        episodes.messages.resume(self.messages)
        return episodes


def branch(root: Episodes) -> Task[None]:
    """Visits the branch of least bound until none is left. Needs a plan below FORBIDDEN."""
    incumbent = root.incumbent
    branches = [_Branch.of(root, np.ones(incumbent.graph.choices, bool))]
    while branches and branches[0].bound < incumbent.cost:
        if len(branches) * branches[0].messages.nbytes > _MAX_BYTES:
            return
        visited = heapq.heappop(branches)
        incumbent.bound = max(incumbent.bound, visited.bound)
        episodes = visited.open(root)
        yield from episodes.run(visited.sweeps, prove=True)
        if episodes.incumbent.plan is not None:
            incumbent.offer(episodes.incumbent.plan)
        if not episodes.incumbent.closed:
            for child in _split(episodes, visited):
                heapq.heappush(branches, child)
    incumbent.bound = incumbent.cost


def _split(episodes: Episodes, visited: _Branch) -> list[_Branch]:
    """The light and the heavy choices of the node whose charge is most in doubt."""
    incumbent, charges = episodes.incumbent, episodes.charges()
    allowed = visited.allowed & (episodes.regrets < incumbent.needless_regret(episodes.bound))
    start = incumbent.graph.node_start
    taken = start[:-1] + np.array([*episodes.plans, episodes.neighborhoods.plan])
    recent = np.zeros_like(allowed)
    recent[taken] = True
    for considered, doubt in ((allowed & recent, charges[taken].std(axis=0)), (allowed, 1)):
        low = np.minimum.reduceat(np.where(considered, charges, charges.max()), start[:-1])
        high = np.maximum.reduceat(np.where(considered, charges, 0), start[:-1])
        matters = high - low > 0.02 * (incumbent.cost - incumbent.bound)
        if matters.any():
            node = np.where(matters, doubt * (high - low), -1).argmax()
            own = slice(start[node], start[node + 1])
            light, heavy = allowed.copy(), allowed.copy()
            light[own] &= charges[own] < (low[node] + high[node]) / 2
            heavy[own] &= ~light[own]
            return [_Branch.of(episodes, light), _Branch.of(episodes, heavy)]
    return [_Branch.of(episodes, allowed, 2 * visited.sweeps)]


def kick(root: Episodes) -> Task[None]:
    """Again and again, makes one node of the best plan leaner and lets others use the room."""
    incumbent, random = root.incumbent, root.random
    start = incumbent.graph.node_start
    while incumbent.plan is not None:
        charges = root.charges()
        taken = charges[start[:-1] + incumbent.plan]
        spare = taken - np.minimum.reduceat(charges, start[:-1])
        if not spare.any():
            return
        node = random.choice(len(spare), p=spare / spare.sum())
        own = slice(start[node], start[node + 1])
        allowed = np.ones(len(charges), bool)
        allowed[own] = charges[own] < taken[node]
        episodes = _Branch.of(root, allowed).open(root)
        yield from episodes.explore(_KICK_SWEEPS, [incumbent.plan] if random.random() < 0.5 else [])
        if episodes.incumbent.plan is not None:
            incumbent.offer(episodes.incumbent.plan)
