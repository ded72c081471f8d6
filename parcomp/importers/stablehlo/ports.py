"""What the attributes of the entry function say about its arguments and results."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from parcomp.importers.stablehlo.packing import boundary_spec
from parcomp.importers.stablehlo.shardings import Shardings
from parcomp.importers.stablehlo.syntax import Port, Region, Source
from parcomp.ir.function import Argument, Result
from parcomp.ir.op import require
from parcomp.sharding.foreign import TOKEN
from parcomp.sharding.layout import Layout

_SUBSCRIPT = re.compile(r"""\[(['"]?)(.*?)\1\]""")


def records(
    source: Source, main: Region, shardings: Shardings
) -> tuple[list[Argument], list[Result]]:
    """One for each argument and result that is no token."""
    taken, given = (
        {i: port for i, port in enumerate(ports) if port.spec.dtype != TOKEN}
        for ports in (main.arguments, main.results)
    )
    numbers = {i: number for number, i in enumerate(taken)}
    updates = {k: numbers[i] for k, i in _donations(main).items() if i in numbers}
    donated = set(updates.values())
    names = unique_names([source.locations.name(port.location) for port in taken.values()])
    arguments = [
        Argument(name, "state" if n in donated else "data", **_placing(port, shardings))
        for n, (name, port) in enumerate(zip(names, taken.values()))
    ]
    results = [Result(updates.get(k), **_placing(port, shardings)) for k, port in given.items()]
    return arguments, results


def _placing(port: Port, shardings: Shardings) -> dict[str, Any]:
    """The fields of a record that say where the tensor lies."""
    order = port.attrs.get("mhlo.layout_mode", "default")
    row_major = "{" + ",".join(map(str, reversed(range(port.spec.ndim)))) + "}"
    fix = "use with_layout_constraint inside the function"
    require(
        order in ("default", "auto", row_major),
        f"an argument or a result asks for the layout {order}; {fix}",
    )
    pin = shardings.of_port(port.attrs, port.spec)
    if pin and boundary_spec(port.spec).ndim > port.spec.ndim:
        pin = Layout((*pin.dims, ()))
    memory = port.attrs.get("mhlo.memory_kind", "device")
    return {"pin": pin, "memory": None if memory == "device" else memory}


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
