"""Puts the rows of expert layers in the experts' order, so that plans can split the experts."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from parcomp.analysis.graph import Graph
from parcomp.analysis.routed_rows import (
    ExpertLayer,
    Grouping,
    Groupings,
    assumed_imbalance,
    expert_layers,
    repeated_tokens,
)
from parcomp.dialects.nn.experts import IDS, Grouped, GroupIdsOp, experts_of
from parcomp.errors import ParcompWarning
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op, literal_attribute, signature_of
from parcomp.ir.rewriting import Rewriter
from parcomp.ir.template import trace
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.training.expansion import expand
from parcomp.sharding.spec import Dims

DEFAULT_IMBALANCE = 1.1
"""A router that is trained to balance its experts keeps devices about this close."""

_HOME = 1
"""The dim of the homes in `[groups, homes, rows at a home, ...]`."""


def has_experts(function: Function) -> bool:
    return bool(without_calls(function.module).find(Grouped))


def _order(b: Builder, ids: Value, *, grouping: Grouping, experts: int) -> list[Value]:
    """Which row each place gets, and which place each row gets."""
    by_group = b.shaped(ids, (grouping.groups, grouping.homes * grouping.at_home))
    order = b.dispatch_order(by_group, experts=experts, homes=grouping.homes)
    return [order, b.argsort(b.shaped(order, spec_of(by_group).shape), dim=1)]


def _permuted(b: Builder, x: Value, order: Value, *, shape: Dims, features: Dims) -> list[Value]:
    """`x` may have each row just once for several in turn, as a token stands for its choices."""
    groups, rows = spec_of(order).shape[0], spec_of(order).size
    repeats = math.prod(shape) // spec_of(x).size if spec_of(x).size else 1
    table = b.shaped(x, (groups, rows // groups // repeats, *features))
    index = order if repeats == 1 else b.floor_div(order, repeats)
    return [b.shaped(b.gather(table, index, dims=(1,), batch=((0, 0),)), shape)]


class _Dispatcher:
    """Rebuilds one layer. A value is moved between the two orders when an op first needs that."""

    def __init__(self, layer: ExpertLayer, grouping: Grouping, rewriter: _BodyRewriter) -> None:
        self.layer, self.grouping, self.rewriter = layer, grouping, rewriter
        self.is_sorted = isinstance(layer.ids.owner, GroupIdsOp)
        self._orders: Sequence[Value] = ()
        self._routed: dict[Value, dict[Dims, Value]] = {}
        """Each old value in the experts' order, by the shape of its rows."""

    def _emit(self, user: Op, name: str, build: Callable[..., list], *inputs: Value) -> list:
        """The new ops belong with `user`, the first to need them."""
        b, template = self.rewriter.b, trace(list(map(spec_of, inputs)), build)
        b.location = user.location
        marks = user.attribute("recompute", False), user.attribute("chunk")
        name = self.rewriter.fresh(f"{user.label}${name}")
        return expand(b, template, inputs, name, user.origin, user.phase, None, 1, *marks)

    def _reshaped(self, user: Op, x: Value, shape: Dims) -> Value:
        return self._emit(user, "rows", lambda b, x: [b.shaped(x, shape)], x)[0]

    def _moved(self, user: Op, old: Value, x: Value, back: bool) -> Value:
        features = spec_of(old).shape[len(self.layer.rows) :]
        shape = (*(self.layer.rows if back else self.grouping), *features)
        if self.is_sorted:
            return self._reshaped(user, x, shape)
        if not self._orders:
            experts = experts_of(self.layer.products[0].signature)
            build = partial(_order, grouping=self.grouping, experts=experts)
            ids = self.rewriter.in_token_order(self.layer.ids, user)
            self._orders = self._emit(user, "order", build, ids)
        build = partial(_permuted, features=features, shape=shape)
        return self._emit(user, "combine" if back else "dispatch", build, x, self._orders[back])[0]

    def _without_repeats(self, old: Value) -> Value:
        features = spec_of(old).size // math.prod(self.grouping)
        if not self.is_sorted and features and (found := repeated_tokens(old, features)):
            tokens, repeats = found
            if self.grouping.homes * self.grouping.at_home % repeats == 0:
                return tokens
        return old

    def routed(self, old: Value, rows: Dims, user: Op) -> Value:
        """`old` in the experts' order, with the leading dims `rows`."""
        if old not in self._routed:
            if self.layer.is_remade(old):
                assert isinstance(old.owner, Op)
                self.add(old.owner, user)
            else:
                sent = self.rewriter.in_token_order(self._without_repeats(old), user)
                self._routed[old] = {self.grouping: self._moved(user, old, sent, back=False)}
        forms = self._routed[old]
        if rows not in forms:
            shape = (*rows, *spec_of(old).shape[len(self.layer.rows) :])
            forms[rows] = self._reshaped(user, next(iter(forms.values())), shape)
        return forms[rows]

    def combined(self, old: Value, user: Op) -> Value:
        """A value of the layer in the order of the tokens."""
        return self._moved(user, old, next(iter(self._routed[old].values())), back=True)

    def add(self, op: Op, user: Op) -> None:
        """Appends the op on rows in the experts' order. It has the marks of `user`."""
        rewriter, use, is_product = self.rewriter, self.layer.use(op), op in self.layer.products
        assert use is not None
        rows = self.grouping if is_product else self.layer.rows
        operands = [
            self.routed(x, rows, user) if slot in use.slots else rewriter.in_token_order(x, user)
            for slot, x in enumerate(op.inputs)
        ]
        signature, attributes = op.signature, dict(user.attributes)
        if is_product:
            imbalance = rewriter.imbalance or DEFAULT_IMBALANCE
            attrs = signature.attrs | {"home": _HOME, "imbalance": imbalance}
            signature = signature_of(type(op), tuple(map(spec_of, operands)), attrs)
        if is_product or op is not user:
            attributes["name"] = literal_attribute("name", rewriter.fresh(f"{user.label}$routed"))
            attributes["origin"] = literal_attribute("origin", user.origin)
        rewriter.b.location = op.location
        result = rewriter.b.emit(signature, operands, attributes if operands else {})
        if use.keeps_rows:
            self._routed[op.result] = {rows: result}
        else:
            rewriter.define(op, result)


