"""Checks a per-device program against the single-device one.

It is compared twice. With every float widened to f64, on the simulator, rounding all but
vanishes, so a wrong plan shows however little it moves a result. In its own types, on the chosen
engine, it may differ by what rounding can explain. Both measure that by rerunning the
single-device program with noise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from parcomp.analysis.graph import Graph
from parcomp.engines import simulator
from parcomp.engines.comparison import Tolerance, Verdict, distance, worst_distance
from parcomp.engines.inputs import shards_of
from parcomp.engines.interpreter import evaluate, interpret
from parcomp.engines.rounding import NoisyEvaluator, evaluate_in_f64, scale_of, to_f64
from parcomp.ir.attributes import Value, quoted, spec_of
from parcomp.ir.flattening import flatten, without_calls
from parcomp.ir.function import Function, Result
from parcomp.ir.op import Op, place_of
from parcomp.ir.rewriting import copied
from parcomp.passes.training.loss_scaling import is_loss_scale
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import FLOATS, ITEMSIZE, dtype_of

Arrays = Sequence[np.ndarray]
Engine = Callable[[ModuleOp, Sequence[Arrays]], Sequence[Arrays]]
Placed = Callable[[], Graph | None]

_MOST_RERUNS = 16
"""Rounding has rare large effects, as when it tips a comparison, so one rerun is too few."""

_GRADIENT_FLOOR = 0.01
"""A gradient that is truly zero holds only rounding noise, so in `max_error` its scale is at
least this share of the largest gradient's."""

_MOST_UNROLLED_OPS = 100_000
"""To name an op, loops are unrolled. With more ops than this in them, that takes minutes."""

_SAMPLE_SIZE = 256
"""This many elements are plenty to tell which argument a result lies close to."""


class _Mismatch(NamedTuple):
    result: int
    error: float
    allowed: float


class _Comparison:
    """One run of both programs. `mismatch` is the first result that rounding cannot explain."""

    def __init__(
        self,
        lowered: ModuleOp,
        reference: ModuleOp,
        layouts: Sequence[Layout],
        arrays: Arrays,
        engine: Engine | None,
        in_f64: _Comparison | None = None,
    ) -> None:
        """Without an `engine` both run in f64. `in_f64` is such a comparison, if one was made."""
        self.reference, self.engine = reference, engine
        self.arrays = arrays if engine else [to_f64(array) for array in arrays]
        function = Function(lowered)
        run = engine or simulator.Simulator(evaluate_in_f64).run
        shards = run(lowered, shards_of(function, self.arrays))
        self.expected = interpret(reference, self.arrays, evaluate if engine else evaluate_in_f64)
        self.updates = [
            _updated_argument(result, expected, self.arrays)
            for result, expected in zip(function.results, self.expected, strict=True)
        ]
        self.tolerances = [
            Tolerance(expected, None if argument is None else self.arrays[argument])
            for expected, argument in zip(self.expected, self.updates)
        ]
        self.distances = list(map(worst_distance, shards, layouts, self.expected))
        if in_f64:
            for tolerance, exact in zip(self.tolerances, in_f64.expected):
                with np.errstate(all="ignore"):
                    rounded = exact.astype(tolerance.expected.dtype)
                tolerance.add_noise(distance(rounded, tolerance.expected))
        self.mismatch = self._judge()

    def _judge(self) -> _Mismatch | None:
        """Reruns are made only while some result is unexplained, so most checks need none."""
        reruns = self._reruns()
        for k, (tolerance, distances) in enumerate(zip(self.tolerances, self.distances)):
            while excess := tolerance.excess(distances):
                noise = next(reruns, None)
                if noise is None:
                    return _Mismatch(k, *excess)
                for each, moved in zip(self.tolerances, noise):
                    each.add_noise(moved)
        return None

    def _reruns(self) -> Iterator[Iterator[np.ndarray]]:
        """For each rerun with noise, how far each result moved."""
        in_f64 = self.engine is None
        # Reruns use decompositions. Their constants are rounded to the program's types, which
        # counts as noise in f64. In those types it does not, so an untrue decomposition shows.
        quiet = self.expected
        if not in_f64:
            quiet = interpret(self.reference, self.arrays, NoisyEvaluator(None, in_f64))
        for seed in range(_MOST_RERUNS):
            noisy = interpret(self.reference, self.arrays, NoisyEvaluator(seed, in_f64))
            yield map(distance, noisy, quiet)


