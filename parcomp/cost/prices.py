"""The time model's prices for one op, one collective and one reshard, on one device.

docs/clusters.md states the model.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import compress
from typing import NamedTuple

from parcomp.analysis.split_steps import split_steps
from parcomp.cost.cluster import Cluster, Protocols
from parcomp.dialects.expert_parallel import (
    local_product,
    routed_tensors,
    stray_traffic,
    working_bytes,
)
from parcomp.dialects.nn.attention import Attention, AttentionRule
from parcomp.dialects.nn.attention.form import kept_rows
from parcomp.dialects.nn.convolution import ConvOp
from parcomp.dialects.nn.experts import Grouped
from parcomp.dialects.nn.widening import MATRIX_PRODUCTS
from parcomp.ir.op import Signature
from parcomp.sharding.halo import reach
from parcomp.sharding.layout import Axes, Layout, count, group, held_spec, is_even, shard_bytes
from parcomp.sharding.reshard import plan_reshard
from parcomp.sharding.routes import Traffic, reshard_traffic
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import ITEMSIZE, DType, Spec

DEFAULT_BUCKET_BYTES = 32 << 20

_REDUCTIONS = ("all_reduce", "reduce_scatter")
_RINGS = (*_REDUCTIONS, "all_gather")
_COPYING_STEPS = ("resize", "keep_first", "exchange")

_COPY_PASSES = 2
"""A reshard step that copies reads each byte and writes it."""
_TOKEN_PASSES = 0.05
"""What any other step is charged. If a slice were free, the search would add some for no gain."""
_LEAST_BUCKET_SHARE = 1 / 256
"""Even a tiny gradient pays this part of its bucket's latency, so that none travels for free."""
_HALO_BUFFERS = 2
"""An operand that is extended by halos is held twice more: while it is joined, and when cut."""


class Part(NamedTuple):
    """A part of a reshard as it runs alone, outside any bucket."""

    compute: float = 0.0
    communication: float = 0.0
    bytes_sent: float = 0.0
    group: int = 0
    """A number for its process group."""
    reduction_latency: float = 0.0
    """For a reduction, the latency that those in one bucket pay once."""
    bucket_share: float = 0.0
    """For a reduction, how much of a bucket it would fill."""
    bulk_transfer: float = 0.0
    bulk_waits: float = 0.0
    """For a reduction at full bandwidth, its transfer, and the waits that a bucket pays once."""


class Price(NamedTuple):
    compute: float = 0.0
    """Seconds of local work."""
    communication: float = 0.0
    """Seconds in collectives, before any overlap."""
    bytes_sent: float = 0.0
    scratch_bytes: int = 0
    """Held for a moment, beside the operands and the result."""
    parts: tuple[Part, ...] = ()
    """For a reshard, one for each collective. The first also has all the local work."""


class CollectiveTime(NamedTuple):
    latency: float
    transfer: float

    @property
    def seconds(self) -> float:
        return self.latency + self.transfer


def _total(prices: Iterable[Price]) -> Price:
    compute, communication, bytes_sent, scratch_bytes, _ = zip(*prices)
    return Price(sum(compute), sum(communication), sum(bytes_sent), sum(scratch_bytes))


def _laps(collective: Traffic) -> int:
    """An all-reduce goes round its ring twice: once to reduce, and once to gather."""
    return 2 if collective.kind == "all_reduce" else 1


def _share_on_link(collective: Traffic, fan_out: float, below: float) -> float:
    """The part of the tensor that one device sends over one level of links.

    The level joins `fan_out` sets, each with `below` devices of the collective. A ring's devices
    within one set share the crossing to the next, each on its own link. Other collectives send
    each part straight to its device.
    """
    if collective.kind in _RINGS:
        ring_size = collective.group_size if below == 1 else fan_out
        return _laps(collective) * (1 - 1 / ring_size) / below
    if collective.kind == "all_to_all":
        return below * (fan_out - 1) / collective.group_size
    return 1


class _Crossing(NamedTuple):
    """A collective's way over the links, before it has chosen its protocol."""

    latency: float
    transfer: float
    """At full bandwidth."""
    waits: float
    """A ring then moves in lockstep, so each step waits for the slowest link. That is what makes
    wide groups costly."""
    low_latency_share: float

    @property
    def time(self) -> CollectiveTime:
        slow = self.transfer / self.low_latency_share
        return CollectiveTime(self.latency, min(self.transfer + self.waits, slow))


