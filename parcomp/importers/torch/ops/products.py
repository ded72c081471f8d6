"""Matrix products. Their batch dims stay apart, so that each can be split."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from parcomp.dialects.nn import contractions
from parcomp.dialects.nn.views import ReshapeOp, TransposeOp
from parcomp.importers.torch.ops.table import AtenBuilder, aten, axis
from parcomp.ir.attributes import Value, spec_of
from parcomp.sharding.spec import Dims


@aten("linear")
def linear(b: AtenBuilder, x: Value, weight: Value, bias: Value | None) -> Value:
    product = b.matmul(b.typed(x), b.typed(weight), transpose_b=spec_of(weight).ndim == 2)
    return b.add(product, b.typed(bias)) if bias else product


@aten("matmul mm bmm mv dot _int_mm")
def matmul(b: AtenBuilder, x: Value, y: Value) -> Value:
    ndim = spec_of(y).ndim
    swapped = (*range(ndim - 2), ndim - 1, ndim - 2)
    if isinstance(y.owner, TransposeOp) and y.owner.signature.attrs["perm"] == swapped:
        return b.matmul(b.typed(x), b.typed(y.owner.inputs[0]), transpose_b=True)
    return b.matmul(b.typed(x), b.typed(y))


@aten("addmm baddbmm addmv")
def addmm(b: AtenBuilder, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    # A model that flattens its batch dims just for this op gets them back.
    if isinstance(x.owner, ReshapeOp) and spec_of(bias).ndim < spec_of(y).ndim == 2:
        (source,) = x.owner.inputs
        if spec_of(source).ndim > 2 and spec_of(source).shape[-1] == spec_of(x).shape[-1]:
            x = source
    total = matmul(b, x, y)
    if alpha != 1:
        total = b.mul(total, alpha)
    if beta:
        total = b.add(total, b.typed(bias) if beta == 1 else b.mul(b.typed(bias), beta))
    return b.shaped(total, b.out.shape)


@aten("tensordot")
def tensordot(b: AtenBuilder, x: Value, y: Value, left: Dims, right: Dims) -> Value:
    xs = [f"x{d}" for d in range(spec_of(x).ndim)]
    ys = [f"y{d}" for d in range(spec_of(y).ndim)]
    for i, j in zip(left, right):
        ys[axis(y, j)] = xs[axis(x, i)]
    out = [label for label in xs + ys if not (label in xs and label in ys)]
    return _contracted(b, [(x, xs), (y, ys)], out)


@aten("bilinear")
def bilinear(b: AtenBuilder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    product = einsum(b, "...i,oij,...j->...o", [x, weight, y])
    return b.add(product, b.typed(bias)) if bias else product


@aten("einsum")
def einsum(b: AtenBuilder, equation: str, operands: Sequence[Value], path: Any = None) -> Value:
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = inputs.split(",")
    spans = [spec_of(x).ndim - len(t) + 1 if "." in t else 0 for x, t in zip(operands, terms)]
    if not arrow:
        output = "." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))

    def labels(term: str, span: int) -> list[str]:
        before, dots, after = term.partition(".")
        return [*before, *(f".{d}" for d in range(-span, 0) if dots), *after]

    labelled = [(x, labels(term, span)) for x, term, span in zip(operands, terms, spans)]
    return _contracted(b, labelled, labels(output, max(spans)))


Term = tuple[Value, list[str]]


def _contracted(b: AtenBuilder, terms: Sequence[Term], out: list[str]) -> Value:
    """Multiplies from left to right, and sums over each label as early as it can."""
    first, *others = (_plain(b, b.typed(x), labels) for x, labels in terms)
    x, xs = first
    for i, (y, ys) in enumerate(others):
        later = {*out, *itertools.chain(*(labels for _, labels in others[i + 1 :]))}
        x, xs = _summed(b, x, xs, later.union(ys))
        y, ys = _summed(b, y, ys, later.union(xs))
        kept = [label for label in dict.fromkeys(out + xs + ys) if label in later]
        kept = [label for label in kept if label in xs + ys]
        x, xs = contractions.einsum(b, x, xs, y, ys, kept), kept
    x, xs = _summed(b, x, xs, set(out))
    return b.permuted(x, [xs.index(label) for label in out if label in xs])


def _plain(b: AtenBuilder, x: Value, labels: list[str]) -> Term:
    """Without dims of size 1, which broadcast, and with the diagonal of a repeated label."""
    sized = [(label, size) for label, size in zip(labels, spec_of(x).shape) if size != 1]
    x, labels = b.shaped(x, [size for _, size in sized]), [label for label, _ in sized]
    for label, size in dict(sized).items():
        if len(dims := tuple(d for d, other in enumerate(labels) if other == label)) > 1:
            x = b.gather(x, *[b.positions((size,), 0)] * len(dims), dims=dims)
            labels = [label, *(other for other in labels if other != label)]
    return x, labels


def _summed(b: AtenBuilder, x: Value, labels: list[str], needed: set[str]) -> Term:
    if axes := tuple(d for d, label in enumerate(labels) if label not in needed):
        x = b.reduce_sum(x, axes=axes)
    return x, [label for label in labels if label in needed]
