"""A program as numbered nodes, one for each value: first its arguments, then its ops' results."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from parcomp._native.ops import map_alike, number_results
from parcomp.analysis.edges import Edges, numbered
from parcomp.analysis.ports import CarryPort, InvariantPort, SlicePort, StackPort, arrival
from parcomp.analysis.strategies import placement_of
from parcomp.dialects.control import CallOp, ScanOp
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.ir.attributes import Value, quoted, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op, Signature, signature_of
from parcomp.sharding.layout import Axis, Layout, canonical, nests
from parcomp.sharding.rule import RESULT, Placement, Rule
from parcomp.sharding.spec import Dims, Spec

Use = tuple[int, int]
"""A node, and the slot in which it reads."""


class Loop(NamedTuple):
    """The nodes of a loop, which follow each other in this order."""

    op: ScanOp
    inputs: range
    """A port for each operand. Its value is the body's input."""
    body: range
    results: range
    """For each carry a follower of its port, and then a port for each stack."""

    @property
    def ports(self) -> list[int]:
        return [*self.inputs, *self.stacks]

    @property
    def stacks(self) -> range:
        return self.results[self.op.carries :]


class Folding(NamedTuple):
    """How the nodes of a step with few layers stand for those of one with many."""

    weights: np.ndarray
    """For how many nodes each one stands."""
    traffic_weights: np.ndarray
    """The same for its reshards. Cuts even out only the work of a pipeline, so the traffic of an
    embedding or a head holds up every stage, and counts once for each."""
    parts: list[int]
    """Equal for the nodes that play one part in the layers, which are placed alike."""
    visit_ends: np.ndarray
    """For each node, the end of the *visit* that does the same work: a run of the weighted layer's
    nodes, such as its backward pass. A node outside the layers has itself."""
    stages: dict[int, np.ndarray]
    """For the stages that may be the fullest, what share of the nodes like each one is theirs."""


def normalized(layout: Layout, shape: Dims) -> Layout:
    return Layout(tuple(map(canonical, shape, layout.dims)))


