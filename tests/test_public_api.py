"""What users may rely on is listed in public_api.txt, and no line may leave it.

After a deliberate addition: python -m tests.test_public_api
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import parcomp
from parcomp.api.options import FIELDS
from parcomp.checkpoint import Sharded
from parcomp.cli.main import COMMANDS
from parcomp.ir.builder import KINDS
from parcomp.passes.builtin import PASSES
from tests.commands import SMALL, call

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".checkpoint", ".initializers", ".jax", ".nn", ".solver", ".torch"]
INTERNAL = re.compile(
    r"Builder\.(emit|op|shared)|\.(corrections|counts_steps|slots|update|value_in|store)"
)
"""Members that parcomp's own modules call on each other."""

LATER_FLAGS = {"--batch", "--help-all", "--load-pass-plugin", "--seq"}
"""Flags that came after release 1. Each gets its own line, so that the command's line stays."""
LATER_PARAMETERS = {
    parcomp.Argument: ["batch_dim"],
    parcomp.load: ["batch", "seq"],
    Sharded: ["first_rank"],
}
"""The same for optional parameters that were added at the end of a signature."""
_ATTENTION = ["more", "window", "offset", "soft_cap", "dropout", "roles", "shards", "zigzag"]
LATER_OP_PARAMETERS = {
    "dist.permute": ["mirror"],
    "nn.attention": _ATTENTION,
    "nn.attention_backward": _ATTENTION,
    "nn.attention_forward": _ATTENTION,
    "nn.attention_gradient": _ATTENTION,
}


def signature(function, later=()):
    """Without annotations, which callers do not depend on."""
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    later = LATER_PARAMETERS.get(function, later)
    plain = [parameter for parameter in plain if parameter.name not in later]
    return re.sub(r"<function \S+ at 0x\w+>", "...", str(inspect.Signature(plain)))


def members(kind):
    own = [vars(base) for base in kind.__mro__ if base.__module__.startswith("parcomp")]
    for name in sorted({name for names in own for name in names if not name.startswith("_")}):
        member = getattr(kind, name)
        yield f".{name}{signature(member) if callable(member) else ''}"


def exported(module):
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]


def python_api():
    for module in (importlib.import_module(f"parcomp{suffix}") for suffix in MODULES):
        for name in exported(module):
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            made_by_users = thing not in (parcomp.Plan, parcomp.Program, parcomp.Options)
            is_exception = inspect.isclass(thing) and issubclass(thing, BaseException)
            yield full + (
                signature(thing) if callable(thing) and made_by_users and not is_exception else ""
            )
            if callable(thing):
                for later in LATER_PARAMETERS.get(thing, []):
                    default = inspect.signature(thing).parameters[later].default
                    yield f"{full}(..., {later}={default!r})"
            if inspect.isclass(thing):
                fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
                defaults = {f".{field.name}" for field in fields}
                yield from (full + member for member in members(thing) if member not in defaults)
    program = parcomp.parallelize(parcomp.parse(SMALL))
    for thing in (program, program.plan):
        names = (name for name in sorted(vars(thing)) if not name.startswith("_"))
        yield from (f"parcomp.{type(thing).__name__}.{name}" for name in names)


def surface():
    lines = [line for line in python_api() if not INTERNAL.search(line)]
    lines += [f"option {name} = {field.metadata['default']}" for name, field in FIELDS.items()]
    of_options = {f"--{no}{name.replace('_', '-')}" for name in FIELDS for no in ("", "no-")}
    for command in ["parcomp-opt", *(f"parcomp {name}" for name in COMMANDS)]:
        usage = call(f"{command} --help-all").out.partition("\n\n")[0]
        flags = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))
        shared = of_options if "--beta" in flags else set()
        later = flags & LATER_FLAGS
        first = sorted(flags - shared - later)
        lines.append(" ".join([command, *first, *["[options]"] * bool(shared)]))
        lines += [f"{command} {flag}" for flag in sorted(later)]
    lines += [f"pass {name}" for name in PASSES]
    for name, kind in sorted(KINDS.items()):
        declared, later = getattr(kind, kind.declared_by), LATER_OP_PARAMETERS.get(name, [])
        lines.append(f"op {name}{signature(declared, later)}")
        for parameter in map(inspect.signature(declared).parameters.get, later):
            lines.append(f"op {name}(..., {parameter.replace(annotation=parameter.empty)})")
    return lines


def test_the_public_api_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join([*surface(), ""]))
