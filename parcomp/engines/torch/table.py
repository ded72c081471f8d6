"""The torch code of each op.

An entry takes the op's signature, the text of each operand, and the op's attributes.
"""

from __future__ import annotations

import base64
import math
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from parcomp.dialects.nn.windows import Window, windows
from parcomp.dialects.op import Signature
from parcomp.engines.torch.spelling import (
    WIDE_UNSIGNED,
    axes_text,
    call,
    carrier,
    elements,
    python,
    torch_dtype,
)
from parcomp.sharding.layout import Axes, Layout, as_set, count
from parcomp.sharding.spec import BOOL, FLOATS, INTEGERS, Dims, DType, Pairs, Spec, identity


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
_MOST_LISTED = 16


def entry(*names: str) -> Callable[[Entry], Entry]:
    def add(function: Entry) -> Entry:
        TABLE.update({name if "." in name else f"nn.{name}": function for name in names})
        return function

    return add


def _kind(op: Signature) -> str:
    return op.kind.name.partition(".")[2]


def _held(dtype: DType) -> str:
    return torch_dtype(carrier(dtype))


def _converted(x: str, source: DType, target: DType) -> str:
    """A cast that needs no saturation."""
    if source in WIDE_UNSIGNED and carrier(source) != carrier(target):
        x = f"{x}.view({torch_dtype(source)})"
    return x if carrier(source) == carrier(target) else f"{x}.to({_held(target)})"


def _ordered(op: Signature, x: str, reduce: str = "max") -> str:
    """`x` in a form that compares rightly. A second use gives the way back."""
    unsigned = op.operands[0].dtype in WIDE_UNSIGNED
    return f"flip_top({x})" if unsigned and reduce in ("max", "min") else x


def filled(spec: Spec, value: Any) -> Code:
    if spec.dtype in WIDE_UNSIGNED and value >> int(spec.dtype[2:]) - 1:
        value -= 1 << int(spec.dtype[2:])
    scalar = f"torch.full((), {python(value)}, dtype={_held(spec.dtype)}, device=mesh.device)"
    return Code(f"{scalar}.expand({spec.shape})" if spec.ndim else scalar, shared=True)


@entry("constant")
def _constant(op: Signature, *, value: bytes, shape: Dims, dtype: DType) -> Code:
    if len(value) > 8 * _MOST_LISTED or len(numbers := elements(op)) > _MOST_LISTED:
        text = base64.b64encode(value).decode()
        return Code(f'decoded("{text}", {shape}, {_held(dtype)}, mesh.device)', shared=True)
    if len(numbers) == 1:
        return filled(Spec(shape, carrier(dtype)), numbers[0])
    line = f"torch.tensor({python(numbers)}, dtype={_held(dtype)}, device=mesh.device)"
    return Code(line if len(shape) == 1 else f"{line}.view({shape})")


@entry("iota")
def _iota(op: Signature, *, dim: int, shape: Dims, dtype: DType) -> Code:
    text = _converted(f"torch.arange({shape[dim]}, device=mesh.device)", "i64", dtype)
    if dim < len(shape) - 1:
        text += f".view({(shape[dim],) + (1,) * (len(shape) - 1 - dim)})"
    return Code(f"{text}.expand({shape})" if len(shape) > 1 else text, shared=True)


def _method(name: str, x: str, *others: str) -> Code:
    return Code(call(f"{x}.{name}", *others), {x: call(f"{x}.{name}_", *others)})


_RENAMED = {"erf_inv": "erfinv", "bit_not": "bitwise_not"}


