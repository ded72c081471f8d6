"""Runs `torch.export` on a model as it is, whatever it returns and wherever its tensors are."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from parcomp.errors import ParcompError, ParcompWarning
from parcomp.importers.torch.checkpoints import Recorder
from parcomp.importers.torch.sources import frame_location
from parcomp.ir.op import place_of

_PLAIN_OUTPUTS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str)


@contextmanager
def quiet() -> Iterator[None]:
    """PyTorch warns about its own internals, and prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def tracing(place: str | None = None) -> Iterator[None]:
    """Traces alike whatever the caller's mode, and turns a failure into one located error."""
    # With oneDNN on, recurrent layers would become its own opaque ops.
    plain_ops = torch.backends.mkldnn.flags(enabled=False)
    try:
        with quiet(), plain_ops, torch.inference_mode(False), torch.enable_grad():
            yield
    except ParcompError:
        raise
    except Exception as error:
        raise _trace_error(error, place) from error


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:300]


def _trace_error(error: Exception, place: str | None) -> ParcompError:
    frames = traceback.extract_tb(error.__traceback__)
    in_model = itertools.dropwhile(lambda frame: frame.name != "forward", frames)
    location = frame_location([(frame.filename, frame.lineno or 1) for frame in in_model])
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "its control flow or a shape depends on the values of a tensor"
        fix = "use torch.where or a mask instead, or try model.eval()"
    else:
        cause = first_line(error)
        fix = "check that the model runs on the example inputs"
    return ParcompError(
        f"torch.export cannot trace the model ({cause}); {fix}", place or place_of(location)
    )


class _NoChance(torch.overrides.TorchFunctionMode):
    """Settles `if torch.rand(()) < 0`, with which models in training mode skip layers at a rate
    that is most often zero. Export would refuse it as control flow that depends on data."""

    _drawn: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawn = len(args) == 2 and self._drawn is not None and args[0] is self._drawn
        if drawn and func is torch.Tensor.lt and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **(kwargs or {}))
        if func is torch.rand or drawn:
            self._drawn = result if func is torch.rand and not result.ndim else None
        return result


def exported(model: Any, inputs: Any, keywords: Mapping[str, Any] | None) -> ExportedProgram:
    args, kwargs = call_arguments(inputs, keywords)
    if isinstance(model, ExportedProgram):
        return model
    if not isinstance(model, torch.nn.Module):
        raise ParcompError(
            f"the model is a {type(model).__name__}; pass a torch.nn.Module or an ExportedProgram"
        )
    held = next(itertools.chain(model.parameters(), model.buffers()), None)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        # Always a new tensor: export would read one that is passed twice as one input.
        device = tensor.device if held is None else held.device
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)

    custom: set[str] = set()

    def on_return(module: Any, inputs: Any, output: Any) -> Any:
        output = _exportable(output)
        custom.update(each.__name__ for each in custom_gradients(pytree.tree_leaves(output)))
        return output

    with tracing(), model.register_forward_hook(on_return):
        args, kwargs = pytree.tree_map_only(torch.Tensor, stand_in, (args, kwargs))
        program, unhonoured = export_with_checkpoints(model, args, kwargs)
    if custom:
        warnings.warn(
            f"torch.export drops the backward of {', '.join(sorted(custom))}, so gradients will be "
            "those of the forward; if they differ, write the function with detach()",
            ParcompWarning,
            stacklevel=4,
        )
    if unhonoured:
        warnings.warn(
            f"a checkpoint cannot keep {' or '.join(sorted(unhonoured))}, so its ops "
            "are simply run again; use a policy that only saves or recomputes",
            ParcompWarning,
            stacklevel=4,
        )
    return program


def export_with_checkpoints(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ExportedProgram, set[str]]:
    """The program, and what its checkpoints asked for in vain. Call it under `tracing`."""
    checkpoints = Recorder()
    with checkpoints.recording():
        try:
            program = torch.export.export(model, args, kwargs, strict=False)
        except GuardOnDataDependentSymNode:
            with _NoChance():
                program = torch.export.export(model, args, kwargs, strict=False)
    return program, checkpoints.unhonoured


def custom_gradients(outputs: list[Any]) -> Iterator[Any]:
    """The user's `autograd.Function`s on which the outputs depend."""
    pending: list[Any] = [getattr(output, "grad_fn", None) for output in outputs]
    seen = {None}
    while pending:
        if (step := pending.pop()) not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            function = getattr(step, "_forward_cls", None)
            if function and not function.__module__.startswith("torch."):
                yield function


def call_arguments(
    inputs: Any, keywords: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(keywords or {})}
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), dict(keywords or {})


def _exportable(output: Any) -> Any:
    """Plain dataclasses become dicts, and other objects, such as caches, become None."""

    def leaf(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            return _exportable({field.name: getattr(value, field.name) for field in fields})
        if isinstance(value, Mapping):
            return _exportable(dict(value))
        return value if isinstance(value, _PLAIN_OUTPUTS) else None

    return pytree.tree_map(leaf, output)
