"""Whether a plan is beaten by one that the search itself finds when it is given less freedom.

    python benchmarks/search_rivals.py [--seeds FIRST STOP] [--models FOLDER] [--whole]

Each case is planned freely, under several memory limits, with several random pins and, if devices
may be spared, on smaller clusters. Every plan that fits a limit is a rival of the plan for that
limit. Exits with 1 if a plan is over 5% slower than a rival.
"""

from __future__ import annotations

import argparse
import math
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import parcomp
from benchmarks.networks import ConvNet, Perceptron, Transformer
from parcomp.analysis.strategies import divisors
from parcomp.ir.function import Function
from parcomp.search.outcome import OutOfMemory

TOLERANCE = 1.05
LIMIT_SHARES = (0.9, 0.7, 0.5)
"""The limits that are tried, as shares of what the free plan holds."""
PINS = 3
HOSTS = ((1, 4), (1, 6), (1, 8), (2, 3), (2, 4), (2, 8), (3, 8), (5, 4), (8, 8), (12, 8), (64, 8))
"""The number of hosts, and the devices of each."""
RESNET = Path(__file__).parents[1] / "examples" / "resnet50.mlir"
FILE_CLUSTERS = {
    "mlp.mlir": ("a100:1x8", "v100:3x2"),
    "convnet.mlir": ("a100:1x8", "h100:3x4"),
    "gpt_tiny.mlir": ("h100:2x4",),
    "gpt_scan.mlir": ("a100:2x3",),
    "llama_tiny.mlir": ("a100:2x4",),
    "moe_tiny.mlir": ("v100:2x4",),
    "gpt2_small.mlir": ("h100:3x8", "a100:16x8"),
    "llama_7b.mlir": ("h100:8x8", "a100:5x8"),
}


class Case(NamedTuple):
    name: str
    module: Any
    options: dict[str, Any]


class Result(NamedTuple):
    change: dict[str, Any]
    """The options that were added to those of the case."""
    seconds: float
    peak: int


def _random_network(rng: random.Random) -> tuple[Any, int]:
    """A network and its batch."""
    kind = rng.choice(["perceptron", "convnet", "transformer", "transformer"])
    if kind == "perceptron":
        widths = rng.choices([96, 384, 1000, 1536, 6144, 24576], k=rng.randint(3, 6))
        return Perceptron(tuple(widths)), rng.choice([24, 100, 384, 6144, 49152])
    if kind == "convnet":
        channels = rng.choices([32, 96, 256, 1024], k=rng.randint(2, 4))
        network = ConvNet(tuple(channels), rng.choice([28, 64, 224]), rng.random() < 0.5)
        return network, rng.choice([2, 12, 64, 256])
    heads, gated = rng.choice([6, 8, 12, 20, 32]), rng.random() < 0.5
    width = heads * rng.choice([64, 128])
    vocabulary, sequence = rng.choice([1000, 32000, 50257]), rng.choice([128, 1024, 4096])
    experts = rng.choice([0, 0, 0, 8])
    block = Transformer(1, width, heads, 4 * width, vocabulary, sequence, gated, experts=experts)
    return block, rng.choice([1, 4, 10, 32, 256])


def random_case(seed: int) -> Case:
    rng = random.Random(seed)
    network, batch = _random_network(rng)
    hosts, devices = rng.choice(HOSTS)
    options = {
        "cluster": f"{rng.choice(['v100', 'a100', 'h100'])}:{hosts}x{devices}",
        "optimizer": rng.choice(["sgd", "adam"]),
        "fully_use_devices": rng.random() < 0.75,
    }
    return Case(f"seed {seed}, {network}, batch {batch}", network.build(batch), options)


def file_cases(folder: Path) -> Iterator[Case]:
    yield Case(RESNET.name, parcomp.load(RESNET), {"cluster": "a100:8x8", "optimizer": "momentum"})
    for name, clusters in FILE_CLUSTERS.items():
        for cluster in clusters:
            yield Case(name, parcomp.load(folder / name), {"cluster": cluster})


