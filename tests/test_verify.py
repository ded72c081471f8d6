"""`verify` passes right plans, whatever rounding does to them, and fails wrong ones."""

import itertools
import re
from functools import cache
from unittest import mock

import numpy as np
import pytest

import parcomp
from parcomp.api import verify
from parcomp.dialects import dist
from parcomp.dialects.control import LoopBuilder
from parcomp.engines import simulator
from parcomp.engines.comparison import Tolerance, distance
from parcomp.engines.inputs import complete, seeded
from parcomp.ir.function import Function
from parcomp.sharding.spec import numpy_dtype
from tests.control import programs

BATCH, WIDTH, CLASSES = 16, 32, 8
SHAPES = {"w1": (WIDTH, WIDTH), "bias": (WIDTH,), "w2": (WIDTH, CLASSES)}
PRECISIONS = {"f32": ("f32", "f32"), "mixed": ("f32", "bf16"), "bf16": ("bf16", "bf16")}
"""The type of the weights, and the type that is computed in."""
RATE = 1e-3

pytestmark = pytest.mark.filterwarnings("ignore::parcomp.ParcompWarning")


def built_step(precision, optimizer, **options):
    stored, computed = PRECISIONS[precision]
    b = parcomp.Builder()
    x, y = (b.input(parcomp.Spec((BATCH, n), "f32")) for n in (WIDTH, CLASSES))
    w1, bias, w2 = [b.input(parcomp.Spec(shape, stored)) for shape in SHAPES.values()]
    x, w1, bias, w2 = (b.to(value, computed) for value in (x, w1, bias, w2))
    logits = b.matmul(b.relu(b.add(b.matmul(x, w1), bias)), w2)
    scores = b.to(b.log_softmax(logits, dim=1), "f32")
    loss = b.reduce_mean(b.mul(scores, b.abs(y)), axes=(0, 1))
    arguments = [parcomp.Argument(name, "batch") for name in "xy"]
    arguments += [parcomp.Argument(name, "parameter") for name in SHAPES]
    module = parcomp.build(b, arguments, [loss])
    return parcomp.parallelize(module, optimizer=optimizer, learning_rate=RATE, **options)


def imported_step(precision, optimizer, donate=True, **options):
    jax = pytest.importorskip("jax")
    stored, computed = map(numpy_dtype, PRECISIONS[precision])

    def loss(params, x, y):
        p = {name: value.astype(computed) for name, value in params.items()}
        logits = jax.nn.relu(x.astype(computed) @ p["w1"] + p["bias"]) @ p["w2"]
        return (jax.nn.log_softmax(logits).astype("float32") * abs(y)).mean()

    def step(params, m, v, x, y):
        value, moves = jax.value_and_grad(loss)(params, x, y)
        if optimizer == "adam":
            m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, moves)
            v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, moves)
            moves = jax.tree.map(lambda m, v: m / (v**0.5 + 1e-8), m, v)
        params = jax.tree.map(lambda p, move: (p - RATE * move).astype(stored), params, moves)
        return params, m, v, value

    params = {name: np.zeros(shape, stored) for name, shape in SHAPES.items()}
    state = params if optimizer == "adam" else {}
    batch = [np.zeros((BATCH, n), "float32") for n in (WIDTH, CLASSES)]
    donated = (0, 1, 2) if donate else ()
    module = parcomp.from_jax(step, params, state, state, *batch, donate_argnums=donated)
    return parcomp.parallelize(module, **options)


def undonated_step(*args, **options):
    return imported_step(*args, donate=False, **options)


STEPS = {"built": built_step, "imported": imported_step, "undonated": undonated_step}


@cache
def data_parallel(source, precision, optimizer):
    return STEPS[source](precision, optimizer, devices=4, mode="data-parallel")


def collectives(program):
    ops = Function(program.lowered).walk()
    return [op for op in ops if isinstance(op, dist.DistOp) and op.communicates]


def dropped(op, operands, results):
    """Each device makes do with its own operand. The maximum of equal copies is one copy."""
    attrs = op.signature.attrs
    attrs = attrs | {"reduce": "max"} if "reduce" in attrs else attrs
    return [type(op).collect([x] * len(operands), **attrs)[rank] for rank, x in enumerate(operands)]


FAULTS = {
    "zeroed": lambda op, operands, results: [np.zeros_like(x) for x in results],
    "doubled": lambda op, operands, results: [np.asarray(x + x) for x in results],
    "dropped": dropped,
}


def planted(fault, target, spare_f64=False):
    """With `spare_f64` the fault is the engine's, and shows only in the program's own types."""

    def faulty(operands, **attrs):
        results = type(target).collect(operands, **attrs)
        if spare_f64 and results[0].dtype == np.float64:
            return results
        return FAULTS[fault](target, operands, results)

    return mock.patch.object(target, "collect", faulty)


def assert_every_fault_fails(program, **how):
    assert program.verify().ok and collectives(program)
    for op, fault in itertools.product(collectives(program), FAULTS):
        with planted(fault, op, **how):
            assert not program.verify().ok, f"{op} was {fault}"


