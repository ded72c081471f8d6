"""Ops that users register from Python. docs/adding-an-op.md shows how."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, ClassVar

import numpy as np

from parcomp.dialects.nn.base import Composite, Fused, Gradients, TensorOp
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, convert, spec_of
from parcomp.ir.builder import KINDS, Builder, register
from parcomp.ir.op import require
from parcomp.sharding.rule import Factor, Rule
from parcomp.sharding.spec import DType, Spec, dtype_of

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_RESERVED_ATTRIBUTES = [
    "name",
    "strategy",
    "placement",
    "pending",
    "follows",
    "phase",
    "group",
    "reason",
    "shape",
    "dtype",
]
"""Fixed, as programs rely on it. An op's own attribute hides any other of `ATTRIBUTES`."""
_CALL_ATTRIBUTES = ("result_dtypes", "custom_call")
"""What an op without a decomposition keeps of the StableHLO call that it came from."""


class CustomOp(TensorOp):
    """The base of all ops that `register_op` made."""

    kernel: ClassVar[Callable[..., Any] | None] = None


def own_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the user's functions take."""
    return {key: value for key, value in attrs.items() if key not in _CALL_ATTRIBUTES}


class _Formula:
    """A rule in einsum's notation, such as `...k, kj -> ...j`. A capital is never split."""

    def __init__(self, text: str, reduce: str, dtype: DType | Sequence[DType] | None) -> None:
        self.text, self.reduce = text, convert("reduce", "Reduction", reduce)
        left, arrow, right = "".join(str(text).split()).partition("->")
        self.operands, self.results = left.split(","), right.split(",")
        listed = dtype if isinstance(dtype, list | tuple) else [dtype] * len(self.results)
        require(len(listed) == len(self.results), f"give one dtype for each result of {text!r}")
        self.dtypes = [each and convert("dtype", "DType", each) for each in listed]
        terms = [*self.operands, *self.results]
        readable = arrow and all(map(_TERM.fullmatch, terms))
        require(readable, f"cannot read the rule {text!r}; write it as '...k, kj -> ...j'")
        for letter in "".join(self.results):
            require(letter in left, f"{letter!r} is only in the result of {text!r}; remove it")
        for term in terms:
            for letter in filter(str.islower, term):
                fix = f"write {letter.upper()}, which is never split"
                require(term.count(letter) == 1, f"{term!r} repeats {letter}; {fix}")

    def rule(self, specs: Sequence[Spec], dtypes: Sequence[DType] = ()) -> Rule:
        """`dtypes` are those of the results, if a call has said them."""
        require(len(dtypes) in (0, len(self.results)), f"{self.text!r} must name each result")
        sizes: dict[str, tuple[int, ...]] = {}
        for slot, (term, spec) in enumerate(zip(self.operands, specs)):
            letters = term.replace("...", ".")
            spare = spec.ndim - len(letters.replace(".", ""))
            fitting = spare == 0 or (spare > 0 and "." in letters)
            require(fitting, f"operand {slot} is {spec}; give it the dims {term!r}")
            shape = iter(spec.shape)
            for letter in letters:
                own = tuple(next(shape) for _ in range(spare if letter == "." else 1))
                first = sizes.setdefault(letter, own)
                what = "..." if letter == "." else letter
                cause = f"{what} of {self.text!r} is {list(own)} in operand {slot}"
                require(own == first, f"{cause}, and was {list(first)}; make them equal")
        # Nothing says what the user's function makes of padding, so every split must divide.
        dims: dict[str, Sequence[Factor | int]] = {
            letter: own if letter.isupper() else [Factor(size, even=True) for size in own]
            for letter, own in sizes.items()
        }
        operands, results = (
            [[dim for letter in term.replace("...", ".") for dim in dims[letter]] for term in side]
            for side in (self.operands, self.results)
        )
        first_result, *others = (
            (own, convert("dtype", "DType", dtype or specs[0].dtype))
            for own, dtype in zip(results, dtypes or self.dtypes)
        )
        return Rule(operands, *first_result, reduce=self.reduce, more_results=others)


def _attributes(evaluate: Callable[..., Any] | None) -> list[Parameter]:
    """The keyword-only parameters, each typed by its annotation or else by its default."""
    if evaluate is None or isinstance(evaluate, np.ufunc):
        return []
    try:
        parameters = inspect.signature(evaluate).parameters.values()
    except ValueError:  # Compiled functions tell no signature.
        return []
    attributes = []
    for parameter in (p for p in parameters if p.kind is p.KEYWORD_ONLY):
        name, kind = parameter.name, parameter.annotation
        require(
            name not in _RESERVED_ATTRIBUTES, f"the attribute name {name!r} is taken; rename it"
        )
        kind = type(parameter.default) if kind is parameter.empty else kind
        kind = getattr(kind, "__name__", str(kind)).partition("[")[0]
        known = kind in ("bool", "int", "float", "str", "tuple")
        require(known, f"annotate the attribute {name!r} as bool, int, float, str or tuple")
        attributes.append(parameter.replace(annotation=kind))
    return attributes


