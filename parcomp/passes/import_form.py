"""Which form of a module's import a pipeline is about."""

from __future__ import annotations

import re
from collections.abc import Sequence

from parcomp.api import plan_file, plan_format
from parcomp.api.options import Options, objectives_of
from parcomp.dialects.control import ScanOp
from parcomp.ir.function import Function
from parcomp.ir.import_forms import DENSE, OUTSIDE_LOOPS, UNROLLED, is_offered
from parcomp.ir.op import Op
from parcomp.passes.pipelines import AutoParallel, PassCall
from parcomp.passes.planning.cost_models import cost_model_of
from parcomp.passes.settings import resolve

_UNROLLED_NAME = re.compile(r"[a-z][a-z0-9_]*_\d+_*(\$.*)?")
"""How the unrolled import names an op, as in `dot_7`, and what passes make of that."""


def needed_import_form(
    function: Function, pipeline: Sequence[PassCall | AutoParallel]
) -> str | None:
    """None if it is about the module as it is."""
    if is_offered(function.module, DENSE) and any(
        plan_file.is_version_1(_options_of(item)) for item in pipeline
    ):
        return DENSE
    return UNROLLED if _needs_unrolled(function, pipeline) else None


def _needs_unrolled(function: Function, pipeline: Sequence[PassCall | AutoParallel]) -> bool:
    """The names in a plan file or a pin tell which ops they are about."""
    if not is_offered(function.module, UNROLLED):
        return False
    arguments = {argument.name for argument in function.arguments}
    for item in pipeline:
        options = resolve(function, _options_of(item))
        if not cost_model_of(options).plans_whole_step:
            return True
        if objectives_of(options) and any(map(_is_conditional, function.walk())):
            return True  # Only unrolled to its bound has such a loop a gradient.
        if options.plan:
            names = plan_format.read(options.plan).strategies
            if not any(OUTSIDE_LOOPS in name for name in names):
                return True
        if any(_UNROLLED_NAME.fullmatch(name) for name in options.pins.keys() - arguments):
            return True
    return False


def _is_conditional(op: Op) -> bool:
    return isinstance(op, ScanOp) and op.conditional


def _options_of(item: PassCall | AutoParallel) -> Options:
    """A pass that is given as an instance brings its own."""
    step = item.step if isinstance(item, PassCall) else None
    if step is None or isinstance(step, type):
        return item.options
    options = getattr(step, "options", item.options)
    return options.replace(pins=getattr(step, "pins", options.pins))
