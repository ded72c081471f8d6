"""The module that `parallelize` gives."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcomp.api.options import Options
from parcomp.engines.torch.runtime.mesh import Split, piece_shape, shard, unshard
from parcomp.errors import ParcompError
from parcomp.importers.torch.program import RANDOM_KEY
from parcomp.sharding.layout import Layout
from parcomp.torch import guards
from parcomp.torch.calls import Call, Example
from parcomp.torch.pieces import SPLIT_MARK, held_by, marks_of, replace_held, split_for
from parcomp.torch.placements import Placed, placements_of
from parcomp.torch.planning import Batches, Planner
from parcomp.torch.programs import PlanSummary
from parcomp.torch.runner import RUNNER, Runner
from parcomp.torch.snapshot import Unwatched
from parcomp.torch.together import on_all, on_first, require_same, vote_group
from parcomp.torch.tracing import Tracer

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SAVED_BY = "parcomp_saved_by"
"""In the metadata of a state dict: the rank whose shards it holds, and the number of ranks."""


def _copy_on_meta(module: nn.Module) -> nn.Module:
    """Tied tensors stay tied, and a hook that is an outside object's method stays that object's."""
    made: dict[int, Any] = {}
    for old in held_by(module).values():
        new = old.detach().to("meta")
        is_parameter = isinstance(old, nn.Parameter)
        made[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
        vars(made[id(old)]).update(marks_of(old))
    for part in module.modules():
        for hook in (hook for table in _HOOKS for hook in vars(part)[table].values()):
            owner = getattr(hook, "__self__", hook)
            if not isinstance(owner, nn.Module) and not type(owner).__module__.startswith("torch."):
                made[id(hook)] = hook
    return copy.deepcopy(module, made)


class ParallelModule(nn.Module):
    """A model of which this rank holds only its shards, under the model's own names.

    Every rank must make the same calls in the same order. A call in a new mode, such as the first
    after `eval()`, gets its program then, with the shards where they are.
    """

    def __init__(
        self,
        module: nn.Module,
        example: tuple[tuple[Any, ...], dict[str, Any]],
        options: Options,
        local_batch: bool,
        device: torch.device,
    ) -> None:
        super().__init__()
        self._device, self._examples = device, [Example.of(*example)]
        vote_group()
        inner = on_all(lambda: _copy_on_meta(module))
        planner = Planner(options, Batches.JOINED if local_batch else Batches.WHOLE)
        vars(self)[RUNNER] = runner = Runner(Tracer(inner, inner, device, None), planner)
        with torch.inference_mode(False):
            call, _ = on_all(lambda: Call.of(example, device, runner.tracer.declared))
            trace = on_all(lambda: runner.trace(call))
        require_same((trace.digest, local_batch), "the model, its mode or the shapes of its inputs")
        self._first, layouts = on_first(lambda: planner.first_program(trace, ()))

        wholes = held_by(module)
        tied = {id(x): layouts[name] for name, x in wholes.items() if name in layouts}
        self._layouts = {n: tied.get(id(x), Layout.whole(x.ndim)) for n, x in wholes.items()}
        self._splits = {name: split_for(self._layouts[name], x) for name, x in wholes.items()}
        shards = {id(x): self._new_shard(name, wholes[name]) for name, x in held_by(inner).items()}
        replace_held(inner, shards)
        self._adopt(inner)
        if RANDOM_KEY in trace.names:
            runner.counter()
        if trace.unfaithful:
            runner.warn(trace.unfaithful)
        else:
            runner.adopt(call, trace, self._first)
        guards.install()
        guards.watch(self, module)

    def _new_shard(self, name: str, whole: Tensor) -> Tensor:
        split = self._splits[name]
        new = torch.zeros(piece_shape(split), dtype=whole.dtype, device=self._device)
        if isinstance(whole, nn.Parameter):
            new = nn.Parameter(new, whole.requires_grad)
        for hook in (whole._backward_hooks or {}).values():
            new.register_hook(functools.partial(_on_whole_gradient, hook, split))
        for hook in (whole._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
        vars(new).update(marks_of(whole), **{SPLIT_MARK: split})
        return new

    def _adopt(self, inner: nn.Module) -> None:
        """The two share their tensors and submodules."""
        vars(self).update({table: vars(inner)[table] for table in _TABLES})
        self.training = inner.training
        for part in list(inner.modules())[1:]:
            vars(part)["_call_impl"] = _OnlyInside(self._runner, part)
        self.register_state_dict_post_hook(_note_rank)
        self.register_load_state_dict_pre_hook(ParallelModule._cut_wholes)

    @property
    def _runner(self) -> Runner:
        return vars(self)[RUNNER]

    def __setattr__(self, name: str, value: Any) -> None:
        """The model's code reads its attributes on the inner copy."""
        super().__setattr__(name, value)
        if RUNNER in vars(self) and name in vars(self) and hasattr(self._runner.model, name):
            setattr(self._runner.model, name, value)

    @property
    def plan(self) -> PlanSummary:
        """That of the example call, forward and backward."""
        return self._first.plan

    @property
    def source(self) -> str:
        """The Python code that runs the example call, forward and backward."""
        return self._first.source

    def also_accept(self, *args: Any, **kwargs: Any) -> None:
        """Lets in calls like this one too, such as a smaller last batch."""
        self._examples.append(Example.of(args, kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (call := Example.of(args, kwargs)) not in self._examples:
            raise self._examples[0].refusal(call)
        held = held_by(self)
        for name, split in self._splits.items():
            tensor, wanted = held.get(name), (piece_shape(split), split.dtype, self._device)
            if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != wanted:
                raise ParcompError(f"{name} has changed its type; do that before parallelize()")
            vars(tensor)[SPLIT_MARK] = split  # A copied or newly assigned tensor lacks it.
        return self._runner(args, kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` for the whole model's gradient. Gives its norm."""
        if not norm_type > 0:
            raise ParcompError(f"norm_type must be positive or inf, not {norm_type}")
        named = [(name, p) for name, p in self.named_parameters() if p.grad is not None]
        gradients: Any = [(p.grad, self._splits[name]) for name, p in named]
        total = guards.norm_of_shards(gradients, norm_type, self._device)
        nn.utils.clip_grads_with_norm_([p for _, p in named], max_norm, total)
        return total

    def placements(self) -> dict[str, Placed]:
        """For each parameter, the DeviceMesh and the DTensor placements that cut it as here."""
        layouts = {name: self._layouts[name] for name, _ in self.named_parameters()}
        shapes = {name: self._splits[name].shape for name in layouts}
        return placements_of(layouts, shapes, self._device.type)

    def whole(self, name: str, piece: Tensor) -> Tensor:
        """Joins the ranks' pieces of something cut like `name`, such as its gradient."""
        return unshard(piece.detach(), self._splits[name])

    def full_state_dict(self) -> dict[str, Tensor]:
        """The state dict of the original model, on the CPU of every rank."""
        pieces = ((name, x) for name, x in self.state_dict().items() if name in self._splits)
        return {name: self.whole(name, x).to("cpu", copy=True) for name, x in pieces}

    def _cut_wholes(self, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
        """Lets `load_state_dict` take the original model's too, and refuses another rank's."""
        saved_by = tuple(metadata.get(_SAVED_BY, _this_rank()))
        for name, split in self._splits.items():
            given: Any = state.get(prefix + name)
            if getattr(given, "shape", None) == split.shape:
                state[prefix + name] = shard(given, split, dist.get_rank())
            elif given is not None and any(split.axes) and saved_by != _this_rank():
                raise ParcompError(
                    f"the state dict holds only the shard of {name} that rank {saved_by[0]} of "
                    f"{saved_by[1]} had; save with parcomp.torch.save, or save full_state_dict()"
                )


def _this_rank() -> tuple[int, int]:
    return dist.get_rank(), dist.get_world_size()


def _note_rank(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_SAVED_BY] = _this_rank()


def _on_whole_gradient(hook: Callable[..., Any], split: Split, piece: Tensor | None) -> Any:
    """A hook from before sharding may look at the gradient as a whole."""
    if piece is None:
        return None
    changed = hook(whole := unshard(piece, split))
    return shard(whole if changed is None else changed, split, dist.get_rank()).contiguous()


class _OnlyInside(Unwatched):
    """Stands for the call of a submodule."""

    def __init__(self, runner: Runner, part: nn.Module) -> None:
        self._runner, self._part = runner, part

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(self._part)
        if not self._runner.is_inside:
            raise ParcompError(f"this {kind.__name__} holds only shards; call the whole model")
        return kind._call_impl(self._part, *args, **kwargs)
