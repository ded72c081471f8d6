"""The table from ATen ops to the functions that build them, and the builder that these get."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx import Node, map_arg

from parcomp.dialects.nn.views import ReshapeOp
from parcomp.importers.torch.checkpoints import Checkpointed
from parcomp.importers.torch.tensors import dtype_from_torch, tensor_spec
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Op
from parcomp.sharding.spec import BOOL, FLOATS, DType, Spec, numpy_dtype

Operand = Value | float
Entry = Callable[["AtenBuilder", Sequence[Any], Mapping[str, Any]], Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_FUNCTIONS: dict[str, Callable[..., Any]] = {}
# The result's dtype is known from the trace, and the rest has no meaning here.
_IGNORED = {"dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}


class AtenBuilder(Builder):
    """A builder that knows the node in hand."""

    node: Node
    dense_experts = False
    """Whether to build grouped products as release 1 did, for its plan files."""

    def __init__(self, takes_opaque: bool = False) -> None:
        super().__init__()
        self.takes_opaque = takes_opaque
        """Whether an operator without an entry is kept as it is, instead of refused."""
        self.memo: dict[Any, Any] = {}
        """For what many nodes derive from one value, such as the bias of an attention mask."""
        self.key: Value | None = None
        self.draws_noise = False
        """Whether the key feeds more than dropout, for which a training step advances it."""
        self.checkpointed: dict[Op, Checkpointed] = {}
        """The ops that were built for nodes inside a `torch.utils.checkpoint`."""
        self._salts = itertools.count()

    @property
    def out(self) -> Spec:
        """What the node gives, or the first of its results."""
        return self.outs[0]

    @property
    def outs(self) -> list[Spec]:
        example = self.node.meta["val"]
        examples = example if isinstance(example, tuple | list) else [example]
        return [tensor_spec(part) for part in examples if part is not None]

    @property
    def examples(self) -> Any:
        """The node's arguments as they were traced, with fake tensors."""
        return map_arg(self.node.args, lambda operand: operand.meta["val"])

    def promoted_dtype(self) -> DType:
        """That in which PyTorch compares the first two arguments."""
        return dtype_from_torch(torch.result_type(*self.examples[:2]))

    def typed(self, x: Operand, dtype: DType | None = None) -> Value:
        """A tensor or a number in `dtype`, or else in that of the result."""
        dtype = dtype or self.out.dtype
        if isinstance(x, Value):
            return self.to(x, dtype)
        return self.scalar(self.stored(x, dtype), dtype)

    @staticmethod
    def stored(number: float, dtype: DType) -> np.ndarray:
        """Rounded, truncated or wrapped round, as a tensor of `dtype` would hold it."""
        with np.errstate(all="ignore"):
            return np.asarray(number).astype(numpy_dtype(dtype))

    def wide(self, x: Operand) -> Value:
        """`typed`, but in f32 for a 16-bit result, which PyTorch rounds only once."""
        return self.typed(x, "f32" if self.out.dtype in ("f16", "bf16") else None)

    def cast_like(self, x: Operand, spec: Spec) -> Value:
        """`x` as an assignment to such a tensor would store it."""
        x = self.typed(x, spec.dtype)
        shape = spec_of(x).shape
        return self.expanded(self.shaped(x, shape[max(len(shape) - spec.ndim, 0) :]), spec.shape)

    def filled(self, spec: Spec, value: Any) -> Value:
        return self.full(spec.shape, value, spec.dtype)

    def shaped(self, x: Value, shape: Sequence[int]) -> Value:
        # Dims that one view merges and the next one parts are never merged.
        while isinstance(x.owner, ReshapeOp) and spec_of(x).shape != tuple(shape):
            (x,) = x.owner.inputs
        return super().shaped(x, shape)

    def moved(self, x: Value, source: int, target: int, count: int = 1) -> Value:
        """`x` with `count` dims moved from `source` to `target`."""
        block = range(source, source + count)
        rest = [d for d in range(spec_of(x).ndim) if d not in block]
        return self.permuted(x, [*rest[:target], *block, *rest[target:]])

    def per_channel(self, vector: Value, ndim: int) -> Value:
        """`vector`, ready to broadcast along dim 1 of `ndim`."""
        return self.shaped(vector, spec_of(vector).shape + (1,) * (ndim - 2))

    def summable(self, x: Value) -> str:
        """The reduction that adds up `x`."""
        return "max" if spec_of(x).dtype == BOOL else "sum"

    def next_draw(self) -> tuple[Value, int]:
        """The random key, which is the last argument, and a salt that no other op has."""
        self.key = self.key or self.input(Spec((), "i32"))
        return self.key, next(self._salts)


def is_float(x: Value) -> bool:
    return spec_of(x).dtype in FLOATS


def axis(x: Value, dim: int, added: int = 0) -> int:
    """`dim` counted from the front. PyTorch lets a scalar have the dims 0 and -1."""
    return dim % max(spec_of(x).ndim + added, 1)


def at_least_1d(b: Builder, x: Value) -> Value:
    return b.shaped(x, spec_of(x).shape or (1,))


def aten(names: str) -> Callable[[_Function], _Function]:
    """Registers a function for ops (`add`) or single overloads (`max.dim`), parted by spaces.

    It gets the builder and all arguments of the op's schema. It returns a value or a list of
    them, or raises `ParcompError` with the reason why it refuses this form of the op.
    """

    def register(function: _Function) -> _Function:
        _FUNCTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an operator, with the defaults of those that it leaves out."""
    given = {declared.name: declared.default_value for declared in op._schema.arguments}
    return given | dict(zip(given, args)) | dict(kwargs)


@cache
def entry_for(op: Any) -> Entry | None:
    """None also for an overload that mutates, or whose arguments the function does not take."""
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    name = str(op).removeprefix("aten.")
    function = _FUNCTIONS.get(name) or _FUNCTIONS.get(name.rpartition(".")[0])
    if function is None:
        return None
    declared = op._schema.arguments
    positional = [a for a in declared if not a.kwarg_only]
    named = {a.name: a.default_value for a in declared if a.kwarg_only and a.name not in _IGNORED}
    try:
        inspect.signature(function).bind(None, *positional, **named)
    except TypeError:
        return None
    defaults = [(a.name, a.default_value) for a in positional]

    def entry(b: AtenBuilder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        rest = [kwargs.get(*default) for default in defaults[len(args) :]]
        return function(b, *args, *rest, **{key: kwargs.get(key, named[key]) for key in named})

    return entry
