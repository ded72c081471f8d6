"""Choosing the dtypes of a model before it becomes a step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from parcomp.dialects.custom import CustomOp
from parcomp.dialects.nn.attention import Attention
from parcomp.dialects.nn.elementwise import CastOp
from parcomp.dialects.nn.indexing import GatherOp
from parcomp.dialects.nn.normalization import BatchNormOp
from parcomp.dialects.nn.reductions import CumulativeOp, ReduceMeanOp, ReduceProdOp, ReduceSumOp
from parcomp.dialects.nn.sources import ConstantOp
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.op import Op, Signature, signature_of
from parcomp.ir.rewriting import copied
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import UnrollPass
from parcomp.passes.training.f16_range import beyond_f16
from parcomp.sharding.spec import FLOATS, ITEMSIZE, DType, numpy_dtype

PRECISION = "parcomp.precision"
"""The module attribute that says what this pass has done."""

_ACCUMULATING = (ReduceSumOp, ReduceMeanOp, ReduceProdOp, CumulativeOp)
_LARGEST_BF16 = (2 - 2**-7) * 2.0**127


def weight_dtype(precision: str) -> DType:
    return "bf16" if precision == "bf16" else "f32"


def activation_dtype(precision: str) -> DType:
    return precision.removesuffix("-mixed")


def require_weights_kept(function: Function, precision: str | None) -> None:
    """For a caller whose weights live outside the module, and so keep their dtype."""
    if precision is None:
        return
    wanted = weight_dtype(precision)
    for argument, spec in zip(function.arguments, function.input_specs):
        if argument.role == "parameter" and spec.dtype in FLOATS and spec.dtype != wanted:
            raise ParcompError(
                f"precision {precision} holds weights in {wanted}, but {argument.name} is "
                f"{spec.dtype}; convert the model first"
            )


def _reached(starts: Iterable[Value], ops: Iterable[Op]) -> set[Value]:
    values = set(starts)
    for op in ops:
        if not values.isdisjoint(op.inputs):
            values.update(op.results)
    return values


def _from_role(function: Function, *roles: str) -> set[Value]:
    arguments = zip(function.inputs, function.arguments)
    return _reached((x for x, argument in arguments if argument.role in roles), function.ops)


def from_data(function: Function) -> set[Value]:
    """The values that depend on the step's data, and not just on weights and constants."""
    return _from_role(function, "data", "batch")


def _has_products(op: Op) -> bool:
    return any(map(_has_products, op.body.ops)) if op.has_body else bool(op.signature.rule.flops)


def _advancing_buffers(function: Function) -> set[Value]:
    """The values between a buffer and its next value, as in a moving average, products apart."""
    results = zip(function.outputs, function.results)
    buffers = {
        x: function.inputs[result.updates] for x, result in results if result.updates is not None
    }
    ops = [op for op in function.ops if not _has_products(op)]
    before = set(buffers)
    for op in reversed(ops):
        if not before.isdisjoint(op.results):
            before.update(op.inputs)
    return before & _reached(buffers.values(), ops)


def _before_products(function: Function) -> set[Value]:
    """The values that feed a product. The others make up the loss and the results."""
    values: set[Value] = set()
    for op in reversed(function.ops):
        if _has_products(op) or not values.isdisjoint(op.results):
            values.update(op.inputs)
    return values


def _is_outer_product(op: Op) -> bool:
    return op.signature.rule.flops == 2 * op.signature.spec.size


def _is_float(value: Value) -> bool:
    return spec_of(value).dtype in FLOATS


@lru_cache(maxsize=1 << 10)
def _constant_in(signature: Signature, dtype: DType, bounded: bool) -> Signature:
    """If `bounded`, finite values stay so in bf16. Masks often hold the least f32."""
    flat = np.frombuffer(signature.attrs["value"], numpy_dtype(signature.spec.dtype)).astype(
        np.float64
    )
    if bounded:
        flat = np.where(np.isfinite(flat), flat.clip(-_LARGEST_BF16, _LARGEST_BF16), flat)
    attrs = ConstantOp.read(signature.attrs | {"value": flat, "dtype": dtype})
    return signature_of(ConstantOp, (), attrs)


