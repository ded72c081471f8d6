"""The precision option, and the sums that are kept in f32."""

import numpy as np
import pytest

import parcomp
from parcomp import Argument, Objective, Spec, nn
from parcomp.dialects.control import LoopBuilder
from parcomp.ir.function import Function
from parcomp.passes.lowering.fuse_collectives import gradient_reductions
from tests.commands import MLP, SMALL, call
from tests.training.support import Mlp, X, Y, arrays_for, assert_close

MIXED = {"precision": "bf16-mixed"}


def language_model(dtype="f32"):
    """A tied embedding, a norm, a bias, a transposed weight and a table of positions."""
    b = parcomp.Builder()
    shapes = {"table": (12, 16), "scale": (16,), "w": (16, 16), "bias": (16,)}
    tokens = b.input(Spec((8, 6), "i32"))
    table, scale, w, bias = (b.input(Spec(shape, dtype)) for shape in shapes.values())
    angles = b.cos(b.mul(b.iota(dim=0, shape=(6, 16), dtype="f32"), 1001.0), name="angles")
    x = b.add(b.gather(table, tokens, dims=(0,)), b.to(angles, dtype))
    unit = b.mul(b.rms_norm(x, axes=(2,)), scale)
    hidden = b.tanh(b.add(b.matmul(unit, b.transpose(w, perm=(1, 0))), bias))
    logits = b.matmul(b.add(x, hidden, name="residual"), table, transpose_b=True, name="logits")
    scores = b.log_softmax(logits, dim=2, name="scores")
    picked = b.gather(scores, tokens, dims=(2,), batch=((0, 0), (1, 1)))
    arguments = [Argument("tokens", "batch"), *(Argument(name, "parameter") for name in shapes)]
    return parcomp.build(b, arguments, [b.neg(b.reduce_mean(picked, axes=(0, 1)))])


def dtypes_after(module, precision):
    function = Function(
        parcomp.PassManager("set-precision", precision=precision).run(module).lowered
    )
    arguments = {a.name: spec.dtype for a, spec in zip(function.arguments, function.input_specs)}
    return arguments | {op.label: op.signature.spec.dtype for op in function.ops}


@pytest.mark.parametrize("written_in", ["f32", "bf16", "f16", "f64"])
@pytest.mark.parametrize(
    "precision, weights, activations",
    [("f32", "f32", "f32"), ("bf16-mixed", "f32", "bf16"), ("bf16", "bf16", "bf16")],
)
def test_dtypes_follow_the_option_alone(written_in, precision, weights, activations):
    dtypes = dtypes_after(language_model(written_in), precision)
    assert {dtypes[name] for name in ("table", "scale", "w", "bias")} == {weights}
    assert dtypes["residual"] == dtypes["logits"] == activations
    assert dtypes["angles"] == dtypes["scores"] == "f32"


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16"])
def test_loss_and_gradients_are_those_of_torch_up_to_rounding(precision):
    torch = pytest.importorskip("torch")
    module = language_model()
    arrays = arrays_for(module)
    tokens = torch.tensor(arrays[0]).long()
    table, scale, w, bias = weights = [torch.tensor(x, requires_grad=True) for x in arrays[1:]]
    x = table[tokens] + torch.cos(torch.arange(6.0)[:, None] * 1001)
    hidden = torch.tanh(torch.rms_norm(x, (16,), scale, 1e-5) @ w.T + bias)
    loss = torch.nn.functional.cross_entropy(((x + hidden) @ table.T).mT, tokens)
    loss.backward()
    program = parcomp.parallelize(module, devices=4, objectives=Objective(), precision=precision)
    for ours, theirs in zip(program.run(arrays), [loss, *(w.grad for w in weights)], strict=True):
        assert_close(ours.astype(np.float32), theirs.detach(), 0.04)


