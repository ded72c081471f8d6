"""Loops and branches on plain nodes, whatever their values are and whatever they do on the side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.packing import Operand, held_specs, nodes_of, packed
from parcomp.ir.op import require


def on_nodes(
    g: Algebra,
    op: Form,
    operands: Sequence[Operand],
    lower: Callable[..., Sequence[Node]],
    has_effects: bool,
) -> Sequence[Operand]:
    """The results of `lower(op, *operands)`, which sees only nodes.

    A packed value is its parts there. The token of side effects is one more value of the op.
    """
    if not (op.foreign or has_effects):
        return lower(op, *operands)
    is_loop = op.name == "stablehlo.while"
    tokens = [g.token or g.scalar(0, "i32")] if has_effects else []

    def entered(region: Callable[..., list[Operand]], state: Sequence[Node]) -> list[Node]:
        if has_effects:
            g.token = state[-1] if is_loop else tokens[0]
        return nodes_of(region(*packed(op.results, state)) if is_loop else region())

    def body(region: Callable[..., list[Operand]], *state: Node) -> list[Node | None]:
        return [*entered(region, state), *[g.token] * has_effects]

    def condition(*state: Node) -> list[Node]:
        holds = entered(op.regions[0], state)
        is_pure = not has_effects or g.token is state[-1]
        require(is_pure, "its condition has a side effect; move that into the body")
        return holds

    regions: list[Callable[..., object]] = [partial(body, region) for region in op.regions]
    if is_loop:
        regions[0] = condition
    origins = [k for k, spec in enumerate(op.results) for _ in held_specs([spec])]
    plain = op._replace(
        results=(*held_specs(op.results), *(token.spec for token in tokens)),
        regions=tuple(regions),
        unchanged=frozenset(n for n, k in enumerate(origins) if k in op.unchanged),
    )
    results = lower(plain, *nodes_of(operands), *(tokens if is_loop else ()))
    if has_effects:
        g.token = results[-1]
    return packed(op.results, results)
