"""What a module records of its pipeline, beside `dist.stages` and the `chunk` of its ops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from parcomp.errors import ParcompError
from parcomp.ir.function import Function

PIPELINE = "dist.pipeline"
SCHEDULES = ("1f1b", "interleaved", "zero-bubble", "zero-bubble-2p")
ONE_F_ONE_B, INTERLEAVED, ZERO_BUBBLE, ZERO_BUBBLE_2P = SCHEDULES
SPLIT_BACKWARD = (ZERO_BUBBLE, ZERO_BUBBLE_2P)
"""The schedules that run the weights' gradients as tasks of their own."""
NANOSECONDS = 1e9
"""In a second."""
_INTERLEAVED_CHUNKS = 2
_NonNegative = Annotated[int, msgspec.Meta(ge=0)]


def chunks_a_stage(schedule: str) -> int:
    """The fewest. An interleaved pipeline may have more, which its cuts then say."""
    return _INTERLEAVED_CHUNKS if schedule == INTERLEAVED else 1


def most_deferred(schedule: str, stages: int) -> int:
    return {ZERO_BUBBLE: 1, ZERO_BUBBLE_2P: 2}.get(schedule, 0) * (stages - 1)


class Duration(NamedTuple):
    """In nanoseconds, so that a printed module is scheduled exactly as it was priced."""

    work: _NonNegative = 0
    send: _NonNegative = 0
    """Until what the task makes has reached other stages."""


class PipelineRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    schedule: str = ONE_F_ONE_B
    cuts: tuple[str, ...] = ()
    """The name of the op with which each chunk but the first begins."""
    deferred: _NonNegative = 0
    """Under `zero-bubble`, how many micro-batches' weight gradients a stage may put off."""
    durations: Mapping[str, Duration] = {}
    """Of one run of each task, by its name."""

    def chunks_a_stage(self, stages: int) -> int:
        if self.schedule != INTERLEAVED:
            return 1
        return max((len(self.cuts) + 1) // stages, _INTERLEAVED_CHUNKS)

    @staticmethod
    def of(function: Function) -> PipelineRecord:
        try:
            record = msgspec.convert(function.setting(PIPELINE, {}), PipelineRecord)
        except msgspec.ValidationError as error:
            message = f"{PIPELINE} is damaged ({error}); plan again"
            raise ParcompError(message, function.place) from None
        if record.schedule not in SCHEDULES:
            message = f"the schedule of {PIPELINE} must be one of {', '.join(SCHEDULES)}"
            raise ParcompError(message, function.place)
        return record

    def store(self, function: Function) -> None:
        durations = {name: tuple(duration) for name, duration in self.durations.items()}
        function.set(PIPELINE, msgspec.structs.asdict(self) | {"durations": durations})
