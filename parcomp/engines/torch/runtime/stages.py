"""One rank's way through the instructions of its stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.collectives import raw
from parcomp.engines.torch.runtime.mesh import (
    Mesh,
    Split,
    check_pieces,
    piece_boxes,
    piece_shape,
    signed,
)
from parcomp.engines.torch.runtime.messages import Incoming, Outgoing, link_groups
from parcomp.pipeline.instructions import (
    AwaitReceive,
    AwaitSend,
    Dataflow,
    Drop,
    Instruction,
    Key,
    Receive,
    Run,
    Send,
    stage_instructions,
)


class StagedProgram:
    """Stages have equally many ranks, and the first stage has the lowest.

    An axis is a digit of the rank within a stage, so a group of `Mesh` never leaves its stage.
    """

    def __init__(
        self,
        arguments: dict[str, Split],
        results: Sequence[Split],
        tasks: Sequence[Callable[..., list[list[Tensor]]]],
        messages: Mapping[int, Sequence[tuple[tuple[int, ...], torch.dtype]]],
        flow: Dataflow,
    ) -> None:
        self.arguments, self.results = arguments, results
        self.tasks, self.messages, self.flow = tasks, messages, flow
        self.instructions = stage_instructions(flow)

    def stage_of(self, rank: int) -> int:
        return rank * self.flow.stages // dist.get_world_size()

    def ranks_of(self, stage: int) -> range:
        count = dist.get_world_size() // self.flow.stages
        return range(stage * count, (stage + 1) * count)

    def arguments_of(self, rank: int) -> dict[str, int]:
        """The positions of the arguments that the rank's stage holds, by their names."""
        stage, names = self.stage_of(rank), list(self.arguments)
        own = (i for home, _, bundle in self.flow.arguments if home == stage for i in bundle)
        return {names[i]: i for i in sorted(own)}

    def step(self, mesh: Mesh, pieces: list[Any]) -> list[Tensor | None]:
        self.check(mesh.rank, pieces)
        state = StageState(self, mesh)
        for stage, bundle, positions in self.flow.arguments:
            if stage == state.stage:
                state.bundles[bundle, 0] = [signed(pieces[i]) for i in positions]
        pieces.clear()
        for instruction in self.instructions[state.stage]:
            state.follow(instruction)
        return [
            state.bundles[key][i].view(split.dtype) if stage == state.stage else None
            for (stage, key, i), split in zip(self.flow.results, self.results)
        ]

    def check(self, rank: int, pieces: Sequence[Any]) -> None:
        if len(pieces) != len(self.arguments):
            raise ValueError(
                f"the step takes {len(self.arguments)} pieces, not {len(pieces)}; "
                "give None for each argument of another stage"
            )
        for name, i in self.arguments_of(rank).items():
            if pieces[i] is None:
                raise ValueError(f"{name} is None, but this rank's stage holds it; give its piece")
            check_pieces({name: self.arguments[name]}, pieces[i])

    def whole_result(self, mesh: Mesh, number: int, piece: Any) -> Tensor:
        """The whole of a result, on the ranks of all stages. All of them must call it."""
        split, ranks = self.results[number], self.ranks_of(self.flow.results[number][0])
        whole = signed(torch.empty(split.shape, dtype=split.dtype, device=mesh.device))
        if whole.numel():
            for rank in ranks if any(split.axes) else ranks[:1]:
                part = whole.new_empty(piece_shape(split))
                if rank == mesh.rank:
                    part.copy_(signed(piece))
                dist.broadcast(raw(part), rank)
                there, here = piece_boxes(split, rank)
                whole[there] = part[here]
        return whole.view(split.dtype)


class StageState:
    """What one rank holds during a step. Nothing else may hold a bundle, or it is freed late."""

    def __init__(self, program: StagedProgram, mesh: Mesh) -> None:
        self.program, self.mesh, self.stage = program, mesh, program.stage_of(mesh.rank)
        self.up, self.down = link_groups(program.flow.stages)
        self.bundles: dict[Key, list[Tensor]] = {}
        self.outgoing: dict[tuple[Key, int], Outgoing] = {}
        self.incoming: dict[Key, Incoming] = {}

    def counterpart(self, stage: int) -> int:
        ranks = self.program.ranks_of(stage)
        return ranks[self.mesh.rank % len(ranks)]

    def follow(self, instruction: Instruction) -> None:
        match instruction:
            case Run(task, trip, reads, writes, spent):
                taken = [self.bundles[key] for key in reads]
                for key in spent:
                    del self.bundles[key]
                self.bundles.update(zip(writes, self.program.tasks[task](self.mesh, trip, taken)))
            case Send(key, peer):
                group = self.up if peer > self.stage else self.down
                self.outgoing[key, peer] = Outgoing(
                    self.bundles[key], self.counterpart(peer), group
                )
            case Receive(key, peer):
                group = self.up if peer < self.stage else self.down
                tensors = [
                    torch.empty(shape, dtype=dtype, device=self.mesh.device)
                    for shape, dtype in self.program.messages[key[0]]
                ]
                self.incoming[key] = Incoming(tensors, self.counterpart(peer), group)
            case AwaitSend(key, peer):
                self.outgoing.pop((key, peer)).wait()
            case AwaitReceive(key, _):
                self.bundles[key] = self.incoming.pop(key).arrived()
            case Drop(key):
                del self.bundles[key]
