"""Builds the attention ops for a match, beside the ops that they replace."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, reduce
from itertools import count
from typing import Any

from xdsl.ir import Attribute

from parcomp.dialects.nn.attention import Attention, Form
from parcomp.dialects.nn.attention.form import UNBOUNDED, Band
from parcomp.dialects.nn.base import widened
from parcomp.dialects.xla import OWN_PRECISION
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.op import Op, Signature
from parcomp.passes.raising.indices import (
    Index,
    View,
    arranged,
    by_dim,
    features,
    joined,
    overlap,
    refined,
    size_of,
    within,
)
from parcomp.passes.raising.masks import Side
from parcomp.passes.raising.matching import Match, Output
from parcomp.passes.raising.polynomials import (
    ONE,
    ZERO,
    Atom,
    Polynomial,
    as_float,
    number,
    power_of,
)
from parcomp.passes.raising.values import Values
from parcomp.sharding.spec import BOOL, DType

_INHERITED = ("phase", "recompute", "chunk")


class NewOps:
    """The ops that a pass has added. Equal ones are built once, as all layers have one mask."""

    def __init__(self, values: Values, taken: set[str]) -> None:
        self.values, self._taken = values, taken
        self.built: dict[Any, Op] = {}

    def name(self, stem: str) -> str:
        name = next(x for x in (f"{stem}_{n}" for n in count()) if x not in self._taken)
        self._taken.add(name)
        return name


class _Inserter(Builder):
    """Builds just before `reader`, and names the ops after the attention that they belong to."""

    def __init__(self, new: NewOps, reader: Op, name: str) -> None:
        super().__init__()
        self._new, self._reader, self._name, self.location = new, reader, name, reader.location
        self.attributes = {k: x for k, x in reader.attributes.items() if k in _INHERITED}

    def emit_op(
        self,
        signature: Signature,
        operands: Sequence[Value],
        attributes: Mapping[str, Attribute] | None = None,
    ) -> Op:
        new, reader, position = self._new, self._reader, self._new.values.position
        attributes = self.attributes if attributes is None else attributes
        key = reader.parent, signature, *operands, *attributes.items()
        if key in new.built and position[new.built[key]] <= position[reader]:
            return new.built[key]
        op = new.built[key] = signature.kind.make(signature, operands, attributes, self.location)
        if operands and not op.label:
            op.set_attribute("name", new.name(f"{self._name}.{op.name.removeprefix('nn.')}"))
        assert reader.parent is not None
        reader.parent.insert_op_before(op, reader)
        position[op] = position[reader]
        return op

    def fetched(self, view: View) -> View:
        op = view.value.owner
        if isinstance(op, Op) and not op.inputs and op.name != "control.index":
            return View(self.shared(op.signature), view.order)
        return View(self._new.values.fetch(view.value, self._reader), view.order)


def _band_attributes(band: Band) -> dict[str, Any]:
    first, last = band
    if first == -UNBOUNDED:
        return {} if last == UNBOUNDED else {"causal": True, "offset": last}
    offset = min(max(first, 0), last)
    after = -1 if last == UNBOUNDED else last - offset
    return {"causal": not after, "offset": offset, "window": (offset - first, after)}


def _views(x: Polynomial) -> list[View]:
    return [atom.of[0] if atom.kind == "flag" else atom.of for atom in x.atoms]


def _shared_digits(match: Match) -> Index:
    """Those in which the keys, the values or their gradients differ."""
    gradients = [x.view for x in match.outputs if x.role in ("key", "value")]
    return tuple(digit for view in (match.k, match.v, *gradients) for digit in view.order)


def lead_dims(match: Match) -> tuple[list[Index], list[Index]]:
    """The leading dims of the query and of the key. Heads that share a key head are neighbours."""
    logits, shared = match.logits, _shared_digits(match)
    parts = [view.order for x in (*logits.biases, *logits.visibility.masks) for view in _views(x)]

    def of_keys(dim: Index) -> Index:
        held = within(dim, shared)
        return joined([held]) if refined(dim, shared)[: len(held)] == held else dim

    lead: list[Index] = []
    for dim in match.lead:
        is_exact = size_of(of_keys(dim)) == size_of(within(dim, shared))
        if match.dropout or (is_exact and refined(dim, *parts) == dim):
            lead.append(dim)
        else:
            lead += [(digit,) for digit in refined(dim, shared, *parts)]
    if len(lead) > 2 and not match.dropout:
        # Fused kernels have one dim for all heads.
        heads, group = lead[-2:]
        is_group = overlap(heads, shared) and not overlap(group, shared)
        if is_group and all(overlap(heads, x) == overlap(group, x) for x in parts):
            lead[-2:] = [heads + group]
    return lead, list(map(of_keys, lead))


class _Site:
    """The operands of the attention ops, built before one op."""

    def __init__(self, new: NewOps, match: Match, reader: Op, name: str) -> None:
        self.b, self.match, self.logits = _Inserter(new, reader, name), match, match.logits
        self.lead, self.key_lead = lead_dims(match)
        self.plane = [*self.lead, match.queries, match.keys]
        width, depth = features(match.k.order), features(match.v.order)
        self.dims: dict[str | int, list[Index]] = {
            "query": [*self.lead, match.queries, width],
            "key": [*self.key_lead, match.keys, width],
            "value": [*self.key_lead, match.keys, depth],
            "result": [*self.lead, match.queries, depth],
        }
        self.wide: DType = "f64" if match.dtype == "f64" else "f32"

    def operand(self, role: str, view: View) -> Value:
        b, dims, (x, order) = self.b, self.dims[role], self.b.fetched(view)
        return arranged(b, View(b.to(x, self.match.dtype), order), dims, stretch=joined(dims))

    @cached_property
    def qkv(self) -> list[Value]:
        views = self.match.q, self.match.k, self.match.v
        q, k, v = (self.operand(role, x) for role, x in zip(("query", "key", "value"), views))
        return [self.tempered(q), k, v]

    @cached_property
    def scale(self) -> Fraction:
        (coefficient,) = self.logits.scale.terms.values()
        return coefficient

    def tempered(self, x: Value) -> Value:
        """Times the part of the scale that is no constant."""
        if not self.logits.scale.atoms:
            return x
        factor = self.tensor(self.logits.scale * number(1 / self.scale))
        return self.b.to(
            self.b.mul(*(self.b.to(y, self.wide) for y in (x, factor))), self.match.dtype
        )

    def thin(self, view: View, stretch: Index = ()) -> Value:
        return arranged(self.b, self.b.fetched(view), self.plane, stretch)

    def _flag(self, flag: Atom) -> Value:
        view, element = flag.of
        x = self.thin(view)
        return x if element is True else self.b.compare(x, element, test="eq")

    def _mask(self, x: Polynomial) -> Value:
        b, flag = self.b, x.flags[0]
        unset, set_ = (x.given({flag: state}) for state in (False, True))
        if not unset.flags and not set_.flags:
            return self._flag(flag) if set_ == ONE else b.bit_not(self._flag(flag))
        cases = (self._mask(y) if y.flags else b.scalar(y != ZERO, BOOL) for y in (set_, unset))
        return b.select(self._flag(flag), *cases)

    def tensor(self, x: Polynomial, stretch: Index = ()) -> Value:
        """Floats that broadcast to the scores."""
        b = self.b
        if flags := x.flags:
            cases = (self.tensor(x.given({flags[0]: state}), stretch) for state in (True, False))
            return b.select(self._flag(flags[0]), *(b.to(case, self.wide) for case in cases))
        if x.atoms and x == power_of(x.atoms[0]):
            return self.thin(x.atoms[0].of, stretch)
        terms = []
        for monomial, coefficient in x.terms.items():
            powers = sorted(monomial, key=lambda item: item[0].number)
            term = b.scalar(as_float(coefficient), self.wide)
            for atom, power in powers:
                factor = b.to(self.thin(atom.of, stretch), self.wide)
                term = reduce(b.mul if power > 0 else b.div, [factor] * abs(power), term)
            terms.append(term)
        return reduce(b.add, terms) if terms else b.scalar(0, self.wide)

    def _side(self, side: Side, dim: int, dtype: DType) -> Value:
        b, shape = self.b, [size_of(dim) for dim in self.plane]
        terms = [(sign, b.to(self.thin(view), dtype)) for sign, view in side.terms]
        if side.slope:
            terms.append((side.slope, b.positions(shape, len(shape) + dim, dtype)))
        parts = [x if factor == 1 else b.mul(x, factor) for factor, x in terms]
        if side.constant or not parts:
            parts.append(b.full((1,) * len(shape), side.constant, dtype))
        return reduce(b.add, parts)

    def _extras(self) -> Iterator[tuple[str, Value]]:
        visibility = self.logits.visibility
        for position, bias in enumerate(self.logits.biases):
            kept = [x.view.order for x in self.match.outputs if x.role == position]
            yield "bias", self.tensor(bias, joined(kept))
        for mask in visibility.masks:
            yield "mask", self._mask(mask)
        for kind, pairs in (("segment", visibility.segments), ("position", visibility.positions)):
            for pair in pairs:
                dtypes = {spec_of(view.value).dtype for side in pair for _, view in side.terms}
                dtype = "i64" if dtypes & {"i64", "ui32"} else "i32"
                yield f"query_{kind}", self._side(pair.queries, -2, dtype)
                yield f"key_{kind}", self._side(pair.keys, -1, dtype)
        if op := self.match.dropout:
            shape = (*map(size_of, self.plane[:-1]), 1)
            key = self.b.fetched(View(op.inputs[1], ())).value
            yield "seeds", self.b.dropout_seeds(key, shape=shape, salt=op.signature.attrs["salt"])

    @cached_property
    def call(self) -> tuple[list[Value], dict[str, Any]]:
        """The forward op's operands, and the attributes."""
        qkv, extras, dropout = self.qkv, list(self._extras()), self.match.dropout
        form = Form(
            float(self.scale),
            soft_cap=self.logits.soft_cap,
            dropout=dropout.signature.attrs["rate"] if dropout else 0.0,
            roles=" ".join(role for role, _ in extras) * (len(extras) > len(self.logits.biases)),
            **_band_attributes(self.logits.visibility.band),
        )
        attrs = form._asdict() | {OWN_PRECISION: self.match.precision or None}
        return [*qkv, *(x for _, x in extras)], attrs

    def view(self, role: str, x: Value) -> View:
        return View(x, joined(self.dims[role]))

    def for_each_head(self, role: str, x: Value) -> Value:
        """The key or the value in at least 32 bits, repeated for the query heads that share it."""
        dims = [*self.lead, *self.dims[role][-2:]]
        return arranged(self.b, self.view(role, widened(self.b, x)), dims, stretch=joined(dims))

    def is_blind(self, log_sum: Value) -> Value:
        is_blind = self.b.compare(log_sum, -math.inf, test="eq")
        return self.b.reshape(is_blind, shape=(*spec_of(log_sum).shape, 1))

    @cached_property
    def mean_value(self) -> Value:
        """For each query head."""
        b, dims = self.b, [*self.key_lead, (), self.dims["value"][-1]]
        total = arranged(b, self.view("value", widened(b, self.qkv[2])), dims)
        mean = View(b.div(total, size_of(self.match.keys)), joined(dims))
        return arranged(b, mean, [*self.lead, *dims[-2:]], stretch=joined(self.lead))

    def slope_operands(self) -> tuple[Value, Value, Value]:
        """Where all scores are equal, the result has the gradient of `q @ k^T @ v` of these."""
        b, (q, k, v) = self.b, self.qkv
        centred = b.sub(self.for_each_head("value", v), self.mean_value)
        centred = b.mul(centred, float(self.scale) / size_of(self.match.keys))
        return widened(b, q), self.for_each_head("key", k), centred


