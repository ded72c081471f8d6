"""Attention and its gradients on every engine, against eager PyTorch on the written-out formula."""

from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module

import numpy as np
import pytest

import parcomp
from fuzz.differential import poisoned_pieces
from parcomp.dialects.nn.attention import Attention, arrays, attend
from parcomp.ir.function import Function
from parcomp.sharding.shards import assemble
from parcomp.sharding.spec import numpy_dtype
from tests.attention.problems import drawn, plain

torch = pytest.importorskip("torch")
F = torch.nn.functional
ENGINES = ["simulator", "xla", "torch"]


@pytest.fixture(scope="module")
def run():
    """Starts the processes for a device count once. Padding holds NaN."""
    from parcomp.engines.torch.ranks import LocalRanks

    with ExitStack() as stack:
        ranks = cache(lambda count: stack.enter_context(LocalRanks(count)))

        def run(program, inputs, engine):
            if engine == "xla":
                pytest.importorskip("jax")
            start, function = (
                import_module(f"parcomp.engines.{engine}").run,
                Function(program.lowered),
            )
            if engine == "torch":
                start = partial(start, ranks=ranks(program.devices))
            shards = start(program.lowered, poisoned_pieces(function, inputs))
            ends = zip(shards, function.results, function.output_specs)
            return [assemble(each, result.layout, spec.shape) for each, result, spec in ends]

        yield run


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_SCORES", 1 << 15)


def attention_ops(program):
    return [op for op in Function(program.lowered).walk() if isinstance(op, Attention)]


@pytest.mark.parametrize(
    ("engine", "seed"),
    [(e, seed) for e, count in zip(ENGINES, (12, 3, 24)) for seed in range(count)],
)
def test_random_attention_with_split_queries(engine, seed, run):
    problem = drawn(seed)
    problem.check(run(problem.program(devices=2 + seed % 3), problem.arrays, engine))


@pytest.mark.parametrize("engine", ENGINES)
def test_rows_under_a_huge_bias_have_the_gradient_of_their_softmax(engine, run):
    """In f32 the bias swallows the scores, and the weights are equal."""
    problem = plain((2, 200, 8), (2, 200, 8), causal=True)
    bias = np.where(np.arange(200) < 150, np.finfo(np.float32).min, 0).astype(np.float32)
    problem.floats.append(bias[None, None])
    problem.check(run(problem.program(devices=2), problem.arrays, engine))


@pytest.mark.parametrize("engine", ENGINES)
def test_16_bit_attention_takes_an_f32_bias(engine, run):
    problem = plain((1, 4, 200, 8), (1, 2, 200, 8), numpy_dtype("bf16"), causal=True)
    problem.floats.append(np.linspace(300, 305, 200, dtype=np.float32)[None, None, None])
    found = run(problem.program(devices=2), problem.arrays, engine)
    for ours, theirs in zip(found[1:], problem.expected()[1:], strict=True):
        assert np.abs(ours.astype(float) - theirs).max() < 0.03 * np.abs(theirs).max()


def test_the_log_sum_has_a_gradient_without_scores():
    """Attention sinks need it."""
    problem = plain((2, 9, 4), (2, 9, 4), np.float64, causal=True)
    b = parcomp.Builder()
    y, log_sum = b.attention_forward(
        *(b.input(parcomp.Spec(x.shape, "f64")) for x in problem.floats), **problem.options
    )
    sunk = b.mul(y, b.reshape(b.sigmoid(log_sum), shape=(2, 9, 1)))
    module = parcomp.build(b, list(map(parcomp.Argument, "qkv")), [b.l2_loss(sunk)])
    program = parcomp.parallelize(module, objectives=[parcomp.Objective(wrt=tuple("qkv"))])
    shapes = [spec.shape for op in Function(program.lowered).ops for spec in op.signature.specs]
    assert not any(shape.count(9) > 1 for shape in shapes)

    q, k, v = leaves = [torch.tensor(x, requires_grad=True) for x in problem.floats]
    scores = (q @ k.mT / 2).masked_fill(torch.ones(9, 9).triu(1) > 0, -np.inf)
    loss = (F.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ v).square().sum() / 2
    for ours, theirs in zip(program.run(problem.floats)[1:], torch.autograd.grad(loss, leaves)):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-12)


def test_a_query_that_sees_no_key_can_give_nan():
    b = parcomp.Builder()
    x = b.input(parcomp.Spec((3, 1), "f32"))
    y = attend(b, x, x, x, scale=0.0, causal=True, offset=-1, blind="nan")
    program = parcomp.parallelize(parcomp.build(b, [parcomp.Argument("x")], [y]))
    np.testing.assert_array_equal(
        program.run([np.array([[2.0], [4], [9]])])[0], [[np.nan], [2], [3]]
    )


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv = torch.nn.Embedding(11, 16), torch.nn.Linear(16, 48)
        self.head = torch.nn.Linear(16, 11)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits = self.head(x + mixed.transpose(1, 2).flatten(2))
        return F.cross_entropy(logits[0, :-1], tokens[0, 1:])


@cache
def decoder(length):
    torch.manual_seed(0)
    model, tokens = Decoder(), torch.randint(11, (1, length))
    loss = model(tokens)
    expected = [loss, *torch.autograd.grad(loss, list(model.parameters()))]
    inputs = [x.detach().numpy() for x in (tokens, *model.parameters())]
    return torch.export.export(model, (tokens,)), inputs, [x.detach().numpy() for x in expected]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("ways", [2, 3, 4])
def test_a_causal_model_with_a_split_sequence_matches_one_device(ways, engine, run):
    exported, inputs, expected = decoder(length=37)
    module = parcomp.from_torch(exported)
    (name,) = (op.label for op in Function(module).ops if isinstance(op, Attention))
    pins = {name: [[1, 1, ways, 1], [1] * 4, [1] * 4]}
    program = parcomp.parallelize(
        module, devices=ways, mode="propagate", pins=pins, objectives=[parcomp.Objective()]
    )
    forms = [op.signature.attrs for op in attention_ops(program)]
    assert [(form["shards"], form["zigzag"]) for form in forms] == [(ways, True)] * 2
    for ours, theirs in zip(run(program, inputs, engine), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6)