@pytest.fixture
def quick_mismatches(monkeypatch):
    """A mismatch takes every rerun, and as many again to name an op. Hundreds would take long."""
    monkeypatch.setattr(verify, "_MOST_RERUNS", 2)
    monkeypatch.setattr(verify, "_first_difference", lambda *_: "")


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("source", STEPS)
def test_each_wrong_collective_is_a_mismatch(source, precision, optimizer, quick_mismatches):
    assert_every_fault_fails(data_parallel(source, precision, optimizer))


@pytest.mark.parametrize("source", ["built", "imported"])
def test_each_wrong_collective_of_a_random_plan_is_a_mismatch(source, quick_mismatches):
    """Some faults are harmless, as in the maximum that a softmax subtracts. In f32 they show."""
    program = STEPS[source]("f32", "sgd", devices=2, random_plan=1)
    function, rng = Function(program.reference), np.random.default_rng(0)
    inputs = [rng.normal(0, 0.3, spec.shape) for spec in function.input_specs]
    right, harmful = program.run(inputs), 0
    for op, fault in itertools.product(collectives(program), FAULTS):
        with planted(fault, op):
            pairs = zip(program.run(inputs), right)
            if not all(np.allclose(x, y, rtol=0, atol=1e-6) for x, y in pairs):
                harmful += 1
                assert not program.verify(inputs).ok, f"{op} was {fault}"
    assert harmful > 2 * len(collectives(program))


@pytest.mark.parametrize(("source", "optimizer"), [("imported", "sgd"), ("undonated", "adam")])
def test_a_fault_of_the_engine_alone_is_a_mismatch(source, optimizer, monkeypatch):
    monkeypatch.setattr(verify, "_first_difference", lambda *_: "")
    assert_every_fault_fails(data_parallel(source, "mixed", optimizer), spare_f64=True)


def test_a_lost_update_of_under_an_ulp_shows_in_the_errors_norm():
    rng, bf16 = np.random.default_rng(0), numpy_dtype("bf16")
    before = rng.uniform(1, 2, 1024).astype(bf16)
    move = rng.normal(0, 2.0**-8, 1024)
    tolerance = Tolerance((before + move).astype(bf16), before)
    tolerance.add_noise(distance((before + move * 1.01).astype(bf16), tolerance.expected))
    lost = distance(before, tolerance.expected)
    assert lost.max() <= tolerance.largest and tolerance.excess(lost)
    assert not tolerance.excess(distance((before + move * 0.99).astype(bf16), tolerance.expected))


def scale_the_gradients(monkeypatch, factor):
    """Every sum over devices but the loss's."""
    for kind in (dist.AllReduceOp, dist.ReduceScatterOp):

        def scaled(xs, collect=kind.collect, **attrs):
            return collect([x * x.dtype.type(factor) if x.ndim else x for x in xs], **attrs)

        monkeypatch.setattr(kind, "collect", staticmethod(scaled))


@pytest.mark.parametrize("source", STEPS)
def test_a_step_that_learns_nothing_is_off_by_its_whole_change(source, monkeypatch):
    scale_the_gradients(monkeypatch, 0)
    verdict = data_parallel(source, "mixed", "sgd").verify()
    assert not verdict.ok and verdict.max_error == pytest.approx(1)
    assert re.search(r'off by 1 of its change to "\S*(w1|bias)"', verdict.message)


@pytest.mark.parametrize("source", STEPS)
def test_a_collective_that_is_edited_out_of_the_text_is_a_mismatch(source, quick_mismatches):
    program = STEPS[source]("bf16", "adam", devices=4, mode="data-parallel")
    text = parcomp.to_text(program.lowered)
    matches = list(re.finditer(r"dist\.all_reduce (%\S+) .* : \((.*)\) ->", text))
    assert matches
    for match in matches:
        own = f"nn.maximum {match[1]}, {match[1]} : ({match[2]}, {match[2]}) ->"
        program.lowered = parcomp.parse(text[: match.start()] + own + text[match.end() :])
        assert not program.verify().ok, match[0]


def test_state_that_swamps_the_gradient_hides_no_fault(monkeypatch):
    program = data_parallel("built", "mixed", "momentum")
    inputs = {f"{name}.velocity": np.full(shape, 1e4) for name, shape in SHAPES.items()}
    assert program.verify(inputs).ok
    scale_the_gradients(monkeypatch, 2)
    assert not program.verify(inputs).ok


