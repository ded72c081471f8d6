"""The entry function of a StableHLO module as a parcomp module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count

from xdsl.dialects.builtin import ModuleOp

import parcomp.dialects.nn  # noqa: F401
from parcomp.dialects.xla import PRECISION
from parcomp.errors import ParcompError
from parcomp.importers.experts import has_experts, route_experts
from parcomp.importers.serialized import stablehlo_text
from parcomp.importers.stablehlo.emission import emit
from parcomp.importers.stablehlo.inliner import Inliner, NeedsUnrolling
from parcomp.importers.stablehlo.loops import drop_dead_results
from parcomp.importers.stablehlo.packing import (
    Operand,
    boundary_spec,
    from_boundary,
    packed,
    to_boundary,
)
from parcomp.importers.stablehlo.ports import records
from parcomp.importers.stablehlo.syntax import MALFORMED, Source
from parcomp.ir import import_forms
from parcomp.ir.attributes import tensor_type
from parcomp.ir.builder import Builder, location, paused_collector
from parcomp.ir.function import Function, Result
from parcomp.ir.op import Body, require
from parcomp.ir.verifier import check_devices, name_ops
from parcomp.sharding.foreign import TOKEN, parts_of


def from_stablehlo(text: str | bytes, name: str = "<string>") -> ModuleOp:
    """The function `@main` of StableHLO. Errors call it `name`.

    It is text, pretty or generic, or the bytes of MLIR bytecode, of a portable artifact or of a
    `jax.export` serialisation, which are read through jaxlib.
    """
    if isinstance(text, bytes | bytearray):
        text = stablehlo_text(bytes(text), name) or text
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
    if function.has_loops:
        import_forms.offer(module, import_forms.UNROLLED, unrolled)
    if has_experts(function):
        import_forms.offer(module, import_forms.DENSE, partial(unrolled, dense=True))
    return module


def _module(source: Source, entry: str, place: str, rolls: bool, dense: bool) -> ModuleOp:
    main, inliner = source.functions[entry], Inliner(source, rolls, dense)
    g, inputs = inliner.g, []
    operands: list[Operand] = []
    for port in main.arguments:
        is_index = port.attrs.get("jax.global_constant") == "_platform_index"
        require(not is_index, "this was exported for several platforms; export it for one")
        if parts_of(port.spec) is None:
            inliner.unsupported.add("an argument", place, f"of {port.spec.dtype}")
            if "?" in port.spec.dtype:
                inliner.unsupported.check(source.name, "give every dim a size, and export again")
            operands.append(g.input(port.spec))
        elif port.spec.dtype == TOKEN:
            operands += packed([port.spec], ())
        else:
            tensor_type(spec := boundary_spec(port.spec))
            inputs.append(g.input(spec))
            operands.append(from_boundary(g, port.spec, inputs[-1]))
    try:
        returned = inliner.call(entry, *operands)
    except NeedsUnrolling:
        return _module(source, entry, place, rolls=False, dense=dense)
    inliner.unsupported.check(source.name)
    same = [x.spec for x in returned] == [port.spec for port in main.results]
    require(same, f"@{entry} returns other types than it declares; fix its signature")
    outputs = [to_boundary(g, x) for x in returned if x.spec.dtype != TOKEN]
    arguments, results = records(source, main, inliner.shardings)
    if g.token:
        # Whatever no result needs is dropped.
        outputs.append(g.token)
        results.append(Result())
    if inliner.has_rolled:
        drop_dead_results(outputs)
    b = Builder()
    function = Function(Function.build(b, arguments, emit(b, inputs, outputs), results))
    function.func.location = location(source.name, main.line)  # type: ignore[assignment]
    function.set("parcomp.source", "stablehlo")
    if source.precision:
        function.set(PRECISION, source.precision)
    if devices := inliner.shardings.devices:
        check_devices(devices)
        function.set("dist.devices", devices)
    has_loops = function.has_loops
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
