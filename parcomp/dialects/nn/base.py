"""What every `nn` op provides, and the checks and idioms that op families share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Op, Signature, require
from parcomp.sharding.layout import Axes, Layout, block, count
from parcomp.sharding.rule import RESULT, Rule
from parcomp.sharding.spec import DTYPES, FLOATS, INTEGERS, NUMBERS, Dims, DType, Spec

Gradients = Sequence[Value | None]
"""One for each operand; None is zero."""


class TensorOp(Op):
    """An op with single-device meaning. A subclass gives these static methods:

    - `rule(*specs, **attrs)`, whose parameters also declare the operands and attributes;
    - `evaluate(*arrays, **attrs)`, which sees 16-bit floats as f32, and whose result is cast;
    - `vjp(b, grad, result, *operands, **attrs)`, if it has a gradient;
    - `decompose(b, *operands, **attrs)`, if simpler ops can say the same. Engines that lack the
      op use it;
    - `localize`, if the op on a shard is not just the same op on smaller types.

    An op with several results gives a tuple from `evaluate`, `decompose` and `localize`, and its
    `vjp` gets tuples as `grad` and `result`.
    """

    declared_by = "rule"
    reads_bits: ClassVar[bool] = False
    """`evaluate` must see 16-bit floats as they are."""

    if TYPE_CHECKING:
        rule: ClassVar[Callable[..., Rule]]
    vjp: ClassVar[Callable[..., Gradients] | None] = None
    decompose: ClassVar[Callable[..., Any] | None] = None
    updates: ClassVar[Callable[..., dict[int, Value]] | None] = None
    """`updates(b, *operands, **attrs)`: the next value of the operands that training advances."""

    @classmethod
    def localize(cls, b: Builder, site: Site, *operands: Value, **attrs: Any) -> Any:
        if "shape" in attrs:
            attrs["shape"] = site.shape
        return b.op(cls, *operands, **attrs)

    @classmethod
    def strategy_slots(cls, operands: int) -> Dims:
        """The tensors whose split counts a strategy lists."""
        return tuple(range(operands))


class Composite(TensorOp):
    """An op that is planned as one, and then differentiated and run as its `decompose`."""


class Fused(TensorOp):
    """An op with a `decompose` that stays whole, so that an engine can run it as one kernel.

    `shard` decomposes it where the plan splits one of its rule's `inner` factors. One without a
    `vjp`, such as a gradient op, is decomposed before it is differentiated.
    """


@dataclass(frozen=True)
class Site:
    """An op of the global program with the layouts of its operands and result."""

    signature: Signature
    layouts: tuple[Layout, ...]

    @property
    def shape(self) -> Dims:
        """That of the local result."""
        return self.layouts[RESULT].local_shape(self.signature.spec.shape)

    def axes(self, slot: int, dim: int) -> Axes:
        return self.layouts[slot].dims[dim]

    def count(self, slot: int, dim: int) -> int:
        return count(self.axes(slot, dim))

    def offset(self, b: Builder, slot: int, dim: int, dtype: DType) -> Value:
        """Where this device's shard of a split dim starts."""
        axes = self.axes(slot, dim)
        step = block(self.signature.rule.shape(slot)[dim], axes)
        return b.dist_offset(over=tuple(a for a in axes if a.stride), step=step, dtype=dtype)


_DTYPE_WORDS = {FLOATS: "floats", INTEGERS: "integers", NUMBERS: "numbers"}


def common_dtype(*operands: Spec, among: tuple[str, ...] = DTYPES) -> DType:
    dtype = operands[0].dtype
    for other in operands:
        require(other.dtype == dtype, f"operands are {dtype} and {other.dtype}; cast one of them")
    wanted = _DTYPE_WORDS.get(among) or " or ".join(among)
    require(dtype in among, f"takes {wanted}, not {dtype}; cast the operand")
    return dtype


def check_dims(what: str, dims: Sequence[int], ndim: int) -> None:
    for dim in dims:
        require(0 <= dim < ndim, f"{what} names dim {dim}, but there are {ndim}; count from 0")
    require(len(set(dims)) == len(dims), f"{what} {list(dims)} repeats a dim; name each once")


def check_lengths(ndim: int, **lists: Sequence[Any]) -> None:
    for what, entries in lists.items():
        require(len(entries) == ndim, f"{what} needs {ndim} entries, not {len(entries)}")


def check_same_shape(what: str, found: Dims, wanted: Dims) -> None:
    require(found == wanted, f"{what} has the shape {list(found)}; it must be {list(wanted)}")


def replaced(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])


def inverse(perm: Sequence[int]) -> Dims:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def widened(b: Builder, x: Value) -> Value:
    """`x` in at least 32 bits, for the inside of a composite."""
    return b.to(x, "f32") if spec_of(x).dtype in ("f16", "bf16") else x


def summed_to(b: Builder, grad: Value, like: Value) -> Value:
    """Undoes NumPy broadcasting in a gradient."""
    wide, thin = spec_of(grad).shape, spec_of(like).shape
    padded = (1,) * (len(wide) - len(thin)) + thin
    if axes := tuple(d for d, size in enumerate(padded) if size != wide[d]):
        grad = b.reduce_sum(grad, axes=axes)
    return b.shaped(grad, thin)
