"""Traces one call of a model, and finds out whether a program could stand in for its code."""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import inspect
import io
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from xdsl.dialects.builtin import ModuleOp

from parcomp.engines.torch.arrays import to_tensor
from parcomp.engines.torch.runtime.collectives import raw
from parcomp.errors import ParcompError
from parcomp.importers.torch.experts import routing_experts
from parcomp.importers.torch.exporting import custom_gradients, export_with_checkpoints, tracing
from parcomp.importers.torch.program import RANDOM_KEY, convert
from parcomp.importers.torch.sources import frame_location, location_of
from parcomp.ir import weights
from parcomp.ir.function import Function
from parcomp.ir.op import place_of
from parcomp.ir.printer import to_text
from parcomp.passes.simplifying.dce import eliminate_dead_code
from parcomp.passes.stack_ranks import stack_ranks
from parcomp.torch.calls import Call
from parcomp.torch.indices import IndexChecks
from parcomp.torch.outputs import Dropped, Names, loss_in, tensors_named
from parcomp.torch.pieces import held_by, keeping_tables, marks_of, replace_held, split_of
from parcomp.torch.skeleton import SYMBOLS, Skeleton, taken_apart
from parcomp.torch.snapshot import Change, Snapshot, Unwatched
from parcomp.torch.together import number_for

_UNTRACEABLE = (
    (Tensor, "register_hook", "puts a hook on a tensor"),
    (Tensor, "retain_grad", "asks for the gradient of an activation"),
    (torch.autograd, "grad", "takes a gradient itself"),
    (torch.autograd, "backward", "takes a gradient itself"),
    (torch.autograd.graph.saved_tensors_hooks, "__enter__", "puts hooks on saved tensors"),
    (torch.random, "fork_rng", "forks torch's random state"),
    (torch, "manual_seed", "seeds torch's random state"),
)
"""What leaves no sign in an export."""


class Cause(NamedTuple):
    """Why a call cannot run as a planned program."""

    text: str
    place: str | None = None


@dataclass(frozen=True, eq=False)
class Trace:
    """The module's arguments are the call's tensors, then what the model holds, and a random key.
    Its results are the computed outputs, and then the next values of buffers and inputs."""

    module: ModuleOp
    digest: int
    """Equal on all ranks that have traced the same."""
    names: tuple[str, ...]
    inputs: int
    wrt: tuple[str, ...]
    constants: dict[str, Tensor]
    """The arguments that the model's code holds outside its parameters and buffers."""
    copied: tuple[Tensor, ...]
    """The tensors whose values may have gone into those, or into the module itself."""
    index_checks: IndexChecks
    output: Skeleton
    places: tuple[int | None, ...]
    """For each tensor of the output, its result. None if it is dropped."""
    differentiable: tuple[int, ...]
    loss: int | None
    has_outputs_named: bool
    unfaithful: Cause | None
    """What the model's code does that the module would not."""

    @property
    def likely_seeded(self) -> tuple[int, ...]:
        """The results whose gradients a backward pass will probably bring."""
        return (self.loss,) if self.loss in self.differentiable else self.differentiable

    def output_from(self, results: Sequence[Tensor]) -> Any:
        return self.output.filled([Dropped() if k is None else results[k] for k in self.places])


def place_of_code(function: Any) -> str | None:
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return code and f"{code.co_filename}:{code.co_firstlineno}"


