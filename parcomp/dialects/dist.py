"""The `dist` dialect: what a per-device program needs beyond `nn` ops on local shapes.

`over` lists axes, major first. The devices that differ only on them form a group, ordered by
their coordinates. `collect` gives an op's meaning on the operands of all devices at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from parcomp.dialects.nn.reductions import reduced
from parcomp.ir.attributes import DimAxes, Reduction, Specs, Value, spec_of
from parcomp.ir.builder import register
from parcomp.ir.op import Op, require, signature_of
from parcomp.sharding import shards
from parcomp.sharding.layout import Axes, Layout, coordinate, count, fits, groups, with_coordinate
from parcomp.sharding.routes import Traffic, traffic
from parcomp.sharding.spec import FLOATS, ITEMSIZE, Dims, DType, Spec, dtype_of

Arrays = Sequence[np.ndarray]


class DistOp(Op):
    """An op whose result depends on the rank, or on other devices."""

    communicates: ClassVar[bool] = True

    if TYPE_CHECKING:
        collect: ClassVar[Callable[..., list[np.ndarray]]]

    @property
    def kind(self) -> str:
        return self.name.removeprefix("dist.")


def _scaled(x: Spec, over: Axes, gather: int | None = None, split: int | None = None) -> Spec:
    require(over and all(axis.stride for axis in over), "'over' must list axes such as [8:1]")
    shape = list(x.shape)
    for dim in (gather, split):
        require(dim is None or 0 <= dim < x.ndim, f"{x} has no dim {dim}")
    if gather is not None:
        shape[gather] *= count(over)
    if split is not None:
        shape[split], rest = divmod(shape[split], count(over))
        require(not rest, f"dim {split} of {x} does not divide by {count(over)}; pad it first")
    return Spec(tuple(shape), x.dtype)


def _by_group(xs: Arrays, over: Axes, meet: Callable[[Arrays], Arrays]) -> list[np.ndarray]:
    results = list(xs)
    for group in groups(over, len(xs)):
        for rank, result in zip(group, meet([xs[rank] for rank in group])):
            results[rank] = np.array(result)
    return results


def _combined(parts: Arrays, reduce: str) -> np.ndarray:
    """Unlike `nn.reduce_sum`, a sum over devices does not start from +0, so -0 survives."""
    stack = np.stack(parts)
    total = reduced(stack, reduce, (0,))
    if reduce != "sum" or dtype_of(stack) not in FLOATS:
        return total
    return np.where(((stack == 0) & np.signbit(stack)).all(0), parts[0], total)


def _check_layout(dims: DimAxes, whole: Dims) -> None:
    require(len(dims) == len(whole), f"a layout of {list(whole)} needs {len(whole)} dims")
    require(all(map(fits, whole, dims)), f"{Layout(dims)} does not fit {list(whole)}")


@register
class AllReduceOp(DistOp):
    """Gives every device of a group the reduction of the group's operands."""

    name = "dist.all_reduce"

    @staticmethod
    def infer(x: Spec, *, over: Axes, reduce: Reduction = "sum") -> Spec:
        return _scaled(x, over)

    @staticmethod
    def collect(xs: Arrays, *, over: Axes, reduce: Reduction) -> list[np.ndarray]:
        return _by_group(xs, over, lambda g: [_combined(g, reduce)] * len(g))


@register
class AllGatherOp(DistOp):
    """Gives every device of a group the group's operands, joined along `dim`."""

    name = "dist.all_gather"

    @staticmethod
    def infer(x: Spec, *, over: Axes, dim: int) -> Spec:
        return _scaled(x, over, gather=dim)

    @staticmethod
    def collect(xs: Arrays, *, over: Axes, dim: int) -> list[np.ndarray]:
        return _by_group(xs, over, lambda g: [np.concatenate(g, dim)] * len(g))


@register
class ReduceScatterOp(DistOp):
    """Reduces a group's operands, and gives each device its part along `dim`."""

    name = "dist.reduce_scatter"

    @staticmethod
    def infer(x: Spec, *, over: Axes, dim: int, reduce: Reduction = "sum") -> Spec:
        return _scaled(x, over, split=dim)

    @staticmethod
    def collect(xs: Arrays, *, over: Axes, dim: int, reduce: Reduction) -> list[np.ndarray]:
        return _by_group(xs, over, lambda g: np.split(_combined(g, reduce), len(g), dim))


@register
class AllToAllOp(DistOp):
    """Cuts dim `split` into a part for each device, and joins what arrives along `gather`."""

    name = "dist.all_to_all"

    @staticmethod
    def infer(x: Spec, *, over: Axes, gather: int, split: int) -> Spec:
        require(gather != split, "gather and split must be different dims")
        return _scaled(x, over, gather, split)

    @staticmethod
    def collect(xs: Arrays, *, over: Axes, gather: int, split: int) -> list[np.ndarray]:
        return _by_group(xs, over, lambda g: np.split(np.concatenate(g, gather), len(g), split))


