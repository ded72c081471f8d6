"""The values that the shards of a model start from: a checkpoint's, rank 0's, or new ones.

A tensor on the meta device is filled by the code that its constructor would have run. That runs
for one submodule at a time, so only the tensors that it writes are ever whole.
"""

from __future__ import annotations

import functools
import math
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from parcomp.engines.torch.runtime.collectives import raw
from parcomp.errors import ParcompError
from parcomp.support.files import StrPath
from parcomp.torch.loading import load_weights
from parcomp.torch.pieces import held_by, keeping_tables, store_whole, whole_of
from parcomp.torch.together import on_all

Initializer = Callable[[nn.Module], object]
Steps = Iterator[tuple[str, Callable[[], object]]]
"""The name of a submodule, and what fills tensors of it or of its own submodules."""


def fill(
    model: nn.Module,
    targets: Mapping[str, Tensor],
    weights: StrPath | None,
    init: Initializer | None,
    strict: bool,
) -> None:
    """Gives values to `targets`, the new form of each tensor of the unsharded `model`.

    With `strict`, it refuses a tie of which it cannot tell whose values the constructor kept.
    """
    _require_no_other_meta_tensors(model)
    originals, done = held_by(model), set[int]()
    if weights:
        saved = {name: targets[name] for name in model.state_dict() if name in targets}
        on_all(lambda: load_weights(weights, saved, model))
        done.update(map(id, saved.values()))
    pending: dict[int, str] = {}
    followers = getattr(model, "all_tied_weights_keys", None) or ()
    for name in sorted(originals, key=lambda name: name in followers):
        target = targets[name]
        if id(target) in done:
            continue
        if not originals[name].is_meta:
            _store(target, originals[name])
            done.add(id(target))
        elif (first := pending.setdefault(id(target), name)) != name and strict and not init:
            _require_same_start(model, first, name)
    if pending:
        with keeping_tables(model), torch.no_grad():
            _Filler(model, {name: targets[name] for name in pending.values()}).run(init)


def _store(target: Tensor, whole: Tensor) -> None:
    whole = whole.detach().to(target.device, target.dtype, copy=True).contiguous()
    dist.broadcast(raw(whole), 0)
    store_whole(target, whole)


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _ancestors(model: nn.Module, name: str) -> list[nn.Module]:
    """Of a tensor, from the model down to its owner."""
    path = name.split(".")[:-1]
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]


def _is_from_transformers(part: nn.Module) -> bool:
    """Such a model promises that `_init_weights` fills each of its submodules."""
    return hasattr(type(part), "_init_weights") and hasattr(type(part), "post_init")


def _require_no_other_meta_tensors(model: nn.Module) -> None:
    for prefix, part in model.named_modules():
        for key, x in vars(part).items():
            if isinstance(x, Tensor) and x.is_meta and x.numel():
                raise ParcompError(
                    f"{_joined(prefix, key)} is on the meta device and is neither a parameter nor "
                    'a buffer; register it as a buffer, or make it with device="cpu"'
                )


def _require_same_start(model: nn.Module, first: str, other: str) -> None:
    is_alike = type(_owner(model, first)) is type(_owner(model, other))
    if not is_alike and not any(map(_is_from_transformers, _ancestors(model, first))):
        raise ParcompError(
            f"{first} and {other} are one tensor on the meta device, and their modules fill it "
            "differently; pass weights=PATH, or init=, a function that fills a submodule"
        )


