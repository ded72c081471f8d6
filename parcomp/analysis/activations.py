"""The forward values that a step could compute again, rather than keep for its backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from parcomp.analysis.graph import Graph, Loop
from parcomp.analysis.layers import layer_starts
from parcomp.dialects.xla import runs_once
from parcomp.ir.op import Body, Op


class Activation(NamedTuple):
    """The results of one forward op inside a layer. What passes between layers is always kept."""

    node: int
    is_needed: bool
    """Whether the backward pass reads it."""
    kept_bytes: int
    """What keeping it takes, over all devices."""
    idle: tuple[int, int]
    """From which node and up to which it would only be waiting."""
    can_replay: bool


def phase_of(op: Op) -> str | None:
    """For a loop, that of its body; None if the body holds the forward and the backward pass."""
    if not op.has_body:
        return op.phase
    phases = {inner.phase for inner in op.body.walk() if inner.inputs and not inner.has_body}
    if "forward" not in phases:
        return "backward"
    return "forward" if len(phases) == 1 else None


def is_sent(op: Op) -> bool:
    """Whether its result passes to another chunk of a pipeline, which could not replay it."""
    if (chunk := op.attribute("chunk")) is None:
        return False
    readers = (use.operation for result in op.results for use in result.uses)
    return any(isinstance(x, Op) and x.attribute("chunk", chunk) != chunk for x in readers)


def activations(graph: Graph, depends_on_data: Sequence[bool]) -> list[Activation]:
    """Those of the function, and of each loop that holds a whole step, as micro-batches do."""
    bodies = [graph.function, *(loop.op.body for loop in graph.loops)]
    needed = graph.ancestors(graph.outputs)
    return [each for body in bodies for each in _Block(graph, body, needed).find(depends_on_data)]


class _Block:
    def __init__(self, graph: Graph, body: Body, needed: Sequence[bool]) -> None:
        self.graph, self.needed = graph, needed
        self.outputs = set(map(graph.node_of, body.outputs))
        phases = {op: phase_of(op) for op in body.ops if op.inputs}
        self.forward = [op for op, phase in phases.items() if phase in ("forward", None)]
        self.backward = {op for op, phase in phases.items() if phase not in ("forward", None)}
        self.forward_loops = [op for op in self.forward if op.has_body and phases[op]]
        self.position = {op: i for i, op in enumerate(self.forward)}

    def _results(self, op: Op) -> list[int]:
        return list(map(self.graph.node_of, op.results))

    def _users(self, node: int) -> list[int]:
        return [user for user, _ in self.graph.uses[node] if self.needed[user]]

    def _backward_users(self, node: int) -> list[int]:
        return [user for user in self._users(node) if self.graph.op(user) in self.backward]

    def _last_forward_use(self, node: int) -> int:
        return max((self.position.get(self.graph.op(u), -1) for u in self._users(node)), default=-1)

    def _layer_starts(self, depends_on_data: Sequence[bool]) -> list[int]:
        changes = [0] * (len(self.forward) + 1)
        products: dict[int, Hashable] = {}
        for position, op in enumerate(self.forward):
            if op.has_body or op.signature.rule.flops:
                products[position] = op if op.has_body else op.signature
            for node in self._results(op):
                last = self._last_forward_use(node)
                if depends_on_data[node] and last > position:
                    changes[position + 1] += self.graph.spec(node).nbytes
                    changes[last + 1] -= self.graph.spec(node).nbytes
        return layer_starts(list(itertools.accumulate(changes)), products)

    def find(self, depends_on_data: Sequence[bool]) -> Iterator[Activation]:
        if not self.backward:
            return
        for op in self.forward_loops:
            yield from self._in_loop(self.graph.loop_of(op))
        starts = self._layer_starts(depends_on_data)
        # The backward pass begins with the last layer, so nothing waits there.
        for first, end in itertools.pairwise([0, *starts]):
            yield from self._in_layer(self.forward[first:end], end)

    def _in_layer(self, ops: Sequence[Op], end: int) -> Iterator[Activation]:
        inner = []
        for op in ops:
            results = self._results(op)
            leaves = any(n in self.outputs or self._last_forward_use(n) >= end for n in results)
            leaves = leaves or is_sent(op)
            if not (op.has_body or leaves or runs_once(op)) and self.needed[results[0]]:
                inner.append(results)
        reads = [user for results in inner for n in results for user in self._backward_users(n)]
        if not reads:
            return
        idle = self.graph.node_of(ops[-1].results[-1]) + 1, min(reads)
        for results in inner:
            size = sum(self.graph.spec(node).nbytes for node in results if self.needed[node])
            is_needed = any(map(self._backward_users, results))
            yield Activation(results[0], is_needed, size, idle, can_replay=True)

    def _in_loop(self, loop: Loop) -> Iterator[Activation]:
        """Each trip is a layer. It keeps values by stacking them for a loop that runs back."""
        graph = self.graph
        stacked, idle_until = set(), 0
        for stack in loop.stacks:
            users = self._users(stack)
            if users and all(self._slices_back(user) for user in users):
                stacked.add(graph.leaders[graph.operands[stack][0]])
                idle_until = max(idle_until, graph.loop_of(graph.op(users[-1])).results.start)
        if not stacked:
            return
        idle, trips = (loop.inputs.start, idle_until), loop.op.trips
        for port in loop.inputs[: loop.op.carries]:
            yield Activation(port, port in stacked, graph.spec(port).nbytes * trips, idle, False)
        for op in loop.op.body.ops:
            if op.inputs and not op.has_body and self.needed[node := graph.node_of(op.result)]:
                size = sum(spec.nbytes for spec in op.signature.specs) * trips
                yield Activation(node, node in stacked, size, idle, can_replay=not runs_once(op))

    def _slices_back(self, port: int) -> bool:
        op = self.graph.op(port)
        if op not in self.backward or not op.has_body:
            return False
        loop = self.graph.loop_of(op)
        return port in loop.op.roles(loop.inputs).sliced