def _check_built(what: str, value: Any, wanted: Spec) -> None:
    found = spec_of(value) if isinstance(value, Value) else type(value).__name__
    require(found == wanted, f"{what} gives {found}; it must give {wanted}")


def register_op(
    name: str,
    rule: str,
    evaluate: Callable[..., Any] | None = None,
    *,
    gradient: Callable[..., Any] | None = None,
    decompose: Callable[..., Any] | None = None,
    reduce: str = "sum",
    dtype: DType | Sequence[DType] | None = None,
    kernel: Callable[..., Any] | None = None,
) -> None:
    """Adds the op `nn.<name>`, or replaces one that was added before.

    `rule` gives each dim a letter, as in einsum. A small letter may be split, and a capital may
    not. The pieces along a small letter that the result lacks are combined by `reduce`. The
    result has the first operand's dtype unless `dtype` is given. With several results, as in
    `bN -> bN, b`, the functions below take and give tuples in the place of one.

    `evaluate(*arrays, **attributes)` is the op on NumPy arrays, whole or in pieces. Its
    keyword-only parameters are the op's attributes. With a `Builder`,
    `gradient(b, grad, result, *operands, **attributes)` builds one gradient or None for each
    operand, and `decompose(b, *operands, **attributes)` builds the result from other ops. XLA and
    PyTorch run that decomposition, and it is differentiated if there is no `gradient`.

    `kernel(*pieces, **attributes)` is the op as a JAX function, which XLA then runs instead. With
    neither, XLA runs the custom call that the op was imported from.
    """
    full = "nn." + name.removeprefix("nn.")
    require(re.fullmatch(r"nn\.[a-z][a-z0-9_]*", full), f"name the op as my_op, not {name!r}")
    taken = hasattr(Builder, full[3:]) or full.startswith("nn.dist_")
    taken = taken or not issubclass(KINDS.get(full, CustomOp), CustomOp)
    require(not taken, f"the name {full} is parcomp's own; choose another")
    for function in filter(None, (evaluate, gradient, decompose, kernel)):
        require(callable(function), f"{full} needs functions, not {function!r}")
    formula = _Formula(rule, reduce, dtype)

    def op_rule(*specs: Spec, **attrs: Any) -> Rule:
        return formula.rule(specs, attrs.get("result_dtypes", "").split())

    def listed(what: str, made: Any) -> Sequence[Any]:
        count = len(formula.results)
        fitting = count == 1 or (isinstance(made, list | tuple) and len(made) == count)
        require(fitting, f"{full}: {what} must give a tuple of {count} results")
        return made if count > 1 else [made]

    def checked_evaluate(*arrays: np.ndarray, **attrs: Any) -> Any:
        if evaluate is None:
            raise ParcompError(f"{full} has no evaluate; register one, or use the xla engine")
        results = tuple(
            map(np.asarray, listed("evaluate", evaluate(*arrays, **own_attributes(attrs))))
        )
        rule = formula.rule([Spec(x.shape, dtype_of(x)) for x in arrays])
        for result, (wanted, _) in zip(results, rule.specs):
            cause = f"evaluate gives the shape {list(result.shape)}, and the rule {list(wanted)}"
            require(result.shape == wanted, f"{full}: {cause}; make them agree")
        return results if len(results) > 1 else results[0]

    def vjp(b: Builder, grad: Value, result: Value, *operands: Value, **attrs: Any) -> Gradients:
        assert gradient is not None
        grads = gradient(b, grad, result, *operands, **own_attributes(attrs))
        grads = grads if isinstance(grads, list | tuple) else [grads]
        require(len(grads) == len(operands), "gradient must give a value or None for each operand")
        for slot, (found, operand) in enumerate(zip(grads, operands)):
            if found is not None:
                _check_built(f"for operand {slot}, gradient", found, spec_of(operand))
        return grads

    def checked_decompose(b: Builder, *operands: Value, **attrs: Any) -> Any:
        assert decompose is not None
        made = decompose(b, *operands, **attrs)
        for result, spec in zip(listed("decompose", made), op_rule(*map(spec_of, operands)).specs):
            _check_built(f"{full}: decompose", result, spec)
        return made

    slots = range(len(formula.operands))
    declared = [Parameter(f"operand{slot}", Parameter.POSITIONAL_OR_KEYWORD) for slot in slots]
    declared += _attributes(evaluate)
    for key in () if decompose else _CALL_ATTRIBUTES:
        declared.append(Parameter(key, Parameter.KEYWORD_ONLY, default="", annotation="str"))
    op_rule.__dict__["__signature__"] = inspect.Signature(declared)
    members = {
        "__doc__": evaluate and evaluate.__doc__,
        "name": full,
        "rule": staticmethod(op_rule),
        "evaluate": staticmethod(checked_evaluate),
        "vjp": gradient and staticmethod(vjp),
        "decompose": decompose and staticmethod(checked_decompose),
        "kernel": kernel and staticmethod(kernel),
    }
    bases: tuple[type, ...] = (CustomOp,)
    if decompose and not gradient:
        bases += (Fused if kernel or len(formula.results) > 1 else Composite,)
    register(type(name, bases, members))
