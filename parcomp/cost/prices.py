"""The time model's prices for one op and one collective. docs/clusters.md states the model."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from parcomp.cost.cluster import Cluster
from parcomp.ir.op import Signature
from parcomp.sharding.halo import reach
from parcomp.sharding.layout import Axes, Layout, count, group, is_even, shard_bytes
from parcomp.sharding.reshard import plan_reshard
from parcomp.sharding.routes import Traffic, reshard_traffic
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import ITEMSIZE, Spec

DEFAULT_BUCKET_BYTES = 32 << 20

_REDUCTIONS = ("all_reduce", "reduce_scatter")
_RINGS = (*_REDUCTIONS, "all_gather")
_COPYING_STEPS = ("resize", "keep_first", "exchange")


class Price(NamedTuple):
    compute: float = 0.0
    traffic: float = 0.0
    """Seconds in collectives, before any overlap."""
    sent: float = 0.0
    scratch: int = 0
    """Bytes held for a moment, beside the operands and the result."""
    shared: float = 0.0
    """The latency that it was spared by travelling in a bucket."""


class Timing:
    """Memoised prices on one cluster."""

    def __init__(self, cluster: Cluster, bucket_bytes: int | None = None) -> None:
        self.cluster, self.bucket_bytes = cluster, bucket_bytes or DEFAULT_BUCKET_BYTES
        self.shard = cache(shard_bytes)
        for method in ("_levels", "reshard", "op"):
            setattr(self, method, cache(getattr(self, method)))

    def _levels(self, axes: Axes) -> list[float]:
        """For each level of links, how many of the groups below it a collective joins."""
        members, span, fans = set(group(0, axes)), 1, []
        for link in self.cluster.links:
            below = len({rank // span for rank in members})
            span *= link.size
            fans.append(below / len({rank // span for rank in members}))
        return fans

    def collective(self, moved: Traffic, width: int) -> tuple[float, float]:
        """The seconds of latency and of transfer.

        A ring's devices within one node share the crossing to the next, each on its own link, and
        the levels run at once. Other collectives send each part straight to its device.
        """
        size, laps = moved.elements * width, 2 if moved.kind == "all_reduce" else 1
        latency, transfer, inside = self.cluster.launch, 0.0, 1.0
        for link, fan in zip(self.cluster.links, self._levels(moved.axes)):
            if fan > 1:
                if moved.kind in _RINGS:
                    share = laps * (1 - 1 / (moved.group_size if inside == 1 else fan)) / inside
                elif moved.kind == "all_to_all":
                    share = inside * (fan - 1) / moved.group_size
                else:
                    share = 1
                hops = 1 if moved.kind == "permute" else laps * (fan - 1)
                latency += hops * link.latency
                transfer = max(transfer, share * size / link.bandwidth)
                inside *= fan
        return latency, transfer

    def reshard(self, spec: Spec, source: Layout, target: Layout, bucketed: bool) -> Price:
        """A `bucketed` reduction shares its latency with the other gradients of its bucket."""
        if source == target:
            return Price()
        width, seconds, sent, shared = ITEMSIZE[spec.dtype], 0.0, 0.0, 0.0
        for moved in reshard_traffic(spec.shape, source, target):
            latency, transfer = self.collective(moved, width)
            if bucketed and moved.kind in _REDUCTIONS:
                own = latency * min(1, max(moved.elements * width / self.bucket_bytes, 1 / 256))
                latency, shared = own, shared + latency - own
            seconds += latency + transfer
            sent += moved.sent * width
        steps = plan_reshard(spec.shape, source, target)
        sizes = [math.prod(step.shape) * width for step in steps]
        # Even a slice is not free, or the search would scatter them for no gain.
        copied = sum(n * (2 if s.kind in _COPYING_STEPS else 0.05) for s, n in zip(steps, sizes))
        scratch = max(sizes[:-1], default=0)
        return Price(copied / self.cluster.memory_bandwidth, seconds, sent, scratch, shared)

    def op(self, signature: Signature, placement: Placement, touches: tuple[bool, ...]) -> Price:
        """The roofline, and the halos. `touches` says which operands and result are in memory."""
        rule, cluster = signature.rule, self.cluster
        layouts = rule.layouts(placement)
        shards = list(map(self.shard, (*signature.operands, signature.spec), layouts))
        if not rule.reduced:
            # An op such as a slice reads no more than it writes.
            elements = shards[RESULT] // ITEMSIZE[signature.spec.dtype]
            shards[:RESULT] = [
                min(n, elements * ITEMSIZE[x.dtype]) for n, x in zip(shards, signature.operands)
            ]
        moved = sum(shard for shard, touched in zip(shards, touches) if touched)
        seconds = moved / cluster.memory_bandwidth
        if rule.flops:
            seconds = max(
                seconds,
                rule.flops * rule.share(placement) / cluster.rate(signature.operands[0].dtype),
            )
        borders = [
            self._borders(signature, slot, layouts[slot]) for slot in range(len(signature.operands))
        ]
        return Price(*map(sum, zip(Price(seconds), *borders)))

    def _borders(self, signature: Signature, slot: int, layout: Layout) -> Price:
        """What it takes to fetch an operand's halos and to mask its padding."""
        rule, spec = signature.rule, signature.operands[slot]
        shape, width = list(layout.local_shape(spec.shape)), ITEMSIZE[spec.dtype]
        seconds, sent, copies = 0.0, 0.0, 0
        for d, axes in enumerate(layout.dims):
            if axes and (slot, d) in rule.halos:
                _, _, length, before, after = reach(rule.halos[slot, d], axes)
                for rows in (*before[: count(axes) - 1], *after[: count(axes) - 1]):
                    moved = Traffic(
                        "permute", axes, math.prod(shape) // shape[d] * rows, count(axes)
                    )
                    seconds += sum(self.collective(moved, width))
                    sent += moved.sent * width
                shape[d], copies = length, 2
            elif not is_even(spec.shape[d], axes):
                copies = max(copies, any(f in rule.reduced for _, f in rule.slots[slot][d]))
        size = math.prod(shape) * width
        return Price(
            min(copies, 1) * size / self.cluster.memory_bandwidth, seconds, sent, copies * size
        )

    def exposed(self, compute: float, background: float) -> float:
        """The part of the gradient and weight traffic that computation does not hide."""
        return background - min(self.cluster.overlap * background, compute)
