"""The names that users know values by: those of their modules, with the layers folded."""

from __future__ import annotations

import re
from collections.abc import Sequence

from parcomp.analysis.tensor_kinds import TensorKinds
from parcomp.ir.builder import KINDS

_NUMBER = re.compile(r"(\d+)")
_NUMBERED = re.compile(r"_\d+_*$")
_NO_MODULE = re.compile(r"main|scan_\d+|arg\d+|")
"""What importers call the scopes and the arguments that have no names."""


def pattern_of(name: str) -> str:
    """Equal for the same part of different layers."""
    return _NUMBER.sub("*", name)


def folded(names: Sequence[str]) -> str:
    """One name for several of one pattern. A star stands for each number that differs."""
    pieces = zip(*(_NUMBER.split(name) for name in names))
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)


def _is_kind(name: str) -> bool:
    return f"nn.{_NUMBERED.sub('', name)}" in KINDS


class ModuleNames:
    def __init__(self, kinds: TensorKinds) -> None:
        self._kinds, self._graph = kinds, kinds.graph
        self._arguments = {argument.name: n for n, argument in enumerate(self._graph.arguments)}

    def behind(self, node: int) -> int:
        """The argument or op whose value a loop's port passes on."""
        graph = self._graph
        while graph.is_port(node):
            node = graph.operands[node][0]
        return node

    def origin(self, node: int) -> str:
        """The op or argument of the user's program that the value came from."""
        return self._graph.origin(node).partition("$")[0]

    def argument_behind(self, node: int) -> int:
        """The weight whose state, copy or update the value is, or else the value itself."""
        argument = self._arguments.get(self.origin(node))
        if argument is None:
            return node
        like = self._graph.arguments[argument].like
        return argument if like is None else like

    def module(self, node: int) -> str | None:
        """Such as `layers.3.mlp.up`. An op without a name takes that of its weight."""
        origin = self.origin(node)
        path, _, last = origin.rpartition(".")
        if origin in self._arguments:
            name = path if last in ("weight", "bias") else origin
        else:
            name = path if _is_kind(last) else origin
        if not _NO_MODULE.fullmatch(name):
            return name
        if self._graph.signatures[node].rule.flops:
            for operand in self._graph.operands[node]:
                if (weight := self._kinds.weight_of.get(operand)) is not None:
                    return self.module(weight)
        return None
