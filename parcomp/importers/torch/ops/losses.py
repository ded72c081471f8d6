"""Classification losses. A mean divides by the weight of the labels that are not ignored."""

from __future__ import annotations

from parcomp.importers.torch.ops.table import AtenBuilder, aten, is_float
from parcomp.ir.attributes import Value, spec_of

_NONE, _MEAN = 0, 1


def _class_dim(scores: Value) -> int:
    return min(spec_of(scores).ndim - 1, 1)


def _total(b: AtenBuilder, x: Value) -> Value:
    return b.reduce_sum(x, axes=tuple(range(spec_of(x).ndim)))


def _over_classes(b: AtenBuilder, x: Value, weight: Value | None) -> Value:
    if weight:
        x = b.mul(x, b.per_channel(b.to(weight, spec_of(x).dtype), spec_of(x).ndim))
    return b.reduce_sum(x, axes=(_class_dim(x),))


@aten("nll_loss nll_loss_nd nll_loss2d")
def nll_loss(
    b: AtenBuilder,
    scores: Value,
    labels: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    smoothing: float = 0,
) -> Value:
    dim, shape = _class_dim(scores), spec_of(scores).shape
    labels = b.shaped(b.to(labels, "i64"), shape[:dim] + shape[dim + 1 :])
    batch = tuple((d, d - (d > dim)) for d in range(len(shape)) if d != dim)
    picked = b.wide(b.gather(scores, labels, dims=(dim,), batch=batch))
    counted = b.compare(labels, ignored, test="ne")
    shares = b.wide(counted)
    if weight:
        shares = b.select(counted, b.wide(b.gather(weight, labels, dims=(0,))), 0)
        picked = b.mul(picked, shares)
    if smoothing:
        spread = b.mul(b.wide(_over_classes(b, scores, weight)), smoothing / shape[dim])
        picked = b.add(b.mul(picked, 1 - smoothing), spread)
    losses = b.select(counted, b.neg(picked), 0)
    if reduction == _NONE:
        return losses
    return b.div(_total(b, losses), _total(b, shares)) if reduction == _MEAN else _total(b, losses)


@aten("cross_entropy_loss")
def cross_entropy(
    b: AtenBuilder,
    logits: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Value:
    dim = _class_dim(logits)
    scores = b.log_softmax(b.typed(logits), dim=dim)
    if not is_float(target):
        return nll_loss(b, scores, target, weight, reduction, ignored, smoothing)
    target = b.wide(target)
    if smoothing:
        target = b.add(b.mul(target, 1 - smoothing), smoothing / spec_of(logits).shape[dim])
    losses = b.neg(_over_classes(b, b.mul(b.wide(scores), target), weight))
    if reduction == _NONE:
        return losses
    total = _total(b, losses)
    return b.div(total, spec_of(losses).size) if reduction == _MEAN else total
