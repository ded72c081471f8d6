"""Broadcasts, reshapes, transposes and cuts that merge with the op before them."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from parcomp.dialects.nn.base import check_dims, check_lengths, inverse, replaced
from parcomp.importers.stablehlo.graph import Node, NodeTable
from parcomp.ir.op import require
from parcomp.sharding.spec import Dims, DType


def _long_dims(shape: Dims) -> list[int]:
    return [d for d, size in enumerate(shape) if size != 1]


def _squeezed(shape: Dims) -> Dims:
    return tuple([size for size in shape if size != 1])


def _unpadded(shape: Dims) -> Dims:
    """Without the leading dims of size 1, which NumPy broadcasting adds by itself."""
    return shape[next(iter(_long_dims(shape)), len(shape)) :]


class Views(NodeTable):
    """A broadcast moves past every view, so that it meets the elementwise op that absorbs it."""

    def iota(self, shape: Dims, dim: int, dtype: DType = "i32") -> Node:
        line = self.op("iota", dim=0, shape=(shape[dim],), dtype=dtype)
        return self.broadcast(line, (dim,), shape)

    def broadcast(self, x: Node, dims: Sequence[int], shape: Dims) -> Node:
        """Dim `i` of `x` becomes dim `dims[i]`, in any order."""
        if not x.shape:
            if math.prod(shape) != 1 or x.value is not None:
                return self.op("broadcast", x, dims=(), shape=shape) if shape else x
        elif list(dims) != sorted(dims):
            x = self.transpose(x, sorted(range(len(dims)), key=dims.__getitem__))
            dims = sorted(dims)
        if x.kind == "broadcast":
            self.op("broadcast", x, dims=tuple(dims), shape=shape)
            return self.broadcast(x.operands[0], [dims[d] for d in x.attrs["dims"]], shape)
        wide = self.op("broadcast", x, dims=tuple(dims), shape=shape)
        return self.reshape(x, shape) if x.spec.size == wide.spec.size else wide

    def expand(self, x: Node, shape: Dims) -> Node:
        """NumPy's broadcast."""
        if x.shape == shape:
            return x
        return self.broadcast(x, range(len(shape) - x.ndim, len(shape)), shape)

    def thin(self, x: Node) -> Node:
        """The least tensor that NumPy would stretch to `x`."""
        if x.kind != "broadcast":
            return x
        if x.thin is None:
            (core,) = x.operands
            sizes = dict(zip(x.attrs["dims"], core.shape))
            shape = _unpadded(tuple([sizes.get(d, 1) for d in range(x.ndim)]))
            fitting = _unpadded(core.shape) == shape and core.kind != "reshape"
            x.thin = core if fitting else self.reshape(core, shape)
            self._thinned.append(x)
        return x.thin

    def reshape(self, x: Node, shape: Dims) -> Node:
        if x.shape == shape:
            return x
        if x.kind == "reshape":
            return self.reshape(x.operands[0], shape)
        if x.kind == "iota" and _squeezed(shape) == _squeezed(x.shape) != ():
            return self.op("iota", dim=_long_dims(shape)[0], shape=shape, dtype=x.dtype)
        if x.kind == "broadcast" and x.spec.size == math.prod(shape):
            (core,) = x.operands
            if core.spec.size == 1:
                return self.broadcast(self.reshape(core, ()), (), shape)
            if _squeezed(shape) == _squeezed(x.shape):
                moved = dict(zip(_long_dims(x.shape), _long_dims(shape)))
                dims = [moved[x.attrs["dims"][d]] for d in _long_dims(core.shape)]
                return self.broadcast(self.reshape(core, _squeezed(core.shape)), dims, shape)
        return self.op("reshape", x, shape=shape)

    def transpose(self, x: Node, perm: Sequence[int]) -> Node:
        check_lengths(x.ndim, permutation=perm)
        check_dims("permutation", perm, x.ndim)
        shape = tuple([x.shape[d] for d in perm])
        moved = [d for d in perm if x.shape[d] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        if x.kind == "transpose":
            return self.transpose(x.operands[0], [x.attrs["perm"][d] for d in perm])
        if x.kind == "broadcast":
            back = inverse(perm)
            return self.broadcast(x.operands[0], [back[d] for d in x.attrs["dims"]], shape)
        return self.op("transpose", x, perm=tuple(perm))

    def slice(self, x: Node, start: Dims, stop: Dims, step: Dims = ()) -> Node:
        step = step or (1,) * x.ndim
        check_lengths(x.ndim, start=start, stop=stop, step=step)
        for size, first, end, by in zip(x.shape, start, stop, step):
            inside = 0 <= first <= end <= size and by > 0
            require(inside, f"{first}:{end}:{by} is not an increasing range in a dim of {size}")
        shape = tuple(len(range(*bounds)) for bounds in zip(start, stop, step))
        cut = [d for d, size in enumerate(shape) if size != x.shape[d]]
        if not cut:
            return x
        if 0 in shape:
            return self.full(shape, 0, x.dtype)
        if x.kind == "broadcast":
            (core,), dims = x.operands, x.attrs["dims"]
            bounds = [
                (0, 1, 1) if size == 1 else (start[d], stop[d], step[d])
                for d, size in zip(dims, core.shape)
            ]
            return self.broadcast(self.slice(core, *zip(*bounds)) if dims else core, dims, shape)
        if max(step) > 1:
            return self.op("slice", x, start=start, stop=stop, step=step)
        if x.kind == "slice" and not x.attrs["step"]:
            start = tuple(map(sum, zip(x.attrs["start"], start)))
            return self.slice(x.operands[0], start, tuple(map(sum, zip(start, shape))))
        if x.kind == "concat" and cut == [dim := x.attrs["dim"]]:
            return self.concat(self.parts(x, dim, start[dim], stop[dim]), dim)
        return self.op("slice", x, start=start, stop=stop)

    def cut(self, x: Node, dim: int, start: int, stop: int, step: int = 1) -> Node:
        """`x[start:stop:step]` along one dim."""
        lows, steps = replaced([0] * x.ndim, dim, start), replaced([1] * x.ndim, dim, step)
        return self.slice(x, lows, replaced(x.shape, dim, stop), steps)

    def parts(self, x: Node, dim: int, start: int, stop: int) -> list[Node]:
        """`cut`, as the tensors that it would join."""
        if start == stop:
            return []
        if x.kind != "concat" or x.attrs["dim"] != dim:
            return [self.cut(x, dim, start, stop)]
        ends = x.ends = x.ends or list(accumulate([part.shape[dim] for part in x.operands]))
        first, last = bisect_right(ends, start), bisect_left(ends, stop)
        parts = list(x.operands[first : last + 1])
        for i in sorted({first, last}):
            part = x.operands[i]
            low = ends[i] - part.shape[dim]
            parts[i - first] = self.cut(part, dim, max(start - low, 0), min(stop, ends[i]) - low)
        return parts

    def concat(self, parts: Sequence[Node], dim: int) -> Node:
        check_dims("dimension", [dim], parts[0].ndim)
        parts = [part for part in parts if part.shape[dim]] or parts[:1]
        return self.op("concat", *parts, dim=dim) if len(parts) > 1 else parts[0]

    def update(self, x: Node, new: Node, start: Dims) -> Node:
        """`x` with `new` written at `start`. A stack filled this way ends as one `concat`."""
        require((new.ndim, new.dtype) == (x.ndim, x.dtype), f"{new.spec} is no part of {x.spec}")
        cut = tuple(d for d, size in enumerate(new.shape) if size != x.shape[d])
        if not cut or not new.spec.size:
            return x if cut else new
        if len(cut) > 1:
            starts = [self.scalar(start[d], "i64") for d in cut]
            return self.op("dynamic_update", x, new, *starts, dims=cut)
        (dim,) = cut
        before = self.parts(x, dim, 0, start[dim])
        after = self.parts(x, dim, start[dim] + new.shape[dim], x.shape[dim])
        return self.stack([*before, new, *after], dim, x.spec)

    def pad(self, x: Node, fill: Node, low: Dims, high: Dims, interior: Dims = ()) -> Node:
        """Negative padding cuts elements off."""
        interior = interior if any(interior) else ()
        before, after = (tuple(max(n, 0) for n in side) for side in (low, high))
        if any(before + after + interior):
            x = self.op("pad", x, fill, low=before, high=after, interior=interior)
        start = tuple(max(-n, 0) for n in low)
        return self.slice(x, start, tuple(size + min(n, 0) for size, n in zip(x.shape, high)))
