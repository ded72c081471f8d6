"""Passes from outside parcomp: registering, loading and running plain xDSL `ModulePass`es."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_spec
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException

from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.op import Op
from parcomp.ir.parser import context
from parcomp.passes.base import Pass
from parcomp.passes.builtin import AUTO_PARALLEL, PASSES

ENTRY_POINT_GROUP = "parcomp.passes"
REGISTERED: dict[str, type[ModulePass]] = {}

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")

PassType = TypeVar("PassType", bound=type[ModulePass])


def register_pass(kind: PassType) -> PassType:
    """Makes an xDSL `ModulePass` dataclass known to pipelines by its `name`. A class decorator."""
    if not (inspect.isclass(kind) and issubclass(kind, ModulePass)):
        raise ParcompError(f"{kind!r} is not a pass; give a subclass of xdsl.passes.ModulePass")
    name = getattr(kind, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ParcompError(f'the pass {kind.__name__} needs a name such as "my-pass"; set its name')
    if inspect.isabstract(kind):
        raise ParcompError(f"the pass {name} needs a method apply(self, ctx, module); add it")
    # A class may be defined again, as in a notebook.
    earlier = REGISTERED.get(name, kind)
    same = (earlier.__module__, earlier.__qualname__) == (kind.__module__, kind.__qualname__)
    if name in PASSES or name == AUTO_PARALLEL or not same:
        raise ParcompError(f"there is already a pass {name!r}; give {kind.__name__} another name")
    REGISTERED[name] = kind
    return kind


def _import_file(path: Path) -> ModuleType:
    # Named by its path, the file can neither hide an installed module nor clash with another.
    name = "parcomp_plugin_" + re.sub(r"\W", "_", str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_error(what: str, error: Exception) -> ParcompError:
    """Placed at the innermost top-level statement that failed, if one ran."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames if frame.name == "<module>"]
    cause = error.message if isinstance(error, ParcompError) else f"{type(error).__name__}: {error}"
    return ParcompError(f"cannot load {what}: {cause}", places[-1] if places else None)


def load_plugin(source: str) -> None:
    """Imports a `.py` file or a module, and registers the passes that it defines."""
    before = dict(REGISTERED)
    try:
        if source.endswith(".py"):
            module = _import_file(Path(source))
        else:
            module = importlib.import_module(source)
    except Exception as error:
        raise _load_error(f"the pass plugin {source}", error) from None
    package = module.__name__ + "."
    kinds = [
        member
        for member in vars(module).values()
        if inspect.isclass(member) and issubclass(member, ModulePass) and hasattr(member, "name")
        if (member.__module__ + ".").startswith(package) or member in REGISTERED.values()
    ]
    if not kinds and before == REGISTERED:
        fix = "define a subclass of xdsl.passes.ModulePass with a name"
        raise ParcompError(f"this plugin has no pass; {fix}", source)
    for kind in kinds:
        register_pass(kind)


def entry_points() -> dict[str, Any]:
    """The passes that installed packages offer, by name."""
    # Importing this and scanning the packages is slow, so only an unknown name pays for it.
    from importlib import metadata

    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def find(name: str) -> type[ModulePass] | None:
    """A registered or installed pass."""
    if name not in REGISTERED and (entry := entry_points().get(name)):
        what = f"the entry point {name} = {entry.value}"
        try:
            kind = register_pass(entry.load())
        except Exception as error:
            raise _load_error(what, error) from None
        if kind.name != name:
            raise ParcompError(f"{what} gives the pass {kind.name!r}; use one name for both")
    return REGISTERED.get(name)


def option_types(kind: type[ModulePass]) -> dict[str, str]:
    return {
        field.name: field.type.__name__ if inspect.isclass(field.type) else str(field.type)
        for field in fields(kind)
        if field.init and field.name != "name"
    }


def instantiate(kind: type[ModulePass], arguments: str) -> ModulePass:
    """The pass with options such as `n=2 dims=0,1`, which are read as `xdsl-opt` reads them."""
    try:
        return kind.from_spec(parse_spec(f"{kind.name}{{{arguments}}}"))
    except ArgSpecParseError as error:
        cause = str(error).strip().splitlines()[-1].strip()
    except ValueError as error:
        cause = str(error)
    declared = ", ".join(f"{name}: {type_}" for name, type_ in option_types(kind).items())
    raise ParcompError(f"{kind.name}{{{arguments}}}: {cause}; its options are {declared}")


@dataclass(frozen=True)
class ExternalPass(Pass):
    """Runs a plain `ModulePass`, which knows nothing of what parcomp caches on ops."""

    inner: ModulePass

    keeps_plan = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return getattr(self.inner, "name", type(self.inner).__name__)

    @property
    def changes_meaning(self) -> bool:
        return bool(getattr(self.inner, "changes_meaning", False))

    def transform(self, function: Function) -> None:
        try:
            self.inner.apply(context(), function.module)
        except ParcompError as error:
            raise ParcompError(
                f"the pass {self.name} failed: {error.message}", error.place
            ) from None
        except DiagnosticException as error:
            raise ParcompError(f"the pass {self.name} failed: {error}", function.place) from None
        # xDSL's rewriter changes operands and properties without telling the op.
        for op in function.module.walk():
            if isinstance(op, Op):
                del op.signature
