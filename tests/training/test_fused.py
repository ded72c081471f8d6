"""Norms, softmaxes, activations and attention stay whole, each with an op for its gradient."""

import json

import numpy as np
import pytest

import parcomp
from parcomp import Argument, Objective, Spec
from parcomp.ir.function import Function, Result

SHAPE = (4, 6, 10)
OPS = {
    "layer_norm": ({"axes": (2,)}, lambda F, x: F.layer_norm(x, SHAPE[2:], eps=1e-5)),
    "rms_norm": ({"axes": (2,)}, lambda F, x: F.rms_norm(x, SHAPE[2:], eps=1e-5)),
    "softmax": ({"dim": 2}, lambda F, x: x.softmax(2)),
    "log_softmax": ({"dim": 2}, lambda F, x: x.log_softmax(2)),
    "gelu": ({}, lambda F, x: F.gelu(x)),
    "relu": ({}, lambda F, x: x.relu()),
    "tanh": ({}, lambda F, x: x.tanh()),
    "sigmoid": ({}, lambda F, x: x.sigmoid()),
    "attention": ({"scale": 0.5}, lambda F, x: (x @ x.mT * 0.5).softmax(-1) @ x),
}
REDUCING = list(OPS)[:4]
VJP = Objective(loss=None, wrt=("x",))


def module_of(name, dtype="f64", shape=SHAPE):
    b = parcomp.Builder()
    x = b.input(Spec(shape, dtype))
    operands = [x, x, x] if name == "attention" else [x]
    y = getattr(b, name)(*operands, name="op", **OPS[name][0])
    return parcomp.build(b, [Argument("x")], [y])


def kinds(module):
    return [op.name.partition(".")[2] for op in Function(module).ops]


def by_torch(name, x, g):
    torch = pytest.importorskip("torch")
    x = torch.tensor(x, requires_grad=True)
    y = OPS[name][1](torch.nn.functional, x)
    return x, y, torch.autograd.grad(y, x, torch.tensor(g), create_graph=True)[0]


@pytest.mark.parametrize("model", ["time", "classic"])
@pytest.mark.parametrize("name", REDUCING)
def test_an_op_is_decomposed_only_where_its_reduced_dim_is_split(name, model):
    x, g = np.random.default_rng(0).standard_normal((2, *SHAPE))
    _, *expected = by_torch(name, x, g)
    for counts in ([4, 1, 1], [2, 1, 2], [1, 1, 4]):
        options = {"devices": 4, "cost_model": model, "pins": {"op": [counts]}}
        program = parcomp.parallelize(module_of(name), objectives=VJP, **options)
        assert program.plan.strategies["op"] == [counts]
        assert (name in kinds(program.lowered)) == (counts[2] == 1)
        for result, wanted in zip(program.run([x, g]), expected, strict=True):
            np.testing.assert_allclose(result, wanted.detach(), atol=1e-12)


@pytest.mark.parametrize("name", REDUCING)
def test_a_split_op_is_priced_as_its_steps(name):
    """A pin on a step has the op decomposed first, so the search prices each step by itself."""
    module, split = module_of(name, "f32", (64, 512, 1024)), [1, 1, 4]
    step = {"layer_norm": "op$0", "rms_norm": "op$1"}.get(name, "op$0")
    whole = parcomp.parallelize(module, cluster="a100:1x4", pins={"x": split, "op": [split]}).plan
    pins = {"x": split, step: [split]}
    opened = parcomp.parallelize(module, cluster="a100:1x4", pins=pins).plan
    assert step in opened.strategies and step not in whole.strategies
    assert {collective.kind for collective in whole.collectives} == {"all_reduce"}
    assert whole.step_seconds == pytest.approx(opened.step_seconds, rel=0.02)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_gradient_of_a_norm_reads_only_its_operand(name):
    program = parcomp.parallelize(module_of(name, "bf16"), devices=1, objectives=VJP)
    function = Function(program.lowered)
    _, gradient = function.ops
    assert gradient.name == f"nn.{name}_gradient"
    assert set(gradient.inputs) == set(function.inputs)


def test_attention_has_one_backward_op():
    program = parcomp.parallelize(module_of("attention"), devices=2, objectives=VJP)
    attention = [kind for kind in kinds(program.lowered) if "attention" in kind]
    assert attention == ["attention_forward", "attention_backward"]


@pytest.mark.parametrize("name", OPS)
def test_second_derivatives(name):
    torch = pytest.importorskip("torch")
    x, g, h = np.random.default_rng(0).standard_normal((3, *SHAPE))
    first = parcomp.parallelize(module_of(name), devices=1, objectives=VJP).reference
    function = Function(first)
    function.annotate([Argument("x"), Argument("g")], [Result(), Result()])
    program = parcomp.parallelize(first, devices=2, objectives=Objective(None, wrt=("x",)))
    leaf, y, gradient = by_torch(name, x, g)
    total = (y * torch.tensor(g)).sum() + (gradient * torch.tensor(h)).sum()
    expected = torch.autograd.grad(total, leaf)[0]
    np.testing.assert_allclose(program.run([x, g, g, h])[-1], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "step", "strategy"),
    [
        ("layer_norm", "op$0", [[1, 2, 1]]),
        ("tanh", "op$grad$0", [[1, 2, 1]] * 2),
        ("attention", "op$grad$1", [[2, 1, 1]] * 4),
    ],
)
def test_a_pin_on_a_step_of_release_1_is_honoured_and_saved(name, step, strategy, tmp_path):
    options, path = {"cluster": "a100:1x2", "objectives": VJP}, tmp_path / "plan.json"
    program = parcomp.parallelize(module_of(name), pins={step: strategy}, **options)
    assert program.plan.strategies[step] == strategy
    assert "op" in program.plan.strategies and program.plan.explain("op")
    assert program.verify().ok
    program.plan.save(path)
    assert json.loads(path.read_text())["version"] == 2
    loaded = parcomp.parallelize(module_of(name), plan=path, **options)
    assert loaded.plan.strategies == program.plan.strategies