@register
class PermuteOp(DistOp):
    """The device at coordinate `c` on `over` sends to the one at `c + shift` on `to`.

    Both list the same digits, in any order, and the coordinate wraps around. With `mirror`, `c`
    counts from the last device.
    """

    name = "dist.permute"

    @staticmethod
    def infer(x: Spec, *, over: Axes, to: Axes, shift: int = 0, mirror: bool = False) -> Spec:
        require(count(over) == count(to), "'over' and 'to' must list the same axes")
        return _scaled(x, over)

    @staticmethod
    def senders(devices: int, *, over: Axes, to: Axes, shift: int, mirror: bool) -> list[int]:
        """For each rank, the rank whose operand it gets."""
        places = [(coordinate(rank, to) - shift) % count(over) for rank in range(devices)]
        return [
            with_coordinate(rank, over, count(over) - 1 - place if mirror else place)
            for rank, place in enumerate(places)
        ]

    @staticmethod
    def collect(xs: Arrays, **attrs: Any) -> list[np.ndarray]:
        return [xs[sender].copy() for sender in PermuteOp.senders(len(xs), **attrs)]


@register
class ExchangeOp(DistOp):
    """Takes a tensor of shape `whole` between any two layouts; a device gets only what it lacks.

    The result's padding is zero.
    """

    name = "dist.exchange"

    @staticmethod
    def infer(x: Spec, *, whole: Dims, source: DimAxes, target: DimAxes) -> Spec:
        _check_layout(source, whole)
        _check_layout(target, whole)
        require(
            Layout(source).local_shape(whole) == x.shape,
            f"{x} is not the shape of a shard of the source layout",
        )
        return Spec(Layout(target).local_shape(whole), x.dtype)

    @staticmethod
    def collect(xs: Arrays, *, whole: Dims, source: DimAxes, target: DimAxes) -> list[np.ndarray]:
        results = [np.zeros(Layout(target).local_shape(whole), x.dtype) for x in xs]
        for sender, receiver, take, put in shards.transfers(whole, source, target, len(xs)):
            results[receiver][np.ix_(*put)] = xs[sender][np.ix_(*take)]
        return results


@register
class SliceOp(DistOp):
    """Keeps this device's part along `dim`."""

    name = "dist.slice"
    communicates = False

    @staticmethod
    def infer(x: Spec, *, over: Axes, dim: int) -> Spec:
        return _scaled(x, over, split=dim)

    @staticmethod
    def collect(xs: Arrays, *, over: Axes, dim: int) -> list[np.ndarray]:
        parts = (np.split(x, count(over), dim) for x in xs)
        return [part[coordinate(rank, over)].copy() for rank, part in enumerate(parts)]


@register
class OffsetOp(DistOp):
    """This device's coordinate on `over`, times `step`, as a scalar."""

    name = "dist.offset"
    communicates = False

    @staticmethod
    def infer(*, over: Axes, step: int = 1, dtype: DType = "i32") -> Spec:
        require(dtype in ("i32", "i64"), f"gives i32 or i64, not {dtype}")
        require(abs(step) * count(over) < 1 << int(dtype[1:]) - 1, f"overflows {dtype}; use i64")
        return _scaled(Spec((), dtype), over)

    @staticmethod
    def on(rank: int, *, over: Axes, step: int, dtype: DType) -> np.ndarray:
        return np.array(coordinate(rank, over) * step, f"int{dtype[1:]}")


@register
class ReshardOp(DistOp):
    """A change of layout that `shard` asks for and `insert-collectives` carries out."""

    name = "dist.reshard"

    @staticmethod
    def infer(x: Spec, *, whole: Dims, source: Layout, target: Layout) -> Spec:
        return ExchangeOp.infer(x, whole=whole, source=source.dims, target=target.dims)


class MarkerOp(DistOp):
    """An op that only orders others. Each result is its operand under a new name."""

    communicates = False

    @classmethod
    def serving(cls, op: Op, operands: Sequence[Value]) -> Self:
        """A new one, in no block yet, with the phase and the source line of `op`."""
        signature = signature_of(cls, tuple(map(spec_of, operands)), {})
        phase = {key: value for key, value in op.attributes.items() if key == "phase"}
        return cls.make(signature, operands, phase, op.location)


@register
class WaitOp(MarkerOp):
    """The result of a collective that is marked `async`, once it has arrived.

    That collective's op only starts the transfer. Nothing but its one wait may read its result,
    and its operand stays in memory until then.
    """

    name = "dist.wait"

    @staticmethod
    def infer(x: Spec) -> Spec:
        return x


@register
class BarrierOp(MarkerOp):
    """Gives its operands back once all of them exist. Devices do not meet in it.

    A compiler cannot see through it, so an op that reads a result is neither merged with an equal
    op that read the operand, nor run before the other operands are made.
    """

    name = "dist.optimization_barrier"

    @staticmethod
    def infer(*operands: Spec) -> Specs:
        require(operands, "takes at least 1 operand")
        return operands


REDUCING_COLLECTIVES = AllReduceOp, ReduceScatterOp


def is_collective(op: Op) -> bool:
    return isinstance(op, DistOp) and op.communicates


def traffic_of(collective: Op) -> tuple[Traffic, int]:
    """What it moves, and the bytes of one element."""
    signature, kind = collective.signature, collective.name.removeprefix("dist.")
    before, after = signature.operands[0], signature.spec
    return traffic(kind, signature.attrs, before.shape, after.shape), ITEMSIZE[after.dtype]


def is_async(op: Op) -> bool:
    """Whether the op only starts where it stands, and ends at a `dist.wait`."""
    return op.attribute("async", False)