class _BodyRewriter(Rewriter):
    def __init__(self, body: Body, program: _Program) -> None:
        super().__init__(body)
        self.imbalance, self._names = program.imbalance, program.names
        self._dispatchers: dict[Op, _Dispatcher] = {}
        for layer in expert_layers(body):
            dispatcher = _Dispatcher(layer, program.grouping(layer), self)
            self._dispatchers.update(dict.fromkeys(layer.ops, dispatcher))
        for op in body.ops:
            if op in self._dispatchers:
                self._dispatchers[op].add(op, op)
                continue
            for operand in op.inputs:
                self.in_token_order(operand, op)
            if isinstance(op, Grouped) and self.imbalance:
                attrs = op.signature.attrs | {"imbalance": self.imbalance}
                signature = signature_of(type(op), op.signature.operands, attrs)
                self.b.location = op.location
                self.define(op, self.b.emit(signature, self.operands(op), op.attributes))
            else:
                self.copy(op, partial(_BodyRewriter, program=program))
        for output in body.outputs:
            if isinstance(output.owner, Op):
                self.in_token_order(output, output.owner)
        if self._dispatchers:
            self._erase_replaced()

    def _erase_replaced(self) -> None:
        """Drops the ops whose only work was to prepare rows in the order of the tokens."""
        outputs = set(self.outputs)
        for op in reversed(self.body.ops):
            copy = self.values.get(id(op.result)) if len(op.results) == 1 else None
            if copy is None or op.result.first_use is None or op.attribute("chunk") is not None:
                continue
            if copy.first_use is None and copy not in outputs:
                assert isinstance(copy.owner, Op)
                self.b.block.erase_op(copy.owner)

    def fresh(self, name: str) -> str:
        numbered, number = name, 0
        while numbered in self._names:
            number += 1
            numbered = f"{name}{number}"
        self._names.add(numbered)
        return numbered

    def in_token_order(self, old: Value, user: Op) -> Value:
        if id(old) not in self.values:
            maker = old.owner
            assert isinstance(maker, Op)
            # The way back belongs to the layer, unless a later phase takes it.
            user = maker if user.has_body or maker.phase == user.phase else user
            self.values[id(old)] = self._dispatchers[maker].combined(old, user)
        return self.values[id(old)]


class _Program:
    """What the bodies of one function share."""

    def __init__(self, function: Function, imbalance: float | None) -> None:
        self._function, self.imbalance = function, imbalance
        self.names = {op.label for op in function.walk()}

    @cached_property
    def _groupings(self) -> Groupings:
        return Groupings(Graph(self._function))

    def grouping(self, layer: ExpertLayer) -> Grouping:
        product = layer.products[0]
        if isinstance(layer.ids.owner, GroupIdsOp):
            rows = product.signature.operands[IDS].size
            return Grouping.of(rows, 1, experts_of(product.signature))
        return self._groupings.of(product)


@dataclass(frozen=True)
class DispatchExpertsPass(Pass):
    """Lets plans split experts by an all-to-all. The function computes what it did.

    The rows of grouped products with the same ids are permuted into the shape `[groups, homes,
    rows at a home]`, in which nearly every row is at the home of its expert. They stay so
    through the row-wise ops between the products. A product `up` becomes `up$routed`, and gets
    `expert_imbalance`. Rows that `nn.group_ids` describes are sorted already, and only reshaped.
    A layer with a pinned product stays as it is.
    """

    name = "dispatch-experts"
    keeps_plan = False

    expert_imbalance: float | None = None

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        if function.ranks > 1 and has_experts(function):
            rewriter = _BodyRewriter(function, _Program(function, self.expert_imbalance))
            function.replace(rewriter.b, rewriter.outputs)
        if self.expert_imbalance and not assumed_imbalance(Graph(Function(function.module))):
            message = "expert_imbalance has no effect, as there are no routed experts to split"
            warnings.warn(f"{message}; leave it out", ParcompWarning, stacklevel=1)
