"""What a plan file may hold, whatever the model, and reading it."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from parcomp.errors import ParcompError
from parcomp.ir.attributes import convert
from parcomp.sharding.layout import Axes
from parcomp.support.files import read_text
from parcomp.support.records import checked, checked_entries

FORMAT, VERSION = "parcomp-plan", 2
"""For version 1, passes made other ops of a model, and no loops or replays."""
MAX_FILE_BYTES = 256 << 20

_Axis = Annotated[str, Meta(pattern=r"^\d{1,18}:\d{1,18}\Z")] | tuple[int, int]
"""`size:stride`, or a pair of those."""
_Axes = Annotated[tuple[_Axis, ...], Meta(description='a list of axes such as ["2:4"]')]
_DimAxes = Annotated[
    tuple[tuple[_Axis, ...], ...], Meta(description='lists of axes such as [["2:4"], []]')
]
_Size = Annotated[int, Meta(ge=1, description="a whole number from 1")]
_Count = Annotated[int, Meta(ge=1, le=1 << 20, description="a whole number from 1")]
_Split = Annotated[tuple[int, ...], Meta(description="a count for each dim, as in [8, 1]")]
_Strategy = Annotated[
    tuple[tuple[int, ...], ...],
    Meta(description="one list of split counts an operand, as in [[8, 1]]"),
]


class StoredArgument(msgspec.Struct):
    type: Annotated[str, Meta(description='a text such as "tensor<8x4xf32>"')]
    split: _Split = ()
    axes: _DimAxes = ()
    """Only if the devices are not in the order that `split` implies."""


class StoredPlacement(msgspec.Struct):
    factors: _DimAxes
    pending: _Axes = ()


class StoredPlan(msgspec.Struct, forbid_unknown_fields=True):
    """`Options` checks the settings, and the model what is compared with it."""

    format: str
    version: Any
    devices: Any
    cost_model: Any
    model: Any = None
    cluster: Any = None
    """The text of a cluster file."""
    training: Any = []
    optimizer: Annotated[dict[str, Any], Meta(description="a table of settings")] = {}
    """The settings of the optimizer that `training` names, if options can make it again."""
    micro_batches: _Count = 1
    loss_parts: _Count = 1
    recompute: Any = "none"
    """The setting under which `recomputed` was chosen."""
    recomputed: Annotated[tuple[str, ...], Meta(description="a list of names of ops")] = ()
    stages: _Count = 1
    schedule: Any = None
    cuts: Annotated[tuple[str, ...], Meta(description="a list of names of ops")] = ()
    """The op with which each chunk of a pipeline but the first begins."""
    memory_limit: _Size | None = None
    expert_imbalance: Any = None
    precision: Any = None
    fused_attention: Annotated[bool, Meta(description="true or false")] = True
    f32_sums: Annotated[bool, Meta(description="true or false")] = False
    batch: _Size | None = None
    seq: _Size | None = None
    """With `batch`, the sizes at which a Hugging Face config was imported."""
    opened: bool = False
    """Whether a pin had fused ops decomposed before planning, as they are for version 1."""
    unraised: Annotated[tuple[str, ...], Meta(description="a list of names of ops")] = ()
    """The ops of an attention that stayed as they were written, since they were pinned."""
    # `read` checks the entries of these one table at a time, so that an error can name its entry.
    arguments: dict[str, Any] = {}
    """A `StoredArgument` for each argument."""
    strategies: dict[str, Any] = {}
    """The split counts of each op."""
    placements: dict[str, Any] = {}
    """A `StoredPlacement` for each op whose devices are not in the order that its counts imply."""


def parsed_axes(dims: _DimAxes) -> tuple[Axes, ...]:
    def pair(axis: _Axis) -> tuple[int, ...]:
        return tuple(map(int, axis.split(":"))) if isinstance(axis, str) else axis

    return convert("axes", "DimAxes", tuple(tuple(map(pair, axes)) for axes in dims))


def _parsed_json(path: str) -> Any:
    try:
        return json.loads(read_text(path, MAX_FILE_BYTES))
    except json.JSONDecodeError as error:
        place = f"{path}:{error.lineno}:{error.colno}"
        raise ParcompError(f"this is not valid JSON ({error.msg}); fix it here", place) from None
    except (RecursionError, ValueError):
        message = "this JSON is too deep or has too long a number to be a plan"
        raise ParcompError(message, path) from None


def _checked_plan(document: Any) -> StoredPlan:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ParcompError("this is not a plan file; write one with parcomp plan -o")
    if document.get("version") not in (1, VERSION):
        version = reprlib.repr(document.get("version"))
        message = f"this parcomp reads plans of version 1 or 2, not {version}; upgrade it"
        raise ParcompError(message)
    plan: StoredPlan = checked(document, StoredPlan, "a plan")
    plan.arguments = checked_entries(plan.arguments, StoredArgument, "the argument")
    plan.strategies = checked_entries(plan.strategies, _Strategy, "its strategy")
    placements = {name: entry for name, entry in plan.placements.items() if entry is not None}
    plan.placements = checked_entries(placements, StoredPlacement, "its placement")
    return plan


_READ_IN_THIS_RUN: ContextVar[dict[str, StoredPlan]] = ContextVar("plan files")


@contextmanager
def reading_once() -> Iterator[None]:
    """All passes of one run then see the same plan, and the next run sees a user's edits."""
    token = _READ_IN_THIS_RUN.set({})
    try:
        yield
    finally:
        _READ_IN_THIS_RUN.reset(token)


def read(path: str) -> StoredPlan:
    plans = _READ_IN_THIS_RUN.get({})
    if path not in plans:
        try:
            plans[path] = _checked_plan(_parsed_json(path))
        except ParcompError as error:
            raise ParcompError(error.message, error.place or path) from None
    return plans[path]
