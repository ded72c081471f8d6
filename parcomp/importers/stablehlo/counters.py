"""Integers that advance by a fixed step in each trip of a loop."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from parcomp.dialects.control import MAX_TRIPS
from parcomp.importers.stablehlo.graph import Node, ancestors, splat
from parcomp.sharding.spec import INTEGERS, DType, numpy_dtype

_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "ne": "ne"}


class Counter(NamedTuple):
    first: int
    step: int

    def at(self, trip: int) -> int:
        return self.first + self.step * trip

    def fits(self, dtype: DType, last_trip: int) -> bool:
        """Whether it never wraps around."""
        limits = np.iinfo(numpy_dtype(dtype))
        return all(limits.min <= self.at(trip) <= limits.max for trip in (0, last_trip))


def carried_counter(initial: Node, carried: Node, following: Node) -> Counter | None:
    """The counter that a carry is, if it starts known and each trip adds the same to it."""
    if carried.shape or carried.dtype not in INTEGERS or splat(initial) is None:
        return None
    if following.kind not in ("add", "sub"):
        return None
    x, y = following.operands
    if following.kind == "add" and y is carried:
        x, y = y, x
    if x is not carried or splat(y) is None:
        return None
    step = int(splat(y))
    return Counter(int(splat(initial)), step if following.kind == "add" else -step)


def bounded_carry(condition: Node) -> tuple[Node, str, int] | None:
    """A loop's condition as a carried integer, a test, and a known bound."""
    if condition.kind != "compare" or condition.attrs["test"] not in _SWAPPED:
        return None
    (x, bound), test = condition.operands, condition.attrs["test"]
    if bound.kind == "carry":
        x, bound, test = bound, x, _SWAPPED[test]
    if x.kind != "carry" or x.dtype not in INTEGERS or splat(bound) is None:
        return None
    return x, test, int(splat(bound))


def trip_count(counter: Counter, test: str, bound: int) -> int | None:
    """How often the test holds before it first fails, if the counter moves towards its bound."""
    distance, step = bound - counter.first, counter.step
    if test in ("gt", "ge") or (test == "ne" and step < 0):
        distance, step = -distance, -step
    if test in ("le", "ge"):
        distance += 1
    if step <= 0 or (test == "ne" and distance % step):
        return None
    trips = -(-distance // step)
    return trips if 0 <= trips <= MAX_TRIPS else None


def counter_of(x: Node, trip: Node, trips: int) -> Counter | None:
    """The counter that the scalar `x` is, where `trip` counts from 0 in a loop of `trips`."""
    counters: dict[Node, Counter | None] = {}
    for node in ancestors([x], above_depth=trip.depth - 1):
        operands = [counters.get(operand) or _constant(operand) for operand in node.operands]
        counter = Counter(0, 1) if node is trip else _computed(node, operands, trips - 1)
        if counter and node.dtype in INTEGERS and not counter.fits(node.dtype, trips - 1):
            counter = None
        counters[node] = counter
    return counters.get(x)


def _constant(x: Node) -> Counter | None:
    if x.shape or x.dtype not in INTEGERS or splat(x) is None:
        return None
    return Counter(int(splat(x)), 0)


def _computed(node: Node, operands: list[Counter | None], last_trip: int) -> Counter | None:
    """A comparison counts as 0 or 1 if all trips agree, as when JAX wraps a negative index."""
    known = [operand for operand in operands if operand is not None]
    if node.shape or not known or len(known) < len(operands):
        return None
    x, y = known[0], known[-1]
    if node.kind == "compare" and (holds := _ORDERS.get(node.attrs["test"])):
        outcomes = {holds(x.at(trip), y.at(trip)) for trip in (0, last_trip)}
        return Counter(int(outcomes.pop()), 0) if len(outcomes) == 1 else None
    if node.dtype not in INTEGERS:
        return None
    if node.kind in ("cast", "barrier"):
        return x
    if node.kind == "select":
        return known[1] if x.first else y
    if node.kind == "add":
        return Counter(x.first + y.first, x.step + y.step)
    if node.kind == "sub":
        return Counter(x.first - y.first, x.step - y.step)
    if node.kind == "mul" and not (x.step and y.step):
        return Counter(x.first * y.first, x.first * y.step + x.step * y.first)
    return None
