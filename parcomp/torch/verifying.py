"""Checks a planned call against the model's own code in eager PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from parcomp.engines.comparison import Verdict
from parcomp.errors import ParcompError
from parcomp.torch.outputs import loss_in
from parcomp.torch.pieces import local_of
from parcomp.torch.runner import runner_of
from parcomp.torch.skeleton import taken_apart
from parcomp.torch.together import from_all

_TOLERANCE = {8: 1e-9, 4: 1e-3, 2: 6e-2}
"""By the bytes of the narrowest float, as a share of a tensor's largest element."""
_LEAST_SCALE = 1e-2
"""A gradient that is zero but for rounding is held against this share of the largest one."""


def verify(model: nn.Module, *args: Any, **kwargs: Any) -> Verdict:
    """Compares the outputs and gradients of this call with those of the model's own code.

    All ranks must call it, and all get the worst of their verdicts. It leaves the model as it was.
    Random numbers cannot be compared, so a model that draws any is checked in eval mode.
    """
    runner, modes = runner_of(model), {part: part.training for part in model.modules()}
    try:
        with torch.random.fork_rng([]):
            state = torch.get_rng_state()
            planned = _step(model, lambda: runner(args, kwargs))
            if is_random := not torch.equal(state, torch.get_rng_state()):
                model.eval()
                planned = _step(model, lambda: runner(args, kwargs))
            if runner.plan is None:
                raise ParcompError("this call falls back to the model's own code; it has no plan")
            eager = _step(model, lambda: runner.run_eagerly((args, kwargs)), like=planned[0])
    finally:
        for part, mode in modes.items():
            part.training = mode
    widths = [
        x.dtype.itemsize
        for x in (*eager[0].values(), *model.parameters())
        if x is not None and x.is_floating_point()
    ]
    is_mixed = runner.planner.options.precision not in (None, "f32")
    if is_mixed or torch.is_autocast_enabled(runner.device.type):
        widths.append(2)
    errors: dict[str, float] = {}
    for ours, theirs in zip(planned, eager):
        errors |= _errors(ours, theirs)
    error, name = max(from_all(max((error, name) for name, error in errors.items())))
    ok = error <= _TOLERANCE[max(min(widths, default=4), 2)]
    outcome = "agrees with" if ok else "differs from"
    where = " in eval mode" if is_random else ""
    return Verdict(
        ok, error, f"the plan {outcome} eager PyTorch{where}; {name} is off by {error:.1e}"
    )


Named = dict[str, Any]


def _step(
    model: nn.Module, call: Callable[[], Any], like: Named | None = None
) -> tuple[Named, Named]:
    """The outputs and this rank's gradients. Of the outputs, only those in `like` count."""
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    buffers = [(x, x.clone()) for x in model.buffers()]
    try:
        model.zero_grad()
        with torch.enable_grad():
            output = call()
        outputs = _computed(output, like)
        loss = loss_in(output)
        ends = [
            x
            for x in (outputs.values() if loss is None else [loss])
            if x is not None and x.requires_grad
        ]
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.rand(x.shape, generator=generator).add(0.5).to(x) for x in ends]
        if ends:
            torch.autograd.backward(ends, seeds)
        named = model.named_parameters()
        return outputs, {
            f"the gradient of {n}": p.grad if p.grad is None else local_of(p.grad) for n, p in named
        }
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, old in buffers:
            buffer.data.copy_(old)


def _computed(output: Any, like: Named | None) -> Named:
    tensors = taken_apart(output)[1]
    named = {f"output {k}": x if isinstance(x, Tensor) else None for k, x in enumerate(tensors)}
    return (
        named if like is None else {n: None if like.get(n) is None else x for n, x in named.items()}
    )


def _errors(ours: Named, theirs: Named) -> dict[str, float]:
    sizes = {name: _largest(x) for name, x in theirs.items() if x is not None}
    least = _LEAST_SCALE * max(sizes.values(), default=0)
    errors = {}
    for name, expected in theirs.items():
        found = ours.get(name)
        if found is None or expected is None or found.shape != expected.shape:
            errors[name] = 0.0 if found is expected else math.inf
            continue
        found, expected = found.detach().double(), expected.detach().double()
        same = (found == expected) | (found.isnan() & expected.isnan())
        gaps = (found - expected).masked_fill(same, 0).nan_to_num(math.inf, math.inf, math.inf)
        gap = float(gaps.abs().max()) if gaps.numel() else 0.0
        errors[name] = gap and gap / (max(sizes[name], least) or gap)
    return errors


def _largest(x: Tensor) -> float:
    return float(x.detach().double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0
