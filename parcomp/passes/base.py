"""What all passes share: their options, their prerequisites, and whether they change results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from parcomp.api.options import FIELDS, Options, objectives_of
from parcomp.api.plan_file import is_opened, is_version_1
from parcomp.ir.function import Function

_DERIVED: dict[str, Callable[[Options], Any]] = {
    "objectives": objectives_of,
    "train": lambda options: bool(objectives_of(options)),
    "version_1_plan": is_version_1,
    "opened_plan": is_opened,
    "options": lambda options: options,
}
"""Fields that several options decide together."""


@dataclass(frozen=True)
class Pass(ModulePass):
    """A rewrite of a module's function. Its fields are its options.

    In a pipeline, a field that is named like a field of `Options` takes that option's value.
    What earlier passes decided, a pass reads from the IR.
    """

    keeps_plan: ClassVar[bool] = True
    """Whether a plan and its price still hold after it. If not, a changed module is priced anew."""

    @classmethod
    def from_options(cls, options: Options) -> Self:
        values = {}
        for field in fields(cls):
            if field.name in _DERIVED:
                values[field.name] = _DERIVED[field.name](options)
            elif field.name in FIELDS:
                values[field.name] = getattr(options, field.name)
        return cls(**values)

    @property
    def changes_meaning(self) -> bool:
        """Whether the function then computes other results, so that the reference needs it too."""
        return False

    def prerequisites(self) -> Sequence[Pass]:
        """The passes that a pipeline runs just before this one, each only if it `is_needed`."""
        return ()

    def is_needed(self, function: Function) -> bool:
        """As a prerequisite: whether the function holds anything for this pass to do."""
        return True

    def transform(self, function: Function) -> None:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.transform(Function(op))


def scheduled(step: Pass, module: ModuleOp) -> Iterator[Pass]:
    """`step`, after the prerequisites that the module needs. Run each before taking the next."""
    for prerequisite in step.prerequisites():
        if prerequisite.is_needed(Function(module)):
            yield from scheduled(prerequisite, module)
    yield step


def prerequisite_names(step: Pass) -> set[str]:
    """Of all passes that may be scheduled for `step`."""
    names = set()
    for prerequisite in step.prerequisites():
        names |= {prerequisite.name, *prerequisite_names(prerequisite)}
    return names


def scheduled_up_to(name: str, step: Pass, module: ModuleOp) -> Iterator[Pass]:
    """Like `scheduled`, but it ends where the prerequisite `name` runs, or would if needed."""
    for prerequisite in step.prerequisites():
        needed = prerequisite.is_needed(Function(module))
        if name in prerequisite_names(prerequisite):
            if needed:
                yield from scheduled_up_to(name, prerequisite, module)
            return
        if needed:
            yield from scheduled(prerequisite, module)
        if prerequisite.name == name:
            return


def run_passes(steps: Sequence[Pass], module: ModuleOp) -> None:
    """Runs passes and their prerequisites on a scratch module that nobody watches."""
    for step in steps:
        for each in scheduled(step, module):
            each.transform(Function(module))
