"""Makes `xla` ops of the statements that have no lowering, so that XLA gets them as they are."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from parcomp.dialects.xla import CALLBACK, AnnotationOp, OpaqueOp, dims_text, mesh_placement
from parcomp.importers.stablehlo import verbatim
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.batch_dims import Split, split_of, whole
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering import Refusal
from parcomp.importers.stablehlo.packing import Operand, held_specs, nodes_of, packed
from parcomp.importers.stablehlo.shardings import Shardings
from parcomp.importers.stablehlo.syntax import Source, Statement
from parcomp.ir.op import require
from parcomp.sharding.spec import DTYPES, Spec

ANNOTATIONS = ("LayoutConstraint", "annotate_device_placement")
_TOKEN = Spec((), "i32")
_PYTHON_CALLS = re.compile(rf"{CALLBACK}|xla(_ffi)?(_partitioned)?_python_\w+_callback")
_DIALECTS = ("stablehlo", "chlo", "func")
_ACROSS_DEVICES = frozenset(
    f"stablehlo.{name}"
    for name in (
        *("all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute"),
        *("partition_id", "reduce_scatter", "replica_id"),
    )
)
_WITH_THE_HOST = ("stablehlo.infeed", "stablehlo.outfeed", "stablehlo.send", "stablehlo.recv")


def target_of(op: Form) -> str:
    return str(op.attrs.get("call_target_name", ""))


def name_of(op: Form) -> str:
    """What errors call the op."""
    return f"{op.name} @{target_of(op)}" if target_of(op) else op.name


def calls_python(op: Form) -> bool:
    return bool(_PYTHON_CALLS.fullmatch(target_of(op)))


def has_side_effect(op: Form) -> bool:
    if op.name == "stablehlo.rng":
        return True  # Each device would draw other numbers.
    return op.attrs.get("has_side_effect") is True and target_of(op) not in ANNOTATIONS


def among_one_device(g: Algebra, op: Form, operands: Sequence[Operand]) -> Sequence[Operand] | None:
    """On a mesh of one device, JAX writes the body of a `shard_map` with nothing around it."""
    if op.name not in _ACROSS_DEVICES:
        return None
    if not operands:
        return [g.scalar(0, op.spec.dtype)]
    pairs = op.attrs.get("source_target_pairs")
    if pairs is not None and not pairs.spec.size:
        zeros = [g.full(spec.shape, 0, spec.dtype) for spec in held_specs(op.results)]
        return packed(op.results, zeros)
    return operands


def _short_name(op: Form) -> str:
    if target_of(op) == CALLBACK:
        return op.attrs["mhlo.backend_config"]["what"]
    name = op.attrs.get("kernel_name") or op.attrs.get("callee") or target_of(op)
    name = str(name or op.name.partition(".")[2])
    return f"{name} on {op.foreign}" if op.foreign else name


class PassThrough:
    def __init__(self, g: Algebra, source: Source, shardings: Shardings) -> None:
        self.g, self.source, self.shardings = g, source, shardings

    def opaque(self, statement: Statement, values: Mapping[str, Operand]) -> list[Operand]:
        op = statement.form
        self._check(statement, per_device=False)
        names = [*statement.operands, *verbatim.captured(statement.regions)]
        operands = [values[name] for name in names]
        specs = [x.spec for x in operands]
        inner = [each.form for each in verbatim.reached(self.source, statement)]
        has_effect = any(map(has_side_effect, inner))
        once = has_effect or calls_python(op)
        attrs: dict[str, Any] = {"what": _short_name(op), "once": once}
        if target_of(op) == CALLBACK:
            attrs["callback"] = op.attrs["mhlo.backend_config"]["number"]
        elif not calls_python(op):
            attrs["code"] = self.code(statement, names, specs)
        is_plain = len(names) == len(statement.operands) and not once
        split = split_of(op, specs) if is_plain else whole(specs, op.results)
        return self._in_order(operands, op.results, split, attrs, has_effect)

    def code(self, statement: Statement, names: Sequence[str], specs: Sequence[Spec]) -> str:
        return verbatim.op_code(self.source, statement, names, specs)

    def annotated(self, statement: Statement, x: Operand) -> Operand:
        """`x` in a memory kind or a layout. That holds for whatever nodes it consists of."""
        op, parts = statement.form, []
        what = op.attrs.get("mhlo.frontend_attributes", {}).get("_xla_buffer_placement", "layout")
        code = self.code(statement, statement.operands, [x.spec])
        for part in nodes_of([x]):
            own = code.replace(str(x.spec), str(part.spec))
            parts += self.g.external(AnnotationOp, [part], what=what, code=own)
        return packed([x.spec], parts)[0]

    def shard_map(self, statement: Statement, operands: Sequence[Operand]) -> list[Operand]:
        """Its body is one device's already, so the plan only brings the operands to its mesh."""
        op, specs = statement.form, [x.spec for x in operands]
        self._check(statement, per_device=True)
        require(len(statement.regions[0].names) == len(specs), "its body has other arguments")
        inner = [each.form for each in verbatim.reached(self.source, statement)]
        has_effect = any(map(has_side_effect, inner))
        if not (op.results or has_effect):
            return []
        mesh, sides = self.shardings.manual(op.attrs, [*specs, *op.results])
        patterns = [side.cuts for side in sides]
        products = (form for form in inner if form.name == "stablehlo.dot_general")
        flops = sum(split_of(form, form.operands or ()).flops for form in products)
        used = {axis for pattern in patterns for axes in pattern for axis in axes}
        flops *= math.prod(mesh[axis] for axis in used)
        split = Split(patterns[: len(specs)], patterns[len(specs) :], flops=flops)
        code = verbatim.MappedBody(self.source, statement, self.shardings).code(mesh, sides)
        once = has_effect or any(map(calls_python, inner))
        attrs = {"what": "shard_map", "mesh": mesh, "code": code, "once": once}
        return self._in_order(operands, op.results, split, attrs, has_effect)

    def _in_order(
        self,
        operands: Sequence[Operand],
        results: Sequence[Spec],
        split: Split,
        attrs: dict[str, Any],
        has_effect: bool,
    ) -> list[Operand]:
        """An op that runs `once` comes after the last side effect, and only if its branch does."""
        g = self.g
        if not attrs["once"]:
            return packed(results, self._made(operands, results, split, attrs))
        token = g.token if has_effect and g.token else g.scalar(0, _TOKEN.dtype)
        nodes = self._made(operands, results, split, attrs, [token, g.condition()])
        if has_effect:
            g.token = nodes[-1]
        return packed(results, nodes)

    def _check(self, statement: Statement, per_device: bool) -> None:
        """Refuses what cannot run as a part of a per-device program."""
        if not per_device and statement.form.name.partition(".")[0] not in _DIALECTS:
            raise Refusal
        for each in verbatim.reached(self.source, statement):
            op, is_inside = each.form, each is not statement
            if op.name in _ACROSS_DEVICES and not per_device:
                raise Refusal("a collective outside a shard_map")
            if op.name in _WITH_THE_HOST:
                raise Refusal("a transfer to or from the host; trace with parcomp.jax.parallelize")
            if is_inside and calls_python(op) and not (per_device and target_of(op) == CALLBACK):
                raise Refusal("with a callback inside; move that out")
            if op.name == verbatim.SHARD_MAP and not per_device:
                raise Refusal("with a shard_map inside; move that out")
            if target_of(op) == "CustomSPMDPartitioning":
                raise Refusal("trace with parcomp.jax.parallelize or from_jax")

    def _made(
        self,
        operands: Sequence[Operand],
        results: Sequence[Spec],
        split: Split,
        attrs: dict[str, Any],
        token_and_condition: Sequence[Node] = (),
    ) -> list[Node]:
        """The nodes of an `xla.opaque`, in which all parts of a value are split alike."""
        specs = [x.spec for x in operands]
        if any(spec.dtype not in DTYPES for spec in (*specs, *results)):
            sides = (" ".join(spec.dtype for spec in side) for side in (specs, results))
            attrs = attrs | {"types": " -> ".join(sides)}
        taken, given = (
            [pattern for spec, pattern in zip(*side) for _ in held_specs([spec])]
            for side in ((specs, split.operands), (results, split.results))
        )
        # An op without operands would be made anew by each of its uses.
        nodes = [*nodes_of(operands), *token_and_condition] or [self.g.scalar(0, _TOKEN.dtype)]
        held = [*held_specs(results), *[_TOKEN] * bool(token_and_condition)]
        if not held:
            return []
        taken += [()] * (len(nodes) - len(taken))
        given += [()] * (len(held) - len(given))
        made = self.g.external(
            OpaqueOp,
            nodes,
            dims=dims_text(taken, given),
            summed=split.summed,
            flops=split.flops,
            results=tuple(held),
            **attrs,
        )
        if "mesh" in attrs:
            owner = made[0] if len(made) == 1 else made[0].operands[0]
            owner.placement = mesh_placement(owner.signed())
        return made
