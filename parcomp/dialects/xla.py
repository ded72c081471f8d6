"""The `xla` dialect: StableHLO that parcomp hands to XLA as it came."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from parcomp.dialects.nn.base import Gradients, Site, TensorOp
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Specs, Value, spec_of
from parcomp.ir.builder import Builder, register
from parcomp.ir.op import Op, Signature, require
from parcomp.sharding.layout import Axis
from parcomp.sharding.rule import Dim, Factor, Placement, Rule, factors_of
from parcomp.sharding.spec import Dims, Spec

BARRIER = "optimization_barrier"
PRECISION = "xla.precision"
"""A module's setting for the products that name no precision, such as those that a pass adds."""
OWN_PRECISION = "matmul_precision"
"""An attribute of an op with products inside, in the words of `jax.default_matmul_precision`.
Attention has one word for its products with keys, and one for those with values."""

_PRECISION_WORDS = {word: word for word in ("default", "high", "highest")} | {
    f"{side} {side} {total} 1 1 {passes} false": f"{side}_{side}_{total}".upper() + suffix
    for side, total, passes in (
        *((dtype, dtype, 1) for dtype in ("f16", "bf16", "f32", "f64")),
        *(("f16", "f32", 1), ("tf32", "f32", 1), ("tf32", "f32", 3)),
        *(("bf16", "f32", passes) for passes in (1, 3, 6, 9)),
    )
    for suffix in [f"_X{passes}" * (passes > 1)]
}

CALLBACK = "parcomp_callback"
"""The target of a custom call that stands for a Python function, by its number."""

Pattern = Sequence[Dims]
"""For each dim of a tensor, the numbers of the factors that cut it, with the major one first."""

_WHOLE_DIM = "_"
_DIM = re.compile(r"_|\d{1,4}(\*\d{1,4})*")


def precision_word(products: Iterable[Op]) -> str | None:
    """What `OWN_PRECISION` calls the precision of all these: empty if they name none, and None if
    no one word says it."""
    first, *others = {op.signature.attrs.get("precision", "") for op in products} or {""}
    return None if others else first and _PRECISION_WORDS.get(first)


def dims_text(operands: Sequence[Pattern], results: Sequence[Pattern]) -> str:
    """Such as `0 _, 0 _ -> 0 _` for two operands and a result that share their dim 0."""

    def tensor(pattern: Pattern) -> str:
        return " ".join("*".join(map(str, dim)) or _WHOLE_DIM for dim in pattern)

    if not any(dim for pattern in (*operands, *results) for dim in pattern):
        return ""
    return f"{', '.join(map(tensor, operands))} -> {', '.join(map(tensor, results))}"


def _patterns(text: str, tensors: Sequence[Spec]) -> list[Pattern]:
    if not text:
        return [[()] * spec.ndim for spec in tensors]
    terms = [term.split() for term in re.split(",|->", text)]
    fitting = list(map(len, terms)) == [spec.ndim for spec in tensors]
    readable = all(_DIM.fullmatch(word) for term in terms for word in term)
    require(fitting and readable, f"dims must name each dim of each tensor, unlike {text!r}")
    return [[tuple(map(int, re.findall(r"\d+", word))) for word in term] for term in terms]


class OpaqueRule(Rule):
    """A result that lacks a factor is summed over it only if the op says so."""

    is_kernel = True

    def __init__(
        self,
        operands: Sequence[Sequence[Dim]],
        results: Sequence[tuple[Sequence[Dim], str]],
        factors: dict[int, Factor],
        summed: Collection[int],
        flops: int,
    ) -> None:
        self.numbers = tuple(factors)
        """What the op's `dims` call each factor."""
        self._summed = [factors[number] for number in summed]
        order = list(factors.values())
        super().__init__(operands, *results[0], order=order, flops=flops, more_results=results[1:])

    def _absent_from(self, dims: Sequence[Dim]) -> Dims:
        return tuple(f for f in super()._absent_from(dims) if self.factors[f] in self._summed)