PLANS = [
    {"mode": "data-parallel"},
    {"mode": "data-parallel", "cost_model": "time"},
    {"cost_model": "time", "pins": {"tokens": (4, 1), "table": (4, 1), "w": (4, 1)}},
    {"mode": "auto"},
]


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_every_gradient_is_reduced_in_f32(plan):
    program = parcomp.parallelize(language_model(), devices=4, optimizer="adamw", **MIXED, **plan)
    reductions = gradient_reductions(Function(program.lowered))
    assert {op.signature.spec.dtype for op in reductions} <= {"f32"}
    if plan.get("mode") == "data-parallel":
        moves = [op for op in Function(program.lowered).ops if "reduce" in op.signature.attrs]
        assert {op.signature.spec.dtype for op in moves} == {"f32"}
    assert program.verify().ok


def test_sharded_weights_are_cast_once_and_gathered_in_bf16():
    b = parcomp.Builder()
    x, names = b.input(Spec((8192, 4096), "f32")), [f"w{i}" for i in range(8)]
    for _ in names:
        x = b.tanh(b.matmul(x, b.input(Spec((4096, 4096), "f32"))))
    arguments = [Argument("x", "batch"), *(Argument(name, "parameter") for name in names)]
    module = parcomp.build(b, arguments, [b.l2_loss(x)])
    pins = {f"matmul_{i}": [[8, 1], [1, 1]] for i in range(8)}
    options = {"cluster": "a100:1x8", "optimizer": "adamw", "pins": pins, "memory_limit": "430MiB"}
    ops = Function(parcomp.parallelize(module, **options, **MIXED).lowered).ops
    casts = [op.label for op in ops if op.name == "nn.cast" and op.label.startswith("w")]
    assert sorted(casts) == [f"{name}$bf16" for name in names]
    assert {op.signature.spec.dtype for op in ops if op.name == "dist.all_gather"} == {"bf16"}
    assert {op.signature.spec.dtype for op in ops if op.name == "dist.reduce_scatter"} == {"f32"}
    assert {op.signature.operands[0].dtype for op in ops if op.name == "nn.dot"} == {"bf16"}


USES = {
    "product": lambda b, w, rows: b.matmul(rows, w),
    "bias": lambda b, w, rows: b.add(b.matmul(rows, b.full((1, 1), 0, "f32")), w),
    "embedding": lambda b, w, rows: b.gather(
        w, b.shaped(b.to(b.sub(rows, 1), "i32"), (4,)), dims=(0,)
    ),
    "convolution": lambda b, w, rows: b.shaped(
        b.conv2d(b.shaped(rows, (4, 1, 1, 1)), b.shaped(w, (1, 1, 1, 1))), (4, 1)
    ),
}


@pytest.mark.parametrize("engine", ["numpy", "xla", "torch"])
def test_no_part_of_a_gradient_is_rounded_to_bf16(engine):
    """One device's rows add up to 257, which bf16 lacks, and the other's to -256."""
    b = parcomp.Builder()
    rows, slopes = b.input(Spec((4, 1), "f32")), b.input(Spec((4, 1), "f32"))
    used = [use(b, b.input(Spec((1, 1), "f32")), rows) for use in USES.values()]
    loss = b.reduce_sum(
        b.dot(b.concat(*used, dim=1), slopes, batch=((0, 0),), dtype="f32"), axes=(0, 1, 2)
    )
    arguments = [Argument("rows", "batch"), Argument("slopes", "batch")]
    module = parcomp.build(b, arguments + [Argument(name, "parameter") for name in USES], [loss])
    options = {"devices": 2, "mode": "data-parallel", "objectives": Objective()}
    arrays = [np.ones((4, 1)), np.array([[256.0], [1], [-256], [0]]), *np.ones((len(USES), 1, 1))]
    _, *gradients = parcomp.parallelize(module, **options, **MIXED).run(arrays, engine)
    assert dict(zip(USES, map(np.ndarray.item, gradients))) == dict.fromkeys(USES, 1)


@pytest.mark.parametrize("seed", range(6))
def test_any_plan_matches_one_device_at_the_same_precision(seed):
    precision = ("bf16-mixed", "bf16")[seed % 2]
    model = ("classic", "time")[seed % 3 == 0]
    options = {"devices": 4, "random_plan": seed, "cost_model": model, "precision": precision}
    program = parcomp.parallelize(language_model(), objectives=Objective(), **options)
    assert "bf16" in parcomp.to_text(program.reference)
    assert program.verify().ok


