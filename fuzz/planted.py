"""Faults to plant in rules, passes and collectives, which show that the program fuzzer bites."""

import sys
from contextlib import contextmanager
from unittest import mock

from parcomp.dialects import control, dist, xla
from parcomp.dialects.nn import elementwise, indexing, reductions
from parcomp.ir.op import LIVE_SIGNATURES, signature_of
from parcomp.passes.lowering import borders
from parcomp.passes.training import set_precision
from parcomp.sharding.layout import as_set


def _wrapped(owner, name, wrapper):
    """Replaces a function by `wrapper(function, *arguments)`."""
    original = getattr(owner, name)

    def faulty(*args, **kwargs):
        return wrapper(original, *args, **kwargs)

    return mock.patch.object(
        owner, name, staticmethod(faulty) if isinstance(owner, type) else faulty
    )


def _collective(kind, **changes):
    def collect(original, xs, **attrs):
        return original(xs, **attrs | {key: change(attrs[key]) for key, change in changes.items()})

    return _wrapped(kind, "collect", collect)


def _as_scan(loop):
    return {"trips": loop.trips, "reverse": loop.reverse, "conditional": False}


def _as_one(retype, constant, *rest):
    attrs = constant.kind.read(constant.attrs | {"value": 1})
    return retype(signature_of(constant.kind, (), attrs), *rest)


class _MaximumRule(xla.OpaqueRule):
    def __init__(self, *args):
        super().__init__(*args)
        self.reduce = "max"


FAULTS = {
    "unary ops claim to be linear": mock.patch.object(
        elementwise.Unary, "linear", True, create=True
    ),
    "a pending maximum is summed": _wrapped(
        reductions,
        "reduction_rule",
        lambda rule, *args, **kw: rule(*args, **kw | {"reduce": "sum"}),
    ),
    "a running sum splits its dim": mock.patch.object(
        reductions, "along", lambda x, dim, dtype: elementwise.pointwise([x], dtype)
    ),
    "a lookup forgets its offset": mock.patch.object(
        indexing, "_rebased", lambda b, site, slot, indices, dims: list(indices)
    ),
    "a halo starts one element late": _wrapped(
        borders,
        "with_halo",
        lambda fetch, b, x, d, halo, *rest: fetch(
            b, x, d, halo._replace(start=halo.start + 1), *rest
        ),
    ),
    "padding is not masked": mock.patch.object(borders, "masked", lambda b, x, *_: x),
    "all-gather sorts its group": _collective(dist.AllGatherOp, over=as_set),
    "all-reduce covers only one axis": _collective(dist.AllReduceOp, over=lambda axes: axes[:1]),
    "reduce-scatter always sums": _collective(dist.ReduceScatterOp, reduce=lambda _: "sum"),
    "permute shifts the wrong way": _collective(dist.PermuteOp, shift=lambda shift: -shift),
    "a while loop runs its assumed trips": mock.patch.object(
        control.ScanOp, "course", property(_as_scan)
    ),
    "an opaque op's sum is taken for a maximum": mock.patch.object(xla, "OpaqueRule", _MaximumRule),
    "a precision loses its constants": _wrapped(set_precision, "_constant_in", _as_one),
}


def _forget():
    """Signatures hold rules, and most of what is derived from one is memoised."""
    LIVE_SIGNATURES.clear()
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith("parcomp.") else ():
            if hasattr(member, "cache_info") and member.cache_info().maxsize:
                member.cache_clear()


@contextmanager
def planted(name):
    _forget()
    try:
        with FAULTS[name]:
            yield
    finally:
        _forget()
