"""Step time, bytes sent and memory for each device: parcomp beside plans written by hand.

Each time is the median of interleaved steps. Exits with 1 if parcomp misses a target.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

MOST_OVER_BEST = {"xla": 1.1, "torch": 1.0}
LEAST_OVER_DATA_PARALLEL = 1.5
MOST_FALLBACK_OVER_FSDP, MOST_PADDED_OVER_FSDP = 1.3, 1.1
DATA_PARALLEL = ("data parallel", "DDP")


def xla_tables(args):
    import step_time_jax

    clock = step_time_jax.cpu_seconds if args.cpu_time else time.perf_counter
    return step_time_jax.measure(args.steps, args.cluster, clock)


def torch_tables(args):
    """In a process of its own, since its ranks are forked and JAX has threads."""
    command = [sys.executable, Path(__file__).with_name("step_time_torch.py"), "--json"]
    command += ["--steps", str(args.steps), *["--cpu-time"] * args.cpu_time]
    rows = json.loads(subprocess.check_output(command))
    return [list(table) for _, table in itertools.groupby(rows, lambda row: row["model"])]


def report_auto_shard(model, seconds):
    if "dynamic padding" in model:
        targets = [("auto_shard", "FSDP2", MOST_PADDED_OVER_FSDP)]
    else:
        better = min(("DDP", "FSDP2"), key=seconds.get)
        targets = [("auto_shard", better, 1.0), ("fallback", "FSDP2", MOST_FALLBACK_OVER_FSDP)]
    for plan, peer, most in targets:
        ratio = seconds[plan] / seconds[peer]
        print(f"  {plan} takes {ratio:.2f} of {peer}'s time, and may take {most:.2f}", flush=True)
    return all(seconds[plan] <= most * seconds[peer] for plan, peer, most in targets)


def report(engine, model, rows):
    """Prints one comparison, and says whether parcomp met its targets."""
    print(f"\n{engine}, {model}\n  {'plan':16}{'step ms':>10}{'sent MB':>10}{'memory MB':>12}")
    for row in rows:
        sent, memory = row["bytes_sent"] / 1e6, row["memory"] / 1e6
        print(f"  {row['plan']:16}{row['seconds'] * 1e3:10.1f}{sent:10.1f}{memory:12.1f}")
    seconds = {row["plan"]: row["seconds"] for row in rows}
    met = report_auto_shard(model, seconds) if "auto_shard" in seconds else True
    ours = next((plan for plan in seconds if plan.startswith("parcomp")), None)
    if ours is None:
        return met
    peers = {plan: x for plan, x in seconds.items() if plan not in (ours, "auto_shard", "fallback")}
    over_best = seconds[ours] / min(peers.values())
    speed_up = next(peers[plan] for plan in DATA_PARALLEL if plan in peers) / seconds[ours]
    print(f"  parcomp takes {over_best:.2f} of the best peer's time,", end=" ")
    print(f"and is {speed_up:.2f} times as fast as data parallelism", flush=True)
    fast_enough = model != "weight-heavy" or speed_up >= LEAST_OVER_DATA_PARALLEL
    return met and over_best <= MOST_OVER_BEST[engine] and fast_enough


def main():
    engines = {"xla": xla_tables, "torch": torch_tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=engines, help="only this one")
    parser.add_argument("--cluster", help="plan for XLA with this file from parcomp calibrate")
    parser.add_argument("--steps", type=int, default=20, help="how many to time")
    parser.add_argument("--cpu-time", action="store_true", help="time by CPU time, if busy")
    args = parser.parse_args()
    met = [
        report(engine, rows[0]["model"], rows)
        for engine in ([args.engine] if args.engine else engines)
        for rows in engines[engine](args)
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
