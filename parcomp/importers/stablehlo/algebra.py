"""Elementwise ops on the least data: broadcasts move behind them, and idle ones vanish."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partialmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.importers.stablehlo.graph import Node, splat
from parcomp.importers.stablehlo.views import Views
from parcomp.ir.builder import KINDS
from parcomp.sharding.spec import BOOL, FLOATS, ITEMSIZE, Dims, DType, identity

ON_BOOLEANS = {"add": "bit_or", "maximum": "bit_or", "mul": "bit_and", "minimum": "bit_and"}
REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}
_RIGHT_IDENTITIES = {"sub": 0, "div": 1, "pow": 1, "shift_left": 0, "shift_right": 0}


@lru_cache(maxsize=1 << 12)
def common_shape(*shapes: Dims) -> Dims:
    ndim = max(map(len, shapes))
    columns = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes))
    return tuple(math.prod(set(column)) for column in columns)


@lru_cache(maxsize=1 << 8)
def _identities(kind: str, dtype: DType) -> tuple[Any, Any]:
    """The left operand, and the right one, that leave the other as it is."""
    if kind in REDUCTIONS:
        return (identity(REDUCTIONS[kind], dtype),) * 2
    if kind in ("bit_or", "bit_xor") or (kind, dtype) == ("bit_and", BOOL):
        return (kind == "bit_and",) * 2
    return None, _RIGHT_IDENTITIES.get(kind)


class Algebra(Views):
    """Each elementwise `nn` op is a method. Numbers take the dtype of the last other operand."""

    if TYPE_CHECKING:  # A real one would slow down every other attribute.

        def __getattr__(self, kind: str) -> Callable[..., Node]: ...

    def map(self, kind: str, *operands: Any, **attrs: Any) -> Node:
        """An elementwise op with NumPy broadcasting."""
        nodes: Any = [x for x in operands if type(x) is Node]
        if len(nodes) < len(operands):
            dtype = nodes[-1].dtype
            nodes = [x if type(x) is Node else self.scalar(x, dtype) for x in operands]
        shape = common_shape(*[x.shape for x in nodes])
        if nodes[0].dtype == BOOL:
            kind = ON_BOOLEANS.get(kind, kind)
        if kind == "add" and nodes[0].kind == "pad" == nodes[-1].kind and len(nodes) == 2:
            return self._side_by_side(*nodes) or self.op(kind, *nodes)
        thin = [self.thin(x) for x in nodes]
        return self.expand(self._idle(kind, thin) or self.op(kind, *thin, **attrs), shape)

    def _side_by_side(self, *pads: Node) -> Node | None:
        """The gradients of neighbouring slices are padded with zeros and added: that joins them."""
        first, second = sorted(pads, key=lambda pad: pad.attrs["low"])
        (x, fill), (y, other_fill) = first.operands, second.operands
        cut = [d for d, size in enumerate(first.shape) if not size == x.shape[d] == y.shape[d]]
        plain = splat(fill) == 0 and fill is other_fill and first.spec == second.spec
        if not plain or len(cut) != 1 or any(pad.attrs["interior"] for pad in pads):
            return None
        (dim,), low = cut, first.attrs["low"]
        if low[dim] + x.shape[dim] != second.attrs["low"][dim]:
            return None
        parts = [part for z in (x, y) for part in self.parts(z, dim, 0, z.shape[dim])]
        return self.pad(self.concat(parts or [x], dim), fill, low, second.attrs["high"])

    def _idle(self, kind: str, operands: list[Node]) -> Node | None:
        """The operand that the op would only hand on."""
        if kind == "select":
            condition, x, y = operands
            if x is y or (holds := splat(condition)) is not None:
                return x if x is y or holds else y
        elif len(operands) == 2 and operands[0].dtype == operands[1].dtype:
            for side, neutral in enumerate(_identities(kind, operands[0].dtype)):
                if (value := operands[side].value) is not None and not value.shape:
                    if neutral is not None and value.item() == neutral:
                        return operands[1 - side]
                    if value.dtype == np.bool_ and kind in ("bit_and", "bit_or"):
                        return operands[side]
        return None

    def compare(self, x: Any, test: str, y: Any) -> Node:
        return self.map("compare", x, y, test=test)

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype == dtype:
            return x
        source = x.operands[0] if x.kind == "cast" else x
        widened = x.dtype in FLOATS and ITEMSIZE[x.dtype] > ITEMSIZE[dtype]
        if source.dtype == dtype and dtype in FLOATS and widened:
            return source
        return self.map("cast", x, dtype=dtype)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.map("bitcast", x, dtype=dtype)

    def clamp(self, x: Node, low: Any, high: Any) -> Node:
        return self.minimum(self.maximum(x, low), high)

    def reduce(self, x: Node, how: str, axes: Dims) -> Node:
        """`sum`, `prod`, `max` or `min` over `axes`."""
        shape = tuple([size for d, size in enumerate(x.shape) if d not in axes])
        if any(x.shape[d] != 1 for d in axes):
            x = self.op(f"reduce_{how}", x, axes=tuple(sorted(axes)))
        return self.reshape(x, shape)


for _name, _kind in KINDS.items():
    _method = _name.removeprefix("nn.")
    if issubclass(_kind, Elementwise) and not hasattr(Algebra, _method):
        setattr(Algebra, _method, partialmethod(Algebra.map, _method))
