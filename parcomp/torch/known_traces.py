"""The traces that a model has had, and whether one of them still holds for a call."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from typing import NamedTuple

from torch import nn

from parcomp.torch.calls import Call
from parcomp.torch.snapshot import Snapshot
from parcomp.torch.tracing import Cause, Trace

MOST_KEPT = 64
"""Of kinds of calls. The one that was used longest ago makes room."""
_MOST_STATES = 8
"""Of the model's, for one kind of call."""
_PATIENCE, _PATIENCE_AFTER_FAILURE = 8, 2
"""How many calls in a row are traced anew. After that only the 2nd, 4th, 8th and so on are."""


class Key(NamedTuple):
    call: Call
    held: Hashable
    """The kinds of the model's parameters and buffers."""
    outputs: Hashable

    @property
    def family(self) -> Hashable:
        """What calls share that differ only in their shapes and in Python's values."""
        call = self.call
        return len(call.tensors), call.skeleton.kept, call.grad_enabled, call.autocast, self.held


class KnownTraces:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._traces: OrderedDict[Key, deque[tuple[Snapshot, Trace]]] = OrderedDict()
        self._failures: dict[Hashable, deque[tuple[Snapshot, Key, Cause]]] = {}
        self._misses: Counter[Hashable] = Counter()
        self._overflow = 0

    def look_up(self, key: Key) -> Trace | Cause | None:
        """None if the call is to be traced."""
        family = key.family
        for snapshot, trace in self._traces.get(key, ()):
            if snapshot.holds():
                self._traces.move_to_end(key)
                self._misses.pop(family, None)
                return trace
        failures = self._failures.get(family, ())
        for snapshot, failed, cause in failures:
            if failed.call.skeleton == key.call.skeleton and snapshot.holds():
                return cause
        earlier = [
            k for k in self._traces if (k.family, k.call.tensors) == (family, key.call.tensors)
        ]
        if not failures and not earlier:
            return self._too_many() if len(self._traces) >= MOST_KEPT else None
        self._misses[family] += 1
        misses = self._misses[family]
        if (
            misses <= (_PATIENCE_AFTER_FAILURE if failures else _PATIENCE)
            or misses.bit_count() == 1
        ):
            return None
        if failures:
            return failures[0][2]
        change = next(self._traces[earlier[-1]][0][0].changes(), None)
        return Cause(
            f"{change.what if change else 'an input that is no tensor'} changes on every call"
        )

    def _too_many(self) -> Cause | None:
        """Only the 1st, 2nd, 4th and so on of the further kinds of call displace an old one."""
        self._overflow += 1
        if self._overflow.bit_count() == 1:
            return None
        return Cause(f"its inputs have had over {MOST_KEPT} shapes (pad them to a few lengths)")

    def add(self, key: Key, trace: Trace) -> None:
        states = self._traces.setdefault(key, deque(maxlen=_MOST_STATES))
        states.appendleft((snapshot := Snapshot(self._model), trace))
        for tensor in trace.copied:
            snapshot.watch_contents(tensor)
        if len(self._traces) > MOST_KEPT:
            self._traces.popitem(last=False)

    def add_failure(self, key: Key, snapshot: Snapshot, cause: Cause) -> None:
        """It is taken to hold for all shapes, since generating would otherwise trace each."""
        failures = self._failures.setdefault(key.family, deque(maxlen=_MOST_STATES))
        if all(cause != earlier for *_, earlier in failures):
            del self._misses[key.family]
        failures.appendleft((snapshot, key, cause))
