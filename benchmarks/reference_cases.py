"""Builds reference cases through the public API, and compares their plans with what they expect.

    python benchmarks/reference_cases.py CASE.json --json    # the plan, from the network alone
    python benchmarks/reference_cases.py FOLDER              # compares every case in it

A case is a network, a device count and options, in the JSON format of docs/training.md. The
original ones restate the auto-parallel unit tests of MindSpore (Apache-2.0), which are public
under tests/ut/python/parallel of github.com/mindspore-ai/mindspore.
"""

import argparse
import contextlib
import json
import math
import sys
from pathlib import Path

import numpy as np

import parcomp
from parcomp.support.files import read_text

DTYPES = {"float16": "f16", "float32": "f32", "float64": "f64", "int32": "i32"}
ANSWERS = ("expect", "derived")

SIMULATED_ELEMENTS = 1 << 25
"""A case with more elements than this has its gradients checked on a small twin."""
TWIN_SIZE = 32
TOLERANCE = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-8}
"""Of a gradient's scale, by the coarsest dtype in the case."""


def build(case):
    b, values, arguments = parcomp.Builder(), {}, []
    for entry in case["inputs"]:
        name, role = entry["name"], entry["role"]
        spec = parcomp.Spec(tuple(entry["shape"]), DTYPES[entry["dtype"]])
        if role == "constant":
            values[name] = b.full(spec.shape, entry["value"], spec.dtype)
            continue
        frozen = role == "parameter" and not entry.get("trainable")
        arguments.append(parcomp.Argument(name, "buffer" if frozen else role))
        values[name] = b.input(spec)
    for op in case["ops"]:
        attrs = dict(op.get("attrs") or {})
        if "to" in attrs:
            attrs["dtype"] = DTYPES[attrs.pop("to")]
        operands = (values[name] for name in op["operands"])
        make = getattr(b, op["kind"])
        values[op["name"]] = make(*operands, name=op["name"], strategy=op.get("strategy"), **attrs)
    return parcomp.build(b, arguments, [values[name] for name in case["outputs"]])


def options(case, **changes):
    mode = case["mode"].replace("_", "-")
    settings = {"devices": case["devices"], "mode": mode, "cost_model": "classic"}
    return parcomp.Options(**(settings | case.get("options", {}) | changes))


def outcome(case):
    """The plan in the shapes of the case format. It is made from the network alone."""
    network = {key: value for key, value in case.items() if key not in ANSWERS}
    plan = parcomp.parallelize(build(network), options(network)).plan
    rank = network.get("rank", 0)
    return {
        "strategies": {
            op["name"]: [list(counts) for counts in plan.strategies[op["name"]]]
            for op in network["ops"]
        },
        "collectives": [collective(priced, rank) for priced in plan.priced],
        "slices": {
            entry["name"]: list(plan.slices.get(entry["name"], entry["shape"]))
            for entry in network["inputs"]
        },
        "fusion": dict(plan.fusion),
        "cost": plan.cost,
        "memory": plan.memory,
    }


def collective(priced, rank):
    if priced.operand is None:
        entry = {"kind": priced.kind, "after": priced.op, "reduce": priced.reduce}
    else:
        entry = {"kind": priced.kind, "before": priced.op, "operand": priced.operand}
    return entry if priced.kind == "all_to_all" else entry | {"group": list(priced.group(rank))}


def differences(what, wanted, found):
    for key, value in wanted.items():
        if found.get(key) != value:
            yield f"{what} {key}: {found.get(key)}, not {value}"


def unmet_expectations(expect, found):
    for key in ("strategies", "slices"):
        yield from differences(key, expect.get(key, {}), found[key])
    for wanted in expect.get("collectives", ()):
        if not any(wanted.items() <= entry.items() for entry in found["collectives"]):
            yield f"no collective is {wanted}"
    if "fusion" in expect:
        whole = dict.fromkeys(found["fusion"]) | expect["fusion"]
        yield from differences("fusion", whole, found["fusion"])
    changed = parcomp.Options(**expect.get("options_round_trip", {}))
    for key, settings in ("options_round_trip", changed), ("default_options", parcomp.Options()):
        wanted = expect.get(key, {})
        yield from differences(key, wanted, {name: getattr(settings, name) for name in wanted})


def unmet_derivations(derived, found):
    if "cost" in derived and not math.isclose(
        found["cost"], derived["cost"], rel_tol=0, abs_tol=1e-3
    ):
        yield f"derived cost: {found['cost']}, not {derived['cost']}"
    yield from differences("derived strategy", derived.get("strategies", {}), found["strategies"])
    wanted = {key: derived[key] for key in ("memory", "collectives") if key in derived}
    yield from differences("derived", wanted, found)


def differentiated(case):
    """The inputs whose gradients the case builds."""
    if case["loss"] == "none":
        return ()
    roles = ("data",) if case["loss"] == "virtual_input_grads" else ()
    return tuple(
        entry["name"]
        for entry in case["inputs"]
        if entry.get("trainable") or (entry["role"] in roles and entry["dtype"] in TOLERANCE)
    )


