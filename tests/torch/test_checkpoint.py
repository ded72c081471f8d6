"""Checkpoints across plans and rank counts, and with plain PyTorch on the other side."""

import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
import torch.distributed as dist
from torch.testing import assert_close

from parcomp.errors import ParcompError
from parcomp.torch import load, parallelize, save
from tests.torch.models import Language, Perceptron, batch, made, train
from tests.torch.ranks import call, on_ranks

SAMPLE = Path(__file__).parents[1] / "formats" / "v1" / "torch-checkpoint"
MEGATRON = {"0.weight": (2, 1), "3.weight": (1, 2)}


def adam(model, rate=0.01):
    matrices, rest = ([p for p in model.parameters() if (p.ndim > 1) == big] for big in (1, 0))
    groups = [{"params": matrices}, {"params": rest, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, rate, eps=1e-4)


def session(folder, kind, arguments, stop, options):
    """Resumes if it can, trains up to step `stop`, and saves."""
    resumes = (folder / ".metadata").exists()
    model = parallelize(made(kind, *arguments, seed=int(resumes)), batch(kind), **options)
    optimizer = adam(model, 5.0 if resumes else 0.01)
    first = load(folder, model, optimizer)["step"] if resumes else 0
    losses = train(model, optimizer, kind, range(first, stop))
    save(folder, model, optimizer, {"step": stop})
    return losses.tolist()


def test_training_resumes_under_another_plan_and_rank_count(tmp_path):
    pins = {"tokens.weight": (4, 1), "qkv.weight": (2, 2)}
    losses = call(4, session, tmp_path, Language, (), 2, {"pins": pins})[0]
    losses += call(2, session, tmp_path, Language, (), 4, {"random_plan": 5})[0]
    plain = made(Language)
    optimizer = adam(plain)
    assert losses == pytest.approx(train(plain, optimizer, Language, range(4)).tolist(), 1e-9)
    assert len(list(tmp_path.glob("shards-*"))) == 1

    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    other = made(Language, seed=9)
    other_optimizer = adam(other)
    train(other, other_optimizer, Language, [0])
    state = dict(zip(("model", "optimizer"), get_state_dict(other, other_optimizer)))
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=tmp_path)
    assert_close(state["model"], dict(plain.state_dict()))
    assert_close(state["optimizer"]["state"]["qkv.weight"], optimizer.state[plain.qkv.weight])


def test_dropout_resumes_with_the_same_masks(tmp_path):
    whole = call(2, session, tmp_path / "whole", Perceptron, (0.5,), 3, {})[0]
    parts = call(2, session, tmp_path / "parts", Perceptron, (0.5,), 1, {})[0]
    parts += call(4, session, tmp_path / "parts", Perceptron, (0.5,), 3, {"pins": MEGATRON})[0]
    assert parts == pytest.approx(whole, 1e-9)


@on_ranks(4)
def test_strided_and_empty_pieces_are_stored_as_boxes(tmp_path):
    from parcomp.sharding.layout import Axis, Layout
    from parcomp.sharding.shards import cut
    from parcomp.torch import storage

    whole, rank = torch.arange(24.0 * 5).view(24, 5), dist.get_rank()
    strided = Layout(((Axis(3, 0), Axis(2, 1)), (Axis(2, 2),)))
    uneven = Layout(((), (Axis(4, 1),)))
    for source, target in ((strided, uneven), (uneven, strided)):
        sent, wanted = (torch.tensor(cut(whole.numpy(), x, rank)) for x in (source, target))
        storage.write(tmp_path, {"w": storage.Piece(sent, (24, 5), source)})
        found = torch.zeros_like(wanted)
        storage.Reader(tmp_path).read({"w": storage.Piece(found, (24, 5), target)})
        assert_close(found, wanted)


@on_ranks(2)
def test_ordinary_checkpoints_fill_a_meta_module(tmp_path):
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_model

    plain = made(Language, seed=3)
    if dist.get_rank() == 0:
        save_model(plain, tmp_path / "model.safetensors")  # It keeps one name of a tied weight.
    dcp.save(plain.state_dict(), checkpoint_id=tmp_path / "plain")
    with torch.device("meta"):
        empty = Language().double()
    path, pins = tmp_path / "model.safetensors", {"tokens.weight": (2, 1)}
    model = parallelize(empty, batch(Language), weights=path, pins=pins)
    assert_close(model.full_state_dict(), dict(plain.state_dict()))
    model.load_state_dict(made(Language).state_dict())
    assert_close(model.full_state_dict(), dict(made(Language).state_dict()))
    load(tmp_path / "plain", model)
    assert_close(model(*batch(Language)), plain(*batch(Language)))


