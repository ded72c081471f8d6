"""Runs all stages of a pipeline in one process, with queues between them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

from parcomp.errors import ParcompError
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.pipeline.instructions import (
    AwaitReceive,
    AwaitSend,
    Drop,
    Instruction,
    Key,
    Receive,
    Run,
    Send,
)

RunTask = Callable[[int, int, list[Any]], Sequence[Any]]
"""From a task's number, its trip and its tensors to its results. A tensor is all of its shards."""
Move = Callable[[list[Any], int], list[Any]]
"""Copies tensors to a stage."""


class _Channel:
    """The messages from one stage to another. As in NCCL, they match by their order alone."""

    def __init__(self) -> None:
        self.sends: deque[tuple[Key, list[Any]]] = deque()
        self.receives: deque[Key] = deque()
        self.delivered: set[Key] = set()
        self.arrived: dict[Key, list[Any]] = {}

    def match(self) -> None:
        while self.sends and self.receives:
            sent, tensors = self.sends.popleft()
            self.delivered.add(sent)
            self.arrived[self.receives.popleft()] = tensors


class _Stages:
    def __init__(self, pipeline: Pipeline, run_task: RunTask, move: Move) -> None:
        self.pipeline, self.run_task, self.move = pipeline, run_task, move
        self.held: list[dict[Key, list[Any]]] = [{} for _ in range(pipeline.stages)]
        self.channels: dict[tuple[int, int], _Channel] = defaultdict(_Channel)

    def run(self) -> None:
        remaining = list(map(deque, self.pipeline.instructions))
        while any(remaining):
            moved_on = False
            for stage, instructions in enumerate(remaining):
                if instructions and self._follow(stage, instructions[0]):
                    instructions.popleft()
                    moved_on = True
            if not moved_on:
                stuck = (f"stage {n} at {own[0]}" for n, own in enumerate(remaining) if own)
                raise ParcompError(f"the pipeline is in a deadlock: {', '.join(stuck)}")

    def _follow(self, stage: int, instruction: Instruction) -> bool:
        """Whether it could be done now."""
        held = self.held[stage]
        match instruction:
            case Run():
                self._run(held, instruction)
            case Send(key, peer):
                self.channels[stage, peer].sends.append((key, self.move(held[key], peer)))
                self.channels[stage, peer].match()
            case Receive(key, peer):
                self.channels[peer, stage].receives.append(key)
                self.channels[peer, stage].match()
            case AwaitSend(key, peer):
                return key in self.channels[stage, peer].delivered
            case AwaitReceive(key, peer):
                if key not in self.channels[peer, stage].arrived:
                    return False
                held[key] = self.channels[peer, stage].arrived.pop(key)
            case Drop(key):
                del held[key]
        return True

    def _run(self, held: dict[Key, list[Any]], run: Run) -> None:
        tensors = [tensor for key in run.reads for tensor in held[key]]
        for key in run.spent:
            del held[key]
        results = iter(self.run_task(run.task, run.trip, tensors))
        for key in run.writes:
            held[key] = [next(results) for _ in self.pipeline.bundles.specs[key[0]]]


def run_stages(
    pipeline: Pipeline, arguments: Sequence[Any], run_task: RunTask, move: Move
) -> list[Any]:
    """The results, each on its stage, from arguments that are on theirs. A deadlock is an error."""
    stages = _Stages(pipeline, run_task, move)
    for stage, bundle, positions in pipeline.flow.arguments:
        stages.held[stage][bundle, 0] = [arguments[position] for position in positions]
    stages.run()
    return [stages.held[stage][key][position] for stage, key, position in pipeline.flow.results]
