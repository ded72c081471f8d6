"""Runs a function or layer once on symbolic tensors, and keeps the IR that it records."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.ir.function import Argument, Function
from parcomp.ir.verifier import name_ops
from parcomp.nn.layers import Layer, walk
from parcomp.nn.parameter import Parameter
from parcomp.nn.recording import Recording, user_error, user_location
from parcomp.nn.tensor import Operand, Tensor, checked_spec
from parcomp.sharding.spec import Spec


class Batch(Spec):
    """An example input that arrives split along dim 0, as a data loader would deliver it."""

    __slots__ = ()

    def __new__(cls, shape: Sequence[int], dtype: Any = "f32") -> Self:
        return super().__new__(cls, *checked_spec(shape, dtype))


@dataclass(frozen=True)
class Traced:
    module: ModuleOp
    parameters: dict[str, Parameter]
    """By argument name."""
    returned: Any
    """What the function returned, for its structure."""


def trace(model: Callable[..., Any], *inputs: Any, training: bool = True) -> ModuleOp:
    """The IR of `model(*inputs)`, whose arguments are the inputs and then the parameters used.

    Each array, `Spec` or `Batch` becomes an input; only its shape and dtype matter. Anything else,
    such as a layer or a flag, is passed as it is. Batch norm and dropout heed `training`.
    """
    return record(model, inputs, training).module


def record(model: Callable[..., Any], inputs: Sequence[Any], training: bool) -> Traced:
    names = _input_names(model, inputs)
    seen: set[int] = set()
    roots = [*zip(names, inputs), *_roots(model, set())]
    paths = {id(member): path for name, root in roots for path, member in walk(root, name, seen)}
    recording = Recording(paths, training)
    with recording.active():
        returned = model(*(_traced(recording, name, x) for name, x in zip(names, inputs)))
        outputs = [leaf.value_in(recording) for leaf in leaves(returned)]
    if not outputs:
        raise user_error("the traced function returns no tensor; return one")
    recording.name_ops()
    module = Function.build(recording.b, recording.arguments, outputs)
    function = Function(module)
    module.location = function.func.location = user_location()  # type: ignore[assignment]
    name_ops(function)
    names_of = {value: record.name for value, record in zip(function.inputs, function.arguments)}
    return Traced(module, {names_of[v]: p for p, v in recording.parameters.items()}, returned)


def _traced(recording: Recording, name: str, example: Any) -> Any:
    if isinstance(example, Operand) or not hasattr(example, "dtype"):
        return example
    if not isinstance(example, Spec):
        example = np.asarray(example)
    argument = Argument(name, "batch" if isinstance(example, Batch) else "data")
    spec = checked_spec(example.shape, example.dtype)
    return Tensor(recording, recording.argument(spec, argument))


def _input_names(model: Any, inputs: Sequence[Any]) -> list[str]:
    if not callable(model):
        raise user_error(f"cannot trace a {type(model).__name__}; give a function or a layer")
    signature = inspect.signature(model.forward if isinstance(model, Layer) else model)
    try:
        bound = signature.bind(*inputs)
    except TypeError as error:
        raise user_error(f"{error}; give one example input for each argument") from None
    names: list[str] = []
    for name, given in bound.arguments.items():
        variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}{i}" for i in range(len(given))] if variadic else [name]
    return names


def _roots(model: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Where paths start: in the traced layer, or at the variables that a function mentions."""
    if id(model) in seen:
        return
    seen.add(id(model))
    if isinstance(model, functools.partial):
        yield from inspect.signature(model.func).bind_partial(*model.args).arguments.items()
        yield from model.keywords.items()
        yield from _roots(model.func, seen)
    elif inspect.isfunction(model):
        variables = dict(_variables(model))
        yield from variables.items()
        for helper in filter(inspect.isfunction, variables.values()):
            if helper.__module__ == model.__module__:
                yield from _roots(helper, seen)
    else:
        owner = getattr(model, "__self__", model)
        yield "", owner if isinstance(owner, Layer) else getattr(owner, "__dict__", None)


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable is not bound yet.
            yield name, cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL":
                yield instruction.argval, function.__globals__.get(instruction.argval)


def leaves(returned: Any) -> Iterator[Operand]:
    if isinstance(returned, Operand):
        yield returned
    elif isinstance(returned, Mapping | list | tuple):
        for item in returned.values() if isinstance(returned, Mapping) else returned:
            yield from leaves(item)
    else:
        description = "None" if returned is None else f"a {type(returned).__name__}"
        fix = "return a tensor, or tuples, lists or dicts of them"
        raise user_error(f"the traced function returns {description}; {fix}")


def refilled(returned: Any, arrays: Iterator[np.ndarray]) -> Any:
    """`returned` with an array in place of each tensor."""
    if isinstance(returned, Operand):
        return next(arrays)
    if isinstance(returned, Mapping):
        return {key: refilled(item, arrays) for key, item in returned.items()}
    return getattr(returned, "_make", type(returned))([refilled(x, arrays) for x in returned])
