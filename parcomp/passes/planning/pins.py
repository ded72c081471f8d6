"""Writes the pins that came as options into the IR."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parcomp.analysis.strategies import check_counts
from parcomp.api.options import default_of
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import convert, quoted
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.ir.op import require
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.sharding.layout import Layout, grid
from parcomp.sharding.spec import Spec

_POSITIONAL = re.compile(r"arg(\d{1,9})")


def split_pins(function: Function, pins: Mapping[str, Any], resumes: bool) -> tuple[dict, dict]:
    """The pins on what the user wrote, and the rest, which name what passes make.

    When a pipeline `resumes`, the arguments that the user wrote have got their pins already.
    """
    if not pins:
        return {}, {}
    arguments = {argument.name: argument for argument in function.arguments}
    origins = {op.origin for op in without_calls(function.module).walk()}

    def is_written(name: str) -> bool:
        if name in arguments:
            return not resumes or arguments[name].pin is not None
        return name in origins or bool(_POSITIONAL.fullmatch(name))

    written = {name: pin for name, pin in pins.items() if is_written(name)}
    return written, {name: pin for name, pin in pins.items() if name not in written}


def _arrival(counts: Any, spec: Spec, devices: int) -> Layout:
    counts = convert("its pin", "Dims", (counts,) if isinstance(counts, int) else counts)
    example = ",".join(["1"] * spec.ndim)
    require(len(counts) == spec.ndim, f"{spec} needs {spec.ndim} counts; write them as {example}")
    check_counts(counts, devices)
    require(all(size or n == 1 for size, n in zip(spec.shape, counts)), "an empty dim takes 1")
    return Layout(grid(counts))


@dataclass(frozen=True)
class ApplyPinsPass(Pass):
    """Turns each of `pins` into an op's `strategy` or an argument's `dist.pin`.

    Argument `i` can also be named `arg<i>`. Mode `data-parallel` drops the ops' pins instead.
    """

    name = "apply-pins"

    pins: Mapping[str, Any] = default_of("pins")
    mode: str = default_of("mode")

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(),)

    def transform(self, function: Function) -> None:
        arguments, specs = list(function.arguments), function.input_specs
        numbers = {argument.name: n for n, argument in enumerate(arguments)}
        ops = {op.label: op for op in function.walk() if op.inputs}
        for name, counts in self.pins.items():
            nested = isinstance(counts, tuple) and any(isinstance(item, tuple) for item in counts)
            positional = _POSITIONAL.fullmatch(name)
            n = numbers.get(name, int(positional[1]) if positional else len(arguments))
            if name in ops and (nested or n >= len(arguments)):
                try:
                    ops[name].set_attribute("strategy", convert("its pin", "Strategy", counts))
                except ParcompError as error:
                    raise ops[name].error(error.message) from None
                ops[name].placement = None
            elif n < len(arguments):
                try:
                    layout = _arrival(counts, specs[n], function.devices)
                except ParcompError as error:
                    message = function.about_pins(f"argument {quoted(name)}: {error.message}")
                    raise ParcompError(message, function.place) from None
                arguments[n] = replace(arguments[n], pin=layout, layout=None)
            else:
                fix = suggest(name, [*numbers, *ops])
                raise ParcompError(
                    f"no argument or op to pin is named {name!r}; {fix}", function.place
                )
        if self.mode == "data-parallel":
            for op in ops.values():
                op.set_attribute("strategy", None)
                op.placement = None
        function.annotate(arguments, function.results)
