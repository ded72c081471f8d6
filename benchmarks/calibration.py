"""How well the time model ranks plans on this machine, once it is calibrated.

Predicts and measures one training step under the searched plan, plans pinned by hand and random
ones. Exits with 1 if the rank correlation is below the target.
"""

import argparse
import itertools
import statistics
import sys
from functools import partial

import jax
import jax.numpy as jnp
from scipy.stats import spearmanr
from step_time_jax import cpu_seconds

import parcomp
from parcomp.engines.calibration import calibrate
from parcomp.engines.stopwatch import stopwatch

BATCH, WIDTH, HIDDEN = 512, 384, 1536
PLANS, STEPS, TARGET = 20, 7, 0.8


def train_step(up, down, x):
    """SGD on one MLP block."""
    loss, (to_up, to_down) = jax.value_and_grad(
        lambda up, down: jnp.mean((jnp.tanh(x @ up) @ down - x) ** 2), argnums=(0, 1)
    )(up, down)
    return up - 0.01 * to_up, down - 0.01 * to_down, loss


def varied_options(devices):
    """Plans that people use, and then random ones without end."""
    yield "searched", {}
    yield "data parallel", {"mode": "data-parallel"}
    yield "all by rows", {"pins": dict.fromkeys(("up", "down", "x"), (devices, 1))}
    for ways in (n for n in range(2, devices + 1) if devices % n == 0):
        yield f"Megatron {ways}", {"pins": {"up": (1, ways), "down": (ways, 1)}}
        yield f"crossed {ways}", {"pins": {"up": (ways, 1), "down": (1, ways)}}
    for seed in itertools.count():
        yield f"random {seed}", {"random_plan": seed}


def by_cpu_time(load, lowered):
    step = load(lowered)

    def timer():
        start = cpu_seconds()
        step()
        return cpu_seconds() - start

    return timer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("xla", "torch"), default="xla")
    parser.add_argument("--cluster", help="a file from parcomp calibrate; else it calibrates first")
    parser.add_argument("--cpu-time", action="store_true", help="time XLA by CPU time, if busy")
    args = parser.parse_args()
    shapes = (WIDTH, HIDDEN), (HIDDEN, WIDTH), (BATCH, WIDTH)
    arguments = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    module = parcomp.from_jax(train_step, *arguments, donate_argnums=(0, 1))
    given = args.cluster and parcomp.Cluster.named(args.cluster)
    with stopwatch(args.engine, given and given.devices) as watch:
        if args.cpu_time and args.engine == "xla":
            watch = watch._replace(load=partial(by_cpu_time, watch.load))
        cluster = given or calibrate(watch)
        programs = {
            name: parcomp.parallelize(module, cluster=cluster, **options)
            for name, options in itertools.islice(varied_options(watch.devices), PLANS)
        }
        timers = [watch.load(program.lowered) for program in programs.values()]
        _warm_up, *rounds = ([timer() for timer in timers] for _ in range(1 + STEPS))
    measured = [statistics.median(times) for times in zip(*rounds)]
    predicted = [program.plan.step_seconds for program in programs.values()]
    print(f"{'plan':18}{'modelled ms':>14}{'measured ms':>14}")
    for modelled, took, name in sorted(zip(predicted, measured, programs)):
        print(f"{name:18}{modelled * 1e3:14.1f}{took * 1e3:14.1f}")
    correlation = spearmanr(predicted, measured).statistic
    print(f"rank correlation {correlation:.2f} over {len(programs)} plans on {cluster.name}")
    return int(not correlation >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
