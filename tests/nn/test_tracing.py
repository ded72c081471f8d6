import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parcomp import nn
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.parser import parse
from parcomp.ir.printer import to_text
from tests.op_examples import EXAMPLES

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.5, 2, (2, 4, 6)).astype(np.float32)


def computed(function, *arrays):
    return interpret(parse(to_text(nn.trace(function, *arrays))), arrays)[0]


def argument_names(module):
    return [argument.name for argument in Function(module).arguments]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y - x * y / (x**y),
        lambda x, y: 1 + (2 - x) * (3 / y) + 2**x + np.float32(2) * y,
        lambda x, y: -abs(x - y) + x // y + 5 // y,
        lambda x, y: x @ y.T,
        lambda x, y: Y.T @ x + Y[0],
        lambda x, y: ((x < y) & (x >= 1) | ~(y > 1) ^ (x >= 1)) != (x == x),
        lambda x, y: x.sum() + x.mean(-1) + y.max(1) + y.min((0, 1)),
        lambda x, y: x.reshape(2, -1, 3).transpose(2, 0, -2).reshape((-1,)),
        lambda x, y: x.astype(np.int32) + np.arange(6, dtype=np.int32),
        lambda x, y: x[np.array([3, 0, 0])],
        lambda x, y: sum(row for row in x),
    ],
)
def test_operators_mean_what_numpys_do(function):
    found, expected = computed(function, X, Y), function(X, Y)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


BOUNDS = st.none() | st.integers(-7, 7)
ENTRIES = st.integers(-4, 3) | st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([1, 2, -1, -3]))


@settings(derandomize=True, deadline=None)
@given(st.lists(ENTRIES, max_size=2), st.sampled_from([None, ...]), st.integers(0, 2))
def test_indexing_is_numpys(entries, extra, position):
    index = (*entries[:position], extra, *entries[position:])
    np.testing.assert_array_equal(computed(lambda x: x[index], X), X[index], strict=True)


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_every_op_is_a_function(example):
    module, arrays = example.module(), example.inputs(0)
    op = Function(module).ops[-1]
    if op.name != "nn.constant":
        function = functools.partial(getattr(nn, op.name[3:]), **op.signature.attrs)
        traced = parse(to_text(nn.trace(lambda *operands: function(*operands), *arrays)))
        pairs = zip(interpret(traced, arrays), interpret(module, arrays), strict=True)
        for found, expected in pairs:
            np.testing.assert_array_equal(found, expected)


class Block(nn.Layer):
    def __init__(self):
        self.conv1, self.heads = nn.Dense(6, 6, bias=False), {"out": nn.Dense(6, 6)}
        self.unused = nn.Parameter(3)

    def forward(self, x):
        return nn.relu(self.heads["out"](nn.relu(self.conv1(x))))


class Net(nn.Layer):
    def __init__(self):
        self.layer1 = nn.Sequential(Block(), nn.tanh)
        self.tied = [self.layer1[0].conv1]
        self.itself = self

    def forward(self, x):
        return self.tied[0](self.layer1(x))


PATHS = ["layer1.0.conv1.weight", "layer1.0.heads.out.weight", "layer1.0.heads.out.bias"]
GLOBAL_NET = Net()


def test_parameters_and_ops_go_by_attribute_path():
    module = nn.trace(Net(), X)
    assert argument_names(module) == ["x", *PATHS]
    assert [op.label for op in Function(module).ops] == [
        *("layer1.0.conv1", "layer1.0.relu", "layer1.0.heads.out.matmul"),
        *("layer1.0.heads.out.add", "layer1.0.relu_1", "layer1.tanh", "layer1.0.conv1_1"),
    ]
    assert list(Net().parameters()) == [*PATHS, "layer1.0.unused"]


