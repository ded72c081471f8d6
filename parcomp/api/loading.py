"""Getting a module: from a file of any format, or from a builder."""

from __future__ import annotations

import re
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from parcomp.ir import verifier
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function
from parcomp.ir.parser import parse
from parcomp.support.files import StrPath, decode_text, read_bytes

_ZIP = b"PK\x03\x04"
_FIRST_DIALECT = re.compile(r'//.*|(?:=\s*"?|[{,] ?)(nn|dist|stablehlo|chlo|mhlo|sdy|jax|tf)\.\w')


def from_text(text: str, name: str, first_line: int = 1) -> ModuleOp:
    """IR of ours or StableHLO, whichever the first op or attribute belongs to."""
    dialect = next((match[1] for match in _FIRST_DIALECT.finditer(text) if match[1]), "nn")
    if dialect in ("nn", "dist"):
        return parse(text, name, first_line)
    from parcomp.importers.stablehlo import from_stablehlo

    return from_stablehlo("\n" * (first_line - 1) + text, name)


def from_bytes(data: bytes, name: str) -> ModuleOp:
    if data.startswith(_ZIP):
        from parcomp.importers.torch import load_archive

        return load_archive(data, name)
    return from_text(decode_text(data, name), name)


def display_name(path: StrPath) -> str:
    return "<stdin>" if path == "-" else str(path)


def load(path: StrPath) -> ModuleOp:
    """Reads parcomp IR, StableHLO text or a `torch.export` archive, told apart by content."""
    return from_bytes(read_bytes(path), display_name(path))


def build(b: Builder, arguments: Sequence[Argument], outputs: Sequence[Value]) -> ModuleOp:
    """A verified module from a builder, with an `Argument` for each call of `b.input`."""
    module = Function.build(b, arguments, outputs)
    verifier.verify(module)
    verifier.name_ops(Function(module))
    return module
