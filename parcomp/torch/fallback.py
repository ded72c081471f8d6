"""Runs a model's own code, with whole weights wherever it reads one.

In autograd's graph, each weight that is read hangs from one `_Sink` by a `_Tap`. A tap hands its
gradient to the `Gathering`, and the sink, which runs last, returns the reduced pieces. The outputs
pass an `_Exit`, so that weights are whole again where a checkpoint runs the code once more.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from parcomp.errors import ParcompError
from parcomp.torch.gathering import Gathering, OnDemand
from parcomp.torch.pieces import local_of, marks_of, plain, split_of, store_whole, stored_like
from parcomp.torch.step import SECOND_DERIVATIVES, keeps_graph


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def needs_gathering(x: Tensor) -> bool:
    """A whole parameter does too, since its gradient must be reduced."""
    return isinstance(x, nn.Parameter) or any(split_of(x).axes)


class _WholeTable(MutableMapping[str, Any]):
    """Stands in for a module's table of parameters or buffers."""

    def __init__(self, table: dict[str, Any], run: EagerRun) -> None:
        self.table, self._run = table, run

    @torch.compiler.disable
    def __getitem__(self, key: str) -> Any:
        return self._run.read(self.table[key])

    def __setitem__(self, key: str, value: Any) -> None:
        old = self.table.get(key)
        if isinstance(old, nn.Parameter) or self._run.read(old) is old:
            self.table[key] = self._run.stored_for(value)
        else:
            self._run.read(old).data.copy_(value)  # A split buffer gets its next value.

    def __delitem__(self, key: str) -> None:
        del self.table[key]

    def __contains__(self, key: object) -> bool:
        return key in self.table

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)


class _Regathered(NamedTuple):
    """What autograd saves in the place of a view of a weight, or of its cast under autocast."""

    number: int
    dtype: torch.dtype
    view: tuple[Any, ...]


