"""`auto_shard`: a model that is changed in place, and then means what DDP means."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parcomp.api.options import AUTO, Options
from parcomp.engines.torch.runtime.mesh import Split, join_job, piece_shape
from parcomp.errors import ParcompError
from parcomp.importers.torch.exporting import call_arguments
from parcomp.sharding.layout import Axis, Layout, grid
from parcomp.support.files import StrPath
from parcomp.torch import guards
from parcomp.torch.calls import Arguments
from parcomp.torch.first_values import Initializer, fill
from parcomp.torch.job import settled_options
from parcomp.torch.outputs import LOSS, Names, loss_in
from parcomp.torch.pieces import (
    held_by,
    is_stored,
    marks_of,
    replace_held,
    split_for,
    trimmed,
)
from parcomp.torch.placements import placements_of, storable
from parcomp.torch.planning import Batches, Planner
from parcomp.torch.programs import PlannedModule, PlanSummary
from parcomp.torch.runner import INSIDE_DDP, RUNNER, Runner, runner_of
from parcomp.torch.snapshot import Unwatched
from parcomp.torch.state_dicts import cut_wholes, saving_whole
from parcomp.torch.together import from_all, on_all, on_first, require_same, vote_group
from parcomp.torch.tracing import Cause, Trace, Tracer

Model = TypeVar("Model", bound=nn.Module)


def auto_shard(
    model: Model,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    outputs: Sequence[str | int] | None = None,
    weights: StrPath | None = None,
    init: Initializer | None = None,
    options: Options | None = None,
    **overrides: Any,
) -> Model:
    """Shards `model` in place, and returns it. All ranks must call it, before making an optimizer.

    As under DDP, each rank passes its own batch and gets its own outputs, and gradients are the
    ranks' mean. The parameters become DTensors. The example is one rank's call; without one,
    parameters are stored as FSDP would, and the first call is planned.

    `outputs` names the parts of the output that are read, such as `["loss"]`. The parameters
    start from the checkpoint `weights`, or else from rank 0's values. `init(submodule)` fills
    tensors on the meta device. Other keywords are fields of `parcomp.Options`, where `optimizer`
    says whose state the plan has room for: by default AdamW's.
    """
    if isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):  # It is compiled.
        keywords: Any = {"outputs": outputs, "weights": weights, "init": init, "options": options}
        auto_shard(inner, example_inputs, example_kwargs, **keywords, **overrides)
        return model
    device = join_job()
    given = on_all(lambda: _checked(model, (options or Options()).replace(**overrides), outputs))
    settled = settled_options(given, device, allowed=("optimizer",))
    parameters = {n: x for n, x in held_by(model).items() if isinstance(x, nn.Parameter)}
    kinds = [(name, x.shape, x.dtype, x.requires_grad) for name, x in held_by(model).items()]
    require_same((kinds, weights is None), "the model's tensors, or whether they load weights")
    vote_group()

    own_forward = vars(model).get("forward") or types.MethodType(type(model).forward, model)
    tracer = Tracer(model, own_forward, device, stacked_ranks=dist.get_world_size())
    runner, names = Runner(tracer, Planner(settled, Batches.OWN)), _names(outputs)
    arguments = call_arguments(example_inputs, example_kwargs)
    runner.outputs = names or ((LOSS,) if _interleaves_passes(settled) else None)
    try:
        call, found, planned, layouts = _planned_example(runner, arguments, names, parameters)
    except ParcompError:
        if runner.outputs or not settled.plan:
            raise
        runner.outputs = (LOSS,)  # The plan file may be one that was made for `forward_backward`.
        call, found, planned, layouts = _planned_example(runner, arguments, names, parameters)
    is_shared = len(set(from_all(found.digest if isinstance(found, Trace) else None))) == 1

    with torch.inference_mode(False):
        _shard(model, layouts, device, weights, init)
    _take_over(model, runner)
    if planned and is_shared:
        runner.adopt(call, found, planned)
    if isinstance(found, Cause):
        runner.warn(found)
    runner.plan, runner.outputs = planned.plan if planned else None, names
    guards.install()
    return model


def plan_of(model: nn.Module) -> PlanSummary | None:
    """The plan of the last call, or at first that of the example. None if that call fell back."""
    return runner_of(model).plan


def forward_backward(model: nn.Module, *args: Any, loss_scale: Any = 1.0, **kwargs: Any) -> Tensor:
    """Calls the model, adds the gradients of its loss to `.grad`, and returns this rank's loss.

    The loss is the output itself, its part `loss`, or its first part. No other output is computed,
    and a plan with micro-batches or stages runs both passes at once. `loss_scale` multiplies the
    gradients, as for accumulation, and not the returned loss.
    """
    runner, scale = runner_of(model), float(loss_scale)
    earlier, runner.outputs, runner.loss_scale = runner.outputs, (LOSS,), scale
    try:
        with torch.enable_grad():
            loss = loss_in(model(*args, **kwargs))
    finally:
        runner.outputs, runner.loss_scale = earlier, None
    if loss is None:
        raise ParcompError(
            "forward_backward found no loss in what the model returns; return a float scalar, "
            "alone, first or under the name loss (models of transformers need labels for that)"
        )
    loss.backward(torch.full_like(loss, scale))
    return loss.detach()


def _checked(model: nn.Module, options: Options, outputs: Any) -> Options:
    if not isinstance(model, nn.Module):
        raise ParcompError(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    for name, x in held_by(model).items():
        if is_stored(x):
            raise ParcompError(f"{name} is sharded already; shard a model once, and as a whole")
        if nn.parameter.is_lazy(x):
            raise ParcompError(f"{name} has no shape yet; call the model once before auto_shard()")
        if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided:
            cause = f"{name} is a {type(x).__name__} that is no plain dense tensor"
            raise ParcompError(f"{cause}; convert it before auto_shard()")
    if options.cost_model == "classic":
        raise ParcompError("the classic cost model cannot plan a whole job; leave cost_model out")
    _names(outputs)
    for name in ("stop_after", "start_after"):
        if getattr(options, name):
            raise ParcompError(f"auto_shard() runs all passes; leave {name} out")
    # The gradients are the ranks' mean as it is, and must not be divided again.
    return options.replace(optimizer=options.optimizer or "adamw", gradients_mean=None)


def _names(outputs: Any) -> Names | None:
    if outputs is None:
        return None
    names = (outputs,) if isinstance(outputs, str | int) else outputs
    if not isinstance(names, Sequence) or not names or {*map(type, names)} - {str, int}:
        raise ParcompError(f'outputs must list names or positions, as in ["loss"], not {outputs!r}')
    return tuple(names)


def _traced_example(runner: Runner, arguments: Any, names: Names | None) -> tuple[Any, Any]:
    try:
        call, _ = runner.call_of(arguments)
    except ParcompError as error:
        return None, Cause(error.message)
    found = runner.trace_or_cause(call)
    if names and isinstance(found, Trace) and not found.has_outputs_named:
        raise ParcompError(f"the example's output lacks a part of {list(names)}; fix outputs")
    return call, found


def _interleaves_passes(options: Options) -> bool:
    """Such a plan is for `forward_backward`, which computes only the loss."""
    recipe = options.recipe
    if recipe and (recipe.stages > 1 or recipe.micro_batch):
        return True
    return options.stages != 1 or options.micro_batches not in (AUTO, 1)


def _planned_example(
    runner: Runner, arguments: Arguments, names: Names | None, parameters: Mapping[str, Tensor]
) -> tuple[Any, Any, PlannedModule | None, dict[str, Layout]]:
    """Its call, its trace or why it has none, its program, and how parameters are to be stored."""
    call: Any = None
    found: Any = None
    if any(arguments):
        with torch.inference_mode(False), torch.enable_grad():
            call, found = on_all(lambda: _traced_example(runner, arguments, names))
    if not from_all(isinstance(found, Trace))[0]:
        return call, found, None, _without_plan(parameters, runner.planner.options)
    return call, found, *on_first(lambda: runner.planner.first_program(found, parameters))


def _without_plan(parameters: Mapping[str, Tensor], options: Options) -> dict[str, Layout]:
    """By rows, as under FSDP, unless the options say otherwise."""
    world, recipe = dist.get_world_size(), options.recipe
    shapes = {name: tuple(x.shape) for name, x in parameters.items()}
    layouts = {name: Layout.whole(len(shape)) for name, shape in shapes.items()}
    is_copied = recipe and not recipe.zero and recipe.on(world).replicas == world
    if options.mode != "data-parallel" and not is_copied:
        layouts = storable(layouts, shapes, world, Axis(world, 1))
    for name in options.pins.keys() & shapes.keys():
        counts = options.pins[name]
        is_valid = isinstance(counts, tuple) and all(type(n) is int and n > 0 for n in counts)
        if not is_valid or len(counts) != len(shapes[name]) or world % math.prod(counts):
            raise ParcompError(
                f"{name} cannot be split as {counts} on {world} ranks; give a count for each dim"
            )
        pinned = Layout(grid(counts))
        layouts |= {alias: pinned for alias, x in parameters.items() if x is parameters[name]}
    return storable(layouts, shapes, world, Axis(1, 1))


def _shard(
    model: nn.Module,
    layouts: Mapping[str, Layout],
    device: torch.device,
    weights: StrPath | None,
    init: Initializer | None,
) -> None:
    """Replaces each parameter by a DTensor, and each buffer by one on the device."""
    olds = held_by(model)
    tied = {id(olds[name]): layout for name, layout in layouts.items()}
    parameters = {name: x for name, x in olds.items() if isinstance(x, nn.Parameter)}
    layouts = {name: tied.get(id(x), Layout.whole(x.ndim)) for name, x in parameters.items()}
    placed = placements_of(layouts, {n: tuple(x.shape) for n, x in parameters.items()}, device.type)
    news: dict[int, Tensor] = {}
    for name, old in olds.items():
        if id(old) in news:
            continue
        if name in parameters:
            local = _empty_piece(split_for(layouts[name], old), device)
            stride = torch.empty(old.shape, device="meta").stride()
            sharded = DTensor.from_local(local, *placed[name], shape=old.shape, stride=stride)
            news[id(old)] = nn.Parameter(sharded, old.requires_grad)
        else:
            news[id(old)] = torch.zeros(old.shape, dtype=old.dtype, device=device)
        vars(news[id(old)]).update(marks_of(old))
    fill(model, {name: news[id(old)] for name, old in olds.items()}, weights, init, strict=True)
    replace_held(model, news)
    _move_other_tensors(model, device)
    for old in {id(x): x for x in parameters.values()}.values():
        _hand_over(old, news[id(old)])


def _empty_piece(split: Split, device: torch.device) -> Tensor:
    shape = trimmed(torch.empty(piece_shape(split), device="meta"), split).shape
    return torch.zeros(shape, dtype=split.dtype, device=device)


def _move_other_tensors(model: nn.Module, device: torch.device) -> None:
    """The model need not have been on the device, so its constants follow its weights there."""
    for part in model.modules():
        for name, x in vars(part).items():
            if type(x) is Tensor and x.ndim and not x.requires_grad:
                vars(part)[name] = x.to(device)


def _hand_over(old: Tensor, new: Tensor) -> None:
    """The tables of hooks themselves move, so that their handles still remove them."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(old, table):
            setattr(new, table, hooks)
    old.grad, old.data = None, old.new_empty(0)
    old.__class__ = _Replaced


