"""Models of transformers under `auto_shard`: their methods, adapters and real weights."""

import copy
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from parcomp.errors import ParcompError
from parcomp.torch import auto_shard, parallelize, plan_of, verify
from parcomp.torch.rank_program import RankProgram
from tests.torch.beside_ddp import (
    Net,
    all_planned,
    assert_same_gradients,
    assert_same_weights,
    built,
    fallbacks,
    rows,
    under_ddp,
    whole,
)
from tests.torch.ranks import on_ranks

SIZES = {
    "vocab_size": 33,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
}


def language_model(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(length=5):
    generator = torch.Generator().manual_seed(dist.get_rank())
    ids = torch.randint(3, 33, (2, length), generator=generator)
    return {"input_ids": ids, "labels": ids}


def assert_same_step(model, reference, batch):
    outputs = []
    for each in (model, reference):
        each.zero_grad()
        outputs.append(each(**batch))
        outputs[-1].loss.backward()
    assert_close(outputs[0].logits, outputs[1].logits)
    assert_same_gradients(model, reference)
    return outputs


@on_ranks(2)
def test_a_llama_trains_generates_and_saves(tmp_path):
    model = built(lambda: language_model(tie_word_embeddings=True), torch.float32)
    reference = under_ddp(copy.deepcopy(model))
    with all_planned():
        auto_shard(model, tokens(), pins={"model.embed_tokens.weight": (2, 1)})
        ours, theirs = assert_same_step(model, reference, tokens())
        assert_close(*(x.past_key_values.layers[0].keys for x in (ours, theirs)))
        for each in (model, reference.module):
            each.gradient_checkpointing_enable()
        assert_same_step(model, reference, tokens())
    with fallbacks() as texts:
        assert_same_step(model, reference, tokens(4 + dist.get_rank()))
        asked = {"max_new_tokens": 2 + 3 * dist.get_rank(), "do_sample": False}
        ids = tokens()["input_ids"]
        assert_close(*(x.eval().generate(ids, **asked) for x in (model, reference.module)))
    assert len(texts) == 2 and "generate()" in texts[1] and model.config.hidden_size == 16
    model.module.save_pretrained(tmp_path)
    assert_same_weights(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    model.model.save_pretrained(tmp_path / "base")
    assert_same_weights(model.model, transformers.AutoModel.from_pretrained(tmp_path / "base"))


@on_ranks(2)
def test_adapters_can_be_switched_off():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, init_lora_weights=False)
    model = built(lambda: peft.get_peft_model(language_model(), lora), torch.float32)
    reference = under_ddp(copy.deepcopy(model))
    with all_planned():
        auto_shard(model, tokens(), outputs=["loss", "logits"])
        ours, _ = assert_same_step(model, reference, tokens())
        with torch.no_grad(), model.disable_adapter(), reference.module.disable_adapter():
            losses = [each(**tokens()).loss for each in (model, reference.module)]
    assert_close(*losses)
    assert losses[0] != ours.loss


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@on_ranks(2)
def test_a_model_on_meta_is_its_constructors_or_its_checkpoints(kind, tmp_path):
    torch.manual_seed(0)
    original = language_model(kind)
    if dist.get_rank() == 0:
        original.save_pretrained(tmp_path)
    dist.barrier()
    for seed, weights in ((0, None), (1, tmp_path)):
        with torch.device("meta"):
            empty = language_model(kind)
        torch.manual_seed(seed)
        model = auto_shard(empty, weights=weights)
        assert_close(dict(model.named_buffers()), dict(original.named_buffers()))
        if weights:
            assert_same_weights(model, original)
            continue
        for (name, ours), theirs in zip(model.named_parameters(), original.parameters()):
            moments = [torch.stack(torch.std_mean(x)) for x in (whole(ours), theirs)]
            assert_close(*moments, rtol=0, atol=0.006, msg=name)
        assert not whole(model.model.embed_tokens.weight)[0].any()


class Zeroed(Net):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.last.weight)


class ZeroedByData(Net):
    def __init__(self):
        super().__init__()
        self.apply(self.start)

    @staticmethod
    def start(part):
        if isinstance(part, nn.Linear):
            part.bias.data.zero_()


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(4, 6), nn.Linear(6, 4))
        self[0].weight = self[1].weight


class WithTable(Net):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(3.0)


@on_ranks(2)
def test_a_meta_tensor_whose_values_are_not_known_is_named():
    def on_meta(make):
        with torch.device("meta"):
            return make()

    for make, message in [
        (Zeroed, "last.weight is on the meta device, and its constructor may give it other values"),
        (ZeroedByData, "first.weight is on the meta device, and its constructor may"),
        (Tied, "0.weight and 1.weight are one tensor"),
        (WithTable, "table is on the meta device and is neither"),
    ]:
        with pytest.raises(ParcompError, match=message):
            auto_shard(on_meta(make))
    with pytest.raises(ParcompError, match=r"last\.weight is on the meta device"):
        parallelize(on_meta(Zeroed), torch.ones(4, 6))
    model = auto_shard(on_meta(ZeroedByData), init=ZeroedByData.start)
    assert not whole(model.last.bias).any() and whole(model.last.weight).all()
    for make in (Net, lambda: nn.TransformerEncoderLayer(4, 2, 8)):
        torch.manual_seed(0)
        original = make()
        torch.manual_seed(0)
        assert_same_weights(auto_shard(on_meta(make)), original)


@on_ranks(2)
def test_verify_holds_a_plan_against_eager_pytorch():
    model = auto_shard(
        built(lambda: nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout())), rows()
    )
    verdict = verify(model, rows())
    assert verdict.ok and "in eval mode" in verdict.message and plan_of(model)
    assert model.training and model[0].weight.grad is None and not model[1].num_batches_tracked
    backward = RankProgram.backward

    def without_gradients(*args):
        return {n: x * (1 - dist.get_rank()) for n, x in backward(*args).items()}

    with mock.patch.object(RankProgram, "backward", without_gradients):
        verdict = verify(model, rows())
    assert not verdict.ok and "the gradient of" in verdict.message


@pytest.mark.parametrize(
    ("name", "is_planned"),
    [
        ("Mixtral", True),
        ("ResNet", True),
        ("Switch Transformers", False),
        ("wav2vec2 with LayerDrop", False),
    ],
)
@on_ranks(2)
def test_an_architecture_matches_ddp(name, is_planned):
    pytest.importorskip("diffusers")
    from benchmarks.architectures import MOST_ERROR, compare_on_rank

    cause, error = compare_on_rank(name)
    assert error <= MOST_ERROR and (cause is None) == is_planned, cause