class _Retyper:
    """Builds the new body, and casts each value at most once to each dtype."""

    def __init__(self, function: Function, precision: str) -> None:
        self.precision, self.narrow = precision, activation_dtype(precision)
        specs = [
            spec._replace(dtype=weight_dtype(precision))
            if argument.role == "parameter" and spec.dtype in FLOATS
            else spec
            for argument, spec in zip(function.arguments, function.input_specs)
        ]
        self.b = Builder(specs)
        self.values: dict[Value, Value] = dict(zip(function.inputs, self.b.block.args))
        self.casts: dict[tuple[Value, DType], Value] = {}
        self.names: dict[Value, str] = {
            value: argument.name for value, argument in zip(function.inputs, function.arguments)
        }
        self.taken = {*self.names.values(), *(op.label for op in function.ops)}
        self.from_data, self.before_products = from_data(function), _before_products(function)
        self.from_weights = _from_role(function, "parameter")
        self.advancing_buffers = _advancing_buffers(function)
        self.out_of_range = beyond_f16(function) if self.narrow == "f16" else set()

    def dtype(self, old: Value) -> DType:
        return spec_of(self.values[old]).dtype

    def as_dtype(self, old: Value, dtype: DType) -> Value:
        if isinstance(old.owner, ConstantOp) and _is_float(old):
            return self.b.shared(_constant_in(old.owner.signature, dtype, self.precision != "f32"))
        if not _is_float(old) or self.dtype(old) == dtype:
            return self.values[old]
        if (old, dtype) not in self.casts:
            origin = self.names[old] or "source"
            name = f"{origin}${dtype}"
            while name in self.taken:
                name += "_"
            self.taken.add(name)
            # The cast of a value that is not saved must not be saved in its place.
            recompute = old.owner.attribute("recompute") if isinstance(old.owner, Op) else None
            self.casts[old, dtype] = self.b.cast(
                self.values[old], dtype=dtype, name=name, origin=origin, recompute=recompute
            )
        return self.casts[old, dtype]

    def _is_weight(self, value: Value) -> bool:
        return value in self.from_weights and value not in self.from_data

    def _compute_dtype(self, op: Op) -> DType:
        if self.precision == "f32":
            return "f32"
        floats = [x for x in op.inputs if _is_float(x) and not isinstance(x.owner, ConstantOp)]
        narrow = [self.dtype(x) == self.narrow for x in floats]
        in_range = self.out_of_range.isdisjoint((*op.inputs, *op.results))
        if not any(map(_is_float, op.results)):
            # Rounding an operand could change the outcome of a comparison.
            return self.narrow if narrow and all(narrow) and in_range else "f32"
        has_weights = op.result in self.from_weights
        if op.result not in self.from_data and not (has_weights and self.precision == "bf16"):
            return "f32"
        # Positions times frequencies are such an outer product, and bf16 cannot count past 256.
        if op.signature.rule.flops and (has_weights or not _is_outer_product(op)):
            return self.narrow
        if op.result in self.advancing_buffers:
            return "f32"  # A small step would be rounded away.
        if self.before_products.isdisjoint(op.results) or isinstance(op, _ACCUMULATING):
            return "f32"
        # A fixed table, such as a noise schedule, may hold values that bf16 cannot tell apart.
        embeds = isinstance(op, GatherOp) and self._is_weight(op.inputs[0])
        return self.narrow if (embeds or any(narrow)) and in_range else "f32"

    def _operand_dtypes(self, op: Op, dtype: DType) -> Sequence[DType]:
        if isinstance(op, BatchNormOp):
            # A cast of the running statistics would hide them from their update.
            return [dtype, *[self.dtype(op.inputs[-1])] * 4]
        if isinstance(op, Attention):
            # Its biases may have dtypes of their own.
            first = op.query_slot + 3
            extras = ("f32" if x in self.out_of_range else dtype for x in op.inputs[first:])
            dtypes = [*[dtype] * first, *extras]
            if op.log_sum_slot is not None:
                dtypes[op.log_sum_slot] = "f32"
            return dtypes
        return [dtype] * len(op.inputs)

    def add(self, op: Op) -> None:
        self.b.location = op.location
        self.names.update(dict.fromkeys(op.results, op.label))
        attrs = op.signature.attrs
        if op.has_body:
            # A `while` cannot be unrolled. Rounding could change its trips, so it keeps its dtypes.
            operands = [self.as_dtype(x, spec_of(x).dtype) for x in op.inputs]
            body = copied(op.body)
            loop = self.b.emit_with_body(
                op.signature, operands, op.attributes, body.b, body.outputs
            )
            self.values.update(zip(op.results, loop.results))
            return
        if isinstance(op, ConstantOp | CustomOp) or getattr(op, "reads_bits", False):
            operands = [self.as_dtype(x, spec_of(x).dtype) for x in op.inputs]
        else:
            dtype = self._compute_dtype(op)
            if isinstance(op, CastOp):
                operands = [self.values[op.inputs[0]]]
                # A model that widens a value wants the accuracy.
                if ITEMSIZE[attrs["dtype"]] > ITEMSIZE[spec_of(op.inputs[0]).dtype]:
                    dtype = "f32"
            else:
                operands = list(map(self.as_dtype, op.inputs, self._operand_dtypes(op, dtype)))
            if attrs.get("dtype") in FLOATS:
                attrs = attrs | {"dtype": dtype}
        signature = signature_of(type(op), tuple(map(spec_of, operands)), attrs)
        self.values.update(
            zip(op.results, self.b.emit_op(signature, operands, op.attributes).results)
        )


