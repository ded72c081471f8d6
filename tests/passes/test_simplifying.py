"""`canonicalize`, `cse` and `dce` change no bit of any result, and leave what is meant to stay."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import pytest

import parcomp
from fuzz.draft import Draft
from fuzz.programs import grow, random_array
from parcomp import Argument, Objective, ParcompError, PassManager, Spec, spec_of
from parcomp.dialects.control import LoopBuilder
from parcomp.engines.interpreter import interpret
from parcomp.ir.function import Function
from parcomp.passes.simplifying.rules import RULES
from parcomp.sharding.spec import FLOATS
from tests.commands import chain
from tests.control import programs

ALL = "canonicalize,cse,dce"
SAMPLES = Path(__file__).parents[1] / "formats" / "v1"
VIEWS = ["reshape", "flatten", "squeeze", "transpose", "broadcast", "slice", "concat", "reverse"]
BINARY = "add sub mul div pow bit_and bit_or bit_xor shift_left shift_right shift_right_signed"

custom_op = pytest.fixture(autouse=True, scope="module")(programs.with_op_of_two_results)


def run(passes, module, **options):
    return PassManager(passes, verify_each=True, **options).run(module).lowered


def kinds(module):
    return Counter(op.name for op in Function(module).walk())


def tempt(draft):
    """Adds ops that a rewrite could apply to, rightly or wrongly."""
    b, rng = draft.b, draft.rng
    x, shape = draft.pick()
    dtype, choice = spec_of(x).dtype, rng.randrange(8)
    if choice < 3:
        number = rng.choice([0.0, -0.0, 1, -1] if dtype in FLOATS else [0, 1, -1])
        other = b.full(draft.one(draft.stretchable(shape), (2, *shape)), number, dtype)
        return getattr(b, rng.choice(BINARY.split()))(*draft.one((x, other), (other, x)))
    if choice == 3:
        return b.cast(b.cast(x, dtype=draft.dtype()), dtype=dtype)
    if choice == 4:
        twice = draft.one(b.neg, b.bit_not)
        return twice(twice(x))
    if choice == 5:
        return b.select(draft.source(Spec(shape, "i1")), x, draft.one(x, b.zeros_like(x)))
    if choice == 6:
        return draft.source(spec_of(x))
    earlier = draft.rng.choice(list(b.block.ops) or [b.zeros_like(x).owner])
    return b.emit(earlier.signature, earlier.inputs)


def random_module(seed):
    draft = Draft(Random(seed))
    for _ in range(8):
        if draft.chance(0.4):
            with suppress(ParcompError):
                draft.values.append(tempt(draft))
        elif draft.chance(0.7):
            first = draft.rng.choice(VIEWS)
            grow(draft, first)
            grow(draft, draft.one(first, "slice"))
        else:
            grow(draft)
    outputs = [x for x in draft.values if draft.chance(0.6)] or draft.values[-1:]
    roles = ["parameter" if spec_of(x).dtype in FLOATS else "data" for x in draft.b.block.args]
    return parcomp.build(
        draft.b, [Argument(f"x{i}", role) for i, role in enumerate(roles)], outputs
    )


def inputs_of(module, seed):
    function = Function(module)
    pairs = zip(function.input_specs, function.arguments)
    return [random_array(spec, argument.name, seed) for spec, argument in pairs]


def assert_same_bits(module, simplified, arrays):
    for got, wanted in zip(interpret(simplified, arrays), interpret(module, arrays), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        is_number = wanted == wanted
        assert np.array_equal(is_number, got == got)
        assert got[is_number].tobytes() == wanted[is_number].tobytes()


@pytest.mark.parametrize("start", range(0, 400, 100))
def test_random_programs_keep_every_bit(start):
    removed = Counter()
    for seed in range(start, start + 100):
        module = random_module(seed)
        simplified = run(ALL, module)
        assert_same_bits(module, simplified, inputs_of(module, seed))
        removed += kinds(run("dce", module)) - kinds(simplified)
    assert len(set(removed) & set(RULES)) > 10


def test_gradients_do_not_change():
    for seed in range(60):
        module, objectives = random_module(seed), [Objective(loss=None)]
        if "nn.window_gradient" in kinds(module):
            continue  # It has no gradient of its own.
        before, after = (
            run(p, module, objectives=objectives) for p in ("autodiff", f"{ALL},autodiff")
        )
        arrays = inputs_of(before, 1)
        for got, wanted in zip(interpret(after, arrays), interpret(before, arrays), strict=True):
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            if np.isfinite(wanted).all():
                # The terms of a gradient may be added in another order.
                np.testing.assert_allclose(got, wanted, atol=0.03 * np.abs(wanted).max(initial=0))


@pytest.mark.filterwarnings("ignore::parcomp.ParcompWarning")
@pytest.mark.parametrize("after", ["random-strategies", "shard", "insert-collectives"])
def test_they_may_run_anywhere_in_a_pipeline(after):
    passes = "random-strategies,shard,insert-collectives".replace(after, f"{after},{ALL}")
    for seed in range(15):
        module = random_module(seed)
        arrays = inputs_of(module, 1)
        whole = PassManager(passes.replace(f",{ALL}", ""), devices=4, random_plan=seed).run(module)
        simple = PassManager(passes, devices=4, random_plan=seed, verify_each=True).run(module)
        for got, wanted in zip(simple.run(arrays), whole.run(arrays), strict=True):
            np.testing.assert_array_equal(got.astype(np.float64), wanted.astype(np.float64))


@pytest.mark.parametrize("name", programs.PROGRAMS)
@pytest.mark.parametrize("passes", ["", "autodiff"])
def test_loops_calls_and_several_results(name, passes):
    module = run(passes, programs.PROGRAMS[name]()[0])
    assert_same_bits(module, run(ALL, module), programs.arrays())


def test_a_loop_loses_what_nothing_needs():
    b, loop = parcomp.Builder(), LoopBuilder()
    x, stack, unread = b.input(Spec((2,), "f32")), *(b.input(Spec((3, 2), "f32")) for _ in "ab")
    idle, total, helper = (loop.carry(x) for _ in range(3))
    row, other = loop.slice(stack), loop.slice(unread)
    carried = [loop.b.mul(idle, other), loop.b.add(total, helper), loop.b.sin(row)]
    results = loop.finish(b, carried, [loop.b.cos(row), loop.b.exp(total)], trips=3).results
    module = parcomp.build(b, list(map(Argument, "xyz")), [results[1], results[4]])
    trimmed = run("dce", module)
    assert set(kinds(trimmed)) == {"control.scan", "nn.add", "nn.sin", "nn.exp"}
    (scan,) = Function(trimmed).ops
    assert (len(scan.operands), len(scan.results)) == (3, 3)
    assert_same_bits(module, trimmed, inputs_of(module, 1))


def test_equal_loops_merge_and_others_do_not():
    b = parcomp.Builder()
    x, outputs = b.input(Spec((2,), "f32")), []
    for kind in ("sin", "sin", "cos"):
        loop = LoopBuilder()
        outputs += loop.finish(b, [getattr(loop.b, kind)(loop.carry(x))], [], trips=3).results
    module = parcomp.build(b, [Argument("x")], outputs)
    assert kinds(run("cse", module))["control.scan"] == 2
    assert_same_bits(module, run("cse", module), inputs_of(module, 1))


def test_a_backward_gather_is_not_merged_with_the_forward_one():
    pins = {f"w{i}": [4, 1] for i in range(3)}
    options = {"cluster": "a100:1x4", "mode": "semi-auto", "objectives": [Objective(loss=None)]}
    module = chain("abc", rows=4096, width=64)
    whole = parcomp.parallelize(module, pins=pins, **options).lowered
    sharded = parcomp.parallelize(module, pins=pins, stop_after="shard", **options).lowered
    assert kinds(whole)["dist.all_gather"] == 5
    assert kinds(run(ALL, whole))["dist.all_gather"] == 5
    assert kinds(run(f"{ALL},insert-collectives", sharded))["dist.all_gather"] == 5


def test_what_jax_checkpoint_recomputes_stays():
    module = parcomp.load(SAMPLES / "jax-step.mlir")
    assert kinds(run(ALL, module))["nn.tanh"] == kinds(module)["nn.tanh"] == 6
    del module.attributes["parcomp.source"]
    assert kinds(run(ALL, module))["nn.tanh"] == 3


def test_an_op_that_advances_a_buffer_stays():
    b = parcomp.Builder()
    x, key = b.input(Spec((4,), "f32")), b.input(Spec((), "i32"))
    b.dropout(x, key, rate=0.5)
    twins = [b.dropout(x, operand, rate=0.5) for operand in (key, key, b.add(key, 0))]
    loss = b.reduce_sum(b.concat(*twins, dim=0), axes=(0,))
    module = parcomp.build(b, [Argument("x", "parameter"), Argument("key", "buffer")], [loss])
    before, after = (run(passes, module) for passes in ("autodiff", f"{ALL},autodiff"))
    assert_same_bits(before, after, [np.ones(4, np.float32), np.int32(5)])


def test_equal_shards_of_different_tensors_stay_apart():
    """On each of two devices, the broadcast to two rows changes nothing."""
    b = parcomp.Builder()
    x = b.input(Spec((1, 4), "f32"))
    rows = b.broadcast(x, dims=(0, 1), shape=(2, 4), placement=(((2, 1),), ()))
    outputs = [b.exp(rows), b.exp(x, strategy=((1, 2),))]
    module = parcomp.build(b, [Argument("x")], outputs)
    assert PassManager(f"shard,{ALL},insert-collectives", devices=2).run(module).verify().ok
