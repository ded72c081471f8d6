"""Which ops of an expert layer can run on its rows in any order, and how the rows are grouped."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import NamedTuple

from parcomp.analysis.batch import batch_indices
from parcomp.analysis.factor_groups import factor_groups
from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import divisors
from parcomp.dialects.nn.base import Composite
from parcomp.dialects.nn.experts import IDS, Grouped, experts_of
from parcomp.dialects.nn.views import BroadcastOp, ReshapeOp
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Body, Op, Signature
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Dims

_FEWEST_AN_EXPERT, _ENOUGH_AN_EXPERT = 64, 128
"""The rows that a group should have for each expert. Smaller ones have more strays by chance."""
_BLOCKS_AN_EXAMPLE = 8
"""Within those limits a sequence is this many groups, so that devices can split it."""
_MOST_REMADE = 8
"""How many ops back a value is followed to find something smaller to send."""


class RowUse(NamedTuple):
    """How an op that treats all rows alike meets them."""

    slots: Dims
    """The operands that have rows."""
    keeps_rows: bool
    """If not, it reduces over them, as the gradient of a bias does."""


@lru_cache(maxsize=1 << 12)
def _row_use(signature: Signature, rows: Dims) -> RowUse | None:
    rule, ndim = signature.rule, len(rows)
    slots = (RESULT, *range(len(signature.operands)))
    first = next((slot for slot in slots if rule.shape(slot)[:ndim] == rows), None)
    if first is None or rule.flops or rule.halos or len(signature.specs) > 1:
        return None
    dims = rule.slots[first][:ndim]
    factors = {factor for dim in dims for size, factor in dim if size > 1}
    # An op on a contiguous factor may depend on the position, as an iota does.
    if any(f < 0 or f in rule.inner or rule.factors[f].contiguous for f in factors):
        return None
    with_rows = [s for s in slots if any(f in factors for dim in rule.slots[s] for _, f in dim)]
    if any(len(dim) > 1 for dim in dims) or any(rule.slots[s][:ndim] != dims for s in with_rows):
        return None
    return RowUse(tuple(slot for slot in with_rows if slot != RESULT), RESULT in with_rows)


def is_pinned(op: Op) -> bool:
    return op.attribute("strategy") is not None or op.placement is not None


def row_use(op: Op, rows: Dims) -> RowUse | None:
    """None unless the op's rule shows that it commutes with any permutation of the rows."""
    if op.declared_by != "rule" or isinstance(op, Composite) or is_pinned(op):
        return None
    return _row_use(op.signature, rows)


class ExpertLayer:
    """The grouped products of one body that have the same ids, and the row-wise ops among them."""

    def __init__(self, body: Body, products: Sequence[Op], taken: Container[Op]) -> None:
        """The ops that are `taken` belong to other layers."""
        self.products, self.ids = products, products[0].inputs[IDS]
        self.rows = spec_of(self.ids).shape
        self._taken = taken
        self.ops: set[Op] = set(products)
        """Those that run on the rows in the experts' order."""
        after = self._after_products()
        self._add_those_before_products(after)
        for op in body.ops if after - self.ops else ():
            if op in after and op not in self.ops and self._spares_traffic(op):
                self.ops.add(op)

    def use(self, op: Op) -> RowUse | None:
        if op in self.products:
            is_outer = "experts" in op.signature.attrs
            return RowUse((0, 1, IDS), False) if is_outer else RowUse((0, IDS), True)
        return None if op in self._taken else row_use(op, self.rows)

    def _row_operands(self, op: Op) -> list[Value]:
        use = self.use(op)
        return [op.inputs[slot] for slot in use.slots] if use else []

    def _keeps_rows(self, op: Op) -> bool:
        use = self.use(op)
        return bool(use and use.keeps_rows)

    def _bytes_to_send(self, value: Value, depth: int = _MOST_REMADE) -> int:
        """The least that must travel for the experts to have the value."""
        if value is self.ids:
            return 0
        return min(spec_of(value).nbytes, self._bytes_to_remake(value, depth))

    def _bytes_to_remake(self, value: Value, depth: int) -> int:
        op = value.owner
        if not depth or not isinstance(op, Op) or op in self.products or not self._keeps_rows(op):
            return spec_of(value).nbytes
        return sum(self._bytes_to_send(x, depth - 1) for x in set(self._row_operands(op)))

    def is_remade(self, value: Value) -> bool:
        """Whether it is less to send what a value is made from, as the ids are for a bias."""
        is_less = self._bytes_to_remake(value, _MOST_REMADE) < spec_of(value).nbytes
        return is_less and value is not self.ids

    def _after_products(self) -> set[Op]:
        found, pending = set(self.products), list(filter(self._keeps_rows, self.products))
        while pending:
            value = pending.pop().result
            for op in (use.operation for use in value.uses):
                if isinstance(op, Op) and op not in found and value in self._row_operands(op):
                    found.add(op)
                    pending += [op] if self._keeps_rows(op) else []
        return found

    def _add_those_before_products(self, among: Container[Op]) -> None:
        pending = list(self.products)
        while pending:
            for op in (operand.owner for operand in self._row_operands(pending.pop())):
                if isinstance(op, Op) and op in among and op not in self.ops:
                    self.ops.add(op)
                    pending.append(op)

    def _is_inside(self, value: Value) -> bool:
        op = value.owner
        return isinstance(op, Op) and op in self.ops and self._keeps_rows(op)

    def _spares_traffic(self, op: Op) -> bool:
        """Whether less travels if the op runs with the experts, as a sum of two results does."""
        added, spared = op.signature.spec.nbytes if self._keeps_rows(op) else 0, 0
        for operand in set(self._row_operands(op)):
            if not self._is_inside(operand):
                added += self._bytes_to_send(operand)
            elif all(use.operation is op or use.operation in self.ops for use in operand.uses):
                spared += spec_of(operand).nbytes
        return added < spared