def small_twin(case, strategies):
    """The same ops under the same strategies, with every size capped.

    It is in f64, since rounding alone changes the gradients of a deep net on so small a batch.
    """
    cap = math.lcm(TWIN_SIZE, case["devices"])

    def shrunk(entry):
        entry = entry | {"shape": [min(size, cap) for size in entry["shape"]]}
        return entry | {"dtype": "float64"} if entry["dtype"] in TOLERANCE else entry

    def pinned(op):
        attrs = dict(op.get("attrs") or {})
        if "depth" in attrs:
            attrs["depth"] = min(attrs["depth"], cap)
        if attrs.get("to") in TOLERANCE:
            attrs["to"] = "float64"
        return shrunk(op) | {"attrs": attrs, "strategy": strategies[op["name"]]}

    inputs, ops = list(map(shrunk, case["inputs"])), list(map(pinned, case["ops"]))
    return case | {"mode": "semi_auto", "inputs": inputs, "ops": ops}


def seeded_inputs(case):
    rng = np.random.default_rng(0)
    kinds = {op["kind"] for op in case["ops"]}
    bare_logarithm = "log" in kinds and "exp" not in kinds
    depths = [op["attrs"]["depth"] for op in case["ops"] if op["kind"] == "one_hot"]
    for entry in case["inputs"]:
        shape = entry["shape"]
        if entry["role"] == "constant":
            continue
        if entry["dtype"] not in TOLERANCE:
            values = rng.integers(0, min(depths, default=8), shape)
        elif len(shape) < 2:
            # Positive, since a vector may be a variance.
            values = rng.uniform(0.5, 1.5, shape)
        else:
            fan_in = math.prod(shape[1:]) if entry["role"] == "parameter" else 1
            values = rng.standard_normal(shape) / math.sqrt(fan_in)
            values = np.abs(values) if bare_logarithm else values
        yield np.asarray(values, entry["dtype"])


def gradients(case, wrt, **changes):
    """Those of the sum of all the outputs' elements."""
    objective = parcomp.Objective(loss=None, wrt=wrt)
    program = parcomp.parallelize(build(case), options(case, objectives=(objective,), **changes))
    inputs = list(seeded_inputs(case))
    outputs = parcomp.parallelize(build(unpinned(case)), devices=1).run(inputs)
    ones = [np.ones_like(output) for output in outputs if output.dtype.kind == "f"]
    return program.run(inputs + ones)[len(outputs) :]


def unpinned(case):
    return case | {"ops": [op | {"strategy": None} for op in case["ops"]]}


def wrong_gradients(case, wrt):
    mean = case.get("options", {}).get("gradients_mean", False)
    alone = gradients(unpinned(case), wrt, devices=1, gradients_mean=False)
    tolerance = max(TOLERANCE.get(entry["dtype"], 0) for entry in case["inputs"] + case["ops"])
    expected = [gradient.astype(float) / (case["devices"] if mean else 1) for gradient in alone]
    scales = [np.abs(gradient).max() for gradient in expected]
    for name, found, wanted, scale in zip(wrt, gradients(case, wrt), expected, scales):
        error = np.abs(found - wanted).max()
        # A gradient that is truly zero holds only the rounding of the others.
        if not error <= tolerance * max(scale, max(scales) / 100) < math.inf:
            yield f"the gradient of {name} is off by {error:.3g}, at a scale of {scale:.3g}"


def compare(case):
    """What is wrong, and what was checked beside the plan."""
    found = outcome(case)
    faults = [
        *unmet_expectations(case.get("expect", {}), found),
        *unmet_derivations(case.get("derived", {}), found),
    ]
    summary = f"cost {found['cost']:,.2f}"
    if wrt := differentiated(case):
        summary += f", gradients: {len(wrt)}"
        elements = sum(math.prod(entry["shape"]) for entry in case["inputs"] + case["ops"])
        if elements > SIMULATED_ELEMENTS:
            case, summary = small_twin(case, found["strategies"]), f"{summary} (on a small twin)"
        faults += wrong_gradients(case, wrt)
    return faults, summary


@contextlib.contextmanager
def reading(path):
    """Yields the case, and blames the file for whatever is wrong with it."""
    try:
        yield json.loads(read_text(path))
    except parcomp.ParcompError as error:
        raise parcomp.ParcompError(error.message, error.place or str(path)) from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        message = f"not a valid case ({type(error).__name__}: {error}); see docs/training.md"
        raise parcomp.ParcompError(message, str(path)) from None


def compare_all(paths):
    passed = 0
    for path in paths:
        try:
            with reading(path) as case:
                faults, summary = compare(case)
        except parcomp.ParcompError as error:
            faults, summary = [str(error)], ""
        print(f"{'FAIL' if faults else 'ok':4}  {path.stem:32}  {summary}", flush=True)
        for fault in faults[:10]:
            print(f"        {fault}")
        passed += not faults
    print(f"{passed} of {len(paths)} cases pass")
    return passed == len(paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path, help="a case, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print the plan and compare nothing")
    args = parser.parse_args()
    paths = sorted(args.path.glob("*.json")) if args.path.is_dir() else [args.path]
    if not paths:
        raise parcomp.ParcompError("no *.json here; give a folder of cases", str(args.path))
    if not args.json:
        return 0 if compare_all(paths) else 1
    outcomes = {}
    for path in paths:
        with reading(path) as case:
            outcomes[path.stem] = outcome(case)
    print(json.dumps(outcomes if args.path.is_dir() else outcomes[args.path.stem]))
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except parcomp.ParcompError as error:
        sys.exit(str(error))
