"""One planned program on this rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parcomp.engines.torch.runtime.mesh import Mesh, Split, piece_shape
from parcomp.engines.torch.writer import loaded
from parcomp.torch.moving import Holders, everywhere, moved
from parcomp.torch.programs import Form, PlannedModule


class Held(NamedTuple):
    """A tensor as the caller has it: this rank's piece, and how all ranks cut it."""

    piece: Tensor
    split: Split


class Results(NamedTuple):
    """Pieces as the caller holds such tensors. Keys are positions of arguments."""

    outputs: list[Tensor]
    updates: dict[int, Tensor]


class RankProgram:
    """It takes and gives pieces as the caller holds them, which mostly is as the plan does."""

    def __init__(
        self, planned: PlannedModule, output_splits: Sequence[Split], device: torch.device
    ) -> None:
        self.planned, self.output_splits, self.device = planned, output_splits, device
        self.code = code = loaded(planned.source)
        self.mesh = Mesh(code.DEVICES, code.GROUPS, device)
        self._world = range(code.DEVICES)
        self._arguments = list(map(everywhere, code.ARGUMENTS.values()))
        self._results = list(map(everywhere, code.RESULTS))
        if planned.form is Form.STAGED:
            ranks_of = code.PIPELINE.ranks_of
            for stage, _, positions in code.FLOW.arguments:
                for n in positions:
                    self._arguments[n] = Holders(ranks_of(stage), self._arguments[n].split)
            for n, (stage, *_) in enumerate(code.FLOW.results):
                self._results[n] = Holders(ranks_of(stage), self._results[n].split)

    def forward(self, arguments: Sequence[Held]) -> tuple[Results, list[Any]]:
        """It also gives what `backward` needs."""
        made, saved = self._run(self.code.forward, *self._taken(arguments))
        return self._forward_results(made, arguments), saved

    def backward(
        self, saved: list[Any], arguments: Sequence[Held], cotangents: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """The gradient of each argument that has one. It empties `saved` as it goes."""
        made = self._run(self.code.backward, saved, *self._seeds(cotangents))
        return self._given(self.planned.gradients, made, arguments)

    def step(
        self, arguments: Sequence[Held], cotangents: Mapping[int, Tensor]
    ) -> tuple[Results, dict[int, Tensor]]:
        """Both passes."""
        planned = self.planned
        if planned.form is Form.TWO_PASSES:
            results, saved = self.forward(arguments)
            return results, self.backward(saved, arguments, cotangents)
        pieces = [*self._taken(arguments), *self._seeds(cotangents)]
        first = [*range(planned.outputs), *planned.updates.values()]
        if planned.form is Form.STAGED:
            pieces += map(self._stand_in, self._arguments[len(pieces) :])
            every = self._run(self.code.donating_step, pieces)
            made = [every[n] for n in (*first, *planned.gradients.values())]
        else:
            made = self._run(self.code.step, *pieces)
        results = self._forward_results(made[: len(first)], arguments)
        return results, self._given(planned.gradients, made[len(first) :], arguments)

    def _run(self, function: Any, *arguments: Any) -> Any:
        with torch.autocast(self.device.type, enabled=False):
            return function(self.mesh, *arguments)

    def _stand_in(self, state: Holders) -> Tensor:
        """The optimizer's state is in the plan only to be counted."""
        element = torch.zeros((), dtype=state.split.dtype, device=self.device)
        return element.expand(piece_shape(state.split))

    def _taken(self, arguments: Sequence[Held]) -> list[Any]:
        return [
            moved(piece, Holders(self._world, split), wanted, self.device)
            for (piece, split), wanted in zip(arguments, self._arguments)
        ]

    def _seeds(self, cotangents: Mapping[int, Tensor]) -> list[Any]:
        seeds = []
        for k, n in self.planned.cotangents.items():
            split = self.output_splits[k]
            if (seed := cotangents.get(k)) is None:
                seed = torch.zeros(piece_shape(split), dtype=split.dtype, device=self.device)
            seeds.append(moved(seed, everywhere(split), self._arguments[n], self.device))
        return seeds

    def _forward_results(self, made: Sequence[Any], arguments: Sequence[Held]) -> Results:
        outputs = [
            moved(piece, source, everywhere(split), self.device)
            for piece, source, split in zip(made, self._results, self.output_splits)
        ]
        return Results(outputs, self._given(self.planned.updates, made[len(outputs) :], arguments))

    def _given(
        self, results: Mapping[int, int], made: Iterable[Any], arguments: Sequence[Held]
    ) -> dict[int, Tensor]:
        return {
            n: moved(piece, self._results[k], Holders(self._world, arguments[n].split), self.device)
            for (n, k), piece in zip(results.items(), made)
        }