def repeated_tokens(value: Value, features: int) -> tuple[Value, int] | None:
    """If `value` has each row of another tensor several times in turn, that one and the count."""
    op = value.owner
    while isinstance(op, ReshapeOp) and not is_pinned(op):
        op = op.inputs[0].owner
    if not isinstance(op, BroadcastOp) or is_pinned(op):
        return None
    kept = dict(zip(op.signature.attrs["dims"], op.signature.operands[0].shape))
    shape = op.signature.spec.shape
    stretched = [d for d, size in enumerate(shape) if size != kept.get(d, 1)]
    if len(stretched) != 1 or math.prod(shape[stretched[0] + 1 :]) != features:
        return None
    return op.inputs[0], shape[stretched[0]]


def expert_layers(body: Body) -> list[ExpertLayer]:
    """Those whose products have no home yet. A pin on a product leaves its whole layer alone."""
    by_routing: dict[tuple[Value, int], list[Op]] = {}
    for op in body.ops:
        if isinstance(op, Grouped) and op.signature.rule.home is None:
            by_routing.setdefault((op.inputs[IDS], experts_of(op.signature)), []).append(op)
    layers: list[ExpertLayer] = []
    taken: set[Op] = set()
    for (ids, experts), products in by_routing.items():
        rows = spec_of(ids).size
        if rows and experts and math.gcd(rows, experts) > 1 and not any(map(is_pinned, products)):
            layers.append(ExpertLayer(body, products, frozenset(taken)))
            taken |= layers[-1].ops
    return layers


class Grouping(NamedTuple):
    """The rows of a layer as `[groups, homes, rows at a home]`."""

    groups: int
    homes: int
    at_home: int

    @staticmethod
    def of(rows: int, groups: int, experts: int) -> Grouping:
        homes = math.gcd(rows // groups, experts)
        return Grouping(groups, homes, rows // groups // homes)


class Groupings:
    """Cuts rows into the groups that are dealt out each by itself.

    Devices and micro-batches can part groups, but not the rows of one. So a group lies within an
    example if that has a row for each expert, and its borders agree with the program's reshapes.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._groups = graph, factor_groups(graph)
        self._batch = batch_indices(graph, self._groups)

    def _borders(self, product: Op) -> tuple[list[int], int]:
        """The numbers of parts into which the program cuts the rows, and that of the examples."""
        own = self._groups.of_node[self._graph.node_of(product.result)]
        borders, examples = [1], 1
        for ((_, factor),) in product.signature.rule.slots[IDS]:
            for span in self._groups.spans(own[factor]) if factor >= 0 else ():
                borders.append(borders[-1] * span.end // span.start)
                if span.index_id in self._batch:
                    examples = borders[-1]
        return borders, examples

    def of(self, product: Op) -> Grouping:
        rows, experts = product.signature.operands[IDS].size, experts_of(product.signature)
        devices, (borders, examples) = self._graph.function.ranks, self._borders(product)
        has_long_examples = math.gcd(rows // examples, experts) > 1 and rows >= examples * experts
        in_block = rows / (examples * _BLOCKS_AN_EXAMPLE * experts)
        wanted = min(max(in_block, _FEWEST_AN_EXPERT), _ENOUGH_AN_EXPERT)

        def merit(grouping: Grouping) -> tuple:
            groups, homes, at_home = grouping
            nests = all(max(groups, border) % min(groups, border) == 0 for border in borders)
            keeps_batch = groups % examples == 0 and has_long_examples
            splits = math.gcd(groups, devices) * math.gcd(homes, devices)
            miss = abs(math.log(homes * at_home / (wanted * experts)))
            return homes > 1, nests, keeps_batch, splits, homes, -miss

        return max((Grouping.of(rows, groups, experts) for groups in divisors(rows)), key=merit)


def assumed_imbalance(graph: Graph) -> float | None:
    """The `imbalance` of the products whose experts a plan may split, if there are any."""
    homed = (signature for signature in set(graph.signatures) if signature.rule.home is not None)
    return max((signature.attrs["imbalance"] for signature in homed), default=None)
