"""Packs the values that pass between tasks into bundles, so that a step handles few things."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from parcomp.dialects.control import ScanOp, element_of
from parcomp.ir.attributes import Value, spec_of
from parcomp.pipeline.instructions import Access, Dataflow, TaskFlow
from parcomp.pipeline.scheduler import Job
from parcomp.pipeline.sections import position_of
from parcomp.pipeline.tasks import BEFORE_FIRST_TRIP, Instance, Tasks
from parcomp.sharding.spec import Spec

_Item = tuple[Value, bool]
"""A value, and whether it stands for one row of a loop's stack."""


def _item(instance: Instance) -> _Item:
    value, loop = instance.value, instance.value.owner
    if not isinstance(loop, ScanOp) or not loop.attribute("pipelined"):
        return value, False
    return value, position_of(value) >= loop.carries and instance.trip != BEFORE_FIRST_TRIP


class Bundles:
    """Values share a bundle if the same tasks access them in the same way."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks, function = tasks, tasks.function
        accesses: dict[_Item, list[Hashable]] = defaultdict(list)
        donated = {result.updates for result in function.results}
        for position, value in enumerate(function.inputs):
            stage = tasks.argument_stages[position]
            accesses[value, False].append(("argument", stage, position in donated))
        for task in tasks.tasks:
            for verb, instances in (("read", task.reads), ("write", task.writes)):
                for instance in instances:
                    accesses[_item(instance)].append((verb, task, instance.trip, instance.lag))
        for stage, instance in tasks.results:
            accesses[_item(instance)].append(("result", stage, instance.trip))
        alike: dict[Hashable, list[_Item]] = defaultdict(list)
        for item, own in accesses.items():
            alike[frozenset(own)].append(item)
        self._items = list(alike.values())
        self._place = {
            item: (bundle, position)
            for bundle, items in enumerate(self._items)
            for position, item in enumerate(items)
        }
        self.values = [[value for value, _ in items] for items in self._items]
        self.specs: list[list[Spec]] = [
            [element_of(spec_of(value)) if is_row else spec_of(value) for value, is_row in items]
            for items in self._items
        ]

    def accesses(self, instances: Iterable[Instance]) -> list[Access]:
        found = (Access(self._place[_item(x)][0], x.trip, x.lag) for x in instances)
        return list(dict.fromkeys(found))

    def unpacked(self, instances: Iterable[Instance]) -> list[tuple[Instance, Spec]]:
        """The instances in the order in which their bundles list them."""
        return [
            (Instance(value, trip, lag), spec)
            for bundle, trip, lag in self.accesses(instances)
            for value, spec in zip(self.values[bundle], self.specs[bundle])
        ]

    def dataflow(self, jobs: Sequence[Job]) -> Dataflow:
        tasks, positions = self.tasks, defaultdict(list)
        for position, value in enumerate(tasks.function.inputs):
            bundle, _ = self._place[value, False]
            positions[tasks.argument_stages[position], bundle].append(position)
        results = []
        for stage, instance in tasks.results:
            bundle, position = self._place[_item(instance)]
            results.append((stage, (bundle, instance.trip or 0), position))
        return Dataflow(
            tasks.stages,
            [
                TaskFlow(task.stage, self.accesses(task.reads), self.accesses(task.writes))
                for task in tasks.tasks
            ],
            [(stage, bundle, own) for (stage, bundle), own in positions.items()],
            results,
            [(job.task, job.trip) for job in jobs],
        )
