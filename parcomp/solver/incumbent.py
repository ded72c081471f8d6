"""The best plan and bound known so far, and the tasks that improve them."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from parcomp._native.memory import Memory
from parcomp.solver.kernels import PairwiseGraph
from parcomp.solver.problem import Choices

T = TypeVar("T")

Task = Generator[float, None, T]
"""A computation that yields the work it has done every few milliseconds, so it can be stopped."""

CHUNK = 1e7
"""The work that a kernel does between two yields."""

ONE = 1 << 32
"""A cost of 1 in the kernels' fixed point."""

UNBOUNDED = 1 << 94
"""More than any plan can cost."""


@dataclass
class Incumbent:
    """`plan` fits and costs `cost`; no plan that fits costs less than `bound`."""

    graph: PairwiseGraph
    memory: Memory
    plan: Choices | None = None
    cost: int = UNBOUNDED
    bound: int = 0

    @property
    def closed(self) -> bool:
        return self.bound >= self.cost

    def offer(self, plan: Choices) -> int | None:
        """Keeps a plan if it is the best that fits. Else gives the checkpoint of most overflow."""
        overflow = self.memory.overflow(plan)
        if overflow is None and (cost := self.graph.cost(plan)) < self.cost:
            self.plan, self.cost = plan.copy(), cost
        return overflow

    def raise_bound(self, fixed_point: int) -> None:
        self.bound = max(self.bound, -(-fixed_point // ONE))

    def needless_regret(self, bound: int) -> float:
        """Above a bound in fixed point, this regret or more rules out beating the plan."""
        return (self.cost * ONE - bound) / ONE * (1 + 1e-15)

    def learn(self, other: Incumbent) -> None:
        if other.cost < self.cost:
            self.plan, self.cost = other.plan, other.cost
        self.bound = max(self.bound, other.bound)


def within(work: float, task: Task[object]) -> Task[float]:
    """Runs a task until it ends or has done that much work. Gives the work done."""
    total = 0.0
    for done in task:
        yield done
        total += done
        if total >= work:
            break
    return total