@entry("neg", "floor", "ceil", "round", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt")
@entry("sin", "cos", "tanh", "sigmoid", "erf", "erfc", "erf_inv", "bit_not", "atan2")
def _plain(op: Signature, *operands: str) -> Code:
    return _method(_RENAMED.get(_kind(op), _kind(op)), *operands)


@entry("abs", "relu")
def _magnitude(op: Signature, x: str) -> Code:
    return Code(x, view=True) if op.spec.dtype[0] == "u" else _method(_kind(op), x)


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
    method = _kind(op).replace("bit_", "bitwise_")
    in_place = {x: f"{x}.{method}_({y})", y: f"{y}.{method}_({x})"}
    return Code(f"{x} {_SYMBOLS[_kind(op)]} {y}", in_place)


@entry("sub")
def _sub(op: Signature, x: str, y: str) -> Code:
    return Code(f"{x} - {y}", {x: f"{x}.sub_({y})"})


@entry("div", "floor_div", "rem")
def _divide(op: Signature, x: str, y: str) -> Code | str:
    kind = _kind(op)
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
        return _method("clamp_min" if _kind(op) == "maximum" else "clamp_max", x, y)
    return _ordered(op, f"torch.{_kind(op)}({_ordered(op, x)}, {_ordered(op, y)})")


@entry("shift_left", "shift_right", "shift_right_signed")
def _shift(op: Signature, x: str, y: str) -> str:
    kind, byte = _kind(op), op.spec.dtype == "ui8"
    if kind == "shift_right_signed" and byte:
        return f"({x}.view(torch.int8) >> {y}.view(torch.int8)).view(torch.uint8)"
    if kind == "shift_right" and not byte:
        return f"shift_right({x}, {y})"
    return f"{x} {'<<' if kind == 'shift_left' else '>>'} {y}"


_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@entry("compare")
def _compare(op: Signature, x: str, y: str, *, test: str) -> str:
    return f"{_ordered(op, x)} {_TESTS[test]} {_ordered(op, y)}"


@entry("select")
def _select(op: Signature, condition: str, x: str, y: str) -> str:
    return f"torch.where({condition}, {x}, {y})"


def takes_literal(op: Signature, slot: int) -> bool:
    """Whether the operand may be a Python number, if the others are tensors."""
    kind, dtype = _kind(op), op.operands[slot].dtype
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
    return Code(_converted(x, source, dtype), view=carrier(source) == carrier(dtype))


@entry("bitcast")
def _bitcast(op: Signature, x: str, *, dtype: DType) -> Code:
    return Code(f"{x}.view({_held(dtype)})", view=True)


def _product(op: Signature, x: str, y: str, spell: Callable[[str, str], str]) -> str:
    source, dtype = op.operands[0].dtype, op.spec.dtype
    if dtype in INTEGERS:
        # GPUs have no integer products in torch.
        x, y = (f"{_converted(side, source, dtype)}.cpu()" for side in (x, y))
        return f"({spell(x, y)}).to(mesh.device)"
    inner = dtype if dtype in (source, "f32", "f64") else "f64" if source == "f64" else "f32"
    text = spell(_converted(x, source, inner), _converted(y, source, inner))
    return text if inner == dtype else _converted(f"({text})", inner, dtype)


@entry("matmul")
def _matmul(op: Signature, x: str, y: str, *, transpose_a: bool, transpose_b: bool) -> str:
    left, right = (
        ".mT" * (flip and spec.ndim > 1)
        for flip, spec in zip((transpose_a, transpose_b), op.operands)
    )
    return _product(op, x, y, lambda x, y: f"{x}{left} @ {y}{right}")


@entry("dot")
def _dot(op: Signature, x: str, y: str, *, batch: Pairs, contract: Pairs, dtype: DType) -> str:
    left, right = (spec.ndim for spec in op.operands)
    if not batch and len(contract) == 1 and left == right == 2:
        ((i, j),) = contract
        return _matmul(op, x, y, transpose_a=i == 0, transpose_b=j == 1)  # type: ignore[return-value]
    if not batch:
        dims = [i for i, _ in contract], [j for _, j in contract]
        return _product(op, x, y, lambda x, y: call("torch.tensordot", x, y, dims=dims))
    xs, ys = list(string.ascii_letters[:left]), list(string.ascii_letters[left : left + right])
    for i, j in batch + contract:
        ys[j] = xs[i]
    out = [xs[i] for i, _ in batch] + [c for c in xs + ys if (c in xs) != (c in ys)]
    formula = "{},{}->{}".format(*map("".join, (xs, ys, out)))
    return _product(op, x, y, lambda x, y: f'torch.einsum("{formula}", {x}, {y}).to({x}.dtype)')


@entry("attention")
def _attention(op: Signature, *operands: str, **attrs: Any) -> str:
    return call("attention", *operands, **attrs)


def _slide(slides: list[Window]) -> str:
    columns = zip(*((w.stride, (w.low, w.high), w.dilation, w.spread) for w in slides))
    lists = dict(zip(("strides", "padding", "dilation", "spread"), columns)) if slides else {}
    return call("Slide", **lists) if lists else "Slide((), (), (), ())"


@entry("conv")
def _conv(op: Signature, x: str, w: str, *, groups: int, **attrs: Any) -> str:
    image, kernel = op.operands
    slides = windows(image.shape[2:], kernel.shape[2:], **attrs)
    name, options = "conv", dict[str, Any](groups=groups if groups > 1 else None)
    if image.dtype not in FLOATS or not 1 <= len(slides) <= 3:
        name = "conv_by_windows"
    elif math.prod(kernel.shape[2:]) > 4 * math.prod(op.spec.shape[2:]):
        name, options["steps"] = "conv_weight_gradient", op.spec.shape[2:]
    elif any(slide.spread > 1 for slide in slides):
        name = "conv_transposed"
    return call(name, x, w, _slide(slides), **options)


def _pools(op: Signature, reduce: str, slides: list[Window]) -> bool:
    """Whether torch's pooling kernel can serve."""
    still = all(w[1:] == (1, 1, 0, 0, 1, 1) for w in slides[:-2])
    plain = all(w.spread == 1 for w in slides)
    return reduce == "max" and op.spec.dtype in FLOATS and len(slides) in (3, 4) and still and plain


@entry("reduce_window", "window_gradient")
def _window(op: Signature, x: str, *g: str, reduce: str, window: Dims, **attrs: Any) -> str:
    slides = windows(op.operands[0].shape, window, **attrs)
    if _pools(op, reduce, slides):
        name = "max_pool_gradient" if g else "max_pool"
        return call(name, x, *g, python(window[-2:]), _slide(slides[-2:]))
    operands = _ordered(op, x, reduce), *g, python(reduce), python(window), _slide(slides)
    return call(_kind(op), *operands) if g else _ordered(op, call(_kind(op), *operands), reduce)


@entry("reduce_sum", "reduce_prod", "reduce_max", "reduce_min")
def _reduce(op: Signature, x: str, *, axes: Dims, keep_dims: bool) -> Code | str:
    reduce = _kind(op).removeprefix("reduce_")
    if not axes:
        return Code(x, view=True)
    if reduce == "prod" or (reduce == "sum" and op.spec.dtype not in FLOATS):
        text = call("reduced", x, python(reduce), python(axes))
        return f"{text}.reshape({op.spec.shape})" if keep_dims else text
    method = f"{_ordered(op, x, reduce)}.{'sum' if reduce == 'sum' else 'a' + reduce}"
    dims = python(axes if len(axes) > 1 else axes[0])
    return _ordered(op, call(method, dims, keepdim=keep_dims or None), reduce)


@entry("cumulative")
def _cumulative(op: Signature, x: str, **attrs: Any) -> str:
    reduce = attrs["reduce"]
    return _ordered(op, call("cumulative", _ordered(op, x, reduce), **attrs), reduce)


@entry("argsort")
def _argsort(op: Signature, x: str, **attrs: Any) -> str:
    return call(f"{_ordered(op, x)}.argsort", stable=True, **attrs) + ".int()"


@entry("reshape", "flatten", "squeeze")
def _reshape(op: Signature, x: str, **attrs: Any) -> Code:
    return Code(f"{x}.reshape({', '.join(map(str, op.spec.shape)) or ()})", view=True)


@entry("transpose")
def _transpose(op: Signature, x: str, *, perm: Dims) -> Code:
    return Code(f"{x}.permute({', '.join(map(str, perm)) or ()})", view=True)


@entry("broadcast")
def _broadcast(op: Signature, x: str, *, dims: Dims, shape: Dims) -> Code:
    subscript = [":" if d in dims else "None" for d in range(min(dims, default=0), len(shape))]
    thin = f"{x}[{', '.join(subscript)}]" if dims and "None" in subscript else x
    return Code(f"{thin}.expand({shape})", view=True, shared=True)


@entry("slice")
def _slice(op: Signature, x: str, *, start: Dims, stop: Dims, step: Dims) -> Code:
    spans = [
        f"{first or ''}:{'' if end == size else end}{f':{by}' if by > 1 else ''}"
        for size, first, end, by in zip(op.operands[0].shape, start, stop, step or [1] * len(stop))
    ]
    return Code(f"{x}[{', '.join(spans) or '...'}]", view=True)


@entry("concat")
def _concat(op: Signature, *operands: str, dim: int) -> str:
    return f"torch.cat([{', '.join(operands)}], {dim})"


@entry("pad")
def _pad(op: Signature, x: str, fill: str, **attrs: Dims) -> str:
    return call("pad", x, fill, **attrs | {"interior": attrs["interior"] or None})


@entry("reverse")
def _reverse(op: Signature, x: str, *, dims: Dims) -> str:
    return f"{x}.flip({dims})"


def _starts(op: Signature, starts: tuple[str, ...]) -> str:
    """An unsigned start goes through f64, where a huge one stays huge."""
    specs = op.operands[len(op.operands) - len(starts) :]
    texts = (
        f"saturated({_converted(x, dtype, 'f64')}, torch.int64)" if dtype in WIDE_UNSIGNED else x
        for x, (_, dtype) in zip(starts, specs)
    )
    return f"[{', '.join(texts)}]"


@entry("dynamic_slice")
def _dynamic_slice(op: Signature, x: str, *starts: str, dims: Dims, sizes: Dims) -> Code:
    text = call("dynamic_slice", x, _starts(op, starts), sizes=dict(zip(dims, sizes)))
    return Code(text, view=not dims)


@entry("dynamic_update")
def _dynamic_update(op: Signature, x: str, update: str, *starts: str, dims: Dims) -> str:
    if not dims:
        return f"{update}.clone()"
    return call("dynamic_update", x, update, _starts(op, starts), dims=dims)


@entry("gather", "scatter")
def _indexed(op: Signature, x: str, *indices: str, **attrs: Any) -> str:
    reduce = attrs.get("reduce", "sum")
    attrs |= {"batch": attrs["batch"] or None, "reduce": None if reduce == "sum" else reduce}
    text = call(_kind(op), _ordered(op, x, reduce), f"[{', '.join(indices)}]", **attrs)
    return _ordered(op, text, reduce)


def _collective(op: Signature, x: str, over: Axes, **options: Any) -> Code:
    group = axes_text(over)
    return Code(call(_kind(op), f"mesh[{python(group)}]", x, **options), over=group)


@entry("dist.all_gather", "dist.all_to_all")
def _moving(op: Signature, x: str, **attrs: Any) -> Code:
    return _collective(op, x, **attrs)


@entry("dist.all_reduce", "dist.reduce_scatter")
def _reducing(op: Signature, x: str, *, reduce: str, **attrs: Any) -> Code:
    options = attrs | {"reduce": None if reduce == "sum" else reduce}
    if (sent := _ordered(op, x, reduce)) != x:
        code = _collective(op, sent, **options)
        return code._replace(text=f"{code.text}.then(flip_top)")
    code = _collective(op, x, **options)
    if "dim" in attrs:
        return code
    return code._replace(in_place={x: _collective(op, x, **options, overwrite=True).text})


@entry("dist.permute")
def _permute(op: Signature, x: str, *, over: Axes, to: Axes, shift: int) -> Code:
    return _collective(op, x, over, to=axes_text(to), shift=shift or None)


@entry("dist.exchange")
def _exchange(op: Signature, x: str, *, whole: Dims, **layouts: tuple[Axes, ...]) -> Code:
    texts = {side: tuple(map(axes_text, dims)) for side, dims in layouts.items()}
    if over := as_set(Layout(layouts["source"]).axes):
        return _collective(op, x, over, whole=whole, **texts)
    split = f"Split({whole}, {x}.dtype, {python(texts['target'])})"
    return Code(f"shard({x}, {split}, mesh.rank).clone()")


@entry("dist.slice")
def _own_part(op: Signature, x: str, *, over: Axes, dim: int) -> Code:
    place = f"coordinate(mesh.rank, {python(axes_text(over))})"
    return Code(f"{x}.chunk({count(over)}, {dim})[{place}]", view=True)


@entry("dist.offset")
def _offset(op: Signature, *, over: Axes, step: int, dtype: DType) -> str:
    place = f"coordinate(mesh.rank, {python(axes_text(over))})"
    return f"torch.full((), {place} * {step}, dtype={_held(dtype)}, device=mesh.device)"


def without_work(op: Signature) -> Code | None:
    """The result of an op that is empty or reduces nothing. Many kernels refuse those."""
    if op.spec.size and all(spec.size for spec in op.operands):
        return None
    if op.spec.size and _kind(op) in ("concat", "pad", "dynamic_update"):
        return None
    reduce = op.attrs.get("reduce") or getattr(op.kind, "reduce", "sum")
    reduce = "sum" if _kind(op) == "window_gradient" else reduce
    return filled(op.spec, identity(reduce, op.spec.dtype))
