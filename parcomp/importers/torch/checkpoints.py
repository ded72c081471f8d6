"""Keeps `torch.utils.checkpoint`, of which an export leaves no sign, as marks on the ops.

Each node that is traced inside a checkpoint gets the number of that region in its `custom`
metadata, which PyTorch hands on to whatever replaces the node.
"""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import checkpoint as torch_checkpoint

from parcomp.ir.attributes import Value
from parcomp.ir.op import Op

_REGION, _SAVED = "parcomp.checkpoint", "parcomp.saved"
_REENTRANT_FRAME = re.compile(r'torch[/\\]utils[/\\]checkpoint\.py", line \d+, in forward')
_Policy = torch_checkpoint.CheckpointPolicy
_RECOMPUTING = (False, _Policy.MUST_RECOMPUTE, _Policy.PREFER_RECOMPUTE)
_SAVING = (True, _Policy.MUST_SAVE, _Policy.PREFER_SAVE)


class Checkpointed(NamedTuple):
    """Where a node stands in a checkpoint."""

    region: Hashable
    saved: bool
    """Whether a selective checkpoint's policy keeps its result."""


def checkpoint_of(node: Node) -> Checkpointed | None:
    custom = node.meta.get("custom") or {}
    region = custom.get(_REGION)
    return None if region is None else Checkpointed(region, _SAVED in custom)


def _note(node: Node, key: str, value: Any) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}


@contextmanager
def in_region(graph: Graph, region: int) -> Iterator[None]:
    """Puts the nodes that the graph gains meanwhile into a region.

    Nothing inside the outermost checkpoint is kept, so it takes over the nodes of inner ones.
    """
    before = len(graph.nodes)
    yield
    for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - before):
        _note(node, _REGION, region)


def move_to_region(node: Node, region: Hashable | None) -> None:
    """None takes it out of any."""
    _note(node, _REGION, region)


def _traced_graph() -> Graph:
    mode: Any = get_proxy_mode()
    return mode.tracer.graph


def ran_in_reentrant_checkpoint(node: Node) -> bool:
    """In a program that the user exported, only this kind leaves a trace."""
    return bool(_REENTRANT_FRAME.search(node.meta.get("stack_trace") or ""))


class Recorder:
    """Stands in for both kinds of checkpoint while a model is exported."""

    def __init__(self) -> None:
        self.unhonoured: set[str] = set()
        """What the model asked for in vain."""
        self._regions = itertools.count()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Models hold `checkpoint` itself by many names, so this replaces the two that it calls."""
        thread = threading.get_ident()

        def in_this_thread(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

            return call

        apply = in_this_thread(self._reentrant, torch_checkpoint.CheckpointFunction.apply)
        generator = in_this_thread(
            self._non_reentrant, torch_checkpoint._checkpoint_without_reentrant_generator
        )
        with mock.patch.multiple(
            torch_checkpoint,
            CheckpointFunction=SimpleNamespace(apply=apply),
            _checkpoint_without_reentrant_generator=generator,
        ):
            yield

    def _reentrant(self, function: Callable[..., Any], preserve_rng: bool, *args: Any) -> Any:
        """PyTorch's own runs the function under `no_grad`, which an export takes at its word."""
        with in_region(_traced_graph(), next(self._regions)):
            return function(*args)

    def _non_reentrant(
        self, function: Any, preserve_rng: bool, context_fn: Any, /, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        """`checkpoint` runs the function between the first and the second step of this."""
        forward_context, recompute_context = context_fn()
        if isinstance(forward_context, torch_checkpoint._CachingTorchDispatchMode):
            forward_context.policy_fn = self._noting(forward_context.policy_fn)
        elif not isinstance(recompute_context, nullcontext):
            name = type(recompute_context).__name__
            self.unhonoured.add(f"the recompute context {name} of a context_fn")
        with in_region(_traced_graph(), next(self._regions)), forward_context:
            yield

    def _noting(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """The policy sees the kernels that the newest node runs, such as `addmm` for `linear`."""
        graph = _traced_graph()

        def decide(*args: Any, **kwargs: Any) -> Any:
            decision = policy(*args, **kwargs)
            if decision in _SAVING:
                _note(next(iter(reversed(graph.nodes))), _SAVED, True)
            elif decision not in _RECOMPUTING:
                self.unhonoured.add(f"the policy {decision} of a context_fn")
            return _Policy.PREFER_RECOMPUTE

        return decide


def mark_recomputed(checkpointed: Mapping[Op, Checkpointed], outputs: Sequence[Value]) -> None:
    """Marks the ops whose results stay inside their checkpoint. The others count as saved."""
    returned = set(outputs)
    regions: dict[Any, Hashable] = {op: place.region for op, place in checkpointed.items()}
    for op, (region, saved) in checkpointed.items():
        if saved or op.parent is None or not op.inputs or not returned.isdisjoint(op.results):
            continue
        users = (use.operation for result in op.results for use in result.uses)
        if all(regions.get(user) == region for user in users):
            op.set_attribute("recompute", True)
