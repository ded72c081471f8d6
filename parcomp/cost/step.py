"""A whole step under the time model, with the nodes of repeated layers grouped into classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parcomp.analysis.factor_groups import Atoms, FactorAtoms
from parcomp.analysis.graph import Graph, normalized
from parcomp.analysis.liveness import profile
from parcomp.analysis.repeated_layers import numbered, repeats
from parcomp.cost.prices import Price, Timing
from parcomp.ir.op import Signature
from parcomp.sharding.layout import Layout
from parcomp.sharding.routes import Route, route
from parcomp.sharding.rule import RESULT, Placement

_TIE_ABOVE = 2500
"""Smaller graphs are planned node by node, which is as quick and never worse."""


class Kind(NamedTuple):
    """All that the search needs to know of a node. The members of a class agree on it."""

    signature: Signature
    atoms: FactorAtoms
    role: str
    """`data`, `weight` or `state` for an argument, `source`, or the phase of an op."""
    touches: tuple[bool, ...]
    """Which operands and result go through memory, rather than stay inside a fused kernel."""
    may_pend: bool
    background: bool
    """Whether its collectives can run beside computation, as those of weights and gradients can."""
    fixed: Placement | None


class Reader(NamedTuple):
    """A use of a value: by a class's slot, or as a result, which wants `layout` or a class's."""

    node: int
    slot: int
    phase: str
    returned: bool = False
    layout: Layout | None = None


class Flow(NamedTuple):
    """Values of one class that are read alike."""

    producer: int
    readers: tuple[Reader, ...]
    nodes: np.ndarray
    times: np.ndarray
    """For each value and reader, when it is read."""


class Estimate(NamedTuple):
    seconds: float
    compute: float
    background: float
    bytes_sent: int
    peak: int
    peak_time: int


def _in_memory(graph: Graph) -> list[bool]:
    """Engines fuse an op into its only user, unless either is a contraction or they lie apart."""
    needed = [len(uses) > 1 for uses in graph.uses]
    for node in graph.outputs:
        needed[node] = True
    for node in reversed(graph.computed):
        rule = graph.signatures[node].rule
        for operand in graph.operands[node]:
            apart = graph.phases[operand] != graph.phases[node]
            needed[operand] |= bool(rule.flops) or apart or (rule.view and needed[node])
    stored = [node < graph.first_op for node in range(len(graph))]
    for node in graph.computed:
        rule, first = graph.signatures[node].rule, graph.operands[node][0]
        if rule.view:
            stored[node] = stored[first] and rule.spec.size == graph.spec(first).size
        else:
            stored[node] = needed[node] or bool(rule.flops or rule.reduced)
    return stored


def _kinds(graph: Graph, fixed: Sequence[Placement | None], live: Sequence[bool]) -> list[Kind]:
    atoms, stored = Atoms(graph), _in_memory(graph)
    of_data = graph.descendants(atoms.data)
    forward = graph.ancestors(n for n in graph.computed if graph.signatures[n].rule.flops)
    kinds: list[Kind] = []
    for node, (signature, operands) in enumerate(zip(graph.signatures, graph.operands)):
        rule, role = signature.rule, graph.phases[node]
        touches: tuple[bool, ...] = ()
        if node < graph.first_op:
            own = graph.arguments[node].role == "state" and not forward[node]
            role = "data" if of_data[node] else "state" if own else "weight"
        elif not operands or not live[node]:
            role = "source"
        elif not rule.view:
            touches = (*(stored[x] or bool(rule.flops) for x in operands), stored[node])
        may_pend = bool(rule.reduced) or (rule.linear and any(kinds[x].may_pend for x in operands))
        may_pend |= bool((given := fixed[node]) and given.partial)
        late = role != "forward" and all(graph.phases[u] == "update" for u, _ in graph.uses[node])
        background = bool(signature.spec.shape) and (not of_data[node] or (late and role != "data"))
        kinds.append(
            Kind(signature, atoms.of[node], role, touches, may_pend, background, fixed[node])
        )
    return kinds


class Step:
    """`classes[node]` is a node's class, and `kinds[c]` what the members of class `c` share."""

    def __init__(
        self,
        graph: Graph,
        timing: Timing,
        fixed: Sequence[Placement | None],
        apart: int | None = None,
    ) -> None:
        """The node `apart` gets a class of its own."""
        self.graph, self.timing = graph, timing
        live = graph.ancestors(graph.outputs)
        kinds = _kinds(graph, fixed, live)
        readers = self._readers(live, kinds)
        self.classes = np.arange(len(graph))
        if len(graph) > _TIE_ABOVE:
            edges = [
                (node, reader.node, reader.slot)
                for node, own in enumerate(readers)
                if graph.spec(node).shape
                for reader in own
            ]
            seeds = numbered([(kind, node == apart) for node, kind in enumerate(kinds)])
            self.classes = repeats(seeds, np.array(edges, np.int64).reshape(-1, 3))
        _, firsts, self.members = np.unique(self.classes, return_index=True, return_counts=True)
        self.kinds = [kinds[node] for node in firsts]
        self.flows = self._flows(readers)
        self._lifetimes(readers, kinds)

    def _readers(self, live: Sequence[bool], kinds: Sequence[Kind]) -> list[list[Reader]]:
        graph = self.graph
        readers: list[list[Reader]] = [[] for _ in kinds]
        for node, result in zip(graph.outputs, graph.results):
            pin = result.pin or result.layout
            pin = pin and normalized(pin, graph.spec(node).shape)
            partner = node if pin or result.partner is None else result.partner
            readers[node].append(Reader(partner, RESULT, graph.phases[node], True, pin))
        for node, uses in enumerate(graph.uses):
            readers[node] += [Reader(u, slot, graph.phases[u]) for u, slot in uses if live[u]]
        return readers

    def _flows(self, readers: list[list[Reader]]) -> list[Flow]:
        classes = self.classes.tolist()
        alike: dict[tuple, list[int]] = {}
        for node, own in enumerate(readers):
            kind = self.kinds[classes[node]]
            if own and (kind.signature.spec.shape or kind.may_pend):
                key = tuple([(classes[reader[0]], *reader[1:]) for reader in own])
                alike.setdefault((classes[node], key), []).append(node)
        return [
            Flow(
                producer,
                tuple(Reader(*reader) for reader in key),
                np.array(nodes),
                np.array([[n if r.returned else r.node for r in readers[n]] for n in nodes]),
            )
            for (producer, key), nodes in alike.items()
        ]

    def _lifetimes(self, readers: list[list[Reader]], kinds: Sequence[Kind]) -> None:
        graph, end = self.graph, len(self.graph) - 1
        self.starts = np.arange(len(graph))
        self.starts[: graph.first_op] = 0
        self.lasts = np.array(
            [
                max([end if r.returned else r.node for r in own], default=n)
                for n, own in enumerate(readers)
            ],
            np.int64,
        )
        self.kept = np.zeros(len(graph), bool)
        self.kept[: graph.first_op] = True
        self.kept[[r.updates for r in graph.results if r.updates is not None]] = False
        self.lasts[self.kept] = end

    def alive(self, time: int) -> np.ndarray:
        """How many members of each class are live."""
        live = (self.starts <= time) & (time <= self.lasts)
        return np.bincount(self.classes[live], minlength=len(self.kinds))

    def estimate(self, placements: Sequence[Placement]) -> Estimate:
        """Prices the very reshards that the lowering will make, for one placement a class."""
        timing = self.timing
        layouts = [kind.signature.rule.layouts(p) for kind, p in zip(self.kinds, placements)]
        prices = np.array(
            [timing.op(k.signature, p, k.touches) for k, p in zip(self.kinds, placements)]
        ).reshape(-1, len(Price._fields))
        counted = np.array([kind.role != "source" for kind in self.kinds])
        shards = [
            timing.shard(k.signature.spec, own[RESULT]) for k, own in zip(self.kinds, layouts)
        ]
        compute, foreground, sent = (self.members * counted) @ prices[:, :3]
        nodes, lasts, background = np.arange(len(self.classes)), self.lasts.copy(), 0.0
        buffers = [(nodes, nodes, (prices[:, 3] * counted)[self.classes])]
        last_bucket = 0.0
        for flow in self.flows:
            kind, source = self.kinds[flow.producer], layouts[flow.producer][RESULT]
            spec = kind.signature.spec
            wants = tuple([(self.wanted(r, layouts), r.phase) for r in flow.readers])
            if kind.role == "source":
                for times, (layout, _) in zip(flow.times.T, wants):
                    buffers.append((times, times, np.full(len(times), timing.shard(spec, layout))))
            elif any([layout != source for layout, _ in wants]):
                made = route(spec.shape, source, wants, True)
                moves = [
                    timing.reshard(spec, *move, kind.background) for move in made.moves(source)
                ]
                local, seconds, moved = (
                    len(flow.nodes) * sum(p[i] for p in moves) for i in range(3)
                )
                compute, sent = compute + local, sent + moved
                last_bucket = max([last_bucket, *(price.shared for price in moves)])
                background += seconds * kind.background
                foreground += seconds * (not kind.background)
                spans = self._copies(flow, made, bool(source.partial))
                lasts[flow.nodes] = np.where(self.kept[flow.nodes], lasts[flow.nodes], spans[0][1])
                for (start, last), (_, layout), price in zip(spans[1:], made.hops, moves):
                    buffers.append((start, last, np.full(len(start), timing.shard(spec, layout))))
                    if price.scratch:
                        buffers.append((start, start, np.full(len(start), price.scratch)))
        buffers.append((self.starts, lasts, (np.array(shards, float) * counted)[self.classes]))
        starts, ends, sizes = map(np.concatenate, zip(*buffers))
        held = profile(starts, ends, sizes, len(nodes) + 1)
        seconds = compute + foreground + last_bucket + timing.exposed(compute, background)
        figures = float(seconds), float(compute), float(background)
        return Estimate(*figures, round(sent), int(held.max()), int(held.argmax()))

    @staticmethod
    def wanted(reader: Reader, layouts: Sequence[tuple[Layout, ...]]) -> Layout:
        layout = reader.layout or layouts[reader.node][reader.slot]
        return layout.without_partial if reader.returned else layout

    def _copies(self, flow: Flow, made: Route, pending: bool) -> list[list[np.ndarray]]:
        """When each copy of each value is made, and when it is last read."""
        end = np.full(len(flow.nodes), len(self.classes) - 1)
        spans = [[end, flow.nodes] for _ in range(len(made.hops) + 1)]

        def read(copy: int, first: np.ndarray, last: np.ndarray) -> None:
            spans[copy] = [np.minimum(spans[copy][0], first), np.maximum(spans[copy][1], last)]

        for reader, copy, times in zip(flow.readers, made.served, flow.times.T):
            read(copy, times, end if reader.returned else times)
        for copy in range(len(made.hops), 0, -1):
            if pending and copy == 1:
                spans[copy][0] = flow.nodes
            read(made.hops[copy - 1][0], spans[copy][0], spans[copy][0])
        return spans

    def bounds(self) -> tuple[float, np.ndarray]:
        """The least seconds of any plan, and the least bytes of each node: all is split evenly."""
        devices, seconds = self.graph.devices, 0.0
        for kind, members in zip(self.kinds, self.members.tolist()):
            if kind.role != "source":
                whole = self.timing.op(kind.signature, kind.signature.rule.replicated, kind.touches)
                seconds += members * whole.compute / devices
        sizes = [k.signature.spec.nbytes / devices * (k.role != "source") for k in self.kinds]
        return seconds, np.array(sizes)[self.classes]
