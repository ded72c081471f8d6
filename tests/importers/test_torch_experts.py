"""transformers' expert layers and `torch._grouped_mm`, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import parcomp
from parcomp.ir.function import Function
from tests.configs import CONFIGS, VOCABULARY, fields_of, load_config
from tests.torch.ranks import on_ranks, run_on_ranks
from tests.torch_models import assert_agrees

pytestmark = pytest.mark.filterwarnings("error:.*(expert|ragged).*:parcomp.ParcompWarning")

ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_only_layers": []}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def built(fields, implementation="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, dtype=torch.float32
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 10
    return model.train()


def block(kind, implementation="eager", **changes):
    """The first expert layer, with its router."""
    fields = CONFIGS["mixtral"] | ONE_LAYER | {"model_type": kind, "vocab_size": VOCABULARY}
    layers = built(fields | changes, implementation).modules()
    return next(layer for layer in layers if hasattr(layer, "experts"))


def kinds_of(module):
    return [op.name for op in Function(module).walk()]


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("gpt_oss", {}),
        ("olmoe", {"num_experts": 4}),
        ("qwen2_moe", {"num_experts": 4, "shared_expert_intermediate_size": 8}),
        ("glm4_moe", {"n_routed_experts": 4}),
    ],
)
def test_an_expert_layer_is_routed_and_left_as_it_was(kind, changes):
    layer = block(kind, **changes)
    config, interface = layer.experts.config.to_dict(), dict(vars(ALL_EXPERTS_FUNCTIONS))
    kinds = kinds_of(assert_agrees(layer, (torch.randn(4, 3, 16),), devices=2, random_plan=0))
    assert kinds.count("nn.grouped_matmul") == 2 and "nn.argsort" not in kinds
    assert (layer.experts.config.to_dict(), vars(ALL_EXPERTS_FUNCTIONS)) == (config, interface)


def test_an_implementation_of_the_users_own_is_traced_as_it_is(monkeypatch):
    layer = block("mixtral")
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "doubling", lambda self, x, ids, gates: 2 * x)
    layer.experts.config._experts_implementation = "doubling"
    assert_agrees(layer, (torch.randn(2, 3, 16),))


def test_a_program_that_the_user_exported_loses_its_sort():
    layer, x = block("mixtral", "grouped_mm").bfloat16(), torch.randn(4, 3, 16).bfloat16()
    module = parcomp.from_torch(torch.export.export(layer, (x,)))
    assert {"nn.argsort", "nn.group_ids"}.isdisjoint(kinds_of(module))
    (result,) = parcomp.parallelize(module, devices=2).run([x.float().numpy()])
    np.testing.assert_allclose(result.astype("f4"), layer(x).detach().float(), atol=0.03, rtol=0.03)


class Grouped(torch.nn.Module):
    def forward(self, x, y):
        return torch._grouped_mm(x, y, torch.tensor([8, 8, 24], dtype=torch.int32))


@pytest.mark.parametrize(
    "shapes", [((24, 8), (3, 8, 16)), ((8, 24), (24, 16)), ((3, 16, 8), (8, 24))]
)
def test_each_form_of_grouped_mm_is_sparse(shapes):
    args = tuple(torch.randn(shape).bfloat16() for shape in shapes)
    module = assert_agrees(Grouped(), args, gradients=False, tolerance=0.02)
    assert any(kind.startswith("nn.grouped") for kind in kinds_of(module))


def crowded(model):
    """All tokens look alike to the router, so they choose the same experts and no others."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        model.get_input_embeddings().weight += 20
    return model


@pytest.mark.parametrize(
    "name, changes, choice",
    [
        ("mixtral", BALANCED, {"micro_batches": 2}),
        ("qwen3_moe", {"num_experts_per_tok": 1}, {"random_plan": 0}),
        ("deepseek_v3", {}, {}),
    ],
)
def test_a_planned_config_matches_transformers_on_every_engine(name, changes, choice, tmp_path):
    module = load_config(tmp_path, name, **ONE_LAYER, **changes)
    options = {"precision": "f32", "objectives": parcomp.Objective(), "stages": 1}
    program = parcomp.parallelize(module, cluster="h100:1x2", **options, **choice)
    arguments = Function(module).arguments
    tokens = torch.randint(VOCABULARY, (4, 8), generator=torch.manual_seed(0))
    even = built(fields_of(name, **ONE_LAYER, **changes))
    for model in (even, crowded(even)):
        loss = model(input_ids=tokens, labels=tokens).loss
        tensors = dict(model.named_parameters(), input_ids=tokens, labels=tokens)
        trained = [tensors[argument.name] for argument in arguments if argument.role == "parameter"]
        wanted = [loss.detach(), *torch.autograd.grad(loss, trained)]
        arrays = [tensors[argument.name].detach().numpy() for argument in arguments]
        runs = [program.run(arrays)]
        if model is not even:
            runs += program.run(arrays, "xla"), run_on_ranks(program, arrays)
        for results in runs:
            for result, tensor in zip(results, wanted, strict=True):
                np.testing.assert_allclose(result, tensor, atol=2e-5, rtol=1e-3)
    gradients = dict(zip(trained, wanted[1:]))
    is_empty = ~gradients[model.model.layers[0].mlp.experts.down_proj].flatten(1).any(1)
    assert (~is_empty).sum() == model.config.num_experts_per_tok


@on_ranks(2)
def test_a_wrapped_expert_layer_gives_the_eager_results():
    import parcomp.torch

    layer, x = block("mixtral"), torch.randn(4, 3, 16, requires_grad=True)
    wanted = layer(x)
    result = parcomp.torch.parallelize(copy.deepcopy(layer), (x,))(x)
    torch.testing.assert_close(result, wanted)
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in (result, wanted))
    torch.testing.assert_close(*gradients)
