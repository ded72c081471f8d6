"""Times one device's slice of ever larger parameters, beside NumPy drawing as many numbers.

python benchmarks/initializers.py
"""

import sys
import time
import tracemalloc

import numpy as np

from parcomp import nn

CASES = [
    # The same slice of a growing parameter, and then growing slices of the same one.
    ((100_000, 98), (1, 1)),
    ((100_000, 3_136), (1, 32)),
    ((100_000, 100_000), (1, 1024)),
    ((100_000, 100_000), (32, 32)),
    ((100_000, 100_000), (1024, 1)),
    ((100_000, 100_000), (10_240, 1)),
    ((100_000, 100_000), (102_400, 1)),
]


def cpu_seconds(make):
    def once():
        start = time.process_time()
        make()
        return time.process_time() - start

    return min(once() for _ in range(3))


def measure(shape, counts):
    def make():
        return nn.Parameter(shape, "normal").shard(counts).initialize().piece(5)

    size = make().size
    tracemalloc.start()
    nbytes = make().nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = cpu_seconds(make)
    peer = cpu_seconds(lambda: np.random.default_rng(0).standard_normal(size, np.float32))
    return size, seconds, seconds / peer, peak / nbytes


def main():
    print(f"{'elements':>14} {'split':>12} {'slice':>10} seconds  / NumPy  peak / slice")
    worst = 0
    for shape, counts in CASES:
        size, seconds, ratio, memory = measure(shape, counts)
        split = " x ".join(map(str, counts))
        print(
            f"{shape[0] * shape[1]:14,} {split:>12} {size:10,} {seconds:7.3f} {ratio:8.1f}"
            f" {memory:13.2f}"
        )
        worst = max(worst, memory)
    return 0 if worst < 5 else "a slice took more than 5 times its size in memory"


if __name__ == "__main__":
    sys.exit(main())
