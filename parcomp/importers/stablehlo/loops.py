"""A rolled loop in the graph: its body, and the parts of it that a program needs.

A loop is a node of the kind `scan`, and each of its results a node of the kind `result`. Its body
is a graph of its own, whose inputs have the kinds `carry`, `row`, `invariant` and `index`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from parcomp.importers.stablehlo.graph import Node, ancestors


@dataclass(frozen=True)
class Loop:
    trips: int
    reverse: bool
    inputs: dict[Node, int | None]
    """The body's input for each operand, in their order. Carries come first, and have a key."""
    outputs: dict[int, Node]
    """What the body yields, by the key of its result. A carry's result has the carry's key."""
    conditional: bool = False
    """Whether the first carry says if there is another trip. `trips` is then an estimate."""

    def reduced_to(self, keys: Iterable[int]) -> Loop:
        """The loop with only the outputs and inputs that the results with these keys need."""
        kept = {*keys, *list(self.outputs)[: self.conditional]}
        while True:
            live, _ = _live([self.outputs[key] for key in kept])
            carries = {key for x, key in self.inputs.items() if key is not None and x in live}
            if carries <= kept:
                break
            kept |= carries
        return replace(
            self,
            inputs={x: key for x, key in self.inputs.items() if x in live or key in kept},
            outputs={key: x for key, x in self.outputs.items() if key in kept},
        )


def _operands_of(reduced: Loop, node: Node) -> tuple[Node, ...]:
    pairs = zip(node.attrs["loop"].inputs, node.operands)
    return tuple(operand for x, operand in pairs if x in reduced.inputs)


def operands_for(result: Node) -> tuple[Node, ...]:
    """The operands of a loop on which one of its results depends."""
    (node,) = result.operands
    return _operands_of(node.attrs["loop"].reduced_to([result.attrs["key"]]), node)


def _live(outputs: Sequence[Node]) -> tuple[set[Node], dict[Node, Loop]]:
    """The nodes that the outputs need, and what they need of each loop."""
    live, loops = set(outputs), {}
    keys: dict[Node, list[int]] = defaultdict(list)
    for node in reversed(ancestors(outputs)):
        if node not in live:
            continue
        if node.kind == "result":
            keys[node.operands[0]].append(node.attrs["key"])
        if node.kind == "scan":
            loops[node] = node.attrs["loop"].reduced_to(keys[node])
            live.update(_operands_of(loops[node], node))
        else:
            live.update(node.operands)
    return live, loops


def drop_dead_results(outputs: Sequence[Node]) -> None:
    """Takes from each loop the carries, stacks and operands that no output needs."""
    for node, loop in _live(outputs)[1].items():
        node.operands, node.attrs = _operands_of(loop, node), {"loop": loop}
        drop_dead_results(list(loop.outputs.values()))