def test_in_a_function_paths_start_at_the_variable():
    net = Net()

    def apply(model, x):
        return model(x)

    def helper(x):
        return net(x)

    for prefix, module in [
        ("", nn.trace(net.forward, X)),
        ("net.", nn.trace(lambda x: net(x), X)),
        ("net.", nn.trace(lambda x: helper(x), X)),
        ("GLOBAL_NET.", nn.trace(lambda x: [GLOBAL_NET(y) for y in [x]], X)),
        ("model.", nn.trace(apply, net, X)),
        ("model.", nn.trace(functools.partial(apply, net), X)),
    ]:
        assert argument_names(module) == ["x", *(prefix + path for path in PATHS)]


def test_roles_initialisers_and_pins_reach_the_ir():
    w, frozen = nn.Parameter((6, 8), "he(0, -1)").shard([1, 2]), nn.Parameter(8, trainable=False)
    dense = nn.Dense(8, 8).shard([[1, 1], [4, 1]])

    def model(x, y):
        return dense(((x + y.shard([2, 1])) @ w).shard([[4, 1], [1, 2]]) + frozen)

    function = Function(nn.trace(model, nn.Batch((4, 6)), Y))
    assert [(a.name, a.role, a.init, a.pin and a.pin.counts) for a in function.arguments[:4]] == [
        ("x", "batch", None, None),
        ("y", "data", None, (2, 1)),
        ("w", "parameter", "he(0, -1)", (1, 2)),
        ("frozen", "buffer", "zeros", None),
    ]
    pinned = {op.label: op.attribute("strategy") for op in function.ops if op.attribute("strategy")}
    assert pinned == {"matmul_0": ((4, 1), (1, 2)), "dense.matmul": ((1, 1), (4, 1))}


def test_tracing_a_huge_model_makes_no_values():
    dense = nn.Dense(10**6, 10**6)
    assert "1000000x1000000xf32" in to_text(nn.trace(dense, nn.Batch((8, 10**6))))
    assert dense.weight.layout is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x, "nn.matmul"),
        (lambda x: nn.Dense(5, 3)(x), "nn.matmul"),
        (lambda x: x + x.astype("f16"), "cast one"),
        (lambda x: x.astype("i32") / 2, "takes floats"),
        (lambda x: x.astype("i32") * 0.5, "i32"),
        (lambda x: x.reshape(5, -1), "nn.reshape"),
        (lambda x: x.sum(2), "dim 2"),
        (lambda x: nn.softmax(x, axis=1), "no attribute 'axis'"),
        (lambda x: x if x.sum() > 0 else -x, "nn.select"),
        (lambda x: np.concatenate([x, x]), "in place of NumPy"),
        (lambda x: x + "1", "is a str"),
        (lambda x: x[4], "size 4"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: nn.relu(x).shard([8, 1]), "one list of split counts"),
        (lambda x: x.shard([[8, 1]]), "whole numbers"),
        (lambda x: nn.mean_squared_error(x, x[:1]), "reshape one"),
        (lambda x: x + nn.Parameter(6, name="x"), "rename"),
        (lambda x: nn.Layer()(x), "no forward"),
    ],
)
def test_errors_point_at_the_users_line(function, message):
    with pytest.raises(ParcompError, match=message) as caught:
        nn.trace(function, X)
    assert caught.value.place == f"{__file__}:{function.__code__.co_firstlineno}:1"


def test_misuse_of_trace():
    leaked = []
    with pytest.raises(ParcompError, match="returns None"):
        nn.trace(lambda x: leaked.append(x), X)
    for attempt, message in [
        (lambda: nn.trace(lambda x: x + leaked[0], X), "another trace"),
        (lambda: nn.relu(X), "nn.trace"),
        (lambda: nn.Dense(6, 3)(X), "nn.trace"),
        (lambda: nn.trace(lambda x, y: x, X), "one example input"),
        (lambda: nn.trace(lambda x: (), X), "no tensor"),
        (lambda: nn.trace(3), "cannot trace"),
        (lambda: nn.trace(nn.Dense, X), "give one example|an instance"),
    ]:
        with pytest.raises(ParcompError, match=rf"test_tracing.py:\d+:1: .*({message})"):
            attempt()
    with pytest.raises(AttributeError, match="did you mean 'matmul'"):
        nn.matmull  # noqa: B018
