"""What one device computes, and how far rounding alone can move it.

A random program may be ill-conditioned: a sum feeds a comparison, or a difference cancels. So a
result that misses the plain tolerance is judged against reruns of the single-device program with
noise of the size of rounding. Only what that noise cannot explain is a fault.
"""

from functools import lru_cache

import numpy as np

from parcomp.dialects.control import IndexOp, ScanOp
from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.dialects.nn.experts import GroupedMatmulOp
from parcomp.dialects.nn.reductions import CumulativeOp
from parcomp.engines.interpreter import evaluate, interpret
from parcomp.engines.rounding import EPSILON, scale_of
from parcomp.ir.flattening import without_calls
from parcomp.ir.template import expand, trace
from parcomp.sharding.spec import FLOATS, dtype_of

RERUNS = 32


def distance(found, expected):
    """For each element: 0 if equal or both NaN, and infinite if only one of them is finite."""
    same = (found == expected) | ((found != found) & (expected != expected))
    if dtype_of(expected) not in FLOATS:
        return np.where(same, 0, np.inf)
    gap = np.abs(found.astype(np.float64) - expected.astype(np.float64))
    return np.where(same, 0, np.where(np.isfinite(gap), gap, np.inf))


class Oracle:
    """With `other_kernels`, even an elementwise op may round in another way than NumPy's."""

    def __init__(self, module, arrays, other_kernels=False):
        self.function, self.arrays = without_calls(module), arrays
        self.other_kernels = other_kernels
        self.results = interpret(module, arrays)
        self._spreads = None

    @property
    def consulted_noise(self):
        return self._spreads is not None

    def wrong(self, index, window, found):
        """Which elements in a window of result `index` rounding cannot explain."""
        expected = self.results[index]
        with np.errstate(all="ignore"):
            gap = distance(found, np.asarray(expected[window]))
            plain = 4 * EPSILON.get(dtype_of(expected), 0) * scale_of(expected)
            if np.all(gap <= plain):
                return gap > plain
            self._spreads = self._spreads or self._noise_spreads()
        return gap > plain + 3 * self._spreads[index][window]

    def _noise_spreads(self):
        rerun = _Rerun(self.other_kernels)
        spreads = [0] * len(self.results)
        for _ in range(RERUNS):
            ends = rerun.body(self.function, [(array, 0) for array in self.arrays])
            gaps = (distance(end, result) for (end, _), result in zip(ends, self.results))
            spreads = list(map(np.maximum, spreads, gaps))
        return spreads


@lru_cache(maxsize=1 << 10)
def _opened(signature):
    """An op as the steps that have no decomposition."""
    return trace(
        signature.operands, lambda b, *xs: signature.results_of(expand(b, signature, xs, ()))
    )


class _Rerun:
    """Runs a body with noise. Each value is a pair, as `_noisy` gives it."""

    def __init__(self, other_kernels):
        self.rng, self.other_kernels = np.random.default_rng(0), other_kernels

    def body(self, body, inputs, trip=0):
        values = dict(zip(body.inputs, inputs))
        for op in body.ops:
            operands = [values[x] for x in op.inputs]
            if isinstance(op, ScanOp):
                results = self._loop(op, operands)
            elif isinstance(op, IndexOp):
                results = [(np.array(trip, np.int32), 0)]
            else:
                results = _opened(op.signature).replay(operands, self._step)
            values.update(zip(op.results, results))
        return [values[x] for x in body.outputs]

    def _step(self, _, signature, operands):
        if len(signature.specs) == 1:
            return _noisy(signature, operands, self.rng, self.other_kernels)
        # Only opaque ops have several results and no decomposition, and they sum nothing.
        return tuple((result, 0) for result in evaluate(signature, [x for x, _ in operands]))

    def _loop(self, loop, operands):
        (carried, sliced, invariant), rows = loop.roles(operands), {}
        for trip in loop.indices:
            if loop.conditional and not carried[0][0]:
                return carried
            elements = [(stack[trip, ...], addends) for stack, addends in sliced]
            yielded = self.body(loop.body, [*carried, *elements, *invariant], trip)
            carried, rows[trip] = yielded[: loop.carries], yielded[loop.carries :]
        columns = (zip(*column) for column in zip(*(rows[trip] for trip in sorted(rows))))
        return [*carried, *((np.stack(arrays), max(addends)) for arrays, addends in columns)]


def _noisy(found, operands, rng, other_kernels):
    """An op's result with noise, and the size of the addends that a plan may keep apart in it."""
    arrays = [array for array, _ in operands]
    result, rule = evaluate(found, arrays), found.rule
    if found.spec.dtype not in FLOATS:
        return result, 0
    addends = sum(size for _, size in operands) if rule.linear else 0
    multiplies = rule.reduce == "prod" and (rule.reduced or rule.halos)
    if rule.reduce == "sum" and (rule.reduced or rule.halos or rule.flops):
        sizes = [np.abs(x) if dtype_of(x) in FLOATS else x for x in arrays]
        addends += scale_of(evaluate(found, sizes))
    elif addends:
        addends += sum(map(scale_of, arrays))
    elif not multiplies and not (
        other_kernels and issubclass(found.kind, Elementwise | CumulativeOp)
    ):
        return result, 0
    wide = result.astype(np.float64)
    # Rows travel to their experts and back in their own dtype, whatever the product gives.
    rounded_to = [found.spec, *found.operands[:1] * (found.kind is GroupedMatmulOp)]
    epsilon = max(EPSILON[spec.dtype] for spec in rounded_to)
    room = 2 * epsilon * (np.where(np.isfinite(wide), abs(wide), 0) + addends)
    return np.asarray(wide + room * rng.uniform(-1, 1, wide.shape)).astype(result.dtype), addends
