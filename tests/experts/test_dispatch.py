"""The pass that puts rows in the experts' order."""

import numpy as np
import pytest

import parcomp
from parcomp import nn
from parcomp.dialects.nn.experts import DispatchOrderOp
from parcomp.engines.interpreter import interpret
from parcomp.ir.function import Function
from tests.experts import layer


def dispatched(module, devices=4):
    return parcomp.PassManager("decompose,dispatch-experts", devices=devices).run(module).lowered


def shapes_of(module, kind):
    return [op.signature.spec.shape for op in Function(module).walk() if op.name == kind]


@pytest.mark.parametrize("seed", range(5))
def test_every_row_gets_one_place_and_only_a_surplus_strays(seed):
    ids = np.random.default_rng(seed).integers(-1, 9, (3, 24))
    order = DispatchOrderOp.evaluate(ids, experts=8, homes=4)
    assert (np.sort(order.reshape(3, 24)) == np.arange(24)).all()
    for own, places in zip(ids, order):
        for home, rows in enumerate(places):
            assert (own[rows] // 2 == home).sum() == min((own // 2 == home).sum(), 6)


@pytest.mark.parametrize(
    ("sizes", "grouping"),
    [
        ({"batch": 8, "length": 16}, (8, 4, 8)),
        ({"batch": 4, "length": 2048, "experts": 16}, (16, 16, 64)),
        ({"batch": 1, "length": 64}, (4, 4, 8)),
        ({"batch": 4, "length": 8192}, (128, 4, 128)),
        ({"batch": 4096, "length": 1, "experts": 16}, (8, 16, 64)),
        ({"batch": 8, "length": 16, "experts": 6}, (8, 2, 16)),
    ],
    ids=[
        "a sequence each",
        "blocks",
        "one sequence",
        "long sequences",
        "single tokens",
        "six experts",
    ],
)
def test_groups_leave_the_batch_to_devices_and_micro_batches(sizes, grouping):
    assert shapes_of(dispatched(layer.module(**sizes)), "nn.dispatch_order") == [grouping]


def test_dispatching_twice_changes_nothing():
    once = dispatched(layer.module())
    assert parcomp.to_text(dispatched(once)) == parcomp.to_text(once)


BETWEEN = {
    "a norm of each row": (lambda h: nn.rms_norm(h, axes=(2,)), 1),
    "a position": (lambda h: h + nn.iota(dim=0, shape=h.shape, dtype="f32"), 1),
    "a sum over the tokens": (lambda h: h - h.mean(0, keep_dims=True), 2),
    "a running sum": (lambda h: nn.cumulative(h, dim=1), 2),
    "a shift": (lambda h: nn.concat(h[1:], h[:1], dim=0), 2),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_ops_that_treat_rows_alike_stay_with_the_experts(name):
    between, returns = BETWEEN[name]

    def model(x, w, ids):
        hidden = between(nn.grouped_matmul(x, w, ids, dtype="f32"))
        return nn.grouped_matmul(hidden, w, ids, dtype="f32")

    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((16, 2, 3), (4, 3, 3)))
    arrays = [x, w, rng.integers(0, 4, (16, 2), np.int32)]
    module = nn.trace(model, *arrays)
    after = dispatched(module)
    np.testing.assert_allclose(interpret(after, arrays), interpret(module, arrays), 1e-5, 1e-6)
    gathers = [op.label for op in Function(after).ops if op.name == "nn.gather"]
    assert sum("$combine" in label for label in gathers) == returns


def test_sorted_rows_are_split_by_expert_where_they_are():
    def model(x, w, sizes):
        return nn.grouped_matmul(x, w, nn.group_ids(sizes, rows=24), dtype="f32", name="product")

    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((24, 3), (4, 3, 5)))
    sizes = np.array([11, 0, 3, 8], np.int32)
    pins = {"product$routed": [[1, 4, 1, 1], [4, 1, 1], [1, 4, 1]]}
    program = parcomp.parallelize(nn.trace(model, x, w, sizes), cluster="h100:1x4", pins=pins)
    assert not shapes_of(program.lowered, "nn.gather")
    expected = np.concatenate([x[:11] @ w[0], x[11:14] @ w[2], x[14:22] @ w[3], np.zeros((2, 5))])
    np.testing.assert_allclose(program.run([x, w, sizes])[0], expected, 1e-5, 1e-6)


def test_a_step_that_jax_has_differentiated_moves_its_rows_four_times():
    jax = pytest.importorskip("jax")
    from tests import ragged_models

    step, arguments = ragged_models.step(ragged_models.layer()), ragged_models.arguments()
    after = dispatched(parcomp.from_jax(step, *arguments))
    moves = [op for op in Function(after).ops if op.name == "nn.gather" and "$" in op.label]
    wide = [op for op in moves if op.signature.spec.dtype == "f32" and "$routed" not in op.label]
    assert [op.signature.spec.shape[-1] for op in wide] == [ragged_models.WIDTH] * 4
    found = interpret(after, jax.tree.leaves(arguments))
    for result, right in zip(found, jax.tree.leaves(jax.jit(step)(*arguments)), strict=True):
        np.testing.assert_allclose(result, right, 1e-4, 1e-6)


def test_the_experts_layer_matches_a_loop_over_tokens():
    experts = nn.Experts(4, 6, 3, 2, activation=nn.tanh, gated=True)
    module, rng = nn.trace(experts, nn.Batch((5, 4))), np.random.default_rng(0)
    function = Function(module)
    given = {
        argument.name: rng.normal(size=spec.shape).astype(np.float32)
        for argument, spec in zip(function.arguments, function.input_specs)
    }
    (found,) = interpret(module, list(given.values()))
    for x, y in zip(given["x"], found):
        scores = given["router.weight"] @ x
        chosen = np.argsort(-scores)[:2]
        gate, up, down = (given[name][chosen] for name in ("gate", "up", "down"))
        outputs = np.einsum("eoh,eh->eo", down, np.tanh(gate @ x) * (up @ x))
        weights = np.exp(scores[chosen]) / np.exp(scores[chosen]).sum()
        np.testing.assert_allclose(y, weights @ outputs, 1e-4, 1e-5)
