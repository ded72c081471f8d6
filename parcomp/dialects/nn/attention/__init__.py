"""Attention stays one op, so that no plan and no engine stores its scores.

docs/long-context.md describes the ops, and how a plan splits their sequence.
"""

from parcomp.dialects.nn.attention.building import Dropout, attend
from parcomp.dialects.nn.attention.form import Form
from parcomp.dialects.nn.attention.ops import (
    BACKWARD_SHARE,
    Attention,
    AttentionBackwardOp,
    AttentionBiasGradientOp,
    AttentionForwardOp,
    AttentionGradientOp,
    AttentionOp,
)
from parcomp.dialects.nn.attention.rule import AttentionRule

__all__ = [
    "BACKWARD_SHARE",
    "Attention",
    "AttentionBackwardOp",
    "AttentionBiasGradientOp",
    "AttentionForwardOp",
    "AttentionGradientOp",
    "AttentionOp",
    "AttentionRule",
    "Dropout",
    "Form",
    "attend",
]
