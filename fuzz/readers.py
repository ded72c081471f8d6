"""Feeds damaged files to the readers. Each must give a short, located error or a right result."""

import itertools
import json
import math
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

import parcomp
from fuzz import checkpoints, samples
from fuzz.deadline import Hang, deadline
from fuzz.differential import Outcome, compare, crash, inputs
from fuzz.mutations import mutated
from fuzz.opaque import OPAQUE
from parcomp.dialects.control import ScanOp
from parcomp.engines import simulator
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.flattening import without_calls
from parcomp.ir.function import Function
from parcomp.passes.lowering.verify_lowered import verify_lowered
from parcomp.sharding.spec import numpy_dtype
from parcomp.solver import FORBIDDEN, Infeasible, solve
from parcomp.solver.iopddl import read_problem

CPU_SECONDS = 10
LONGEST_LINE = 1000
SAMPLES = 60
MOST_TRIPS = 100


def _trips(function):
    return math.prod(op.trips for op in function.module.walk() if isinstance(op, ScanOp))


def _can_run(function):
    """Only XLA runs an opaque op, and a damaged loop may have no end."""
    ops = list(without_calls(function.module).walk())
    if any(isinstance(op, OPAQUE) or (isinstance(op, ScanOp) and op.conditional) for op in ops):
        return False
    if _trips(function) > MOST_TRIPS:
        return False
    values = [*function.inputs, *(x for op in ops for x in op.results)]
    return all(math.prod(filter(None, spec_of(x).shape)) < 20_000 for x in values)


def _planned(module, **options):
    program = parcomp.parallelize(module, **options)
    json.dumps(program.plan.to_json(), allow_nan=False)
    if program.devices <= 16 and _can_run(reference := Function(program.reference)):
        return compare(program.reference, program.lowered, inputs(reference, 2))


def _reads_back(module):
    text = parcomp.to_text(module)
    try:
        assert parcomp.to_text(parcomp.parse(text)) == text, "the text does not read back"
    except ParcompError as error:
        raise AssertionError(f"the text does not read back: {error}") from None


def _model(path):
    module = parcomp.load(path)
    _reads_back(module)
    function = Function(module)
    if not function.is_local:
        # The classic model is quicker, but it unrolls every loop.
        model = "classic" if _trips(function) <= MOST_TRIPS else "time"
        return _planned(module, random_plan=0, cost_model=model)
    verify_lowered(function)
    if function.devices <= 16 and _can_run(function):
        pieces = (
            np.ones(spec.shape, numpy_dtype(spec.dtype)) for spec in map(spec_of, function.inputs)
        )
        simulator.run(module, [[piece] * function.devices for piece in pieces])


@cache
def _network(text=samples.NETWORK):
    return parcomp.parse(text)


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


def _recipe(path):
    """An option has no place of its own, so an error must at least name it."""
    text, network = path.read_text(errors="replace"), _network(samples.NETWORK_WITH_BATCH)
    try:
        return _planned(network, recipe=text, devices=samples.RECIPE_DEVICES)
    except ParcompError as error:
        place = error.place or ("--recipe" if "recipe" in error.message else None)
        raise ParcompError(error.message, place) from None


def _config_sample(number):
    """The frameworks are imported here, as that would take most of a case's time."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # Whatever a config names, nothing is fetched.
    import_module("parcomp.importers.transformers.models")
    return samples.config(number)


def _config(path):
    _reads_back(parcomp.load(path, batch=2, seq=4))


class Reader(NamedTuple):
    sample: Callable[[int], str]
    """Gives a clean file for each number."""
    read: Callable[[Path], Outcome | None]
    weight: int
    """Its part of a run over all readers."""


READERS = {
    "ir": Reader(samples.ir, _model, 100),
    "stablehlo": Reader(samples.stablehlo, _model, 100),
    "plan": Reader(samples.plan_file, lambda path: _planned(_network(), plan=path), 60),
    "cluster": Reader(
        samples.cluster, lambda path: _planned(_network(), cluster=path, random_plan=0), 50
    ),
    "instance": Reader(samples.instance, _instance, 60),
    "recipe": Reader(samples.recipe, _recipe, 40),
    "manifest": Reader(checkpoints.manifest, checkpoints.read_manifest, 50),
    "safetensors": Reader(checkpoints.header, checkpoints.read_header, 20),
    "index": Reader(checkpoints.index, checkpoints.read_index, 19),
    # One that is accepted takes PyTorch a second to export.
    "config": Reader(_config_sample, _config, 1),
}


def random_reader(names, seed):
    return Random(f"reader {seed}").choices(names, [READERS[name].weight for name in names])[0]


def random_file(name, seed):
    rng = Random(seed)
    return mutated(rng, READERS[name].sample(rng.randrange(SAMPLES)).encode())


def check(name, data):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, name)
        path.write_bytes(data)
        try:
            with deadline(CPU_SECONDS):
                outcome = READERS[name].read(path)
            return outcome if outcome and outcome.failed else Outcome("read")
        except ParcompError as error:
            if max(map(len, str(error).split("\n"))) > LONGEST_LINE or not error.place:
                kind = crash(error).kind.removeprefix("ParcompError")
                return Outcome(f"a long or unplaced message{kind}", str(error)[:LONGEST_LINE])
            return Outcome("refused", str(error))
        except (Exception, Hang) as error:
            return crash(error)
