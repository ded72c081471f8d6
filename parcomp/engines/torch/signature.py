"""The tables with which an emitted module describes its arguments and results."""

from __future__ import annotations

from collections.abc import Iterable

from parcomp.engines.torch.spelling import axes_text, listed, python, torch_dtype
from parcomp.initializers import Constant, parse
from parcomp.ir.function import Argument, Function, Result
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Spec


def _split(record: Argument | Result, spec: Spec) -> str:
    axes = tuple(map(axes_text, (record.layout or Layout.whole(spec.ndim)).dims))
    return f"Split({spec.shape}, {torch_dtype(spec.dtype)}, {python(axes)})"


def layout_tables(function: Function, groups: Iterable[str]) -> list[str]:
    arguments = (
        f"{python(argument.name)}: {_split(argument, spec)}"
        for argument, spec in zip(function.arguments, function.input_specs)
    )
    results = map(_split, function.results, function.output_specs)
    return [
        f"DEVICES = {function.ranks}",
        listed("GROUPS = [", map(python, groups), "]"),
        listed("ARGUMENTS = {", arguments, "}", each_a_line=True),
        listed("RESULTS = [", results, "]", each_a_line=True),
    ]


def _first_value(argument: Argument) -> float | None:
    """That of zeros, and of optimizer state such as a loss scale. A script makes up the others."""
    if argument.init == "zeros":
        return 0
    start = parse(argument.init) if argument.role == "state" and argument.init else None
    return start.value if isinstance(start, Constant) else None


def script_tables(function: Function, call: str) -> list[str]:
    """What only a script needs, down to the `call` that starts it."""
    arguments = function.arguments
    updates = (
        f"{i}: {python(arguments[result.updates].name)}"
        for i, result in enumerate(function.results)
        if result.updates is not None
    )
    starts = (
        f"{python(argument.name)}: {python(value)}"
        for argument in arguments
        if (value := _first_value(argument)) is not None
    )
    return [
        "# The results that are an argument's next value, and what starts as one number.",
        listed("UPDATES = {", updates, "}", each_a_line=True),
        listed("STARTS = {", starts, "}"),
        "",
        'if __name__ == "__main__":',
        f"    {call}",
    ]
