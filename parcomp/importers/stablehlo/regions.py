"""Loops and branches on plain nodes, whatever their values are and whatever they do on the side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.packing import Operand, held_specs, nodes_of, packed


def with_carried_condition(op: Form, operands: Sequence[Operand]) -> tuple[Form, list[Operand]]:
    """The same `while`, whose body ends with the test, so that its effects run once a trip."""
    condition, body = op.regions

    def body_and_test(*state: Operand) -> list[Operand]:
        following = body(*state[:-1])
        return [*following, *condition(*following)]

    (holds,) = condition(*operands)
    regions = (lambda *state: [state[-1]], body_and_test)
    return op._replace(results=(*op.results, holds.spec), regions=regions), [*operands, holds]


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
        return entered(op.regions[0], state)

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