def _copy_named_scope(old: Op, new: Value) -> None:
    """Profiles show it, and it tells what `jax.checkpoint` recomputes."""
    if scope := old.attribute("named_scope"):
        assert isinstance(new.owner, Op)
        new.owner.set_attribute("named_scope", scope)


def _with_blind_rows(site: _Site, y: Value, log_sum: Value) -> Value:
    """The attention ops give zeros for a query that sees no key, and the user's ops do not."""
    b, blind = site.b, site.logits.blind
    if blind == "nan":
        return b.select(site.is_blind(log_sum), math.nan, y)
    mean = site.mean_value
    if blind == "absorbed" and site.match.g is None:
        q, k, v = site.slope_operands()
        slope = b.matmul(q, b.matmul(k, b.stop_gradient(v), transpose_a=True))
        mean = b.add(mean, b.sub(slope, b.stop_gradient(slope)))
    return b.select(site.is_blind(log_sum), b.to(mean, site.match.dtype), y)


def _blind_gradients(site: _Site, g: Value, log_sum: Value) -> dict[str, View]:
    """What the queries that see no key add to the gradients."""
    b, lead, dims = site.b, site.lead, site.dims
    g = b.select(site.is_blind(log_sum), widened(b, g), 0)
    share = b.div(b.reduce_sum(g, axes=(len(lead),)), size_of(site.match.keys))
    gradients = {"value": View(share, joined([*lead, dims["value"][-1]]))}
    if site.logits.blind == "absorbed":
        q, k, v = site.slope_operands()
        gradients["query"] = site.view("query", b.matmul(g, b.matmul(v, k, transpose_a=True)))
        d_k = b.matmul(v, b.matmul(g, q, transpose_a=True))
        gradients["key"] = View(d_k, joined([*lead, *dims["key"][-2:]]))
    return gradients


