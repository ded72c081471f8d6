"""Random problems, and a slow twin of the solver that shares no code with it."""

import itertools
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from parcomp.solver import FORBIDDEN, Problem


@dataclass
class Case:
    costs: list
    edges: list
    tables: list
    usages: list
    intervals: list
    limit: int | None = None

    def problem(self):
        return Problem.build(
            self.costs, self.edges, self.tables, self.usages, self.intervals, self.limit
        )

    def cost(self, plan):
        own = sum(row[choice] for row, choice in zip(self.costs, plan, strict=True))
        return own + sum(self.tables[t][plan[u]][plan[v]] for u, v, t in self.edges)

    def peak(self, plan):
        held = [row[choice] for row, choice in zip(self.usages, plan, strict=True)]
        return max(
            (
                sum(h for h, (first, last) in zip(held, self.intervals) if first <= time < last)
                for time in {first for first, _ in self.intervals}
            ),
            default=0,
        )

    def fits(self, plan):
        return self.limit is None or self.peak(plan) <= self.limit

    def plans(self):
        return itertools.product(*(range(len(row)) for row in self.costs))

    def optimum(self):
        return min(self.cost(plan) for plan in self.plans() if self.fits(plan))

    def leanest(self):
        return [row.index(min(row)) for row in self.usages]


def random_case(seed, nodes, choices, edges, *, top=100, forbidden=0.0, heaviest=50, room=None):
    """Has self-loops, parallel edges and shared tables. `room` is from 0 (tightest) to 1."""
    random = np.random.default_rng(seed)

    def costs(shape, share):
        values = random.integers(0, top, shape, endpoint=True)
        return np.where(random.random(shape) < share, FORBIDDEN, values).tolist()

    sizes = random.integers(1, choices, nodes, endpoint=True).tolist()
    tables, ends, latest = [], [], {}
    for u, v in random.integers(0, nodes or 1, (edges if nodes else 0, 2)).tolist():
        shape = sizes[u], sizes[v]
        if shape not in latest or random.random() < 0.7:
            latest[shape] = len(tables)
            tables.append(costs(shape, forbidden))
        ends.append((u, v, latest[shape]))
    starts = random.integers(0, 6, nodes)
    case = Case(
        [costs(size, forbidden / 4) for size in sizes],
        ends,
        tables,
        [random.integers(0, heaviest, size, endpoint=True).tolist() for size in sizes],
        np.column_stack([starts, starts + random.integers(0, 7, nodes)]).tolist(),
    )
    if room is not None:
        least = case.peak(case.leanest())
        most = case.peak([row.index(max(row)) for row in case.usages])
        case.limit = least + int(room * (most - least))
    return case


def cases(rooms=(None, 0, 0.1, 0.3, 0.6)):
    """Small enough for brute force, with ties, costs near 2**63 and sums far beyond it."""
    return st.builds(
        random_case,
        st.integers(0, 2**32),
        st.sampled_from([7, 6, 5, 4, 3, 2, 1, 0]),
        st.sampled_from([4, 3, 2]),
        st.sampled_from([10, 5, 25, 2, 0]),
        top=st.sampled_from([100, 2, 10**9, 3 * 10**17, 2**63 - 1]),
        forbidden=st.sampled_from([0, 0.1, 0.3, 0.6]),
        heaviest=st.sampled_from([50, 2, 10**12, 2**63 - 1]),
        room=st.sampled_from(rooms),
    )
