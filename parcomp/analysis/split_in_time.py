"""Which ops can run in a loop over one index, such as the batch, and in which loop.

The trips are taken for imaginary devices along one axis. The ops' rules then say what a trip
needs of each operand, and whether it gives a part of the result or a term of a reduction. So the
loops compute what the ops did, whatever couples the parts: an op that reads a finished reduction,
as a batch norm does, just belongs to a later loop, which repeats the work that it needs.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from parcomp.analysis.exact_matches import compared_values, only_selects
from parcomp.analysis.factor_groups import FactorGroups, Index
from parcomp.analysis.graph import Graph, Loop
from parcomp.dialects.nn.attention import AttentionRule
from parcomp.dialects.nn.binary import DivOp, MulOp
from parcomp.dialects.nn.sources import is_zero
from parcomp.dialects.xla import runs_once
from parcomp.ir.op import Op
from parcomp.sharding.layout import Axis, Layout, canonical
from parcomp.sharding.rule import Placement
from parcomp.sharding.spec import FLOATS, ITEMSIZE


class Read(NamedTuple):
    """A use of a node's value, with the part of it that a trip needs."""

    node: int
    layout: Layout


class CoupledLoop(Exception):
    """A loop of the program mixes the parts within its own trips, so it must be unrolled first."""

    def __init__(self, op: Op) -> None:
        self.op = op