@register
class OpaqueOp(TensorOp):
    """An op for which parcomp has no rule; `what` names it. Only XLA runs it.

    It is the function `@main` of the StableHLO `code`, or the Python function with the number
    `callback`. `dims` gives equal numbers to the dims that may be split together; a result is a
    sum over those that are `summed`. With a `mesh`, the code is written for one device of it, and
    the numbers are its axes. An op that runs `once` runs on the first device, which sends its
    results to the others, or with a `mesh` on each device. It then takes a token and a condition
    last, and gives a token last.
    `types` lists the code's own element types, if parcomp lacks one of them.
    """

    name = "xla.opaque"

    @staticmethod
    def rule(
        first: Spec,
        *others: Spec,
        what: str,
        dims: str = "",
        summed: Dims = (),
        mesh: Dims = (),
        flops: int = 0,
        once: bool = False,
        types: str = "",
        callback: int = -1,
        code: str = "",
        results: Specs,
    ) -> Rule:
        require(results, "must have a result")
        tensors = first, *others, *results
        factors: dict[int, Factor] = {}

        def dim_of(size: int, numbers: Dims) -> Dim:
            for number in numbers:
                require(number < len(mesh) or not mesh, f"its mesh has no axis {number}; fix dims")
                # Nothing says what the code makes of padding, so every split must divide.
                factors.setdefault(number, Factor(mesh[number] if mesh else size, even=True))
            ways = math.prod(factors[number].size for number in numbers)
            fitting = ways > 0 and size % ways == 0 and (mesh or ways == size or not numbers)
            require(fitting, f"dims {dims!r} ties dims of different sizes; fix it")
            return (*(factors[number] for number in numbers), size // ways)

        cut = [
            list(map(dim_of, spec.shape, pattern))
            for spec, pattern in zip(tensors, _patterns(dims, tensors))
        ]
        require(set(summed) <= set(factors), "summed must list numbers of its dims; fix it")
        typed = [(own, spec.dtype) for own, spec in zip(cut[-len(results) :], results)]
        return OpaqueRule(cut[: -len(results)], typed, factors, summed, flops)

    @staticmethod
    def evaluate(*arrays: np.ndarray, what: str, **attrs: Any) -> Any:
        raise only_on_xla(what)

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Any:
        signature = site.signature
        if attrs["mesh"] and site.layouts != signature.rule.layouts(mesh_placement(signature)):
            cause = f"{attrs['what']} is written for its own mesh, so it cannot be split otherwise"
            raise ParcompError(f"{cause}; remove its pin, and use a mode that keeps pins")
        layouts = site.layouts[len(operands) :][::-1]
        results = tuple(
            Spec(layout.local_shape(spec.shape), spec.dtype)
            for spec, layout in zip(signature.specs, layouts)
        )
        local = {"dims": "", "summed": (), "results": results}
        return b.op(cls, *operands, **attrs | local)


def mesh_placement(signature: Signature) -> Placement:
    """The one placement of an op that is written for a device of a mesh."""
    mesh, rule = signature.attrs["mesh"], signature.rule
    assert isinstance(rule, OpaqueRule)
    return Placement(tuple((Axis(mesh[n], math.prod(mesh[n + 1 :])),) for n in rule.numbers))


def runs_once(op: object) -> bool:
    """Whether the op is a callback or has another side effect, so that nothing may repeat it."""
    return isinstance(op, OpaqueOp) and op.signature.attrs["once"]


def only_on_xla(what: str) -> ParcompError:
    return ParcompError(
        f"only XLA can run {what}, for which parcomp has no rule; use the xla engine"
    )


@register
class AnnotationOp(TensorOp):
    """Its operand, with a request to XLA: a barrier, or `code` such as that for a memory kind.

    The other engines hand the operand on.
    """

    name = "xla.annotation"

    @staticmethod
    def rule(x: Spec, *, what: str, code: str = "") -> Rule:
        require(code or what == BARRIER, f"needs the code of {what}; add it")
        factors = factors_of(x)
        return Rule([factors], factors, x.dtype)

    @staticmethod
    def evaluate(x: np.ndarray, **attrs: str) -> np.ndarray:
        return x

    @staticmethod
    def vjp(b: Builder, grad: Value, result: Value, x: Value, **attrs: str) -> Gradients:
        return (grad,)

    @staticmethod
    def decompose(b: Builder, x: Value, **attrs: str) -> Value:
        return b.reshape(x, shape=spec_of(x).shape)
