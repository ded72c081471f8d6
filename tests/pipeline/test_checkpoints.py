"""Training resumes under any plan from a checkpoint of any other, with or without stages."""

import functools
import itertools
import json

import numpy as np
import pytest

import parcomp
from parcomp import nn
from parcomp.checkpoint import Checkpoint, Sharded, save
from parcomp.engines import simulator
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.sharding.shards import cut
from tests.test_checkpoint_safety import ROWS, SPEC, TABLE, assert_holds, save_together, state

pytest.importorskip("safetensors")

RNG = np.random.default_rng(0)
BATCH = {"x": RNG.normal(size=(12, 6)).astype("f4"), "y": RNG.normal(size=(12, 6)).astype("f4")}
PLANS = {
    "no stages": {"devices": 4},
    "two stages": {"devices": 6, "stages": 2, "schedule": "interleaved", "micro_batches": 2},
    "three stages": {"devices": 6, "stages": 3, "schedule": "1f1b", "micro_batches": 2},
}


class Net(nn.Layer):
    def __init__(self):
        self.layers = [nn.Dense(6, 6) for _ in range(4)]

    def forward(self, x, y):
        for layer in self.layers:
            x = nn.tanh(layer(x))
        return nn.mean_squared_error(x, y)


def step_of(net, plan):
    options = {"optimizer": parcomp.Adam(0.05), "random_plan": 3} | PLANS[plan]
    return nn.parallelize(net, *BATCH.values(), **options)


planned = functools.cache(lambda plan: step_of(Net(), plan))


@functools.cache
def losses_on_one_device():
    step = nn.parallelize(Net(), *BATCH.values(), optimizer=parcomp.Adam(0.05), devices=1)
    return [step(*BATCH.values()) for _ in range(len(PLANS))]


def trained(plan, read):
    """The loss of one step, and the state after it by rank of the whole job."""
    step = planned(plan)
    function = Function(step.lowered)
    ranks = range(function.devices)
    shards = [
        [read(a.name, a.layout, rank) for rank in ranks]
        if a.name in step.state
        else [cut(BATCH[a.name], a.layout, rank) for rank in ranks]
        for a in function.arguments
    ]
    outputs, tensors = simulator.run(step.lowered, shards), {}
    for result, spec, pieces in zip(function.results, function.output_specs, outputs):
        if result.updates is not None:
            name = function.arguments[result.updates].name
            first = step.plan.argument_stages[name] * function.devices
            tensors[name] = Sharded(spec, result.layout, dict(enumerate(pieces, first)), first)
    return outputs[0][0], tensors


def seen_by(rank, tensors):
    return {
        name: x._replace(pieces={rank: x.pieces[rank]} if rank in x.pieces else {})
        for name, x in tensors.items()
    }


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(PLANS, 2)))
def test_training_resumes_under_another_plan(tmp_path, before, after):
    first = planned(before).state
    _, tensors = trained(before, lambda name, layout, rank: cut(first[name].numpy(), layout, rank))
    assert len({x.first_rank for x in tensors.values()}) == planned(before).plan.stages
    processes = [(tmp_path, seen_by(rank, tensors)) for rank in range(PLANS[before]["devices"])]
    assert not any(save_together(processes, step=1))

    second, tensors = trained(after, Checkpoint(tmp_path).read)
    save(tmp_path, tensors)
    third, _ = trained(before, Checkpoint(tmp_path).read)
    np.testing.assert_allclose([second, third], losses_on_one_device()[1:], rtol=1e-5)


def test_steps_of_one_model_share_its_weights_whatever_their_stages():
    def losses(plans):
        net = Net()
        steps = [
            nn.parallelize(net, *BATCH.values(), optimizer="sgd", learning_rate=0.5, **x)
            for x in plans
        ]
        return [step(*BATCH.values()) for step in steps]

    np.testing.assert_allclose(losses(PLANS.values()), losses([{"devices": 1}] * 3), rtol=1e-5)


def on_second_stage(step):
    return {"w": Sharded(SPEC, ROWS, dict(enumerate(np.split(TABLE + 100 * step, 4), 4)), 4)}


def test_a_first_stage_without_tensors_need_not_lead(tmp_path):
    processes = [(tmp_path, seen_by(rank, on_second_stage(1))) for rank in range(8)]
    assert not any(save_together(processes, step=1))
    assert_holds(tmp_path, 1)


def test_a_save_without_some_stage_is_refused(tmp_path):
    save(tmp_path, state(1), {"step": 1})
    absent = on_second_stage(2)["w"]._replace(pieces={})
    with pytest.raises(ParcompError, match="rank 4's shard of late is missing"):
        save(tmp_path, state(2) | {"late": absent})
    assert_holds(tmp_path, 1)


def test_pieces_numbered_within_their_stage_are_refused(tmp_path):
    with pytest.raises(ParcompError, match="piece of rank 0, but its stage begins at rank 4"):
        save(tmp_path, {"w": state(1)["w"]._replace(first_rank=4)})


def test_processes_must_agree_on_the_stage(tmp_path):
    moved = {"w": Sharded(SPEC, ROWS, {3: TABLE[:2]}, first_rank=3)}
    errors = save_together([(tmp_path, state(1, range(3))), (tmp_path, moved)], step=1)
    assert all(errors) and not (tmp_path / "checkpoint.json").exists()


def test_the_index_names_a_first_rank_only_for_later_stages(tmp_path):
    save(tmp_path, state(1) | {"late": on_second_stage(1)["w"]})
    tensors = json.loads((tmp_path / "checkpoint.json").read_text())["tensors"]
    assert "first_rank" not in tensors["w"] and tensors["late"]["first_rank"] == 4
