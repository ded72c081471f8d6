import numpy as np
import pytest

import parcomp
from parcomp import Argument, Objective, ParcompError, Spec, register_op
from parcomp.ir.builder import KINDS

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 12, 10), np.float32)


@pytest.fixture(autouse=True)
def forget_ops():
    before = set(KINDS)
    yield
    for name in set(KINDS) - before:
        del KINDS[name]


def distance(x, y, *, scale: float = 1.0):
    return scale * np.exp(x - y).sum(-1)


def distance_from_ops(b, x, y, *, scale):
    return b.mul(b.reduce_sum(b.exp(b.sub(x, y)), axes=[1]), scale)


def distance_gradient(b, grad, result, x, y, *, scale):
    slope = b.mul(b.exp(b.sub(x, y)), b.reshape(b.mul(grad, scale), shape=[12, 1]))
    return slope, b.neg(slope)


def applied(name, *arrays, **attrs):
    b = parcomp.Builder()
    inputs = [b.input(Spec(array.shape, "f32")) for array in arrays]
    result = getattr(b, name)(*inputs, name="op", **attrs)
    return parcomp.build(b, [Argument(name) for name in "xyz"[: len(arrays)]], [result])


@pytest.mark.parametrize("cost_model", ["classic", "time"])
@pytest.mark.parametrize("seed", [None, *range(8)])
def test_an_op_gives_its_numpy_result_under_any_plan(seed, cost_model):
    """Padding would add exp(0) to the sum, so an uneven split of 10 must never be taken."""
    register_op("distance", "...k, ...k -> ...", distance)
    module = parcomp.parse(parcomp.to_text(applied("distance", X, Y, scale=0.5)))
    program = parcomp.parallelize(module, devices=12, random_plan=seed, cost_model=cost_model)
    np.testing.assert_allclose(program.run([X, Y])[0], distance(X, Y, scale=0.5), rtol=1e-5)


def test_a_letter_that_the_result_lacks_is_reduced():
    register_op("spread", "ik -> i", lambda x: np.abs(x).max(1), reduce="max")
    program = parcomp.parallelize(applied("spread", X), devices=2, pins={"op": [[1, 2]]})
    assert [collective.kind for collective in program.plan.collectives] == ["all_reduce"]
    np.testing.assert_array_equal(program.run([X])[0], np.abs(X).max(1))


def test_a_capital_is_never_split():
    register_op("inverse", "...NN -> ...NN", np.linalg.inv)
    module = applied("inverse", np.empty((4, 8, 8)))
    program = parcomp.parallelize(module, devices=4)
    assert program.plan.strategies["op"] == [[4, 1, 1]] and program.verify().ok
    with pytest.raises(ParcompError, match="cannot split dim 1 of operand 0"):
        parcomp.parallelize(module, devices=4, pins={"op": [[1, 2, 2]]})


def test_verify_catches_a_rule_that_is_untrue():
    register_op("running", "ik -> ik", lambda x: x.cumsum(1))
    verdict = parcomp.parallelize(applied("running", X), devices=2, pins={"op": [[1, 2]]}).verify()
    assert not verdict.ok and 'nn.running "op"' in verdict.message


@pytest.mark.parametrize("how", [{"gradient": distance_gradient}, {"decompose": distance_from_ops}])
def test_gradients(how):
    register_op("distance", "ik, ik -> i", distance, **how)
    options = {"objectives": Objective(None, ("x", "y")), "pins": {"op": [[2, 2], [2, 2]]}}
    program = parcomp.parallelize(applied("distance", X, Y, scale=2), devices=4, **options)
    _, dx, dy = program.run([X, Y, np.ones(12)])
    np.testing.assert_allclose([dx, -dy], [2 * np.exp(X - Y)] * 2, rtol=1e-5)


@pytest.mark.parametrize("target", ["stablehlo", "torch"])
def test_engines_run_the_decomposition_or_ask_for_one(target):
    register_op("distance", "ik, ik -> i", distance)
    with pytest.raises(ParcompError, match=r"nn\.distance.*decompos"):
        parcomp.parallelize(applied("distance", X, Y), devices=2).emit(target)
    both = {"gradient": distance_gradient, "decompose": distance_from_ops}
    register_op("distance", "ik, ik -> i", distance, **both)
    assert "exp" in parcomp.parallelize(applied("distance", X, Y), devices=2).emit(target)


def test_a_custom_call_of_jax_finds_the_op():
    import jax

    register_op("distance", "ik, ik -> i", distance)
    call = jax.ffi.ffi_call("distance", jax.ShapeDtypeStruct((12,), np.float32))
    module = parcomp.from_jax(lambda x, y: call(x, y, scale=np.float32(0.5)), X, Y)
    (found,) = parcomp.parallelize(module, devices=4).run([X, Y])
    np.testing.assert_allclose(found, distance(X, Y, scale=0.5), rtol=1e-5)


def test_a_custom_op_of_pytorch_finds_the_op():
    import torch

    @torch.library.custom_op("tests::distance", mutates_args=())
    def kernel(x: torch.Tensor, y: torch.Tensor, scale: float = 3.0) -> torch.Tensor:
        return scale * (x - y).exp().sum(-1)

    kernel.register_fake(lambda x, y, scale=3.0: x.new_empty(x.shape[:-1]))

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return kernel(x, y, 0.5) + kernel(y, x)

    inputs = torch.from_numpy(X), torch.from_numpy(Y)
    with pytest.raises(ParcompError, match=r"tests\.distance"):
        parcomp.from_torch(Model(), inputs)
    register_op("distance", "ik, ik -> i", distance)
    (found,) = parcomp.parallelize(parcomp.from_torch(Model(), inputs), devices=4).run([X, Y])
    np.testing.assert_allclose(found, Model()(*inputs), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "rule", "evaluate", "message"),
    [
        ("relu", "i -> i", abs, "parcomp's own"),
        ("input", "i -> i", abs, "parcomp's own"),
        ("my op", "i -> i", abs, "name the op as"),
        ("mine", "i, j", abs, "cannot read the rule"),
        ("mine", "i -> j", abs, "only in the result"),
        ("mine", "ii -> i", abs, "write I"),
        ("mine", "i -> i", "abs", "needs functions"),
        ("mine", "i -> i", lambda x, *, size: x, "annotate the attribute 'size'"),
        ("mine", "i -> i", lambda x, *, name="": x, "'name' is taken"),
    ],
)
def test_a_bad_registration_is_refused(name, rule, evaluate, message):
    with pytest.raises(ParcompError, match=message):
        register_op(name, rule, evaluate)


def test_a_bad_use_is_refused():
    register_op("mine", "ik, k -> ik", lambda x, y: y, gradient=lambda b, g, *_: (g, g))
    with pytest.raises(ParcompError, match="give it the dims 'k'"):
        applied("mine", X, Y)
    with pytest.raises(ParcompError, match=r"is \[12\] in operand 1, and was \[10\]"):
        applied("mine", X, Y[:, 0])
    module = applied("mine", X, Y[0])
    with pytest.raises(ParcompError, match=r"evaluate gives the shape \[10\]"):
        parcomp.parallelize(module, devices=1).run([X, Y[0]])
    with pytest.raises(ParcompError, match="for operand 1, gradient gives tensor<12x10xf32>"):
        parcomp.parallelize(module, devices=1, objectives=Objective(None, "y"))
