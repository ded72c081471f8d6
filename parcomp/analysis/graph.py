"""A program as numbered nodes: first its arguments, then its ops."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from parcomp.analysis.strategies import placement_of
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.ir.attributes import quoted
from parcomp.ir.function import Function
from parcomp.ir.op import Op, Signature, signature_of
from parcomp.sharding.layout import Axis, Layout, canonical, fits, nests
from parcomp.sharding.rule import RESULT, Placement, Rule, factors_of
from parcomp.sharding.spec import Dims, DType, Spec

Use = tuple[int, int]
"""A node, and the slot in which it reads."""


class _ArgumentRule(Rule):
    """An argument may arrive in any layout, also one that leaves devices empty."""

    def _derive(self, placement: Placement) -> tuple[Layout, ...] | None:
        legal = not placement.partial and all(map(fits, self.spec.shape, placement.factors))
        self._layouts[placement] = layouts = (Layout(placement.factors),) if legal else None
        return layouts


class _Arrival(Op):
    """Stands for an argument, so that planning treats it like any op."""

    name = "argument"
    declared_by = "rule"

    @staticmethod
    def rule(*, shape: Dims, dtype: DType) -> Rule:
        return _ArgumentRule([], factors_of(Spec(shape, dtype)), dtype)


@lru_cache(maxsize=1 << 12)
def arrival(spec: Spec) -> Signature:
    return signature_of(_Arrival, (), spec._asdict())


def normalized(layout: Layout, shape: Dims) -> Layout:
    return Layout(tuple(map(canonical, shape, layout.dims)))


class Graph:
    """`placements` holds what is decided so far: at first the pins, and at last the plan.

    A *source* is an op without operands. It gets no placement, as each use makes its own shard.
    """

    def __init__(self, function: Function) -> None:
        if function.is_local:
            message = "this is already a per-device program; give the single-device one"
            raise ParcompError(message, function.place)
        self.function, self.devices = function, function.devices
        self.arguments, self.results, self.ops = function.arguments, function.results, function.ops
        self.first_op = len(self.arguments)
        values = [*function.inputs, *(op.result for op in self.ops)]
        number = {id(value): node for node, value in enumerate(values)}
        self.signatures = [*map(arrival, function.input_specs), *(op.signature for op in self.ops)]
        self.operands: list[Dims] = [()] * self.first_op
        self.operands += [tuple([number[id(x)] for x in op.inputs]) for op in self.ops]
        self.outputs = [number[id(output)] for output in function.outputs]
        self.phases = ["forward"] * self.first_op + [op.phase for op in self.ops]
        self.placements = [*map(self._arrives, range(self.first_op)), *map(self._placed, self.ops)]
        for k, result in enumerate(self.results):
            self._check_layout(f"result {k}", result.pin or result.layout)

    def _check_layout(self, what: str, layout: Layout | None) -> None:
        if layout and not nests(layout.axes, self.devices):
            message = f"{what} is laid out as {layout}, which {self.devices} devices cannot hold"
            raise ParcompError(f"{message}; change it or the device count", self.function.place)

    def _arrives(self, node: int) -> Placement | None:
        argument, shape = self.arguments[node], self.spec(node).shape
        what, layout = f"argument {quoted(argument.name)}", argument.pin or argument.layout
        if layout is None and argument.role == "batch":
            if not shape or not shape[0]:
                cause = f"{what} is a batch, but {self.spec(node)} has no rows to split"
                raise ParcompError(f'{cause}; give it the role "data"', self.function.place)
            layout = Layout(((Axis(self.devices, 1),), *[()] * (len(shape) - 1)))
        self._check_layout(what, layout)
        return layout and Placement(normalized(layout, shape).dims)

    def _placed(self, op: Op) -> Placement | None:
        if op.declared_by != "rule":
            raise op.error("belongs in a per-device program, and this is a single-device one")
        if not op.inputs:
            return None
        if placement := op.placement:
            sizes = (factor.size for factor in op.signature.rule.factors)
            if op.signature.rule.allows(placement, self.devices):
                return _normal_placement(tuple(sizes), placement)
            raise op.error(f"its placement does not fit it on {self.devices} devices; remove it")
        strategy = op.attribute("strategy")
        try:
            return None if strategy is None else placement_of(op.signature, strategy, self.devices)
        except ParcompError as error:
            raise op.error(error.message) from None

    def __len__(self) -> int:
        return len(self.signatures)

    def spec(self, node: int) -> Spec:
        return self.signatures[node].spec

    def op(self, node: int) -> Op:
        return self.ops[node - self.first_op]

    def name(self, node: int) -> str:
        return self.arguments[node].name if node < self.first_op else self.op(node).label

    def origin(self, node: int) -> str:
        return self.arguments[node].name if node < self.first_op else self.op(node).origin

    def is_source(self, node: int) -> bool:
        return node >= self.first_op and not self.operands[node]

    @cached_property
    def computed(self) -> list[int]:
        """The ops that take a placement."""
        return [node for node, operands in enumerate(self.operands) if operands]

    @cached_property
    def uses(self) -> list[list[Use]]:
        uses: list[list[Use]] = [[] for _ in self.operands]
        for node, operands in enumerate(self.operands):
            for slot, operand in enumerate(operands):
                uses[operand].append((node, slot))
        return uses

    def descendants(self, roots: Any) -> list[bool]:
        """For each node, whether it is among `roots` or depends on one."""
        reached = [False] * len(self)
        for root in roots:
            reached[root] = True
        for node in self.computed:
            reached[node] = reached[node] or any([reached[x] for x in self.operands[node]])
        return reached

    def ancestors(self, roots: Any) -> list[bool]:
        reached = [False] * len(self)
        for root in roots:
            reached[root] = True
        for node in reversed(self.computed):
            if reached[node]:
                for operand in self.operands[node]:
                    reached[operand] = True
        return reached

    def layouts(self, node: int) -> tuple[Layout, ...]:
        rule = self.signatures[node].rule
        return rule.layouts(self.placements[node] or rule.replicated)

    def output_layout(self, k: int) -> Layout:
        result, node = self.results[k], self.outputs[k]
        if fixed := result.pin or result.layout:
            return normalized(fixed, self.spec(node).shape)
        return self.layouts(node if result.partner is None else result.partner)[
            RESULT
        ].without_partial

    def arrive_as_first_used(self) -> None:
        """Gives each undecided argument the layout that its first use needs."""
        for node in range(self.first_op):
            if self.placements[node] is None and self.uses[node]:
                user, slot = self.uses[node][0]
                self.placements[node] = Placement(self.layouts(user)[slot].dims)

    def warn(self, message: str) -> None:
        place = self.function.place
        warnings.warn(f"{place}: {message}" if place else message, ParcompWarning, stacklevel=2)

    def store(self) -> None:
        """Writes the placements into the IR."""
        for node in self.computed:
            self.op(node).placement = self.placements[node]
        arguments = [
            replace(argument, layout=self.layouts(node)[RESULT])
            for node, argument in enumerate(self.arguments)
        ]
        self.function.annotate(arguments, self.results)
        self.arguments = self.function.arguments


@lru_cache(maxsize=1 << 12)
def _normal_placement(sizes: Dims, placement: Placement) -> Placement:
    return placement._replace(factors=tuple(map(canonical, sizes, placement.factors)))