def verify(
    lowered: ModuleOp, reference: ModuleOp, placed: Placed, arrays: Arrays, engine: Engine
) -> Verdict:
    """`placed` gives the graph that `lowered` was made from, so that a mismatch can name an op."""
    function = Function(lowered)
    layouts: list[Any] = [result.layout for result in function.results]
    in_f64 = None
    if _fits_in_f64(lowered) and _fits_in_f64(reference):
        in_f64 = _Comparison(lowered, reference, layouts, arrays, None)
        if in_f64.mismatch:
            return _failure(in_f64, lowered, placed(), arrays)
    as_written = _Comparison(lowered, reference, layouts, arrays, engine, in_f64)
    if as_written.mismatch:
        return _failure(as_written, lowered, placed(), arrays)
    worst = _max_error(as_written, function)
    # An optimizer's step count is right whatever the inputs.
    telling = [
        expected
        for expected, argument in zip(as_written.expected, as_written.updates)
        if expected.size and (argument is None or dtype_of(expected) in FLOATS)
    ]
    if telling and all((expected != expected).all() for expected in telling):
        return Verdict(False, worst, "every result is NaN, which proves nothing; give other inputs")
    message = f"{function.ranks} devices agree with one; largest error {worst:.3g}"
    if name := _lowered_loss_scale(as_written, function):
        message += f"; the gradients overflow, so the update is skipped; give a lower {name}"
    return Verdict(True, worst, message + _caveat(as_written, in_f64))


def _lowered_loss_scale(comparison: _Comparison, function: Function) -> str | None:
    arrays = comparison.arrays
    for expected, n in zip(comparison.expected, comparison.updates):
        if n is not None and is_loss_scale(function.arguments[n]) and expected < arrays[n]:
            return function.arguments[n].name
    return None


def _fits_in_f64(module: ModuleOp) -> bool:
    function = without_calls(module)
    values = [*function.inputs, *(value for op in function.walk() for value in op.results)]
    floats = {spec_of(value).dtype for value in values}.intersection(FLOATS)
    growth = ITEMSIZE["f64"] // min(ITEMSIZE[dtype] for dtype in (*floats, "f64"))
    return simulator.bytes_needed(function) * growth <= simulator.MAX_BYTES


def _updated_argument(result: Result, expected: np.ndarray, arrays: Arrays) -> int | None:
    """The argument whose next value a result is.

    A step that donates nothing does not say, so a result counts as the update of an argument
    that it lies closer to than to zero.
    """
    if result.partner is not None or dtype_of(expected) not in FLOATS:
        return result.updates
    sample = to_f64(expected.flat[:_SAMPLE_SIZE])
    nearest, least = None, scale_of(sample)
    for n, array in enumerate(arrays):
        if (array.shape, array.dtype) == (expected.shape, expected.dtype):
            gap = distance(to_f64(array.flat[:_SAMPLE_SIZE]), sample).max(initial=0)
            if gap < least:
                nearest, least = n, gap
    return nearest


def _max_error(comparison: _Comparison, function: Function) -> float:
    scales = [tolerance.scale for tolerance in comparison.tolerances]
    gradients = [k for k, result in enumerate(function.results) if result.gradient is not None]
    floor = _GRADIENT_FLOOR * max((scales[k] for k in gradients), default=0)
    for k in gradients:
        scales[k] = max(scales[k], floor)
    errors = (float(distances.max(initial=0)) for distances in comparison.distances)
    return max((error / (scale or 1) for error, scale in zip(errors, scales)), default=0.0)


def _caveat(as_written: _Comparison, in_f64: _Comparison | None) -> str:
    """What a pass does not prove."""
    hidden = [k for k, each in enumerate(as_written.tolerances) if each.hides_the_change]
    count = f"{len(hidden)} of {len(as_written.tolerances)} results"
    if in_f64 is None:
        return "; the program is too large to check in f64, so rounding may hide a fault"
    if not hidden:
        return ""
    if any(in_f64.tolerances[k].hides_the_change for k in hidden):
        return f"; rounding swamps {count}, some even in f64, which proves nothing about those"
    return f"; rounding swamps {count}, so only the run in f64 checks those"