def test_the_least_f32_of_a_mask_stays_finite():
    b = parcomp.Builder()
    x, w = b.input(Spec((2, 2), "f32")), b.input(Spec((2, 2), "f32"))
    masked = b.add(b.matmul(x, w), b.neg(b.full((2, 2), np.finfo(np.float32).max, "f32")))
    y = b.matmul(b.softmax(masked, dim=1), w)
    module = parcomp.build(b, [Argument("x"), Argument("w", "parameter")], [y])
    (result,) = parcomp.parallelize(module, devices=1, **MIXED).run([np.eye(2), np.eye(2)])
    assert result.dtype == np.float32 and (result == 0.5).all()


FINE_VALUES = {
    "positions times frequencies": lambda m, p: (p[:, None].float() @ m.fixed[:1]).cos(),
    "a product of constants": lambda m, p: (m.fixed.T[:, :2] @ m.fixed[:2] * 999).cos(),
    "a noise schedule": lambda m, p: (1 - m.fixed[p % 4]).rsqrt(),
    "a moving average": lambda m, p: m.fixed.copy_(m.fixed + m.fc(p.cos().diag()).detach() / 999),
}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16"])
@pytest.mark.parametrize("name", FINE_VALUES)
def test_values_that_bf16_would_destroy_stay_in_f32(name, precision):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(4, 4)
            self.register_buffer("fixed", torch.linspace(0.9999, 0.9, 16).view(4, 4))

        def forward(self, p):
            return self.fc(FINE_VALUES[name](self, p))

    torch.manual_seed(0)
    model, p = Model(), torch.arange(4) * 2001
    program = parcomp.parallelize(parcomp.from_torch(model, (p,)), devices=1, precision=precision)
    result, *buffers = program.run({"p": p.numpy()})
    assert_close(result, model(p).detach(), 0.02)
    for buffer in buffers:
        np.testing.assert_allclose(buffer, model.fixed, atol=2e-5)


def test_the_front_end_trains_and_keeps_running_statistics():
    class Normed(Mlp):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm(16)

        def forward(self, x):
            return self.fc2(self.norm(self.fc1(x)))

    steps = [
        nn.parallelize(Normed().loss, X, Y, devices=2, optimizer="sgd", precision=precision)
        for precision in (None, "bf16-mixed")
    ]
    plain, mixed = ([step(X, Y) for _ in range(3)] for step in steps)
    assert plain != mixed
    assert_close(mixed, plain, 0.02)
    for name, state in steps[0].state.items():
        np.testing.assert_allclose(steps[1].state[name].numpy(), state.numpy(), atol=0.01)
    with pytest.raises(parcomp.ParcompError, match="precision bf16 holds weights in bf16"):
        nn.parallelize(Mlp().loss, X, Y, devices=2, optimizer="sgd", precision="bf16")


def test_a_whole_step_refuses_the_option(tmp_path):
    step = tmp_path / "step.mlir"
    step.write_text(call(f"parcomp-opt {MLP} --train").out)
    assert "precision bf16 is for steps" in call(f"parcomp plan {step} --precision bf16").error
    step.write_text(SMALL.replace("parameter", "data"))
    assert "needs to know the weights" in call(f"parcomp plan {step} --precision f32").error
    assert "use one of f32" in call(f"parcomp plan {MLP} --precision fp8").error


@pytest.mark.parametrize("model", ["classic", "time"])
def test_a_plan_file_keeps_the_precision(model, tmp_path):
    module, path = language_model(), tmp_path / "plan.json"
    options = {"devices": 2, "train": True, "cost_model": model}
    made = parcomp.parallelize(module, **options, **MIXED)
    made.plan.save(path)
    again = parcomp.parallelize(module, train=True, plan=path)
    assert [op.signature for op in Function(again.lowered).ops] == [
        op.signature for op in Function(made.lowered).ops
    ]
    parcomp.parallelize(module, **options).plan.save(path)
    with pytest.raises(parcomp.ParcompError, match="made with the model's own dtypes"):
        parcomp.parallelize(module, train=True, plan=path, **MIXED)


