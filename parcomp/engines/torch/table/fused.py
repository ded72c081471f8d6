"""Norms, softmaxes, attention and the gradients of activations, each as one of torch's kernels."""

from __future__ import annotations

from typing import Any

from parcomp.dialects.nn.attention import Attention, Form
from parcomp.dialects.nn.normalization import Norm, NormGradient
from parcomp.engines.torch.spelling import call, python
from parcomp.engines.torch.table.base import TABLE, Code, entry, kind_of
from parcomp.ir.op import Signature
from parcomp.sharding.spec import Dims


def has_kernel(op: Signature) -> bool:
    """Whether the table serves this op. If not, its decomposition runs."""
    if issubclass(op.kind, Norm | NormGradient):
        # The kernels normalise over the last dims.
        axes, ndim = op.attrs["axes"], op.spec.ndim
        return bool(axes) and min(axes) == ndim - len(axes)
    if issubclass(op.kind, Attention):
        return all(spec.size for spec in op.operands)
    return op.kind.name in TABLE


def gradient_kernel(activation: str, g: str, x: str, **options: Any) -> Code:
    """The gradient of an activation. It may be written over `g`."""
    kernel = f"torch.ops.aten.{activation}_backward"
    return Code(
        call(kernel, g, x, **options), {g: call(kernel, g, x, f"grad_input={g}", **options)}
    )


@entry("tanh_gradient", "sigmoid_gradient")
def _activation_gradient(op: Signature, g: str, y: str) -> Code:
    return gradient_kernel(kind_of(op).removesuffix("_gradient"), g, y)


@entry("relu_gradient")
def _relu_gradient(op: Signature, g: str, y: str) -> str:
    return call("relu_gradient", g, y)


@entry("gelu_gradient")
def _gelu_gradient(op: Signature, g: str, x: str, *, approximate: bool) -> Code:
    return gradient_kernel("gelu", g, x, approximate="tanh" if approximate else None)


@entry("softmax", "log_softmax")
def _softmax(op: Signature, x: str, *, dim: int) -> str:
    return f"{x}.{kind_of(op)}({dim})"


@entry("softmax_gradient", "log_softmax_gradient")
def _softmax_gradient(op: Signature, g: str, y: str, *, dim: int) -> str:
    forward = kind_of(op).removesuffix("_gradient")
    return call(f"torch.ops.aten._{forward}_backward_data", g, y, python(dim), f"{y}.dtype")


@entry("layer_norm", "rms_norm")
def _norm(op: Signature, x: str, *, axes: Dims, epsilon: float) -> str:
    return call(f"F.{kind_of(op)}", x, python(op.spec.shape[-len(axes) :]), eps=epsilon)


@entry("layer_norm_gradient", "rms_norm_gradient")
def _norm_gradient(op: Signature, g: str, x: str, *, axes: Dims, epsilon: float) -> str:
    return call(kind_of(op), g, x, dims=len(axes), epsilon=epsilon)


@entry("attention", "attention_forward", "attention_backward")
@entry("attention_gradient", "attention_bias_gradient")
def _attention(op: Signature, *operands: str, **attrs: Any) -> str:
    given = {key: x for key, x in attrs.items() if x != Form._field_defaults.get(key)}
    return call(kind_of(op), *operands, **given)
