"""All the Python state that a model's code can read, so that a trace is known to be stale.

That is the attributes and hooks of its modules, what those hold, and the globals, closures and
class attributes that the user's own code names. Parameters and buffers are not part of it.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import itertools
import logging
import operator
import os
import pickle
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from parcomp.engines.torch.runtime.collectives import raw

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, range)
_PLAIN += (torch.dtype, torch.device)  # type: ignore[assignment]
_COLLECTIONS = (dict, list, set, deque)
_UNWATCHED = (
    "_parameters",
    "_buffers",
    # A recurrent layer lists its parameters a second time, and keeps that list current itself.
    "_flat_weights",
    "_flat_weight_refs",
    "_load_state_dict_pre_hooks",
    "require_backward_grad_sync",  # Scripts set this switch of DDP in place of `no_sync()`.
)
_DEPTH = 4
"""How many objects deep it looks from a module or a function."""
_MOST_ITEMS = 1 << 10
"""Of a larger collection, such as a vocabulary, the items are not looked into."""
_MOST_ARRAY_BYTES = 1 << 20
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
_ABSENT = object()


class Unwatched:
    """The base of what parcomp itself keeps on a module."""


class Change(NamedTuple):
    what: str
    value: Any
    undo: Callable[[], object]
    redo: Callable[[], object]


class _Slot(NamedTuple):
    """Something that can be read, and set back to what was read."""

    what: str
    get: Callable[[], Any]
    put: Callable[[Any], object]
    value: Any


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, _PLAIN) and bool(old == new)


def _items(collection: Any) -> tuple[Any, ...]:
    if isinstance(collection, dict):
        return (*collection, *collection.values())
    return tuple(collection)


def _refill(collection: Any, items: tuple[Any, ...]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _put(table: Any, key: Any, value: Any) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    if value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


@functools.cache
def _slots_of(kind: type) -> list[Any]:
    """Only those of the user's classes, since a library's are mostly caches."""
    bases = (base for base in _users_classes(kind) if "__slots__" in vars(base))
    members = (member for base in bases for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _slot_contents(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _ABSENT


def _set_slot(slot: Any, owner: Any, value: Any) -> None:
    if value is _ABSENT:
        slot.__delete__(owner)
    else:
        slot.__set__(owner, value)


def _is_users(file: str | None) -> bool:
    """Libraries keep caches and registries in their globals, and no settings of a model."""
    return file is None or not (file.startswith(_LIBRARIES) or "-packages" in file)


@functools.cache
def _users_classes(kind: type) -> list[type]:
    """Among it and its bases."""
    homes = {base: sys.modules.get(base.__module__) for base in kind.__mro__}
    written = (base for base in homes if base.__module__ not in sys.builtin_module_names)
    return [base for base in written if _is_users(getattr(homes[base], "__file__", None))]


@functools.cache
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code reads or writes, and all names that may be attributes."""
    used = {i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")}
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_used, inner_names = _names_in(inner)
            used, names = used | inner_used, names | inner_names
    return frozenset(used), frozenset(names)


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self._collections: list[tuple[str, Any, tuple[Any, ...]]] = []
        self._empty: list[Any] = []
        """Most are tables of hooks, and one `any` checks them all."""
        self._names_of_empty: list[str] = []
        self._slots: list[_Slot] = []
        self._seen: dict[Any, Any] = {}
        self.tensors: list[Tensor] = []
        """All that it met, other than the model's parameters and buffers."""
        self.iterators: list[Any] = []
        """They have a state that cannot be read."""
        self.caches: list[Any] = []
        """The functions under `lru_cache`."""
        self._own = set(map(id, model.modules()))
        self._classes: set[type] = set()
        self._attributes = {"forward", "__call__"}
        self._visit(model, "self", _DEPTH)
        for name, hooks in vars(nn.modules.module).items():
            if name.startswith("_global_") and isinstance(hooks, dict):
                self._visit(hooks, name, _DEPTH)
        self._seen.clear()

    def watch_random_numbers(self) -> None:
        """Those of Python and NumPy. A trace would draw them once, and keep them for good."""
        self._watch("Python's random state", random.getstate, random.setstate)
        self._watch_numpy("NumPy's random state", np.random.get_bit_generator())  # type: ignore[attr-defined]

    def watch_contents(self, tensor: Tensor) -> None:
        """A write through `data` or NumPy leaves a tensor's version as it was."""
        old = raw(tensor.detach()).clone()

        def is_unchanged() -> bool:
            return torch.equal(raw(tensor.detach()), old)

        self._watch("a tensor that it holds", is_unchanged, lambda _: None)

    def holds(self) -> bool:
        return next(self.changes(), None) is None

    def changes(self) -> Iterator[Change]:
        emptied = zip(self._names_of_empty, self._empty) if any(self._empty) else ()
        for what, collection, old in (*self._collections, *((n, x, ()) for n, x in emptied)):
            new = _items(collection)
            if len(old) != len(new) or not all(map(operator.is_, old, new)):
                yield from _changes_in(what, collection, old, new)
        for what, get, put, old in self._slots:
            if not _same(old, new := get()):
                yield Change(what, new, functools.partial(put, old), functools.partial(put, new))

    def _watch(self, what: str, get: Callable[[], Any], put: Callable[[Any], object]) -> Any:
        self._slots.append(_Slot(what, get, put, value := get()))
        return value

    def _watch_numpy(self, what: str, bits: Any) -> None:
        self._watch(
            what,
            lambda: pickle.dumps(bits.state),
            lambda state: setattr(bits, "state", pickle.loads(state)),
        )

    def _is_new(self, key: Any, holder: Any = None) -> bool:
        """`holder` keeps alive the object whose address is in the key."""
        if key in self._seen:
            return False
        self._seen[key] = holder
        return True

    def _visit(self, x: Any, what: str, depth: int) -> None:
        if x is _ABSENT or isinstance(x, (*_PLAIN, Unwatched, logging.Logger, types.ModuleType)):
            return
        if not self._is_new(id(x), x):
            return
        if isinstance(x, _COLLECTIONS):
            self._visit_collection(x, what, depth)
        elif isinstance(x, tuple | frozenset):
            for item in x if len(x) <= _MOST_ITEMS else ():
                self._visit(item, what, depth)
        elif isinstance(x, Tensor):
            self.tensors.append(x)
        elif isinstance(x, functools._lru_cache_wrapper):
            self.caches.append(x)
            self._visit(x.__wrapped__, what, depth)
        elif isinstance(x, np.ndarray):
            if x.nbytes <= _MOST_ARRAY_BYTES and x.dtype != object:
                self._watch(what, x.tobytes, lambda data: np.copyto(x, _array_like(x, data)))
        elif isinstance(x, random.Random):
            self._watch(what, x.getstate, x.setstate)
        elif isinstance(x, np.random.Generator):
            self._watch_numpy(what, x.bit_generator)
        elif isinstance(x, np.random.RandomState):
            self._watch_numpy(what, x._bit_generator)
        elif isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif isinstance(x, types.MethodType):
            self._visit(x.__self__, what, depth)
            self._visit(x.__func__, what, depth)
        elif isinstance(x, functools.partial):
            self._visit((x.func, x.args, x.keywords), what, depth)
        elif isinstance(x, nn.Module):
            unwatched = (key for key in _UNWATCHED if key in vars(x) and id(x) in self._own)
            self._seen.update({id(vars(x)[key]): None for key in unwatched})
            self._visit(vars(x), what, _DEPTH)
            self._visit_class(type(x))
        elif depth and not isinstance(x, type):
            self._visit_object(x, what, depth - 1)

    def _visit_object(self, x: Any, what: str, depth: int) -> None:
        has_table = isinstance(getattr(x, "__dict__", None), dict)
        if has_table:
            self._visit(vars(x), what, depth)
        elif isinstance(x, Iterator):
            self.iterators.append(x)
        kind: type = type(x)
        for slot in _slots_of(kind):
            get, path = functools.partial(_slot_contents, slot, x), _path(what, slot.__name__)
            self._visit(self._watch(path, get, functools.partial(_set_slot, slot, x)), path, depth)
        self._visit_class(kind)

    def _visit_collection(self, x: Any, what: str, depth: int) -> None:
        if not x:
            self._empty.append(x)
            self._names_of_empty.append(what)
            return
        self._collections.append((what, x, _items(x)))
        if len(x) <= _MOST_ITEMS:
            for key, item in list(x.items() if isinstance(x, dict) else enumerate(x)):
                self._visit(item, _path(what, key), depth)

    def _visit_class(self, kind: type) -> None:
        """Any name in the user's code may be that of a member of any class that it meets."""
        if kind not in self._classes:
            self._classes.add(kind)
            if issubclass(kind, nn.Module):  # Kernel libraries patch those of other libraries.
                self._watch(f"{kind.__name__}.forward", lambda: kind.forward, lambda _: None)
            for name in list(self._attributes):
                self._visit_member(kind, name)

    def _visit_member(self, kind: type, name: str) -> None:
        """A method or an attribute of a class or its bases, if they are the user's."""
        for base in _users_classes(kind):
            if name in vars(base) and self._is_new((base, name)):
                member = vars(base)[name]
                code = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(code, types.FunctionType):
                    self._visit_function(code)
                    self._visit_function(inspect.unwrap(code))
                self._visit_attribute(base, name)

    def _visit_attribute(self, owner: Any, name: str) -> None:
        what, get = f"{owner.__name__}.{name}", functools.partial(vars(owner).get, name, _ABSENT)
        value = self._watch(what, get, functools.partial(_set_attribute, owner, name))
        self._visit(value, what, _DEPTH)

    def _visit_function(self, function: Any) -> None:
        code = getattr(function, "__code__", None)
        is_torchs = str(function.__module__).startswith("torch.")
        if code is None or is_torchs or not self._is_new(function):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            get = functools.partial(_cell_contents, cell)
            put = functools.partial(setattr, cell, "cell_contents")
            self._visit(self._watch(name, get, put), name, _DEPTH)
        if not _is_users(code.co_filename):
            return
        self._visit(function.__defaults__, function.__name__, _DEPTH)
        used, attributes = _names_in(code)
        new = attributes - self._attributes
        if not new.isdisjoint(("environ", "getenv")):
            self._watch("os.environ", lambda: _items(vars(os.environ)["_data"]), lambda _: None)
        self._attributes |= new
        for kind, name in list(itertools.product(self._classes, new)):
            self._visit_member(kind, name)
        scope = function.__globals__
        for name in used:
            get = functools.partial(scope.get, name, _ABSENT)
            value = self._watch(name, get, functools.partial(_put, scope, name))
            self._visit(value, name, _DEPTH)
            if isinstance(value, type):
                self._visit_class(value)
            elif isinstance(value, types.ModuleType) and _is_users_module(value):
                for attribute in attributes & vars(value).keys():
                    self._visit_attribute(value, attribute)


def _is_users_module(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and _is_users(file)


def _array_like(array: np.ndarray, data: bytes) -> np.ndarray:
    return np.frombuffer(data, array.dtype).reshape(array.shape)


def _path(what: str, key: Any) -> str:
    if key == "_modules":
        return what
    return f"{what}.{key}" if isinstance(key, str) else what


def _changes_in(what: str, collection: Any, old: Any, new: Any) -> Iterator[Change]:
    if not isinstance(collection, dict):
        if not _same(old, new):
            undo, redo = (functools.partial(_refill, collection, items) for items in (old, new))
            yield Change(what, new, undo, redo)
        return
    before, after = (dict(zip(x[: len(x) // 2], x[len(x) // 2 :])) for x in (old, new))
    for key in before | after:
        values = before.get(key, _ABSENT), after.get(key, _ABSENT)
        if key not in _UNWATCHED and not _same(*values):
            undo, redo = (functools.partial(_put, collection, key, value) for value in values)
            yield Change(_path(what, key), values[1], undo, redo)
