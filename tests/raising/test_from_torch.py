"""Forward passes that parcomp differentiates after raising them, against eager PyTorch."""

import warnings

import numpy as np
import pytest

import parcomp
from parcomp.dialects.nn.attention import Form
from parcomp.engines.interpreter import interpret
from parcomp.ir.function import Function
from parcomp.passes.manager import PassManager
from tests.configs import load_config
from tests.raising import spellings
from tests.raising.spellings import QUERIES, attention_ops, raised, squares

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention


class Loss(torch.nn.Module):
    def __init__(self, layer, floats):
        super().__init__()
        self.layer = layer
        self.floats = torch.nn.ParameterDict({k: torch.tensor(x) for k, x in floats.items()})

    def forward(self, ids):
        return self.layer(**self.floats, ids=ids).sin().sum()


def step_of(module):
    return PassManager("decompose,autodiff", train=True).run(module).lowered


def arrays_for(module, model, ids):
    named = {"ids": ids} | {name: x.detach().numpy() for name, x in model.named_parameters()}
    return [named.get(a.name, np.zeros((), np.int64)) for a in Function(module).arguments]


def raised_and_checked(layer, floats, ids):
    model = Loss(layer, floats)
    module = raised(parcomp.from_torch(model, torch.tensor(ids)))
    step, loss = step_of(module), model(torch.tensor(ids))
    loss.backward()
    got, function = interpret(step, arrays_for(step, model, ids)), Function(step)
    np.testing.assert_allclose(got[0], loss.item(), rtol=1e-4, atol=1e-4)
    for result, ours in list(zip(function.results, got))[1:]:
        theirs = model.get_parameter(function.arguments[result.gradient].name).grad
        np.testing.assert_allclose(ours, 0 if theirs is None else theirs, rtol=1e-3, atol=2e-4)
    return module


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_random_spelling_is_raised_and_matches(seed):
    s = spellings.draw(seed)

    def layer(**tensors):
        return spellings.attention(torch, torch, s, **tensors)

    module = raised_and_checked(layer, *spellings.inputs(s, seed))
    assert attention_ops(module)
    assert spellings.needs_a_square(s) or not squares(module, QUERIES, s.keys)


def operands():
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 4, QUERIES, 4), "k": (2, 2, QUERIES, 4), "v": (2, 2, QUERIES, 4)}
    floats = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return floats, np.sort(rng.integers(0, 3, (2, QUERIES)))


def distance():
    return torch.arange(QUERIES)[:, None] - torch.arange(QUERIES)


def padded(ids):
    return (distance() >= 0) & (ids[:, None, None] > 0)