def test_a_loop_is_unrolled_for_the_option():
    b, loop = parcomp.Builder(), LoopBuilder()
    x, w = b.input(Spec((8, 4), "f32")), b.input(Spec((3, 4, 4), "f32"))
    hidden = loop.b.tanh(loop.b.matmul(loop.carry(x), loop.slice(w)))
    loss = b.l2_loss(loop.finish(b, [hidden], [], trips=3).result)
    module = parcomp.build(b, [Argument("x", "batch"), Argument("w", "parameter")], [loss])
    options = {"devices": 2, "objectives": Objective()}
    plain, mixed = (
        parcomp.parallelize(module, **options, precision=precision).run(arrays_for(module))[1]
        for precision in (None, "bf16-mixed")
    )
    assert (plain != mixed).any()
    assert_close(mixed, plain, 0.04)


def test_jax_refuses_the_option():
    jit = pytest.importorskip("parcomp.jax")
    with pytest.raises(parcomp.ParcompError, match="precision"):
        jit.parallelize(lambda x: x, **MIXED)


def test_a_printed_step_is_planned_as_it_stands(tmp_path):
    model, step = tmp_path / "model.mlir", tmp_path / "step.mlir"
    module = language_model()
    Function(module).set("parcomp.options", {"optimizer": "adamw"} | MIXED)
    model.write_text(parcomp.to_text(module))
    step.write_text(call(f"parcomp-opt {model} --train").out)
    assert "w.m" in step.read_text() and "bf16" in step.read_text()
    plans = [call(f"parcomp plan {path} --cluster a100:1x2 --json").json for path in (model, step)]
    assert plans[0]["cost"] == plans[1]["cost"]


F16_SUMS = {
    "matmul": (lambda b, x, y: b.matmul(x, y, name="sum"), [[1, 2], [2, 1]]),
    "reduction": (lambda b, x, y: b.reduce_sum(b.mul(y, 256), axes=(0,), name="sum"), [[2, 1]]),
    "convolution": (
        lambda b, x, y: b.conv2d(*(b.shaped(z, (1, 4, 1, 1)) for z in (x, y)), name="sum"),
        [[1, 2, 1, 1], [1, 2, 1, 1]],
    ),
}


@pytest.mark.parametrize(
    "name, engine",
    [*((name, "numpy") for name in F16_SUMS), ("matmul", "xla"), ("matmul", "torch")],
)
def test_the_parts_of_an_f16_sum_do_not_overflow(name, engine):
    b, (build, strategy) = parcomp.Builder(), F16_SUMS[name]
    total = build(b, b.input(Spec((1, 4), "f16")), b.input(Spec((4, 1), "f16")))
    module = parcomp.build(b, [Argument("x"), Argument("y")], [total])
    program = parcomp.parallelize(module, devices=2, pins={"sum": strategy})
    y = np.array([[200], [200.25], [-200], [-200]])
    (result,) = program.run([np.full((1, 4), 256.0), y], engine)
    assert result.dtype == np.float16 and result.item() == 64


def test_an_f16_sum_is_priced_as_the_f32_that_it_sends():
    def plan(dtype):
        b = parcomp.Builder()
        y = b.matmul(b.input(Spec((512, 8), dtype)), b.input(Spec((8, 512), dtype)), name="sum")
        module = parcomp.build(b, [Argument("x"), Argument("y")], [y])
        return parcomp.parallelize(module, cluster="a100:1x4", pins={"sum": [[1, 4], [4, 1]]}).plan

    half, single, brain = map(plan, ("f16", "f32", "bf16"))
    assert half.bytes_sent == single.bytes_sent == 2 * brain.bytes_sent
    assert half.step_seconds == pytest.approx(single.step_seconds, rel=0.01)
    assert half.step_seconds > 1.1 * brain.step_seconds
