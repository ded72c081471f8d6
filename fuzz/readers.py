"""Feeds damaged files to the readers. Each must give a short, located error or a right result."""

import itertools
import json
import math
import signal
import tempfile
import warnings
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from random import Random

import numpy as np

import parcomp
from fuzz import samples
from fuzz.differential import Outcome, compare, crash, inputs
from fuzz.mutations import mutated
from parcomp.engines import simulator
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.passes.lowering.verify_lowered import verify_lowered
from parcomp.sharding.spec import numpy_dtype
from parcomp.solver import FORBIDDEN, Infeasible, solve
from parcomp.solver.iopddl import read_problem

CPU_SECONDS = 10
LONGEST_LINE = 1000
SAMPLES = 60


def _is_small(function):
    values = [*function.inputs, *(op.result for op in function.ops)]
    return all(math.prod(filter(None, spec_of(x).shape)) < 20_000 for x in values)


def _planned(module, **options):
    program = parcomp.parallelize(module, **options)
    json.dumps(program.plan.to_json(), allow_nan=False)
    if program.devices <= 16 and _is_small(reference := Function(program.reference)):
        return compare(program.reference, program.lowered, inputs(reference, 2))


def _model(path):
    module = parcomp.load(path)
    text, function = parcomp.to_text(module), Function(module)
    try:
        assert parcomp.to_text(parcomp.parse(text)) == text, "the text does not read back"
    except ParcompError as error:
        raise AssertionError(f"the text does not read back: {error}") from None
    if not function.is_local:
        return _planned(module, random_plan=0, cost_model="classic")
    verify_lowered(function)
    if function.devices <= 16 and _is_small(function):
        pieces = (
            np.ones(spec.shape, numpy_dtype(spec.dtype)) for spec in map(spec_of, function.inputs)
        )
        simulator.run(module, [[piece] * function.devices for piece in pieces])


@cache
def _network():
    return parcomp.parse(samples.NETWORK)


def _instance(path):
    """The solver must find the optimum of what a plain JSON reader sees in the file."""
    problem, data = read_problem(path), path.read_bytes()
    written = json.loads(data.decode(json.detect_encoding(data), "replace"))["problem"]
    nodes, edges, best = written["nodes"], written["edges"], math.inf
    limit = written.get("usage_limit")
    for choice in itertools.product(*(range(len(costs)) for costs in nodes["costs"])):
        spans = [
            (*span, each[c]) for span, each, c in zip(nodes["intervals"], nodes["usages"], choice)
        ]
        peak = max((sum(n for a, b, n in spans if a <= t < b) for t, _, _ in spans), default=0)
        cost = sum(costs[c] for costs, c in zip(nodes["costs"], choice))
        for (u, v), table in zip(edges["nodes"], edges["costs"]):
            cost += table[choice[u] * len(nodes["costs"][v]) + choice[v]]
        best = min(best, cost) if limit is None or peak <= limit else best
    found = math.inf
    with suppress(Infeasible):
        found = solve(problem).cost
    if found != best and not FORBIDDEN <= min(found, best) <= max(found, best) < math.inf:
        return Outcome("wrong value", f"the cost is {found}, not {best}")


READERS = {
    "ir": (samples.ir, _model),
    "stablehlo": (samples.stablehlo, _model),
    "plan": (samples.plan_file, lambda path: _planned(_network(), plan=path)),
    "cluster": (samples.cluster, lambda path: _planned(_network(), cluster=path, random_plan=0)),
    "instance": (samples.instance, _instance),
}


def random_file(name, seed):
    rng = Random(seed)
    return mutated(rng, READERS[name][0](rng.randrange(SAMPLES)).encode())


class Hang(BaseException):
    """No `except Exception` in a reader can take it for a fault of the file."""


@contextmanager
def _deadline():
    def interrupt(*_):
        raise Hang

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def check(name, data):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, name)
        path.write_bytes(data)
        try:
            with _deadline():
                outcome = READERS[name][1](path)
            return outcome if outcome and outcome.failed else Outcome("read")
        except ParcompError as error:
            if max(map(len, str(error).split("\n"))) > LONGEST_LINE or not error.place:
                kind = crash(error).kind.removeprefix("ParcompError")
                return Outcome(f"a long or unplaced message{kind}", str(error)[:LONGEST_LINE])
            return Outcome("refused", str(error))
        except (Exception, Hang) as error:
            return crash(error)
