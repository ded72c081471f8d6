"""Writes reference.md from the code: python docs/make_reference.py"""

import inspect
import itertools
from pathlib import Path

from parcomp.api.options import FIELDS
from parcomp.dialects.nn.base import Composite, Fused
from parcomp.ir.attributes import show_literal
from parcomp.ir.builder import KINDS
from parcomp.ir.op import declaration
from parcomp.passes.builtin import PASSES

HEAD = """\
# Reference

Options, passes and ops. `python docs/make_reference.py` writes this page from the code.

## Options

An option `some_name` is the flag `--some-name`, a keyword of `parcomp.Options` and
`parcomp.parallelize`, an argument of any pass, and a key of a module's `parcomp.options`. A switch
also has the flag `--no-some-name`. The caller's options win over the module's. Of the commands,
only `parcomp-opt` has the flags of the group Pipeline.
"""

OPS = """\
## Ops

[The IR format](formats-and-limits.md#ir) gives the syntax. Operands stand before the semicolon and
attributes after it; `shape` and `dtype` are read off the result type. A *composite* is planned as
one op by the classic model, and is then differentiated and run as simpler ops. A
[*fused* op](how-it-works.md#fused-ops) stays whole.
"""


def paragraph(thing):
    return " ".join((inspect.getdoc(thing) or "").split()).replace("|", "\\|")


def options():
    for group, fields in itertools.groupby(FIELDS.values(), lambda field: field.metadata["group"]):
        yield from (
            f"### {group.capitalize()}",
            "",
            "| Option | Default | Meaning |",
            "|---|---|---|",
        )
        for field in fields:
            default = field.metadata["default"]
            shown = f"`{default}`" if isinstance(default, int | float | str) else ""
            yield f"| `{field.name}` | {shown} | {field.metadata['about']} |"
        yield ""


def passes():
    yield from ("## Passes", "", "| Pass | What it does |", "|---|---|")
    yield from (f"| `{name}` | {paragraph(kind)} |" for name, kind in PASSES.items())
    yield ""


def usage(kind):
    operands, attributes = [], []
    for name, parameter in inspect.signature(getattr(kind, kind.declared_by)).parameters.items():
        optional = parameter.default is not parameter.empty
        if name in declaration(kind).attrs:
            attributes.append(f"{name}={show_literal(parameter.default)}" if optional else name)
        else:
            operands.append(
                name + "?" * optional + "..." * (parameter.kind is parameter.VAR_POSITIONAL)
            )
    return "; ".join(map(", ".join, [operands, attributes])).removesuffix("; ")


def ops():
    def family(kind):
        return kind.__module__.removesuffix(".ops").rpartition(".")[2]

    yield OPS
    for title, kinds in itertools.groupby(sorted(KINDS.values(), key=family), family):
        heading = "XLA" if title == "xla" else title.replace("_", " ").capitalize()
        yield from (f"### {heading}", "", "| Op | Takes | Meaning |", "|---|---|---|")
        for kind in kinds:
            notes = ((Composite, " Composite."), (Fused, " Fused."))
            note = "".join(text for base, text in notes if issubclass(kind, base))
            yield f"| `{kind.name}` | `{usage(kind)}` | {paragraph(kind)}{note} |"
        yield ""


def reference():
    return "\n".join([HEAD, *options(), *passes(), *ops()])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
