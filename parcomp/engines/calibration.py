"""Measures a cluster's rates by timing tiny per-device programs.

Every device works in every probe, so devices that share cores or a bus are rated as they will
run. Each probe repeats one step, and the time of a program that does nothing is taken off.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

from parcomp.cost.cluster import Cluster, Link
from parcomp.engines.stopwatch import Stopwatch, Timer
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.sharding.layout import Axis, Layout
from parcomp.sharding.spec import FLOATS, Dims, Spec

Step = Callable[[Builder, Value], Value]

_REPEATS = 4
_TINY_REPEATS = 24
_LARGEST_SHARE = 1 / 64
"""Of a device's memory, for one tensor of a probe."""


def _product(b: Builder, x: Value) -> Value:
    return b.matmul(x, b.block.args[0])


def _streaming(b: Builder, x: Value) -> Value:
    """Reads `x` twice and writes it once. The mean stops an engine from fusing the repeats."""
    return b.sub(x, b.reduce_mean(x, axes=(1,), keep_dims=True))


def _all_reduce(ways: int, b: Builder, x: Value) -> Value:
    return b.dist_all_reduce(x, over=(Axis(ways, 1),))


def _scatter_and_gather(ways: int, b: Builder, x: Value) -> Value:
    part = b.dist_reduce_scatter(x, over=(Axis(ways, 1),), dim=0)
    return b.dist_all_gather(part, over=(Axis(ways, 1),), dim=0)


class _Probes:
    def __init__(self, watch: Stopwatch, seconds: float, samples: int) -> None:
        self.watch, self.enough, self.samples = watch, seconds, samples
        self.idle = self._median(self._load([(Spec((1,), "f32"), _streaming)], 0))

    def _load(self, chains: list[tuple[Spec, Step]], repeats: int) -> Timer:
        b = Builder()
        values = [b.input(spec) for spec, _ in chains]
        for _ in range(repeats):
            values = [step(b, x) for (_, step), x in zip(chains, values)]
        ends = [(Layout.whole(spec.ndim), spec.shape) for spec, _ in chains]
        arguments = [Argument(f"x{i}", layout=end[0], whole=end[1]) for i, end in enumerate(ends)]
        results = [Result(layout=layout, whole=whole) for layout, whole in ends]
        module = Function.build(b, arguments, values, results)
        Function(module).set("dist.devices", self.watch.devices)
        Function(module).set("dist.local", True)
        return self.watch.load(module)

    def _median(self, timer: Timer) -> float:
        timer()
        return statistics.median(timer() for _ in range(self.samples))

    def seconds(self, *chains: tuple[Spec, Step], repeats: int = _REPEATS) -> float:
        """For one step of each of these independent chains."""
        total = self._median(self._load(list(chains), repeats))
        return max(total - self.idle, total / 10) / repeats

    def grown(
        self, step: Step, shape: Dims, dtype: str = "f32", least: float = 0
    ) -> tuple[Spec, float]:
        """Doubles both dims until the step takes long enough to time, on a device of any speed."""
        while True:
            spec = Spec(shape, dtype)
            seconds = self.seconds((spec, step))
            no_room = 4 * spec.nbytes > self.watch.memory * _LARGEST_SHARE
            if no_room or seconds >= max(self.enough, least):
                return spec, seconds
            shape = tuple(2 * size for size in shape)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _network(probes: _Probes, products: tuple[Spec, float]) -> tuple[Link, float, float]:
    """The link, the launch time and the overlap, for collectives that are priced as rings."""
    ways = probes.watch.devices
    pair = next(size for size in range(2, ways + 1) if ways % size == 0)
    tiny = Spec((ways, 1), "f32")
    few, many = (
        probes.seconds((tiny, partial(_all_reduce, size)), repeats=_TINY_REPEATS)
        for size in (pair, ways)
    )
    hops = 2 * (ways - 1)
    latency = min(max(many - few, 0) / (2 * (ways - pair)), many / hops) if pair < ways else 0.0
    reduction = partial(_all_reduce, ways)
    large, summing = probes.grown(reduction, (32 * ways, 256), least=4 * many)
    moving = probes.seconds((large, partial(_scatter_and_gather, ways)))
    sending = (summing + moving) / 2
    bandwidth = hops / ways * large.nbytes / max(sending - many, sending / 2)
    square, multiplying = products
    both = probes.seconds((square, _product), (large, reduction))
    overlap = min(max((multiplying + summing - both) / min(multiplying, summing), 0), 1)
    link = Link("local", ways, _rounded(bandwidth), _rounded(latency))
    return link, _rounded(max(many - hops * latency, 0)), round(overlap, 2)


def calibrate(watch: Stopwatch, seconds: float = 0.02, samples: int = 7) -> Cluster:
    """Probes grow until a step takes `seconds`, and each time is the median of `samples`."""
    probes = _Probes(watch, seconds, samples)
    products = {dtype: probes.grown(_product, (128, 128), dtype) for dtype in FLOATS}
    flops = tuple(
        (d, _rounded(2 * x.size * x.shape[0] / took)) for d, (x, took) in products.items()
    )
    streamed, streaming = probes.grown(_streaming, (512, 512))
    memory_bandwidth = _rounded(3 * streamed.nbytes / streaming)
    link, launch, overlap = Link("local", 1, memory_bandwidth, 0.0), 0.0, 0.0
    if watch.devices > 1:
        link, launch, overlap = _network(probes, products["f32"])
    name = f"{watch.devices} x {watch.device}"
    return Cluster(name, flops, watch.memory, memory_bandwidth, (link,), launch, overlap)
