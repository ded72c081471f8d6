"""A PyTorch operator that parcomp does not know, and so runs as it is.

These ops hold Python code. They are not registered, so no text can bring one in: only
`parcomp.torch` makes them, from a live model, and only the torch engine runs them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from parcomp.dialects.nn.base import Gradients, TensorOp
from parcomp.ir.attributes import Specs, Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.sharding.rule import Factor, Rule
from parcomp.sharding.spec import FLOATS, Spec


def _rule(operands: Sequence[Spec], results: Sequence[Spec], stacked: bool) -> Rule:
    """Only the dim of ranks may be split. A kernel must never see padding."""
    lead: list[Factor | int] = [Factor(results[0].shape[0], even=True)] if stacked else []
    first, *more = (([*lead, *x.shape[len(lead) :]], x.dtype) for x in results)
    return Rule([[*lead, *x.shape[len(lead) :]] for x in operands], *first, more_results=more)


class OpaqueOp(TensorOp):
    """Gives the `results` of `code`, a function of the operands that returns a list of tensors.

    If `stacked`, all tensors have a leading dim of ranks, and it runs once for each. If `seeded`,
    the last operand is no argument of the function, but the seed of torch's random numbers.
    """

    name = "nn.opaque"

    @staticmethod
    def rule(
        *operands: Spec, code: str, results: Specs, stacked: bool = False, seeded: bool = False
    ) -> Rule:
        return _rule(operands, results, stacked)

    @staticmethod
    def vjp(b: Builder, grads: Any, _: Any, *operands: Value, **attrs: Any) -> Gradients:
        grads = grads if isinstance(grads, tuple) else (grads,)
        floats = [x for x in operands if spec_of(x).dtype in FLOATS]
        attrs |= {"results": tuple(map(spec_of, floats)), "cotangents": len(grads)}
        made = b.op(OpaqueGradientOp, *grads, *operands, **attrs)
        of_floats = iter(made if isinstance(made, tuple) else (made,))
        return [next(of_floats) if spec_of(x).dtype in FLOATS else None for x in operands]

    @classmethod
    def localize(cls, b: Builder, site: Any, *operands: Value, **attrs: Any) -> Any:
        if attrs["stacked"]:
            rows = site.shape[0]
            attrs["results"] = tuple(Spec((rows, *x.shape[1:]), x.dtype) for x in attrs["results"])
        return b.op(cls, *operands, **attrs)


class OpaqueGradientOp(OpaqueOp):
    """The gradient of each float operand of an `opaque`, whose `cotangents` come first.

    It runs the function again, under PyTorch's autograd.
    """

    name = "nn.opaque_gradient"
    vjp = None  # type: ignore[assignment]

    @staticmethod
    def rule(  # type: ignore[override]
        *operands: Spec,
        code: str,
        results: Specs,
        cotangents: int,
        stacked: bool = False,
        seeded: bool = False,
    ) -> Rule:
        return _rule(operands, results, stacked)
