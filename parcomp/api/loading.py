"""Getting a module: from a file of any format, or from a builder."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from parcomp.api import plan_file
from parcomp.errors import ParcompError
from parcomp.importers import serialized
from parcomp.importers.transformers import configs, from_config
from parcomp.ir import verifier
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function
from parcomp.ir.parser import parse
from parcomp.support.files import StrPath, decode_text, read_bytes

_ZIP = b"PK\x03\x04"
_FIRST_DIALECT = re.compile(
    r'//.*|(?:(?:%[^\s=]++\s*+=\s*+"?)|[{,] ?)'
    r"(nn|dist|control|xla|stablehlo|chlo|mhlo|sdy|jax|tf)\.\w"
    r'|"(?:[^"\\\n]++|\\.)*+"'
)
"""An op's or an attribute's dialect. Comments and strings match too, so that they are skipped."""


def from_text(text: str, name: str, first_line: int = 1) -> ModuleOp:
    """IR of ours or StableHLO, whichever the first op or attribute belongs to."""
    serialized.refuse_other_dialects(text, name)
    dialect = next((match[1] for match in _FIRST_DIALECT.finditer(text) if match[1]), "nn")
    if dialect in ("nn", "dist", "control", "xla"):
        return parse(text, name, first_line)
    from parcomp.importers.stablehlo import from_stablehlo

    return from_stablehlo("\n" * (first_line - 1) + text, name)


def is_archive(data: bytes) -> bool:
    return data.startswith(_ZIP)


def from_bytes(
    data: bytes,
    name: str,
    batch: int | None = None,
    seq: int | None = None,
    plan: str | None = None,
) -> ModuleOp:
    """A config takes the sizes that are not given from the plan file `plan`."""
    if is_archive(data):
        from parcomp.importers.torch import load_archive

        module = load_archive(data, name)
    else:
        serialized.refuse_other_formats(data, name)
        text = serialized.stablehlo_text(data, name) or decode_text(data, name)
        if configs.is_json(text):
            if plan:
                batch, seq = plan_file.sizes(plan, batch, seq)
            return from_config(configs.parse_config(text, name), name, batch, seq)
        module = from_text(text, name)
    check_sizes(module, name, batch, seq)
    return module


def check_sizes(module: ModuleOp, name: str, batch: int | None, seq: int | None) -> None:
    """A module has its shapes already. One that came from a config may be told them again."""
    for flag, given in (("batch", batch), ("seq", seq)):
        if given is None:
            continue
        own = Function(module).setting(f"parcomp.{flag}")
        if own is None:
            raise ParcompError(
                f"--{flag} is for Hugging Face configs, and this model has its shapes already; "
                "leave it out",
                name,
            )
        if own != given:
            raise ParcompError(
                f"it was imported with --{flag} {own}, not {given}; import the config again",
                name,
            )


def display_name(path: StrPath) -> str:
    return "<stdin>" if path == "-" else str(path)


def read_model(path: StrPath, sized: bool) -> tuple[bytes, str]:
    """The content of a model's file, and its name. A folder stands for the config in it.

    The hub is asked only if the caller has sizes, which shows that a config is meant.
    """
    if path != "-" and os.path.isdir(path):
        if not os.path.exists(config := os.path.join(path, configs.CONFIG_FILE)):
            cause = f"this is a directory without a {configs.CONFIG_FILE}"
            raise ParcompError(f"{cause}; give a model's folder, or a file", str(path))
        return read_bytes(config), config
    if isinstance(path, str) and configs.is_hub_name(path):
        if sized:
            return read_bytes(configs.download_config(path)), path
        raise ParcompError(
            "cannot read it: no such file or directory; check the path, or give --batch and --seq "
            "for a model on the hub",
            path,
        )
    return read_bytes(path), display_name(path)


def load(path: StrPath, *, batch: int | None = None, seq: int | None = None) -> ModuleOp:
    """Reads parcomp IR, StableHLO, a `torch.export` archive or a Hugging Face config.

    They are told apart by content. A config may also be given by its model's folder or its name on
    the hub, and needs `batch`, the sequences of a whole step, and `seq`, the tokens of each.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise ParcompError(
            f"load takes a path or a name on the hub, not a {type(path).__name__}; write a config "
            "to a file first, with its save_pretrained or json.dump, or give a model to from_torch"
        )
    data, name = read_model(path, sized=(batch, seq) != (None, None))
    return from_bytes(data, name, batch, seq)


def build(b: Builder, arguments: Sequence[Argument], outputs: Sequence[Value]) -> ModuleOp:
    """A verified module from a builder, with an `Argument` for each call of `b.input`."""
    module = Function.build(b, arguments, outputs)
    verifier.verify(module)
    verifier.name_ops(Function(module))
    return module
