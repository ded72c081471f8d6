"""Training under f16-mixed, against PyTorch's autocast and GradScaler."""

import copy

import numpy as np
import pytest

import parcomp
from parcomp import Argument, Objective, Spec, checkpoint, nn
from parcomp.dialects.nn.attention import attend
from parcomp.ir.function import Function
from parcomp.ir.memory_record import Rewrites
from parcomp.passes.memory.rewrites import split_in_time
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import dtype_of
from tests.commands import MLP, call
from tests.memory.test_folding import layers_of, placed, residual_network  # noqa: F401
from tests.search.test_timed import slow
from tests.torch.ranks import torchrun
from tests.training.support import Mlp, X, Y, arrays_for, assert_close
from tests.training.test_precision import dtypes_after, language_model

torch = pytest.importorskip("torch")

F16 = {"precision": "f16-mixed"}
SCALE, GOOD_STEPS = "optimizer.loss_scale", "optimizer.good_steps"
FAINT, OVERFLOWING = 1e-6, 1e3
"""Weights of the loss. Unscaled, all f16 gradients of the first would be zero."""
WEIGHTS = [FAINT, OVERFLOWING, FAINT, FAINT, FAINT]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))
        self.head = torch.nn.Linear(8, 32)

    def forward(self, x, y, weight):
        for layer in self.layers:
            x = layer(x).tanh()
        return (self.head(x).float() - y).abs().sub(3).pow(2).mean() * weight


def batches():
    torch.manual_seed(1)
    return [(torch.randn(8, 6, 8), torch.rand(8, 6, 32) + 2, torch.tensor(w)) for w in WEIGHTS]


def stepped(program, state, inputs, engine="numpy"):
    """The loss, and `state` with the next value of each argument that the step updates."""
    function, results = Function(program.lowered), program.run(state | inputs, engine)
    ends = zip(function.results[1:], results[1:])
    return results[0], {function.arguments[end.updates].name: value for end, value in ends}


OPTIMIZERS = {
    "sgd": (parcomp.SGD(1e4), lambda weights: torch.optim.SGD(weights, 1e4)),
    "momentum, clipped": (
        parcomp.Momentum(1e5, clip_norm=1e-7),
        lambda weights: torch.optim.SGD(weights, 1e5, momentum=0.9),
    ),
    "adamw": (
        parcomp.AdamW(0.01, epsilon=1e-7),
        lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-7),
    ),
}
TIMED = {"cluster": slow(2)}
CASES = [
    ("sgd", "numpy", {"devices": 3, "cost_model": "classic", "mode": "data-parallel"}),
    ("adamw", "numpy", {"devices": 4, "cost_model": "classic", "random_plan": 1}),
    ("momentum, clipped", "numpy", {"devices": 4, "random_plan": 2}),
    ("adamw", "numpy", TIMED | {"micro_batches": 3, "recompute": "full"}),
    ("momentum, clipped", "numpy", TIMED | {"stages": 2, "schedule": "zero-bubble"}),
    ("adamw", "xla", {"devices": 2, "random_plan": 3, "micro_batches": 2}),
    ("adamw", "torch", TIMED | {"stages": 2, "micro_batches": 2}),
]


@pytest.mark.parametrize("name, engine, options", CASES)
def test_steps_with_an_overflow_are_those_of_autocast_and_gradscaler(name, engine, options):
    (ours, make), model, steps = OPTIMIZERS[name], Network(), batches()
    module = parcomp.from_torch(copy.deepcopy(model), steps[0])
    program = parcomp.parallelize(module, optimizer=ours, **options, **F16)
    optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cpu")
    first = {name: weight.detach().numpy().copy() for name, weight in model.named_parameters()}
    state, scales = {}, []
    for number, batch in enumerate(steps):
        if number == 2:
            state[GOOD_STEPS] = np.int32(1998)
            scaler.load_state_dict(scaler.state_dict() | {"_growth_tracker": 1998})
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            expected = model(*batch)
        scaler.scale(expected).backward()
        if ours.clip_norm:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), ours.clip_norm)
        scaler.step(optimizer)
        scaler.update()

        inputs = dict(zip(("x", "y", "weight"), (x.numpy() for x in batch)))
        # Other engines are slow to start, so they take just the overflow and the step after it.
        before, runner = state, engine if number in (1, 2) else "numpy"
        loss, state = stepped(program, state, inputs, runner)
        assert_close(loss, expected.detach(), 2e-3)
        assert state[SCALE] == scaler.get_scale()
        assert state[GOOD_STEPS] == scaler.state_dict()["_growth_tracker"]
        for key, weight in model.named_parameters():
            assert_close(state[key] - first[key], weight.detach().numpy() - first[key], 0.01)
        if WEIGHTS[number] == OVERFLOWING:
            for key in state.keys() - {SCALE, GOOD_STEPS}:
                np.testing.assert_array_equal(state[key], before[key])
        scales.append(state[SCALE])
    assert scales == [2**16, 2**15, 2**15, 2**16, 2**16]


