import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from parcomp import checkpoint
from parcomp.checkpoint import Checkpoint, Sharded
from parcomp.errors import ParcompError
from parcomp.sharding.layout import Axis, Layout, fits
from parcomp.sharding.shards import cut
from parcomp.sharding.spec import DTYPES, Spec, dtype_of, numpy_dtype

SAMPLE = Path(__file__).parent / "formats" / "v1" / "checkpoint"
ROWS = Layout(((Axis(4, 1),), ()))
TABLE = np.arange(30, dtype=np.float32).reshape(5, 6)


def sharded(array, layout, ranks):
    spec = Spec(array.shape, dtype_of(array))
    return Sharded(spec, layout, {rank: cut(array, layout, rank) for rank in ranks})


@st.composite
def plans(draw, shape):
    """A device count and a layout on it, which may be uneven, strided or hold copies."""
    dims, devices = [[] for _ in shape], 1
    for size in draw(st.lists(st.sampled_from([2, 3]), max_size=3)):
        if (dim := draw(st.integers(-1, len(shape) - 1))) >= 0:
            dims[dim].insert(draw(st.integers(0, len(dims[dim]))), Axis(size, devices))
        devices *= size
    for axes, size in zip(dims, shape):
        if axes and draw(st.booleans()) and fits(size, (Axis(2, 0), *axes)):
            axes.insert(0, Axis(2, 0))
    return devices, Layout(tuple(tuple(a) if size else () for a, size in zip(dims, shape)))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.lists(st.sampled_from([0, 1, 5, 12, 24]), max_size=3), st.sampled_from(DTYPES))
def test_any_plan_reads_what_any_other_saved(tmp_path_factory, data, shape, dtype):
    array = np.random.default_rng(0).integers(0, 99, shape).astype(numpy_dtype(dtype))
    (before, old), (after, new) = data.draw(plans(shape)), data.draw(plans(shape))
    folder = tmp_path_factory.mktemp("saved")
    checkpoint.save(folder, {"w": sharded(array, old, range(before))})
    Checkpoint(folder).export(folder / "whole.safetensors")
    for source in (Checkpoint(folder), Checkpoint(folder / "whole.safetensors")):
        for rank in range(after):
            np.testing.assert_array_equal(
                source.read("w", new, rank), cut(array, new, rank), strict=True
            )


def test_copies_and_padding_are_not_stored(tmp_path):
    checkpoint.save(tmp_path, {"w": sharded(TABLE, ROWS, range(8))})
    stored = [load_file(file)["w"] for file in sorted(tmp_path.glob("save-1/*"))]
    np.testing.assert_array_equal(np.concatenate(stored), TABLE)


def test_a_rank_needs_only_the_files_that_hold_its_piece(tmp_path):
    checkpoint.save(tmp_path, {"w": sharded(TABLE, ROWS, range(4))})
    (tmp_path / "save-1/rank-0.safetensors").unlink()
    np.testing.assert_array_equal(Checkpoint(tmp_path).read("w", ROWS, 1), TABLE[2:4])
    with pytest.raises(ParcompError, match=r"rank-0\.safetensors: error: cannot read it"):
        Checkpoint(tmp_path).read("w")


def test_reads_a_folder_of_indexed_files_and_widens_floats(tmp_path):
    save_file({"a": TABLE.astype(numpy_dtype("bf16"))}, tmp_path / "1.safetensors")
    save_file({"b": -TABLE}, tmp_path / "2.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    source = Checkpoint(tmp_path)
    np.testing.assert_array_equal(source.read("a", spec=Spec((5, 6), "f32")), TABLE, strict=True)
    np.testing.assert_array_equal(source.read("b", ROWS, 1), -TABLE[2:4])


def _save_and_die(folder, renames):
    replace = os.replace

    def dying(*paths):
        nonlocal renames
        if not renames:
            os.kill(os.getpid(), signal.SIGKILL)
        renames -= 1
        replace(*paths)

    os.replace = dying
    checkpoint.save(folder, {"w": sharded(-TABLE, ROWS, range(4))}, {"step": 2})


@pytest.mark.parametrize("renames", [0, 2, 3])
def test_a_killed_save_leaves_the_last_checkpoint_whole(tmp_path, renames):
    checkpoint.save(tmp_path, {"w": sharded(TABLE, ROWS, range(4))}, {"step": 1})
    saver = multiprocessing.get_context("spawn").Process(
        target=_save_and_die, args=(tmp_path, renames)
    )
    saver.start()
    saver.join()
    assert saver.exitcode == -signal.SIGKILL
    assert Checkpoint(tmp_path).metadata == {"step": 1}
    np.testing.assert_array_equal(Checkpoint(tmp_path).read("w"), TABLE)
    checkpoint.save(tmp_path, {"w": sharded(TABLE + 1, Layout.whole(2), [0])})
    np.testing.assert_array_equal(Checkpoint(tmp_path).read("w"), TABLE + 1)
    assert len(list(tmp_path.glob("save-*"))) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade parcomp"),
        ('"tensors"', '"tensor"', "not a checkpoint index"),
        ("[4, 1]", "[0, 1]", "not a checkpoint index"),
        ("[5, 6]", "[5, 7]", "does not match"),
        ("{", "[", "not a checkpoint index"),
    ],
)
def test_a_damaged_manifest_is_refused(tmp_path, old, new, message):
    manifest = shutil.copytree(SAMPLE, tmp_path / "copy") / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(ParcompError, match=message):
        Checkpoint(manifest.parent).read("w")


def test_wrong_requests_are_refused_by_cause(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(
        (SAMPLE / "save-1/rank-0.safetensors").read_bytes()[:-4]
    )
    tensors = {"w": sharded(TABLE, ROWS, range(4))}
    for message, attempt in {
        "did you mean 'count'": lambda: Checkpoint(SAMPLE).read("counts"),
        "the model needs tensor<6x5xf32>": lambda: Checkpoint(SAMPLE).check(
            "w", Spec((6, 5), "f32")
        ),
        "the model needs tensor<5x6xi32>": lambda: Checkpoint(SAMPLE).check(
            "w", Spec((5, 6), "i32")
        ),
        "no such file": lambda: Checkpoint(tmp_path / "missing"),
        "not a complete safetensors file": lambda: Checkpoint(tmp_path),
        "plain JSON": lambda: checkpoint.save(tmp_path, tensors, {"step": np.int32(1)}),
        "cannot write it": lambda: checkpoint.save(tmp_path / "cut.safetensors", tensors),
    }.items():
        with pytest.raises(ParcompError, match=message):
            attempt()


@pytest.mark.parametrize(
    "damage",
    [
        {"layout": [[[2, 2]], [[2, 1]]]},
        {"layout": [[[1 << 31, 1]], []]},
        {"dtype": "i32"},
        {"shape": [1 << 40, 4]},
        {"shape": [0, 1 << 63], "layout": [[], []]},
    ],
)
def test_a_manifest_that_contradicts_the_files_is_refused(tmp_path, damage):
    layout = Layout(((Axis(2, 1),), (Axis(2, 2),)))
    checkpoint.save(tmp_path, {"w": sharded(TABLE[:4, :4], layout, range(4))})
    path = tmp_path / "checkpoint.json"
    manifest = json.loads(path.read_text())
    manifest["tensors"]["w"] |= damage
    path.write_text(json.dumps(manifest))
    with pytest.raises(ParcompError, match="restore"):
        Checkpoint(tmp_path).read("w")
