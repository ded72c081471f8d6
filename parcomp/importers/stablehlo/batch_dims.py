"""The dims along which an op that passes through may still be split."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from parcomp.dialects.xla import Pattern
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.lowering import ELEMENTWISE
from parcomp.ir.attributes import MAX_NDIM
from parcomp.sharding.spec import Dims, Spec

_ELEMENTWISE = frozenset(
    (
        *("stablehlo.complex", "stablehlo.real", "stablehlo.imag", "chlo.conj", "chlo.mulhi"),
        *("chlo.bessel_i1e", "chlo.digamma", "chlo.lgamma", "chlo.polygamma", "chlo.zeta"),
    )
)
_ON_MATRICES = ("stablehlo.cholesky", "stablehlo.triangular_solve")
_TPU_MATRIX_CALLS = ("Qr", "Eigh", "LuDecomposition", "ProductOfElementaryHouseholderReflectors")
"""Their first operand is a batch of matrices, and they do not say so themselves."""
_SHARDY_RULE = re.compile(r"\((.*?)\)->\((.*?)\)")


class Split(NamedTuple):
    operands: list[Pattern]
    results: list[Pattern]
    summed: Dims = ()
    flops: int = 0


def whole(operands: Sequence[Spec], results: Sequence[Spec]) -> Split:
    return _sharing((), operands, results)


def split_of(op: Form, operands: Sequence[Spec]) -> Split:
    """Nothing is split unless the op is known to treat each position along a dim alone."""
    name, attrs, results = op.name, op.attrs, op.results
    if not operands or not results:
        return whole(operands, results)
    ndim = operands[0].ndim
    if name in ELEMENTWISE or name in _ELEMENTWISE:
        return _sharing(range(min(op.spec.ndim, _most_dims(operands))), operands, results)
    if name in _ON_MATRICES or attrs.get("call_target_name") in _TPU_MATRIX_CALLS:
        return _sharing(range(ndim - 2), operands, results)
    if name == "stablehlo.fft":
        lengths = op.ints("length") or op.ints("fft_length")
        return _sharing(range(ndim - len(lengths)), operands, results)
    if name == "stablehlo.sort":
        along = range(ndim)[attrs.get("dimension", -1)]
        return _sharing([d for d in range(ndim) if d != along], operands, results)
    if name == "stablehlo.reduce":
        kept = [d for d in range(ndim) if d not in op.ints("dimensions")]
        return _sharing(kept, operands, ())._replace(results=[[(d,) for d in kept]] * len(results))
    if name == "stablehlo.dot_general":
        return _product(op, *operands)
    if name == "stablehlo.custom_call":
        if batch := attrs.get("mhlo.frontend_attributes", {}).get("num_batch_dims"):
            return _sharing(range(min(int(batch), MAX_NDIM)), operands, results)
        if "sdy.sharding_rule" in attrs:
            return _declared(attrs["sdy.sharding_rule"], operands, results)
    return whole(operands, results)


def _most_dims(specs: Sequence[Spec]) -> int:
    return max(spec.ndim for spec in specs)


def _sharing(dims: Sequence[int], operands: Sequence[Spec], results: Sequence[Spec]) -> Split:
    """All tensors that are no scalars have these dims in common, as far as their sizes agree."""
    shapes = [spec.shape for spec in (*operands, *results) if spec.shape]
    shared = [d for d in dims if len({shape[d : d + 1] for shape in shapes}) == 1]

    def pattern(spec: Spec) -> Pattern:
        return [(d,) if d in shared and size else () for d, size in enumerate(spec.shape)]

    return Split(list(map(pattern, operands)), list(map(pattern, results)))


def _product(op: Form, x: Spec, y: Spec) -> Split:
    """Parts of a sum may be added later only if they are not rounded to a narrow type first."""
    numbers = op.attrs["dot_dimension_numbers"]
    batch, contract = (
        list(zip(*(numbers.get(f"{side}_{kind}_dimensions", ()) for side in ("lhs", "rhs"))))
        for kind in ("batching", "contracting")
    )
    if not (x.size and y.size):
        return whole([x, y], op.results)
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for i, j in batch + contract:
        right[j] = i
    result = [i for i, _ in batch] + [f for f in left + right if (f in left) != (f in right)]
    inner = tuple(i for i, _ in contract)
    flops = 2 * op.spec.size * math.prod(x.shape[i] for i in inner)
    adds_up = op.spec.dtype in ("f32", "f64", "i32", "i64", "complex<f32>", "complex<f64>")
    xs, ys, out = (
        [(f,) if adds_up or f not in inner else () for f in factors]
        for factors in (left, right, result)
    )
    return Split([xs, ys], [out], inner if adds_up else (), flops)


def _declared(rule: str, operands: Sequence[Spec], results: Sequence[Spec]) -> Split:
    """The factors of a Shardy rule that are a whole dim of every result, and need no more."""
    match = _SHARDY_RULE.match(rule)
    terms = [
        [word.strip() for word in term.split(",") if word.strip()]
        for term in re.findall(r"\[(.*?)\]", match[0] if match else "")
    ]
    if list(map(len, terms)) != [spec.ndim for spec in (*operands, *results)]:
        return whole(operands, results)
    special = re.findall(r"\w+=\{(.*?)\}", rule)
    joined = [word for term in terms for word in term if not re.fullmatch(r"[a-z](_\d+)?", word)]
    barred = set(re.findall(r"[a-z](?:_\d+)?", " ".join(special + joined)))
    free = [
        word
        for word in terms[-1]
        if word not in (*barred, *joined) and all(word in term for term in terms[len(operands) :])
    ]
    patterns: list[Pattern] = [
        [(free.index(word),) if word in free else () for word in term] for term in terms
    ]
    return Split(patterns[: len(operands)], patterns[len(operands) :])
