"""Reductions over dims and over windows.

A reducer is recognised by what it computes: it runs on fresh nodes, and since equal ops are one
node, its result either is that of a known formula or is not. Any other reducer runs on slices.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from parcomp.dialects.nn.base import check_dims, replaced
from parcomp.dialects.nn.windows import Window, windows
from parcomp.importers.stablehlo.algebra import REDUCTIONS, Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node, splat
from parcomp.importers.stablehlo.lowering.contractions import window_attrs
from parcomp.importers.stablehlo.lowering.table import Refusal, lowers
from parcomp.sharding.spec import (
    BOOL,
    FLOATS,
    INTEGERS,
    DType,
    Spec,
    identity,
)

Reducer = Callable[..., list[Node]]

COMBINERS = {how: kind for kind, how in REDUCTIONS.items()}
_MOST_TAPS = 4096


def scalars(g: Algebra, like: Sequence[Node]) -> list[Node]:
    return [g.input(Spec((), x.dtype)) for x in like]


def reduction_of(g: Algebra, reducer: Reducer, dtype: DType) -> str | None:
    """`sum`, `prod`, `max` or `min`, if the reducer is one of them."""
    a, b = g.input(Spec((), dtype)), g.input(Spec((), dtype))
    (y,) = reducer(a, b)
    if set(y.operands) != {a, b}:
        return None
    return ({"bit_or": "max", "bit_and": "min"} if dtype == BOOL else REDUCTIONS).get(y.kind)


def is_iota(g: Algebra, x: Node, dim: int) -> bool:
    """Whether each element is its own index along `dim`."""
    thin, size = g.thin(x), x.shape[dim]
    padded = (1,) * (x.ndim - thin.ndim) + thin.shape
    if x.dtype not in INTEGERS or padded != replaced([1] * x.ndim, dim, size):
        return False
    value = thin.known()
    return value is not None and np.array_equal(value.ravel(), np.arange(size))


def applied(g: Algebra, reducer: Reducer, xs: Sequence[Node], ys: Sequence[Node]) -> list[Node]:
    shape = max(xs[0].shape, ys[0].shape, key=len)
    return [g.expand(z, shape) for z in reducer(*xs, *ys)]


def _split(g: Algebra, op: Form, operands: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The tensors and their initial values, in the dtypes that the reducer works in."""
    cast = [g.cast(x, spec.dtype) for x, spec in zip(operands, op.results * 2, strict=True)]
    return cast[: len(op.results)], cast[len(op.results) :]


def _arg_extreme(
    g: Algebra, reducer: Reducer, xs: list[Node], inits: list[Node], dim: int
) -> list[Node] | None:
    """The maximum or minimum with its first index, if that is what the reducer finds."""
    x, index = xs
    if not (x.shape[dim] and is_iota(g, index, dim) and splat(inits[1]) == 0):
        return None
    a, i, b, j = scalars(g, xs * 2)
    combined = reducer(a, i, b, j)
    for how, test in (("max", "gt"), ("min", "lt")):
        wins = g.bit_or(g.compare(a, test, b), g.compare(a, "ne", a))
        first = g.bit_or(wins, g.bit_and(g.compare(a, "eq", b), g.compare(i, "lt", j)))
        neutral = splat(inits[0]) == identity(how, x.dtype)
        if neutral and combined == [g.select(wins, a, b), g.select(first, i, j)]:
            key = x if how == "max" else g.neg(x) if x.dtype in FLOATS else g.bit_not(x)
            where = g.op("argmax", key, dim=dim, dtype="i64" if index.dtype == "i64" else "i32")
            return [g.reduce(x, how, (dim,)), g.cast(where, index.dtype)]
    return None


def _halved(g: Algebra, reducer: Reducer, xs: list[Node], dim: int) -> list[Node]:
    """Combines neighbours until `dim` has one element, which keeps the elements' order."""
    while (size := xs[0].shape[dim]) > 1:
        even = size - size % 2
        left, right = ([g.cut(x, dim, first, even, 2) for x in xs] for first in (0, 1))
        pairs = applied(g, reducer, left, right)
        xs = [g.concat([y, g.cut(x, dim, even, size)], dim) for x, y in zip(xs, pairs)]
    return xs


@lowers("reduce")
def _reduce(g: Algebra, op: Form, *operands: Node) -> list[Node]:
    (reducer,), dims = op.regions, op.ints("dimensions")
    xs, inits = _split(g, op, operands)
    check_dims("dimensions", dims, xs[0].ndim)
    if not xs[0].spec.size:
        return [g.expand(init, op.spec.shape) for init in inits]
    if len(xs) == 1 and (how := reduction_of(g, reducer, xs[0].dtype)):
        return [g.map(COMBINERS[how], g.reduce(xs[0], how, dims), inits[0])]
    if (len(xs), len(dims)) == (2, 1) and (extreme := _arg_extreme(g, reducer, xs, inits, *dims)):
        return extreme
    for dim in sorted(dims, reverse=True):
        xs = _halved(g, reducer, xs, dim)
    return applied(g, reducer, inits, [g.reshape(x, op.spec.shape) for x in xs])


