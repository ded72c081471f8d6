"""Decides for each call, with the other ranks, whether a program or the model's code runs."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from parcomp.api.options import asks_for_rewrites
from parcomp.engines.torch.runtime.collectives import raw
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.importers.torch.exporting import first_line
from parcomp.importers.torch.program import RANDOM_KEY
from parcomp.torch.calls import Arguments, Call
from parcomp.torch.eager_calls import EagerCalls
from parcomp.torch.known_traces import MOST_KEPT, Key, KnownTraces
from parcomp.torch.outputs import Names
from parcomp.torch.pieces import held_by, is_stored, layout_of, split_of
from parcomp.torch.planning import Batches, Planner
from parcomp.torch.programs import PlannedModule, PlanSummary
from parcomp.torch.skeleton import taken_apart
from parcomp.torch.snapshot import Snapshot, Unwatched
from parcomp.torch.step import Step, Variant
from parcomp.torch.together import checksums, from_all, number_for, on_first, vote
from parcomp.torch.tracing import Cause, Trace, Tracer, current_place

RUNNER = "_parcomp_runner"
"""The attribute of a sharded model that holds its `Runner`."""

_TO_BE_TRACED, _FALLS_BACK = -1, -2
"""What a rank votes that has no trace's number to give."""
_RECENT_CALLS, _MOST_UNEQUAL = 8, 2
"""If the ranks' shapes differed in more of the recent calls, they now agree only by chance."""
_KEY_RANGE = 1 << 30

_UNEQUAL_INPUTS = (
    "the ranks' inputs differ in their shapes or in values that are no tensors (pad all batches to "
    "one length to have them planned)"
)
_UNEQUAL_MODELS = "the ranks' models differ in their attributes, or another rank cannot be planned"
INSIDE_DDP = (
    "a model that parcomp has sharded cannot be wrapped in DistributedDataParallel; leave the "
    "wrapper out, and see docs/trainers.md for Trainer, Accelerate and Lightning"
)

_agreed_on: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""The parameters that were added after sharding, and have been given rank 0's values."""


class FallbackWarning(ParcompWarning):
    """A call runs as the model's own code on gathered weights, and not as a planned program."""


def cause_of(error: ParcompError, place: str | None) -> Cause:
    reason = error.__cause__
    if isinstance(reason, GuardOnDataDependentSymNode):
        text = "its control flow or a shape depends on the values of a tensor"
    elif isinstance(reason, Exception):
        text = f"torch.export cannot trace it ({first_line(reason)})"
    elif lines := error.message.splitlines()[1:]:
        text = f"no plan can hold {lines[0].strip()}"
    else:
        text = error.message
    return Cause(text, error.place or place)


def _kinds_of(held: Mapping[str, Tensor]) -> Hashable:
    first_names: dict[int, str] = {}
    return tuple(
        (name, first_names.setdefault(id(x), name), split_of(x), x.requires_grad)
        for name, x in held.items()
    )


