"""Writes the Python module of a lowered program."""

from __future__ import annotations

import linecache
import re
import textwrap
import types
from collections.abc import Sequence
from hashlib import blake2b

from xdsl.dialects.builtin import ModuleOp

from parcomp.engines.torch import bundle, schedule
from parcomp.engines.torch.fusion import fuse
from parcomp.engines.torch.signature import layout_tables, script_tables
from parcomp.engines.torch.spelling import WIDE_UNSIGNED, Names, listed, torch_dtype
from parcomp.engines.torch.statements import WAIT, Listing, Variable, loop_name
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.passes.lowering.schedule import with_schedule

_RESERVED = (
    "mesh",
    "saved",
    "pieces",
    "step",
    "donating_step",
    "forward",
    "backward",
    "infer",
    "trip",
    "carried",
)
_MAIN = "main(donating_step, DEVICES, GROUPS, ARGUMENTS, RESULTS, UPDATES, STARTS)"
_STRING = re.compile(r'"[^"]*"')
_DOCSTRING = '''"""One rank's share of a program that parcomp planned for {devices} devices.

    torchrun --nproc-per-node {devices} THIS_FILE [--inputs IN.pt] [--outputs OUT.pt] [--steps N]

It uses NCCL and the GPU of the local rank where there are GPUs, and gloo on the CPU otherwise.
As a library, on every rank:

    mesh = Mesh(DEVICES, GROUPS, join_job())
    pieces = [shard(whole[name], split, mesh.rank) for name, split in ARGUMENTS.items()]
    results = step(mesh, *[piece.to(mesh.device) for piece in pieces])
    wholes = [unshard(piece, split) for piece, split in zip(results, RESULTS)]

`donating_step(mesh, pieces)` is the same step. It empties the list, and so frees the old weights
and state as it goes, unless you hold them elsewhere. The plan's peak memory assumes that.

An axis "4:2" puts a rank at `rank // 2 % 4`. A `Split` names the axes that cut each dim, and
`mesh["4:2"]` is the group of ranks that differ only on that axis.
"""'''


def _is_unsigned(variable: Variable) -> bool:
    return variable.spec is not None and variable.spec.dtype in WIDE_UNSIGNED


def check_lowered(function: Function) -> None:
    if not function.is_local:
        raise ParcompError("the module is not lowered; parallelize it first", function.place)
    if function.setting("dist.rank") is not None:
        raise ParcompError("this is one rank's program; leave out the rank", function.place)


def runtime_names(code: str) -> set[str]:
    return bundle.names_in(_STRING.sub("", code))


