"""The *opened* form of a step, which is the one that release 1 made.

In it, fused ops and their gradients are decomposed before planning, and attention has three
gradient ops. Stored plans and pins name those steps, so the passes make this form for them.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from parcomp.dialects.nn.activations import GeluOp, ReluOp, SigmoidOp, TanhOp
from parcomp.dialects.nn.attention import AttentionOp
from parcomp.dialects.nn.base import Fused
from parcomp.ir.function import Function
from parcomp.ir.memory_record import OPENED

_STEP = re.compile(r"(.+?)(?:\$grad\d*)?\$\d+")
_HAD_STEPS = (Fused, AttentionOp, GeluOp, ReluOp, SigmoidOp, TanhOp)


def is_opened(function: Function) -> bool:
    return bool(function.setting(OPENED))


def names_opened_step(function: Function, names: Collection[str]) -> bool:
    """Whether a name, such as `norm$3` or `attention$grad$1`, is of a step of the opened form."""
    labels = {match[1] for match in map(_STEP.match, names) if match}
    if not labels:
        return False
    return any(op.label in labels and isinstance(op, _HAD_STEPS) for op in function.walk())
