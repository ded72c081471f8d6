"""Emitting a template in place of one op."""

from __future__ import annotations

from collections.abc import Sequence

from parcomp.analysis.propagation import place_template
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.op import Signature, literal_attribute
from parcomp.ir.template import Template
from parcomp.sharding.layout import Layout


def expand(
    b: Builder,
    template: Template,
    inputs: Sequence[Value],
    name: str,
    phase: str,
    boundary: tuple[Sequence[Layout], Sequence[Layout | None]] | None,
    devices: int,
) -> list[Value | None]:
    """Emits a template. Given the layouts of its inputs and outputs, it places the steps too.

    The steps are named `name$0`, `name$1` and so on, or just `name` if there is one.
    """
    placements = boundary and place_template(template, *map(tuple, boundary), devices)
    single = sum(bool(operands) for _, operands in template.steps) == 1

    def emit(position: int, signature: Signature, operands: list[Value]) -> Value:
        if not operands:
            return b.shared(signature)
        attributes = {"name": literal_attribute("name", name if single else f"{name}${position}")}
        if phase != "forward":
            attributes["phase"] = literal_attribute("phase", phase)
        if placements:
            attributes["placement"] = literal_attribute("placement", placements[position].factors)
        return b.emit(signature, operands, attributes)

    return template.replay(inputs, emit)
