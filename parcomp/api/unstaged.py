"""Options for the entry points that run one function on all devices, and so no pipeline."""

from __future__ import annotations

from parcomp.api import plan_format
from parcomp.api.options import AUTO, Options
from parcomp.errors import ParcompError


def without_stages(options: Options, entry: str, instead: str) -> Options:
    """Refuses options that insist on stages, and turns `auto` into none."""
    stored = plan_format.read(options.plan).stages if options.plan else 1
    if options.stages not in (AUTO, 1):
        asked = f"stages={options.stages}"
    elif options.recipe and options.recipe.stages > 1:
        asked = f"the recipe's pp={options.recipe.stages}"
    elif stored != 1:
        asked = f"the {stored} stages of the plan {options.plan}"
    elif options.schedule != AUTO:
        asked = f"the schedule {options.schedule}, which needs stages"
    else:
        return options.replace(stages=1) if options.stages == AUTO else options
    raise ParcompError(f"{entry} cannot run {asked}; for a pipeline, {instead}")
