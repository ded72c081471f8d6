"""The time model's axis-by-axis search beside an exact search of all axes at once.

The exact search cuts the rank into prime digits in every order, and gives the solver every
combination of choices for each op. That is affordable only on small graphs.
"""

from __future__ import annotations

import itertools
import random
import sys
from typing import Any

import parcomp
from parcomp.analysis.graph import Graph
from parcomp.analysis.strategies import divisors
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.ir.function import Function
from parcomp.passes.planning.pricing import SUMMARY
from parcomp.search.timed import recipes
from parcomp.search.timed.choices import all_replicated
from parcomp.search.timed.cost_graph import CostGraph, Weights
from parcomp.search.timed.mesh import mesh_of
from parcomp.solver import solve

CLUSTERS = ("a100:1x4", "v100:2x2", "a100:2x3", "v100:2x4", "h100:1x8")


def network(seed: int) -> tuple[Any, dict[str, Any]]:
    """A perceptron of random sizes with some residual layers, and how to compile it."""
    rng, b = random.Random(seed), parcomp.Builder()
    batch, width = rng.choice([24, 384, 6144, 49152]), rng.choice([384, 1536, 6144])
    x, arguments = b.input(parcomp.Spec((batch, width), "f32")), [parcomp.Argument("x")]
    train = rng.random() < 0.5
    for layer in range(2 if train else 4):
        outputs = rng.choice([width, 96, 1536, 24576])
        arguments.append(parcomp.Argument(f"w{layer}", "parameter"))
        y = b.tanh(b.matmul(x, b.input(parcomp.Spec((width, outputs), "f32"))))
        x, width = b.add(x, y) if outputs == width else y, outputs
    module = parcomp.build(b, arguments, [b.reduce_sum(x, axes=(0, 1))])
    return module, {"cluster": rng.choice(CLUSTERS), "train": train, "memory_limit": "1TB"}


def _primes(number: int) -> list[int]:
    return [] if number == 1 else [first := divisors(number)[1], *_primes(number // first)]


def exact_seconds(program: parcomp.Program) -> float:
    cluster, graph = program.plan.cluster, Graph(Function(program.reference))
    model = StepCostModel(graph, Prices(cluster), graph.placements)
    cost_graph, best = CostGraph(model, plain_boundaries=False), []
    for sizes in set(itertools.permutations(_primes(cluster.devices))):
        mesh = mesh_of(*sizes)
        blank = [all_replicated(mesh)] * len(cost_graph)
        open_axes = dict.fromkeys(range(len(mesh)), recipes.split_contractions)
        candidates = cost_graph.candidates(mesh, blank, open_axes, keep_current=False)
        # Overlappable communication is either hidden or not, and each case is a linear problem.
        for exposed_fraction in (1 - cluster.overlap, 1):
            solution = solve(
                cost_graph.problem(candidates, Weights(1, exposed_fraction)), work=10**11
            )
            assert solution.optimal, "the graph is too wide for an exact search"
            placements = [own.placements[i] for own, i in zip(candidates, solution.choices)]
            best.append(model.estimate(placements[: len(model.infos)]).time.seconds)
    return min(best)


def ratio(seed: int) -> float:
    """The searched step time over the exact search's. Both are estimates, and not simulated."""
    module, options = network(seed)
    program = parcomp.parallelize(module, **options)
    estimate = float(Function(program.lowered).setting(SUMMARY)["cost"])
    return estimate / exact_seconds(program)


def main() -> int:
    ratios = []
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 40):
        ratios.append(ratio(seed))
        print(f"graph {seed}: {ratios[-1]:.4f}", network(seed)[1], flush=True)
    print(f"worst of {len(ratios)}: {max(ratios):.4f} times the exact search's modelled step")
    return int(max(ratios) > 1.02)


if __name__ == "__main__":
    sys.exit(main())
