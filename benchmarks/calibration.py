"""How well the time model ranks plans on this machine, once it is calibrated.

Predicts and measures one training step under the searched plan, plans pinned by hand and random
ones. Exits with 1 if the rank correlation is below the target.
"""

import argparse
import itertools
import statistics
import sys

from scipy.stats import spearmanr
from step_time_jax import Model, train_step

import parcomp
from parcomp.engines.calibration import calibrate
from parcomp.engines.stopwatch import stopwatch

MODEL = Model(batch=16, context=32, width=256, layers=2)
PLANS, STEPS, TARGET = 20, 7, 0.8


def varied_options(devices):
    """Without end. A third of the first twenty are plans that people use."""
    weights = [
        f"params.{layer}.{name}"
        for layer in range(MODEL.layers)
        for name in MODEL.arguments()[0][0]
    ]
    yield "searched", {}
    yield "data parallel", {"mode": "data-parallel"}
    yield (
        "FSDP",
        {
            "mode": "propagate",
            "pins": dict.fromkeys(weights, (devices, 1)) | {"x": (devices, 1, 1)},
        },
    )
    for ways in (n for n in range(2, devices + 1) if devices % n == 0):
        pins = {w: (ways, 1) if w.endswith(("out", "down")) else (1, ways) for w in weights}
        yield f"weights {ways} ways", {"pins": pins}
    for seed in itertools.count():
        yield f"random {seed}", {"random_plan": seed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("xla", "torch"), default="xla")
    parser.add_argument("--cluster", help="a file from parcomp calibrate; else it calibrates first")
    args = parser.parse_args()
    module = parcomp.from_jax(train_step, *MODEL.arguments(), donate_argnums=0)
    given = args.cluster and parcomp.Cluster.named(args.cluster)
    with stopwatch(args.engine, given and given.devices) as watch:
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
