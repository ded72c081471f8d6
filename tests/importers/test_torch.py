"""What `from_torch` makes of a module: arguments, results, names, gradients and errors."""

import dataclasses
import inspect
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.importers.torch import from_torch, import_program
from parcomp.ir.function import Function
from parcomp.ir.op import place_of
from parcomp.ir.weights import attached
from tests.torch_models import MODELS, Call, Decoder, arrays_for, assert_agrees, example


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def roles(module):
    return {argument.name: argument.role for argument in Function(module).arguments}


def ops_of(module, kind):
    return [op for op in Function(module).ops if op.name == kind]


@pytest.mark.parametrize("name", MODELS)
def test_model_agrees_with_eager_under_a_random_plan(name):
    assert_agrees(*example(name), devices=4, random_plan=1)


def test_arguments_are_inputs_then_state_and_a_tied_weight_is_one():
    model, inputs = example("decoder")
    model.norm.weight.requires_grad_(False)
    module = from_torch(model, inputs)
    assert list(roles(module)) == ["ids", "labels", *dict(model.named_parameters()), "turns"]
    assert [roles(module)[name] for name in ("ids", "embed.weight", "norm.weight", "turns")] == [
        *("data", "parameter", "buffer", "buffer")
    ]
    assert set(attached(module)) == set(roles(module)) - {"ids", "labels"}
    assert parcomp.to_text(parcomp.parse(parcomp.to_text(module))) == parcomp.to_text(module)


def test_layers_stay_single_ops_with_their_batch_dims_names_and_lines():
    module = from_torch(*example("decoder"))
    assert len(ops_of(module, "nn.attention")) == len(ops_of(module, "nn.rms_norm")) == 1
    products = {op.label: op for op in ops_of(module, "nn.matmul")}
    assert list(products) == ["qkv.matmul", "mlp.0.matmul", "mlp.2.matmul", "head.matmul"]
    assert all(op.signature.spec.shape[:2] == (8, 6) for op in products.values())
    lines, first = inspect.getsourcelines(Decoder.forward)
    line = first + next(i for i, text in enumerate(lines) if "self.mlp(" in text)
    assert place_of(products["mlp.2.matmul"].location) == f"{inspect.getfile(Decoder)}:{line}:1"


def test_a_meta_model_gives_the_same_module_without_weights():
    model, inputs = example("decoder")
    with torch.device("meta"):
        hollow = from_torch(Decoder(), inputs)
    assert not attached(hollow)
    assert parcomp.to_text(hollow) == parcomp.to_text(from_torch(model, inputs))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_moves_its_buffers_only_in_training(training):
    model, inputs = example("convnet")
    model(*inputs)
    module = assert_agrees(model.train(training), inputs)
    step = Function(parcomp.parallelize(module, devices=2, train=True).reference)
    moved = [step.arguments[r.updates].name for r in step.results if r.updates is not None]
    buffers = [name for name, _ in model.named_buffers()]
    assert sorted(name for name in moved if name in buffers) == sorted(buffers * training)