def _random_counts(rng: random.Random, shape: tuple[int, ...], devices: int) -> list[int]:
    """Split counts that use as many of the devices as the shape has room for."""
    counts = [1] * len(shape)
    while devices > 1:
        prime = divisors(devices)[1]
        devices //= prime
        if roomy := [dim for dim, size in enumerate(shape) if counts[dim] * prime <= size]:
            counts[rng.choice(roomy)] *= prime
    return counts


def _random_pins(rng: random.Random, program: parcomp.Program) -> dict[str, Any]:
    """Pins an argument, and those that are like it: all layers' weights, or tokens and targets."""
    function = Function(program.reference)
    pairs = zip(function.arguments, function.input_specs)
    shapes = {a.name: spec.shape for a, spec in pairs if spec.ndim > 1}
    data = [a.name for a in function.arguments if a.role == "data" and a.name in shapes]
    shape = shapes[rng.choice(data if data and rng.random() < 0.6 else list(shapes))]
    counts = _random_counts(rng, shape, program.devices)
    return {name: counts for name in shapes if shapes[name] == shape}


def _smaller_clusters(cluster: str) -> list[str]:
    """Those whose devices divide the cluster's, so that the rest can repeat their work."""
    kind, _, size = cluster.partition(":")
    hosts, devices = map(int, size.split("x"))
    sizes = [(1, n) for n in divisors(devices)[:-1]] + [(n, devices) for n in divisors(hosts)[:-1]]
    return [f"{kind}:{hosts}x{devices}" for hosts, devices in sizes]


def results(
    case: Case, limit_shares: Sequence[float] = LIMIT_SHARES, pins: int = PINS
) -> list[Result]:
    """The free plan, and then each plan that is found with less freedom."""
    rng, free = random.Random(0), parcomp.parallelize(case.module, **case.options)
    changes: list[dict[str, Any]] = []
    changes += [{"memory_limit": int(share * free.plan.peak_memory)} for share in limit_shares]
    changes += [{"pins": _random_pins(rng, free)} for _ in range(pins)]
    if not case.options.get("fully_use_devices", True):
        changes += [{"cluster": smaller} for smaller in _smaller_clusters(case.options["cluster"])]
    found = [Result({}, free.plan.step_seconds, free.plan.peak_memory)]
    for change in changes:
        try:
            plan = parcomp.parallelize(case.module, **case.options | change).plan
            found.append(Result(change, plan.step_seconds, plan.peak_memory))
        except OutOfMemory:
            found.append(Result(change, math.inf, 0))
    return found


def worst_pair(found: list[Result]) -> tuple[float, Result, Result]:
    """The highest ratio of a plan's time to a rival's, that plan and that rival.

    A refusal counts as infinitely slow.
    """
    pairs = [
        (result.seconds / rival.seconds, result, rival)
        for result in found
        if result.change.keys() <= {"memory_limit"}
        for rival in found
        if rival.seconds < math.inf and rival.peak <= result.change.get("memory_limit", math.inf)
    ]
    return max(pairs, key=lambda pair: pair[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 60), metavar=("FIRST", "STOP"))
    parser.add_argument("--models", type=Path, help="a folder with the steps of FILE_CLUSTERS")
    parser.add_argument("--whole", action="store_true", help="no micro-batches or recomputation")
    args = parser.parse_args()
    cases = [
        *map(random_case, range(*args.seeds)),
        *(file_cases(args.models) if args.models else ()),
    ]
    ratios = []
    for case in cases:
        if args.whole:
            case.options.update(micro_batches=1, recompute="none")
        try:
            ratio, result, rival = worst_pair(results(case))
        except OutOfMemory:
            print(f"no fit {case.name}, {case.options}", flush=True)
            continue
        ratios.append(ratio)
        print(f"{ratio:.4f} {case.name}, {case.options}", flush=True)
        if ratio > TOLERANCE:
            print(f"    {result}\n    loses to {rival}", flush=True)
    beaten = sum(ratio > TOLERANCE for ratio in ratios)
    print(
        f"{beaten} of {len(ratios)} cases have a beaten plan; the worst ratio is {max(ratios):.3f}"
    )
    return int(beaten > 0)


if __name__ == "__main__":
    sys.exit(main())