class TimeSplit:
    """`layouts` has an entry for each node that runs in the loops, as `Graph.layouts` would."""

    def __init__(
        self,
        graph: Graph,
        groups: FactorGroups,
        indices: Container[Index],
        trips: int,
        region: Container[int],
    ) -> None:
        """Splits `indices` in the nodes of `region`."""
        self.graph, self.trips, self.axis = graph, trips, Axis(trips, 1)
        self.layouts: dict[int, tuple[Layout, ...]] = {}
        self._results: dict[Op, list[int]] = {}
        self.needed = graph.ancestors(graph.outputs)
        for node in graph.computed:
            if self.needed[node] and node in region:
                self._split(node, groups, indices)
        self._made_once = self._compared_across_trips()
        self.ops = [op for op in graph.function.ops if self._is_computed(op)]
        for op in self.ops:
            if op.has_body:
                self._split_loop(graph.loop_of(op))
            elif self._adds_terms(graph.node_of(op.result)):
                self._keep_pending(graph.node_of(op.result))
        self._reads = {op: list(self._reads_by(op)) for op in self.ops}
        self.loop_count, self.reasons = self._count_loops()
        self.loops_of: dict[Op, set[int]] = {}
        """For each op in the loops, those in which it runs."""
        self.finished_in: dict[int, int] = {}
        """For each value that is needed whole, the loop that stacks or reduces it."""
        self.runs_before: dict[Op, int] = {}
        """For each other op, the first loop that needs it, or else `loop_count`."""
        self._schedule()

    def _is_computed(self, op: Op) -> bool:
        return bool(op.inputs or op.has_body) and any(self.needed[n] for n in self.results(op))

    def results(self, op: Op) -> list[int]:
        if op not in self._results:
            nodes = map(self.graph.node_of, op.results)
            self._results[op] = [node for node in nodes if self.needed[node]]
        return self._results[op]

    def is_split(self, op: Op) -> bool:
        return self.graph.leaders[self.results(op)[0]] in self.layouts

    def given(self, node: int) -> Layout | None:
        """What a trip makes of a value; None if it is made outside the loops."""
        layouts = self.layouts.get(self.graph.leaders[node])
        return None if layouts is None else layouts[self.graph.slots[node]]

    def reads_of(self, node: int) -> list[Read]:
        graph = self.graph
        layouts = self.layouts.get(graph.leaders[node]) or self._unsplit(node)
        return list(map(Read, graph.operands[node], layouts))

    def _reads_by(self, op: Op) -> Iterator[Read]:
        """The op's uses of values that are no sources."""
        graph = self.graph
        for node in graph.loop_of(op).inputs if op.has_body else [graph.node_of(op.result)]:
            if self.needed[node]:
                yield from (read for read in self.reads_of(node) if not graph.is_source(read.node))

    def _unsplit(self, node: int) -> tuple[Layout, ...]:
        rule = self.graph.signatures[node].rule
        return rule.layouts(rule.replicated)

    def _split(self, node: int, groups: FactorGroups, indices: Container[Index]) -> None:
        """Splits the first factor that counts the index, if the rule allows that.

        Devices can communicate within an op: to fetch a window's halo, to finish the sum inside a
        softmax, to balance causal attention or to reach an expert. Trips cannot, so such a factor
        stays whole.
        """
        rule = self.graph.signatures[node].rule
        mixed = [halo.factor for halo in rule.halos.values()]
        mixed += [rule.factors[position] for position in rule.inner]
        if self.graph.signatures[node].attrs.get("mesh"):
            return  # It is written for pieces of one size.
        if isinstance(rule, AttentionRule):
            mixed += [factor for factor in rule.factors if factor.contiguous]
        mixed += [] if rule.home is None else [rule.factors[rule.home]]
        for position, (factor, group) in enumerate(zip(rule.factors, groups.of_node[node])):
            for start, end, index in groups.spans(group):
                if index not in indices or factor in mixed:
                    continue
                if start > 1 and (end // start) % self.trips:
                    continue  # Only a leading sub-factor can be padded.
                axes = list(rule.replicated.factors)
                digits = Axis(start, 0), self.axis, Axis(factor.size // end, 0)
                axes[position] = canonical(factor.size, digits)
                if rule.allows(Placement(tuple(axes)), self.trips):
                    self.layouts[node] = rule.layouts(Placement(tuple(axes)))
                    return

    def _compared_across_trips(self) -> set[int]:
        """The values that are stacked for later loops, as those compare them with their maximum."""
        made_once = set()
        for nodes in compared_values(self.graph):
            layouts = filter(None, map(self.given, nodes))
            if any(layout.partial and layout.reduce in ("max", "min") for layout in layouts):
                made_once |= {node for node in nodes if not only_selects(self.graph, node)}
        return made_once

    def _is_term(self, node: int) -> bool:
        layout = self.given(node)
        return bool(layout and layout.partial and layout.reduce == "sum")

    def _adds_terms(self, node: int) -> bool:
        """Whether a linear op is better run on each term, as when it adds a tied weight's two."""
        graph, operands = self.graph, self.graph.operands[node]
        if node in self.layouts or not graph.signatures[node].rule.linear:
            return False
        if len(operands) > 1 and graph.function.stages > 1:
            return False  # Each stage sums its own terms, and only the sums cross.
        width = ITEMSIZE[graph.spec(node).dtype]
        return all(
            self._is_term(operand)
            and len(graph.uses[operand]) == 1
            and ITEMSIZE[graph.spec(operand).dtype] <= width
            and graph.spec(operand).dtype != "f16"  # Its terms are made in f32.
            for operand in operands
        )

    def _keep_pending(self, node: int, factor_slots: Container[int] = ()) -> None:
        """All slots hold terms, but for those that hold a plain factor."""
        self.layouts[node] = tuple(
            layout if slot in factor_slots else Layout(layout.dims, (self.axis,))
            for slot, layout in enumerate(self._unsplit(node))
        )

    def _split_loop(self, loop: Loop) -> None:
        """A `while` cannot be unrolled, so one that mixes the parts runs whole between loops."""
        try:
            self._complete_loop(loop)
        except CoupledLoop:
            if not loop.op.conditional:
                raise
            for node in range(loop.inputs.start, loop.results.stop):
                self.layouts.pop(node, None)

    def _complete_loop(self, loop: Loop) -> None:
        """A loop of the program is split as a whole: the terms that it makes stay terms."""
        graph = self.graph
        nodes = [n for n in range(loop.inputs.start, loop.results.stop) if self.needed[n]]
        if not any(node in self.layouts for node in nodes):
            return
        if any(map(runs_once, loop.op.body.walk())):
            raise CoupledLoop(loop.op)
        pending = [node for node in nodes if self._is_term(node)]
        while pending:
            for user in graph.dependents[pending.pop()]:
                if user not in range(loop.inputs.start, loop.results.stop):
                    continue
                leader = graph.leaders[user]
                if self.needed[user] and leader not in self.layouts and self._pass_terms(leader):
                    pending.append(leader)
                    pending += [n for n in graph.dependents[leader] if graph.leaders[n] == leader]
        for node in nodes:
            if graph.leaders[node] == node and not graph.is_source(node):
                self.layouts.setdefault(node, self._unsplit(node))
        for node in nodes:
            for operand, layout in self.reads_of(node):
                if graph.is_source(operand) or node in loop.inputs:
                    served = not layout.partial or is_zero(graph.values[operand])
                else:
                    served = layout == self.given(operand)
                if not served:
                    raise CoupledLoop(loop.op)

    def _pass_terms(self, node: int) -> bool:
        """Lets an op that takes a term give one, if it is linear in that operand."""
        op, terms = self.graph.op(node), list(map(self._is_term, self.graph.operands[node]))
        # Dividing integers would round each term.
        divides = isinstance(op, DivOp) and self.graph.spec(node).dtype in FLOATS
        if self.graph.signatures[node].rule.linear:
            self._keep_pending(node)
        elif (isinstance(op, MulOp) or divides) and terms == [True, False]:
            self._keep_pending(node, factor_slots=[1])
        elif isinstance(op, MulOp) and terms == [False, True]:
            self._keep_pending(node, factor_slots=[0])
        return node in self.layouts

    def is_direct(self, read: Read) -> bool:
        """Whether a trip takes the value straight from the op that makes it in the same trip."""
        return self.given(read.node) == read.layout and read.node not in self._made_once

    def _count_loops(self) -> tuple[int, dict[int, int]]:
        """How many loops are needed, and for each but the first, a value that it must wait for."""
        earliest: dict[int, int] = {}
        reasons: dict[int, int] = {}
        count = 0
        for op in self.ops:
            level, is_split = 0, self.is_split(op)
            for read in self._reads[op]:
                ready = earliest.get(read.node, 0)
                if self.given(read.node) and not (is_split and self.is_direct(read)):
                    ready += 1
                    reasons.setdefault(ready, read.node)
                level = max(level, ready)
            earliest.update(dict.fromkeys(self.results(op), level))
            if is_split:
                count = max(count, level + 1)
        return count, reasons

    def _schedule(self) -> None:
        """Everything runs as late as it can, so a loss is summed in the loop of its gradient."""
        needed_before = dict.fromkeys(self.graph.outputs, self.loop_count)
        needed_in: dict[int, set[int]] = {}
        for op in reversed(self.ops):
            results, is_split = self.results(op), self.is_split(op)
            deadlines = {node: needed_before[node] for node in results if node in needed_before}
            if is_split:
                loops = set().union(*(needed_in.get(node, ()) for node in results))
                for node, deadline in sorted(deadlines.items(), key=lambda entry: entry[1]):
                    in_time = [loop for loop in loops if loop < deadline]
                    self.finished_in[node] = max(in_time, default=deadline - 1)
                    loops.add(self.finished_in[node])
                self.loops_of[op], first = loops, min(loops)
            else:
                self.runs_before[op] = first = min(deadlines.values())
            for read in self._reads[op]:
                if is_split and self.is_direct(read):
                    needed_in.setdefault(read.node, set()).update(loops)
                else:
                    needed_before[read.node] = min(first, needed_before.get(read.node, first))

    @property
    def repetition(self) -> float:
        """How often the loops run an op, on average."""
        counts: Sequence[int] = [len(loops) for loops in self.loops_of.values()]
        return sum(counts) / max(len(counts), 1)
