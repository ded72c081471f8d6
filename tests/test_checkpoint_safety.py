"""A save replaces the last checkpoint by a complete one or not at all, and harms nothing else."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from parcomp.checkpoint import Checkpoint, Sharded, save
from parcomp.errors import ParcompError
from parcomp.sharding.layout import Axis, Layout
from parcomp.sharding.spec import Spec

SAMPLE = Path(__file__).parent / "formats" / "v1" / "checkpoint"
ROWS = Layout(((Axis(4, 1),), ()))
TABLE = np.arange(24, dtype=np.float32).reshape(8, 3)
SPEC = Spec((8, 3), "f32")


class Aborted(BaseException):
    """Stands for a kill: no handler of errors sees it."""


def state(step, ranks=range(4)):
    shards = np.split(TABLE + 100 * step, 4)
    return {"w": Sharded(SPEC, ROWS, {rank: shards[rank] for rank in ranks})}


def assert_holds(folder, step):
    assert Checkpoint(folder).metadata == {"step": step}
    np.testing.assert_array_equal(Checkpoint(folder).read("w"), TABLE + 100 * step)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_together(parts, step, abort_at=None):
    """Each `(folder, tensors)` is one process's. Gives what each raised; a hang fails the test."""
    meeting = threading.Barrier(len(parts), timeout=20)

    def process(folder, tensors):
        passed = []

        def barrier():
            meeting.wait()
            if len(passed) == abort_at:
                raise Aborted
            passed.append(True)

        try:
            save(folder, tensors, {"step": step}, barrier)
        except (ParcompError, Aborted) as error:
            return error

    with ThreadPoolExecutor(len(parts)) as pool:
        return list(pool.map(process, *zip(*parts)))


@pytest.fixture
def run(tmp_path):
    save(tmp_path / "run", state(1), {"step": 1})
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([0, 1], "rank 2's shard of w is missing"),
        ([2, 3], "rank 0 has not"),
        ([], "rank 0 has not"),
    ],
)
def test_a_save_without_all_ranks_is_refused(run, ranks, message):
    with pytest.raises(ParcompError, match=message):
        save(run, state(2, ranks), {"step": 2})
    assert_holds(run, 1)


def test_an_aborted_save_does_not_complete_a_later_one(run):
    save_together([(run, state(2))], 2, abort_at=1)
    assert len(list(run.glob("save-*/rank-3.safetensors"))) == 2
    with pytest.raises(ParcompError, match="rank 2's shard"):
        save(run, state(3, [0, 1]), {"step": 3})
    assert_holds(run, 1)


@pytest.mark.parametrize("seed", range(8))
def test_any_history_of_saves_leaves_one_whole_step(run, tmp_path, seed):
    rng, last = random.Random(seed), 1
    for step in range(2, 14):
        groups = rng.choice([[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[3], [0, 2], [1]]])
        parts = [(run, state(step, ranks)) for ranks in groups]
        fault = rng.choice(["none", "abort", "absent process", "own disk"]) if parts[1:] else "none"
        victim = rng.randrange(len(parts))
        if fault == "absent process":
            del parts[victim]
        if fault == "own disk":
            parts[victim] = (tmp_path / "own", parts[victim][1])
        abort_at = rng.randrange(4) if fault == "abort" else None
        errors = save_together(parts, step, abort_at)
        assert [error is None for error in errors] == [fault == "none"] * len(parts)
        if fault == "none" or abort_at in (2, 3):
            last = step
        assert_holds(run, last)
        if fault == "none":
            assert len(list(run.iterdir())) == 2
    assert not (tmp_path / "own" / "checkpoint.json").exists()


COLUMNS = Layout(((), (Axis(4, 1),)))
OTHER_PROCESS = {
    "is not rank 2's shard": {"w": Sharded(SPEC, ROWS, {2: TABLE[0], 3: TABLE[:2]})},
    "there are no tensors": {},
    "rank 3's shard of w is missing": state(2, [2]),
    "has extra": state(2, [2, 3]) | {"extra": state(2, [2, 3])["w"]},
    "does not expect": {"w": Sharded(SPEC, COLUMNS, {2: TABLE[:, :1], 3: TABLE[:, :0]})},
}


@pytest.mark.parametrize("message", OTHER_PROCESS)
def test_a_refusal_reaches_every_process_with_its_cause(run, message):
    before = files(run)
    errors = save_together([(run, state(2, [0, 1])), (run, OTHER_PROCESS[message])], 2)
    assert all(message in str(error) for error in errors)
    assert files(run) == before


def test_a_process_that_cannot_even_start_leaves_none_waiting(run):
    errors = save_together([(run, state(2, [0, 1])), ("gs://bucket/run", state(2, [2, 3]))], 2)
    assert all(errors)
    assert_holds(run, 1)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (Layout(((), ()), partial=(Axis(4, 1),)), "reduce its partial shards"),
        (Layout(((Axis(2, 1),), (Axis(2, 1),))), "overlap"),
        (Layout(((),)), "cannot split"),
    ],
)
def test_a_layout_that_could_not_be_read_back_is_refused(run, layout, message):
    with pytest.raises(ParcompError, match=message):
        save(run, {"w": Sharded(SPEC, layout, dict.fromkeys(range(4), TABLE))})
    assert_holds(run, 1)


def test_the_users_folders_and_files_are_left_alone(run):
    save_together([(run, state(2))], 2, abort_at=1)
    shutil.copytree(run / "save-1", run / "save-1000")
    shutil.copytree(run / "save-2", run / "save-3")
    (run / "save-4").mkdir()
    (run / "save-5").symlink_to(run / "save-1000")
    theirs = files(run / "save-1000") | files(run / "save-3")
    (run / "save-1" / "notes.txt").write_text("mine")
    for step in (3, 4):
        save(run, state(step), {"step": step})
        assert_holds(run, step)
    assert files(run / "save-1000") | files(run / "save-3") == theirs
    assert files(run / "save-1") == {run / "save-1" / "notes.txt": b"mine"}
    assert not list((run / "save-4").iterdir()) and (run / "save-5").is_symlink()
    assert not (run / "save-2").exists()


def test_a_checkpoint_of_version_1_is_replaced_cleanly(tmp_path):
    run = shutil.copytree(SAMPLE, tmp_path / "run")
    save(run, state(8), {"step": 8})
    assert_holds(run, 8)
    assert sorted(path.name for path in run.iterdir()) == ["checkpoint.json", "save-2"]


def test_a_loss_of_nan_in_the_metadata_reads_back(run):
    save(run, state(2), {"loss": float("nan")})
    assert np.isnan(Checkpoint(run).metadata["loss"])


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), "FILE:///run"])
def test_urls_are_refused_by_name(run, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for attempt in (lambda to: save(to, state(2)), Checkpoint, Checkpoint(run).export):
        with pytest.raises(ParcompError, match=f"{str(url).partition(':')[0]}:// URL"):
            attempt(url)
    assert list(tmp_path.iterdir()) == [run]
