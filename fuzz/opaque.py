"""Opaque ops, with NumPy stand-ins for the code that only XLA or PyTorch could run.

A stand-in moves or sums elements along just those dims that its op may not split freely, so any
other split changes its result.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from parcomp.dialects import opaque, xla
from parcomp.ir.attributes import spec_of
from parcomp.ir.builder import KINDS
from parcomp.sharding.spec import FLOATS, Spec

KINDS_OF_TORCH = (opaque.OpaqueOp, opaque.OpaqueGradientOp)
OPAQUE = (xla.OpaqueOp, *KINDS_OF_TORCH)
_CODE = "stand-in"


def _shared_dims(draft, sizes):
    return [(dim,) if size and draft.chance(0.8) else () for dim, size in enumerate(sizes)]


def _reversal(draft):
    """Two results: each row reversed, and its first element."""
    x, shape = draft.pick(ndim=(1, 4))
    spec, rows = spec_of(x), _shared_dims(draft, shape[:-1])
    dims = xla.dims_text([[*rows, ()]], [[*rows, ()], rows])
    results = (spec, Spec(shape[:-1], spec.dtype))
    return draft.b.op(xla.OpaqueOp, x, what="reversal", dims=dims, results=results)


def _product(draft):
    x, shape = draft.pick(FLOATS, (1, 3))
    *batch, inner = shape
    w = draft.operand((inner, width := draft.size()), x)
    *rows, summed, columns = _shared_dims(draft, (*shape, width))
    attrs = {
        "dims": xla.dims_text([[*rows, summed], [summed, columns]], [[*rows, columns]]),
        "summed": summed,
        "flops": 2 * spec_of(x).size * width,
        "results": (Spec((*batch, width), spec_of(x).dtype),),
    }
    return [draft.b.op(xla.OpaqueOp, x, w, what="product", **attrs)]


def _barrier(draft):
    return [draft.b.op(xla.AnnotationOp, draft.pick()[0], what=xla.BARRIER)]


def _operator(draft):
    x, shape = draft.pick(FLOATS)
    attrs = {"results": (spec_of(x),) * 2, "stacked": bool(shape) and draft.chance(0.7)}
    return draft.b.op(opaque.OpaqueOp, x, draft.operand(shape, x), code=_CODE, **attrs)


def opaque_op(draft, needs_gradient):
    """The results of one. Those of XLA have no gradient."""
    draws = [_operator, _operator, _barrier]
    if not needs_gradient:
        draws += [_reversal, _reversal, _product, _product]
    return draft.rng.choice(draws)(draft)


def _evaluate_xla(x, *others, what, **_):
    if what == "reversal":
        return x[..., ::-1], x[..., :1].sum(-1)
    if what == "product":
        return x @ others[0]
    raise xla.only_on_xla(what)


def _flipped(x, stacked):
    return np.flip(x, tuple(range(stacked, x.ndim)))


def _evaluate_operator(x, y, *, stacked, **_):
    return _flipped(x, stacked) * y, _flipped(y, stacked)


def _evaluate_gradient(first, second, x, y, *, stacked, **_):
    return _flipped(first * y, stacked), first * _flipped(x, stacked) + _flipped(second, stacked)


def _evaluating(kind, function):
    return mock.patch.object(kind, "evaluate", staticmethod(function), create=True)


@contextmanager
def standing_in():
    """Lets NumPy run these ops, and lets a saved case name those of PyTorch."""
    with (
        _evaluating(xla.OpaqueOp, _evaluate_xla),
        _evaluating(opaque.OpaqueOp, _evaluate_operator),
        _evaluating(opaque.OpaqueGradientOp, _evaluate_gradient),
        mock.patch.dict(KINDS, {kind.name: kind for kind in KINDS_OF_TORCH}),
    ):
        yield
