"""The trace in progress: its builder, the arguments so far, and where in the model it stands."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from xdsl.ir import Attribute

from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder, location
from parcomp.ir.function import Argument
from parcomp.ir.op import Op, place_of
from parcomp.sharding.spec import Spec

_NOT_THE_USERS = os.path.dirname(__file__) + os.sep, contextlib.__file__
_ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


def user_location() -> Attribute:
    """The innermost line on the stack that is not the front end's own."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return location(frame.f_code.co_filename, frame.f_lineno)


def user_error(message: str, kind: type[ParcompError] = ParcompError) -> ParcompError:
    return kind(message, place_of(user_location()))


@contextlib.contextmanager
def blaming_user() -> Iterator[None]:
    """Gives the user's line to errors that have no place yet."""
    try:
        yield
    except ParcompError as error:
        if error.place:
            raise
        raise user_error(error.message, type(error)) from None


def current() -> Recording:
    if (recording := _ACTIVE.get()) is None:
        raise user_error(
            "ops build IR and compute nothing; call this in a function that you give to "
            "nn.trace or nn.parallelize"
        )
    return recording


class Recording:
    def __init__(self, paths: Mapping[int, str], training: bool) -> None:
        self.b = Builder()
        self.training = training
        self.paths = paths
        """The attribute path of each layer and parameter, by `id`."""
        self.arguments: list[Argument] = []
        self.parameters: dict[Any, Value] = {}
        self.ops: list[Op] = []
        """Those with operands, which are the ones that get a name and a strategy."""
        self._scope = ""
        self._scopes: dict[Op, str] = {}
        self._only_ops: set[Op] = set()
        self._names: set[str] = set()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    @contextlib.contextmanager
    def inside(self, layer: object) -> Iterator[None]:
        """Ops recorded here are named after the layer."""
        outer, first = self._scope, len(self.ops)
        self._scope = self.paths.get(id(layer), outer)
        try:
            yield
        finally:
            if len(self.ops) == first + 1 and self._scopes[self.ops[-1]] == self._scope != outer:
                self._only_ops.add(self.ops[-1])
            self._scope = outer

    def argument(self, spec: Spec, argument: Argument) -> Value:
        if argument.name in self._names:
            raise user_error(f"two inputs or parameters are named {argument.name!r}; rename one")
        self._names.add(argument.name)
        self.arguments.append(argument)
        return self.b.input(spec)

    def record(self, op: Op) -> None:
        if op.inputs:
            self.ops.append(op)
            self._scopes[op] = self._scope

    def name_ops(self) -> None:
        """A layer's only op takes the layer's path; its other ops add their name or kind."""
        for op in sorted(self.ops, key=lambda op: not op.label):
            scope = self._scopes[op]
            if scope or op.label:
                own = op.label or ("" if op in self._only_ops else op.name.removeprefix("nn."))
                op.set_attribute("name", self._fresh(".".join(filter(None, (scope, own)))))

    def _fresh(self, stem: str) -> str:
        name, repeats = stem, 0
        while name in self._names:
            repeats += 1
            name = f"{stem}_{repeats}"
        self._names.add(name)
        return name
