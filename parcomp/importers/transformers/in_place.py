"""Takes harmless writes, such as a router's `weights /= total`, out of an exported graph.

One write makes PyTorch trace the whole graph a second time, with all of a deep model's weights.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from parcomp.importers.torch.ops import entry_for

aten = torch.ops.aten
_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
    aten.scatter_.value: aten.scatter.value,
}


def without_private_writes(graph: Graph) -> None:
    """A write gives a new tensor instead, if nothing that runs later can see the old one."""
    for node in graph.nodes:
        target = node.args[0] if node.target in _OUT_OF_PLACE else None
        if isinstance(target, Node) and _is_private(target, node) and _keeps_dtype(node):
            node.target = _OUT_OF_PLACE[node.target]


def _is_private(tensor: Node, write: Node) -> bool:
    maker: Any = tensor.args[0] if tensor.target is operator.getitem else tensor
    readers = (user for user in tensor.users if user is not write)
    return _copies(maker) and all(reader < write and _copies(reader) for reader in readers)


def _keeps_dtype(write: Node) -> bool:
    """Out of place, a wider operand would widen the result."""
    dtypes = {tensor.dtype for tensor in _tensors(*write.all_input_nodes)}
    return {dtype for dtype in dtypes if dtype.is_floating_point} == {write.meta["val"].dtype}


def _tensors(*nodes: Node) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _copies(node: Node) -> bool:
    """Whether the node's results share no memory with its operands."""
    if not isinstance(node.target, torch._ops.OpOverload) or entry_for(node.target) is None:
        return False
    operands = _tensors(*node.all_input_nodes)
    memory = {x.untyped_storage()._cdata for x in operands}
    return memory.isdisjoint(x.untyped_storage()._cdata for x in _tensors(node))
