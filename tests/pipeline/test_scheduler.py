"""The scheduler against the known bubbles, and against the rules that any order must keep."""

import itertools
from random import Random

import pytest

from parcomp.pipeline.record import SCHEDULES, Duration, chunks_a_stage
from parcomp.pipeline.scheduler import Work, best_order, in_flight_limit, makespan


def pipeline(stages, schedule, trips, duration):
    """A chain of chunks. `duration` gives that of a forward, an input or a weight gradient."""
    chunks, splits = stages * chunks_a_stage(schedule), schedule == "zero-bubble"
    work = []

    def add(chunk, phase, needs, parts=1):
        own = Duration(*map(sum, zip(*(duration() for _ in range(parts)))))
        needs = frozenset((n, 0) for n in needs)
        work.append(Work(chunk % stages, chunk, phase, trips, 1, own, needs))

    for chunk in range(chunks):
        add(chunk, "forward", [chunk - 1] if chunk else [])
    for chunk in reversed(range(chunks)):
        add(chunk, "backward", [len(work) - 1, chunk], parts=1 if splits else 2)
    for chunk in range(chunks) if splits else ():
        add(chunk, "weight_gradients", [2 * chunks - 1 - chunk])
    return work


@pytest.mark.parametrize("stages", [2, 4, 8])
@pytest.mark.parametrize(
    ("schedule", "idle"), [("1f1b", 6), ("interleaved", 3), ("zero-bubble", 2)]
)
def test_each_schedule_has_its_known_bubble(stages, schedule, idle):
    """A stage's three tasks take two units each."""
    trips = 4 * stages
    work = pipeline(stages, schedule, trips, lambda: Duration(2 // chunks_a_stage(schedule)))
    jobs = best_order(work, stages, schedule, stages - 1 if schedule == "zero-bubble" else 0)
    assert makespan(jobs) == 6 * trips + idle * (stages - 1)


@pytest.mark.parametrize("seed", range(60))
def test_an_order_keeps_dependencies_stages_and_memory(seed):
    rng = Random(seed)
    stages, schedule, trips = rng.randint(2, 5), rng.choice(SCHEDULES), rng.randint(1, 11)
    deferred = rng.randrange(stages) if schedule == "zero-bubble" else 0
    work = pipeline(stages, schedule, trips, lambda: Duration(rng.randint(1, 9), rng.randint(0, 3)))
    jobs = best_order(work, stages, schedule, deferred)
    ends = {(job.task, job.trip): job.end for job in jobs}
    assert len(ends) == len(jobs) == len(work) * trips
    assert [job.start for job in jobs] == sorted(job.start for job in jobs)
    for job in jobs:
        for needed, _ in work[job.task].needs:
            crosses = work[needed].stage != work[job.task].stage
            assert job.start >= ends[needed, job.trip] + crosses * work[needed].duration.send
    last_phase = "weight_gradients" if schedule == "zero-bubble" else "backward"
    for stage in range(stages):
        own = [job for job in jobs if work[job.task].stage == stage]
        assert all(a.end <= b.start for a, b in itertools.pairwise(own))
        changes = ({"forward": 1, last_phase: -1}.get(work[job.task].phase, 0) for job in own)
        most = max(itertools.accumulate(changes))
        assert most <= in_flight_limit(schedule, stages, stage, deferred)
