"""How fast parcomp plans: beside HiGHS, beside itself on a tenth of the ops, and beside XLA.

    python benchmarks/planning.py [MODELS] [--only solver|scaling|depth|resnet|xla] [--update PAGE]

MODELS is a folder with gpt2_small.mlir and llama_7b.mlir: training steps as JAX prints them
(docs/benchmarks.md gives their sizes). Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from networks import Perceptron, Transformer
from xdsl.dialects.builtin import ModuleOp

import parcomp
from parcomp import Argument, Spec
from parcomp.solver import solve
from parcomp.support.files import read_text, write_text

RESNET = Path(__file__).parents[1] / "examples" / "resnet50.mlir"
CLUSTERS = {"gpt2_small.mlir": "a100:1x8", "llama_7b.mlir": "h100:8x8"}
MOST_OVER_XLA = {"gpt2_small.mlir": 0.5, "llama_7b.mlir": 0.2}
OPS = 2_000
LAYERS = 8

# A child's peak memory starts at its parent's, so a small process stands between.
_LAUNCHER = """
import json, os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, sys.argv[1:], os.environ), 0)
megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(json.dumps([time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes]))
sys.exit(status != 0)
"""
_XLA_COMPILE = """
import json, sys, time
from jax.extend.backend import get_backend
xla, text = get_backend("cpu"), open(sys.argv[1]).read()
wall, cpu = time.perf_counter(), time.process_time()
xla.compile_and_load(text, xla.devices()[:1])
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, 0]))
"""


class Usage(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


class Row(NamedTuple):
    text: str
    met: bool = True


def residual_mlp(ops: int) -> ModuleOp:
    """Blocks of five ops. Their inner widths vary, so that not all cost tables are equal."""
    b, arguments = parcomp.Builder(), [Argument("x", "batch")]

    def parameter(*shape: int):
        arguments.append(Argument(f"w{len(arguments)}", "parameter"))
        return b.input(Spec(shape, "f32"))

    x = b.input(Spec((256, 512), "f32"))
    for block in range(ops // 5):
        width = 256 << block % 4
        hidden = b.relu(b.add(b.matmul(x, parameter(512, width)), parameter(width)))
        x = b.add(x, b.matmul(hidden, parameter(width, 512)))
    return parcomp.build(b, arguments, [x])


def medians(runs: Iterable[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*runs)))


def usage_of(script: str, arguments: list) -> Usage:
    """What a script reports in its last line."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return Usage(*json.loads(subprocess.check_output(command).splitlines()[-1]))


def one_process(module: str, arguments: list, args: argparse.Namespace) -> Usage:
    command = [sys.executable, "-m", f"parcomp.cli.{module}", *arguments]
    return usage_of(_LAUNCHER, [*command, "-o", args.scratch / "out"])


def whole_process(module: str, arguments: list, args: argparse.Namespace) -> Usage:
    return medians(one_process(module, arguments, args) for _ in range(args.repeats))


def solver_beside_highs(args: argparse.Namespace) -> Iterator[Row]:
    from peers_ilp import solve_ilp

    yield Row("| Problem | Devices | Choices | parcomp ms | HiGHS ms | Times as fast | Cost |")
    for name, module in (("ResNet-50", parcomp.load(RESNET)), ("Residual MLP", residual_mlp(OPS))):
        for devices in (8, 64):
            problem = parcomp.parallelize(module, devices=devices).plan._outcome.problem()
            times = []
            for _ in range(2 * args.repeats + 1):
                start = time.perf_counter()
                ours = solve(problem)
                times.append(time.perf_counter() - start)
            seconds, peer = statistics.median(times), solve_ilp(problem, args.highs_limit)
            theirs = None if peer.choices is None else problem.cost(peer.choices)
            verdict = "equal" if theirs == ours.cost else f"{ours.cost:,} against {theirs}"
            verdict += "" if peer.optimal else "; HiGHS ran out of time"
            speed = peer.seconds / seconds
            yield Row(
                f"| {name} | {devices} | {problem.sizes.sum():,} | {seconds * 1e3:.2f} "
                f"| {peer.seconds * 1e3:,.0f} | {speed:,.0f} | {verdict} |",
                ours.optimal and theirs == ours.cost and speed >= 50,
            )


def scaling(args: argparse.Namespace) -> Iterator[Row]:
    """The second pair of ratios leaves out starting Python, which would flatter them."""
    yield Row("| Ops | Wall s | CPU s | Peak MB | Growth: CPU, memory | Without start-up |")
    runs = []
    for ops in (5, OPS, 10 * OPS):
        (path := args.scratch / "mlp.mlir").write_text(parcomp.to_text(residual_mlp(ops)))
        # No plan for the largest one would fit in the default capacity.
        flags = ["--auto-parallel", "--device-memory-capacity", "1TiB"]
        runs.append(run := whole_process("opt", [path, *flags], args))
        cells = f"| {ops:,} | {run.wall:.2f} | {run.cpu:.2f} | {run.megabytes:.0f} |"
        if len(runs) < 3:
            yield Row(f"{cells} | |")
    _, *figures = zip(*runs)
    gross = [large / small for _, small, large in figures]
    net = [(large - start) / (small - start) for start, small, large in figures]
    yield Row(cells + " {:.1f}, {:.1f} | {:.1f}, {:.1f} |".format(*gross, *net), max(gross) <= 12)


