"""One core's share of the anytime search."""

from __future__ import annotations

import numpy as np

from parcomp.solver.branching import branch, kick
from parcomp.solver.episodes import Episodes
from parcomp.solver.exact import prove_whole
from parcomp.solver.incumbent import Incumbent, Task, within
from parcomp.solver.problem import FORBIDDEN

# In sweeps.
_FIRST_EPISODE = 300
_LONGEST_EPISODE = 2000

_MAX_BRANCHING_SWEEP = 1e6  # With costlier sweeps, too few branches would be visited.


def run_worker(
    incumbent: Incumbent, index: int, seed: int, horizon: float, may_be_narrow: bool
) -> Task[None]:
    """Never ends. `horizon` is the work that it can expect; worker 0 also works on the proof."""
    if index == 0 and may_be_narrow:
        horizon -= yield from within(horizon / 2, prove_whole(incumbent, horizon / 2))
    episodes = Episodes(
        incumbent, np.random.default_rng([seed, index]), by_favourites=index % 2 == 1
    )
    yield episodes.sweep_work
    longest = max(2, int(min(_LONGEST_EPISODE, 0.3 * horizon / episodes.sweep_work)))
    sweeps = min(_FIRST_EPISODE, longest)
    tree = branch(episodes)
    while True:
        yield from episodes.run(sweeps, prove=index == 0)
        small = episodes.sweep_work <= _MAX_BRANCHING_SWEEP
        if small and len(episodes.prices) and incumbent.cost < FORBIDDEN:
            yield from within(12 * sweeps * episodes.sweep_work, kick(episodes) if index else tree)
        sweeps = min(sweeps * 3 // 2, longest)
