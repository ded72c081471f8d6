"""Computing forward values again in the backward pass, so that they need not be kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from xdsl.ir import Operation

from parcomp.analysis.activations import Activation, activations, phase_of
from parcomp.analysis.batch import batch_dims
from parcomp.analysis.exact_matches import compared_values, only_selects
from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.phases import infer_phases
from parcomp.api.options import AUTO
from parcomp.dialects.control import ScanOp
from parcomp.dialects.nn.attention import AttentionRule
from parcomp.dialects.xla import runs_once
from parcomp.ir.attributes import Value
from parcomp.ir.function import Function
from parcomp.ir.memory_record import FIXED_REPLAYS, RECOMPUTE
from parcomp.ir.op import Body, Op
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass


def _depends_on_data(graph: Graph) -> list[bool]:
    data = list(batch_dims(graph, factor_groups(graph)))
    if not data:  # A batch of one has no dim of its own.
        data = [n for n, argument in enumerate(graph.arguments) if argument.role == "data"]
    return graph.descendants(data)


def find_activations(graph: Graph) -> list[Activation]:
    return activations(graph, _depends_on_data(graph))


def _replayed_under(setting: str, graph: Graph) -> list[int]:
    has_data = _depends_on_data(graph)
    nodes = [each.node for each in activations(graph, has_data) if each.can_replay]
    if setting == "full":
        return nodes

    def is_costly(node: int) -> bool:
        rule = graph.signatures[node].rule
        reads_weight = not all(has_data[operand] for operand in graph.operands[node])
        return isinstance(rule, AttentionRule) or (rule.flops > 0 and reads_weight)

    return [node for node in nodes if has_data[node] and not is_costly(node)]


def mark(ops: Iterable[Op]) -> None:
    for op in ops:
        op.set_attribute("recompute", True)


def _is_marked(op: object) -> TypeGuard[Op]:
    if not isinstance(op, Op) or op.has_body or runs_once(op):
        return False
    return op.attribute("recompute", False) and op.phase == "forward"


class _Replayer:
    """Copies marked ops into the block of a backward op, each once, when it is first needed.

    `kept` gives a value that is not replayed, as that block can read it.
    """

    def __init__(self, kept: Callable[[Value], Value]) -> None:
        self._kept = kept
        self._replayed: dict[Value, Value] = {}

    def value_for(self, wanted: Value, reader: Operation) -> Value:
        """`wanted` as `reader` takes it, after the replays that go just before the reader."""
        pending = [wanted]
        while pending:
            value = pending[-1]
            if value in self._replayed:
                pending.pop()
            elif not _is_marked(op := value.owner):
                self._replayed[value] = self._kept(value)
            elif missing := [x for x in op.inputs if x not in self._replayed]:
                pending += reversed(missing)
            else:
                self._replay(op, reader)
        return self._replayed[wanted]

    def _replay(self, op: Op, reader: Operation) -> None:
        operands = [self._replayed[operand] for operand in op.inputs]
        copy = op.make(op.signature, operands, op.attributes, op.location)
        copy.set_attribute("recompute", None)
        if op.inputs:
            copy.set_attribute("name", f"{op.label}$replay")
            copy.set_attribute("origin", op.origin)
            copy.set_attribute("phase", "backward")
            copy.set_attribute("replays", op.label)
        assert reader.parent is not None
        reader.parent.insert_op_before(copy, reader)
        self._replayed.update(zip(op.results, copy.results))


def _replay_in(body: Body) -> None:
    replayer = _Replayer(kept=lambda value: value)
    for op in body.ops:
        phase = phase_of(op)
        if phase is None:
            _replay_in(op.body)
        elif phase != "forward":
            if isinstance(op, ScanOp):
                _replay_stacks(op)
            for slot, operand in enumerate(op.inputs):
                if _is_marked(maker := operand.owner) and maker.inputs:
                    op.operands[slot] = replayer.value_for(operand, op)


def _replay_stacks(backward: ScanOp) -> None:
    """Where a loop slices the stack of a marked value, its body makes that value again."""
    slices = zip(
        backward.roles(backward.inputs).sliced, backward.roles(backward.body.inputs).sliced
    )
    stacked: dict[Value, tuple[ScanOp, Value]] = {}
    for stack, element in slices:
        forward = stack.owner
        if isinstance(forward, ScanOp) and stack.index >= forward.carries:
            value = forward.body.outputs[stack.index]
            if _is_marked(value.owner):
                stacked[element] = forward, value
    replayers = {loop: _Replayer(_kept_across(loop, backward)) for loop, _ in stacked.values()}
    for op in list(backward.body.block.ops):
        for slot, operand in enumerate(op.operands):
            if operand in stacked:
                forward, value = stacked[operand]
                op.operands[slot] = replayers[forward].value_for(value, op)


def _kept_across(forward: ScanOp, backward: ScanOp) -> Callable[[Value], Value]:
    """How the backward loop's body gets a value of the same trip of the forward loop."""
    operands = dict(zip(forward.body.inputs, forward.inputs))
    _, sliced, invariant = map(set, forward.roles(forward.body.inputs))

    def kept(value: Value) -> Value:
        if value in sliced or value in invariant:
            return backward.input_for(operands[value], sliced=value in sliced)
        if isinstance(source := value.owner, Op) and not source.inputs and not source.has_body:
            copy = source.make(source.signature, (), {}, source.location)
            block = backward.body.block
            assert block.first_op is not None
            block.insert_op_before(copy, block.first_op)
            return copy.result
        return backward.input_for(forward.stack_of(value), sliced=True)

    return kept