def _equal_layers(layers: int) -> ModuleOp:
    return Transformer(layers, 2048, 16, 8192, 32_000, 2048, gated=True).build(batch=64)


def _differing_layers(layers: int) -> ModuleOp:
    return Perceptron(tuple(range(2048, 2048 + 64 * (layers + 1), 64))).build(batch=4096)


def _search_seconds(arguments: list, args: argparse.Namespace) -> float:
    command = [sys.executable, "-m", "parcomp.cli.opt", *arguments, "--time-passes"]
    times = []
    for _ in range(args.repeats):
        said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        times.append(float(re.search(r"search-strategies took (\S+)", said)[1]))
    return statistics.median(times)


def depth(args: argparse.Namespace) -> Iterator[Row]:
    yield Row("| Layers | Search s | Whole process s | Growth: search, whole |")
    flags = ["--auto-parallel", "--cluster", "h100:8x8", "--train", "--optimizer", "adamw"]
    for kind, build in (("equal", _equal_layers), ("differing", _differing_layers)):
        runs = []
        for layers in (LAYERS, 10 * LAYERS):
            (path := args.scratch / "deep.mlir").write_text(parcomp.to_text(build(layers)))
            search = _search_seconds([path, *flags], args)
            whole = whole_process("opt", [path, *flags], args).wall
            runs.append((search, whole))
            cells = f"| {layers} {kind} | {search:.2f} | {whole:.2f} |"
            if layers == LAYERS:
                yield Row(f"{cells} |")
        search, whole = (deep / shallow for shallow, deep in zip(*runs))
        met = search <= 2 if kind == "equal" else whole <= 10
        yield Row(f"{cells} {search:.1f}, {whole:.1f} |", met)


def resnet(args: argparse.Namespace) -> Iterator[Row]:
    yield Row("| `parcomp-opt examples/resnet50.mlir` | Wall s | CPU s | Peak MB |")
    for flags in ("--auto-parallel", "--auto-parallel --optimizer momentum"):
        run = whole_process("opt", [RESNET, *flags.split()], args)
        yield Row(f"| `{flags}` | {run.wall:.2f} | {run.cpu:.2f} | {run.megabytes:.0f} |")


def beside_xla(args: argparse.Namespace) -> Iterator[Row]:
    yield Row("| Model | Command | Wall s | CPU s | Peak MB | Over XLA: wall, CPU |")
    for name, cluster in CLUSTERS.items():
        path = args.models / name
        commands = (
            ("parcomp", "main", "import", 0.25 if name == "llama_7b.mlir" else None),
            ("parcomp-opt", "opt", f"--auto-parallel --cluster {cluster}", MOST_OVER_XLA[name]),
        )
        rounds = []
        for _ in range(args.repeats):  # In turns, as a machine's speed drifts.
            ours = [one_process(x, [*flags.split(), path], args) for _, x, flags, _ in commands]
            rounds.append([usage_of(_XLA_COMPILE, [path]), *ours])
        xla, *runs = map(medians, zip(*rounds))
        yield Row(f"| {path.stem} | XLA's compiler alone | {xla.wall:.2f} | {xla.cpu:.2f} | | |")
        for (label, _, flags, most), run in zip(commands, runs):
            yield Row(
                f"| {path.stem} | `{label} {flags}` | {run.wall:.2f} | {run.cpu:.2f} "
                f"| {run.megabytes:.0f} | {run.wall / xla.wall:.2f}, {run.cpu / xla.cpu:.2f} |",
                most is None or run.wall <= most * xla.wall,
            )


PARTS = {
    "solver": solver_beside_highs,
    "scaling": scaling,
    "depth": depth,
    "resnet": resnet,
    "xla": beside_xla,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="?", help="the folder of the two large models")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--repeats", type=int, default=3, help="each time is a median of so many")
    parser.add_argument("--highs-limit", type=float, default=600, help="seconds for each problem")
    parser.add_argument("--update", type=Path, metavar="PAGE", help="replace its tables")
    args = parser.parse_args()
    parts = [args.only] if args.only else [part for part in PARTS if part != "xla" or args.models]
    if "xla" in parts and not (args.models and all((args.models / n).exists() for n in CLUSTERS)):
        parser.error(f"give a folder that holds {' and '.join(CLUSTERS)}")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        args.scratch = Path(folder)
        for part in parts:
            rows = PARTS[part](args)
            header = next(rows).text
            print(table := f"{header}\n{'|---' * (header.count('|') - 1)}|")
            for row in rows:
                print(row.text + " MISSED" * (not row.met), flush=True)
                table += f"\n{row.text}"
                missed += not row.met
            print()
            if args.update:
                page = read_text(args.update)
                old = re.search(re.escape(header) + r"(\n\|.*)*", page)
                write_text(
                    args.update, page.replace(old[0], table) if old else f"{page}\n{table}\n"
                )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