class Runner(Unwatched):
    """It lives on a sharded model, and takes over its calls."""

    def __init__(self, tracer: Tracer, planner: Planner, outputs: Names | None = None) -> None:
        self.tracer, self.planner, self.outputs = tracer, planner, outputs
        self.model, self.device = tracer.model, tracer.device
        self.plan: PlanSummary | None = None
        """That of the last call."""
        self.counters: dict[str, Tensor] = {}
        """The state that programs have and the model lacks: the random key of `parallelize`."""
        self.loss_scale: float | None = None
        """It is set while the loss of a call is known to go straight into a backward pass."""
        self.is_tracing = False
        self._known = KnownTraces(self.model)
        self._variants: OrderedDict[Hashable, Variant] = OrderedDict()
        self._eager = EagerCalls(planner, self.device)
        self._unequal: deque[bool] = deque(maxlen=_RECENT_CALLS)
        self._warned: set[str] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> Runner:
        """A copy of the model shares the programs, and has traces of its own."""
        memo[id(self)] = twin = copy.copy(self)
        twin.tracer, twin.counters = copy.deepcopy((self.tracer, self.counters), memo)
        twin.model = twin.tracer.model
        twin._known, twin._eager = KnownTraces(twin.model), EagerCalls(self.planner, self.device)
        twin._unequal, twin._warned = self._unequal.copy(), set(self._warned)
        return twin

    @property
    def is_inside(self) -> bool:
        """Whether the model's own code is running, with whole weights."""
        return self.is_tracing or self._eager.is_running

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        self.is_tracing = True
        try:
            yield
        finally:
            self.is_tracing = False

    def trace(self, call: Call) -> Trace:
        """It raises a `ParcompError` if the call cannot be traced."""
        if self.planner.batches is Batches.JOINED:
            call = call.joined(dist.get_world_size())
        with self._tracing():
            return self.tracer.trace(call, self.outputs)

    def trace_or_cause(self, call: Call) -> Trace | Cause:
        try:
            trace = self.trace(call)
        except ParcompError as error:
            return cause_of(error, self.tracer.place)
        return trace.unfaithful or trace

    def adopt(self, call: Call, trace: Trace, planned: PlannedModule) -> None:
        """Keeps the program of the example call, once the model is sharded for it."""
        held = held_by(self.model)
        key = Key(call, _kinds_of(held), self.outputs)
        self._known.add(key, trace)
        variant = self._variant(trace, key, held)
        variant.add(variant.expected, planned)

    def call_of(self, arguments: Arguments) -> tuple[Call, list[Tensor]]:
        """It raises a `ParcompError` if no program could take them."""
        call, tensors = Call.of(arguments, self.device, self.tracer.declared)
        is_empty = tensors and all(x.shape[:1] == (0,) for x in tensors)
        if is_empty and self.planner.batches is Batches.OWN:
            raise ParcompError("its batch is empty")  # A program would give no gradient, not zeros.
        return call, tensors

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_inside:
            return self.tracer.forward(*args, **kwargs)
        held = held_by(self.model)
        added = self._added_parameters(held)
        try:
            call, tensors = self.call_of((args, kwargs))
        except ParcompError as error:
            self._vote(0, _FALLS_BACK, (), added, held)
            return self._fall_back(Cause(error.message, current_place()), (args, kwargs))
        key = Key(call, _kinds_of(held), self.outputs)
        found = self._known.look_up(key)
        own = number_for(call.shared_part), _status(found)
        shapes, status = self._vote(*own, tensors, added, held)
        self._unequal.append(not shapes.is_shared)
        is_missing = status.least == _TO_BE_TRACED
        if not shapes.is_shared or (is_missing and sum(self._unequal) > _MOST_UNEQUAL):
            found = Cause(_UNEQUAL_INPUTS, current_place())
        elif is_missing:
            return self._call_new(key, found, tensors, held, (args, kwargs))
        elif isinstance(found, Trace) and not status.is_shared:
            found = Cause(_UNEQUAL_MODELS)
        if isinstance(found, Trace):
            return self._run(found, key, tensors, held)
        return self._fall_back(found or Cause("another rank cannot be planned"), (args, kwargs))

    def _vote(
        self,
        shapes: int,
        status: int,
        tensors: Sequence[Tensor],
        added: Sequence[Tensor],
        held: Mapping[str, Tensor],
    ) -> Any:
        """It also gives all ranks rank 0's new parameters and changed buffers."""
        batches, buffers = self.planner.batches, self._eager.buffers
        shared = [
            x
            for x in tensors
            if batches is Batches.WHOLE or (batches is Batches.JOINED and not x.ndim)
        ]
        occasion = f"a call of the model{f' with {len(added)} new parameters' * bool(added)}"
        may_differ = batches is Batches.OWN and buffers.may_differ(held)
        *spans, changed, direction, size = vote(
            occasion, (shapes, status, may_differ, *checksums(shared))
        )
        if changed.most:
            buffers.share_all(held)
        if batches is not Batches.OWN and not (
            spans[0].is_shared and direction.is_near and size.is_near
        ):
            what = "batches" if batches is Batches.WHOLE else "shapes or scalars"
            raise ParcompError(
                f"the ranks pass different {what}, where all must pass the same; use "
                "parcomp.torch.auto_shard, which takes each rank's own batch"
            )
        for parameter in added:
            values = parameter.detach().to(self.device, copy=True).contiguous()
            dist.broadcast(raw(values), 0)
            parameter.data.copy_(values)
            _agreed_on[parameter] = True
        return spans

    def _added_parameters(self, held: Mapping[str, Tensor]) -> list[Tensor]:
        """They stay whole. It also refuses a call from inside DDP, which would mix up shards."""
        if (wrapper := DistributedDataParallel._get_active_ddp_module()) is not None:
            own = set(map(id, held.values()))
            if any(id(parameter) in own for parameter in wrapper.parameters()):
                raise ParcompError(INSIDE_DDP)
        plain = (x for x in held.values() if isinstance(x, nn.Parameter) and not is_stored(x))
        return list({id(x): x for x in plain if x not in _agreed_on}.values())

    def _call_new(
        self,
        key: Key,
        found: Trace | Cause | None,
        tensors: Sequence[Tensor],
        held: Mapping[str, Tensor],
        arguments: Arguments,
    ) -> Any:
        """A call that some rank has no trace for."""
        if found is None and isinstance(found := self.trace_or_cause(key.call), Trace):
            self._known.add(key, found)
        verdicts = from_all(found.digest if isinstance(found, Trace) else found)
        if isinstance(found, Trace):
            if len(set(verdicts)) == 1:
                return self._run(found, key, tensors, held)
            differ = Cause(_UNEQUAL_MODELS)
            return self._fall_back(
                next((x for x in verdicts if isinstance(x, Cause)), differ), arguments
            )
        assert found is not None
        # If the model's own code raises an error, the call was wrong and is not to be remembered.
        snapshot = Snapshot(self.model)
        output = self.run_eagerly(arguments)
        self._known.add_failure(key, snapshot, found)
        self.warn(found)
        return output

    def _variant(self, trace: Trace, key: Key, held: Mapping[str, Tensor]) -> Variant:
        number = trace.digest, key.held
        if number not in self._variants:
            stored = {name: layout_of(split_of(held[name])) for name in trace.names if name in held}
            self._variants[number] = Variant(trace, stored, self.planner, self.device)
            if len(self._variants) > MOST_KEPT:
                self._variants.popitem(last=False)
        self._variants.move_to_end(number)
        return self._variants[number]

    def _run(
        self, trace: Trace, key: Key, tensors: Sequence[Tensor], held: Mapping[str, Tensor]
    ) -> Any:
        self._check_indices(trace, tensors, held)
        named = {**held, **trace.constants}
        if RANDOM_KEY in trace.names:
            named[RANDOM_KEY] = self._random_key()
        arguments = [*tensors, *(named[name] for name in trace.names[trace.inputs :])]
        autocast = key.call.autocast

        def eagerly() -> list[Tensor]:
            with torch.autocast(self.device.type, autocast, enabled=autocast is not None):
                cause = Cause("a backward pass with create_graph=True needs its autograd graph")
                output = self._fall_back(cause, key.call.skeleton.filled(tensors))
            results = dict(zip(trace.places, taken_apart(output)[1]))
            return [results[k] for k in range(len(results) - (None in results))]

        step = Step(self._variant(trace, key, held), trace, arguments, eagerly, self.loss_scale)
        self.plan = step.program.planned.plan
        return trace.output_from(step.run())

    def _check_indices(
        self, trace: Trace, tensors: Sequence[Tensor], held: Mapping[str, Tensor]
    ) -> None:
        checks = trace.index_checks
        sources = [tensors[x] if isinstance(x, int) else held[x] for x in checks.sources]
        is_cut = self.planner.batches is Batches.JOINED or any(
            any(split_of(x).axes) for x in sources
        )
        if not is_cut:
            checks.check([x.to(self.device) for x in sources])

    def _random_key(self) -> Tensor:
        """It comes from the host's generator, so that drawing it does not wait for a GPU."""
        if self.planner.batches is Batches.OWN:
            return torch.randint(_KEY_RANGE, (), dtype=torch.int32, device="cpu")
        return self.counter()

    def counter(self) -> Tensor:
        if RANDOM_KEY not in self.counters:
            seed = on_first(torch.initial_seed) * 0x9E3779B1 % _KEY_RANGE
            self.counters[RANDOM_KEY] = torch.tensor(seed, dtype=torch.int32, device=self.device)
        return self.counters[RANDOM_KEY]

    def _fall_back(self, cause: Cause, arguments: Arguments) -> Any:
        self.warn(cause)
        return self.run_eagerly(arguments)

    def run_eagerly(self, arguments: Arguments) -> Any:
        return self._eager.of_model(self.model, self.tracer.forward, arguments)

    def call_part(
        self, part: nn.Module, function: Callable[..., Any], what: str, arguments: Arguments
    ) -> Any:
        """Runs a submodule, or a method such as `generate`, on the gathered weights of `part`."""
        held = held_by(part)
        if not any(isinstance(x, nn.Parameter) for x in held.values()):
            return function(*arguments[0], **arguments[1])  # Such as a loss, which needs no rank.
        added = self._added_parameters(held)
        name = next((name for name, x in self.model.named_modules() if x is part), "")
        what = what.format(name=name)
        vote(f"a call where {what}")
        if added:
            self._vote(0, 0, (), added, {})
        self.warn(Cause(what, current_place()))
        return self._eager.of_model(part, function, arguments)

    def warn(self, cause: Cause) -> None:
        """Once for each cause."""
        self.plan = None
        if cause.text in self._warned:
            return
        self._warned.add(cause.text)
        place = cause.place or self.tracer.place
        message = f"the model runs as its own code on gathered weights, because {cause.text}"
        if asks_for_rewrites(self.planner.options):
            message += "; stages, micro_batches and recompute do not apply to such a call"
        warnings.warn(f"{place}: {message}" if place else message, FallbackWarning, stacklevel=2)


def runner_of(model: nn.Module) -> Runner:
    runner = vars(getattr(model, "_orig_mod", model)).get(RUNNER)  # As `torch.compile` wraps it.
    if runner is None:
        name = type(model).__name__
        raise ParcompError(
            f"this {name} is not sharded; pass the model that auto_shard() was given"
        )
    return runner


def _status(found: Trace | Cause | None) -> int:
    if found is None:
        return _TO_BE_TRACED
    return found.digest if isinstance(found, Trace) else _FALLS_BACK