def _joined(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def _children_first(part: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in part.named_children():
        yield from _children_first(child, _joined(prefix, name))
    yield prefix, part


def _constructor_steps(model: nn.Module) -> Steps:
    """In the order of the constructors, so that one seed gives the same values."""
    initialised: set[nn.Module] = set()
    for name, part in _children_first(model):
        if reset := getattr(part, "reset_parameters", getattr(part, "_reset_parameters", None)):
            yield name, reset
        if _is_from_transformers(part):
            for inner_name, inner in _children_first(part, name):
                if inner not in initialised:
                    initialised.add(inner)
                    yield inner_name, functools.partial(part._init_weights, inner)  # type: ignore[arg-type, operator, misc]


@functools.cache
def _may_write_through_data(kind: type) -> bool:
    """Whether its constructor, or a method that this names, has code like `w.data.normal_()`."""
    if kind.__module__.startswith("torch."):
        return False
    names, pending = set[str](), [getattr(kind.__init__, "__code__", None)]  # type: ignore[misc]
    while pending:
        if code := pending.pop():
            pending += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            new = [
                name for name in code.co_names if name not in names and not hasattr(nn.Module, name)
            ]
            names.update(new)
            methods = (getattr(kind, name, None) for name in new if "reset_parameters" not in name)
            pending += [getattr(method, "__code__", None) for method in methods]
    return "data" in names and any(name.endswith("_") and name[0] != "_" for name in names)


class _Writes(TorchDispatchMode):
    """Notes the storages that are written, also through `data` and views."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((x.name for x in op._schema.arguments), args)) | (kwargs or {})
        for declared in op._schema.arguments:
            x = given.get(declared.name)
            if declared.alias_info and declared.alias_info.is_write and isinstance(x, Tensor):
                self._storages[x.untyped_storage()._cdata] = x.untyped_storage()
        return op(*args, **(kwargs or {}))

    def includes(self, x: Tensor) -> bool:
        return x.untyped_storage()._cdata in self._storages


class _Filler:
    """While it works, each name of the model has a tensor of its own, on meta unless it is due."""

    def __init__(self, model: nn.Module, pending: dict[str, Tensor]) -> None:
        self._model, self._pending, self._originals = model, pending, held_by(model)
        self._started: set[str] = set()
        self._complete: set[str] = set()
        self._writes: Counter[str] = Counter()
        for name, original in self._originals.items():
            self._put(name, torch.empty_like(original, device="meta"))

    def run(self, init: Initializer | None) -> None:
        if init:
            for prefix, part in _children_first(self._model):
                self._step(prefix, functools.partial(init, part), takes_zeros=True)
            self._pending = {n: x for n, x in self._pending.items() if n not in self._complete}
        for prefix, function in _constructor_steps(self._model):
            self._step(prefix, function, takes_zeros=False)
        for name in self._pending:
            self._require_as_constructed(name, init is not None)

    def _put(self, name: str, x: Tensor) -> None:
        original, owner = self._originals[name], _owner(self._model, name)
        if isinstance(original, nn.Parameter):
            owner._parameters[name.rpartition(".")[2]] = nn.Parameter(x, original.requires_grad)
        else:
            owner._buffers[name.rpartition(".")[2]] = x

    def _held_under(self, prefix: str) -> dict[str, Tensor]:
        held = held_by(self._model.get_submodule(prefix))
        return {_joined(prefix, name): x for name, x in held.items()}

    def _due(self, prefix: str, function: Callable[[], object]) -> list[str]:
        """A submodule's own tensors, and those further down that a run on meta tensors writes."""
        held = self._held_under(prefix)
        if self._pending.keys().isdisjoint(held):
            return []
        own = [name for name in held if name.rpartition(".")[0] == prefix]
        if len(own) == len(held):
            return own
        with torch.random.fork_rng([]), _Writes() as writes:
            try:
                function()
            except Exception:  # It needs values, or is meant only for modules with tensors.
                return own
        return [name for name, x in held.items() if name in own or writes.includes(x)]

    def _step(self, prefix: str, function: Callable[[], object], takes_zeros: bool) -> None:
        """With `takes_zeros`, integers that the function leaves alone start as zeros."""
        due = self._due(prefix, function)
        if self._pending.keys().isdisjoint(due):
            return
        for name in due:
            self._put(name, self._so_far(name))
        before = {
            name: (x, x.data_ptr(), x._version) for name, x in self._held_under(prefix).items()
        }
        with _Writes() as writes:
            on_all(function)
        after = self._held_under(prefix)
        for name in due:
            new, (old, address, version) = after[name], before[name]
            is_written = writes.includes(new) or new is not old or new.data_ptr() != address
            if name in self._pending and (
                is_written or (takes_zeros and not new.is_floating_point())
            ):
                self._writes[name] += old._version - version
                self._started.add(name)
                (self._complete.discard if new.isnan().any() else self._complete.add)(name)
                _store(self._pending[name], new)
            self._put(name, torch.empty_like(new, device="meta"))

    def _so_far(self, name: str) -> Tensor:
        """What has not been written is NaN, so that a gap shows."""
        if name in self._started and name in self._pending:
            return whole_of(self._pending[name]).to("cpu", copy=True)
        like = self._originals[name]
        return torch.full_like(like, math.nan if like.is_floating_point() else 0, device="cpu")

    def _require_as_constructed(self, name: str, has_init: bool) -> None:
        original, ancestors = self._originals[name], _ancestors(self._model, name)
        fix = "pass weights=PATH, or init=, a function that fills"
        if name not in self._complete and original.numel():
            owner = type(ancestors[-1]).__name__
            cause = f"{name} is on the meta device and nothing fills it"
            raise ParcompError(f"{cause}; {fix} the own tensors of a {owner}")
        if any(map(_is_from_transformers, ancestors)):
            return
        # A meta tensor has no values, but it counts how often it was written.
        is_rewritten = original._version > self._writes[name]
        if is_rewritten or (
            not has_init and any(map(_may_write_through_data, map(type, ancestors)))
        ):
            cause = (
                f"{name} is on the meta device, and its constructor may give it other values than "
            )
            raise ParcompError(f"{cause}reset_parameters() does; {fix} a submodule as it does")