def _check_is_model(function: Function, precision: str) -> None:
    roles = [argument.role for argument in function.arguments]
    partners = (result.partner for result in function.results if result.partner is not None)
    steps = any(roles[partner] != "buffer" for partner in partners)
    steps |= any(op.phase != "forward" for op in function.ops)
    if steps or function.is_local or function.setting("parcomp.source") == "stablehlo":
        raise ParcompError(
            f"precision {precision} is for steps that parcomp builds, and this module is a whole "
            "step already; leave the option out, and set the dtypes where the step is written",
            function.place,
        )
    if "parameter" not in roles:
        raise ParcompError(
            f"precision {precision} needs to know the weights; mark them "
            '{nn.role = "parameter"}, or leave the option out',
            function.place,
        )


@dataclass(frozen=True)
class SetPrecisionPass(Pass):
    """Sets the dtypes of a model's weights and ops, whatever they were.

    Under mixed precision the weights are f32 and each is cast once, as `%w$bf16`. `autodiff` then
    gives each cast weight an f32 gradient. [Training](training.md#precision) says which ops run in
    which dtype. Loops are unrolled.
    """

    name = "set-precision"

    precision: str | None = None

    @property
    def changes_meaning(self) -> bool:
        return self.precision is not None

    def transform(self, function: Function) -> None:
        if self.precision is None or self.precision == function.setting(PRECISION):
            return
        _check_is_model(function, self.precision)
        if UnrollPass().is_needed(function):
            # Not a prerequisite: a module that has its precision already keeps its loops.
            UnrollPass().transform(function)
            function = Function(function.module)
        retyper = _Retyper(function, self.precision)
        for op in function.ops:
            retyper.add(op)
        outputs: list[Value] = []
        for output, result in zip(function.outputs, function.results):
            shape, dtype = spec_of(output)
            is_loss = not shape and result.partner is None
            outputs.append(retyper.as_dtype(output, "f32" if is_loss else dtype))
        for made in list(retyper.b.block.ops):
            if isinstance(made, ConstantOp) and not made.result.uses and made.result not in outputs:
                retyper.b.block.erase_op(made)
        function.replace(retyper.b, outputs)
        function.set(PRECISION, self.precision)