def _mark_selections(graph: Graph) -> None:
    """Where a replayed value is compared with its maximum, that is taken from the replay too."""
    for nodes in compared_values(graph):
        replayed: set[int] = set()
        for node in sorted(nodes):
            if node < graph.first_op:
                continue
            follows = only_selects(graph, node) and not replayed.isdisjoint(graph.operands[node])
            if follows and not graph.is_port(node):
                mark([graph.op(node)])
            if follows or _is_marked(graph.op(node)):
                replayed.add(node)


def replay_marked(function: Function) -> None:
    """Changes the function in place. Views of it, and graphs, must be made anew."""
    if any(op.name == "nn.compare" for op in function.walk()):
        _mark_selections(Graph(function))
    _replay_in(function)
    function = Function(function.module)
    taken: set[str] = set()
    for op in function.walk():
        op.set_attribute("recompute", None)
        while op.label and op.label in taken:  # Two loops may replay one op.
            op.set_attribute("name", f"{op.label}_")
        taken.add(op.label)


def has_marks(function: Function) -> bool:
    return any(map(_is_marked, function.having("recompute")))


@dataclass(frozen=True)
class RecomputePass(Pass):
    """Replays each forward op that is marked `recompute` just before the backward pass needs it.

    With `recompute=full` it first marks all ops inside layers, so that only what passes between
    layers is kept. `selective` keeps the results of products with weights and of fused attention
    too. With `auto`, the search adds marks of its own.
    """

    name = "recompute"
    keeps_plan = False

    recompute: str = AUTO

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def is_needed(self, function: Function) -> bool:
        return has_marks(function)

    def transform(self, function: Function) -> None:
        if self.recompute in FIXED_REPLAYS and function.setting(RECOMPUTE) != self.recompute:
            graph = Graph(function)
            infer_phases(graph, assume_step=True)
            if "backward" not in graph.phases:
                graph.warn(f"recompute={self.recompute} does nothing, as there is no backward pass")
            mark(map(graph.op, _replayed_under(self.recompute, graph)))
        if self.recompute != AUTO:
            function.set(RECOMPUTE, self.recompute)
        if has_marks(function):
            replay_marked(function)
