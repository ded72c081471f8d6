"""The module that `parallelize` gives."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parcomp.api.options import Options
from parcomp.engines.torch.arrays import to_tensor
from parcomp.engines.torch.runtime.mesh import Split, piece_shape, shard, unshard
from parcomp.engines.torch.spelling import axes_text
from parcomp.errors import ParcompError
from parcomp.importers.torch import import_program
from parcomp.importers.torch.program import ImportedProgram
from parcomp.ir import weights
from parcomp.ir.function import Function
from parcomp.ir.printer import to_text
from parcomp.passes.settings import resolve
from parcomp.sharding.layout import Layout, count
from parcomp.torch import planning
from parcomp.torch.calls import Call
from parcomp.torch.placements import Placed, placements_of
from parcomp.torch.step import RankProgram
from parcomp.torch.together import on_all, on_first, require_same


def held_by(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, with tied ones under each of their names."""
    # Every step asks, so it walks the modules only once.
    parts = list(module.named_modules(remove_duplicate=False))
    return {
        f"{prefix}.{name}" if prefix else name: tensor
        for table in ("_parameters", "_buffers")
        for prefix, part in parts
        for name, tensor in getattr(part, table).items()
        if tensor is not None
    }


def copy_with(module: nn.Module, make: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """A copy that holds `make(name, tensor)` for each tensor. Tied ones stay tied."""
    made: dict[int, Any] = {}
    for name, old in held_by(module).items():
        if id(old) not in made:
            new = make(name, old)
            is_parameter = isinstance(old, nn.Parameter)
            made[id(old)] = nn.Parameter(new, old.requires_grad) if is_parameter else new
    return copy.deepcopy(module, made)


@dataclass(frozen=True)
class _Variant:
    """The program for one kind of call, in one mode."""

    step: RankProgram
    imported: ImportedProgram
    constants: dict[str, Tensor]


class ParallelModule(nn.Module):
    """A model of which this rank holds only its shards, under the model's own names.

    Every rank must make the same calls in the same order. A call in a new mode, such as the first
    after `eval()`, is planned then, with the shards where they are.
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
        self._options, self._local_batch, self._device = options, local_batch, device
        self._calls = [Call.of(*example)]
        self._variants: dict[tuple[Any, ...], _Variant] = {}
        self._steps: dict[str, RankProgram] = {}
        self._layouts: dict[str, Layout] = {}
        self._counters: dict[str, Tensor] = {}
        """State that the compiler added, such as dropout's key."""
        wholes = held_by(module)
        self._traces_on = "meta" if any(x.is_meta for x in wholes.values()) else "cpu"
        # In a list, so that it is no submodule.
        self._template = [on_all(lambda: copy_with(module, lambda _, x: x.detach().to("meta")))]

        self._first = self._variant(module, 0, *example, wholes)
        tied: dict[int, Layout] = {}
        for name, whole in wholes.items():
            if name in self._first.step.planned.layouts:
                tied[id(whole)] = self._first.step.planned.layouts[name]
        self._layouts = {n: tied.get(id(x), Layout.whole(x.ndim)) for n, x in wholes.items()}
        self._splits = {
            name: Split(tuple(x.shape), x.dtype, tuple(map(axes_text, self._layouts[name].dims)))
            for name, x in wholes.items()
        }
        self._adopt(copy_with(module, self._new_shard))

    def _new_shard(self, name: str, whole: Tensor) -> Tensor:
        return torch.zeros(piece_shape(self._splits[name]), dtype=whole.dtype, device=self._device)

    def _adopt(self, sharded: nn.Module) -> None:
        for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            getattr(self, table).update(getattr(sharded, table))
        self.training = sharded.training
        for child in list(self.modules())[1:]:
            child.register_forward_pre_hook(_refuse_call)
        for name, parameter in self.named_parameters():
            parameter.__dict__["parcomp_is_split"] = any(self._splits[name].axes)
        self.register_load_state_dict_pre_hook(ParallelModule._cut_wholes)

    @property
    def plan(self) -> planning.PlanSummary:
        """That of the example call, forward and backward."""
        return self._first.step.planned.plan

    @property
    def source(self) -> str:
        """The Python code that runs the example call, forward and backward."""
        return self._first.step.planned.source

    def also_accept(self, *args: Any, **kwargs: Any) -> None:
        """Lets in calls like this one too, such as a smaller last batch."""
        self._calls.append(Call.of(args, kwargs))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (call := Call.of(args, kwargs)) not in self._calls:
            raise self._calls[0].refusal(call)
        held = held_by(self)
        for name, split in self._splits.items():
            tensor, wanted = held.get(name), (piece_shape(split), split.dtype, self._device)
            if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != wanted:
                raise ParcompError(f"{name} has changed its type; do that before parallelize()")
        variant = self._variant(self, self._calls.index(call), args, kwargs, held)
        inputs = variant.imported.flatten_inputs(args, kwargs)
        held |= self._counters | variant.constants
        names = list(variant.step.planned.layouts)[len(inputs) :]
        return variant.imported.unflatten_outputs(variant.step(inputs + [held[n] for n in names]))

    def _variant(
        self, module: nn.Module, call: int, args: Any, kwargs: Any, held: Mapping[str, Tensor]
    ) -> _Variant:
        """`call` is the number of the accepted call that the arguments are like."""
        modes = tuple(part.training for part in module.modules())
        leaves = torch.utils._pytree.tree_leaves((args, sorted(kwargs.items())))
        flags = tuple(getattr(x, "requires_grad", False) for x in (*leaves, *held.values()))
        key = call, modes, flags
        if key not in self._variants and not torch.is_grad_enabled():
            key = call, modes, ()
        if key not in self._variants:
            with torch.inference_mode(False):
                traced = module if module is not self else self._whole_stand_in(modes)
                example = self._calls[call].example(dist.get_world_size() ** self._local_batch)
                imported = on_all(lambda: import_program(traced, *example))
                inputs = imported.flatten_inputs(args, kwargs)
                self._variants[key] = self._compiled(imported, inputs, held, bool(key[2]))
        return self._variants[key]

    def _whole_stand_in(self, modes: tuple[bool, ...]) -> nn.Module:
        """The model in these modes. Nothing touches its tensors, so they take no memory."""
        model = copy_with(
            self._template[0], lambda _, x: torch.empty_like(x, device=self._traces_on)
        )
        for part, mode in zip(model.modules(), modes):
            part.training = mode
        return model

    def _compiled(
        self,
        imported: ImportedProgram,
        inputs: list[Tensor],
        held: Mapping[str, Tensor],
        trains: bool,
    ) -> _Variant:
        function = Function(imported.module)
        names = [argument.name for argument in function.arguments]
        given = {**held, **dict(zip(names, inputs))}
        wrt = [name for name in names if trains and name in given and given[name].requires_grad]
        digest = hashlib.sha256(f"{to_text(imported.module)}{wrt}".encode()).hexdigest()
        require_same((digest, self._local_batch), "the model, its mode or the shapes of its inputs")
        if digest not in self._steps:
            planned = on_first(lambda: self._planned(function, len(inputs), wrt))
            self._steps[digest] = RankProgram(planned, len(inputs), self._local_batch, self._device)
        step, constants = self._steps[digest], {}
        values = weights.attached(imported.module)
        for argument, split in zip(function.arguments, step.splits):
            if (name := argument.name) in given or name in self._counters:
                continue
            if argument.init:
                seed = on_first(torch.initial_seed) * 0x9E3779B1 % (1 << 30)
                self._counters[name] = torch.tensor(seed, device=self._device).to(split.dtype)
            elif name in values:
                piece = shard(to_tensor(values[name]()), split, dist.get_rank())
                constants[name] = piece.to(self._device, copy=True)
            else:
                raise ParcompError(f"the tensor {name} has no values; register it as a buffer")
        weights.attach(imported.module, {})  # Or they would keep the whole model alive.
        return _Variant(step, imported, constants)

    def _planned(self, function: Function, inputs: int, wrt: list[str]) -> planning.PlannedModule:
        options, devices = self._options, dist.get_world_size()
        names = [argument.name for argument in function.arguments]
        pins = {name: self._layouts[name] for name in names if name in self._layouts}
        if self._steps:
            # A plan file is for the example's program, and some pins may be too.
            ops = {op.label for op in function.ops}
            settled = resolve(function, options)
            options = options.replace(
                plan=None,
                precision=settled.precision,
                fused_attention=settled.fused_attention,
                pins={name: pin for name, pin in options.pins.items() if name in ops},
            )
        specs = [s for s, r in zip(function.output_specs, function.results) if r.partner is None]
        outputs = [Layout.whole(spec.ndim) for spec in specs]
        if self._local_batch:
            outputs = [planning.by_rows(s, devices, f"output {i}") for i, s in enumerate(specs)]
            for name, spec in zip(names[:inputs], function.input_specs):
                pins[name] = planning.by_rows(spec, devices, name)
        return planning.plan(function.module, options, wrt, pins, outputs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` for the whole model's gradient. Gives its norm."""
        if not norm_type > 0:
            raise ParcompError(f"norm_type must be positive or inf, not {norm_type}")
        named = [(name, p) for name, p in self.named_parameters() if p.grad is not None]
        own = [torch.zeros((), dtype=torch.float64, device=self._device)]
        for name, parameter in named:
            if parameter.numel():
                wide = torch.promote_types(parameter.dtype, torch.float32)
                norm = torch.linalg.vector_norm(parameter.grad, norm_type, dtype=wide)
                copies = dist.get_world_size() // count(self._layouts[name].axes)
                own.append(norm.double() / copies ** (1 / norm_type))
        norms = own[0].new_empty(dist.get_world_size())
        dist.all_gather_single(norms, torch.linalg.vector_norm(torch.stack(own), norm_type)[None])
        total = torch.linalg.vector_norm(norms, norm_type)
        nn.utils.clip_grads_with_norm_([p for _, p in named], max_norm, total)
        return total if any(p.dtype == torch.float64 for _, p in named) else total.float()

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

    def _cut_wholes(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Lets `load_state_dict` take the original model's too."""
        for name, split in self._splits.items():
            if getattr(whole := state.get(prefix + name), "shape", None) == split.shape:
                state[prefix + name] = shard(whole, split, dist.get_rank())  # type: ignore[arg-type]


def _refuse_call(part: nn.Module, _: Any) -> None:
    raise ParcompError(f"this {type(part).__name__} holds only shards; call the whole model")
