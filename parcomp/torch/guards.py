"""Makes PyTorch's own tools right on shards, or refuses them where they would quietly go wrong.

PyTorch has no hooks for most of these, so some of its functions are wrapped. A wrapper changes
nothing for tensors that are not parcomp's.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from parcomp.engines.torch.runtime.mesh import Split, cutting_axes, piece_count
from parcomp.errors import ParcompError
from parcomp.torch import dtensors
from parcomp.torch.pieces import SPLIT_MARK, held_by, local_of, split_of
from parcomp.torch.placements import is_own_mesh
from parcomp.torch.state_dicts import loading_own_pieces

_NOT_ELEMENTWISE = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)
_TRIAL_SHAPE, _TRIAL_STEPS = (8, 6), 3

_parallel_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_copied_to: WeakIdKeyDictionary = WeakIdKeyDictionary()
"""For a parameter of a model that `parallelize` has copied, the copy."""
_checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def watch(parallel: nn.Module, original: nn.Module) -> None:
    """For a module whose shards are plain tensors, which PyTorch cannot tell from whole ones."""
    _parallel_modules.add(parallel)
    for parameter in original.parameters():
        _copied_to[parameter] = weakref.ref(parallel)


@functools.cache
def install() -> None:
    dtensors.install()
    register_optimizer_step_pre_hook(_check_optimizer)
    _wrap(Optimizer, "load_state_dict", loading_own_pieces)
    _wrap(torch.amp.GradScaler, "_unscale_grads_", _unscaling_together)
    _wrap(clip_grad, "_get_total_norm", _total_norm)
    _wrap(nn.utils, "get_total_norm", _total_norm)
    _wrap(DefaultSavePlanner, "create_local_plan", _refusing_shards)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_plain_shard(x: Tensor) -> bool:
    return SPLIT_MARK in vars(x) and any(vars(x)[SPLIT_MARK].axes)


def _is_sharded(x: Tensor) -> bool:
    return _is_plain_shard(x) or (isinstance(x, DTensor) and is_own_mesh(x.device_mesh))


def _unscaling_together(unscale: Any, scaler: Any, optimizer: Optimizer, *args: Any) -> Any:
    """All ranks skip a step if any finds an infinity. DTensor asks only the first gradient's."""
    found = unscale(scaler, optimizer, *args)
    if any(map(_is_sharded, _parameters_of(optimizer))):
        for flag in found.values():
            dist.all_reduce(local_of(flag), dist.ReduceOp.MAX)
    return found


def norm_of_shards(
    pieces: Sequence[tuple[Tensor, Split | None]], order: float, device: torch.device
) -> Tensor:
    """The joint norm of the whole tensors. One without a split is whole on each rank."""
    world = dist.get_world_size()
    own = [torch.zeros((), dtype=torch.float64, device=device)]
    for piece, split in pieces:
        if piece.numel():
            wide = torch.promote_types(piece.dtype, torch.float32)
            norm = torch.linalg.vector_norm(piece.detach(), order, dtype=wide)
            copies = world // (piece_count(cutting_axes(split)) if split else 1)
            own.append(norm.double().to(device) / copies ** (1 / order))
    norms = own[0].new_empty(world)
    dist.all_gather_single(norms, torch.linalg.vector_norm(torch.stack(own), order)[None])
    total = torch.linalg.vector_norm(norms, order)
    return total if any(piece.dtype == torch.float64 for piece, _ in pieces) else total.float()


def _norm_of_dtensors(tensors: Sequence[Tensor], order: float) -> Tensor:
    """Those that are cut alike count as one piece, so that a GPU needs only a few kernels."""
    alike: dict[str, tuple[list[Tensor], Split]] = {}
    for x in tensors:
        split = split_of(x)
        alike.setdefault(cutting_axes(split), ([], split))[0].append(local_of(x))
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors})
    wide, device = torch.promote_types(dtype, torch.float32), tensors[0].device
    pieces = []
    for parts, split in alike.values():
        filled = [x for x in parts if x.numel()] or [torch.zeros(1, dtype=wide, device=device)]
        pieces.append((torch.stack(torch._foreach_norm(filled, order, dtype=wide)), split))
    return norm_of_shards(pieces, order, device).to(dtype)


def _splits_by_address() -> dict[int, Split]:
    """Of the plain shards that exist now, and of their gradients."""
    held = (x for module in _parallel_modules for x in held_by(module).values())
    return {
        tensor.data_ptr(): vars(x)[SPLIT_MARK]
        for x in filter(_is_plain_shard, held)
        for tensor in (x, x.grad)
        if tensor is not None and tensor.numel()
    }


