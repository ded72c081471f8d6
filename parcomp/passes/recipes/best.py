"""The search over all knobs for the best recipe, and for the best of each family."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from parcomp.analysis.strategies import divisors
from parcomp.api.options import AUTO
from parcomp.api.recipe import FSDP, Recipe
from parcomp.errors import ParcompError
from parcomp.ir.memory_record import FIXED_REPLAYS, MICRO_BATCHES
from parcomp.passes.memory.split_batch import suits_micro_batches
from parcomp.passes.recipes.forecast import Guess, RecipeForecast
from parcomp.passes.recipes.pricer import PricedRecipe, RecipePricer
from parcomp.pipeline.record import INTERLEAVED, ONE_F_ONE_B, ZERO_BUBBLE, chunks_a_stage
from parcomp.search import deadline
from parcomp.support import progress

_SCHEDULES = (ONE_F_ONE_B, INTERLEAVED, ZERO_BUBBLE)
"""Within one step, `zero-bubble-2p` waits as long for its first micro-batch, and holds more."""
_CHUNKS_A_STAGE = (2, 3, 4, 5, 6, 8)
_WIDEST_TENSOR_GROUP = 16
"""Wider ones are tried only if the batch is too small for anything else."""
_SHORTEST_PART = 2048
"""The same for context parallelism that leaves a device fewer tokens of a sequence."""
_HOSTS_IN_A_GROUP = (1, 4, 16)
"""FSDP is tried over all replicas, and in groups of so many hosts."""
_MOST_MICRO_BATCH_SIZES = 12
_MOST_PRICED, _MOST_PRICED_FOR_A_FAMILY = 10, 2
_GAIN_FOR_A_FAMILY = 0.02
"""What a second recipe of a family must promise."""
_FORECAST_ERROR, _MEMORY_ERROR = 0.02, 0.03
"""How far the forecasts of two recipes may be from the ratio of their times, and how far a forecast
of memory may be too high."""

Family = Callable[[Recipe], bool]


class _Candidate(NamedTuple):
    guess: Guess
    recipe: Recipe

    @property
    def layout(self) -> tuple[int, ...]:
        """A forecast errs alike for recipes that agree on these."""
        recipe = self.recipe
        return recipe.tp, recipe.cp, recipe.ep, recipe.zero > 1, recipe.stages

    @property
    def holding(self) -> tuple[object, ...]:
        """The same for its memory."""
        return self.recipe.zero, self.recipe.recompute, self.recipe.schedule


def sort_key(priced: PricedRecipe) -> tuple[int, float]:
    return 0 if priced.fits else priced.plan.peak_bytes, priced.seconds


class RecipeSearch:
    """It keeps to the options: stages, micro-batches and recomputation vary only if `auto`."""

    def __init__(self, pricer: RecipePricer) -> None:
        self.pricer, self._options = pricer, pricer.model.options
        self._limit = self._options.memory_limit or pricer.model.cluster.capacity
        self._host = pricer.model.cluster.links[0].size
        self._priced: dict[_Candidate, PricedRecipe | None] = {}

    def _stage_counts(self) -> list[int]:
        if self._options.stages != AUTO:
            return [int(self._options.stages)]
        fold, ranks = self.pricer.fold, self.pricer.function.ranks
        return [n for n in divisors(ranks) if n == 1 or (fold and n <= fold.depth)]

    def _pipelines(self, stages: int) -> Iterator[tuple[str | None, int]]:
        if stages == 1:
            yield None, 1
            return
        fold = self.pricer.fold
        for schedule in _SCHEDULES if self._options.schedule == AUTO else [self._options.schedule]:
            fewest = chunks_a_stage(schedule)
            for chunks in _CHUNKS_A_STAGE if schedule == INTERLEAVED else (fewest,):
                if chunks == fewest or (fold and stages * chunks <= fold.depth + 1):
                    yield schedule, chunks

    def _degrees(self, devices: int) -> list[tuple[int, int]]:
        """The usual `tp` and `cp` for a stage. If the batch is too small for those, any."""
        indices, rows = self.pricer.indices, self.pricer.rows
        possible = [
            (tp, cp)
            for tp in (divisors(devices) if indices.inner else [1])
            for cp in divisors(devices // tp)
            if devices // (tp * cp) <= rows and cp <= indices.sequence_length
        ]
        widest = min(self._host * 2, _WIDEST_TENSOR_GROUP)
        most_parts = max(indices.sequence_length // _SHORTEST_PART, 1)
        usual = [(tp, cp) for tp, cp in possible if tp <= widest and cp <= most_parts]
        return usual or [(tp, cp) for tp, cp in possible if 2 * devices // (tp * cp) > rows]

    def _layouts(self, stages: int) -> Iterator[Recipe]:
        """With their degrees and their sharding."""
        devices, indices = self.pricer.function.ranks // stages, self.pricer.indices
        for tp, cp in self._degrees(devices):
            sp = tp > 1 and bool(indices.sequence)
            for ep in self._expert_degrees(devices):
                layout = Recipe(dp=devices // (tp * cp), tp=tp, pp=stages, cp=cp, ep=ep, sp=sp)
                yield from self._shardings(layout)

    def _expert_degrees(self, devices: int) -> list[int]:
        """None, half a host, a host, four hosts, and all that the experts allow."""
        most = math.gcd(devices, self.pricer.indices.expert_count)
        widths = 1, self._host // 2, self._host, 4 * self._host, most
        return sorted({math.gcd(most, max(width, 1)) for width in widths})

    def _shardings(self, layout: Recipe) -> Iterator[Recipe]:
        copies = layout.replicas * layout.cp
        groups = (hosts * self._host // layout.tp for hosts in _HOSTS_IN_A_GROUP)
        choices: list[tuple[int, int | None]] = [(zero, None) for zero in range(FSDP + 1)]
        if layout.cp * layout.ep > 1:
            del choices[0]  # ZeRO-1 holds less and sends no more, and no family needs this one.
        if layout.stages == 1:
            choices += [(FSDP, group) for group in groups if 1 < group < copies]
        for zero, group in choices:
            try:
                yield replace(layout, zero=zero, fsdp_group=group).on(self.pricer.function.ranks)
            except ParcompError:
                continue  # Its groups do not nest.

    @cached_property
    def _fixed_count(self) -> int | None:
        asked, function = self._options.micro_batches, self.pricer.function
        if isinstance(asked, int):
            return asked
        if self.pricer.rows < 2 or not suits_micro_batches(function):
            return function.setting(MICRO_BATCHES, 1)
        return function.setting(MICRO_BATCHES)

    def _batchings(self, dp: int) -> list[tuple[int | None, int]]:
        """The sizes of a micro-batch on a device, each with the number of micro-batches."""
        rows, count = self.pricer.rows, self._fixed_count
        if count or rows % dp:
            size, rest = divmod(rows, dp * (count or 1))
            return [(None if rest else size, count or 1)]
        *parts, whole = divisors(rows // dp)
        sizes = [*parts[:_MOST_MICRO_BATCH_SIZES], whole]
        return [(size, rows // dp // size) for size in sizes]

    @cached_property
    def _candidates(self) -> list[_Candidate]:
        forecast, asked = RecipeForecast(self.pricer), self._options.recompute
        replays = [asked]
        if asked == AUTO:
            replays = ["none", *FIXED_REPLAYS] if self.pricer.has_backward_pass() else ["none"]
        found = []
        for stages in self._stage_counts():
            for layout, (schedule, chunks) in itertools.product(
                self._layouts(stages), list(self._pipelines(stages))
            ):
                # Gathers for each micro-batch of a pipeline are a last resort, under any schedule.
                if layout.zero > 1 and chunks > chunks_a_stage(INTERLEAVED):
                    continue
                layout = replace(
                    layout, schedule=schedule, virtual_stages=chunks, balance=stages > 1
                )
                for size, trips in self._batchings(layout.replicas):
                    for recompute in replays:
                        recipe = replace(layout, micro_batch=size, recompute=recompute)
                        found.append(_Candidate(forecast.of(recipe, trips), recipe))
                        if found[-1].guess.peak_bytes < self._limit / 2:
                            break  # More replays only cost time.
        return sorted(found, key=lambda candidate: candidate.guess)

    def _price(self, candidate: _Candidate) -> None:
        if candidate not in self._priced:
            progress.doing(f"the recipe {candidate.recipe}")
            try:
                self._priced[candidate] = self.pricer.price(candidate.recipe)
            except ParcompError:
                self._priced[candidate] = None  # Such as more chunks than the step can be cut into.

    def _corrected(self, candidates: list[_Candidate]) -> Iterator[tuple[Guess, _Candidate]]:
        """Each forecast is corrected by the errors of those like it that have been priced."""
        ratios: dict[tuple[int, ...], float] = {}
        too_large: dict[tuple[object, ...], float] = {}
        for known, priced in self._priced.items():
            if priced and known.guess.seconds:
                ratio = priced.seconds / known.guess.seconds
                ratios[known.layout] = min(ratios.get(known.layout, ratio), ratio)
            if priced and not priced.fits:
                room = known.guess.peak_bytes * self._limit / priced.plan.peak_bytes
                too_large[known.holding] = min(too_large.get(known.holding, room), room)
        usual, room = min(ratios.values(), default=1), self._limit * (1 + _MEMORY_ERROR)
        for candidate in candidates:
            seconds, peak = candidate.guess
            own_room = too_large.get(candidate.holding, room)
            yield Guess(seconds * ratios.get(candidate.layout, usual), peak / own_room), candidate

    def best(self, family: Family | None = None, to_beat: float = math.inf) -> PricedRecipe | None:
        """The fastest that fits, or else the leanest. None if none can beat `to_beat` seconds."""
        members = [x for x in self._candidates if family is None or family(x.recipe)]
        for _ in range(_MOST_PRICED_FOR_A_FAMILY if family else _MOST_PRICED - len(self._priced)):
            fitting = (x.seconds for x in self._known(family) if x.fits)
            least = min(to_beat, *fitting, math.inf)
            open_ = [(guess, x) for guess, x in self._corrected(members) if x not in self._priced]
            may_fit = [(guess, x) for guess, x in open_ if guess.peak_bytes <= 1]
            if not may_fit:
                if open_ and least == math.inf:
                    self._price(min(members, key=lambda x: (x.guess.peak_bytes, x.guess.seconds)))
                break
            guess, candidate = min(may_fit, key=lambda pair: pair[0])
            if guess.seconds * (1 + _GAIN_FOR_A_FAMILY if family else 1 - _FORECAST_ERROR) >= least:
                break
            if deadline.has_passed():
                break
            self._price(candidate)
        return min(self._known(family), key=sort_key, default=None)

    def revise(self, priced: PricedRecipe, seconds: float | None) -> None:
        """With what a plan no slower than this recipe took once lowered, or None if none fitted."""
        candidate = next(key for key, value in self._priced.items() if value is priced)
        slower = max(priced.seconds, seconds or 0)
        self._priced[candidate] = priced._replace(seconds=slower, fits=seconds is not None)

    def _known(self, family: Family | None) -> list[PricedRecipe]:
        return [x for x in self._priced.values() if x and (family is None or family(x.recipe))]
