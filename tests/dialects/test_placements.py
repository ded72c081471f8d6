"""Every op, under every kind of placement that its rule allows, gives the single-device result."""

from random import Random

import numpy as np
import pytest

from fuzz.differential import compare
from fuzz.layouts import random_axes, random_digits
from parcomp.engines.interpreter import evaluate
from parcomp.ir.function import Function
from parcomp.passes.manager import PassManager
from parcomp.sharding.layout import Axis, as_set, canonical
from parcomp.sharding.rule import Placement
from tests.op_examples import EXAMPLES, assert_close

# Even or uneven, with empty pieces, strided, and in granules.
CUTS = ((2, 1),), ((3, 1),), ((5, 1),), ((2, 0), (2, 1)), ((3, 1), (2, 0))


def placements(rule):
    """Each factor alone under each cut, then several factors at once. With the device counts."""
    whole, rng = rule.replicated.factors, Random(0)
    for f, factor in enumerate(rule.factors):
        for cut in CUTS:
            axes = canonical(factor.size, [Axis(*axis) for axis in cut])
            if axes and (factor.size % 2 == 0 or len(cut) == 1):
                devices = max(size for size, stride in cut if stride)
                yield Placement((*whole[:f], axes, *whole[f + 1 :])), devices
    for devices in (4, 6, 8, 12):
        for _ in range(10):
            shares = [[] for _ in range(len(whole) + rule.linear or 1)]
            for digit in random_digits(rng, devices):
                rng.choice(shares).append(digit)
            factors = tuple(random_axes(rng, f.size, s) for f, s in zip(rule.factors, shares))
            placement = Placement(factors, as_set(shares[-1]) if rule.linear else ())
            if rule.allows(placement, devices):
                yield placement, devices
                break


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.operands], ids=repr)
def test_every_placement_gives_the_single_device_result(example):
    rule, reference, arrays = example.signature.rule, example.module(), example.inputs()
    for placement, devices in dict.fromkeys(placements(rule)):
        if rule.allows(placement, devices):
            lowered = example.module()
            Function(lowered).ops[0].placement = placement
            lowered = PassManager("shard,insert-collectives", devices=devices).run(lowered).lowered
            outcome = compare(reference, lowered, arrays)
            assert not outcome.failed, f"{placement} on {devices} devices"


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.signature.rule.linear], ids=repr)
def test_an_op_that_passes_pending_sums_is_linear(example):
    example = example.in_f64()
    first, second = example.inputs(0), example.inputs(1)
    sums = [np.asarray(x + y) for x, y in zip(first, second)]
    apart = evaluate(example.signature, first) + evaluate(example.signature, second)
    assert_close(evaluate(example.signature, sums), np.asarray(apart))
