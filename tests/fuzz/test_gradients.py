"""The differential fuzzer shares its gradient rules with its reference, so these are held apart."""

from random import Random

import numpy as np
import pytest

import parcomp
from fuzz.draft import Draft
from fuzz.loops import scan
from fuzz.programs import grow, random_array
from parcomp.engines.interpreter import interpret
from parcomp.ir.attributes import spec_of

# Those with a slope almost everywhere, whatever their operands.
OPS = (
    "add sub mul tanh sin gelu select matmul dot conv conv2d avg_pool attention reduce_sum "
    "reduce_mean softmax log_softmax softmax_cross_entropy l2_loss reshape transpose broadcast "
    "slice concat pad reverse dynamic_slice dynamic_update gather dropout "
    "attention_forward attention_backward softmax_gradient log_softmax_gradient gelu_gradient"
)


class WideDraft(Draft):
    def dtype(self, among=("f64",)):
        return "f64" if "f64" in among else among[0]


def grow_smooth(draft):
    return grow(draft, draft.rng.choice(OPS.split()))


@pytest.mark.parametrize("seed", range(60))
def test_partitioned_gradients_match_finite_differences(seed):
    draft, rng, results = WideDraft(Random(seed)), np.random.default_rng(seed), []
    draft.empty_share = 0
    while len(results) < 4:
        results += filter(None, [grow_smooth(draft)])
    if seed % 4 == 0:
        results += scan(draft, grow_smooth)
    outputs = [x for x in results if spec_of(x).dtype == "f64"]
    specs = {f"x{i}": spec_of(x) for i, x in enumerate(draft.b.block.args)}
    module = parcomp.build(draft.b, list(map(parcomp.Argument, specs)), outputs)
    wrt = [name for name, spec in specs.items() if spec.dtype == "f64"]
    objective = parcomp.Objective(loss=None, wrt=wrt)
    program = parcomp.parallelize(
        module, devices=seed % 12 + 1, random_plan=seed, objectives=objective
    )

    arrays = {name: random_array(spec, name, seed=2) for name, spec in specs.items()}
    cotangents = [rng.standard_normal(spec_of(x).shape) for x in outputs]
    gradients = program.run([*arrays.values(), *cotangents])[len(outputs) :]
    directions = {name: rng.standard_normal(specs[name].shape) for name in wrt}

    def moved(step):
        shifted = arrays | {name: arrays[name] + step * directions[name] for name in wrt}
        found = zip(interpret(module, [*shifted.values()]), cotangents)
        # The log-sum-exp of a query that sees no key is -inf, however the operands move.
        return sum((y * c)[y != -np.inf].sum() for y, c in found)

    slope = sum((gradient * d).sum() for gradient, d in zip(gradients, directions.values()))
    assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-5, abs=1e-5)
