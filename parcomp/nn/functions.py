"""Every op of the `nn` dialect as a function, and the losses."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import parcomp.dialects.nn  # noqa: F401  (registers the ops)
from parcomp.ir.builder import KINDS
from parcomp.nn.recording import current, user_error, user_location
from parcomp.nn.tensor import Operand, Tensor, apply, checked_spec
from parcomp.sharding.spec import FLOATS


def op_names() -> list[str]:
    return [name.removeprefix("nn.") for name in KINDS if name.startswith("nn.")]


@cache
def op_function(name: str) -> Callable[..., Tensor]:
    """Takes the op's operands, then its attributes, `name` and `strategy` as keywords."""

    def function(*operands: Any, **attrs: Any) -> Tensor:
        return apply(name, *operands, **attrs)

    kind = KINDS[f"nn.{name}"]
    function.__name__ = function.__qualname__ = name
    function.__doc__ = kind.__doc__
    function.__dict__["__signature__"] = inspect.signature(getattr(kind, kind.declared_by))
    return function


def constant(value: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    """An array, or a number that fills `shape`. Python's numbers become f32 and i32."""
    array = np.asarray(value)
    if dtype is None:
        plain = not isinstance(value, np.ndarray | np.generic)
        dtype = {"f": "f32", "i": "i32"}.get(array.dtype.kind if plain else "", array.dtype)
    spec = checked_spec(array.shape if shape is None else shape, dtype)
    recording = current()
    recording.b.location = user_location()
    return Tensor(recording, recording.b.full(spec.shape, value, spec.dtype))


def one_hot(indices: Any, on: Any = 1, off: Any = 0, *, dtype: Any = "f32", **attrs: Any) -> Tensor:
    """Adds a last dim of size `depth`: `on` at each index, and `off` elsewhere."""
    on, off = (x if isinstance(x, Operand) else constant(x, dtype) for x in (on, off))
    return apply("one_hot", indices, on, off, **attrs)


def cross_entropy(logits: Operand, labels: Operand) -> Tensor:
    """The mean softmax cross-entropy, for labels that are class indices or probabilities."""
    if labels.dtype not in FLOATS and logits.ndim:
        labels = one_hot(labels, depth=logits.shape[-1], dtype=logits.dtype)
    return apply("softmax_cross_entropy", logits, labels).mean()


def binary_cross_entropy(logits: Operand, labels: Operand | float) -> Tensor:
    """The mean cross-entropy of `sigmoid(logits)`, without overflow."""
    _check_targets(logits, labels)
    softplus = apply("maximum", logits, 0) + apply("log1p", apply("exp", -abs(logits)))
    return (softplus - logits * labels).mean()


def mean_squared_error(predictions: Operand, targets: Operand | float) -> Tensor:
    _check_targets(predictions, targets)
    error = predictions - targets
    return (error * error).mean()


def _check_targets(predictions: Operand, targets: Any) -> None:
    # Broadcasting [n, 1] against [n] would give a plausible and wrong loss.
    if (shape := getattr(targets, "shape", ())) not in ((), predictions.shape):
        shapes = f"{list(predictions.shape)} and {list(shape)}"
        raise user_error(f"predictions and targets have the shapes {shapes}; reshape one")
