"""Grouped products whose experts are divided among devices.

Nearly all rows are with their experts already, as an all-to-all has brought them. The *strays*
are sent within the op, in rounds of a fixed size, until no device has any left. So the memory does
not depend on the routing, and no row is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parcomp.dialects.dist import Arrays, DistOp
from parcomp.dialects.nn.base import Site
from parcomp.dialects.nn.experts import Grouped, GroupedMatmulOp, GroupedOuterOp, experts_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import Signature, require, signature_of
from parcomp.sharding.layout import Axes, Layout, as_set, count, groups, held_spec
from parcomp.sharding.routes import Traffic
from parcomp.sharding.rule import RESULT, Rule
from parcomp.sharding.spec import ITEMSIZE, DType, Spec

Evaluate = Callable[[Signature, Arrays], np.ndarray]

MOST_EVEN_LOADS = 2
"""No engine multiplies more rows at once than this many experts have at an even load."""


def _check_rounds(ids: Spec, over: Axes, capacity: int, rounds: int) -> None:
    require(ids.ndim, "takes rows with at least one dim; reshape them")
    require(over and all(axis.stride for axis in over), "'over' must list axes such as [8:1]")
    require(capacity > 0 and rounds > 0, "capacity and rounds must be 1 or more")


class ExpertParallelOp(DistOp):
    """The device at coordinate `c` on `over` has the `c`-th block of the experts.

    In a round, a device sends each other one up to `capacity` rows. The plan expects `rounds` of
    them, and as many run as the routing needs. The op awaits its own transfers.
    """

    declared_by = "rule"
    communicates = False

    def meet(self, evaluate: Evaluate, operands: Sequence[Arrays]) -> list[np.ndarray]:
        """The result on each device, from each operand's shards."""
        results: list[Any] = list(operands[0])
        for group in groups(self.signature.attrs["over"], len(results)):
            shards = [[operand[rank] for rank in group] for operand in operands]
            for rank, result in zip(group, self._in_group(evaluate, *shards)):
                results[rank] = result
        return results

    def _in_group(self, evaluate: Evaluate, xs: Arrays, ys: Arrays, ids: Arrays) -> Arrays:
        raise NotImplementedError


def _joined(spec: Spec, devices: int) -> Spec:
    return spec._replace(shape=(devices * spec.shape[0], *spec.shape[1:]))


@register
class ParallelMatmulOp(ExpertParallelOp):
    """`nn.grouped_matmul`, where `w` holds only this device's experts."""

    name = "dist.grouped_matmul"

    @staticmethod
    def rule(
        x: Spec,
        w: Spec,
        ids: Spec,
        *,
        over: Axes,
        capacity: int,
        rounds: int = 1,
        transpose: bool = False,
        dtype: DType,
    ) -> Rule:
        _check_rounds(ids, over, capacity, rounds)
        return GroupedMatmulOp.rule(x, w, ids, transpose=transpose, dtype=dtype)

    def _in_group(self, evaluate: Evaluate, xs: Arrays, ys: Arrays, ids: Arrays) -> Arrays:
        x, w, own_ids = self.signature.operands
        attrs = {key: self.signature.attrs[key] for key in ("transpose", "dtype")}
        whole = signature_of(GroupedMatmulOp, (x, _joined(w, len(xs)), own_ids), attrs)
        matrices = np.concatenate(ys)
        return [evaluate(whole, [rows, matrices, own]) for rows, own in zip(xs, ids)]


@register
class ParallelOuterOp(ExpertParallelOp):
    """`nn.grouped_outer` of a group's rows, for the `experts` that are this device's."""

    name = "dist.grouped_outer"

    @staticmethod
    def rule(
        x: Spec,
        y: Spec,
        ids: Spec,
        *,
        over: Axes,
        capacity: int,
        rounds: int = 1,
        experts: int,
        dtype: DType,
    ) -> Rule:
        _check_rounds(ids, over, capacity, rounds)
        return GroupedOuterOp.rule(x, y, ids, experts=experts, dtype=dtype)

    def _in_group(self, evaluate: Evaluate, xs: Arrays, ys: Arrays, ids: Arrays) -> Arrays:
        devices, attrs = len(xs), self.signature.attrs
        specs = tuple(_joined(spec, devices) for spec in self.signature.operands)
        whole = {"experts": devices * attrs["experts"], "dtype": attrs["dtype"]}
        operands = list(map(np.concatenate, (xs, ys, ids)))
        return np.split(evaluate(signature_of(GroupedOuterOp, specs, whole), operands), devices)


def local_product(signature: Signature, layouts: tuple[Layout, ...]) -> Signature:
    """What one device runs for a grouped product."""
    kind: Any = signature.kind
    pairs = zip(signature.operands, layouts)
    b = Builder(spec._replace(shape=layout.local_shape(spec.shape)) for spec, layout in pairs)
    attrs = signature.attrs | {"dtype": held_spec(signature.spec, layouts[RESULT]).dtype}
    return kind.localize(b, Site(signature, layouts), *b.block.args, **attrs).owner.signature


def routed_tensors(product: Signature) -> tuple[Spec, Spec]:
    """The two tensors of a grouped product that have rows."""
    x, y, _ = product.operands
    return x, y if "experts" in product.attrs else product.spec


def working_bytes(product: Signature) -> int:
    """What an engine holds during a grouped product on one device, whatever the routing."""
    if not issubclass(product.kind, Grouped | ExpertParallelOp):
        return 0
    if not (rows := product.operands[-1].size) or not product.spec.size:
        return 0
    experts = max(experts_of(product), 1)
    in_block = min(-(-MOST_EVEN_LOADS * rows // experts), rows)
    # The rows of a round are held as they are sent and as they arrive.
    in_round = 2 * count(product.attrs.get("over", ())) * product.attrs.get("capacity", 0)
    size = (in_block + in_round) * sum(spec.nbytes for spec in routed_tensors(product)) // rows
    if "experts" in product.attrs:
        # Sums are made in f32, to which a block's product is added.
        wide = product.spec.size * max(ITEMSIZE[product.spec.dtype], ITEMSIZE["f32"])
        size += wide // experts + (wide if wide > product.spec.nbytes else 0)
    return size


def stray_traffic(signature: Signature) -> list[tuple[Traffic, int, int]]:
    """The op's collectives, each with the bytes of an element and the runs that the plan expects.

    The devices agree on the number of rounds. Each round moves ids, and two tensors of rows.
    """
    attrs = signature.attrs
    axes, devices = as_set(attrs["over"]), count(attrs["over"])
    transfers = [(Traffic("all_reduce", axes, 1, devices), ITEMSIZE["i32"], 1)]
    for row in (Spec((1,), "i32"), *routed_tensors(signature)):
        elements = devices * attrs["capacity"] * row.shape[-1]
        moved = Traffic("all_to_all", axes, elements, devices)
        transfers.append((moved, ITEMSIZE[row.dtype], attrs["rounds"]))
    return transfers
