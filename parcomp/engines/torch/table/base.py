"""The table itself, and what its entries share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from parcomp.engines.torch.spelling import (
    WIDE_UNSIGNED,
    carrier,
    python,
    torch_dtype,
)
from parcomp.ir.op import Signature
from parcomp.sharding.spec import DType, Spec, identity


class Code(NamedTuple):
    """An expression. A plain string stands for one that makes a new tensor."""

    text: str
    in_place: Mapping[str, str] = {}
    """For an operand, the same computed into its memory."""
    view: bool = False
    """The result may share the memory of the first operand."""
    shared: bool = False
    """The result must never be written to: it is cached, or its elements overlap."""
    over: str | None = None
    """The group of a collective, whose result must be waited for."""


Entry = Callable[..., Code | str]
TABLE: dict[str, Entry] = {}


def entry(*names: str) -> Callable[[Entry], Entry]:
    def add(function: Entry) -> Entry:
        TABLE.update({name if "." in name else f"nn.{name}": function for name in names})
        return function

    return add


def kind_of(op: Signature) -> str:
    return op.kind.name.partition(".")[2]


def held_dtype(dtype: DType) -> str:
    return torch_dtype(carrier(dtype))


def converted(x: str, source: DType, target: DType) -> str:
    """A cast that needs no saturation."""
    if source in WIDE_UNSIGNED and carrier(source) != carrier(target):
        x = f"{x}.view({torch_dtype(source)})"
    return x if carrier(source) == carrier(target) else f"{x}.to({held_dtype(target)})"


def ordered(op: Signature, x: str, reduce: str = "max") -> str:
    """`x` in a form that compares rightly. A second use gives the way back."""
    unsigned = op.operands[0].dtype in WIDE_UNSIGNED
    return f"flip_top({x})" if unsigned and reduce in ("max", "min") else x


def filled(spec: Spec, value: Any) -> Code:
    if spec.dtype in WIDE_UNSIGNED and value >> int(spec.dtype[2:]) - 1:
        value -= 1 << int(spec.dtype[2:])
    scalar = f"torch.full((), {python(value)}, dtype={held_dtype(spec.dtype)}, device=mesh.device)"
    return Code(f"{scalar}.expand({spec.shape})" if spec.ndim else scalar, shared=True)


def without_work(op: Signature) -> Code | None:
    """The result of an op that is empty or reduces nothing. Many kernels refuse those."""
    if op.spec.size and all(spec.size for spec in op.operands):
        return None
    if op.spec.size and kind_of(op) in ("concat", "pad", "dynamic_update"):
        return None
    reduce = op.attrs.get("reduce") or getattr(op.kind, "reduce", "sum")
    reduce = "sum" if kind_of(op) == "window_gradient" else reduce
    return filled(op.spec, identity(reduce, op.spec.dtype))