class Averaged(nn.Module):
    """Each way in which PyTorch keeps a gradient out."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("average", torch.ones(3))

    def forward(self, x):
        y = self.layer(x) * 2
        with torch.no_grad():
            target = self.layer(y).relu_()
            self.average.lerp_(y.mean(0), 0.5)
            y.clamp_(-0.5, 0.5)
            with torch.enable_grad():
                inner = self.layer(x).sin()
        return (y + target) * self.average + inner * y.detach()


def test_no_grad_and_detach_stop_gradients_whatever_the_callers_mode():
    model, x = Averaged(), torch.randn(4, 3)
    module = assert_agrees(model, (x,))
    with torch.no_grad():
        assert parcomp.to_text(from_torch(model, x)) == parcomp.to_text(module)


def test_autocast_regions_keep_their_dtypes():
    def mixed(first, second, x):
        with torch.autocast("cpu"):
            y = first(x).relu()
            with torch.autocast("cpu", enabled=False):
                z = second(y.float())
            return y, z, F.mse_loss(second(z), x)

    model = Call(mixed, nn.Linear(8, 8), nn.Linear(8, 8))
    module = assert_agrees(model, (torch.randn(4, 8),), tolerance=3e-2)
    dtypes = [op.signature.spec.dtype for op in ops_of(module, "nn.matmul")]
    assert dtypes == ["bf16", "f32", "bf16"]


def test_each_dropout_draws_its_own_mask_from_one_key():
    def dropped(x):
        attended = F.scaled_dot_product_attention(x, x, x, dropout_p=0.25, is_causal=True)
        return F.dropout(x, 0.25), F.dropout(x * 1, 0.25, inplace=True), F.dropout1d(x), attended

    x = torch.ones(8, 32, 32)
    module = from_torch(Call(dropped), x)
    key = Function(module).arguments[-1]
    assert (key.name, key.role, key.init) == ("dropout.key", "buffer", "zeros")
    first, second, rows, attended, _ = interpret(module, arrays_for(module, [x]))
    for result in (first, second):
        assert np.unique(result) == pytest.approx([0, 4 / 3])
        assert result.mean() == pytest.approx(1, abs=0.03)
    assert (first == second).mean() == pytest.approx(0.625, abs=0.03)
    assert set(np.unique(rows.sum(-1))) == {0, 64}
    assert attended.mean() == pytest.approx(1, abs=0.05) and attended.std() > 0.1


def test_noise_has_its_distribution_and_advances_the_key():
    def noise(x):
        return (
            torch.rand_like(x),
            torch.randn(x.shape),
            (x / 4).bernoulli(),
            x.clone().uniform_(2, 6),
        )

    x = torch.ones(100, 100)
    module = from_torch(Call(noise), x)
    *drawn, key = interpret(module, arrays_for(module, [x]))
    moments = [(0.5, 12**-0.5), (0, 1), (0.25, 3**0.5 / 4), (4, 4 * 12**-0.5)]
    np.testing.assert_allclose([(y.mean(), y.std()) for y in drawn], moments, atol=0.03)
    assert key == 1 and Function(module).results[-1].updates == 1
    assert (interpret(module, [x.numpy(), key])[0] != drawn[0]).mean() > 0.99


def test_a_layer_that_is_skipped_at_rate_zero_always_runs():
    def skipping(rate):
        return Call(lambda x: x if torch.rand(()) < rate else x * 2)

    assert_agrees(skipping(0.0), (torch.ones(2),))
    with pytest.raises(ParcompError, match="depends on the values"):
        from_torch(skipping(0.1), torch.ones(2))


@pytest.mark.parametrize("diagonal", [0, 1])
def test_only_a_lower_triangle_becomes_causal(diagonal):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.ones(5, 5).tril(diagonal) > 0)

    (op,) = ops_of(assert_agrees(Call(attend), (torch.randn(2, 5, 4),)), "nn.attention")
    assert (op.signature.attrs["causal"], len(op.inputs)) == (not diagonal, 3 + diagonal)


@dataclasses.dataclass
class Answer:
    total: torch.Tensor
    cache: object
    count: int


class Keywords(nn.Module):
    def forward(self, pair, scale, *, input, Right):
        return Answer((pair[0] - pair[1]) * scale + input / Right, object(), 3)


def test_inputs_and_outputs_keep_their_structure():
    x = torch.ones(2)
    imported = import_program(Keywords(), ([x, x], 2), {"input": x, "Right": x})
    assert list(roles(imported.module)) == ["pair_0", "pair_1", "input", "Right"]
    flat = imported.flatten_inputs(([x * 5, x], 2), {"Right": x * 2, "input": x})
    answer = imported.unflatten_outputs(interpret(imported.module, [t.numpy() for t in flat]))
    assert answer.pop("total").tolist() == [8.5, 8.5]
    assert answer == {"cache": None, "count": 3}
    with pytest.raises(ParcompError, match="2 by position"):
        imported.flatten_inputs((x,), {})


def test_an_exported_program_is_taken_at_its_example_sizes_and_left_alone():
    model = Call(lambda x: x.view(x.shape[0] * 2, -1).clone().add_(1) / x.shape[0])
    x = torch.randn(3, 4)
    shapes = {"inputs": ({0: torch.export.Dim("batch")},)}
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    before = str(program)
    (found,) = interpret(from_torch(program), [x.numpy()])
    np.testing.assert_allclose(found, model(x), rtol=1e-6)
    assert str(program) == before


def test_a_custom_backward_is_not_dropped_in_silence():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: -g)

    model = Call(lambda layer, x: Reversal.apply(layer(x)), nn.Linear(2, 2))
    with pytest.warns(ParcompWarning, match="backward of Reversal"):
        from_torch(model, torch.ones(2))


class Exotic(nn.Module):
    def forward(self, x):
        return x.lgamma().lgamma(), x.digamma(), x[x > 0].sum()


def test_unsupported_ops_are_listed_in_one_error():
    with pytest.raises(ParcompError) as caught:
        from_torch(Exotic(), torch.ones(3))
    place = f"{__file__}:{inspect.getsourcelines(Exotic.forward)[1] + 1}:1"
    assert caught.value.message.splitlines()[1:] == [
        f"  aten.lgamma: 2 uses, the first at {place}",
        f"  aten.digamma: 1 use, at {place}",
        f"  aten.index.Tensor (its shape or value depends on the data): 1 use, at {place}",
    ]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Call(lambda x: x if x.sum() > 0 else -x), "depends on the values of a tensor"),
        (nn.Linear(5, 2), "check that the model runs on the example inputs"),
        (Call(lambda x: None), "returns no tensor"),
        (Call(lambda x: torch.complex(x, x)), "a result is complex"),
        (len, "pass a torch.nn.Module"),
    ],
)
def test_a_model_that_cannot_be_traced_gives_one_quiet_error(model, message, capfd):
    with pytest.raises(ParcompError, match=message):
        from_torch(model, torch.ones(3))
    assert capfd.readouterr() == ("", "")


def test_missing_torch_names_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ParcompError, match=r"pip install .*\[torch\]"):
        from_torch(None)
