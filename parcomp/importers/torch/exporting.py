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

from parcomp.dialects.op import place_of
from parcomp.errors import ParcompError
from parcomp.importers.torch.sources import frame_location

_PLAIN_OUTPUTS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, str)


@contextmanager
def tracing(place: str | None = None) -> Iterator[None]:
    """Keeps PyTorch's tracer quiet, and turns its failure into one located error."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        # With oneDNN on, recurrent layers would become its own opaque ops.
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(StringIO()),
            torch.backends.mkldnn.flags(enabled=False),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    except ParcompError:
        raise
    except Exception as error:
        raise _trace_error(error, place) from error
    finally:
        logging.disable(disabled)


def _trace_error(error: Exception, place: str | None) -> ParcompError:
    frames = traceback.extract_tb(error.__traceback__)
    in_model = itertools.dropwhile(lambda frame: frame.name != "forward", frames)
    found = frame_location([(frame.filename, frame.lineno or 1) for frame in in_model])
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "its control flow or a shape depends on the values of a tensor"
        mend = "use torch.where or a mask instead"
    else:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        mend = "check that the model runs on the example inputs"
    return ParcompError(
        f"torch.export cannot trace the model ({cause}); {mend}", place or place_of(found)
    )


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

    with tracing(), model.register_forward_hook(lambda _, __, output: _exportable(output)):
        args, kwargs = pytree.tree_map_only(torch.Tensor, stand_in, (args, kwargs))
        return torch.export.export(model, args, kwargs, strict=False)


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
