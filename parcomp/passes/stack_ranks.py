"""Turns the program of one rank's call into that of all ranks' calls, as `vmap` would.

Each argument that ranks bring for themselves gains a leading dim of ranks, and so does all that
depends on one. Weights do not, so their gradients are summed over the ranks, while a loss or a
batch norm's statistics stay each rank's own. This is what DistributedDataParallel computes.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

from parcomp.dialects.nn.contractions import DotOp, MatmulOp
from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.dialects.nn.slicing import sliced
from parcomp.dialects.opaque import OpaqueOp
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Function
from parcomp.ir.memory_record import STACKED_RANKS
from parcomp.ir.op import Op, Signature, require
from parcomp.ir.template import replay_decomposed
from parcomp.ir.verifier import name_ops
from parcomp.sharding.spec import BOOL, Dims, Pairs, Spec

Attrs = dict[str, Any]
Stacking = Callable[["_Stacker", Signature, Sequence[Value]], Any]


class _Stacker:
    """Builds ops whose operands may have the dim of ranks. If any has it, all results do."""

    def __init__(self, b: Builder, ranks: int) -> None:
        self.b, self.ranks = b, ranks

    def emit(self, op: Signature, operands: Sequence[Value]) -> Any:
        if not any(_stacked_slots(op, operands)):
            return self.b.emit(op, operands)
        stacking = _stacking_of(op.kind)
        if stacking is None:
            return self.decomposed(op, operands)
        made = stacking(self, op, operands)
        for result, spec in zip(op.results_of(made), op.specs):
            assert spec_of(result) == self.spec(spec), op.kind.name
        return made

    def decomposed(self, op: Signature, operands: Sequence[Value]) -> Any:
        can_decompose = getattr(op.kind, "decompose", None) is not None
        require(can_decompose, "cannot run for several ranks at once")
        return replay_decomposed(op, operands, self.emit)

    def spec(self, own: Spec) -> Spec:
        return Spec((self.ranks, *own.shape), own.dtype)

    def stacked(self, x: Value, own: Spec) -> Value:
        """`x` with the dim of ranks, even if it is the same on all."""
        return self.b.expanded(x, (self.ranks, *own.shape))

    def all_stacked(self, op: Signature, operands: Sequence[Value]) -> list[Value]:
        return list(map(self.stacked, operands, op.operands))

    def aligned(self, operands: Sequence[Value], specs: Sequence[Spec]) -> list[Value]:
        """For operands that broadcast from the right, so that no other dim meets that of ranks."""
        ndim = max(spec.ndim for spec in specs)
        return [
            self.b.shaped(x, (self.ranks, *(1,) * (ndim - own.ndim), *own.shape))
            if _is_stacked(x, own)
            else x
            for x, own in zip(operands, specs)
        ]

    def ranks_first(self, x: Value, dim: int) -> Value:
        return self.b.permuted(x, [dim, *(d for d in range(spec_of(x).ndim) if d != dim)])


def _is_stacked(x: Value, own: Spec) -> bool:
    return spec_of(x).ndim > own.ndim


def _stacked_slots(op: Signature, operands: Sequence[Value]) -> list[bool]:
    return list(map(_is_stacked, operands, op.operands))


def _later(dims: Dims) -> Dims:
    return tuple(d + 1 for d in dims)


def _moved(pairs: Pairs, left: int, right: int) -> Pairs:
    return tuple((i + left, j + right) for i, j in pairs)


def _with_new_dim(op: Signature, ranks: int) -> Attrs:
    """The attributes of an op that leaves a new leading dim alone. An empty list is a default."""
    attrs = dict(op.attrs)
    first = dict.fromkeys(("start", "low", "high", "interior"), 0)
    first |= dict.fromkeys(("step", "window", "strides", "dilation", "spread"), 1)
    for key, value in op.attrs.items():
        if key in ("axes", "dims"):
            attrs[key] = _later(value)
        elif key == "dim":
            attrs[key] = value + 1
        elif key == "perm":
            attrs[key] = (0, *_later(value))
        elif key in ("shape", "stop"):
            attrs[key] = (ranks, *value)
        elif key == "padding" and value:
            attrs[key] = ((0, 0), *value)
        elif key in first and (value or key in ("start", "low", "high", "window")):
            attrs[key] = (first[key], *value)
    return attrs


def _along_dims(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Any:
    return s.b.op(op.kind, *s.all_stacked(op, operands), **_with_new_dim(op, s.ranks))


def _over_last_dims(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Any:
    return s.b.op(op.kind, *s.all_stacked(op, operands), **op.attrs)


def _elementwise(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    return s.b.op(op.kind, *s.aligned(operands, op.operands), **op.attrs)


def _broadcast(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    dims, shape = (0, *_later(op.attrs["dims"])), (s.ranks, *op.spec.shape)
    return s.b.broadcast(*operands, dims=dims, shape=shape)


def _pad(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    x, fill = s.stacked(operands[0], op.operands[0]), operands[1]
    attrs = _with_new_dim(op, s.ranks)
    if not _is_stacked(fill, op.operands[1]):
        return s.b.pad(x, fill, **attrs)
    outside = s.b.pad(s.b.full(op.operands[0].shape, False, BOOL), True, **op.attrs)
    fill = s.b.shaped(fill, (s.ranks, *(1,) * op.spec.ndim))
    return s.b.select(outside, fill, s.b.pad(x, 0, **attrs))


def _dot(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    left, right = _stacked_slots(op, operands)
    batch, contract = (_moved(op.attrs[key], left, right) for key in ("batch", "contract"))
    if left and right:
        batch, dim = ((0, 0), *batch), 0
    else:
        dim = len(batch) if left else op.operands[0].ndim - len(contract)
    product = s.b.op(DotOp, *operands, **op.attrs | {"batch": batch, "contract": contract})
    return s.ranks_first(product, dim)


def _matmul(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    if any(_is_stacked(x, own) and own.ndim < 2 for x, own in zip(operands, op.operands)):
        return s.decomposed(op, operands)
    return s.b.op(MatmulOp, *s.aligned(operands, op.operands), **op.attrs)


def _conv(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    b, ranks, (x, w) = s.b, s.ranks, operands
    (rows, channels, *space), (outputs, *kernel) = (spec.shape for spec in op.operands)
    if not _is_stacked(w, op.operands[1]):
        y = b.conv(b.shaped(x, (ranks * rows, channels, *space)), w, **op.attrs)
        return b.shaped(y, (ranks, *op.spec.shape))
    # Each rank has a kernel of its own, so the ranks are further groups.
    x = b.shaped(s.ranks_first(s.stacked(x, op.operands[0]), 1), (rows, ranks * channels, *space))
    w = b.shaped(w, (ranks * outputs, *kernel))
    y = b.conv(x, w, **op.attrs | {"groups": ranks * op.attrs["groups"]})
    return s.ranks_first(b.shaped(y, (rows, ranks, *op.spec.shape[1:])), 1)


def _indices(s: _Stacker, op: Signature, operands: Sequence[Value]) -> list[Value]:
    """Those of a gather or a scatter, such that the dim of ranks is the first of their points."""
    indices, specs = list(operands[1:]), op.operands[1:]
    if not any(map(_is_stacked, indices, specs)):
        indices[0] = s.stacked(indices[0], specs[0])
    return s.aligned(indices, specs)


def _in_own_table(op: Signature, ranks: int) -> Attrs:
    return _with_new_dim(op, ranks) | {"batch": ((0, 0), *_moved(op.attrs["batch"], 1, 1))}


def _gather(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    if _is_stacked(operands[0], op.operands[0]):
        attrs = _in_own_table(op, s.ranks)
    else:
        attrs = op.attrs | {"batch": _moved(op.attrs["batch"], 0, 1)}
    return s.b.gather(operands[0], *_indices(s, op, operands), **attrs)


def _scatter(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    updates = s.stacked(operands[0], op.operands[0])
    return s.b.scatter(updates, *_indices(s, op, operands), **_in_own_table(op, s.ranks))


def _at_shared_offsets(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    """`dynamic_slice` and `dynamic_update`."""
    tensors = len(operands) - len(op.attrs["dims"])
    require(not any(_stacked_slots(op, operands)[tensors:]), "has offsets that differ among ranks")
    stacked = s.all_stacked(op, operands[:tensors])
    return s.b.op(op.kind, *stacked, *operands[tensors:], **_with_new_dim(op, s.ranks))


def _grouped_matmul(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Value:
    x, w, ids = operands
    require(not _is_stacked(w, op.operands[1]), "has matrices that differ among ranks")
    x, ids = s.stacked(x, op.operands[0]), s.stacked(ids, op.operands[2])
    return s.b.op(op.kind, x, w, ids, **op.attrs)


def _opaque(s: _Stacker, op: Signature, operands: Sequence[Value]) -> Any:
    attrs = op.attrs | {"results": tuple(map(s.spec, op.specs)), "stacked": True}
    return s.b.op(OpaqueOp, *s.all_stacked(op, operands), **attrs)


_ALONG_DIMS = (
    "reshape transpose slice concat reverse reduce_sum reduce_max reduce_min reduce_prod "
    "reduce_mean argmax cumulative argsort sort top_k softmax log_softmax layer_norm rms_norm "
    "reduce_window"
)
_STACKINGS: dict[str, Stacking] = {
    **dict.fromkeys(_ALONG_DIMS.split(), _along_dims),
    "attention": _over_last_dims,
    "attention_forward": _over_last_dims,
    "broadcast": _broadcast,
    "conv": _conv,
    "dot": _dot,
    "dynamic_slice": _at_shared_offsets,
    "dynamic_update": _at_shared_offsets,
    "gather": _gather,
    "grouped_matmul": _grouped_matmul,
    "matmul": _matmul,
    "opaque": _opaque,
    "pad": _pad,
    "scatter": _scatter,
}
"""Any other op is decomposed."""


def _stacking_of(kind: type[Op]) -> Stacking | None:
    if issubclass(kind, Elementwise):
        return _elementwise
    return _STACKINGS.get(kind.name.removeprefix("nn."))


def _hand_down(op: Op, previous: Any, b: Builder, results: Sequence[Value]) -> None:
    """Names the ops that were built for `op` after `previous`, and marks them as it was."""
    made: list[Op] = []
    latest: Any = b.block.last_op
    while latest is not previous:
        if latest.inputs:
            made.insert(0, latest)
        latest = latest.prev_op
    alike = [each for each in made if type(each) is type(op)]
    heir = alike[-1] if alike else results[0].owner
    for position, each in enumerate(made):
        name = op.label if each is heir else f"{op.label}$part{position}"
        each.set_attribute("name", name)
        each.set_attribute("recompute", op.attribute("recompute"))


def stack_ranks(function: Function, own: Container[str], ranks: int) -> None:
    """`own` names the arguments that differ among ranks. All results gain the dim of ranks, but
    for the next value of a shared argument, which is rank 0's."""
    is_own = [argument.name in own for argument in function.arguments]
    specs = function.input_specs
    b = Builder(Spec((ranks,) * o + x.shape, x.dtype) for x, o in zip(specs, is_own))
    stacker = _Stacker(b, ranks)
    values: dict[Value, Value] = dict(zip(function.inputs, b.block.args))
    for op in function.ops:
        b.location, previous = op.location, b.block.last_op
        try:
            made = stacker.emit(op.signature, [values[x] for x in op.inputs])
        except ParcompError as error:
            raise op.error(error.message) from None
        results = op.signature.results_of(made)
        _hand_down(op, previous, b, results)
        values.update(zip(op.results, results))

    outputs = []
    for value, result in zip(function.outputs, function.results):
        x, spec = values[value], spec_of(value)
        if result.updates is None or is_own[result.updates]:
            x = stacker.stacked(x, spec)
        elif _is_stacked(x, spec):
            x = b.shaped(sliced(b, x, 0, 0, 1), spec.shape)
        outputs.append(x)
    arguments = [
        replace(argument, role="batch", init=None) if o else argument
        for argument, o in zip(function.arguments, is_own)
    ]
    function.replace(b, outputs, arguments)
    function.set(STACKED_RANKS, ranks)
    name_ops(Function(function.module))