MASKS = {
    "window": (lambda ids: (distance() >= 0) & (distance() < 3), (2, 0), ""),
    "packed": (
        lambda ids: ids[:, None, :, None] == ids[:, None, None],
        (),
        "query_segment key_segment",
    ),
    "padded": (padded, (), "mask"),
    "added": (lambda ids: (1 - padded(ids).float()) * torch.finfo().min, (), "mask"),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_mask_of_scaled_dot_product_attention_becomes_its_structure(name):
    mask, window, roles = MASKS[name]

    def layer(q, k, v, ids):
        # PyTorch's fused kernel loses the gradient of rows that a finite number hides.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return sdpa(q, k, v, mask(ids), enable_gqa=True)

    module = raised_and_checked(layer, *operands())
    (op,) = attention_ops(module)
    form = Form.of(op.signature.attrs)
    assert (form.window, form.roles, op.signature.operands[1].shape[1]) == (window, roles, 2)
    assert not squares(module, QUERIES, QUERIES)


@pytest.mark.parametrize("mask", [lambda ids: None, padded])
def test_dropout_on_the_weights_draws_the_mask_that_it_drew(mask):
    floats, ids = operands()
    model = Loss(lambda q, k, v, ids: sdpa(q, k, v, mask(ids), 0.25, enable_gqa=True), floats)
    written = parcomp.from_torch(model, torch.tensor(ids))
    steps = step_of(written), step_of(raised(written))
    assert not squares(steps[1], QUERIES, QUERIES)
    for old, new in zip(*(interpret(x, arrays_for(x, model, ids)) for x in steps), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-4, atol=1e-5)


def test_the_second_of_two_added_products_is_a_bias():
    def layer(q, k, v, ids):
        weights = (q[:, :2] @ k.mT + q[:, 2:] @ v.mT).softmax(-1)
        return torch.nn.functional.dropout(weights, 0.25) @ v

    floats, ids = operands()
    model = Loss(layer, floats)
    written = parcomp.from_torch(model, torch.tensor(ids))
    steps = step_of(written), step_of(module := raised(written))
    assert len(attention_ops(module)) == 1
    for old, new in zip(*(interpret(x, arrays_for(x, model, ids)) for x in steps), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-4, atol=1e-4)


def test_a_program_in_core_aten_is_raised_too():
    floats, ids = operands()
    model = Loss(lambda q, k, v, ids: sdpa(q, k, v, padded(ids), enable_gqa=True), floats)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.export.export(model, (torch.tensor(ids),)).run_decompositions()
    module = raised(parcomp.from_torch(program))
    assert not squares(module, QUERIES, QUERIES)
    (loss,) = interpret(module, arrays_for(module, model, ids))
    np.testing.assert_allclose(loss, model(torch.tensor(ids)).item(), rtol=1e-4)


def test_a_stopped_gradient_of_the_weights_is_not_lost():
    def layer(q, k, v, ids):
        return (q[:, :2] @ k.mT).softmax(-1).detach() @ v

    assert not attention_ops(raised_and_checked(layer, *operands()))


def test_a_sink_takes_its_share_of_the_weight():
    def layer(q, k, v, ids):
        scores = (q[:, :2] @ k.mT).masked_fill(~padded(ids), -1e9)
        logits = torch.cat([scores, q[:, 2:, :, :1]], -1)
        return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    assert not squares(raised_and_checked(layer, *operands()), QUERIES, QUERIES)


SHIFTS = {
    "constant": lambda s: s + 2,
    "bonus": lambda s: s + 2.0 * (distance() > 0),
    "maximum": lambda s: s - s.amax(-1, keepdim=True),
}


@pytest.mark.parametrize("name", SHIFTS)
def test_a_shift_of_the_scores_changes_the_share_of_a_sink(name):
    def layer(q, k, v, ids):
        logits = torch.cat([SHIFTS[name](q[:, :2] @ k.mT), q[:, 2:, :, :1]], -1)
        return logits.softmax(-1)[..., :-1] @ v

    assert bool(attention_ops(raised_and_checked(layer, *operands()))) == (name != "maximum")


@pytest.mark.parametrize(
    "name, changes",
    [
        ("mistral", {}),
        ("gemma2", {}),
        ("gpt_oss", {"sliding_window": 4}),
        ("gpt2", {"attn_pdrop": 0.1}),
    ],
)
def test_windows_soft_caps_sinks_and_dropout_of_transformers_need_no_square(
    name, changes, tmp_path
):
    pytest.importorskip("transformers")
    seq, layers = 1 << 17, {"n_layer" if name == "gpt2" else "num_hidden_layers": 2}
    longest = {"n_positions" if name == "gpt2" else "max_position_embeddings": seq}
    with warnings.catch_warnings(action="error", category=parcomp.ParcompWarning):
        module = raised(load_config(tmp_path, name, 1, seq, **changes, **layers, **longest))
    assert not squares(module, seq, seq)
    forms = [Form.of(op.signature.attrs) for op in attention_ops(module)]
    assert len(forms) == 2 and all(form.causal for form in forms)
    assert forms[0].window == (() if name == "gpt2" else (3, 0))


def test_a_long_mask_without_structure_is_named():
    class Masked(torch.nn.Module):
        def forward(self, x, mask):
            return (x @ x.mT).masked_fill(mask, -torch.inf).softmax(-1) @ x

    x, mask = torch.empty(2, 1024, 4), torch.empty(1024, 1024, dtype=torch.bool)
    with pytest.warns(parcomp.ParcompWarning, match="has a mask of all queries by all keys"):
        assert attention_ops(raised(parcomp.from_torch(Masked(), (x, mask))))