def killed_while_saving(folder):
    model = parallelize(made(Perceptron, seed=7), batch(Perceptron))
    with mock.patch("pathlib.Path.replace", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
        save(folder, model, metadata={"step": 99})


def resume_from_version_1(folder):
    """The sample holds the first step of this run, which plain PyTorch repeats."""
    plain = made(Perceptron)
    plain_optimizer = adam(plain)
    train(plain, plain_optimizer, Perceptron, [0])
    model = parallelize(made(Perceptron, seed=1), batch(Perceptron), pins=MEGATRON)
    optimizer = adam(model, 5.0)
    assert load(folder, model, optimizer) == {"step": 1}
    assert_close(model.full_state_dict(), dict(plain.state_dict()), rtol=0, atol=1e-12)
    # Each element of the moments, and each group's settings, shapes the next steps.
    train(plain, plain_optimizer, Perceptron, [1, 2])
    train(model, optimizer, Perceptron, [1, 2])
    assert_close(model.full_state_dict(), dict(plain.state_dict()), rtol=0, atol=1e-12)


def test_a_save_that_is_killed_leaves_the_last_checkpoint_whole(tmp_path):
    folder = Path(shutil.copytree(SAMPLE, tmp_path / "run"))
    with pytest.raises(ParcompError, match="rank 0 died of SIGKILL"):
        call(2, killed_while_saving, folder)
    assert len(list(folder.glob("shards-*"))) == 2
    call(2, resume_from_version_1, folder)
    call(2, session, folder, Perceptron, (), 2, {})
    assert len(list(folder.glob("shards-*"))) == 1


@on_ranks(2)
def test_a_save_harms_neither_the_last_checkpoint_nor_the_users_folders(tmp_path):
    run = tmp_path / "run"
    theirs = run / "shards-000000001000"
    if dist.get_rank() == 0:
        shutil.copytree(SAMPLE, run)
        shutil.copytree(next(run.glob("shards-*")), theirs)
    model = parallelize(made(Perceptron), batch(Perceptron), pins=MEGATRON)
    for other, message in [(tmp_path / "own disk", "hosts share"), ("gs://b/run", "gs:// URL")]:
        for culprit in range(2):
            with pytest.raises(ParcompError, match=message):
                save(other if dist.get_rank() == culprit else run, model)
    with pytest.raises(ParcompError, match="s3:// URL"):
        load("s3://bucket/run", model)
    resume_from_version_1(run)
    save(run, model, metadata={"step": 2})
    assert load(run, model) == {"step": 2}
    assert len(list(run.iterdir())) == 3 and len(list(theirs.iterdir())) == 2


@on_ranks(2)
def test_wrong_checkpoints_are_refused_by_cause(tmp_path):
    model = parallelize(made(Perceptron), batch(Perceptron), pins=MEGATRON)
    other = parallelize(torch.nn.Sequential(torch.nn.Linear(6, 4)), torch.ones(2, 6))
    save(tmp_path / "other", other)
    save(tmp_path / "bare", model)
    save(tmp_path / "cut", model)
    for file in (tmp_path / "cut").glob("*/*.distcp"):
        file.write_bytes(b"")
    stranger = torch.optim.SGD(made(Perceptron).parameters())
    for attempt, message in [
        (lambda: load(tmp_path / "nothing", model), "no such file"),
        (lambda: load(tmp_path / "other", model), "there is no tensor '3.weight'"),
        (lambda: load(tmp_path / "bare", other), r"0.weight has the shape \[10, 6\]"),
        (lambda: load(tmp_path / "bare", model, adam(model)), "is not in this checkpoint"),
        (lambda: load(tmp_path / "cut", model), "cannot read the checkpoint"),
        (
            lambda: load(SAMPLE, model, torch.optim.SGD(model.parameters())),
            "other parameter groups",
        ),
        (lambda: save(tmp_path / "new", model, stranger), "not the parallel module's"),
        (
            lambda: save(tmp_path / "new", model, metadata={"path": tmp_path}),
            "metadata must hold only",
        ),
        (lambda: save(tmp_path / "bare" / ".metadata", model), "cannot write the checkpoint"),
    ]:
        with pytest.raises(ParcompError, match=message):
            attempt()
