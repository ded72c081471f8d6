"""The steps that take a tensor from one layout to another.

The time model prices the very steps that the lowering emits. No step leaves a device with more
than it holds at one of the two ends, padding aside. Reductions apart, a device receives no more
than its new shard: where plain collectives would bring more, one exchange does the work.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from parcomp.sharding.layout import (
    Axes,
    Axis,
    Layout,
    as_set,
    block,
    count,
    divided,
    is_strided,
    merged,
)
from parcomp.sharding.spec import Dims


class ReshardStep(NamedTuple):
    """One op of a reshard, and the local shape that it leaves.

    `kind` is the name of a `dist` op, or one of three local steps: `reshape`, `resize` (add or
    drop padding) and `keep_first` (turn copies into a pending sum).
    """

    kind: str
    attrs: dict[str, Any]
    shape: Dims = ()


@lru_cache(maxsize=1 << 17)
def plan_reshard(shape: Dims, source: Layout, target: Layout) -> tuple[ReshardStep, ...]:
    if source == target:
        return ()
    if target.partial and (target.partial, target.reduce) != (source.partial, source.reduce):
        kept = source.partial if source.reduce == "sum" else ()
        digits = _common_digits([*kept, *target.partial])
        fresh = set(_cut(target.partial, digits)) - set(_cut(kept, digits)) if digits else set()
        if not digits or fresh:
            copies = as_set(fresh) if digits else target.partial
            pending = as_set(set(_cut(target.partial, digits)) - fresh) if digits else ()
            last = ReshardStep("keep_first", {"over": copies}, target.local_shape(shape))
            return (*plan_reshard(shape, source, Layout(target.dims, pending)), last)
    if (view := _even_view(shape, source, target)) and (moves := _moves(*view[2:])) is not None:
        return tuple(_through_view(shape, source, target, view[0], view[1], moves))
    attrs = {"whole": shape, "source": source.dims, "target": target.dims}
    return (
        *plan_reshard(shape, source, source.without_partial),
        ReshardStep("exchange", attrs, target.local_shape(shape)),
        *plan_reshard(shape, target.without_partial, target),
    )


def _even_view(
    shape: Dims, source: Layout, target: Layout
) -> tuple[Dims, Dims, Layout, Layout] | None:
    """A padded shape, and that cut into finer dims on which both layouts are even runs."""
    padded: list[int] = []
    fine: list[int] = []
    sources: list[Axes] = []
    targets: list[Axes] = []
    for dim in map(_even_dim, shape, source.dims, target.dims):
        if dim is None:
            return None
        padded.append(dim.padded)
        fine += dim.fine
        sources += dim.source
        targets += dim.target
    fine_source = Layout(tuple(sources), source.partial, source.reduce)
    fine_target = Layout(tuple(targets), target.partial, target.reduce)
    return tuple(padded), tuple(fine), fine_source, fine_target


class _EvenDim(NamedTuple):
    """A dim's padded size, its finer dims, and their axes at both ends of a reshard."""

    padded: int
    fine: Dims
    source: list[Axes]
    target: list[Axes]


