"""One search over micro-batches, a loss in parts, recomputation and placements.

Each of the first three costs time, so none is tried unless memory is what holds the plan back.
Then the search walks over *forms* of the step, which differ in their loops. For each it picks the
cheapest replays that should fit, and searches the placements of the result: one *trial*. A trial
shows how much memory real plans take beyond an even split, and the next one allows for that.
"""

from __future__ import annotations

import itertools
import math
from functools import cache, cached_property, partial
from typing import NamedTuple

from parcomp.analysis.factor_groups import FactorGroups, factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.analysis.strategies import divisors
from parcomp.api.options import AUTO, objectives_of
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.memory_record import FIXED_REPLAYS, LOSS_PARTS, MICRO_BATCHES, STACKED_RANKS
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.planner import FoldedPlanner, FoldedStep
from parcomp.passes.memory.recompute import find_activations, has_marks
from parcomp.passes.memory.rewrites import replay, split_in_time
from parcomp.passes.memory.split_batch import batch_size, micro_batch_counts, suits_micro_batches
from parcomp.passes.memory.split_loss import find_head
from parcomp.passes.planning.cost_models import TimeModel
from parcomp.passes.planning.pricing import Pricing, lowered_peak, simulated_seconds
from parcomp.search import deadline
from parcomp.search.recompute import RecomputeSearch, Replays
from parcomp.search.timed.descent import CandidatePlan
from parcomp.search.timed.search import Planner
from parcomp.support import progress

_MOST_TRIALS = 8
"""Each takes a search of all placements. More are made only as long as nothing fits."""
_TRIALS_OF_A_FORM = 3
_NOTABLE_GAIN = 0.01
"""The share of the step's time that a further trial must promise."""
_LARGE_GRAPH, _NOTABLE_GAIN_IF_LARGE = 5000, 0.02
"""From this many nodes, folded or not, planning takes seconds, so a trial must promise more."""
_NEARLY_FULL = 0.9
"""A plan that fills this share of the limit has probably given up time for memory."""
_SURELY_FITS = 0.5
"""A plan whose estimate is under this share of the limit is not measured, so it cannot fail."""
_SAFETY = 0.01
"""The share of the limit that is left free, since the lowered program may need a little more."""
_MOST_RESERVED = 0.15
"""The first guess at what an even split leaves out is at most this share of the limit."""
_LEAST_COUNT_RATIO = 1.5
"""Numbers of micro-batches that lie closer together than this give much the same plan."""
_LOGITS_HELD = 3
"""The loss holds about this many tensors like its logits at once."""
_LOGITS_SHARE = 0.05
"""The share of the limit to which parts should bring those down."""
_LARGE_LOGITS_SHARE = 0.25
"""Above this share, the loss is tried in parts before it is tried whole."""
_PARTS_TRAFFIC = 2
"""With their traffic, the parts of a loss cost about this many times their extra work."""
_MOST_LOSS_PARTS = 32
"""Each part adds to the whole gradient of the last weight, which then takes most of the time."""


class _Form(NamedTuple):
    micro_batches: int
    loss_parts: int


class _Trial(NamedTuple):
    form: _Form
    planner: Planner
    plan: CandidatePlan
    replays: Replays | None
    """Those that the search chose."""

    @property
    def replay_seconds(self) -> float:
        return self.replays.seconds if self.replays else 0

    @property
    def sort_key(self) -> tuple[int, float]:
        return max(self.plan.peak_bytes - self.planner.memory_limit, 0), self.planner.step_seconds(
            self.plan
        )

    @property
    def fits(self) -> bool:
        return self.plan.peak_bytes <= self.planner.memory_limit

    @property
    def is_held_back(self) -> bool:
        """Whether more memory would probably make it faster."""
        fastest = min(start.seconds for start in self.planner.starts)
        if self.plan.peak_bytes > _NEARLY_FULL * self.planner.memory_limit:
            return True
        return fastest < self.plan.seconds * (1 - _NOTABLE_GAIN)


class _Prepared(NamedTuple):
    """A form of the step before any op is replayed, and the choice of those that could be."""

    function: Function
    graph: Graph
    """With the replays that are not the search's to choose."""
    least_seconds: float
    replays: RecomputeSearch