class Graph:
    """`placements` holds what is decided so far: at first the pins, and at last the plan.

    A *source* is an op without operands. It gets no placement, as each use makes its own shard.
    A *follower* gets none either, as that of its *leader* decides: an op's further results follow
    its first, and the last value of a loop's carry follows the value that the body takes.

    A loop's body is laid out in line, between *ports* that have rules like ops (see `Loop`). A
    value is read only in the block that holds it, so a reshard runs as often as its value is made.
    """

    def __init__(self, function: Function) -> None:
        if function.is_local:
            message = "this is already a per-device program; give the single-device one"
            raise ParcompError(message, function.place)
        self.function, self.devices = function, function.devices
        self.arguments, self.results = function.arguments, function.results
        self.first_op = count = len(self.arguments)
        self.values: list[Value] = list(function.inputs)
        self.signatures = list(map(arrival, function.input_specs))
        self.operands: list[Dims] = [()] * count
        self.leaders = list(range(count))
        """The node whose placement lays out this one; for most nodes, the node itself."""
        self.slots = [RESULT] * count
        """The slot of the leader's rule that gives the value's layout."""
        self.trips = [1] * count
        """How often the value is made in one run of the program."""
        self.phases = ["forward"] * count
        self.placements = list(map(self._arrives, range(count)))
        self.loops: list[Loop] = []
        """An outer loop comes after the loops in it."""
        self.folding: Folding | None = None
        """Set for a step whose equal layers are folded."""
        self._ops: list[Op] = []
        self._names: dict[int, str] = {}
        self._numbers = {id(value): node for node, value in enumerate(self.values)}
        self._add_body(function, trips=1)
        self.outputs = [self._numbers[id(output)] for output in function.outputs]
        for k, result in enumerate(self.results):
            self._check_layout(f"result {k}", result.pin or result.layout)

    def _add(
        self, op: Op, value: Value, signature: Signature, operands: Sequence[Value], trips: int
    ) -> int:
        numbers, node = self._numbers, len(self.values)
        numbers[id(value)] = node
        self.values.append(value)
        self.signatures.append(signature)
        self.operands.append(tuple(map(numbers.__getitem__, map(id, operands))))
        self.leaders.append(node)
        self.slots.append(RESULT)
        self.trips.append(trips)
        self.phases.append(op.phase)
        self.placements.append(None)
        self._ops.append(op)
        return node

    def _add_body(self, body: Body, trips: int) -> None:
        ops: Any
        for are_loops, ops in groupby(body.ops, attrgetter("has_body")):
            if are_loops:
                for op in ops:
                    self._add_loop(op, trips)
            else:
                self._add_ops(ops, trips)

    def _add_ops(self, ops: Iterable[Op], trips: int) -> None:
        """What `_add` does, for all results of many ops at once."""
        values, makers, operands = number_results(ops, self._numbers)
        nodes = range(len(self), len(self) + len(values))
        self.values += values
        self.signatures += map(attrgetter("signature"), makers)
        self.operands += operands
        self.leaders += nodes
        self.slots += [RESULT] * len(nodes)
        self.trips += [trips] * len(nodes)
        self.phases += map(attrgetter("phase"), makers)
        self.placements += map_alike(self._placed, makers, "placement", "pending", "strategy")
        self._ops += makers
        for node, k in zip(nodes, map(attrgetter("index"), values)):
            if k:
                self.leaders[node], self.slots[node] = node - k, RESULT - k
                self.placements[node] = None
                self._names[node] = f"{self.op(node).label}$result{k}"

    def _add_loop(self, op: ScanOp, trips: int) -> None:
        body, start, inner_trips = op.body, len(self), trips * op.trips
        kinds = (CarryPort, SlicePort, InvariantPort)
        port_kinds = [kind for kind, group in zip(kinds, op.roles(op.inputs)) for _ in group]
        for k, (kind, operand, value) in enumerate(zip(port_kinds, op.inputs, body.inputs)):
            signature = signature_of(kind, (spec_of(operand),), {})
            self._names[self._add(op, value, signature, [operand], inner_trips)] = (
                f"{op.label}$operand{k}"
            )
        body_start = len(self)
        self._add_body(body, inner_trips)
        body_end = len(self)
        for k, (yielded, result) in enumerate(zip(body.outputs, op.results)):
            if k < op.carries:
                node = self._add(op, result, self.signatures[start + k], [yielded], trips)
                self.leaders[node] = start + k
            else:
                signature = signature_of(StackPort, (spec_of(yielded),), {"trips": op.trips})
                node = self._add(op, result, signature, [yielded], trips)
            self._names[node] = f"{op.label}$result{k}"
        spans = range(start, body_start), range(body_start, body_end), range(body_end, len(self))
        self.loops.append(Loop(op, *spans))
        self._place_ports(self.loops[-1])
        self.assign_port_phases(self.loops[-1])

    def assign_port_phases(self, loop: Loop) -> None:
        """A body may hold several phases. A port has that of the op next to it in the body."""
        for node in reversed(loop.body):
            for operand in self.operands[node]:
                if operand in loop.inputs:
                    self.phases[operand] = self.phases[node]
        for node in loop.results:
            self.phases[node] = self.phases[self.operands[node][0]]

    def _place_ports(self, loop: Loop) -> None:
        op, layouts = loop.op, loop.op.attribute("layouts")
        if op.attribute("strategy") is not None or op.placement:
            raise op.error("takes no pin; pin the ops of its body instead")
        if layouts is None:
            return
        if len(layouts) != len(loop.ports):
            raise op.error("needs a layout for each operand and each stack; remove its layouts")
        for node, layout in zip(loop.ports, layouts):
            placement = Placement(layout.dims, layout.partial)
            self.placements[node] = self._checked(op, self.signatures[node], placement)

    def _check_layout(self, what: str, layout: Layout | None) -> None:
        if layout and not nests(layout.axes, self.devices):
            message = f"{what} is laid out as {layout}, which {self.devices} devices cannot hold"
            message = self.function.about_pins(f"{message}; change it or the device count")
            raise ParcompError(message, self.function.place)

    def _arrives(self, node: int) -> Placement | None:
        argument, shape = self.arguments[node], self.spec(node).shape
        what, layout = f"argument {quoted(argument.name)}", argument.pin or argument.layout
        if layout is None and argument.role == "batch":
            if not shape or not shape[0]:
                cause = f"{what} is a batch, but {self.spec(node)} has no rows to split"
                raise ParcompError(f'{cause}; give it the role "data"', self.function.place)
            layout = Layout(((Axis(self.devices, 1),), *[()] * (len(shape) - 1)))
        self._check_layout(what, layout)
        return layout and Placement(normalized(layout, shape).dims)

    def _placed(self, op: Op) -> Placement | None:
        if op.declared_by != "rule":
            if isinstance(op, CallOp):
                raise op.error("cannot be planned; run the pass inline first")
            raise op.error("belongs in a per-device program, and this is a single-device one")
        if not op.inputs:
            return None
        if placement := op.placement:
            return self._checked(op, op.signature, op.signature.rule.completed(placement))
        strategy = op.attribute("strategy")
        try:
            return None if strategy is None else placement_of(op.signature, strategy, self.devices)
        except ParcompError as error:
            raise op.error(self.function.about_pins(error.message)) from None

    def _checked(self, op: Op, signature: Signature, placement: Placement) -> Placement:
        normal = _normal_placement(signature.rule.twin, placement, self.devices)
        if normal is None:
            raise op.error(f"its placement does not fit it on {self.devices} devices; remove it")
        return normal

    def __len__(self) -> int:
        return len(self.signatures)

    def spec(self, node: int) -> Spec:
        return self.signatures[node].tensors[self.slots[node]]

    def op(self, node: int) -> Op:
        """The op that makes the value. For a port, that is the loop."""
        return self._ops[node - self.first_op]

    def name(self, node: int) -> str:
        if node < self.first_op:
            return self.arguments[node].name
        return self._names.get(node) or self.op(node).label

    def node_of(self, value: Value) -> int:
        return self._numbers[id(value)]

    def origin(self, node: int) -> str:
        return self.arguments[node].name if node < self.first_op else self.op(node).origin

    def loop_of(self, op: Op) -> Loop:
        return next(loop for loop in self.loops if loop.op is op)

    def is_port(self, node: int) -> bool:
        """Whether the node is an input or a result of a loop."""
        return node >= self.first_op and self.op(node).has_body

    def is_source(self, node: int) -> bool:
        return node >= self.first_op and not self.operands[self.leaders[node]]

    @cached_property
    def computed(self) -> list[int]:
        """The ops and ports that take a placement."""
        return [n for n, operands in enumerate(self.operands) if operands and self.leaders[n] == n]

    @property
    def weights(self) -> np.ndarray:
        """For how many nodes each one stands."""
        return self.folding.weights if self.folding else np.ones(len(self), np.int64)

    @cached_property
    def followers(self) -> list[int]:
        return [node for node, leader in enumerate(self.leaders) if leader != node]

    @cached_property
    def uses(self) -> list[list[Use]]:
        uses: list[list[Use]] = [[] for _ in self.operands]
        for node, operands in enumerate(self.operands):
            for slot, operand in enumerate(operands):
                uses[operand].append((node, slot))
        return uses

    @cached_property
    def edges(self) -> Edges:
        """The operands of all nodes."""
        return Edges.of(self.operands)

    @cached_property
    def dependencies(self) -> list[Dims]:
        """What a value is computed from. Around a loop's carry, this runs in a cycle."""
        dependencies = list(self.operands)
        for node in self.followers:
            leader = self.leaders[node]
            dependencies[node] += (leader,)
            if self.operands[node]:
                dependencies[leader] += (node,)
        for loop in self.loops:
            for node in loop.inputs[1 : loop.op.carries] if loop.op.conditional else ():
                dependencies[node] += (loop.inputs[0],)
        return dependencies

    @cached_property
    def dependency_edges(self) -> Edges:
        return Edges.of(self.dependencies)

    @cached_property
    def dependents(self) -> list[list[int]]:
        dependents: list[list[int]] = [[] for _ in self.operands]
        for node, dependencies in enumerate(self.dependencies):
            for dependency in dependencies:
                dependents[dependency].append(node)
        return dependents

    def descendants(self, roots: Iterable[int]) -> list[bool]:
        """For each node, whether it is among `roots` or depends on one."""
        return self.dependency_edges.descendants(self.mask(roots)).tolist()

    def ancestors(self, roots: Iterable[int]) -> list[bool]:
        """For each node, whether it is among `roots` or one depends on it."""
        return self.dependency_edges.ancestors(self.mask(roots)).tolist()

    def mask(self, nodes: Iterable[int]) -> np.ndarray:
        """For each node, whether it is among `nodes`."""
        mask = np.zeros(len(self), bool)
        mask[np.fromiter(nodes, np.int64)] = True
        return mask

    @cached_property
    def port_mask(self) -> np.ndarray:
        return self.mask(node for loop in self.loops for node in (*loop.inputs, *loop.results))

    @cached_property
    def source_mask(self) -> np.ndarray:
        return ~self.mask([*range(self.first_op), *self.computed])[self.leaders]

    @cached_property
    def _distinct_signatures(self) -> tuple[list[Signature], np.ndarray]:
        return list(dict.fromkeys(self.signatures)), numbered(self.signatures)

    def of_signatures(self, fact: Callable[[Signature], Any], dtype: type = bool) -> np.ndarray:
        """A fact about each node's signature, which is found once for equal ones."""
        distinct, numbers = self._distinct_signatures
        return np.fromiter(map(fact, distinct), dtype, len(distinct))[numbers]

    def of_rules(self, fact: Callable[[Rule], Any], dtype: type = bool) -> np.ndarray:
        return self.of_signatures(lambda signature: fact(signature.rule), dtype)

    def of_specs(self, fact: Callable[[Spec], Any], dtype: type = bool) -> np.ndarray:
        facts = self.of_signatures(lambda signature: fact(signature.spec), dtype)
        facts[self.followers] = [fact(self.spec(node)) for node in self.followers]
        return facts

    @cached_property
    def contraction_mask(self) -> np.ndarray:
        return self.of_rules(lambda rule: rule.flops > 0)

    def in_phase(self, phase: str) -> np.ndarray:
        return np.array(self.phases, object) == phase

    def layouts(self, node: int) -> tuple[Layout, ...]:
        """The layout in each slot of the node's rule."""
        return _layouts(self.signatures[node], self.placements[self.leaders[node]])

    def all_layouts(self) -> list[tuple[Layout, ...]]:
        """Those of each node, and one object for equal nodes."""
        placements = map(self.placements.__getitem__, self.leaders)
        return list(map(cache(_layouts), self.signatures, placements))

    def boundary(self, node: int) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
        """The layouts of an op's operands, and those of its results in their order."""
        layouts, arity = self.layouts(node), len(self.signatures[node].operands)
        return layouts[:arity], layouts[arity:][::-1]

    def layout(self, node: int) -> Layout:
        """That of the node's own value."""
        return self.layouts(node)[self.slots[node]]

    def output_layout(self, k: int) -> Layout:
        result, node = self.results[k], self.outputs[k]
        if fixed := result.pin or result.layout:
            return normalized(fixed, self.spec(node).shape)
        return self.layout(node if result.partner is None else result.partner).without_partial

    def arrive_as_first_used(self) -> None:
        """Gives each undecided argument the layout that its first use needs."""
        for node in range(self.first_op):
            if self.placements[node] is None and self.uses[node]:
                user, slot = self.uses[node][0]
                self.placements[node] = Placement(self.layouts(user)[slot].dims)

    def warn(self, message: str) -> None:
        place = self.function.place
        warnings.warn(f"{place}: {message}" if place else message, ParcompWarning, stacklevel=2)

    def store(self) -> None:
        """Writes the placements into the IR."""
        for node in self.computed:
            if not self.op(node).has_body:
                self.op(node).placement = self.placements[node]
        for loop in self.loops:
            ports = (self.placements[n] or self.signatures[n].rule.replicated for n in loop.ports)
            loop.op.set_attribute("layouts", tuple(Layout(*placement) for placement in ports))
        arguments = [
            replace(argument, layout=self.layout(node))
            for node, argument in enumerate(self.arguments)
        ]
        self.function.annotate(arguments, self.results)
        self.arguments = self.function.arguments


def _layouts(signature: Signature, placement: Placement | None) -> tuple[Layout, ...]:
    return signature.rule.layouts(placement or signature.rule.replicated)


@lru_cache(maxsize=1 << 12)
def _normal_placement(rule: Rule, placement: Placement, devices: int) -> Placement | None:
    """None if the rule does not allow it."""
    if not rule.allows(placement, devices):
        return None
    sizes = [factor.size for factor in rule.factors]
    return placement._replace(factors=tuple(map(canonical, sizes, placement.factors)))
