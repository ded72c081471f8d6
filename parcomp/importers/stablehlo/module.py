"""The entry function of a StableHLO module as a parcomp module."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

from xdsl.dialects.builtin import ModuleOp

import parcomp.dialects.nn  # noqa: F401
from parcomp.errors import ParcompError
from parcomp.importers.experts import has_experts, route_experts
from parcomp.importers.stablehlo.emission import emit
from parcomp.importers.stablehlo.inliner import Inliner
from parcomp.importers.stablehlo.loops import drop_dead_results
from parcomp.importers.stablehlo.syntax import MALFORMED, Region, Source
from parcomp.ir import import_forms
from parcomp.ir.attributes import tensor_type
from parcomp.ir.builder import Builder, location, paused_collector
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.op import Body, require
from parcomp.ir.verifier import check_devices, name_ops
from parcomp.sharding.spec import DTYPES

_SUBSCRIPT = re.compile(r"""\[(['"]?)(.*?)\1\]""")


def from_stablehlo(text: str, name: str = "<string>") -> ModuleOp:
    """The function `@main` of StableHLO text, pretty or generic. Errors call the text `name`."""
    if not isinstance(text, str):
        raise ParcompError(f"StableHLO must be text, not {type(text).__name__}; use as_text()")
    return _imported(text, name, rolls=True)


def _imported(text: str, name: str, rolls: bool, dense: bool = False) -> ModuleOp:
    with paused_collector():
        source = Source(text, name)
        entry = "main" if len(source.functions) != 1 else next(iter(source.functions))
        if entry not in source.functions:
            raise ParcompError("there is no function @main; give the entry that name", name)
        place = f"{name}:{source.functions[entry].line}:1"
        try:
            module = _module(source, entry, place, rolls, dense)
        except ParcompError as error:
            raise ParcompError(error.message, error.place or place) from error.__cause__
        except MALFORMED as error:
            message = f"the attributes of @{entry} are not valid ({error}); fix them"
            raise ParcompError(message, place) from error
    function, unrolled = Function(module), partial(_imported, text, name, rolls=False)
    if any(op.has_body for op in function.ops):
        import_forms.offer(module, import_forms.UNROLLED, unrolled)
    if has_experts(function):
        import_forms.offer(module, import_forms.DENSE, partial(unrolled, dense=True))
    return module


def _module(source: Source, entry: str, place: str, rolls: bool, dense: bool) -> ModuleOp:
    main, inliner = source.functions[entry], Inliner(source, rolls, dense)
    for port in main.arguments:
        if port.spec.dtype in DTYPES:
            tensor_type(port.spec)
        else:
            inliner.unsupported.add("an argument", place, f"of {port.spec.dtype}")
    inputs = [inliner.g.input(port.spec) for port in main.arguments]
    outputs = inliner.call(entry, *inputs)
    try:
        inliner.unsupported.check(source.name)
    except ParcompError:
        if inliner.has_rolled:
            # A loop's result may be a constant that a later op needs, such as a trip count.
            with suppress(ParcompError):
                return _module(source, entry, place, rolls=False, dense=dense)
        raise
    same = [x.spec for x in outputs] == [port.spec for port in main.results]
    require(same, f"@{entry} returns other types than it declares; fix its signature")

    updates, pin = _donations(main), inliner.shardings.of_port
    donated = set(updates.values())
    names = unique_names([source.locations.name(port.location) for port in main.arguments])
    arguments = [
        Argument(names[i], "state" if i in donated else "data", pin=pin(port.attrs, port.spec))
        for i, port in enumerate(main.arguments)
    ]
    results = [
        Result(updates.get(i), pin=pin(port.attrs, port.spec))
        for i, port in enumerate(main.results)
    ]
    if inliner.has_rolled:
        drop_dead_results(outputs)
    b = Builder()
    function = Function(Function.build(b, arguments, emit(b, inputs, outputs), results))
    function.func.location = location(source.name, main.line)  # type: ignore[assignment]
    function.set("parcomp.source", "stablehlo")
    if devices := inliner.shardings.devices:
        check_devices(devices)
        function.set("dist.devices", devices)
    has_loops = any(op.has_body for op in function.ops)
    if not dense and has_experts(function):
        if not has_loops:
            name_ops(function)  # So that the name in a pin never passes to another op.
        shortfalls = route_experts(function)
        if shortfalls and has_loops:
            # Loops hand each other masks and sorted rows, as in a scan without a checkpoint.
            return _module(source, entry, place, rolls=False, dense=dense)
        for shortfall in shortfalls:
            shortfall.warn()
        function = Function(function.module)
    if has_loops:
        _name_by_loop(function, import_forms.OUTSIDE_LOOPS, count())
    name_ops(function)
    return function.module


def _name_by_loop(body: Body, prefix: str, loop_numbers: Iterator[int]) -> None:
    """Names ops as in `main.dot_0`, `main.scan_0`, and `scan_0.dot_0` in the body of that."""
    positions: dict[str, Iterator[int]] = defaultdict(count, scan=loop_numbers)
    for op in body.ops:
        if op.inputs or op.has_body:
            kind = op.name.partition(".")[2]
            name = f"{kind}_{next(positions[kind])}"
            op.set_attribute("name", prefix + name)
            if op.has_body:
                _name_by_loop(op.body, f"{name}.", loop_numbers)


def _donations(main: Region) -> dict[int, int]:
    """For each result that is the next value of an argument, that argument."""
    updates: dict[int, int] = {}
    for i, port in enumerate(main.arguments):
        if (result := port.attrs.get("tf.aliasing_output")) is not None:
            free = 0 <= result < len(main.results) and result not in updates
            require(free, f"argument {i} cannot alias result {result}; fix tf.aliasing_output")
            if main.results[result].spec == port.spec:
                updates[result] = i
    # Where JAX leaves the pairing to the compiler, equal types pair up in order.
    for i, port in enumerate(main.arguments):
        if port.attrs.get("jax.buffer_donor"):
            alike = (r for r, other in enumerate(main.results) if other.spec == port.spec)
            if (result := next((r for r in alike if r not in updates), None)) is not None:
                updates[result] = i
    return updates


def unique_names(paths: Sequence[str | None]) -> list[str]:
    """`params['mlp'][0]` becomes `params.mlp.0`, and a missing or repeated path `arg<i>`."""
    names: dict[str, None] = {}
    for i, path in enumerate(paths):
        name = _SUBSCRIPT.sub(r".\2", path or "")
        if not name or name in names or re.fullmatch(r"arg\d+", name):
            name = f"arg{i}"
        names[name] = None
    return list(names)