class JointSearch:
    def __init__(
        self, function: Function, model: TimeModel, prices: Prices, folded: FoldedStep | None = None
    ) -> None:
        """With `folded`, the function is that of its fold."""
        self.function, self.model, self.options = function, model, model.options
        self._folded = folded
        self._graph = folded.graph if folded else Graph
        self.limit = self.options.memory_limit or model.cluster.capacity
        self.trials: list[_Trial] = []
        self._plain: _Trial | None = None
        self._has_walked = False
        self._first_reserved: float | None = None
        self.finished_seconds = math.nan
        """What the trial that `finish` chose had promised for its plan."""
        self.least_seconds = math.inf
        self._prices = prices
        self._prepare = cache(self._prepare_form)
        self._explored: set[_Form] = set()
        self._reserved = 0.0
        """What the leanest plans take beyond an even split."""
        done, asked = function.setting(MICRO_BATCHES), self.options.micro_batches
        self._fixed_count: int | None = done if asked == AUTO else asked  # type: ignore[assignment]
        # With cotangents, the caller's own code runs between the forward and the backward pass,
        # unless it is `auto_shard`, which can run a step as a whole.
        self._is_one_piece = STACKED_RANKS in function.module.attributes or all(
            o.loss is not None for o in objectives_of(self.options)
        )

    def explore(self, reserved: float | None = None) -> None:
        """Makes the trials. `reserved` is a guess at what plans hold beyond an even split."""
        self._first_reserved = reserved
        self._plain = plain = self._plain_trial()
        may_gain = not plain or (self._has_choices and (not plain.fits or plain.is_held_back))
        if may_gain and not self._is_done:
            self._walk()

    def finish(self) -> Pricing:
        """The best plan, whose graph may be that of a rewritten clone of the function."""
        if (plain := self._plain) and not self._has_walked:
            if plain.plan.peak_bytes > _SURELY_FITS * self.limit and self._has_choices:
                self.function = Function(cloned(self.function.module))
            if placed := plain.planner.place_within_limit(plain.plan):
                return self._finish(plain.planner, placed)
            if not self._has_choices:
                return self._finish(plain.planner, plain.planner.place_leanest())
            self._walk()
        return self._finish_best()

    @property
    def promise(self) -> tuple[float, float]:
        """By how many bytes the best trial is too large, and its seconds."""
        return min((trial.sort_key for trial in self.trials), default=(math.inf, math.inf))

    @property
    def _has_choices(self) -> bool:
        return (
            self._fixed_count is None or self.options.recompute != "none" or self._fixed_count > 1
        )

    def _plain_trial(self) -> _Trial | None:
        """The step with only the rewrites that were asked for, unless that plainly cannot fit."""
        function, count = self.function, self._fixed_count or 1
        if count > 1 or self.options.recompute in FIXED_REPLAYS or has_marks(function):
            function = split_in_time(Function(cloned(function.module)), count, 1)
        planner = self._planner(replay(function, setting=self.options.recompute))
        self.least_seconds = planner.model.least_seconds()
        least = planner.model.memory.least_profile(function.devices).max()
        if least > self.limit and self._has_choices:
            return None
        return self._try(_Form(count, function.setting(LOSS_PARTS, 1)), planner)

    def _planner(self, function: Function) -> Planner:
        graph, options = self._graph(function), self.options
        infer_phases(graph)
        if self._folded:
            return FoldedPlanner(self._folded, graph, options, self._prices)
        simulate = partial(simulated_seconds, graph, self._prices)
        return Planner(graph, options, lambda: lowered_peak(graph), self._prices, simulate)

    def _try(self, form: _Form, planner: Planner, replays: Replays | None = None) -> _Trial:
        progress.doing(f"trial {len(self.trials) + 1}, micro-batches: {form.micro_batches}")
        planner.descent.is_optional = self._best is not None
        self.trials.append(_Trial(form, planner, planner.fastest_plan(), replays))
        planner.descent.is_optional = False
        return self.trials[-1]

    @property
    def _best(self) -> _Trial | None:
        """The best trial that fits."""
        fitting = (trial for trial in self.trials if trial.fits)
        return min(fitting, key=lambda trial: trial.plan.seconds, default=None)

    @property
    def _is_done(self) -> bool:
        if self._best is None:
            return False
        return len(self.trials) >= _MOST_TRIALS or deadline.has_passed()

    @cached_property
    def _base(self) -> tuple[Graph, FactorGroups]:
        graph = self._graph(self.function)
        return graph, factor_groups(graph)

    @cached_property
    def _counts(self) -> list[int]:
        """The numbers of micro-batches to choose among, rising."""
        if self._fixed_count:
            return [self._fixed_count]
        rows, devices = batch_size(*self._base), self.function.devices
        if rows < 2 or not self._is_one_piece:
            return [1]
        if not suits_micro_batches(self.function):
            return [1]
        counts = [1]
        for count in micro_batch_counts(*self._base)[1:]:
            size = rows // count
            suits_devices = size % devices == 0 or devices % size == 0 or rows % devices
            if suits_devices and (count >= _LEAST_COUNT_RATIO * counts[-1] or size == devices):
                counts.append(count)
        return counts

    @cached_property
    def _head_size(self) -> tuple[float, int]:
        """What the loss holds on a device for the whole batch, and how many tokens it can part."""
        head = find_head(*self._base) if self._is_one_piece else None
        if head is None:
            return 0, 1
        return _LOGITS_HELD * head.logits_bytes / self.function.devices, head.token_count

    @cached_property
    def _loss_parts(self) -> list[int]:
        """The numbers of parts to choose among, rising. They divide the tokens, if any do."""
        _, tokens = self._head_size
        dividing = [parts for parts in divisors(tokens) if parts <= _MOST_LOSS_PARTS]
        return dividing if len(dividing) > 1 else list(range(1, min(tokens, _MOST_LOSS_PARTS) + 1))

    def _forms(self, count: int) -> list[_Form]:
        """The forms with this many micro-batches, the more promising first."""
        share, options = self._head_size[0] / count / self.limit, self._loss_parts
        parts = next((n for n in options if share / n <= _LOGITS_SHARE), options[-1])
        order = (parts, 1) if share > _LARGE_LOGITS_SHARE else (1, parts)
        return [_Form(count, parts) for parts in dict.fromkeys(order)]

    def _first_count(self) -> int:
        """The position of the fewest micro-batches that need no replay. It stops where each device
        has one example, as a smaller batch must split the ops in more costly ways."""
        graph, rows = self._base[0], batch_size(*self._base)
        sizes = [float(spec.nbytes) for spec in self.function.input_specs]
        state = graph.weights[: graph.first_op] @ sizes / graph.devices
        model = StepCostModel(graph, self._prices, graph.placements)
        activations = model.memory.least_profile(graph.devices).max() - state
        room = _NEARLY_FULL * self.limit - state
        for position, count in enumerate(self._counts[:-1]):
            if activations / count <= room or rows // self._counts[position + 1] < graph.devices:
                return position
        return len(self._counts) - 1

    def _walk(self) -> None:
        """Goes to more and then to fewer micro-batches, for as long as that helps."""
        self._has_walked, self.function = True, Function(cloned(self.function.module))
        infer_phases(Graph(self.function), assume_step=True)
        first, self._reserved = self._first_count(), self._first_reserved or self._guess_reserved()
        start = self._forms(self._counts[first])[0]
        if not any(map(self._may_fit, (start, *self._extreme_forms()))):
            return
        self._explore(start)
        for count in self._counts[first + 1 :]:
            if self._is_done or not self._more_memory_helps():
                break
            if not self._explore(self._forms(count)[0]) and self._best:
                break
        for count in reversed(self._counts[:first]):
            if not self._fewer_trips_help(count):
                break
            if not self._explore(self._forms(count)[0]) and self._best:
                break
        if self._is_done:
            return
        for count in self._near_best_counts() or self._counts[::-1]:
            for form in self._forms(count):
                if form.loss_parts == 1 or self._more_memory_helps():
                    self._explore(form)

    def _near_best_counts(self) -> list[int]:
        """Those of the trials that fit and that another form of the loss may make the best."""
        fitting = sorted((x for x in self.trials if x.fits), key=lambda trial: trial.plan.seconds)
        near = [
            trial
            for trial in fitting
            if trial is fitting[0]
            or (trial.form.loss_parts > 1 and self._could_gain(self._without_parts(trial)))
        ]
        return list(dict.fromkeys(trial.form.micro_batches for trial in near))

    def _without_parts(self, trial: _Trial) -> float:
        """What the trial would take at best with its loss whole."""
        parted, whole = self._prepare(trial.form), self._prepare(trial.form._replace(loss_parts=1))
        if parted is None or whole is None:
            return math.inf
        return trial.plan.seconds - _PARTS_TRAFFIC * (parted.least_seconds - whole.least_seconds)

    def _extreme_forms(self) -> list[_Form]:
        """One of these holds the least: the most loops keep the fewest activations, and without a
        loop no sum of gradients is kept."""
        counts, parts = ((each[0], each[-1]) for each in (self._counts, self._loss_parts))
        return sorted(set(itertools.starmap(_Form, itertools.product(counts, parts))), reverse=True)

    def _may_fit(self, form: _Form) -> bool:
        prepared = self._prepare(form)
        return prepared is None or prepared.replays.everything().peak <= self.limit

    def _more_memory_helps(self) -> bool:
        """Whether the best trial would gain without its replays and with its fastest recipe."""
        if (best := self._best) is None:
            return True
        fastest = min(plan.seconds for plan in (best.plan, *best.planner.starts))
        return self._could_gain(fastest - best.replay_seconds)

    def _fewer_trips_help(self, count: int) -> bool:
        """Whether the best trial would gain, if all that it takes beyond the step's own work
        shrank with the number of micro-batches."""
        if (best := self._best) is None:
            return True
        overhead = best.plan.seconds - best.replay_seconds - self.least_seconds
        return self._could_gain(
            best.plan.seconds - overhead * (1 - count / best.form.micro_batches)
        )

    def _prepare_form(self, form: _Form) -> _Prepared | None:
        try:
            function = split_in_time(Function(cloned(self.function.module)), *form)
            replayed = function
            if has_marks(function) or self.options.recompute in FIXED_REPLAYS:
                replayed = replay(Function(cloned(function.module)), (), self.options.recompute)
            graph = self._graph(replayed)
        except ParcompError:
            if form == (self._fixed_count or 1, 1):
                raise
            return None  # Such as a pin that a smaller batch cannot keep.
        model = StepCostModel(graph, self._prices, graph.placements)
        activations = find_activations(graph) if self.options.recompute == AUTO else []
        search = RecomputeSearch(model, activations)
        return _Prepared(function, graph, model.least_seconds(), search)

    def _guess_reserved(self) -> float:
        """One gathered weight, and its whole gradient."""
        graph = self._base[0]
        weights = (graph.spec(n).nbytes for n, a in enumerate(graph.arguments) if a.role != "data")
        largest = max(weights, default=0) * (1 - 1 / graph.devices)
        return min(2 * largest, _MOST_RESERVED * self.limit)

    def _could_gain(self, seconds: float) -> bool:
        if (best := self._best) is None:
            return True
        is_large = best.planner.graph.weights.sum() >= _LARGE_GRAPH
        gain = _NOTABLE_GAIN_IF_LARGE if is_large else _NOTABLE_GAIN
        return seconds < best.plan.seconds * (1 - gain)

    def _explore(self, form: _Form) -> bool:
        """Makes the trials that are worth making for a form. Returns whether one is the best."""
        if form in self._explored or self._is_done or not (prepared := self._prepare(form)):
            return False
        self._explored.add(form)
        if prepared.replays.everything().peak > self.limit:
            return False
        room = self.limit * (1 - _SAFETY)
        replays: Replays | None = prepared.replays.within(room - self._reserved)
        tried: list[list[int]] = []
        while replays and replays.nodes not in tried and len(tried) < _TRIALS_OF_A_FORM:
            if self._is_done or not self._could_gain(prepared.least_seconds + replays.seconds):
                break
            tried.append(replays.nodes)
            trial = self._trial_with(form, prepared, replays)
            leanest = min(plan.peak_bytes for plan in (trial.plan, *trial.planner.starts))
            self._reserved = max(leanest - replays.peak, 0)
            replays = self._better_replays(prepared, trial, replays)
        return self._best is not None and self._best.form == form

    def _trial_with(self, form: _Form, prepared: _Prepared, replays: Replays) -> _Trial:
        if self._plain and self._plain.form == form and not replays.nodes:
            return self._plain
        return self._try(form, self._planner_with(prepared, replays), replays)

    def _planner_with(self, prepared: _Prepared, replays: Replays) -> Planner:
        names = [prepared.graph.name(node) for node in replays.nodes]
        function = Function(cloned(prepared.function.module))
        return self._planner(replay(function, names, self.options.recompute))

    def _better_replays(self, prepared: _Prepared, trial: _Trial, now: Replays) -> Replays | None:
        """The replays that promise the fastest step, if each of the trial's plans kept its time
        and its memory but for the change in what is replayed."""
        best, promised = None, math.inf
        leanest = prepared.replays.everything()
        for plan in sorted((trial.plan, *trial.planner.starts), key=lambda plan: plan.seconds):
            room = self.limit * (1 - _SAFETY) - (plan.peak_bytes - now.peak)
            at_best = plan.seconds - (now.seconds if room > now.peak else 0)
            if room < leanest.peak or at_best >= promised or not self._could_gain(at_best):
                continue
            replays = prepared.replays.within(room)
            if (seconds := plan.seconds - now.seconds + replays.seconds) < promised:
                best, promised = replays, seconds
        if best is None and self._best is None:
            return leanest
        return best if self._could_gain(promised) else None

    def _leanest_planner(self) -> Planner:
        """Of the form and the replays that hold the least, whatever their time and the limit."""
        usable = filter(None, map(self._prepare, sorted(self._extreme_forms())))
        prepared = min(usable, key=lambda each: each.replays.everything().peak)
        return self._planner_with(prepared, prepared.replays.everything())

    def _with_more_replays(self, trial: _Trial, placed: CandidatePlan | None) -> list[_Trial]:
        """For a trial that measured too large, if other placements could not cheaply save that."""
        limit = trial.planner.descent.memory_limit
        is_cheap = placed and placed.seconds < trial.plan.seconds * (1 + _NOTABLE_GAIN)
        if is_cheap or not trial.replays or not (prepared := self._prepare(trial.form)):
            return []
        replays = prepared.replays.within(trial.replays.peak - (trial.plan.peak_bytes - limit))
        if replays.nodes == trial.replays.nodes:
            return []
        planner = self._planner_with(prepared, replays)
        planner.descent.memory_limit = limit
        return [self._try(trial.form, planner, replays)]

    def _finish_best(self) -> Pricing:
        """The best trial that fits once lowered. If none does, it raises for the leanest plan."""
        ranked = sorted(self.trials, key=lambda trial: trial.sort_key)
        best: tuple[float, Planner, CandidatePlan] | None = None
        # The estimate of the nearest miss may be too high.
        pending, may_retry = ranked[: sum(trial.fits for trial in ranked) + 1], True
        while pending:
            trial = pending.pop(0)
            # A plan that measured too large has been made leaner, and may have lost its lead.
            if best and (not trial.fits or trial.sort_key[1] > best[0] * (1 - _NOTABLE_GAIN)):
                break
            if placed := trial.planner.place_within_limit(trial.plan):
                seconds = trial.planner.step_seconds(placed)
                if best is None or seconds < best[0]:
                    best = seconds, trial.planner, placed
            if may_retry and trial.fits and placed is not trial.plan:
                pending += self._with_more_replays(trial, placed)
                pending.sort(key=lambda trial: trial.sort_key)
                may_retry = False
        if best:
            return self._finish(*best[1:])
        planner = self._leanest_planner()
        return self._finish(planner, planner.place_leanest())

    def _finish(self, planner: Planner, plan: CandidatePlan) -> Pricing:
        if isinstance(planner, FoldedPlanner):
            self.finished_seconds = planner.placed_seconds
        outcome = planner.outcome(plan)
        planner.placed_graph.store()
        return Pricing(planner.placed_graph, outcome, self.model)
