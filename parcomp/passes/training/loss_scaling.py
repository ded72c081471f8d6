"""Dynamic loss scaling, which keeps f16 gradients from underflowing. It follows torch's GradScaler.

`autodiff` multiplies the loss's gradient by the scale, and `apply-optimizer` does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from parcomp.api.options import Objective
from parcomp.errors import ParcompError
from parcomp.initializers import Constant
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function
from parcomp.passes.training.set_precision import PRECISION
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Spec

SCALE_SPEC = Spec((), "f32")
FIRST_SCALE = 2.0**16
GROWTH = 2.0
GROWTH_INTERVAL = 2000
"""The scale grows after this many steps in a row with finite gradients."""
BACKOFF = 0.5

_SUFFIX = ".loss_scale"


def optimizer_name(position: int) -> str:
    """What the names of an objective's own state begin with."""
    return f"optimizer{position or ''}"


def scales_loss(function: Function, objective: Objective) -> bool:
    """Only a step with an optimizer can skip its update, so other gradients are never scaled."""
    return objective.optimizer is not None and function.setting(PRECISION) == "f16-mixed"


def scale_name(position: int) -> str:
    return optimizer_name(position) + _SUFFIX


def scale_argument(function: Function, position: int, placed: bool) -> Argument:
    name, layout = scale_name(position), Layout(()) if placed else None
    if any(argument.name == name for argument in function.arguments):
        raise ParcompError(f"the loss scale needs the name {name!r}; rename that argument")
    return Argument(name, "state", str(Constant(FIRST_SCALE)), layout=layout)


def is_loss_scale(argument: Argument) -> bool:
    return argument.role == "state" and argument.name.endswith(_SUFFIX)


def is_finite(b: Builder, x: Value) -> Value:
    """For a value that is not negative."""
    return b.compare(x, math.inf, test="lt")


def next_scale(b: Builder, scale: Value, good_steps: Value, finite: Value) -> Sequence[Value]:
    """The next scale, and the next count of steps since it last changed."""
    good_steps = b.select(finite, b.add(good_steps, 1), 0)
    is_due, grown = b.compare(good_steps, GROWTH_INTERVAL, test="ge"), b.mul(scale, GROWTH)
    unless_overflow = b.select(b.bit_and(is_due, is_finite(b, grown)), grown, scale)
    return b.select(finite, unless_overflow, b.mul(scale, BACKOFF)), b.select(is_due, 0, good_steps)