def large_weights(program, seed):
    """N(0, 1) weights saturate the softmax."""
    rng, function = np.random.default_rng(seed), Function(program.reference)
    specs = zip(function.arguments, function.input_specs)
    return {
        argument.name: rng.standard_normal(spec.shape)
        for argument, spec in specs
        if argument.name.removeprefix("params.") in SHAPES
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("precision", ["mixed", "bf16"])
@pytest.mark.parametrize("source", ["built", "imported"])
def test_right_plans_pass_with_a_saturated_softmax(source, precision, seed):
    optimizer, devices = ("sgd", "adam")[seed % 2], (4, 8, 6, 2)[seed]
    program = STEPS[source](precision, optimizer, devices=devices, random_plan=seed)
    inputs = large_weights(program, seed)
    verdict = program.verify(inputs, seed=seed)
    assert len(inputs) == len(SHAPES) and verdict.ok, verdict.message


@pytest.mark.parametrize(("engine", "framework"), [("xla", "jax"), ("torch", "torch")])
def test_a_right_bf16_plan_passes_on_other_kernels(engine, framework):
    pytest.importorskip(framework)
    program = built_step("bf16", "adam", devices=2, random_plan=0)
    verdict = program.verify(large_weights(program, 0), engine)
    assert verdict.ok, verdict.message


def summing(dtype, result_dtype):
    b = parcomp.Builder()
    total = b.reduce_sum(b.input(parcomp.Spec((64, 4), dtype)), axes=(0,))
    module = parcomp.build(b, [parcomp.Argument("x", "batch")], [b.to(total, result_dtype)])
    return parcomp.parallelize(module, devices=4, mode="data-parallel")


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_partial_sums_that_cancel_pass_with_a_caveat(dtype):
    half = np.random.default_rng(0).standard_normal((32, 4))
    x = np.concatenate([half, -np.roll(half, 5, 0)])
    x[0] += 2.0**-6 if dtype == "bf16" else 0
    verdict = summing(dtype, "bf16").verify([x])
    assert verdict.ok, verdict.message
    if dtype == "bf16":
        assert "only the run in f64 checks those" in verdict.message


def test_a_partial_sum_that_overflows_is_a_mismatch():
    x = np.repeat([[3e4] * 4, [-3e4] * 4], 32, 0)
    program = summing("f16", "f16")
    assert program.verify([x]).ok  # Its parts are f32.
    program.lowered = parcomp.parse(parcomp.to_text(program.lowered).replace("f32", "f16"))
    assert not program.verify([x]).ok


def test_a_collective_that_loses_precision_is_a_mismatch():
    program = summing("f32", "f32")
    text, narrow, wide = parcomp.to_text(program.lowered), "tensor<4xbf16>", "tensor<4xf32>"
    match = re.search(r"%\S+ = dist\.all_reduce (%\S+)", text)
    casts = (
        f"%narrow = nn.cast {match[1]} : ({wide}) -> {narrow}\n"
        f"%wide = nn.cast %narrow : ({narrow}) -> {wide}\n"
    )
    edited = text[: match.start()] + casts + text[match.start() : match.start(1)] + "%wide"
    program.lowered = parcomp.parse(edited + text[match.end() :])
    assert not program.verify().ok


def test_a_program_too_large_for_f64_says_so(monkeypatch):
    program = summing("bf16", "bf16")
    monkeypatch.setattr(simulator, "MAX_BYTES", 2 * 64 * 4 * 2)
    verdict = program.verify()
    assert verdict.ok and "too large to check in f64" in verdict.message


two_results = pytest.fixture(programs.with_op_of_two_results)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_loops_calls_and_ops_of_several_results(name, two_results, quick_mismatches):
    module = programs.PROGRAMS[name]()[0]
    program = parcomp.parallelize(module, cluster="cpu:1x2", optimizer="sgd", random_plan=1)
    verdict = program.verify()
    assert verdict.ok and "swamps" not in verdict.message
    for op in collectives(program)[-3:]:
        with planted("doubled", op):
            assert not program.verify().ok


def looped(dtype):
    """Each trip looks up rows of a table, and takes a root of what the trip before left."""
    b, loop = parcomp.Builder(), LoopBuilder()
    shapes = ((4, 4), dtype), ((3, 4), "i32"), ((5, 4), dtype)
    start, indices, table = (b.input(parcomp.Spec(*shape)) for shape in shapes)
    inner, carry = loop.b, loop.carry(start)
    rows = inner.gather(loop.invariant(table), loop.slice(indices), dims=(0,))
    root = inner.sqrt(carry, name="root")
    product = inner.matmul(root, rows, name="product")
    squashed = inner.tanh(product, name="squash")
    scan = loop.finish(b, [inner.add(root, rows)], [squashed], trips=3)
    arguments = list(map(parcomp.Argument, ("start", "indices", "table")))
    return parcomp.build(b, arguments, [scan.results[1]])


def test_seeded_inputs_respect_what_a_loop_needs():
    module = looped("f32")
    start, indices, table = complete(Function(module), {}, {}, seeded(module, 0))
    assert start.min() > 0 and table.min() > 0 and 0 < indices.max() < 5


def test_a_mismatch_in_a_loop_names_the_op_and_its_run(monkeypatch):
    pins = {"product": [[1, 2], [2, 1]], "squash": [[1, 1]]}
    program = parcomp.parallelize(looped("bf16"), cluster="cpu:1x2", pins=pins)
    assert program.verify().ok
    scale_the_gradients(monkeypatch, 2)
    assert 'differs is nn.tanh "squash", in run 1 of its 3' in program.verify().message
