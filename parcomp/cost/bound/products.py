"""Every way to share a product among some devices, by the number of ways that its factors split."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from parcomp.analysis.strategies import divisors
from parcomp.cost.cluster import Cluster
from parcomp.cost.prices import product_rate
from parcomp.dialects.nn.widening import MATRIX_PRODUCTS
from parcomp.ir.op import Signature


def is_product(signature: Signature) -> bool:
    rule = signature.rule
    if not rule.flops or rule.inner or not (rule.reduced or rule.specs[1:]):
        return False
    return all(spec.size for spec in signature.tensors)


@lru_cache(maxsize=64)
def _counts(devices: int, kinds: int) -> np.ndarray:
    """A row for each choice of `kinds` numbers whose product divides `devices`."""
    rows, options = np.ones((1, 0), np.int64), np.array(divisors(devices))
    for _ in range(kinds):
        row, option = np.nonzero(devices // rows.prod(axis=1)[:, None] % options == 0)
        rows = np.column_stack([rows[row], options[option]])
    return rows


class ProductSplits:
    """Factors that lie in the same slots count as one. Seconds are summed over the devices."""

    def __init__(self, signature: Signature, devices: int, cluster: Cluster) -> None:
        rule, arity = signature.rule, len(signature.operands)
        in_slots = [{factor for dim in dims for _, factor in dim} for dims in rule.slots]
        kinds: dict[tuple[bool, ...], int] = {}
        for number, factor in enumerate(rule.factors):
            if factor.size > 1:
                kind = tuple(number in factors for factors in in_slots)
                kinds[kind] = kinds.get(kind, 1) * factor.size
        counts, sizes = _counts(devices, len(kinds)), np.array(list(kinds.values()), float)
        masks = np.array(list(kinds), bool).reshape(len(kinds), len(in_slots)).T
        shards = np.array([counts[:, mask].prod(axis=1) for mask in masks])

        rate = product_rate(cluster, signature, signature.operands[0].dtype)
        if signature.kind not in MATRIX_PRODUCTS:
            # It runs in f32 if it leaves a sum pending.
            rate = max(rate, product_rate(cluster, signature, "f32"))
        arithmetic = rule.flops * (np.ceil(sizes / counts) / sizes).prod(axis=1) / rate
        moved = np.array([spec.nbytes for spec in signature.tensors], float) @ (1 / shards)
        self._seconds = devices * np.maximum(arithmetic, moved / cluster.memory_bandwidth)
        splits = counts.prod(axis=1)
        # The copies of each operand, the parts of each result, and the repetitions of the op.
        times = [devices / shards[:arity], splits / shards[arity:][::-1], devices / splits[None]]
        self._beyond_first = np.concatenate(times) - 1

    def least(self, trips: int, tolls: Sequence[float]) -> float:
        """`tolls` has one for each operand, each result, and a repetition."""
        return float((trips * self._seconds + np.array(tolls) @ self._beyond_first).min())
