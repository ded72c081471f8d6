"""Copies the runtime's definitions into an emitted module: those that it uses, and no others."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import cache
from importlib import resources
from typing import NamedTuple

_FILES = (
    "mesh",
    "integers",
    "kernels",
    "norms",
    "attention_kernels",
    "attention",
    "windows",
    "collectives",
    "experts",
    "loops",
    "opaque",
    "script",
)
_UNSTAGED = (
    "support/hashing.py",
    "dialects/nn/attention/form.py",
    *(f"engines/torch/runtime/{file}.py" for file in _FILES),
)
_STAGED = (
    *_UNSTAGED,
    "pipeline/instructions.py",
    "engines/torch/runtime/messages.py",
    "engines/torch/runtime/stages.py",
    "engines/torch/runtime/staged_script.py",
)


class _Definition(NamedTuple):
    source: str
    uses: frozenset[str]
    is_import: bool = False


def _global_names(source: str) -> frozenset[str]:
    """The names that a definition reads and does not bind itself."""
    nodes = list(ast.walk(ast.parse(source)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return frozenset(name.id for name in names) - bound


@cache
def definitions(staged: bool = False) -> dict[str, _Definition]:
    """Every global name of the runtime. The files are read, as importing them needs torch."""
    found: dict[str, _Definition] = {}

    def define(name: str, source: str) -> None:
        # All files share one namespace in an emitted module.
        assert name not in found, f"the runtime defines {name} twice"
        found[name] = _Definition(source, _global_names(source))

    for file in _STAGED if staged else _UNSTAGED:
        text = resources.files("parcomp").joinpath(file).read_text("utf-8")
        lines = text.splitlines()
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min(part.lineno for part in (node, *node.decorator_list))
                source = "\n".join(lines[first - 1 : node.end_lineno])
                define(node.name, source)
            elif isinstance(node, ast.Assign):
                define(ast.unparse(node.targets[0]), ast.unparse(node))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
                for alias in [] if origin.startswith("from parcomp") else node.names:
                    line = f"{origin}import {ast.unparse(alias)}"
                    found[alias.asname or alias.name] = _Definition(line, frozenset(), True)
    return found


def names_in(code: str) -> set[str]:
    """The runtime's names that a piece of generated code calls or looks into."""
    return set(re.findall(r"(?<![\w.])\w+(?=[(.,)])", code)) & definitions().keys()


def bundled(names: Iterable[str], staged: bool = False) -> tuple[str, str]:
    """The imports and the definitions that `names` need."""
    known, needed, pending = definitions(staged), set(), list(names)
    while pending:
        if (name := pending.pop()) in known and name not in needed:
            needed.add(name)
            pending += known[name].uses
    used = [definition for name, definition in known.items() if name in needed]
    imports: dict[str, str] = {}
    for line in sorted((d.source for d in used if d.is_import), key=lambda s: (s[0] == "f", s)):
        start, name = line.rsplit(" ", 1) if line.startswith("from") else (line, "")
        imports[start] = f"{imports[start]}, {name}" if start in imports else line
    standard = [line for line in imports.values() if not line.split()[1].startswith("torch")]
    of_torch = [line for line in imports.values() if line not in standard]
    blocks = ["from __future__ import annotations"], standard, of_torch
    header = "\n\n".join("\n".join(block) for block in blocks if block)
    return header, "\n\n\n".join(d.source for d in used if not d.is_import)
