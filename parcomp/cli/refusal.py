"""When nothing fits: the plan that comes nearest, and the changes that would fit."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from parcomp.analysis.tensor_kinds import GRADIENTS
from parcomp.api.options import AUTO
from parcomp.api.plan import Plan
from parcomp.cli.job import Job
from parcomp.cli.remedies import Remedies, Remedy
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.passes.planning.cost_models import cost_model_of, lowered_copy
from parcomp.passes.planning.pricing import Pricing
from parcomp.passes.settings import resolve
from parcomp.search.outcome import OutOfMemory, tensors_text
from parcomp.support import progress

_NODES_TO_CHECK = 5000
"""Remedies are checked by planning them until that has taken graphs of this many values in all,
which is a few seconds. A large model is not planned again at all."""
_LEAST_CHECK_NODES = 300
"""Planning a smaller graph is hardly quicker."""
_REMEDIES_IN_ERROR = 3


class Advice(NamedTuple):
    flags: str
    is_checked: bool
    """Whether a plan that fits was found with these flags. Otherwise an estimate says so."""

    def __str__(self) -> str:
        verdict = "planned, and it fits" if self.is_checked else "fits by a cautious estimate"
        return f"{self.flags}: {verdict}"


class Refusal(ParcompError):
    """The search's error with advice in place of its general fix."""

    def __init__(self, job: Job, error: OutOfMemory, seconds: float) -> None:
        progress.doing("finding what takes the memory")
        self.leanest = _leanest_plan(job, error, seconds)
        self.advice = _Adviser(job, self.leanest).advice(error)
        message = error.message
        if error.tensors:
            # The search names those of its lower bound, and the table those of the leanest plan.
            rows = (
                ("the gradient of " * (row.kind == GRADIENTS) + row.name, row.times, row.bytes)
                for row in self.leanest.rows.largest
            )
            message = message.replace(error.tensors, tensors_text(rows))
        if self.advice:
            flags = " or ".join(each.flags for each in self.advice[:_REMEDIES_IN_ERROR])
            message = message.replace(error.fix, f"it should fit with {flags}")
        super().__init__(message, error.place)


def _leanest_plan(job: Job, error: OutOfMemory, seconds: float) -> Plan:
    if error.leanest:
        graph, outcome = error.leanest
        model = cost_model_of(resolve(graph.function, job.options))
        plan = Plan(Pricing(graph, outcome, model), lowered_copy(graph), {}, seconds)
        plan.peak_memory = error.needed
    else:
        # The classic search knows the least that any plan needs, so it finds that one.
        name = "memory_limit" if error.is_peak else "device_memory_capacity"
        try:
            plan = job.compiled_with({name: error.needed}).plan
        except OutOfMemory:
            raise error from None
        plan.rows.memory_limit = error.limit if plan.peak_memory > error.limit else None
    plan.fits = False
    return plan


class _Adviser:
    def __init__(self, job: Job, leanest: Plan) -> None:
        self._job, self._leanest = job, leanest
        self._checks_left = _NODES_TO_CHECK // max(
            len(leanest.rows.kinds.graph), _LEAST_CHECK_NODES
        )
        self._shortcut = {"stages": 1, "schedule": AUTO} if leanest.stages == 1 else {}
        """A search for stages takes several times as long, and fits whatever fits without them."""

    def advice(self, error: OutOfMemory) -> list[Advice]:
        ladders = Remedies(self._job, self._leanest, error.limit, error.needed).ladders()
        return list(filter(None, map(self._mildest, ladders)))

    def _mildest(self, ladder: list[Remedy]) -> Advice | None:
        """It tries the first two steps that may fit, and then the first two that should."""
        hopeful = [remedy for remedy in ladder if remedy.may_fit and not remedy.should_fit]
        for remedy in hopeful[:2] + [remedy for remedy in ladder if remedy.should_fit][:2]:
            if self._checks_left:
                self._checks_left -= 1
                if self._fits(remedy):
                    return Advice(remedy.flags, is_checked=True)
            elif remedy.should_fit:
                return Advice(remedy.flags, is_checked=False)
        return None

    def _fits(self, remedy: Remedy) -> bool:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ParcompWarning)
            try:
                return self._job.compiled_with(self._shortcut | remedy.changes).plan.fits
            except ParcompError:
                return False
