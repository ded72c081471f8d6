"""Calibration on a made-up machine of known rates, and once on real devices."""

import pytest

from parcomp.cost.cluster import Cluster, from_toml
from parcomp.engines import calibration
from parcomp.engines.stopwatch import Stopwatch, stopwatch
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.sharding.layout import count

FLOPS, MEMORY_BANDWIDTH, BANDWIDTH, LATENCY, LAUNCH, DISPATCH = 2e12, 3e11, 4e10, 2e-6, 9e-6, 1e-4


def modelled_timer(overlap, lowered):
    computing = sending = 0
    for op in Function(lowered).ops:
        if op.name.startswith("dist."):
            ways = count(op.signature.attrs["over"])
            hops = (ways - 1) * (2 if op.name == "dist.all_reduce" else 1)
            whole = max(op.signature.spec.nbytes, spec_of(op.inputs[0]).nbytes)
            sending += LAUNCH + hops * (LATENCY + whole / ways / BANDWIDTH)
        elif op.name == "nn.matmul":
            computing += op.signature.rule.flops / FLOPS
        else:
            computing += op.signature.spec.nbytes / MEMORY_BANDWIDTH
            computing += spec_of(op.inputs[0]).nbytes / MEMORY_BANDWIDTH
    return lambda: DISPATCH + computing + sending - overlap * min(computing, sending)


@pytest.mark.parametrize(("devices", "overlap"), [(8, 0.0), (6, 0.7)])
def test_recovers_the_rates_of_a_known_machine(devices, overlap):
    watch = Stopwatch("chip", devices, 1 << 36, lambda lowered: modelled_timer(overlap, lowered))
    cluster = calibration.calibrate(watch)
    (link,) = cluster.links
    found = (
        cluster.rate("bf16"),
        cluster.memory_bandwidth,
        *link[1:],
        cluster.launch,
        cluster.overlap,
    )
    wanted = FLOPS, MEMORY_BANDWIDTH, devices, BANDWIDTH, LATENCY, LAUNCH, overlap
    assert found == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize(("engine", "devices"), [("xla", 1), ("torch", 2)])
def test_real_devices_give_a_cluster_file(engine, devices):
    with stopwatch(engine, devices) as watch:
        cluster = calibration.calibrate(watch, seconds=1e-6, samples=1)
    assert from_toml(cluster.to_toml(), "local.toml") == cluster
    assert cluster.devices == devices


def test_the_command_writes_the_file(tmp_path, monkeypatch):
    from parcomp.cli.main import main

    monkeypatch.setattr(calibration.calibrate, "__defaults__", (1e-6, 1))
    assert main(["calibrate", "--devices", "4", "-o", str(tmp_path / "here.toml")]) == 0
    assert Cluster.named(tmp_path / "here.toml").devices == 4
