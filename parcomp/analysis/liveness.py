"""The memory that a program holds as it runs."""

from __future__ import annotations

import numpy as np

from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function


def profile(starts: np.ndarray, lasts: np.ndarray, sizes: np.ndarray, length: int) -> np.ndarray:
    """The bytes held at each time, when each buffer lives from its start through its last time."""
    changes = np.bincount(starts, sizes, length + 1) - np.bincount(lasts + 1, sizes, length + 1)
    return changes.cumsum()[:length]


def memory_profile(function: Function) -> np.ndarray:
    """The bytes held on entry, and then while each op runs.

    An argument stays throughout, unless a result updates it: then it goes after its last use.
    """
    end = len(function.ops)
    values = [*function.inputs, *(op.result for op in function.ops)]
    starts = [0] * len(function.inputs) + list(range(1, end + 1))
    donated = {result.updates for result in function.results}
    last = {id(value): start for value, start in zip(values, starts)}
    for time, op in enumerate(function.ops, 1):
        for operand in op.inputs:
            last[id(operand)] = time
    kept = (value for i, value in enumerate(function.inputs) if i not in donated)
    last.update(dict.fromkeys(map(id, (*kept, *function.outputs)), end))
    sizes = [spec_of(value).nbytes for value in values]
    lasts = np.array(list(last.values()), int)
    return profile(np.array(starts, int), lasts, np.array(sizes, float), end + 1)
