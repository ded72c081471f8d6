"""`auto_shard` plans the whole job once: the optimizer's state, micro-batches and stages."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from parcomp.errors import ParcompError
from parcomp.passes.planning.strategies import SearchStrategiesPass
from parcomp.torch import auto_shard, forward_backward, plan_of
from parcomp.torch.rank_program import RankProgram
from tests.torch.beside_ddp import (
    all_planned,
    assert_same_gradients,
    assert_same_step,
    built,
    pair,
    whole,
)
from tests.torch.ranks import on_ranks

WORDS = 30


class Decoder(nn.Module):
    """Its embedding is tied, so that two stages need it."""

    def __init__(self, width=8):
        super().__init__()
        self.table = nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, tokens, labels):
        x = self.table(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        logits = x @ self.table.weight.T
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def text(count=4, length=6):
    """Ranks and rows have unequal numbers of labels."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens, labels = torch.randint(WORDS, (2, count, length), generator=generator)
    labels[0, : 1 + dist.get_rank()] = -100
    return tokens, labels


def loss_only(output):
    return output["loss"] * (1 + dist.get_rank())


def counting(kind, method):
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def assert_whole_step_matches(model, reference, *batch):
    model.zero_grad(), reference.zero_grad()
    scale = 0.25 * (1 + dist.get_rank())
    for _ in range(2):
        with counting(RankProgram, "forward") as passes, counting(RankProgram, "step") as steps:
            loss = forward_backward(model, *batch, loss_scale=scale)
        (expected := reference(*batch)["loss"]).mul(scale).backward()
    assert passes.call_count + steps.call_count == 1
    assert_close(loss, expected)
    assert_same_gradients(model, reference)


@on_ranks(4)
def test_the_optimizers_state_counts_and_is_split_to_fit():
    def sharded(**options):
        return auto_shard(built(lambda: Decoder(256), torch.float32), text(), **options)

    model = sharded(optimizer="sgd", mode="data-parallel")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    with_state = plan_of(sharded(mode="data-parallel")).peak_memory
    assert with_state - plan_of(model).peak_memory == pytest.approx(2 * weights, rel=0.05)
    model = sharded(memory_limit=2 * weights)
    assert plan_of(model).peak_memory <= 2 * weights
    assert 4 * sum(parameter.to_local().nbytes for parameter in model.parameters()) < 2 * weights


@on_ranks(2)
def test_a_new_length_and_a_short_batch_need_no_search(tmp_path):
    with all_planned():
        model, reference = pair(Decoder, *text(), pins={"layers.1.weight": (2, 1)})
        first = plan_of(model)
        with counting(SearchStrategiesPass, "transform") as searches:
            for batch in (text(length=9), text(count=1), text()):
                assert_same_step(model, reference, *batch, loss_of=loss_only)
                assert plan_of(model).slices["layers.1.weight"] == (4, 8)
                assert (
                    plan_of(model).strategies["layers.1.matmul"]
                    == first.strategies["layers.1.matmul"]
                )
            first.save(path := tmp_path / f"plan{dist.get_rank()}.json")
            again = auto_shard(built(Decoder), text(), plan=path)
        tokens, labels = text()
        for wrong in ((tokens + WORDS, labels), (tokens, labels.abs())):
            with pytest.raises(IndexError, match=r"test_job.py:\d+.* is out of range"):
                model(*wrong)
    assert not searches.called and plan_of(again).strategies == first.strategies


class Probed(Decoder):
    def __init__(self):
        super().__init__()
        self.probe = nn.Linear(8, 64)

    def forward(self, tokens, labels):
        return super().forward(tokens, labels) | {"logits": self.probe(self.table(tokens))}


@on_ranks(2)
def test_outputs_that_nobody_reads_cost_no_traffic():
    by_words = {"pins": {"probe.weight": (2, 1)}}
    model = auto_shard(built(Probed), text(), **by_words)
    with_logits = plan_of(model).bytes_sent
    forward_backward(model, *text())
    assert plan_of(model).bytes_sent < with_logits
    model = auto_shard(built(Probed), text(), outputs=["loss"], **by_words)
    logits = model(*text())["logits"].float()
    assert plan_of(model).bytes_sent < with_logits
    for read in (lambda: logits.shape, lambda: logits[0], lambda: torch.argmax(logits)):
        with pytest.raises(ParcompError, match="this output was not computed"):
            read()
    with pytest.raises(ParcompError, match="found no loss"):
        forward_backward(auto_shard(nn.Linear(2, 2)), torch.ones(2))


@on_ranks(2)
def test_micro_batches_keep_each_ranks_own_mean():
    with all_planned():
        model, reference = pair(Decoder, *text(), micro_batches=2, recompute="full")
        for batch in (text(), text(count=3), text(count=1)):
            assert_whole_step_matches(model, reference, *batch)
            assert plan_of(model).micro_batches == 2
        assert_same_step(model, reference, *text(), loss_of=loss_only)


class Product(nn.Module):
    """Two products, so that each of two stages has one."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.ones(1, 1)) for _ in range(2))

    def forward(self, x):
        return (x[..., None] @ self.first @ self.second).sum(1).mean()


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(("steps", "gradient"), [([[1], [1]], 2), ([[1, 2], [3, 4, 5]], 15)])
@on_ranks(2)
def test_a_further_step_of_any_length_adds_to_what_was_accumulated(steps, gradient, stages):
    batches = [torch.tensor([row] * 2, dtype=torch.float32) for row in steps]
    with all_planned():
        model = auto_shard(Product(), batches[0], stages=stages, micro_batches=2)
        for batch in batches:
            forward_backward(model, batch)
            assert (plan_of(model).stages, plan_of(model).micro_batches) == (stages, 2)
    assert [whole(x.grad).item() for x in model.parameters()] == [gradient] * 2


@on_ranks(2)
def test_a_recipe_and_its_plan_file(tmp_path):
    with all_planned():
        model, reference = pair(Probed, *text(), recipe="pp=2")
        assert_whole_step_matches(model, reference, *text())
        plan_of(model).save(path := tmp_path / f"plan{dist.get_rank()}.json")
        again = auto_shard(built(Probed), text(), plan=path)
    for plan in map(plan_of, (model, again)):
        assert (plan.stages, plan.micro_batches) == (2, 4)


@on_ranks(4)
def test_a_pipeline_of_two_stages():
    with all_planned():
        model, reference = pair(Decoder, *text(), stages=2, micro_batches=4)
        assert_whole_step_matches(model, reference, *text())
        assert_whole_step_matches(model, reference, *text(count=2, length=5))
        assert plan_of(model).stages == 2
        assert_same_step(model, reference, *text())
    assert model.layers[0].weight.to_local().numel() <= 8 * 8 // 2
