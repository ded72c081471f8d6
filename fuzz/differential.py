"""Runs a case partitioned and on one device, and says how the two differ."""

import json
import traceback
import warnings
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

import parcomp
from fuzz.deadline import Hang, deadline
from fuzz.mechanisms import mechanisms
from fuzz.opaque import OPAQUE, standing_in
from fuzz.oracle import Oracle
from fuzz.programs import random_array, unrolled
from parcomp.engines.interpreter import interpret
from parcomp.engines.rounding import evaluate_in_f64, to_f64
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.ir.function import Function
from parcomp.sharding.shards import cut, trimmed
from parcomp.sharding.spec import BOOL, FLOATS, dtype_of

CPU_SECONDS = 60
REPORTS_EVERY = 40
PASSED = ("equal", "equal but for amplified rounding", "refused", "read")
# All else that the generator asks for must be done.
_FAIR_REFUSALS = (
    "micro-batches, as it",
    "has no gradient",
    "forward ops, and this model has",
    "cannot follow the recipe's",
    "does not divide the batch",
    "cannot undo the gradient of fused attention",
    "; use fewer stages or virtual stages",
)


class Outcome(NamedTuple):
    kind: str
    """One of `PASSED`, or what tells this failure from others."""
    detail: str = ""

    @property
    def failed(self):
        return self.kind not in PASSED


def crash(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind = f"{type(error).__name__} in {Path(frame.filename).stem}.{frame.name}"
    return Outcome(kind, "".join(traceback.format_exception(error, limit=-3)))


def poisoned_pieces(function, arrays):
    """Each argument's pieces, with padding that spoils whatever reads it."""

    def piece(array, layout, rank):
        dtype = dtype_of(array)
        poison = np.nan if dtype in FLOATS else True if dtype == BOOL else 3
        real = cut(np.ones(array.shape, bool), layout, rank)
        return np.where(real, cut(array, layout, rank), np.array(poison, array.dtype))

    return [
        [piece(array, argument.layout, rank) for rank in range(function.devices)]
        for array, argument in zip(arrays, function.arguments, strict=True)
    ]


def compare(reference, lowered, arrays, engine="simulator"):
    """Holds every device's piece of every result against the single-device module."""
    function, oracle = Function(lowered), Oracle(reference, arrays, engine != "simulator")
    run = import_module(f"parcomp.engines.{engine}").run
    results = run(lowered, poisoned_pieces(function, arrays))
    for i, (record, pieces) in enumerate(zip(function.results, results, strict=True)):
        expected = oracle.results[i]
        for rank, piece in enumerate(pieces):
            if (piece.dtype, piece.shape) != (
                expected.dtype,
                record.layout.local_shape(expected.shape),
            ):
                return Outcome("wrong type", f"result {i} is {piece.shape} of {piece.dtype}")
            window = np.ix_(*record.layout.indices(expected.shape, rank))
            found = trimmed(piece, record.layout, expected.shape, rank)
            if (wrong := oracle.wrong(i, window, found)).any():
                pair = f"{found[wrong][:6]}, not {np.asarray(expected[window])[wrong][:6]}"
                return Outcome("wrong value", f"result {i} on rank {rank}: {pair}")
    return Outcome(PASSED[oracle.consulted_noise])


def _quietly():
    return warnings.catch_warnings(action="ignore", category=ParcompWarning)


def plan(case):
    options = dict(case.options)
    if options.pop("gradients", False):
        function = Function(case.module)
        specs = zip(function.arguments, function.input_specs)
        wrt = tuple(x.name for x, spec in specs if spec.dtype in FLOATS and x.role != "buffer")
        if wrt and any(spec.dtype in FLOATS for spec in function.output_specs):
            options["objectives"] = (parcomp.Objective(loss=None, wrt=wrt, optimizer=None),)
    with _quietly():
        return parcomp.parallelize(case.module, **options)


def _positive(array):
    return np.where(array == 0, np.ones_like(array), abs(array))


def inputs(function, seed):
    """Optimizer state is positive, as some of it is a mean of squares."""
    drawn = (
        random_array(s, x.name, seed) for x, s in zip(function.arguments, function.input_specs)
    )
    return [_positive(a) if x.role == "state" else a for x, a in zip(function.arguments, drawn)]


def _check_reports(program):
    """What else users ask of a program. It is slow, so only some cases go through it."""
    json.dumps(program.plan.to_json(), allow_nan=False)
    text = parcomp.to_text(program.lowered)
    assert parcomp.to_text(parcomp.parse(text)) == text, "the lowered text does not read back"
    verdict = program.verify()
    assert verdict.ok or "every result is NaN" in verdict.message, verdict.message


def _in_f64(signature, operands):
    """BLAS sums in another order for other strides, and a cast changes those."""
    return evaluate_in_f64(signature, [np.asarray(x, order="C") for x in operands])


def _compare_retyped(case):
    """The reference has its precision from the same pass. But with every float widened to f64,
    that pass must change nothing."""
    retyped = parcomp.PassManager("set-precision", precision=case.options["precision"])
    arrays = list(map(to_f64, inputs(Function(case.module), case.seed)))
    modules = case.module, retyped.run(case.module).lowered
    for i, pair in enumerate(zip(*(interpret(x, arrays, _in_f64) for x in modules))):
        if not np.array_equal(*pair, equal_nan=True):
            return Outcome("wrong value", f"set-precision changes result {i} even in f64")


def _reference(case, program, arrays):
    """A loop's gradient carries zeros for what nothing reads, as JAX's does, and those turn an
    infinity into NaN. The classic model unrolls first, and so has no such zeros. It then also adds
    the trips' gradients in another order, which 16 bits notice."""
    reference = program.reference
    has_loops = any(op.has_body and op.phase == "backward" for op in Function(reference).ops)
    if not has_loops or case.options.get("cost_model") != "classic":
        return reference
    is_narrow = any(dtype_of(array) in ("f16", "bf16") for array in arrays)
    if not is_narrow and not any((x != x).any() for x in interpret(reference, arrays)):
        return reference
    return plan(replace(case, module=unrolled(case.module))).reference


def _outcome(case, engine, coverage):
    program = plan(case)
    if "precision" in case.options and (outcome := _compare_retyped(case)):
        return outcome
    arrays = inputs(Function(program.reference), case.seed)
    reference = _reference(case, program, arrays)
    outcome = compare(reference, program.lowered, arrays, engine)
    if case.seed % REPORTS_EVERY == 0 and not outcome.failed and reference is program.reference:
        _check_reports(program)
    if coverage is not None and not outcome.failed:
        coverage.update(mechanisms(case, program))
    return outcome


def check(case, engine="simulator", coverage=None):
    """`coverage` counts the mechanisms of the cases that ran and agreed with one device."""
    if any(isinstance(op, OPAQUE) for op in case.module.walk()):
        engine = "simulator"  # No other has the stand-ins.
    try:
        with standing_in(), _quietly(), deadline(CPU_SECONDS):
            return _outcome(case, engine, coverage)
    except ParcompError as error:
        fair = any(words in error.message for words in _FAIR_REFUSALS)
        return Outcome("refused", error.message) if fair else crash(error)
    except (Exception, Hang) as error:
        return crash(error)