def _running_dim(slides: Sequence[Window]) -> tuple[int, bool] | None:
    """The dim along which the windows are all prefixes, or (True) all suffixes."""
    moving = [(d, w) for d, w in enumerate(slides) if w[1:] != (1, 1, 0, 0, 1, 1)]
    if len(moving) == 1:
        ((dim, w),) = moving
        plain = (w.taps, w.stride, w.dilation, w.spread) == (w.size, 1, 1, 1)
        if plain and sorted((w.low, w.high)) == [0, w.size - 1]:
            return dim, w.high > 0
    return None


def _scanned(g: Algebra, reducer: Reducer, xs: list[Node], dim: int, reverse: bool) -> list[Node]:
    """A running reduction, in which each round doubles the elements that a result covers."""
    size, shift = xs[0].shape[dim], 1
    while shift < size:
        early, late = ([g.cut(x, dim, at, at + size - shift) for x in xs] for at in (0, shift))
        done = [g.cut(x, dim, *((size - shift, size) if reverse else (0, shift))) for x in xs]
        pairs = zip(done, applied(g, reducer, early, late))
        xs = [g.concat(pair[::-1] if reverse else pair, dim) for pair in pairs]
        shift *= 2
    return xs


def _tap_by_tap(
    g: Algebra, reducer: Reducer, xs: list[Node], inits: list[Node], slides: Sequence[Window]
) -> list[Node]:
    if math.prod(w.taps for w in slides) > _MOST_TAPS:
        raise Refusal(f"its own reducer on windows of over {_MOST_TAPS} elements")
    low, high, gaps = zip(*((w.low, w.high, w.spread - 1) for w in slides))
    padded = [g.pad(x, init, low, high, gaps) for x, init in zip(xs, inits)]
    step, totals = tuple(w.stride for w in slides), inits
    for start in itertools.product(*(range(0, w.span, w.dilation) for w in slides)):
        stop = tuple(at + (w.steps - 1) * w.stride + 1 for at, w in zip(start, slides))
        totals = applied(g, reducer, totals, [g.slice(x, start, stop, step) for x in padded])
    return totals


@lowers("reduce_window")
def _reduce_window(g: Algebra, op: Form, *operands: Node) -> list[Node]:
    (reducer,), window = op.regions, op.ints("window_dimensions")
    xs, inits = _split(g, op, operands)
    attrs = window_attrs(op, "window_dilations", "base_dilations")
    slides = windows(xs[0].shape, window, **attrs)
    if not (op.spec.size and xs[0].spec.size):
        return [g.expand(init, op.spec.shape) for init in inits]
    running = _running_dim(slides)
    if len(xs) == 1 and (how := reduction_of(g, reducer, xs[0].dtype)):
        if running:
            y = g.op("cumulative", xs[0], dim=running[0], reduce=how, reverse=running[1])
        else:
            y = g.op("reduce_window", xs[0], reduce=how, window=window, **attrs)
        return [g.map(COMBINERS[how], y, inits[0])]
    if running or not slides:
        return applied(g, reducer, inits, _scanned(g, reducer, xs, *running) if running else xs)
    return _tap_by_tap(g, reducer, xs, inits, slides)


@lowers("chlo.scan")
def _scan(g: Algebra, op: Form, x: Node, *inits: Node) -> list[Node]:
    """A running reduction, as newer releases of JAX write it for a GPU."""
    (body,), dim, reverse = op.regions, op.attrs["dimension"], op.attrs.get("is_reverse", False)
    if len(inits) != 1 or len(op.results) != 2 or not x.spec.size:
        raise Refusal("of several tensors")
    (init,) = inits
    if len(set(body(*scalars(g, [x, init])))) != 1:
        raise Refusal("that gives other than what it carries")
    if not (how := reduction_of(g, lambda a, b: body(a, b)[:1], x.dtype)):
        raise Refusal("with its own reducer")
    start = g.reshape(init, replaced(x.shape, dim, 1))
    y = g.map(COMBINERS[how], g.op("cumulative", x, dim=dim, reduce=how, reverse=reverse), start)
    last = 0 if reverse else x.shape[dim] - 1
    return [y, g.reshape(g.cut(y, dim, last, last + 1), init.shape)]


@lowers("select_and_scatter")
def _select_and_scatter(g: Algebra, op: Form, x: Node, source: Node, init: Node) -> Node:
    select, scatter = op.regions
    a, b = scalars(g, [x, x])
    (keeps,) = select(a, b)
    how = {g.compare(a, "ge", b): "max", g.compare(a, "le", b): "min"}.get(keeps)
    if not how or reduction_of(g, scatter, init.dtype) != ("max" if x.dtype == BOOL else "sum"):
        raise Refusal("other than the gradient of a maximum or minimum")
    wide = "i32" if x.dtype == BOOL else init.dtype
    attrs = window_attrs(op, "", "") | {"window": op.ints("window_dimensions")}
    y = g.op("window_gradient", g.cast(x, wide), g.cast(source, wide), reduce=how, **attrs)
    return g.add(g.cast(y, init.dtype), init)


@lowers("map")
def _map(g: Algebra, op: Form, *operands: Node) -> list[Node]:
    return [g.expand(y, op.spec.shape) for y in op.regions[0](*operands)]
