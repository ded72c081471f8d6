"""An op's rule: which dims move together, and which are reduced.

A rule names the op's *factors* (its loop indices) and says which of them make up each dim.
A *placement* gives device axes to the factors. Layouts, candidates, costs and the local op
all follow from the two.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from parcomp.sharding.layout import (
    Axes,
    Layout,
    as_set,
    block,
    count,
    divided,
    fits,
    is_even,
    is_strided,
    joined,
    nests,
)
from parcomp.sharding.spec import Dims, DType, Spec

RESULT = -1
"""The slot of an op's first result. Operands have the slots 0, 1, ..., and further results
count down from here: result `k` has the slot `RESULT - k`."""


@dataclass(frozen=True, eq=False)
class Factor:
    """A loop index. A result that lacks it is reduced over it."""

    size: int
    contiguous: bool = False
    """The local op works from an offset, so a shard must be one run."""
    even: bool = False
    """Padding cannot be masked out, so the split must divide."""


class Halo(NamedTuple):
    """An operand dim that is read through a sliding window.

    Index `i` of the factor reads `span` elements from `start + i * stride`, in the dim spread
    out by `dilation`. Elements outside the dim are the identity of the rule's reduction.
    """

    factor: Factor
    extent: int
    start: int
    stride: int
    span: int
    dilation: int = 1


Dim = Factor | int | Halo | tuple[Factor | int, ...]
"""A factor, a size that is never split, a window, or several parts with the major one first."""

Part = tuple[int, int]
"""A size and the position of its factor, or -1 for a part that is never split."""


class Placement(NamedTuple):
    """The axes of each factor. A linear op may also let a sum stay pending on `partial`."""

    factors: tuple[Axes, ...]
    partial: Axes = ()

    @property
    def counts(self) -> Dims:
        return tuple(map(count, self.factors))

    @property
    def axes(self) -> Axes:
        return tuple(a for a in itertools.chain(*self.factors, self.partial) if a.stride)


def factors_of(x: Spec) -> list[Factor]:
    return [Factor(size) for size in x.shape]


class Rule:
    """The dims of each operand and of the result, in terms of factors.

    `order` is the order in which split counts take device digits; by default factors stand as
    they first appear. `linear` promises that the op on sums is the sum of the ops. `flops`
    counts the arithmetic of a contraction, and is 0 for ops that memory traffic bounds.
    A `view` only renames elements, so an engine neither copies nor computes for it.
    An op with several results lists the dims and the dtype of the others as `more_results`.
    The `inner` factors are reduced inside the op and yet stay in its one result, as in a softmax.
    Devices that split the factor `home` have different experts, and exchange rows inside the op.
    """

    is_kernel = False
    """Whether the op runs apart from its neighbours, even if it is no contraction."""

    def __init__(
        self,
        operands: Sequence[Sequence[Dim]],
        result: Sequence[Dim],
        dtype: DType,
        *,
        order: Sequence[Factor] = (),
        reduce: str = "sum",
        linear: bool = False,
        flops: int = 0,
        view: bool = False,
        more_results: Sequence[tuple[Sequence[Dim], DType]] = (),
        inner: Sequence[Factor] = (),
        home: Factor | None = None,
    ) -> None:
        results = [(result, dtype), *more_results]
        tensors = [*operands, *(dims for dims, _ in reversed(results))]
        parts = (part for dims in tensors for dim in dims for part in _parts(dim))
        self.factors = tuple(dict.fromkeys([*order, *(f for f in parts if isinstance(f, Factor))]))
        self.reduce, self.linear, self.flops, self.view = reduce, linear, flops, view
        self.halos = {
            (slot, d): dim
            for slot, dims in enumerate(operands)
            for d, dim in enumerate(dims)
            if isinstance(dim, Halo)
        }
        self.slots = tuple(tuple(map(self._numbered, dims)) for dims in tensors)
        self.specs = tuple(Spec(self.shape(RESULT - k), d) for k, (_, d) in enumerate(results))
        self.spec = self.specs[0]
        self._reduced_in = [self._absent_from(dims) for dims, _ in results]
        self.reduced = tuple(sorted(set().union(*self._reduced_in)))
        """The positions of the factors that some result lacks."""
        assert not (inner and more_results), "an op with inner factors has one result"
        self.inner = tuple(map(self.factors.index, inner))
        self.home = None if home is None else self.factors.index(home)
        limits = tuple([(f.size, f.contiguous, f.even) for f in self.factors])
        structure = type(self), limits, self.slots, tuple(self._reduced_in), reduce, linear
        self.twin = _BY_STRUCTURE.setdefault(structure, self)
        """The rule that stands for all that give every placement the same layouts as this one, as
        those of `exp` and `tanh` on one shape do. They share what is derived for any of them."""
        self._layouts: dict[Placement, tuple[Layout, ...] | None] = (
            {} if self.twin is self else self.twin._layouts
        )

    def _absent_from(self, dims: Sequence[Dim]) -> Dims:
        kept = {part for dim in dims for part in _parts(dim)}
        return tuple(i for i, factor in enumerate(self.factors) if factor not in kept)

    def _numbered(self, dim: Dim) -> tuple[Part, ...]:
        if isinstance(dim, Halo):
            return ((dim.extent, self.factors.index(dim.factor)),)
        parts = [
            (p.size, self.factors.index(p)) if isinstance(p, Factor) else (p, -1)
            for p in _parts(dim)
        ]
        if any(size == 0 for size, _ in parts):
            return ((0, -1),)
        return tuple(part for part in parts if part[0] > 1) or ((1, -1),)

    def shape(self, slot: int) -> Dims:
        return tuple(math.prod(size for size, _ in dim) for dim in self.slots[slot])

    @property
    def replicated(self) -> Placement:
        return Placement(((),) * len(self.factors))

    def completed(self, placement: Placement) -> Placement:
        """A stored placement, with the factors that the rule has gained since it was written."""
        return placement

    def layouts(self, placement: Placement) -> tuple[Layout, ...]:
        """The layout in each slot: of the operands, and last of the first result."""
        layouts = self._layouts.get(placement) or self._derive(placement)
        assert layouts is not None, f"illegal placement {placement}"
        return layouts

    def allows(self, placement: Placement, devices: int) -> bool:
        known = placement in self._layouts
        layouts = self._layouts[placement] if known else self._derive(placement)
        return layouts is not None and _fits_devices(placement, devices)

    def _derive(self, placement: Placement) -> tuple[Layout, ...] | None:
        self._layouts[placement] = None
        if len(placement.factors) != len(self.factors) or (placement.partial and not self.linear):
            return None
        if not all(map(_accepts, self.factors, placement.factors)):
            return None
        layouts = []
        for dims in self.slots:
            axes = [_dim_axes(parts, placement.factors) for parts in dims]
            if None in axes:
                return None
            layouts.append(Layout(tuple(axes), placement.partial))  # type: ignore[arg-type]
        for k, reduced in enumerate(self._reduced_in):
            if not reduced and not placement.partial:
                continue
            summed = (axis for f in reduced for axis in placement.factors[f])
            if pending := as_set([*placement.partial, *summed]):
                layouts[RESULT - k] = Layout(layouts[RESULT - k].dims, pending, self.reduce)
        self._layouts[placement] = result = tuple(layouts)
        return result

    def splits_inner(self, placement: Placement) -> bool:
        """Whether devices must then communicate in the middle of the op."""
        return any(placement.factors[factor] for factor in self.inner)

    def expert_axes(self, placement: Placement) -> Axes:
        """The axes along which devices have different experts."""
        return () if self.home is None else placement.factors[self.home]

    def share(self, placement: Placement) -> float:
        """The part of the op's work that falls to one device."""
        shards = zip(self.factors, placement.factors)
        return math.prod(block(f.size, axes) / f.size for f, axes in shards if axes)

    def adopt(self, placement: Placement, slot: int, layout: Layout, devices: int) -> Placement:
        """`placement`, with as much of a neighbour's layout as its unsplit factors can take."""
        for dim, axes in zip(self.slots[slot], layout.dims):
            shares = divided(tuple(size for size, _ in dim), axes) if axes else None
            for (_, f), share in zip(dim, shares or ()):
                if f >= 0 and share and not placement.factors[f]:
                    factors = (*placement.factors[:f], share, *placement.factors[f + 1 :])
                    if self.allows(trial := Placement(factors, placement.partial), devices):
                        placement = trial
        return placement


_BY_STRUCTURE: WeakValueDictionary[tuple, Rule] = WeakValueDictionary()


@lru_cache(maxsize=1 << 16)
def _fits_devices(placement: Placement, devices: int) -> bool:
    return nests(placement.axes, devices)


def _parts(dim: Dim) -> tuple[Factor | int, ...]:
    if isinstance(dim, Halo):
        return (dim.factor,)
    return dim if isinstance(dim, tuple) else (dim,)


def _dim_axes(parts: tuple[Part, ...], factors: tuple[Axes, ...]) -> Axes | None:
    if len(parts) == 1:  # As nearly all are.
        _, factor = parts[0]
        return factors[factor] if factor >= 0 else ()
    return joined([(size, factors[factor] if factor >= 0 else ()) for size, factor in parts])


def _accepts(factor: Factor, axes: Axes) -> bool:
    if not axes:
        return True
    if factor.size < 2 or not fits(factor.size, axes):
        return False
    if factor.contiguous and (is_strided(axes) or not axes[-1].stride):
        return False
    return not factor.even or is_even(factor.size, axes)
