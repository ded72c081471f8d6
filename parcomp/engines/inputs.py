"""The arguments of a run: those given, checked, and the rest made up where that is sound."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp import initializers
from parcomp.dialects.control import ScanOp
from parcomp.dialects.nn import binary, elementwise, indexing, slicing, unary
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import Value
from parcomp.ir.flattening import flatten
from parcomp.ir.function import Argument, Function
from parcomp.ir.op import Body, Op
from parcomp.ir.rewriting import cloned
from parcomp.ir.weights import Weights
from parcomp.passes.training.decompose import decompose
from parcomp.passes.training.loss_scaling import is_loss_scale
from parcomp.sharding.shards import cut
from parcomp.sharding.spec import BOOL, FLOATS, NUMPY_NAMES, Spec, identity, numpy_dtype
from parcomp.support.files import StrPath, atomic_writer, read_bytes

Inputs = Mapping[str, Any] | Sequence[Any]
MAX_ARCHIVE_BYTES = 16 << 30
VOCABULARY = "parcomp.vocabulary"
"""The module attribute that bounds the `input_ids` and the `labels` of a language model."""
_IGNORED_LABEL = -100
_MODEST_LOSS_SCALE = 64.0
"""At the usual first scale, gradients often overflow, and the step then updates nothing."""

_NEEDS_POSITIVE = (unary.SqrtOp, unary.RsqrtOp, unary.LogOp, unary.Log1pOp)
_KEEPS_SIGN = (binary.AddOp, binary.MulOp, binary.DivOp, elementwise.CastOp, indexing.GatherOp)
_KEEPS_INDEX = (elementwise.Elementwise, slicing.SliceOp, slicing.ConcatOp, slicing.PadOp)


def read_arrays(path: StrPath) -> dict[str, np.ndarray]:
    data = io.BytesIO(read_bytes(path, MAX_ARCHIVE_BYTES))
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(data).infolist()) > MAX_ARCHIVE_BYTES:
            raise ParcompError(
                "it unpacks to over 16 GiB; run the model at a smaller size", str(path)
            )
        data.seek(0)
        with np.load(data, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except ParcompError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib each refuse in several ways.
        cause = f"this is not an .npz file of plain arrays ({str(error)[:100]})"
        raise ParcompError(f"{cause}; write it with numpy.savez", str(path)) from None


def write_arrays(path: StrPath, arrays: Sequence[np.ndarray]) -> None:
    """As `out0`, `out1`, ... The format has no bf16, so that travels as f32."""
    plain: Any = {
        f"out{k}": array.astype(np.float32) if array.dtype.name == "bfloat16" else array
        for k, array in enumerate(arrays)
    }
    with atomic_writer(path) as file:
        np.savez(file, **plain)


def _fitted(name: str, value: Any, spec: Spec) -> np.ndarray:
    """Floats may be rounded, and integers converted if nothing is lost."""
    array, wanted = np.asarray(value), numpy_dtype(spec.dtype)
    if array.shape != spec.shape:
        raise ParcompError(
            f"argument {name!r} has the shape {list(array.shape)}; give it as {spec}"
        )
    floating = array.dtype.kind == "f" or array.dtype.name == "bfloat16"
    if (
        floating
        if spec.dtype in FLOATS
        else array.dtype.kind in ("b" if spec.dtype == BOOL else "iu")
    ):
        with np.errstate(all="ignore"):
            converted = array.astype(wanted, copy=False)
        if floating or np.array_equal(converted, array):
            return converted
    raise ParcompError(f"argument {name!r} is {array.dtype}; give it as {NUMPY_NAMES[spec.dtype]}")


def _check_tokens(function: Function, name: str, tokens: np.ndarray) -> None:
    """A lookup outside a table reads zero, which would pass for a loss."""
    size = function.setting(VOCABULARY)
    if name not in ("input_ids", "labels") or type(size) is not int or size < 1:
        return
    wrong, fix = tokens[(tokens < 0) | (tokens >= size)], f"use ids from 0 to {size - 1}"
    if name == "labels":
        wrong, fix = wrong[wrong != _IGNORED_LABEL], f"{fix}, or {_IGNORED_LABEL} for no label"
    if wrong.size:
        raise ParcompError(f"argument {name!r} holds {wrong[0]}, outside the vocabulary; {fix}")


def _by_position(function: Function, inputs: Inputs) -> dict[int, Any]:
    names = [argument.name for argument in function.arguments]
    if not isinstance(inputs, Mapping):
        if len(inputs) > len(names):
            raise ParcompError(
                f"there are {len(inputs)} inputs for {len(names)} arguments; drop some"
            )
        return dict(enumerate(inputs))
    numbers = {f"arg{n}": n for n in range(len(names))} | {name: n for n, name in enumerate(names)}
    found: dict[int, Any] = {}
    for key, value in inputs.items():
        if key not in numbers:
            raise ParcompError(f"there is no argument {key!r}; {suggest(key, names)}")
        if numbers[key] in found:
            raise ParcompError(f"argument {names[numbers[key]]!r} is given twice; drop {key!r}")
        found[numbers[key]] = value
    return found


def complete(
    function: Function,
    inputs: Inputs,
    weights: Weights,
    make: Callable[[int, Argument, Spec], np.ndarray],
) -> list[np.ndarray]:
    """One array for each argument: the given one, or the model's own, or else `make`'s."""
    given, arrays = _by_position(function, inputs), []
    for n, (argument, spec) in enumerate(zip(function.arguments, function.input_specs)):
        if n in given or argument.name in weights:
            arrays.append(
                _fitted(argument.name, given[n] if n in given else weights[argument.name](), spec)
            )
            _check_tokens(function, argument.name, arrays[-1])
        else:
            arrays.append(make(n, argument, spec))
    return arrays


def shards_of(function: Function, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
    """Each argument of a per-device program, as its shard on each rank."""
    layouts: list[Any] = [argument.layout for argument in function.arguments]
    ranks = range(function.devices)
    return [[cut(array, layout, rank) for rank in ranks] for array, layout in zip(arrays, layouts)]


def initial(n: int, argument: Argument, spec: Spec, seed: int = 0) -> np.ndarray:
    if argument.init is None:
        keys = repr(argument.name) + f" or 'arg{n}'" * (argument.name != f"arg{n}")
        raise ParcompError(f"the inputs lack {keys}; add it as {spec}")
    return initializers.parse(argument.init).whole(spec, seed, argument.name)


def seeded(module: ModuleOp, seed: int) -> Callable[[int, Argument, Spec], np.ndarray]:
    """Random arguments that keep results finite. None is all zeros, which would hide faults."""
    primitives = cloned(module)
    flatten(Function(primitives))
    decompose(Function(primitives), training=False)
    function = Function(primitives)
    domains = _Domains(function)
    model_state = _model_state(function)

    def draw(n: int, argument: Argument, spec: Spec) -> np.ndarray:
        rng, key = np.random.default_rng([seed, n]), id(function.inputs[n])
        if spec.dtype not in FLOATS:
            most = 2 if spec.dtype == BOOL else int(identity("min", spec.dtype))
            high = max(min(domains.bounds.get(key, 10), most), 1)
            return np.asarray(rng.integers(0, high, spec.shape)).astype(numpy_dtype(spec.dtype))
        values: Any = rng.standard_normal(spec.shape, np.float32)
        if is_loss_scale(argument):
            values = _MODEST_LOSS_SCALE
        elif argument.like is not None:
            values = rng.uniform(1e-3, 2e-3, spec.shape)
        elif n in model_state and spec.ndim > 1 and spec.size:
            values = values / math.sqrt(max(*spec.shape, spec.size / max(spec.shape)))
        elif argument.init:
            values = initial(n, argument, spec, seed) + values / 10
        values = np.abs(values) + 0.01 if key in domains.positive else values
        return np.asarray(values).astype(numpy_dtype(spec.dtype))

    return draw


def _model_state(function: Function) -> set[int]:
    """The arguments that are weights or their like. Large ones would saturate the activations."""
    roles = [argument.role for argument in function.arguments]
    declared = {n for n, role in enumerate(roles) if role not in ("data", "batch")}
    if declared:
        return declared
    # A step that donates nothing still returns the next value of each weight.
    returned = set(function.output_specs)
    return {
        n for n, spec in enumerate(function.input_specs) if roles[n] == "data" and spec in returned
    }


class _Domains:
    """The values that feed a root or a logarithm, and the size of what each index looks up."""

    def __init__(self, function: Function) -> None:
        self.positive: set[int] = set()
        self.bounds: dict[int, int] = {}
        self._visit(function)

    def _visit(self, body: Body) -> None:
        for op in reversed(body.ops):
            if isinstance(op, ScanOp):
                self._visit_loop(op)
            else:
                self._visit_op(op)

    def _visit_op(self, op: Op) -> None:
        signature, operands = op.signature, [id(operand) for operand in op.inputs]
        result, is_view = id(op.results[0]), signature.rule.view
        squares = len(set(operands)) < len(operands)
        keeps_sign = is_view or (isinstance(op, _KEEPS_SIGN) and not squares)
        if isinstance(op, _NEEDS_POSITIVE) or (keeps_sign and result in self.positive):
            self.positive.update(operands)
        if isinstance(op, indexing.GatherOp | indexing.ScatterOp):
            table = signature.operands[0] if isinstance(op, indexing.GatherOp) else signature.spec
            for index, dim in zip(operands[1:], signature.attrs["dims"]):
                self._bound(index, table.shape[dim])
        elif (is_view or isinstance(op, _KEEPS_INDEX)) and result in self.bounds:
            for operand in operands:
                self._bound(operand, self.bounds[result])

    def _visit_loop(self, loop: ScanOp) -> None:
        body = loop.body
        self._inherit(body.outputs, loop.results)
        # What one trip needs of a carry, the trip before must yield.
        while True:
            before = len(self.positive), dict(self.bounds)
            self._visit(body)
            self._inherit(body.outputs[: loop.carries], body.inputs)
            if before == (len(self.positive), self.bounds):
                break
        self._inherit(loop.inputs, body.inputs)

    def _inherit(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        """Each source becomes its target, so it needs the same domain."""
        for source, target in zip(map(id, sources), map(id, targets)):
            if target in self.positive:
                self.positive.add(source)
            if target in self.bounds:
                self._bound(source, self.bounds[target])

    def _bound(self, value: int, limit: int) -> None:
        self.bounds[value] = min(limit, self.bounds.get(value, limit))
