"""Reads a `.pt2` archive without `torch.export.load`, which unpickles parts of it.

The graph is JSON, which `screening` checks before PyTorch sees it. Weights are raw bytes.
"""

from __future__ import annotations

import io
import json
import re
import zipfile
import zlib
from typing import Any, NamedTuple

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram

from parcomp.errors import ParcompError
from parcomp.importers.torch.exporting import first_line, quiet
from parcomp.importers.torch.screening import screen
from parcomp.importers.torch.sources import module_path
from parcomp.importers.unsupported import Unsupported
from parcomp.ir.op import require
from parcomp.support.files import MAX_FILE_BYTES

_MODEL = re.compile(r"(?P<root>[^/]+)/models/(?P<name>[^/]+)\.json")
_AGAIN = "write it again with torch.export.save"


class Archive(NamedTuple):
    program: ExportedProgram
    without_values: set[str]
    """The tensors that were meta or fake ones when they were saved."""
    unsupported: Unsupported
    """The ops that were taken out of the program unseen."""


def read_archive(data: bytes, name: str) -> Archive:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as files, quiet():
            return _read(files, name)
    except ParcompError as error:
        raise ParcompError(error.message, name) from None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise ParcompError(f"the archive is damaged or cut short; {_AGAIN}", name) from None
    except Exception as error:
        # PyTorch's reader meets a malformed graph with errors of any type.
        cause = first_line(error)
        raise ParcompError(f"cannot read the program ({cause}); {_AGAIN}", name) from error


def _read(files: zipfile.ZipFile, name: str) -> Archive:
    unpacked = sum(entry.file_size for entry in files.infolist())
    require(unpacked <= MAX_FILE_BYTES, "the archive is too large; export it on the meta device")
    models = [match for path in files.namelist() if (match := _MODEL.fullmatch(path))]
    require(
        models,
        "this zip file holds no exported program (a checkpoint has no graph); write one with "
        "torch.export.save(torch.export.export(model, inputs), path)",
    )
    require(len(models) == 1, f"the archive holds {len(models)} programs; save each on its own")
    root, model = models[0]["root"], models[0]["name"]

    document = json.loads(files.read(models[0].string))
    unsupported = screen(document, name)
    without_values: set[str] = set()
    state, constants = (
        _tensors(files, f"{root}/data/{kind}", f"{model}_{kind}_config.json", without_values)
        for kind in ("weights", "constants")
    )
    serialized = serialize._dict_to_dataclass(schema.ExportedProgram, document)
    program = serialize.ExportedProgramDeserializer().deserialize(serialized, state, constants)
    _tie_again(program, without_values)
    return Archive(program, without_values, unsupported)


def _tensors(
    files: zipfile.ZipFile, folder: str, index: str, without_values: set[str]
) -> dict[str, Any]:
    require(f"{folder}/{index}" in files.namelist(), f"its weights are missing or old; {_AGAIN}")
    tensors = {}
    memories: dict[str, torch.UntypedStorage] = {}
    for name, entry in json.loads(files.read(f"{folder}/{index}"))["config"].items():
        require(
            not entry["use_pickle"],
            f"{name!r} is pickled, and reading it could run code; make it a plain tensor",
        )
        meta, path = entry["tensor_meta"], f"{folder}/{entry['path_name']}"
        dtype = serialize.deserialize_scalar_type(meta["dtype"])
        shape, strides = ([int(n["as_int"]) for n in meta[key]] for key in ("sizes", "strides"))
        if files.getinfo(path).file_size:
            if path not in memories:
                raw = torch.frombuffer(bytearray(files.read(path)), dtype=torch.uint8)
                memories[path] = raw.untyped_storage()
            flat = torch.empty(0, dtype=dtype).set_(memories[path])
            tensor = flat.as_strided(shape, strides, meta["storage_offset"]["as_int"])
        elif meta["device"]["type"] == "meta":
            tensor = torch.empty(shape, dtype=dtype, device="meta")
        else:
            tensor = torch.zeros((), dtype=dtype).expand(shape)
        if tensor.numel() and path not in memories:
            without_values.add(name)
        trained = meta["requires_grad"]
        tensors[name] = torch.nn.Parameter(tensor, trained) if entry["is_param"] else tensor
    return tensors


def _tie_again(program: ExportedProgram, without_values: set[str]) -> None:
    """Tensors without bytes do not show that they are tied. The graph does: it leaves one name
    unused, and the module that has this name reads the other one."""
    names, state = program.graph_signature.inputs_to_parameters, program.state_dict
    nodes = {
        names[node.name]: node
        for node in program.graph.find_nodes(op="placeholder")
        if names.get(node.name) in without_values
    }
    borrowed: dict[tuple[Any, ...], str] = {}
    for name, node in nodes.items():
        for reader in {module_path(user) for user in node.users}:
            if reader and not name.startswith(f"{reader}."):
                borrowed[reader, state[name].shape, state[name].dtype] = name
    for name, node in nodes.items():
        twin = borrowed.get((name.rpartition(".")[0], state[name].shape, state[name].dtype))
        if twin and not node.users:
            state[name] = state[twin]