def _algorithm_rate(cluster: Cluster, multiplied: str, *fields: str) -> float:
    """A dot algorithm names the type that it multiplies in, and how many passes it takes."""
    *_, passes, _ = fields
    rates = dict(cluster.flops) | {"tf32": dict(cluster.flops)["f32"]}
    rates["f32"] = cluster.exact_f32 or rates["f32"]
    return rates.get(multiplied, cluster.rate("bf16")) / max(int(passes), 1)


def product_rate(cluster: Cluster, signature: Signature, dtype: DType) -> float:
    """The operations a second of an op that multiplies in `dtype`."""
    if isinstance(signature.rule, AttentionRule):
        return cluster.attention * cluster.rate(dtype)
    precision = signature.attrs.get("precision", "")
    if " " in precision:
        return _algorithm_rate(cluster, *precision.split())
    if "highest" in precision and dtype == "f32":
        return cluster.exact_f32 or cluster.rate(dtype)
    if signature.kind is ConvOp and dtype == "f32":
        return dict(cluster.flops)["f32"]  # cuDNN uses TF32 without being asked.
    return cluster.rate(dtype)


class Prices:
    """Prices on one cluster. `op` and `reshard` are `_op` and `_reshard`, memoised."""

    def __init__(self, cluster: Cluster, bucket_bytes: int | None = None) -> None:
        self.cluster = cluster
        self.bucket_bytes = bucket_bytes or DEFAULT_BUCKET_BYTES
        self.shard_bytes = cache(lambda spec, layout: shard_bytes(held_spec(spec, layout), layout))
        self.op = cache(self._op)
        self.reshard = cache(self._reshard)
        self._part = cache(self._price_part)
        self._fan_outs = cache(self._count_fan_outs)
        self._groups: dict[Axes, int] = {}

    def _count_fan_outs(self, axes: Axes) -> list[float]:
        """For each level of links, how many sets of the level below a collective joins."""
        ranks, span, fan_outs = group(0, axes), 1, []
        for link in self.cluster.links:
            sets_below = len({rank // span for rank in ranks})
            span *= link.size
            fan_outs.append(sets_below / len({rank // span for rank in ranks}))
        return fan_outs

    def collective(self, collective: Traffic, itemsize: int) -> CollectiveTime:
        return self._crossing(collective, itemsize).time

    def _crossing(self, collective: Traffic, itemsize: int) -> _Crossing:
        """Latencies add up over the levels of links. Of their transfers, the slowest counts."""
        size = collective.elements * itemsize
        latency, transfer, below = self.cluster.launch, 0.0, 1.0
        outermost = 0
        levels = zip(self.cluster.links, self._fan_outs(collective.axes))
        for level, (link, fan_out) in enumerate(levels):
            if fan_out > 1:
                hops = 1 if collective.kind == "permute" else _laps(collective) * (fan_out - 1)
                latency += hops * link.latency
                share = _share_on_link(collective, fan_out, below)
                transfer = max(transfer, share * size / link.bandwidth)
                below, outermost = below * fan_out, level
        bulk_latency, low_latency_share = Protocols()
        if collective.kind in _RINGS and outermost < len(self.cluster.protocols):
            bulk_latency, low_latency_share = self.cluster.protocols[outermost]
        waits = _laps(collective) * (collective.group_size - 1) * bulk_latency
        return _Crossing(latency, transfer, waits, low_latency_share)

    def send(self, sender: int, receiver: int, size: int) -> float:
        """The seconds of a message between two ranks, over the outermost link between them."""
        for link in self.cluster.links:
            sender, receiver = sender // link.size, receiver // link.size
            if sender == receiver:
                break
        return self.cluster.launch + link.latency + size / link.bandwidth

    def _reshard(self, spec: Spec, source: Layout, target: Layout, bucketed: bool) -> Price:
        """A `bucketed` reduction shares its latency with the other gradients of its bucket."""
        if source == target:
            return Price()
        itemsize = ITEMSIZE[held_spec(spec, source).dtype]
        communication, bytes_sent, parts = 0.0, 0.0, []
        for collective in reshard_traffic(spec.shape, source, target):
            part, seconds = self._part(collective, itemsize, bucketed)
            parts.append(part)
            communication += seconds
            bytes_sent += part.bytes_sent
        sizes, moved = [], 0.0
        for kind, _, shape in plan_reshard(spec.shape, source, target):
            sizes.append(math.prod(shape) * itemsize)
            moved += sizes[-1] * (_COPY_PASSES if kind in _COPYING_STEPS else _TOKEN_PASSES)
        compute = moved / self.cluster.memory_bandwidth
        parts[:1] = [Part(compute, *parts[0][1:]) if parts else Part(compute)]
        return Price(compute, communication, bytes_sent, max(sizes[:-1], default=0), tuple(parts))

    def _price_part(self, collective: Traffic, itemsize: int, bucketed: bool) -> tuple[Part, float]:
        """A collective of a reshard as it runs alone, and its seconds as it really runs."""
        crossing = self._crossing(collective, itemsize)
        latency, transfer = crossing.time
        group_number = self._groups.setdefault(collective.axes, len(self._groups))
        alone = 0.0, latency + transfer, collective.sent * itemsize, group_number
        if collective.kind not in _REDUCTIONS:
            return Part(*alone), latency + transfer
        share = collective.elements * itemsize / self.bucket_bytes
        part = Part(*alone, latency, share, crossing.transfer, crossing.waits)
        if bucketed:
            latency *= min(1, max(share, _LEAST_BUCKET_SHARE))
            transfer = min(transfer, crossing.transfer + crossing.waits * min(1, share))
        return part, latency + transfer

    def _op(
        self, signature: Signature, placement: Placement, materialized: tuple[bool, ...]
    ) -> Price:
        """One run of an op: the slower of its arithmetic and its memory traffic, plus its halos.

        `materialized` says which slots go through memory.
        """
        rule, cluster = signature.rule, self.cluster
        if rule.inner and rule.splits_inner(placement):
            return self._split_op(signature, placement)
        layouts, seconds = rule.layouts(placement), 0.0
        if any(materialized):
            accessed = compress(self._accessed_bytes(signature, layouts), materialized)
            seconds = sum(accessed) / cluster.memory_bandwidth
        if rule.flops:
            multiplied = signature.operands[0]
            if signature.kind not in MATRIX_PRODUCTS:
                # Other products give f32 only by running in it.
                multiplied = held_spec(multiplied, layouts[RESULT])
            rate = product_rate(cluster, signature, multiplied.dtype)
            seconds = max(seconds, rule.flops * rule.share(placement) / rate)
        slots = range(len(signature.operands)) if rule.halos or rule.reduced else ()
        extras = [self._halos_and_mask(signature, slot, layouts[slot]) for slot in slots]
        if isinstance(rule, AttentionRule):
            extras += self._attention(signature, rule, placement)
        if issubclass(signature.kind, Grouped):
            extras.append(self._routing(signature, placement, seconds))
        return _total([Price(seconds), *extras]) if extras else Price(seconds)

    def _routing(self, signature: Signature, placement: Placement, even_seconds: float) -> Price:
        """What a grouped product takes beyond a dense one of its size.

        It copies each expert's rows together and back. If the experts are split, all devices wait
        for the busiest one, and strays travel.
        """
        local = local_product(signature, signature.rule.layouts(placement))
        rows = sum(spec.nbytes for spec in routed_tensors(local))
        copying = _COPY_PASSES * rows / self.cluster.memory_bandwidth
        price = Price(copying, scratch_bytes=working_bytes(local))
        if (devices := count(signature.rule.expert_axes(placement))) == 1:
            return price
        waiting = (min(signature.attrs["imbalance"], devices) - 1) * (even_seconds + copying)
        return _total([price, Price(waiting), self.strays(local)])

    def strays(self, local: Signature) -> Price:
        """The collectives inside a product whose experts are split."""
        return _total(
            Price(0, runs * self.collective(moved, width).seconds, runs * moved.sent * width)
            for moved, width, runs in stray_traffic(local)
        )

    def _attention(
        self, signature: Signature, rule: AttentionRule, placement: Placement
    ) -> list[Price]:
        """Its working memory, and the exchange of half the queries of each tensor in a zigzag."""
        axes, layouts, kind = rule.query_axes(placement), rule.layouts(placement), signature.kind
        assert issubclass(kind, Attention)
        operands = zip(signature.operands, layouts)
        shards = [Spec(layout.local_shape(spec.shape), spec.dtype) for spec, layout in operands]
        prices = [Price(scratch_bytes=kind.working_bytes(shards))]
        for slot in rule.query_dims if rule.zigzags(axes) else ():
            spec = signature.tensors[slot]
            size, itemsize = shard_bytes(spec, layouts[slot]), ITEMSIZE[spec.dtype]
            rows = layouts[slot].local_shape(spec.shape)[rule.query_dims[slot]]
            sent = size // itemsize * (rows - kept_rows(rows)) // max(rows, 1)
            half = Traffic("permute", axes, sent, count(axes))
            copying = _COPY_PASSES * size / self.cluster.memory_bandwidth
            sending = self.collective(half, itemsize).seconds
            prices.append(Price(copying, sending, half.sent * itemsize, scratch_bytes=size))
        return prices

    def _split_op(self, signature: Signature, placement: Placement) -> Price:
        """An op such as a softmax, when the factor that it reduces inside is split.

        It runs as the steps of its decomposition, fused as other ops are, with reshards between.
        """
        steps = split_steps(signature, placement, self.cluster.devices)
        # These three have an entry for each operand, and get one for the result of each step.
        specs = list(signature.operands)
        made_in = list(signature.rule.layouts(placement)[:RESULT])
        in_memory = [True] * len(specs)
        uses = Counter(operand for step in steps for operand in step.operands)
        prices, scratch_bytes = [], 0
        for step in steps:
            spec, layouts = step.signature.spec, step.layouts
            is_last, is_shared = step is steps[-1], uses[len(specs)] > 1
            written = is_last or is_shared or bool(step.signature.rule.reduced)
            if step.operands:
                materialized = (*(in_memory[operand] for operand in step.operands), written)
                prices.append(self.op(step.signature, step.placement, materialized))
            for operand, needed in zip(step.operands, layouts):
                prices.append(self.reshard(specs[operand], made_in[operand], needed, False))
            if written and not is_last:
                scratch_bytes += self.shard_bytes(spec, layouts[RESULT])
            specs.append(spec)
            made_in.append(layouts[RESULT])
            in_memory.append(written)
        return _total([Price(scratch_bytes=scratch_bytes), *prices])

    def _accessed_bytes(self, signature: Signature, layouts: tuple[Layout, ...]) -> list[int]:
        """For each slot, the bytes that an op reads or writes there."""
        if len(signature.specs) > 1:
            return list(map(self.shard_bytes, signature.tensors, layouts))
        read = list(map(self.shard_bytes, signature.operands, layouts))
        written = self.shard_bytes(signature.spec, layouts[RESULT])
        if not signature.rule.reduced:
            # An op such as a slice reads no more elements than it writes.
            elements = written // ITEMSIZE[held_spec(signature.spec, layouts[RESULT]).dtype]
            operands = zip(read, signature.operands)
            read = [min(size, elements * ITEMSIZE[spec.dtype]) for size, spec in operands]
        return [*read, written]

    def _halos_and_mask(self, signature: Signature, slot: int, layout: Layout) -> Price:
        """What it takes to fetch an operand's halos, and to mask its padding before a reduction."""
        rule, spec = signature.rule, signature.operands[slot]
        shape, itemsize = list(layout.local_shape(spec.shape)), ITEMSIZE[spec.dtype]
        communication, bytes_sent, buffers = 0.0, 0.0, 0
        for dim, axes in enumerate(layout.dims):
            if axes and (slot, dim) in rule.halos:
                _, _, length, before, after = reach(rule.halos[slot, dim], axes)
                # `before` and `after` list the rows that come from each neighbour on that side.
                neighbours, row_elements = count(axes) - 1, math.prod(shape) // shape[dim]
                for rows in (*before[:neighbours], *after[:neighbours]):
                    halo = Traffic("permute", axes, row_elements * rows, count(axes))
                    communication += self.collective(halo, itemsize).seconds
                    bytes_sent += halo.sent * itemsize
                shape[dim], buffers = length, _HALO_BUFFERS
            elif not is_even(spec.shape[dim], axes):
                is_masked = any(factor in rule.reduced for _, factor in rule.slots[slot][dim])
                if is_masked:
                    buffers = max(buffers, 1)
        if not buffers:
            return Price()
        size = math.prod(shape) * itemsize
        compute = size / self.cluster.memory_bandwidth
        return Price(compute, communication, bytes_sent, scratch_bytes=buffers * size)
