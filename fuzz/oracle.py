"""What one device computes, and how far rounding alone can move it.

A random program may be ill-conditioned: a sum feeds a comparison, or a difference cancels. So a
result that misses the plain tolerance is judged against reruns of the single-device program with
noise of the size of rounding. Only what that noise cannot explain is a fault.
"""

import numpy as np

from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.dialects.nn.reductions import CumulativeOp
from parcomp.engines.interpreter import evaluate, interpret
from parcomp.engines.rounding import EPSILON, scale_of
from parcomp.ir.function import Function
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
        self.function, self.arrays, self.other_kernels = Function(module), arrays, other_kernels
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
        def opened(b, *inputs):
            values = dict(zip(self.function.inputs, inputs))
            for op in self.function.ops:
                made = expand(b, op.signature, [values[x] for x in op.inputs], ())
                values.update(zip(op.results, op.signature.results_of(made)))
            return [values[x] for x in self.function.outputs]

        template, rng = trace(self.function.input_specs, opened), np.random.default_rng(0)
        spreads = [0] * len(self.results)
        for _ in range(RERUNS):
            start = [(array, 0) for array in self.arrays]
            ends = template.replay(start, lambda _, s, xs: _noisy(s, xs, rng, self.other_kernels))
            gaps = (distance(end, result) for (end, _), result in zip(ends, self.results))
            spreads = list(map(np.maximum, spreads, gaps))
        return spreads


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
    room = 2 * EPSILON[found.spec.dtype] * (np.where(np.isfinite(wide), abs(wide), 0) + addends)
    return np.asarray(wide + room * rng.uniform(-1, 1, wide.shape)).astype(result.dtype), addends