def test_gradients_that_are_returned_are_not_scaled():
    model, (x, y, _) = Network(), batches()[0]
    module = parcomp.from_torch(copy.deepcopy(model), (x, y, torch.tensor(1.0)))
    program = parcomp.parallelize(module, devices=2, objectives=Objective(), **F16)
    assert "state" not in {argument.role for argument in Function(program.lowered).arguments}
    with torch.autocast("cpu", torch.float16):
        model(x, y, 1.0).backward()
    inputs = {"x": x.numpy(), "y": y.numpy()}
    for ours, weight in zip(program.run(inputs | {"weight": 1.0})[1:], model.parameters()):
        assert_close(ours, weight.grad, 0.01)
    assert not np.any(program.run(inputs | {"weight": FAINT})[1])


def test_the_loss_runs_in_parts_of_micro_batches():
    options = {"devices": 2, "optimizer": "adam", "cost_model": "time"} | F16
    module = parcomp.from_torch(Network(), batches()[0])
    step = parcomp.parallelize(module, stop_after="infer-batch", **options).lowered
    parted = split_in_time(Function(step), micro_batches=2, loss_parts=3).module
    programs = [
        parcomp.parallelize(parted, devices=2, cost_model="time"),
        parcomp.parallelize(module, **options),
    ]
    assert Rewrites.of(Function(programs[0].lowered)).loss_parts == 3
    for batch in batches()[:2]:
        inputs = dict(zip(("x", "y", "weight"), (x.numpy() for x in batch)))
        for found, expected in zip(*(program.run(inputs) for program in programs), strict=True):
            assert_close(found, expected, 0.01)


@pytest.mark.parametrize("stages", [1, 2])
def test_equal_layers_fold(stages, placed):  # noqa: F811
    module = residual_network([128] * 9, seed=1)
    assert len(layers_of(module, **F16)) == 9
    options = {"cluster": slow(2, 2), "optimizer": "adam", "micro_batches": stages}
    program = parcomp.parallelize(module, stages=stages, **options, **F16)
    folded_seconds, _, seconds, _ = placed[-1]
    assert folded_seconds == pytest.approx(seconds, rel=0.02 if stages == 1 else 0.1)
    assert program.verify().ok


def test_a_plan_tells_scaled_gradients_from_buffers():
    options = {"cluster": slow(2), "mode": "data-parallel", "optimizer": "adam"}
    plan = parcomp.parallelize(residual_network([128] * 2), **options, **F16).plan
    assert "weights, gradients and optimizer state replicated" in plan.summary


def test_each_objective_has_its_own_scale():
    def losses(x, y):
        return first.loss(x, y), second.loss(x, y) * 1e6

    first, second = Mlp(), Mlp()
    names = [a.name for a in Function(nn.trace(losses, X, Y)).arguments if a.role == "parameter"]
    objectives = [Objective(0, names[:4], "sgd"), Objective(1, names[4:], "sgd")]
    step = nn.parallelize(losses, X, Y, devices=2, objectives=objectives, **F16)
    step(X, Y)
    scales = [step.state[name].numpy() for name in (SCALE, "optimizer1.loss_scale")]
    assert scales == [2**16, 2**15]


def test_an_optimizer_that_passes_slots_on_is_skipped_too():
    class Delayed(parcomp.SGD):
        slots = ("last", "copy", "older")

        def update(self, b, weight, grad, last, _, older):
            return b.sub(weight, older), grad, grad, last

    step = nn.parallelize(Mlp().loss, X, Y, devices=2, optimizer=Delayed(), **F16)
    states = []
    for targets in (Y / 9, Y / 8, Y / 7, Y * 1e6):
        step(X, targets)
        states.append({name: x.numpy() for name, x in step.state.items() if "fc2.weight" in name})
    assert len(states[-1]) == 4 and all(x.any() for x in states[-1].values())
    np.testing.assert_equal(states[-1], states[-2])


def test_cotangents_are_scaled_for_an_optimizer():
    module = nn.trace(Mlp(), X)
    options = {"devices": 2, "objectives": Objective(None, optimizer=parcomp.SGD(1e8))}
    arrays = [*arrays_for(module), Y * 1e-9]
    plain, mixed = (
        parcomp.parallelize(module, **options, **more).run(arrays) for more in ({}, F16)
    )
    for found, expected, before in zip(mixed[-4:], plain[-4:], arrays[1:5]):
        assert_close(found - before, expected - before, 0.01)


