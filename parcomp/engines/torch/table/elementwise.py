"""Constants, and ops that work on each element alone."""

from __future__ import annotations

import base64

from parcomp.engines.torch.spelling import (
    WIDE_UNSIGNED,
    call,
    carrier,
    elements,
    python,
    torch_dtype,
)
from parcomp.engines.torch.table.base import (
    Code,
    converted,
    entry,
    filled,
    held_dtype,
    kind_of,
    ordered,
)
from parcomp.ir.op import Signature
from parcomp.sharding.spec import BOOL, FLOATS, INTEGERS, Dims, DType, Spec

_MOST_LISTED = 16


@entry("constant")
def _constant(op: Signature, *, value: bytes, shape: Dims, dtype: DType) -> Code:
    if len(value) > 8 * _MOST_LISTED or len(numbers := elements(op)) > _MOST_LISTED:
        text = base64.b64encode(value).decode()
        return Code(f'decoded("{text}", {shape}, {held_dtype(dtype)}, mesh.device)', shared=True)
    if len(numbers) == 1:
        return filled(Spec(shape, carrier(dtype)), numbers[0])
    line = f"torch.tensor({python(numbers)}, dtype={held_dtype(dtype)}, device=mesh.device)"
    return Code(line if len(shape) == 1 else f"{line}.view({shape})")


@entry("iota")
def _iota(op: Signature, *, dim: int, shape: Dims, dtype: DType) -> Code:
    text = converted(f"torch.arange({shape[dim]}, device=mesh.device)", "i64", dtype)
    if dim < len(shape) - 1:
        text += f".view({(shape[dim],) + (1,) * (len(shape) - 1 - dim)})"
    return Code(f"{text}.expand({shape})" if len(shape) > 1 else text, shared=True)


def _method(name: str, x: str, *others: str) -> Code:
    return Code(call(f"{x}.{name}", *others), {x: call(f"{x}.{name}_", *others)})


_RENAMED = {"erf_inv": "erfinv", "bit_not": "bitwise_not"}


@entry("neg", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt")
@entry("sin", "cos", "tanh", "sigmoid", "erf", "erfc", "erf_inv", "bit_not", "atan2")
def _plain(op: Signature, *operands: str) -> Code:
    return _method(_RENAMED.get(kind_of(op), kind_of(op)), *operands)


@entry("abs", "relu")
def _magnitude(op: Signature, x: str) -> Code:
    return Code(x, view=True) if op.spec.dtype[0] == "u" else _method(kind_of(op), x)


@entry("sign")
def _sign(op: Signature, x: str) -> str:
    if op.spec.dtype in FLOATS:
        return f"torch.where({x}.isnan(), {x}, {x}.sign())"
    return f"{x}.sign().abs()" if op.spec.dtype in WIDE_UNSIGNED else f"{x}.sign()"


@entry("stop_gradient")
def _same(op: Signature, x: str) -> Code:
    return Code(x, view=True)


@entry("gelu")
def _gelu(op: Signature, x: str, *, approximate: bool) -> str:
    return call("F.gelu", x, approximate="tanh" if approximate else None)


_SYMBOLS = {"add": "+", "mul": "*", "bit_and": "&", "bit_or": "|", "bit_xor": "^"}


@entry(*_SYMBOLS)
def _commutative(op: Signature, x: str, y: str) -> Code:
    method = kind_of(op).replace("bit_", "bitwise_")
    in_place = {x: f"{x}.{method}_({y})", y: f"{y}.{method}_({x})"}
    return Code(f"{x} {_SYMBOLS[kind_of(op)]} {y}", in_place)


@entry("sub")
def _sub(op: Signature, x: str, y: str) -> Code:
    return Code(f"{x} - {y}", {x: f"{x}.sub_({y})"})


@entry("div", "floor_div", "rem")
def _divide(op: Signature, x: str, y: str) -> Code | str:
    kind = kind_of(op)
    if op.spec.dtype in FLOATS:
        if kind == "floor_div":
            return f"(widened({x}) / widened({y})).floor().to({x}.dtype)"
        return _method("fmod", x, y) if kind == "rem" else Code(f"{x} / {y}", {x: f"{x}.div_({y})"})
    unsigned = op.spec.dtype in WIDE_UNSIGNED or None
    if kind == "rem":
        return call("remainder", x, y, unsigned=unsigned)
    rounding, by_zero = ("trunc", -1) if kind == "div" else ("floor", 0)
    return call("quotient", x, y, rounding=rounding, by_zero=by_zero, unsigned=unsigned)


@entry("pow")
def _pow(op: Signature, x: str, y: str) -> str:
    return f"unsigned_power({x}, {y})" if op.spec.dtype in WIDE_UNSIGNED else f"{x} ** {y}"


def _is_literal(text: str) -> bool:
    return not text.startswith("$")


@entry("maximum", "minimum")
def _extreme(op: Signature, x: str, y: str) -> Code | str:
    if _is_literal(x) or _is_literal(y):
        x, y = sorted((x, y), key=_is_literal)
        return _method("clamp_min" if kind_of(op) == "maximum" else "clamp_max", x, y)
    return ordered(op, f"torch.{kind_of(op)}({ordered(op, x)}, {ordered(op, y)})")


@entry("shift_left", "shift_right", "shift_right_signed")
def _shift(op: Signature, x: str, y: str) -> str:
    kind, byte = kind_of(op), op.spec.dtype == "ui8"
    if kind == "shift_right_signed" and byte:
        return f"({x}.view(torch.int8) >> {y}.view(torch.int8)).view(torch.uint8)"
    if kind == "shift_right" and not byte:
        return f"shift_right({x}, {y})"
    return f"{x} {'<<' if kind == 'shift_left' else '>>'} {y}"


_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@entry("compare")
def _compare(op: Signature, x: str, y: str, *, test: str) -> str:
    return f"{ordered(op, x)} {_TESTS[test]} {ordered(op, y)}"


@entry("select")
def _select(op: Signature, condition: str, x: str, y: str) -> str:
    return f"torch.where({condition}, {x}, {y})"


def takes_literal(op: Signature, slot: int) -> bool:
    """Whether the operand may be a Python number, if the others are tensors."""
    kind, dtype = kind_of(op), op.operands[slot].dtype
    if kind in ("select", "pad"):
        return slot > 0
    if kind in ("maximum", "minimum", "compare"):
        return dtype != BOOL and dtype not in WIDE_UNSIGNED
    if kind in ("div", "pow"):
        return slot == 1 and dtype in FLOATS
    return kind in (*_SYMBOLS, "sub") and dtype != BOOL


@entry("cast")
def _cast(op: Signature, x: str, *, dtype: DType) -> Code | str:
    source = op.operands[0].dtype
    if source in FLOATS and dtype in INTEGERS:
        return f"saturated({x}, {torch_dtype(dtype)})"
    return Code(converted(x, source, dtype), view=carrier(source) == carrier(dtype))


@entry("bitcast")
def _bitcast(op: Signature, x: str, *, dtype: DType) -> Code:
    return Code(f"{x}.view({held_dtype(dtype)})", view=True)


@entry("control.index")
def _trip(op: Signature) -> str:
    return "torch.full((), trip, dtype=torch.int32, device=mesh.device)"
