"""Appends ops to a block: `b.matmul(x, w, transpose_b=True)`."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from xdsl.dialects.builtin import UNKNOWN_LOC, FileLineColLoc, IntAttr, StringAttr
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, BlockArgument, Region
from xdsl.irdl import irdl_op_definition, traits_def
from xdsl.traits import IsTerminator

from parcomp._native.ops import append_op, unchecked
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import Value, convert, spec_of, tensor_type
from parcomp.ir.op import (
    ATTRIBUTES,
    Op,
    Signature,
    declaration,
    literal_attribute,
    place_of,
    signature_of,
)
from parcomp.sharding.spec import BOOL, Dims, DType, Spec

KINDS: dict[str, type[Op]] = {}
"""Every op class by its full name."""


def register(kind: type[Op]) -> Any:
    """A class decorator that makes an op known to the builder and the parser."""
    KINDS[kind.name] = kind
    return kind


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    """Ends the body of an op."""

    name = "control.yield"
    traits = traits_def(IsTerminator())


_file_name = lru_cache(maxsize=1 << 8)(StringAttr)


@lru_cache(maxsize=1 << 8)
def _number(value: int) -> IntAttr:
    return unchecked(IntAttr, data=value)


def location(file: str, line: int, column: int = 1) -> Attribute:
    """Built without xDSL's checks, as an importer makes one for each op."""
    return unchecked(
        FileLineColLoc, filename=_file_name(file), line=_number(line), column=_number(column)
    )


@contextmanager
def paused_collector() -> Iterator[None]:
    """Building IR makes millions of objects and little garbage, so collecting is wasted."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Builder:
    """Each `nn` op is a method of its name, and each `dist` op one with the prefix `dist_`.

    A Python number among the operands becomes a scalar of the dtype of the last tensor there
    that is not boolean. `name=` and `strategy=` name and pin the op. An op with several results
    gives a tuple.
    """

    def __init__(self, inputs: Iterable[Spec] = ()) -> None:
        # Each later `input` copies the list, which is slow for many thousands.
        self.block = Block(arg_types=map(tensor_type, inputs))
        self.location: Attribute = UNKNOWN_LOC
        self.attributes: Mapping[str, Attribute] = {}
        """Written on every new op."""
        self._sources: dict[Signature, Value] = {}

    def input(self, spec: Spec) -> Value:
        """What `insert_arg` does at the end of the list, but without a loop over it in Python."""
        block = self.block
        block._args += (BlockArgument(tensor_type(spec), block, len(block.args), UNKNOWN_LOC),)
        return block.args[-1]

    def emit(
        self,
        signature: Signature,
        operands: Sequence[Value],
        attributes: Mapping[str, Attribute] | None = None,
    ) -> Any:
        """The quick way in, for callers that hold a signature for these operands.

        It gives the op's result, or a tuple if there are several.
        """
        op = self.emit_op(signature, operands, attributes)
        return op.result if len(op.results) == 1 else tuple(op.results)

    def emit_op(
        self,
        signature: Signature,
        operands: Sequence[Value],
        attributes: Mapping[str, Attribute] | None = None,
    ) -> Op:
        attributes = self.attributes if attributes is None else attributes
        return append_op(self.block, signature, operands, attributes, self.location)

    def emit_with_body(
        self,
        signature: Signature,
        operands: Sequence[Value],
        attributes: Mapping[str, Attribute] | None,
        body: Builder,
        yielded: Sequence[Value],
    ) -> Op:
        """Appends an op whose region is the block of `body`, which this ends."""
        body.block.add_op(YieldOp(*yielded))
        op = self.emit_op(signature, operands, attributes)
        op.add_region(Region(body.block))
        return op

    def op(self, kind: type[Op], *operands: Value | float, **attrs: Any) -> Any:
        values: Any = operands
        if not all(isinstance(operand, Value) for operand in operands):
            dtypes = [spec_of(x).dtype for x in operands if isinstance(x, Value)] or ["f32"]
            dtype = next((dtype for dtype in reversed(dtypes) if dtype != BOOL), BOOL)
            values = [x if isinstance(x, Value) else self.scalar(x, dtype) for x in operands]
        try:
            attributes = dict(self.attributes)
            for key in [key for key in attrs if key in ATTRIBUTES]:
                if key in declaration(kind).attrs:
                    continue
                if (value := attrs.pop(key)) is not None:
                    attributes[key] = literal_attribute(key, convert(key, ATTRIBUTES[key], value))
            signature = signature_of(kind, tuple(map(spec_of, values)), attrs)
        except ParcompError as error:
            raise ParcompError(error.message, place_of(self.location)) from None
        return self.emit(signature, values, attributes)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        full = name.replace("_", ".", 1) if name.startswith("dist_") else f"nn.{name}"
        if full not in KINDS:
            raise AttributeError(f"there is no op {full}; {suggest(full, KINDS)}")
        return partial(self.op, KINDS[full])

    def full(self, shape: Dims, value: Any, dtype: DType) -> Value:
        """A constant from one number or an array."""
        return self.emit(self._constant(shape, value, dtype), (), {})

    def scalar(self, value: Any, dtype: DType) -> Value:
        return self.shared(self._constant((), value, dtype))

    def shared(self, signature: Signature) -> Value:
        """An op without operands, which is emitted only the first time."""
        if signature not in self._sources:
            self._sources[signature] = self.emit(signature, (), {})
        return self._sources[signature]

    def _constant(self, shape: Dims, value: Any, dtype: DType) -> Signature:
        kind = KINDS["nn.constant"]
        try:
            # Packed before the look-up, as 0.0 and -0.0 are one key.
            return signature_of(
                kind, (), kind.read({"value": value, "shape": shape, "dtype": dtype})
            )
        except ParcompError as error:
            raise ParcompError(error.message, place_of(self.location)) from None

    def zeros_like(self, x: Value) -> Value:
        return self.full(spec_of(x).shape, 0, spec_of(x).dtype)

    def to(self, x: Value, dtype: DType) -> Value:
        """`cast`, unless it would change nothing."""
        return x if spec_of(x).dtype == dtype else self.cast(x, dtype=dtype)

    def shaped(self, x: Value, shape: Sequence[int]) -> Value:
        """`reshape`, unless it would change nothing."""
        return x if spec_of(x).shape == tuple(shape) else self.reshape(x, shape=tuple(shape))

    def permuted(self, x: Value, perm: Sequence[int]) -> Value:
        """`transpose`, unless it would change nothing."""
        return x if list(perm) == sorted(perm) else self.transpose(x, perm=tuple(perm))

    def expanded(self, x: Value, shape: Sequence[int]) -> Value:
        """`x` broadcast to `shape` as NumPy would."""
        if spec_of(x).shape == tuple(shape):
            return x
        dims = tuple(range(len(shape) - spec_of(x).ndim, len(shape)))
        return self.broadcast(x, dims=dims, shape=tuple(shape))

    def positions(self, shape: Sequence[int], dim: int, dtype: DType = "i32") -> Value:
        """The indices along `dim`, with size 1 in the other dims."""
        thin = tuple(size if d == dim else 1 for d, size in enumerate(shape))
        return self.iota(dim=dim, shape=thin, dtype=dtype)