class _Replaced(nn.Parameter):
    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ParcompError(
            "this parameter was replaced by auto_shard(); make the optimizer, and take any other "
            "reference to a parameter, after that call"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a parameter that auto_shard() has replaced>"


class _OnGatheredWeights(Unwatched):
    """Stands on a module for one of its methods, which needs whole weights."""

    def __init__(self, runner: Runner, part: nn.Module, method: str, what: str) -> None:
        self._runner, self._part, self._what = runner, part, what
        self._function = getattr(part, method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._runner.is_inside:
            return self._function(*args, **kwargs)
        return self._call_alone(args, kwargs)

    @torch.compiler.disable
    def _call_alone(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._runner.call_part(self._part, self._function, self._what, (args, kwargs))


class _SavingWhole(Unwatched):
    """Stands on a submodule for its `save_pretrained`."""

    def __init__(self, part: Any) -> None:
        self._part, self._save = part, saving_whole(type(part).save_pretrained)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._save(self._part, *args, **kwargs)


class _RefusingDDP(Unwatched):
    """DDP's constructor lists this attribute of a module before it touches the parameters."""

    def __iter__(self) -> NoReturn:
        raise ParcompError(INSIDE_DDP)


def _take_over(model: nn.Module, runner: Runner) -> None:
    for part in model.modules():
        if part is not model:
            alone = "its submodule {name} is called alone"
            vars(part)["_call_impl"] = _OnGatheredWeights(runner, part, "_call_impl", alone)
            if hasattr(type(part), "save_pretrained"):
                vars(part)["save_pretrained"] = _SavingWhole(part)
        if part._parameters:
            part.register_load_state_dict_pre_hook(cut_wholes)
        if callable(getattr(type(part), "generate", None)):
            what = "generate() is a loop of its own"
            vars(part)["generate"] = _OnGatheredWeights(runner, part, "generate", what)
    vars(model).pop("forward", None)
    vars(model).update({RUNNER: runner, "_ddp_params_and_buffers_to_ignore": _RefusingDDP()})
    base: type = type(model)
    model.__class__ = _sharded_class(base)


@functools.cache
def _sharded_class(base: type, is_inner: bool = False) -> type:
    """It takes over `forward` and not `__call__`, in which trainers may still enter autocast.

    Scripts for DDP reach their model as `model.module`. That gives an inner object with the very
    same attributes. It has no `module` in turn, since libraries unwrap until they find none.
    """

    @functools.wraps(base.forward)  # type: ignore[attr-defined]
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, args, kwargs)

    def get_missing(self: nn.Module, name: str) -> Any:
        try:
            return base.__getattr__(self, name)  # type: ignore[attr-defined]
        except AttributeError:
            if name != "module" or RUNNER not in vars(self):
                raise
        inner: Any = object.__new__(_sharded_class(base, is_inner=True))
        object.__setattr__(inner, "__dict__", vars(self))
        return inner

    members: dict[str, Any] = {"forward": forward, "no_sync": _no_sync}
    members |= {"__deepcopy__": _copy_of_inner} if is_inner else {"__getattr__": get_missing}
    if hasattr(base, "save_pretrained"):
        members["save_pretrained"] = saving_whole(base.save_pretrained)
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base)(base.__name__, (base,), members)


def _copy_of_inner(self: nn.Module, memo: dict[int, Any]) -> Any:
    return copy.deepcopy(runner_of(self).model, memo).module


@torch.compiler.disable
def _run(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return vars(model)[RUNNER](args, kwargs)


@contextlib.contextmanager
def _no_sync(self: nn.Module) -> Iterator[None]:
    """Accumulating inside it gives what DDP gives. Gradients are still reduced in each backward
    pass, since whole ones would take memory that the plan has no room for."""
    yield
