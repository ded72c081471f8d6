"""Under mixed precision, the gradient of a weight's 16-bit copy is f32 from its first sum on.

Were it cast afterwards, each device and each micro-batch would round its own part first.
"""

from __future__ import annotations

from functools import cache, lru_cache

from parcomp.dialects.custom import CustomOp
from parcomp.dialects.nn.elementwise import CastOp
from parcomp.dialects.nn.widening import in_f32
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.ir.template import Template, trace
from parcomp.passes.training.set_precision import PRECISION, activation_dtype, from_data


def weight_copies(function: Function) -> set[Value]:
    """The 16-bit casts of weights, and of what is computed from weights alone."""
    precision = function.setting(PRECISION)
    if precision not in ("bf16-mixed", "f16-mixed"):
        return set()
    # The gradient of a result is given, in that result's dtype.
    others = from_data(function) | set(function.outputs)
    # A loop gives gradients in the dtypes of its operands.
    others.update(x for op in function.ops if op.has_body for x in op.inputs)
    narrowing = "f32", activation_dtype(precision)
    return {
        op.result
        for op in function.ops
        if isinstance(op, CastOp)
        and op.result not in others
        and (spec_of(op.inputs[0]).dtype, spec_of(op.result).dtype) == narrowing
    }


def _is_retypable(op: Op) -> bool:
    return len(op.results) == 1 and not isinstance(op, CustomOp)


@lru_cache(maxsize=1 << 12)
def with_wide_outputs(template: Template, wide: tuple[bool, ...]) -> Template:
    """`template` with the marked outputs in f32, from the last sum that leads to each."""

    def build(b: Builder, *inputs: Value) -> list[Value | None]:
        @cache
        def follows_sum(value: Value) -> bool:
            op = value.owner
            if not isinstance(op, Op):
                return False
            return bool(op.signature.rule.reduced) or any(map(follows_sum, op.inputs))

        def widen(value: Value) -> Value:
            op = value.owner
            if spec_of(value).dtype not in ("f16", "bf16"):
                return value
            if not (isinstance(op, Op) and _is_retypable(op) and follows_sum(value)):
                return b.to(value, "f32")
            operands = op.inputs if op.signature.rule.reduced else tuple(map(widen, op.inputs))
            if isinstance(op, CastOp):
                return b.to(operands[0], "f32")
            made = in_f32(b, type(op), operands, op.signature.attrs)
            return op.signature.results_of(made)[op.results.index(value)]

        outputs = template.replay(inputs, lambda _, signature, xs: b.emit(signature, xs))
        return [widen(x) if x is not None and marked else x for x, marked in zip(outputs, wide)]

    return trace(template.inputs, build)