class EagerRun:
    """One call and its backward pass. `tensors` are those of `module` that need gathering."""

    def __init__(
        self,
        module: nn.Module,
        tensors: Sequence[Tensor],
        gathering: Gathering,
        running: list[EagerRun],
    ) -> None:
        """While it gives whole weights, it is in the list `running`."""
        self._parts, self._tensors = list(module.modules()), tensors
        self._gathering, self._running = gathering, running
        self._numbers = {id(x): number for number, x in enumerate(tensors)}
        self._trained = [number for number, x in enumerate(tensors) if x.requires_grad]
        self._token: Tensor | None = None
        self._given: dict[int, Tensor] = {}
        """What the forward pass has been given, and may have changed in place."""
        self._by_address: dict[int, int] = {}
        self._taps: dict[int, int] = {}
        self._read_without_grad: set[int] = set()
        """As in a reentrant checkpoint, whose gradients come from further backward passes."""
        self.is_in_forward = self._is_in_backward = False
        self.after_backward: Callable[[], None] = lambda: None

    def __call__(self, function: Callable[[], Any]) -> Any:
        may_go_back = torch.is_grad_enabled()
        if may_go_back and self._trained:
            self._token = _Sink.apply(self, *(self._tensors[number] for number in self._trained))
        self.is_in_forward, self._gathering.on_drop = True, self._store_changes
        self._give_wholes()
        try:
            with self._regathering():
                output = function()
            self._store_changes(list(self._given))
            self._gathering.end_pass()
            return self._with_exit(output) if may_go_back else output
        finally:
            self.stop()
            self._given.clear()
            self._gathering.on_drop = self._forget_addresses
            if not may_go_back:
                self._gathering.free()
            self.is_in_forward, self._token = False, None

    def _give_wholes(self) -> None:
        self._running.append(self)
        for part in self._parts:
            for name in ("_parameters", "_buffers"):
                table = vars(part)[name]
                if not table or not isinstance(table, dict):
                    continue  # If it is no dict, another run gives the same weights.
                if any(id(x) in self._numbers for x in table.values()):
                    vars(part)[name] = _WholeTable(table, self)

    def stop(self) -> None:
        """Gives the modules their own tables back."""
        self._is_in_backward = False
        if self in self._running:
            self._running.remove(self)
        for part in self._parts:
            for name in ("_parameters", "_buffers"):
                table = vars(part)[name]
                if isinstance(table, _WholeTable) and table._run is self:
                    vars(part)[name] = table.table

    @property
    def is_active(self) -> bool:
        """A backward pass that has failed leaves a run behind."""
        return self.is_in_forward or is_in_backward_pass()

    def read(self, stored: Any) -> Any:
        number = self._numbers.get(id(stored))
        if number is None or not self.is_active:
            return stored
        if not self.is_in_forward:
            anchor = torch.empty(0, device=stored.device, requires_grad=True)
            return self._whole(number, anchor if number in self._taps else None)
        if not torch.is_grad_enabled():
            self._read_without_grad.add(number)
        if (whole := self._given.get(number)) is None:
            self._given[number] = whole = self._whole(number, self._token)
            self._taps[number] = self._taps.get(number, 0) + 1
        return whole

    def stored_for(self, value: Any) -> Any:
        """Code that puts back a parameter that it has read must put back the stored one."""
        return next((self._tensors[n] for n, x in self._given.items() if x is value), value)

    def _whole(self, number: int, anchor: Tensor | None) -> Tensor:
        stored, whole = self._tensors[number], self._gathering.whole(number).detach()
        if whole.numel():
            self._by_address[whole.untyped_storage().data_ptr()] = number
        if anchor is not None and stored.requires_grad:
            with torch.enable_grad():
                whole = _Tap.apply(self, number, [whole], anchor)
        # With this mark, `isinstance` takes it for a parameter.
        vars(whole).update(marks_of(stored), _is_param=isinstance(stored, nn.Parameter))
        return whole

    def _forget_addresses(self, numbers: Collection[int]) -> None:
        self._by_address = {at: n for at, n in self._by_address.items() if n not in numbers}

    def _store_changes(self, numbers: Collection[int]) -> None:
        """The code may have changed a weight, and through `data` it leaves no sign of that."""
        self._forget_addresses(set(numbers))
        for number in numbers:
            whole, stored = self._given.pop(number, None), self._tensors[number]
            if whole is not None and whole.data_ptr() != local_of(stored).data_ptr():
                store_whole(stored, whole)

    def _regathering(self) -> Any:
        """Autograd would keep all weights whole until the backward pass."""
        if not torch.is_grad_enabled() or not isinstance(self._gathering, OnDemand):
            return contextlib.nullcontext()
        outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        outer_pack, outer_unpack = outer or (Tensor.detach, lambda x: x)

        def pack(x: Tensor) -> Any:
            number = self._weight_behind(x)
            if number is None:
                return outer_pack(x)
            return _Regathered(number, x.dtype, (x.shape, x.stride(), x.storage_offset()))

        def unpack(packed: Any) -> Tensor:
            if not isinstance(packed, _Regathered):
                return outer_unpack(packed)
            self.start_backward()
            return self._gathering.whole(packed.number).to(packed.dtype).as_strided(*packed.view)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _weight_behind(self, x: Tensor) -> int | None:
        if type(x) is not Tensor or x.layout != torch.strided:
            return None
        number = self._by_address.get(x.untyped_storage().data_ptr())
        if number is not None:
            is_split = any(split_of(self._tensors[number]).axes)
            return number if is_split and x.dtype == self._tensors[number].dtype else None
        base = x if x._base is None else x._base
        cast: Any = base.grad_fn
        if cast is None or cast.name() != "ToCopyBackward0" or not base.is_contiguous():
            return None
        tap = cast.next_functions[0][0]
        if getattr(tap, "run", None) is not self or x.device != self._tensors[tap.number].device:
            return None
        return tap.number if any(split_of(self._tensors[tap.number]).axes) else None

    def _with_exit(self, output: Any) -> Any:
        found = {id(x): x for x in tensors_in(output)}
        differentiable = [x for x in found.values() if x.requires_grad]
        if not differentiable:
            return output
        found.update(zip(map(id, differentiable), _Exit.apply(self, self._token, *differentiable)))
        return map_tensors(lambda x: found[id(x)], output)

    def start_backward(self) -> None:
        if self._is_in_backward or self.is_in_forward:
            return
        self._is_in_backward = True
        once = {n for n, taps in self._taps.items() if taps == 1} - self._read_without_grad
        self._gathering.start_backward(once, set(self._trained).difference(self._taps))
        self._give_wholes()
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward_without_sink)

    def _end_backward_without_sink(self) -> None:
        """As when only the gradients of inputs are asked for."""
        if self._is_in_backward:
            self._gathering.end_pass()
            self.stop()

    def deposit(self, number: int, gradient: Tensor) -> None:
        self.start_backward()
        self._gathering.deposit(number, gradient.to_dense().detach())

    def gradients(self) -> list[Tensor | None]:
        self.start_backward()
        pieces = self._gathering.gradients()
        self.stop()
        self.after_backward()
        if not keeps_graph():
            self._gathering.free()
        trained = ((self._tensors[number], pieces.get(number)) for number in self._trained)
        return [None if x is None else stored_like(held, x, split_of(held)) for held, x in trained]


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Other objects than containers and dataclasses, such as a cache, stay as they are."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Tensor):
            return function(x)
        if dataclasses.is_dataclass(x) and not isinstance(x, type) and hasattr(x, "__dict__"):
            x = copy.copy(x)
            vars(x).update(map_tensors(function, vars(x)))
        return x

    return pytree.tree_map(leaf, nest)


def tensors_in(nest: Any) -> list[Tensor]:
    """Those that `map_tensors` sees, each once."""
    found: dict[int, Tensor] = {}
    map_tensors(lambda x: found.setdefault(id(x), x), nest)
    return list(found.values())


class _Sink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: EagerRun, *parameters: Tensor) -> Tensor:
        ctx.run = run
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ParcompError(SECOND_DERIVATIVES)
        return None, *ctx.run.gradients()


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: EagerRun, number: int, whole: list[Tensor], _: Tensor) -> Tensor:
        ctx.run, ctx.number = run, number
        ctx.set_materialize_grads(False)
        return whole[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            ctx.run.deposit(ctx.number, gradient)
        return None, None, None, None


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: EagerRun, token: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.run.start_backward()
        return None, None, *(None if x is None else plain(x) for x in gradients)