def _gradients(
    site: _Site, g: View, y: Value, log_sum: Value, reader: Op
) -> list[tuple[Output, View]]:
    b, (operands, attrs) = site.b, site.call
    y, log_sum = (b.fetched(View(x, ())).value for x in (y, log_sum))
    read = site.operand("result", g), y, log_sum, *operands
    gradients = dict(zip(("query", "key", "value"), b.attention_backward(*read, **attrs)))
    _copy_named_scope(reader, gradients["query"])
    if site.logits.blind in ("mean", "absorbed"):
        for role, view in _blind_gradients(site, read[0], log_sum).items():
            added = b.to(arranged(b, view, site.dims[role]), site.match.dtype)
            gradients[role] = b.add(gradients[role], added)

    def gradient(output: Output) -> View:
        if output.role == "scale":
            # Summed over the keys, the scores times their gradient are the query times its own.
            x = b.mul(widened(b, operands[0]), widened(b, gradients["query"]))
            return site.view("query", b.mul(x, b.to(site.tensor(output.factor), site.wide)))
        if isinstance(output.role, str):
            x = gradients[output.role]
            return site.view(output.role, site.tempered(x) if output.role == "query" else x)
        x = b.attention_bias_gradient(*read, of=output.role, **attrs)
        return View(x, joined(dim for dim, n in zip(site.plane, spec_of(x).shape) if n > 1))

    return [(output, gradient(output)) for output in site.match.outputs if output.role != "result"]