def test_the_scale_does_not_grow_to_infinity():
    program = parcomp.parallelize(parcomp.from_torch(Network(), batches()[0]), train=True, **F16)
    inputs = {"x": np.ones((8, 6, 8)), "y": np.ones((8, 6, 32)), "weight": 0.0}
    _, state = stepped(program, {SCALE: 2.0**127, GOOD_STEPS: 1999}, inputs)
    assert (state[SCALE], state[GOOD_STEPS]) == (2.0**127, 0)


def test_training_resumes_from_a_plan_file_and_a_checkpoint(tmp_path):
    module, plan = parcomp.from_torch(Network(), batches()[0]), tmp_path / "plan.json"
    program = parcomp.parallelize(module, devices=2, optimizer="adam", **F16)
    steps = [dict(zip(("x", "y", "weight"), (x.numpy() for x in batch))) for batch in batches()]
    _, state = stepped(program, {}, steps[1])
    program.plan.save(plan)
    whole = {
        name: checkpoint.Sharded(Spec(x.shape, dtype_of(x)), Layout.whole(x.ndim), {0: x})
        for name, x in state.items()
    }
    checkpoint.save(tmp_path / "run", whole)
    read = {name: checkpoint.Checkpoint(tmp_path / "run").read(name) for name in state}
    _, found = stepped(parcomp.parallelize(module, plan=plan), read, steps[2])
    np.testing.assert_equal(found, stepped(program, state, steps[2])[1])
    assert (found[SCALE], found["optimizer.step"]) == (2**15, 1)


def test_an_emitted_script_starts_at_the_first_scale(tmp_path):
    program = parcomp.parallelize(parcomp.load(MLP), devices=1, train=True, **F16)
    (tmp_path / "program.py").write_text(program.emit("torch"))
    torchrun(1, tmp_path / "program.py", "--outputs", tmp_path / "out.pt")
    function = Function(program.lowered)
    names = [function.arguments[result.updates].name for result in function.results[1:]]
    assert dict(zip(names, torch.load(tmp_path / "out.pt")[1:]))[SCALE].item() in (2**16, 2**15)


@pytest.mark.parametrize("seed", range(4))
def test_verify_checks_a_step_that_is_taken(seed):
    options = {"devices": 4, "random_plan": seed, "cost_model": ("classic", "time")[seed % 2]}
    program = parcomp.parallelize(language_model(), optimizer="adamw", **options, **F16)
    verdict, skipped = program.verify(), program.verify({SCALE: 2.0**40})
    assert verdict.ok and "skipped" not in verdict.message
    assert skipped.ok and f"give a lower {SCALE}" in skipped.message


@pytest.mark.parametrize("written_in", ["f32", "bf16", "f64"])
def test_dtypes_are_those_of_bf16_mixed_with_f16(written_in):
    half, brain = (dtypes_after(language_model(written_in), p) for p in ("f16-mixed", "bf16-mixed"))
    assert half == {k.replace("bf16", "f16"): v.replace("bf16", "f16") for k, v in brain.items()}


def _mask(b):
    return b.full((4, 4), np.triu(np.full((4, 4), np.finfo(np.float32).min)), "f32")


OUT_OF_RANGE = {
    "squares": lambda b, x: b.mul(x, b.rsqrt(b.reduce_mean(b.mul(x, x), axes=(0,)))),
    "an exponential": lambda b, x: b.div(b.exp(b.div(x, 20)), b.exp(b.div(x, 21))),
    "a large factor": lambda b, x: b.div(b.mul(x, 1e6), 1e7),
    "an epsilon": lambda b, x: b.div(b.sub(x, x), b.maximum(b.sub(x, x), 1e-12)),
    "a mask": lambda b, x: b.softmax(b.add(b.mul(x, 0), b.mul(_mask(b), 0.5)), dim=1),
    "a bias of attention": lambda b, x: attend(b, x, x, x, scale=0.0, biases=[_mask(b)]),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_values_that_f16_cannot_hold_stay_in_f32(name):
    b = parcomp.Builder()
    x, w = b.input(Spec((4, 4), "f32")), b.input(Spec((4, 4), "f32"))
    y = b.matmul(OUT_OF_RANGE[name](b, b.matmul(x, w)), w)
    module = parcomp.build(b, [Argument("x"), Argument("w", "parameter")], [y])
    arrays = [np.arange(300.0, 316).reshape(4, 4), np.eye(4)]
    plain, mixed = (
        parcomp.parallelize(module, devices=1, **more).run(arrays) for more in ({}, F16)
    )
    assert_close(mixed[0], plain[0], 0.01)


def test_other_spellings_and_misuse():
    for word in ("fp16-mixed", "16-mixed", "F16_MIXED"):
        assert parcomp.Options(precision=word).precision == "f16-mixed"
    for word in ("f16", "fp16"):
        assert "use f16-mixed" in call(f"parcomp plan {MLP} --precision {word}").error
    unscaled = call(f"parcomp-opt {MLP} -p autodiff,apply-optimizer --precision f16-mixed")
    assert "needs a scaled loss" in unscaled.error
