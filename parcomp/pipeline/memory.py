"""The memory of each stage, as it follows its instructions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from parcomp.pipeline.instructions import AwaitSend, Drop, Instruction, Key, Receive, Run, Send


class StageMemory(NamedTuple):
    """The bytes on one device of a stage."""

    profile: list[int]
    """On entry, and then at the most during each instruction."""
    at_peak: list[Key]
    """The bundles that it holds at its peak. A task that runs then holds more."""
    running: Run | None

    @property
    def peak(self) -> int:
        return max(self.profile)


class _Holdings:
    def __init__(self, bundle_bytes: Sequence[int]) -> None:
        self.bundle_bytes = bundle_bytes
        self.holders: Counter[Key] = Counter()
        self.bytes = 0

    def hold(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self.bytes += 0 if key in self.holders else self.bundle_bytes[key[0]]
            self.holders[key] += 1

    def release(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self.holders[key] -= 1
            if not self.holders[key]:
                del self.holders[key]
                self.bytes -= self.bundle_bytes[key[0]]


def stage_memory(
    instructions: Sequence[Instruction],
    on_entry: Sequence[Key],
    bundle_bytes: Sequence[int],
    task_bytes: Sequence[int],
) -> StageMemory:
    """`on_entry` lists an argument twice if the caller keeps it too. `task_bytes` is the most that
    each task holds beyond what it is given."""
    held = _Holdings(bundle_bytes)
    held.hold(on_entry)
    profile, peak, at_peak, running = [held.bytes], held.bytes, list(held.holders), None
    for instruction in instructions:
        if isinstance(instruction, Send | Receive):
            held.hold([instruction.key])
        elif isinstance(instruction, AwaitSend | Drop):
            held.release([instruction.key])
        run = instruction if isinstance(instruction, Run) else None
        profile.append(held.bytes + (task_bytes[run.task] if run else 0))
        if profile[-1] > peak:
            peak, at_peak, running = profile[-1], list(held.holders), run
        if run:
            held.release(run.spent)
            held.hold(run.writes)
    return StageMemory(profile, at_peak, running)
