"""Emitting a template in place of one op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from parcomp.analysis.propagation import place_template
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.op import Signature, literal_attribute
from parcomp.ir.template import Template
from parcomp.sharding.layout import Layout


def step_name(name: str, position: int) -> str:
    """Plan files hold these names, so their form is fixed."""
    return f"{name}${position}"


def expand(
    b: Builder,
    template: Template,
    inputs: Sequence[Value],
    name: str,
    origin: str,
    phase: str,
    boundary: tuple[Sequence[Layout], Sequence[Layout | None]] | None,
    devices: int,
    recompute: bool = False,
    chunk: int | None = None,
) -> list[Value | None]:
    """Emits a template. Given the layouts of its inputs and outputs, it places the steps too.

    The steps are named `name$0`, `name$1` and so on, or just `name` if there is one. `origin`
    names the op or parameter of the user's program that they come from. `recompute` marks them so.
    """
    placements = boundary and place_template(template, *map(tuple, boundary), devices)
    single = sum(bool(operands) for _, operands in template.steps) == 1
    came_from = literal_attribute("origin", origin)

    def emit(position: int, signature: Signature, operands: list[Value]) -> Any:
        if not operands:
            return b.shared(signature)
        label = name if single else step_name(name, position)
        attributes = {"name": literal_attribute("name", label)}
        if phase != "forward":
            attributes["phase"] = literal_attribute("phase", phase)
        if recompute:
            attributes["recompute"] = literal_attribute("recompute", True)
        if chunk is not None:
            attributes["chunk"] = literal_attribute("chunk", chunk)
        if placements:
            attributes["placement"] = literal_attribute("placement", placements[position].factors)
        if "origin" not in signature.attrs:  # A user's op may have an attribute of that name.
            attributes["origin"] = came_from
        return b.emit(signature, operands, attributes)

    return template.replay(inputs, emit)
