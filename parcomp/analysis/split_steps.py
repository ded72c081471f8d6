"""A fused op whose plan splits a dim that it reduces inside, as the placed steps that then run.

The time model prices these steps, and `shard` emits them.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from parcomp.analysis.propagation import place_template
from parcomp.ir.op import Signature
from parcomp.ir.template import decomposition
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import RESULT, Placement
from parcomp.sharding.spec import Dims


class PlacedStep(NamedTuple):
    signature: Signature
    operands: Dims
    """Values are numbered: first the op's operands, and then the result of each step."""
    placement: Placement

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return self.signature.rule.layouts(self.placement)


@lru_cache(maxsize=1 << 12)
def split_steps(signature: Signature, placement: Placement, devices: int) -> list[PlacedStep]:
    """The last step gives the op's result, in the layout that `placement` promises."""
    template, layouts = decomposition(signature), signature.rule.layouts(placement)
    placements = place_template(template, layouts[:RESULT], (layouts[RESULT],), devices)
    steps = [PlacedStep(*step, placed) for step, placed in zip(template.steps, placements)]
    assert steps[-1].layouts[RESULT] == layouts[RESULT], signature.kind.name
    return steps
