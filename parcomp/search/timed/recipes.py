"""The expert recipes, each as a limit on what one mesh axis may do.

The solver does the rest, so a recipe is carried out as well as it can be on any model: a tied
weight is reduced once, a fused QKV weight splits by heads, and an odd vocabulary is padded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

from parcomp.analysis.sub_factors import IndexKind
from parcomp.cost.node_info import NodeInfo, Role
from parcomp.search.timed.choices import Choice

Choices = Sequence[Choice]

AxisRecipe = Callable[[NodeInfo, Choices], Choices]
"""From a node's legal choices to those that the recipe allows. Returning none allows them all."""


def any_split(legal: Choices) -> Choices:
    return [choice for choice in legal if choice.splits]


def no_split(legal: Choices) -> Choices:
    return [choice for choice in legal if not choice.splits]


def batch_split(node: NodeInfo, legal: Choices) -> Choices:
    """A node with a batch splits it. Any other, such as a weight, may do anything."""
    return [choice for choice in legal if choice.kind == IndexKind.BATCH][:1]


def anything(node: NodeInfo, legal: Choices) -> Choices:
    return legal


def split_contractions(node: NodeInfo, legal: Choices) -> Choices:
    """Anything but repeating a contraction on several devices."""
    return any_split(legal) if node.signature.rule.flops else legal


@cache
def batch_or(recipe: AxisRecipe) -> AxisRecipe:
    """A node with a batch splits it, and any other keeps to `recipe`."""
    return lambda node, legal: batch_split(node, legal) or recipe(node, legal)


def data_parallel(node: NodeInfo, legal: Choices) -> Choices:
    """The batch is split, and nothing else."""
    return batch_split(node, legal) or no_split(legal)


def zero1(node: NodeInfo, legal: Choices) -> Choices:
    """Weights stay replicated, while the optimizer's state and the update are split."""
    if node.role is Role.WEIGHT or node.phase == "forward":
        return data_parallel(node, legal)
    return fsdp(node, legal)


def fsdp(node: NodeInfo, legal: Choices) -> Choices:
    """Weights are split too, but vectors need not be: gathering each costs more than it saves."""
    is_state = node.role in (Role.WEIGHT, Role.OPTIMIZER_STATE) or node.is_weight_port
    is_matrix = len(node.signature.rule.factors) > 1
    if is_state and is_matrix:
        return any_split(legal)
    if node.role is Role.DATA:
        return data_parallel(node, legal)
    return batch_split(node, legal)


def megatron(node: NodeInfo, legal: Choices) -> Choices:
    """Contractions split a dim of the weights. Other ops may also split the sequence."""
    if node.signature.rule.flops:
        return [choice for choice in legal if choice.kind == IndexKind.WEIGHT] or no_split(legal)
    if node.role is Role.DATA:
        return no_split(legal)
    return [choice for choice in legal if choice.kind != IndexKind.BATCH]