class Writer:
    """Collects functions over the variables of one body, and then makes a module of them."""

    def __init__(self, lowered: ModuleOp, loops: list[Listing] | None = None) -> None:
        """Writers for the same module share `loops`, which numbers the bodies of their loops."""
        self.function = function = with_schedule(lowered)
        check_lowered(function)
        loops = [] if loops is None else loops
        earlier = len(loops)
        self.body = Listing(function, [argument.name for argument in function.arguments], loops)
        fuse(self.body)
        reserved = (*bundle.definitions(), *_RESERVED, *map(loop_name, range(len(loops))))
        fresh = Names(reserved).fresh
        self._names: dict[Variable, str] = {}
        for listing in (self.body, *loops[earlier:]):
            self._names.update({x: fresh(x.hint) for x in listing.inputs})
            for statement in listing.statements:
                if statement.kind == WAIT:
                    self._names[statement.results[0]] = self._names[statement.operands[0]]
                else:
                    self._names.update({x: fresh(x.hint) for x in statement.results})
        self.functions: list[str] = []
        self.groups: dict[str, None] = {}
        for number, listing in enumerate(loops[earlier:], earlier):
            self._define_loop(loop_name(number), listing)

    def _lines(
        self,
        listing: Listing,
        borrowed: Sequence[Variable],
        owned: Sequence[Variable],
        outputs: Sequence[Variable],
        writable: Sequence[Variable] = (),
    ) -> list[str]:
        """The code that computes `outputs`. It frees what it `owned` at its last use."""
        order = schedule.in_order(listing.statements, [*borrowed, *owned], outputs)
        self.groups.update({s.code.over: None for s in order if s.code.over is not None})
        return list(schedule.lines(order, outputs, self._names, borrowed, writable))

    def _define_loop(self, name: str, listing: Listing) -> None:
        names = self._names
        carried, others = listing.inputs[: listing.carries], listing.inputs[listing.carries :]
        unshared = schedule.unshared_outputs(listing)
        writable = [carried[k] for k in listing.fresh_carries if unshared[k]]
        code = [
            listed("[", (names[x] for x in carried), "] = carried"),
            "carried.clear()",
            *self._lines(listing, others, carried, listing.outputs, writable),
            listed("return [", (names[x] for x in listing.outputs), "]"),
        ]
        parameters = ["mesh", "trip", "carried", *(names[x] for x in others)]
        head = listed(f"def {name}(", parameters, "):")
        self.functions.append(head + "\n" + textwrap.indent("\n".join(code), "    "))

    def define(
        self,
        name: str,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        *,
        takes: Sequence[Variable] | None = None,
        keeps: Sequence[Variable] | None = None,
    ) -> None:
        """Adds `name(mesh, *inputs)`, which returns a list of `outputs`.

        With `keeps` it returns a second list, of those. With `takes` its first parameter is such
        a list, which it empties so that it can free each at its last use.
        """
        names, kept, taken = self._names, keeps or (), takes or ()
        parameters = [names[x] for x in inputs]
        code = []
        if takes is not None:
            code += [listed("[", (names[x] for x in takes), "] = saved"), "saved.clear()"]
            parameters.insert(0, "saved")
        code += self._signed(inputs)
        code += self._lines(self.body, inputs, taken, [*outputs, *kept])
        also = "" if keeps is None else listed(", [", (names[x] for x in keeps), "]")
        code.append(self._return(outputs) + also)
        self._add_function(name, parameters, code)

    def define_step(self) -> None:
        """Adds `donating_step(mesh, pieces)`, which frees each argument at its last use unless the
        caller holds it too, and `step(mesh, *pieces)`."""
        inputs, outputs = self.body.inputs, self.body.outputs
        parameters = [self._names[x] for x in inputs]
        code = [
            '"""Empties `pieces`, so that an argument that nothing else holds is freed early."""',
            "check_pieces(ARGUMENTS, *pieces)",
            listed("[", parameters, "] = pieces"),
            "pieces.clear()",
            *self._signed(inputs),
            *self._lines(self.body, [], inputs, outputs),
            self._return(outputs),
        ]
        self._add_function("donating_step", ["pieces"], code)
        call = listed("return donating_step(mesh, [", parameters, "])")
        self._add_function("step", parameters, [call])

    def _signed(self, inputs: Sequence[Variable]) -> list[str]:
        return [f"{self._names[x]} = signed({self._names[x]})" for x in inputs if _is_unsigned(x)]

    def _return(self, outputs: Sequence[Variable]) -> str:
        returned = (
            f"{self._names[x]}.view({torch_dtype(x.spec.dtype)})"
            if x.spec and _is_unsigned(x)
            else self._names[x]
            for x in outputs
        )
        return listed("return [", returned, "]")

    def _add_function(self, name: str, parameters: Sequence[str], code: Sequence[str]) -> None:
        head = listed(f"def {name}(", ["mesh", *parameters], "):")
        body = textwrap.indent("\n".join(code).lstrip("\n"), "    ")
        self.functions.append(f"@torch.no_grad()\n{head}\n{body}")

    def source(self, script: bool = False) -> str:
        """The program comes first, and then the helpers and the tables that need them."""
        code = "\n\n\n".join(self.functions)
        used = runtime_names(code) | {"Mesh", "Split"}
        imports, helpers = bundle.bundled(used | {"main"} if script else used)
        head = f"{_DOCSTRING.format(devices=self.function.devices)}\n\n{imports}"
        tables = layout_tables(self.function, self.groups)
        if script:
            tables += script_tables(self.function, _MAIN)
        return "\n\n\n".join([head, code, helpers, "\n".join(tables)]) + "\n"


def step_source(lowered: ModuleOp, script: bool) -> str:
    writer = Writer(lowered)
    writer.define_step()
    return writer.source(script)


def loaded(source: str) -> types.ModuleType:
    """Runs emitted code as a module whose lines show in tracebacks."""
    name = f"<parcomp program {blake2b(source.encode(), digest_size=4).hexdigest()}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    module = types.ModuleType("parcomp_program")
    exec(compile(source, name, "exec"), module.__dict__)
    return module