def current_place() -> str | None:
    """The innermost line that is running outside PyTorch and parcomp."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
    return place_of(frame_location(frames[::-1]))


class _Traced(nn.Module):
    """What is exported: it has the model's tensors under their names, and takes and gives lists."""

    def __init__(self, model: nn.Module, run: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(model)[table]
        vars(self)["_parcomp_run"] = run

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self._parcomp_run(tensors)  # type: ignore[operator]


class _Recording(Unwatched):
    """One run of the model's code on fake tensors, and what was seen of it."""

    def __init__(self, tracer: Tracer, call: Call, outputs: Names | None) -> None:
        self._tracer, self._call, self._outputs = tracer, call, outputs
        self.causes: list[Cause] = []
        self.changes: list[Change] = []

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        call, model = self._call, self._tracer.model
        args, kwargs = arguments = call.skeleton.filled(tensors)
        before, kinds = Snapshot(model), _kinds_held(model)
        before.watch_random_numbers()
        try:
            with self._watching(), self._refusing(before.iterators), self._mode():
                output = self._tracer.forward(*args, **kwargs)
        finally:
            self.changes = list(before.changes())
            for change in self.changes:
                change.undo()
        if _kinds_held(model) != kinds:
            self.note("it adds or replaces a parameter or a buffer")
        skeleton, after = taken_apart(arguments, by_value=True)
        if skeleton != call.skeleton or any(x is not y for x, y in zip(after, tensors)):
            self.note("it changes an object that it is given, such as a cache")
        return self._results(output)

    def note(self, text: str, place: str | None = None) -> None:
        self.causes.append(Cause(text, place or self._tracer.place))

    @contextlib.contextmanager
    def _mode(self) -> Iterator[None]:
        """Export records these only where they are entered inside it."""
        with contextlib.ExitStack() as stack:
            if not self._call.grad_enabled:
                stack.enter_context(torch.no_grad())
            if self._call.autocast:
                stack.enter_context(torch.autocast(self._tracer.device.type, self._call.autocast))
            yield

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        def noting(function: Callable[..., Any], text: str) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                self.note(f"it {text}", current_place())
                return function(*args, **kwargs)

            return call

        with contextlib.ExitStack() as stack:
            for owner, name, text in _UNTRACEABLE:
                stack.enter_context(
                    mock.patch.object(owner, name, noting(getattr(owner, name), text))
                )
            printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            printed.write = noting(printed.write, "prints")  # type: ignore[method-assign]
            yield

    def _refusing(self, iterators: Sequence[Any]) -> Any:
        """A trace would take an item for good, and nothing could put that back."""
        step = builtins.next

        def checked(iterator: Any, /, *default: Any) -> Any:
            if any(iterator is x for x in iterators):
                raise ParcompError("it takes an item from an iterator", current_place())
            return step(iterator, *default)

        return mock.patch("builtins.next", checked) if iterators else contextlib.nullcontext()

    def _results(self, output: Any) -> list[Tensor]:
        self.output, tensors = taken_apart(output)
        if any(isinstance(x, SYMBOLS) for x in self.output.kept):
            self.note("it returns a Python number that it has read from a tensor")
        if any(map(_closes_over_tensor, self.output.kept)):
            self.note("it returns a function that holds a tensor")
        named = None if self._outputs is None else tensors_named(output, self._outputs)
        self.has_outputs_named = named is not None
        kept = list({id(x): x for x in (tensors if named is None else named)}.values())
        numbers = {id(x): k for k, x in enumerate(kept)}
        self.places = tuple(numbers.get(id(x)) for x in tensors)
        self.loss = numbers.get(id(loss_in(output)))
        trains = self._call.grad_enabled
        self.differentiable = tuple(k for k, x in enumerate(kept) if trains and x.requires_grad)
        for function in custom_gradients(kept):
            place = place_of_code(function.backward)
            self.note(f"{function.__name__} has a backward function of its own", place)
        return kept


@dataclass(frozen=True)
class Tracer:
    model: nn.Module
    forward: Callable[..., Any]
    """Runs the model's own code."""
    device: torch.device
    stacked_ranks: int | None
    """If each rank has a batch of its own, how many such calls the trace is to stand for."""

    @property
    def includes_own_hooks(self) -> bool:
        """Whether `forward` runs the hooks of the model itself, beside those of its submodules."""
        return self.forward is self.model

    @property
    def own_forward(self) -> Callable[..., Any]:
        return self.model.forward if self.includes_own_hooks else self.forward

    @functools.cached_property
    def declared(self) -> frozenset[str]:
        """The parameters that the model's `forward` names."""
        try:
            return frozenset(inspect.signature(self.own_forward).parameters)
        except (TypeError, ValueError):
            return frozenset()

    @property
    def place(self) -> str | None:
        function = self.own_forward
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        return place_of_code(function)

    def trace(self, call: Call, outputs: Names | None = None) -> Trace:
        """The model is left as it was, unless it only set itself up, as many do when first called.

        That is so if it keeps no tensor, and a second call does the same and changes nothing more.
        """
        first, changes = self._trace_once(call, outputs)
        if not changes:
            return first
        if not first.unfaithful and not any(_holds_tensor(change.value) for change in changes):
            with contextlib.ExitStack() as undoing:
                for change in changes:
                    change.redo()
                    undoing.callback(change.undo)
                second, further = self._trace_once(call, outputs)
                if not further and second.digest == first.digest:
                    undoing.pop_all()
                    return second
                changes = further or changes
        cause = Cause(f"it has a side effect on {changes[0].what}", self.place)
        return replace(first, unfaithful=first.unfaithful or cause)

    def _trace_once(self, call: Call, outputs: Names | None) -> tuple[Trace, list[Change]]:
        recording, held = _Recording(self, call, outputs), held_by(self.model)
        before, index_checks = Snapshot(self.model), IndexChecks()
        reachable = before.tensors
        for hook in self._backward_hooks() if call.grad_enabled else ():
            recording.note("a module has a backward hook", place_of_code(hook))
        with _apart_from_caller(self.device), _restoring(before), tracing(), self._stand_ins(held):
            tensors = [
                torch.zeros(shape, dtype=dtype, device=self.device, requires_grad=flag)
                for (shape, dtype), flag in zip(call.tensors, call.requires_grad)
            ]
            traced = _Traced(self.model, recording.run)
            with routing_experts():
                program, unhonoured = export_with_checkpoints(traced, tuple(tensors), {})
            for cause in _effects_in(program):
                recording.note(*cause)
            module = convert(program, complete=index_checks.find, takes_opaque=True).module
        for what in sorted(unhonoured):
            recording.note(f"a checkpoint has {what}")
        names = _name_inputs(Function(module), call.names(self.own_forward))
        inputs, values = len(tensors), weights.attached(module)
        others = [name for name in names[inputs:] if name not in held and name != RANDOM_KEY]
        for name in others:
            if name not in values:
                raise ParcompError(f"the tensor {name} has no values; register it as a buffer")
        constants = {name: to_tensor(values[name]()).to(self.device, copy=True) for name in others}
        weights.attach(module, {})
        flags = {name: x.requires_grad for name, x in held.items()}
        flags |= dict(zip(names, call.requires_grad))
        for name in (names[r.updates] for r in Function(module).results if r.updates is not None):
            if name in constants or flags.get(name) or isinstance(held.get(name), nn.Parameter):
                recording.note(f"it changes {name} in place")
        read = [x for x in program.constants.values() if isinstance(x, Tensor)]
        storages = set(map(_storage_of, read))
        copied = tuple(x for x in reachable if _storage_of(x) in storages)
        if any(x.requires_grad or isinstance(x, nn.Parameter) for x in (*read, *copied)):
            recording.note("it reads a parameter that none of its submodules holds")

        if self.stacked_ranks:
            _drop_next_key(Function(module))
            stack_ranks(Function(module), {*names[:inputs], RANDOM_KEY}, self.stacked_ranks)
        wrt = tuple(name for name in names if recording.differentiable and flags.get(name))
        # A program takes each constant for the same on all ranks.
        contents = [hashlib.blake2b(raw(x.cpu()).numpy().data).digest() for x in constants.values()]
        trace = Trace(
            module,
            number_for(to_text(module), wrt, contents),
            names,
            inputs,
            wrt,
            constants,
            (*copied, *filter(_is_number, reachable)),
            index_checks,
            recording.output,
            recording.places,
            recording.differentiable if wrt else (),
            recording.loss,
            recording.has_outputs_named,
            next(iter(recording.causes), None),
        )
        return trace, recording.changes

    def _backward_hooks(self) -> Iterator[Any]:
        everywhere = nn.modules.module
        yield from everywhere._global_backward_hooks.values()
        yield from everywhere._global_backward_pre_hooks.values()
        for part in self.model.modules():
            if part is not self.model or self.includes_own_hooks:
                yield from (*part._backward_hooks.values(), *part._backward_pre_hooks.values())

    @contextlib.contextmanager
    def _stand_ins(self, held: dict[str, Tensor]) -> Iterator[None]:
        """Whole tensors on the real device, so that its autocast acts. A weight takes no memory."""
        stand_ins: dict[int, Tensor] = {}
        for tensor in held.values():
            if id(tensor) in stand_ins:
                continue
            shape, dtype, _ = split_of(tensor)
            if isinstance(tensor, nn.Parameter):
                element = torch.zeros((), dtype=dtype, device=self.device)
                new: Tensor = nn.Parameter(element.expand(shape), tensor.requires_grad)
                vars(new).update(marks_of(tensor))
            else:
                new = torch.empty(shape, dtype=dtype, device=self.device)
            stand_ins[id(tensor)] = new
        with keeping_tables(self.model):
            replace_held(self.model, stand_ins)
            yield


@contextlib.contextmanager
def _apart_from_caller(device: torch.device) -> Iterator[None]:
    """Its hooks and modes, such as those of a checkpoint around the model, must see no trace."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_disable_current_modes())
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
        yield


def _is_number(x: Tensor) -> bool:
    """Export computes with the real value of such a tensor, and leaves no sign of that."""
    is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_meta
    return is_plain and x.numel() == 1 and not x.requires_grad


@contextlib.contextmanager
def _restoring(snapshot: Snapshot) -> Iterator[None]:
    """Undoes what a trace leaves behind where the snapshot's `changes` do not see it."""
    numbers = [(x, x.clone()) for x in snapshot.tensors if _is_number(x)]
    misses = [cache.cache_info().misses for cache in snapshot.caches]
    try:
        yield
    finally:
        for x, old in numbers:
            if not torch.equal(x, old):
                x.data.copy_(old)
        for cache, count in zip(snapshot.caches, misses):
            if cache.cache_info().misses != count:
                cache.cache_clear()  # It may hold fake tensors.


def _closes_over_tensor(function: Any) -> bool:
    if not inspect.isfunction(function):
        return False
    try:
        return _holds_tensor([cell.cell_contents for cell in function.__closure__ or ()])
    except ValueError:  # A cell is empty.
        return True


def _storage_of(x: Tensor) -> int:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return x.untyped_storage()._cdata if is_dense else id(x)


def _effects_in(program: ExportedProgram) -> Iterator[Cause]:
    """A plan may move, repeat or drop an operator, which these do not bear."""
    graphs = (x.graph for x in program.graph_module.modules() if isinstance(x, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        op, place = node.target, place_of(location_of(node))
        if node.kwargs.get("generator") is not None:
            yield Cause("it draws from a torch.Generator of its own", place)
        if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("aten", "profiler"):
            continue
        if "c10d" in op.namespace:
            yield Cause("it communicates with other ranks itself", place)
        elif not op._schema.returns and not op._schema.is_mutable:
            yield Cause(f"it calls {op} for its side effect", place)


def _kinds_held(model: nn.Module) -> dict[str, Any]:
    """A buffer may be given a new tensor like its old one, which a program can do too."""
    return {
        name: id(x) if isinstance(x, nn.Parameter) else (x.shape, x.dtype)
        for name, x in held_by(model).items()
    }


def _holds_tensor(value: Any) -> bool:
    try:
        return bool(taken_apart(value)[1])
    except Exception:
        return any(isinstance(x, Tensor) for x in pytree.tree_leaves(value))


def _name_inputs(function: Function, wanted: Sequence[str]) -> tuple[str, ...]:
    """Names the first arguments, and gives the names of all."""
    arguments = list(function.arguments)
    taken = {argument.name for argument in arguments[len(wanted) :]}
    taken |= {op.label for op in function.ops}
    for position, name in enumerate(wanted):
        while name in taken:
            name += "_"
        taken.add(name)
        arguments[position] = replace(arguments[position], name=name)
    function.annotate(arguments, function.results)
    return tuple(argument.name for argument in arguments)


def _drop_next_key(function: Function) -> None:
    """Each call draws its key from torch's random state instead."""
    ends = zip(function.outputs, function.results)
    names = [argument.name for argument in function.arguments]
    kept = [(x, r) for x, r in ends if r.updates is None or names[r.updates] != RANDOM_KEY]
    if len(kept) < len(function.results):
        outputs, results = zip(*kept)
        function.replace(function.reopen(), outputs, None, results)
        eliminate_dead_code(Function(function.module))
