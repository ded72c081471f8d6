"""The text in a checkpoint: its manifest, a safetensors header and an index of such files.

The tensors stay as they were saved, so whatever is read back must equal them.
"""

import json
import tempfile
from functools import cache
from pathlib import Path
from random import Random

import numpy as np

from fuzz.differential import Outcome
from fuzz.layouts import random_layout
from fuzz.programs import random_array
from parcomp.checkpoint import Checkpoint, Sharded, save
from parcomp.checkpoint.format import MANIFEST, save_folder, write_tensors
from parcomp.sharding.shards import cut
from parcomp.sharding.spec import Spec

SPECS = {
    "weight": Spec((8, 6), "f32"),
    "bias": Spec((5,), "bf16"),
    "tokens": Spec((4, 4), "i32"),
    "step": Spec((), "i64"),
}
ARRAYS = {name: random_array(spec, name, seed=2) for name, spec in SPECS.items()}
DEVICES = 4
_PLAIN_FILE = "model.safetensors"
_LENGTH_BYTES = 8
"""A safetensors file begins with the length of its header."""


@cache
def _saved():
    """A temporary folder with a sharded checkpoint, and a plain file of the same tensors."""
    folder, rng, tensors = tempfile.TemporaryDirectory(), Random(0), {}
    for first_rank, (name, array) in zip((0, 0, DEVICES, 0), ARRAYS.items()):
        layout = random_layout(rng, array.shape, DEVICES)
        while len(layout.axes) < array.ndim:
            layout = random_layout(rng, array.shape, DEVICES)
        pieces = {first_rank + rank: cut(array, layout, rank) for rank in range(DEVICES)}
        tensors[name] = Sharded(SPECS[name], layout, pieces, first_rank)
    save(folder.name, tensors, {"loss": 0.5})
    write_tensors(Path(folder.name, _PLAIN_FILE), ARRAYS, {"format": "pt"})
    return folder


def _header_and_data():
    content = Path(_saved().name, _PLAIN_FILE).read_bytes()
    end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    return content[_LENGTH_BYTES:end], content[end:]


def manifest(number):
    document = json.loads(Path(_saved().name, MANIFEST).read_text())
    return json.dumps(document, indent=number % 2 or None)


def header(_):
    return _header_and_data()[0].decode()


def index(number):
    document = {"metadata": {"total_size": 274}, "weight_map": dict.fromkeys(SPECS, _PLAIN_FILE)}
    return json.dumps(document, indent=number % 2 or None)


def _read_back(path):
    checkpoint = Checkpoint(path)
    for name in checkpoint.specs:
        checkpoint.read(name)
    for name, array in ARRAYS.items():
        if not np.array_equal(checkpoint.read(name, spec=SPECS[name]), array):
            return Outcome("wrong value", f"{name} is not what was saved")


def read_manifest(path):
    save_folder(path.parent, 1).symlink_to(save_folder(Path(_saved().name), 1))
    return _read_back(path.rename(path.with_name(MANIFEST)).parent)


def read_header(path):
    text = path.read_bytes()
    path.write_bytes(len(text).to_bytes(_LENGTH_BYTES, "little") + text + _header_and_data()[1])
    return _read_back(path)


def read_index(path):
    path.with_name(_PLAIN_FILE).symlink_to(Path(_saved().name, _PLAIN_FILE))
    return _read_back(path.rename(path.with_name(f"{_PLAIN_FILE}.index.json")))