def _as_output(b: _Inserter, view: View, output: Output) -> Value:
    shape, dtype = spec_of(output.view.value)
    x = b.to(arranged(b, b.fetched(view), by_dim(output.view.order, shape)), dtype)
    if output.role == "scale" or output.factor == ONE:
        return x
    return b.mul(x, float(output.factor.offset))


def _with_sink(site: _Site, sink: View, y: Value, log_sum: Value) -> Value:
    b, column = site.b, (*spec_of(log_sum).shape, 1)
    if site.logits.shift:
        log_sum = b.add(log_sum, site.logits.shift)
    share = b.sigmoid(b.sub(b.shaped(log_sum, column), b.to(site.thin(sink), site.wide)))
    return b.mul(y, b.to(share, site.match.dtype))


def emit(new: NewOps, match: Match, scores: Op, name: str) -> dict[Value, Value]:
    """The value for each output. The forward op gets the `name`, and replaces the op `scores`."""
    first = match.outputs[0].maker
    site = _Site(new, match, first, name)
    (operands, attrs), blind = site.call, match.logits.blind
    if match.g is None and match.sink is None and blind == "zero":
        y = site.b.attention(*operands, **attrs, name=name)
    else:
        y, log_sum = site.b.attention_forward(*operands, **attrs, name=name)
    if isinstance(first, Attention):
        y.owner.attributes = dict(first.attributes)
    _copy_named_scope(scores, y)
    result = y if blind == "zero" else _with_blind_rows(site, y, log_sum)
    if match.sink is not None:
        result = _with_sink(site, match.sink, y, log_sum)
    views = [(x, site.view("result", result)) for x in match.outputs if x.role == "result"]
    if match.g is not None:
        reader = next(output.maker for output in match.outputs if output.role != "result")
        views += _gradients(_Site(new, match, reader, name), match.g, y, log_sum, reader)
    return {
        output.view.value: _as_output(_Inserter(new, output.maker, name), view, output)
        for output, view in views
    }
