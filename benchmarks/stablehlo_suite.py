"""Runs StableHLO's own test programs on 1 device, and on 4 under a random plan.

The programs are the folder `stablehlo/testdata` of https://github.com/openxla/stablehlo.
Their inputs become arguments first, so that nothing is folded away while they are read.

    python benchmarks/stablehlo_suite.py FOLDER
    python benchmarks/stablehlo_suite.py --speed MODEL.mlir   # importing against XLA compiling
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.importers.stablehlo import from_stablehlo

TOLERANCES = {"bfloat16": 2**-5, "float16": 2**-8, "float32": 1e-5, "float64": 1e-12}
"""Of an element's size plus the tensor's median size. Integers and booleans must be equal."""
ALMOST_EQUAL = 1e-4
"""What `check.expect_almost_eq` allows beside that."""
LEAST_SHARE = 0.95

_MAIN = re.compile(r"func\.func public @main\(\).*?\{\n(.*?)\n *return .*?\n", re.DOTALL)
_INPUTS = re.compile(r"(%\S+) = call @inputs\(\) : \(\) -> \(?(.*?)\)?$", re.MULTILINE)
_CHECK = re.compile(r"stablehlo\.custom_call @check\.(\w+)\((.*?)\).* : \((.*?)\) -> \(\)")


def opened(text: str) -> tuple[str, list[np.ndarray], list[str]]:
    """A program that takes the inputs and returns each checked pair; the inputs; the checks."""
    if not (main := _MAIN.search(text)) or not (checks := _CHECK.findall(main[1])):
        raise ParcompError("there is no @main with a check in it")
    body, arguments, inputs = _CHECK.sub("", main[1]), "", []
    if call := _INPUTS.search(body):
        types = call[2].split(", ")
        names = [f"%input{i}" for i in range(len(types))]
        arguments = ", ".join(map("{}: {}".format, names, types))
        handed_on = f"{call[1]} = stablehlo.optimization_barrier {', '.join(names)} : {call[2]}"
        body = body.replace(call[0], handed_on)
        maker = text.replace("@main", "@test").replace("@inputs", "@main")
        inputs = interpret(from_stablehlo(maker), [])
    kinds, values, results = zip(*checks)
    returned = f"return {', '.join(values)} : {', '.join(results)}"
    function = f"func.func @main({arguments}) -> ({', '.join(results)}) {{\n{body}\n{returned}\n"
    return text.replace(main[0], function), inputs, list(kinds)


def agree(found: np.ndarray, wanted: np.ndarray, check: str) -> bool:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not (tolerance := TOLERANCES.get(wanted.dtype.name)):
        return np.array_equal(found, wanted)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    sizes = np.abs(wanted[np.isfinite(wanted)])
    floor = tolerance * np.median(sizes) if sizes.size else 0
    floor += ALMOST_EQUAL * (check == "expect_almost_eq")
    return np.allclose(found, wanted, rtol=tolerance, atol=floor, equal_nan=True)


def outcome(path: Path, seed: int) -> tuple[str, str]:
    """`pass`, `refused`, `wrong` or `crashed`, and the details."""
    try:
        text, inputs, checks = opened(path.read_text())
        module = from_stablehlo(text, path.name)
        for options in ({"devices": 1}, {"devices": 4, "random_plan": seed}):
            results = parcomp.parallelize(module, **options).run(inputs)
            if not all(map(agree, results[::2], results[1::2], checks)):
                return "wrong", str(options)
    except ParcompError as error:
        return "refused", " ".join(str(error).split())
    except Exception:
        return "crashed", traceback.format_exc()
    return "pass", ""


def compare_speed(path: Path) -> None:
    """The whole `parcomp import` process against XLA's compiler alone."""
    from jax.extend.backend import get_backend

    def timed(work: Callable[[], object]) -> np.ndarray:
        before = time.perf_counter(), sum(os.times()[:4])
        work()
        return np.subtract((time.perf_counter(), sum(os.times()[:4])), before)

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "parcomp.cli.main", "import", path, "-o", f"{folder}/out"]
        ours = np.median([timed(lambda: subprocess.run(command, check=True)) for _ in range(3)], 0)
    xla, text = get_backend("cpu"), path.read_text()
    theirs = timed(lambda: xla.compile_and_load(text, xla.devices()[:1]))
    for clock, mine, other in zip(("wall", "CPU"), ours, theirs):
        print(f"{clock}: import {mine:.2f} s, XLA compile {other:.2f} s, ratio {mine / other:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("folder", type=Path, nargs="?")
    task.add_argument("--speed", type=Path, metavar="MODEL", help="time one import instead")
    parser.add_argument("--seed", type=int, default=0, help="of the random plans")
    args = parser.parse_args()
    if args.speed:
        compare_speed(args.speed)
        return 0
    if not (paths := sorted(args.folder.glob("*.mlir"))):
        parser.error(f"{args.folder} holds no .mlir files")
    warnings.simplefilter("ignore", ParcompWarning)
    counts: Counter[str] = Counter()
    for number, path in enumerate(paths):
        verdict, details = outcome(path, args.seed + number)
        counts[verdict] += 1
        if verdict != "pass":
            print(f"{verdict}: {path.name}: {details}", flush=True)
    listed = ", ".join(f"{name} {share:.0e}" for name, share in TOLERANCES.items())
    print(f"relative tolerance: {listed}; integers and booleans exact")
    print(
        f"{counts['pass']} of {len(paths)} pass ({counts['pass'] / len(paths):.1%}), "
        f"{counts['refused']} refused, {counts['wrong']} wrong, {counts['crashed']} crashed"
    )
    failed = counts["wrong"] or counts["crashed"] or counts["pass"] < LEAST_SHARE * len(paths)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
