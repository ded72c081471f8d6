"""Cancels the sort that brings the rows of each expert together.

A sort of all tokens ties each to every other, so no split of the batch could pass it. Grouped
products take their rows in any order, and an op that treats each row by itself gives the same rows
in any order too. So such ops run on the unsorted rows, and the permutation is carried past them
until its inverse meets it. Whatever needs the sorted order still gets it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from parcomp.dialects.nn.base import inverse
from parcomp.dialects.nn.contractions import DotOp, MatmulOp
from parcomp.dialects.nn.elementwise import Elementwise, SelectOp
from parcomp.dialects.nn.experts import IDS, Grouped, GroupIdsOp
from parcomp.dialects.nn.indexing import ArgsortOp, GatherOp, OneHotOp, ScatterOp
from parcomp.dialects.nn.normalization import Norm
from parcomp.dialects.nn.reductions import Reduce, ReduceMeanOp
from parcomp.dialects.nn.slicing import ConcatOp, PadOp, SliceOp
from parcomp.dialects.nn.softmax import AlongDim
from parcomp.dialects.nn.sources import IotaOp
from parcomp.dialects.nn.views import BroadcastOp, Reshaping, TransposeOp
from parcomp.importers.experts.counting import counted_ids
from parcomp.importers.experts.values import Values, compact
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import erase_unused
from parcomp.ir.op import Body, Op
from parcomp.ir.rewriting import Rewriter
from parcomp.sharding.rule import RESULT, Part, Rule
from parcomp.sharding.spec import FLOATS

_BLIND_TO_POSITION = (
    *(Elementwise, Reshaping, TransposeOp, BroadcastOp, SliceOp, ConcatOp, PadOp, OneHotOp),
    *(Reduce, ReduceMeanOp, Norm, AlongDim, DotOp, MatmulOp, Grouped, GatherOp, ScatterOp),
)
"""These treat alike all positions of a whole dim that their rule can split. Dropout does not."""


class _Sort:
    """The stable sort of a vector."""

    def __init__(self, b: Builder, key: Value, descending: bool) -> None:
        self._b, self.key, self.descending, self.rows = b, key, descending, spec_of(key).size
        self.order = b.argsort(key, dim=0, descending=descending)

    @cached_property
    def inverse_order(self) -> Value:
        return self._b.argsort(self.order, dim=0)


class _Permutation(NamedTuple):
    sort: _Sort
    is_inverse: bool

    def inverted(self) -> _Permutation:
        return self._replace(is_inverse=not self.is_inverse)

    def applied(self, b: Builder, x: Value, dims: range) -> Value:
        """`x` with its rows, which `dims` count together, in this order."""
        shape, first = spec_of(x).shape, dims.start
        order = self.sort.inverse_order if self.is_inverse else self.sort.order
        flat = b.shaped(x, (*shape[:first], self.sort.rows, *shape[dims.stop :]))
        taken = b.gather(flat, order, dims=(first,))
        moved = [first, *(d for d in range(spec_of(flat).ndim) if d != first)]
        return b.shaped(b.permuted(taken, inverse(moved)), shape)


class _Permuted(NamedTuple):
    """A value that is `source` with a permutation applied to its rows."""

    source: Value
    permutation: _Permutation
    dims: range


class _Repeats(NamedTuple):
    """An index that names each token `k` times: as `i // k` does, or tiled as `i % tokens` does."""

    k: int
    is_tiled: bool


_State = Value | _Permuted


def _source(state: _State) -> Value:
    return state.source if isinstance(state, _Permuted) else state


def _parts(dims: Sequence[tuple[Part, ...]]) -> list[Part]:
    return [part for dim in dims for part in dim if part[0] > 1]


def _row_dims(rule: Rule, lead: int, dims: range) -> dict[int, range] | None:
    """The dims that count the rows in each slot that has them, given those of the slot `lead`.

    None if the op cuts the rows up, or addresses them.
    """
    rows = _parts(rule.slots[lead][dims.start : dims.stop])
    if any(f < 0 or rule.factors[f].contiguous or rule.factors[f].even for _, f in rows):
        return None
    found = {}
    for slot in (*range(len(rule.slots) - 1), RESULT):
        own = [d for d, parts in enumerate(rule.slots[slot]) if set(parts) & set(rows)]
        if own:
            found[slot] = range(own[0], own[-1] + 1)
            if _parts(rule.slots[slot][own[0] : own[-1] + 1]) != rows:
                return None
    return found


def _routing_sorts(body: Body) -> Iterator[Op]:
    """The sorts that feed a grouped product with as many rows, or with some more as padding."""
    counts: set[int] = set()
    feeding: set[Value] = set()
    for op in reversed(body.ops):
        inner = op.body.walk() if op.has_body else [op]
        own = {spec_of(x.inputs[IDS]).size for x in inner if isinstance(x, Grouped)}
        counts |= own
        if own or not feeding.isdisjoint(op.results):
            feeding.update(op.inputs)
            if isinstance(op, ArgsortOp) and op.signature.spec.ndim == 1:
                size = op.signature.spec.size
                if size > 1 and any(size <= rows < 2 * size for rows in counts):
                    yield op


def sorts_for_experts(body: Body) -> bool:
    loops = (op.body for op in body.ops if op.has_body)
    return any(_routing_sorts(body)) or any(map(sorts_for_experts, loops))


class Unsorter(Rewriter):
    """The new body. `moves` lists the ops that still put tensors of floats in a sorted order."""

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._candidates = set(_routing_sorts(body))
        self._known = Values(max((op.signature.spec.size for op in self._candidates), default=0))
        self._sorts: dict[Any, _Sort] = {}
        self._permuted: dict[int, _Permuted] = {}
        self._made: dict[Any, Any] = {}
        """Answers that are costly, or that emit ops, by their question."""
        self.moves: list[Op] = []
        for op in body.ops:
            self._rewrite(op)
        for output in body.outputs:
            self.values[id(output)] = self._value(self._state(output))
        erase_unused(self.b, self.outputs)
        self.moves = [op for op in self.moves if op.parent]

    def _state(self, old: Value) -> _State:
        return self._permuted.get(id(old)) or self.values[id(old)]

    def _value(self, state: _State) -> Value:
        if not isinstance(state, _Permuted):
            return state
        if state not in self._made:
            self._made[state] = value = state.permutation.applied(self.b, state.source, state.dims)
            if spec_of(value).dtype in FLOATS:
                self.moves.append(value.owner)  # type: ignore[arg-type]
        return self._made[state]

    def _rewrite(self, op: Op) -> None:
        self.b.location = op.location
        self.b.attributes = {k: v for k, v in op.attributes.items() if k == "recompute"}
        states = [self._state(x) for x in op.inputs]
        result: _State | None = None
        if isinstance(op, ArgsortOp):
            result = self._sorted(op, *states)
        elif isinstance(op, GroupIdsOp):
            result = self._sorted_ids(op, self._value(states[0]))
        elif isinstance(op, SelectOp) and self._sorts:
            result = self._selected(op, *states)
        elif isinstance(op, GatherOp) and self._candidates and _takes_all_rows(op):
            result = states[0]
        if result is None and any(isinstance(state, _Permuted) for state in states):
            result = self._by_order(op, states) or self._row_by_row(op, states)
        if result is None:
            self.values.update(zip(map(id, op.inputs), map(self._value, states)))
            self.copy(op, self._inner)
        elif isinstance(result, _Permuted):
            self._permuted[id(op.result)] = result
        else:
            self.define(op, result)

    def _inner(self, body: Body) -> Rewriter:
        inner = Unsorter(body)
        self.moves += inner.moves
        return inner

    def _sorted(self, op: Op, key: _State) -> _Permuted | None:
        """The order is the numbers of the rows, permuted. Sorting it again gives its inverse."""
        shape, descending = op.signature.spec.shape, op.signature.attrs["descending"]
        if len(shape) != 1:
            return None
        if isinstance(key, _Permuted):
            if descending or self._repeats(key) != _Repeats(1, is_tiled=False):
                return None
            permutation = key.permutation.inverted()
        elif (
            same := (self._known.number(key), descending)
        ) in self._sorts or op in self._candidates:
            if same not in self._sorts:
                self._sorts[same] = _Sort(self.b, key, descending)
            permutation = _Permutation(self._sorts[same], is_inverse=False)
        else:
            return None
        return _Permuted(self.b.positions(shape, 0), permutation, range(1))

    def _sorted_ids(self, op: Op, sizes: Value) -> _Permuted | None:
        """If the sizes count the key of a sort, the groups are just that key in sorted order."""
        question, spec = ("ids", self._known.number(sizes), op.signature.spec), op.signature.spec
        for sort in reversed(self._sorts.values()):
            may_fit = question not in self._made and sort.rows == spec.size and not sort.descending
            if may_fit and (ids := counted_ids(self._known, sizes, sort.key)):
                ids = self.b.to(self.b.shaped(ids, spec.shape), spec.dtype)
                self._made[question] = _Permuted(ids, _Permutation(sort, False), range(1))
        return self._made.get(question)

    def _selected(self, op: Op, condition: _State, *sides: _State) -> _State | None:
        """Frameworks guard indices against bounds and repeats, which no permutation hits."""
        question = "holds", self._known.number(_source(condition))
        if question not in self._made:
            self._made[question] = _verdict(self._known.array(_source(condition)))
        if self._made[question] is None:
            return None
        chosen = sides[0 if self._made[question] else 1]
        if isinstance(chosen, _Permuted):
            return chosen if spec_of(chosen.source) == op.signature.spec else None
        return self.b.expanded(chosen, op.signature.spec.shape)

    def _repeats(self, index: _Permuted) -> _Repeats | None:
        question = "repeats", self._known.number(index.source), index.dims
        if question not in self._made:
            self._made[question] = _repeats(self._known.array(index.source), index.dims)
        return self._made[question]

    def _by_order(self, op: Op, states: list[_State]) -> _State | None:
        """A gather or a scatter of whole rows by the order, or by the tokens in that order."""
        if not (isinstance(op, GatherOp | ScatterOp) and len(states) == 2):
            return None
        data, index = states
        if not (isinstance(index, _Permuted) and _takes_whole_rows(op, index.dims)):
            return None
        if (found := self._repeats(index)) is None:
            return None
        (k, is_tiled), b, shape = found, self.b, op.signature.spec.shape
        tokens, *features = shape if isinstance(op, ScatterOp) else op.signature.operands[0].shape
        if tokens * k != index.permutation.sort.rows:
            return None
        copies = (k, tokens, *features) if is_tiled else (tokens, k, *features)
        copies_dim = 0 if is_tiled else 1
        if isinstance(op, GatherOp):
            if k == 1 and _is_permuted(data, index.permutation.inverted(), range(1)):
                return b.shaped(_source(data), shape)
            rows = self._value(data)
            if k > 1:
                dims = tuple(d for d in range(len(copies)) if d != copies_dim)
                rows = b.broadcast(rows, dims=dims, shape=copies)
            return index._replace(source=b.shaped(rows, shape))
        if _is_permuted(data, index.permutation, index.dims):
            if k == 1:
                return b.shaped(_source(data), shape)
            reduce = getattr(b, f"reduce_{op.signature.attrs['reduce']}")
            return reduce(b.shaped(_source(data), copies), axes=(copies_dim,))
        if k == 1:
            rows = b.shaped(self._value(data), shape)
            return _Permuted(rows, index.permutation.inverted(), range(1))
        return None

    def _row_by_row(self, op: Op, states: list[_State]) -> _State | None:
        """The op on the unsorted rows. One that sums over them all ends the permutation."""
        if not isinstance(op, _BLIND_TO_POSITION):
            return None
        for lead, state in enumerate(states):
            if not isinstance(state, _Permuted):
                continue
            dims = _row_dims(op.signature.rule, lead, state.dims)
            if dims is None:
                continue
            operands = [
                self._unsorted(x, state.permutation, dims[slot]) if slot in dims else self._value(x)
                for slot, x in enumerate(states)
            ]
            if None not in operands:
                result = self.b.emit(op.signature, operands, op.attributes)  # type: ignore[arg-type]
                return (
                    _Permuted(result, state.permutation, dims[RESULT]) if RESULT in dims else result
                )
        return None

    def _unsorted(self, x: _State, permutation: _Permutation, dims: range) -> Value | None:
        """What gives `x` under the permutation. None if rows of floats would have to move."""
        if isinstance(x, _Permuted):
            if _is_permuted(x, permutation, dims):
                return x.source
        elif _is_same_in_all_rows(self._known.array(x), dims):
            return x
        if spec_of(_source(x)).dtype in FLOATS:
            return None
        x = self._value(x)
        question = "unsorted", self._known.number(x), permutation, dims
        if question not in self._made:
            self._made[question] = permutation.inverted().applied(self.b, x, dims)
        return self._made[question]


def _verdict(condition: np.ndarray | None) -> bool | None:
    """None unless it is the same in all elements."""
    if condition is None:
        return None
    holds = bool(compact(condition).all())
    return holds if holds or not compact(condition).any() else None


def _is_permuted(state: _State, permutation: _Permutation, dims: range) -> bool:
    if not (isinstance(state, _Permuted) and state.permutation == permutation):
        return False
    shape = spec_of(state.source).shape
    return all(shape[d] == 1 for d in set(dims) ^ set(state.dims))


def _is_same_in_all_rows(array: np.ndarray | None, dims: range) -> bool:
    return array is not None and all(compact(array).shape[d] == 1 for d in dims)


def _takes_all_rows(op: Op) -> bool:
    """StableHLO's sorts of over a million elements come with such a gather, which does nothing."""
    if op.signature.attrs != {"dims": (0,), "batch": ()}:
        return False
    table, index = op.inputs
    return isinstance(index.owner, IotaOp) and spec_of(index).shape == spec_of(table).shape[:1]


def _takes_whole_rows(op: Op, rows: range) -> bool:
    """Whether the index picks along dim 0 of the table, and its other dims are just the table's."""
    attrs, index = op.signature.attrs, op.signature.operands[1]
    if attrs["dims"] != (0,) or rows.start != 0:
        return False
    if not attrs["batch"]:
        return math.prod(index.shape[rows.stop :]) == 1
    return rows.stop == 1 and attrs["batch"] == tuple((d, d) for d in range(1, index.ndim))


def _repeats(index: np.ndarray | None, rows: range) -> _Repeats | None:
    if index is None or rows.start != 0 or math.prod(compact(index).shape[rows.stop :]) != 1:
        return None
    line = index[tuple(slice(None if d in rows else 1) for d in range(index.ndim))].reshape(-1)
    tokens = int(line[-1]) + 1
    if tokens < 1 or line.size % tokens:
        return None
    k, numbers = line.size // tokens, np.arange(tokens, dtype=line.dtype)
    if (line.reshape(tokens, k) == numbers[:, None]).all():
        return _Repeats(k, is_tiled=False)
    return _Repeats(k, is_tiled=True) if (line.reshape(k, tokens) == numbers).all() else None