def _split_among(splits: dict[int, Split], x: Any) -> Split | None:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return splits.get(x.data_ptr()) if is_dense else None


def _total_norm(
    total_norm: Any,
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors, splits = (
        [tensors] if isinstance(tensors, Tensor) else list(tensors),
        _splits_by_address(),
    )
    pieces = [(x, _split_among(splits, x)) for x in tensors] if splits else []
    if any(split for _, split in pieces):
        tensors = [norm_of_shards(pieces, float(norm_type), tensors[0].device)]
    elif any(map(dtensors.is_ours, tensors)):
        # The norm is a plain tensor, as under DDP, so that a script can print it or reduce it.
        sharded = [x for x in tensors if isinstance(x, DTensor)]
        if float(norm_type) > 0:
            total = _norm_of_dtensors(sharded, float(norm_type))
        else:
            total = total_norm(sharded, norm_type, False, foreach).full_tensor()
        tensors = [total, *(x for x in tensors if not isinstance(x, DTensor))]
    return total_norm(tensors, norm_type, error_if_nonfinite, foreach)


def _refusing_shards(plan: Any, planner: Any) -> Any:
    """A checkpoint takes a plain tensor for the same on all ranks, and would keep only one."""
    splits = _splits_by_address()
    for name, x in planner.state_dict.items() if splits else ():
        if _split_among(splits, x):
            raise ParcompError(
                f"{name} is one rank's shard, which torch.distributed.checkpoint would take for "
                "the whole; save with parcomp.torch.save, or shard with parcomp.torch.auto_shard"
            )
    return plan(planner)


def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _checked_optimizers or not _parallel_modules:
        return
    parameters = _parameters_of(optimizer)
    if _was_made_too_early(parameters):
        raise ParcompError(
            "this optimizer has the parameters of the original model, which parallelize() has "
            "copied; make it from the parameters of the module that parallelize() returns"
        )
    if any(map(_is_plain_shard, parameters)) and not _treats_elements_alike(optimizer):
        raise ParcompError(
            f"{type(optimizer).__name__} needs whole tensors, and these are shards; use an "
            'optimizer that treats elements alike, such as AdamW, or mode="data-parallel"'
        )
    if any(parameter.grad is not None for parameter in parameters):
        _checked_optimizers.add(optimizer)


def _was_made_too_early(parameters: Sequence[Tensor]) -> bool:
    """The original may go on training by itself, and then has gradients of its own."""
    originals = [parameter for parameter in parameters if parameter in _copied_to]
    if any(parameter.grad is not None for parameter in originals):
        return False
    copies = {_copied_to[parameter]() for parameter in originals} - {None}
    return any(shard.grad is not None for module in copies for shard in module.parameters())


def _treats_elements_alike(optimizer: Optimizer) -> bool:
    """Tries it on a small matrix and on its quarters. One that cannot be tried is trusted."""
    if isinstance(optimizer, _NOT_ELEMENTWISE):
        return False
    if type(optimizer).__module__.startswith("torch.optim."):
        return True
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1 + _TRIAL_STEPS, *_TRIAL_SHAPE, generator=generator, device="cpu")
    quarters = [part for half in values.chunk(2, 1) for part in half.chunk(2, 2)]
    for group in optimizer.param_groups:
        if any(map(_is_plain_shard, group["params"])):
            try:
                whole, *parts = (_moved_by(optimizer, group, x) for x in (values, *quarters))
            except Exception:
                continue
            joined = torch.cat([torch.cat(parts[:2], 1), torch.cat(parts[2:], 1)])
            if (joined - whole).norm() > 1e-2 * whole.norm():
                return False
    return True


def _moved_by(optimizer: Optimizer, group: dict[str, Any], values: Tensor) -> Tensor:
    """How far a fresh optimizer like this moves `values[0]`, with the others as its gradients."""
    weight = nn.Parameter(values[0].double())
    trial = copy.copy(optimizer)
    vars(trial).update({key: x for key, x in vars(optimizer).items() if key not in vars(trial)})
    trial._optimizer_step_pre_hooks, trial._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    trial.param_groups = [group | {"params": [weight]}]
    if group.get("lr") == 0:  # As a schedule may have it at first.
        trial.param_groups[0]["lr"] = 0.1
    trial.state = defaultdict(dict)
    _checked_optimizers.add(trial)
    with torch.random.fork_rng([]):
        for gradient in values[1:]:
            weight.grad = gradient.double()
            type(trial).step(trial)
    return weight.detach() - values[0]
