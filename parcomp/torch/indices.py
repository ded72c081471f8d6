"""Checks the tokens and labels of a planned call, where an index out of range would read zero."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export.graph_signature import ExportGraphSignature, InputKind
from torch.fx import Graph, GraphModule, Node

from parcomp.errors import ParcompError
from parcomp.importers.torch.ops.table import by_name
from parcomp.importers.torch.sources import location_of
from parcomp.ir.op import place_of

aten = torch.ops.aten
_LOSSES = (aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd, aten.nll_loss_forward)


class IndexOutOfRange(ParcompError, IndexError):
    """Eager PyTorch raises an `IndexError` there."""


class _Range(NamedTuple):
    size: int
    ignored: int | None
    place: str | None


def _indices_of(node: Node) -> tuple[Node, _Range] | None:
    kind = getattr(node.target, "overloadpacket", None)
    if kind not in (aten.embedding, aten.gather, *_LOSSES):
        return None
    given = by_name(node.target, node.args, node.kwargs)
    shape = node.args[0].meta["val"].shape or (1,)  # type: ignore[union-attr]
    if kind is aten.embedding:
        indices, size = given["indices"], shape[0]
    elif kind is aten.gather:
        indices, size = given["index"], shape[given["dim"]]
    else:
        indices, size = given["target"], shape[:2][-1]
    return indices, _Range(size, given.get("ignore_index"), place_of(location_of(node)))


def _is_cheap_and_repeatable(node: Node) -> bool:
    """An op on integers, which draws no random numbers."""
    op, value = node.target, node.meta.get("val")
    if any(
        not isinstance(x, Tensor) or x.is_floating_point()
        for x in (value if isinstance(value, list | tuple) else [value])
    ):
        return False
    if isinstance(op, torch._ops.OpOverload):
        return op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
    return op is operator.getitem or node.op == "placeholder"


class IndexChecks:
    """Computes again those indices that follow from integer inputs and buffers alone."""

    def __init__(self) -> None:
        self.sources: list[int | str] = []
        """What it needs: an input by its position, or a buffer by its name."""
        self._ranges: list[_Range] = []

    def find(self, graph: Graph, signature: ExportGraphSignature) -> None:
        placeholders = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs))
        inputs = [n for n, spec in placeholders.items() if spec.kind is InputKind.USER_INPUT]
        sources: dict[Node, Any] = {node: position for position, node in enumerate(inputs)}
        sources |= {n: x.target for n, x in placeholders.items() if x.kind is InputKind.BUFFER}
        known: set[Node] = set()
        for node in graph.nodes:
            has_operands = known.issuperset(node.all_input_nodes)
            is_given = node in sources or node not in placeholders
            if has_operands and is_given and _is_cheap_and_repeatable(node):
                known.add(node)
        checked = [x for x in map(_indices_of, graph.nodes) if x and x[0] in known]
        needed = {indices for indices, _ in checked}
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        own, copies = Graph(), dict[Node, Node]()
        for node in filter(needed.__contains__, graph.nodes):
            copies[node] = own.node_copy(node, copies.__getitem__)
            copies[node].meta = {}  # Its fake tensor would keep the whole export alive.
            self.sources += [sources[node]] if node in sources else []
        own.output([copies[indices] for indices, _ in checked])
        self._compute, self._ranges = GraphModule({}, own).forward, [x for _, x in checked]

    def check(self, sources: Sequence[Tensor]) -> None:
        for indices, (size, ignored, place) in zip(self._compute(*sources), self._ranges):
            wide = indices.long()
            is_wrong = (wide < 0) | (wide >= size)
            if ignored is not None:
                is_wrong &= wide != ignored
            if indices.device.type != "cpu":  # Reading the answer would stall the host.
                torch._assert_async(~is_wrong.any(), f"{place}: an index is out of range")
            elif is_wrong.any():
                cause = f"the index {int(wide[is_wrong][0])} is out of range"
                raise IndexOutOfRange(f"{cause}; keep it from 0 to {size - 1}", place)
