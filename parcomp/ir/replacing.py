"""Replacing one op in place, for passes that walk the IR as xDSL's do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import Rewriter

from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Op, literal_attribute

_PLACING = ("strategy", "placement", "pending", "pending_each")
"""These speak of an op's operands, so they pass only to an op that has the same ones."""


def replace_op(
    op: Operation,
    build: Callable[[Builder], Value | Sequence[Value]],
    rewriter: PatternRewriter | None = None,
) -> None:
    """Replaces an op's results by the values that `build` makes with the builder that it gets.

    The new ops take the op's location, phase and origin, and the last takes its name. One op on
    the same operands takes its pin and placement too. In a `RewritePattern`, give its `rewriter`.
    """
    if not isinstance(op, Op):
        raise ParcompError(f"{op.name} cannot be replaced; give an nn or dist op")
    b = Builder()
    b.location = op.location
    inherited = {key: value for key, value in op.attributes.items() if key in ("phase", "scope")}
    if op.origin:
        inherited["origin"] = literal_attribute("origin", op.origin)
    b.attributes = inherited
    made = build(b)
    results: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(value, Value) for value in results):
        raise op.error(f"its replacement is {made!r}; return a value for each result")
    if [value.type for value in results] != list(op.result_types):
        old, new = (", ".join(str(spec_of(x)) for x in xs) for xs in (op.results, results))
        raise op.error(f"gives {old}, and its replacement {new}; keep the type")
    new_ops = list(b.block.ops)
    heir = results[0].owner if results[0].owner in new_ops else None
    if isinstance(heir, Op) and op.label and not heir.label:
        heir.set_attribute("name", op.label)
    if isinstance(heir, Op) and heir.inputs == op.inputs:
        placing = {key: op.attributes[key] for key in _PLACING if key in op.attributes}
        if not any(key in heir.attributes for key in _PLACING):
            heir.attributes.update(placing)
    elif "strategy" in op.attributes:
        raise op.error("is pinned, and its replacement would lose the pin; skip it, or unpin it")
    for new_op in new_ops:
        new_op.detach()
    if rewriter is None:
        Rewriter.replace_op(op, new_ops, results)
    else:
        rewriter.replace(op, new_ops, results)