def _failure(
    comparison: _Comparison, lowered: ModuleOp, graph: Graph | None, arrays: Arrays
) -> Verdict:
    assert comparison.mismatch
    function, (k, error, allowed) = Function(lowered), comparison.mismatch
    tolerance, argument = comparison.tolerances[k], comparison.updates[k]
    scale, measure = tolerance.scale or 1, "its scale"
    if argument is not None and tolerance.change:
        scale = tolerance.change
        measure = f"its change to {quoted(function.arguments[argument].name)}"
    message = f"result {k} is off by {error / scale:.3g} of {measure}, over {allowed / scale:.3g}"
    if comparison.engine is None:
        message += " in f64"
    if graph is not None:
        message += f"; {_first_difference(lowered, graph, arrays, comparison.engine)}"
    return Verdict(False, max(_max_error(comparison, function), error / scale), message)


def _first_difference(
    lowered: ModuleOp, graph: Graph, arrays: Arrays, engine: Engine | None
) -> str:
    """Compares again, with loops unrolled and the results of every op of `graph` returned."""
    if sum(trips - 1 for trips in graph.trips) > _MOST_UNROLLED_OPS:
        return "the loops are too long to find the first op that differs"
    nodes = {graph.name(node): node for node in graph.computed if not graph.is_port(node)}
    local, local_ops = _unrolled(Function(lowered), nodes)
    whole, whole_ops = _unrolled(graph.function, nodes)
    runs: list[_Run] = []
    local_values: list[Value] = []
    whole_values: list[Value] = []
    layouts: list[Layout] = []
    for run, op in local_ops.items():
        if op.signature.attrs.get("zigzag"):
            continue  # Its results are in no layout until they have been sent back.
        if run in whole_ops and len(op.results) == len(whole_ops[run].results):
            runs += [run] * len(op.results)
            local_values += op.results
            whole_values += whole_ops[run].results
            layouts += graph.boundary(nodes[run.name])[1]
    probes = _returning(local, local_values), _returning(whole, whole_values)
    mismatch = _Comparison(*probes, layouts, arrays, engine).mismatch
    if mismatch is None:
        return "every op agrees, so a result's last reshard differs"
    run = runs[mismatch.result]
    culprit = f"the first op that differs is {whole_ops[run].name} {quoted(run.name)}"
    if place := place_of(local_ops[run].location):
        culprit += f" at {place}"
    trips = graph.trips[nodes[run.name]]
    if trips > 1:
        culprit += f", in run {run.earlier + 1} of its {trips}"
    return culprit


class _Run(NamedTuple):
    """One run of an op, which in a loop has several."""

    name: str
    earlier: int


def _unrolled(function: Function, names: Container[str]) -> tuple[Function, dict[_Run, Op]]:
    """A copy without loops, and its op for each run of the named ops, in order."""
    copy = Function(_returning(function, function.outputs))
    for op in copy.walk():
        if op.label in names:
            op.set_attribute("original_name", op.label)  # Unrolling renames an op.
    flatten(copy, unrolls=lambda loop: True)
    flat, ops = Function(copy.module), {}
    earlier: Counter[str] = Counter()
    for op in flat.ops:
        if name := op.attribute("original_name"):
            op.set_attribute("original_name", None)
            ops[_Run(name, earlier[name])] = op
            earlier[name] += 1
    return flat, ops


def _returning(function: Function, values: Sequence[Value]) -> ModuleOp:
    """A copy of a program that returns these values, each as it lies on a device."""
    rewriter = copied(function)
    specs = map(spec_of, values)
    results = [Result(layout=Layout.whole(spec.ndim), whole=spec.shape) for spec in specs]
    outputs = [rewriter.values[id(value)] for value in values]
    module = Function.build(rewriter.b, function.arguments, outputs, results)
    module.attributes.update(function.module.attributes)
    return module