@lru_cache(maxsize=1 << 14)
def _even_dim(size: int, before: Axes, after: Axes) -> _EvenDim | None:
    extents = {block(size, axes) * count(axes) for axes in (before, after) if axes}
    if len(extents) > 1:
        return None
    padded = extents.pop() if extents else size
    cuts = sorted({1, padded, *_run_starts(before), *_run_starts(after)})
    if size == 0 or len(cuts) <= 2:
        fine: Dims = (padded,)
    elif any(high % low for low, high in itertools.pairwise(cuts)):
        return None
    else:
        fine = tuple(high // low for low, high in itertools.pairwise(cuts))
    source, target = (
        divided(fine, axes[:-1] if axes and not axes[-1].stride else axes)
        for axes in (before, after)
    )
    if source is None or target is None:
        return None
    return _EvenDim(padded, fine, source, target)


def _run_starts(axes: Axes) -> Iterator[int]:
    """Where a device digit follows a kept one, as the product of the digits above it."""
    if is_strided(axes):
        for i, axis in enumerate(axes):
            if not axis.stride:
                yield math.prod(above.size for above in axes[: i + 1])


def _through_view(
    shape: Dims,
    source: Layout,
    target: Layout,
    padded: Dims,
    fine: Dims,
    moves: tuple[tuple[ReshardStep, Layout, Layout], ...],
) -> Iterator[ReshardStep]:
    if padded != shape and source.local_shape(padded) != source.local_shape(shape):
        yield ReshardStep("resize", {}, source.local_shape(padded))
    first = moves[0][1].local_shape(fine) if moves and fine != padded else None
    if first and first != source.local_shape(padded):
        yield ReshardStep("reshape", {}, first)
    for step, _, after in moves:
        attrs = {**step.attrs, "whole": fine} if step.kind == "exchange" else step.attrs
        yield ReshardStep(step.kind, attrs, after.local_shape(fine))
    if first and moves[-1][2].local_shape(fine) != target.local_shape(padded):
        yield ReshardStep("reshape", {}, target.local_shape(padded))
    if padded != shape and target.local_shape(padded) != target.local_shape(shape):
        yield ReshardStep("resize", {}, target.local_shape(shape))


def _common_digits(axes: list[Axis]) -> Dims:
    """The strides at which to cut `axes` into shared digits; empty if they do not nest."""
    bounds = sorted({1, *[a.stride for a in axes], *[a.stride * a.size for a in axes]})
    return () if any(high % low for low, high in itertools.pairwise(bounds)) else tuple(bounds)


@lru_cache(maxsize=1 << 12)
def _cut(axes: Axes, bounds: Dims) -> Axes:
    digits = [Axis(high // low, low) for low, high in itertools.pairwise(bounds)][::-1]
    return tuple(d for a in axes for d in digits if a.stride <= d.stride < a.stride * a.size)


@lru_cache(maxsize=1 << 16)
def _moves(source: Layout, target: Layout) -> tuple[tuple[ReshardStep, Layout, Layout], ...] | None:
    """Each collective with the layouts before and after it; None if the digits do not nest."""
    bounds = _common_digits([*source.axes, *source.partial, *target.axes, *target.partial])
    if not bounds:
        return None
    state = _State(source, target, bounds)
    moves, before = [], source
    while step := state.advance():
        moves.append((step, before, before := state.layout()))
    first = next((i for i, (step, _, _) in enumerate(moves) if step.kind in _MOVING), len(moves))
    # Shares are counted in units of which every shard is a whole number.
    whole = bounds[-1] ** 2
    if sum(_received(step, after, whole) for step, _, after in moves[first:]) > whole // count(
        target.axes
    ):
        start = moves[first][1]
        direct = ReshardStep("exchange", {"source": start.dims, "target": before.dims})
        moves[first:] = [(direct, start, before)]
    return tuple(moves)


_MOVING = ("all_to_all", "permute", "all_gather", "exchange")


def _received(step: ReshardStep, after: Layout, whole: int) -> int:
    """How much of a tensor of size `whole` reaches one device in a step."""
    if step.kind not in _MOVING:
        return 0
    shard = whole // count(after.axes)
    in_group = step.kind in ("all_to_all", "all_gather")
    return shard - shard // count(step.attrs["over"]) if in_group else shard


class _State:
    """A layout on its way to the target, in digits that both ends share."""

    def __init__(self, source: Layout, target: Layout, bounds: Dims) -> None:
        self.dims = [list(_cut(axes, bounds)) for axes in source.dims]
        self.wanted = [list(_cut(axes, bounds)) for axes in target.dims]
        self.pending = set(_cut(source.partial, bounds)) - set(_cut(target.partial, bounds))
        self.reduce = source.reduce
        self.fewest_shards = min(count(source.axes), count(target.axes))

    def layout(self) -> Layout:
        return Layout(tuple(map(merged, self.dims)))

    def advance(self) -> ReshardStep | None:
        """Makes the first move that applies. Shrinking first keeps the later ones small."""
        if self.dims == self.wanted and not self.pending:
            return None
        used = self.pending.union(*self.dims)
        for d, missing in self._missing():
            if free := list(itertools.takewhile(lambda digit: digit not in used, missing)):
                self.dims[d] += free
                return ReshardStep("slice", {"over": merged(free), "dim": d})
        for d, missing in self._missing():
            if summed := list(itertools.takewhile(self.pending.__contains__, missing)):
                self.dims[d] += summed
                self.pending -= set(summed)
                attrs = {"over": merged(summed), "dim": d, "reduce": self.reduce}
                return ReshardStep("reduce_scatter", attrs)
        if self.pending:
            over, self.pending = as_set(self.pending), set()
            return ReshardStep("all_reduce", {"over": over, "reduce": self.reduce})
        return self._all_to_all() or self._permute() or self._all_gather() or self._exchange()

    def _missing(self) -> Iterator[tuple[int, list[Axis]]]:
        """For each dim that is right so far, the digits that it still lacks."""
        for d, (have, want) in enumerate(zip(self.dims, self.wanted)):
            if len(have) < len(want) and want[: len(have)] == have:
                yield d, want[len(have) :]

    def _all_to_all(self) -> ReshardStep | None:
        for d, missing in self._missing():
            for e, have in enumerate(self.dims):
                if missing[0] in have:
                    tail = have[have.index(missing[0]) :]
                    if tail == missing[: len(tail)]:
                        del have[-len(tail) :]
                        self.dims[d] += tail
                        return ReshardStep(
                            "all_to_all", {"over": merged(tail), "gather": e, "split": d}
                        )
        return None

    def _permute(self) -> ReshardStep | None:
        if any(count(tuple(a)) != count(tuple(b)) for a, b in zip(self.dims, self.wanted)):
            return None
        moved = [(a, b) for a, b in zip(self.dims, self.wanted) if a != b]
        old, new = [d for a, _ in moved for d in a], [d for _, b in moved for d in b]
        # Each side is completed with the other's digits, so that the move is one to one.
        over, to = old + [d for d in new if d not in old], new + [d for d in old if d not in new]
        self.dims = [list(want) for want in self.wanted]
        return ReshardStep("permute", {"over": merged(over), "to": merged(to)})

    def _all_gather(self) -> ReshardStep | None:
        needed = set().union(*self.wanted)
        shards = count(tuple(itertools.chain(*self.dims)))
        for d, (have, want) in enumerate(zip(self.dims, self.wanted)):
            spare = list(itertools.takewhile(lambda digit: digit not in needed, reversed(have)))
            rest = have[: len(have) - len(spare)]
            # A dim that would be sliced again afterwards is better served by one exchange.
            final = rest == want or not want
            if spare and final and shards >= self.fewest_shards * count(tuple(spare)):
                self.dims[d] = rest
                return ReshardStep("all_gather", {"over": merged(reversed(spare)), "dim": d})
        return None

    def _exchange(self) -> ReshardStep:
        source = self.layout().dims
        self.dims = [list(want) for want in self.wanted]
        return ReshardStep("exchange", {"source": source, "target": self.layout().dims})
