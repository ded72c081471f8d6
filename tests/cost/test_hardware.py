"""Presets, finding the devices at hand, and the effects that published runs called for."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import parcomp
from benchmarks.networks import Perceptron
from parcomp import Cluster, ParcompWarning
from parcomp.cost.cluster import Link, Protocols, as_text, from_text, under_torch
from parcomp.cost.detection import detected_cluster, preset_of
from parcomp.cost.prices import Prices
from parcomp.ir.function import Function
from parcomp.jax.hardware import cluster_of
from parcomp.sharding.layout import Axis
from parcomp.sharding.routes import Traffic


@pytest.mark.parametrize(
    ("kind", "preset"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA L40S", "l40s"),
        ("AMD Instinct MI300X", "mi300x"),
        ("Tesla V100-SXM2-16GB", "v100-16gb"),
        ("TPU v5", "tpu-v5p"),
        ("TPU v6 lite", "tpu-v6e"),
        ("TPU7x", "tpu-7x"),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_devices_are_known_by_the_names_that_they_report(kind, preset):
    assert preset_of(kind) == preset


def test_an_unknown_device_keeps_its_memory_and_its_nodes_and_says_what_is_guessed():
    with pytest.warns(
        ParcompWarning, match="'NVIDIA GeForce RTX 4090', so its rates and links are"
    ):
        cluster = detected_cluster("NVIDIA GeForce RTX 4090", 3, 2, 24 << 30)
    assert cluster.memory == 24 << 30 and [link.size for link in cluster.links] == [2, 3]


@pytest.mark.parametrize(("kind", "name"), [("TPU v4", "tpu-v4:1x16"), ("H100", "h100:4x4")])
def test_hosts_without_a_slice_index_are_one_slice_only_on_tpus(kind, name):
    client = SimpleNamespace(process_index=lambda: 0)
    common = {"device_kind": kind, "client": client, "memory_stats": lambda: None}
    assert (
        cluster_of([SimpleNamespace(process_index=n // 4, **common) for n in range(16)]).name
        == name
    )


def planned(cluster, source=None, widths=(4096,) * 4, batch=8192, **options):
    module = Perceptron(widths, "f32").build(batch)
    if source:
        Function(module).set("parcomp.source", source)
    return parcomp.parallelize(module, cluster=cluster, train=True, **options).plan


def test_f32_from_pytorch_is_priced_without_tf32_unless_asked():
    with_tf32 = planned("h100:1x1").step_seconds
    assert planned("h100:1x1", "torch").step_seconds > 5 * with_tf32
    assert planned("h100:1x1", tf32=False).step_seconds > 5 * with_tf32
    assert planned("h100:1x1", "torch", tf32=True).step_seconds == pytest.approx(with_tf32, rel=0.1)


def test_a_plan_file_keeps_tf32(tmp_path):
    first = planned("h100:1x1", "torch", tf32=True)
    first.save(tmp_path / "plan.json")
    assert planned(None, "torch", plan=tmp_path / "plan.json").step_seconds == first.step_seconds


def test_the_cluster_under_torch_survives_as_text():
    cluster = under_torch(Cluster.named("h100:2x8"))
    assert cluster.host_launch and from_text(as_text(cluster)) == cluster
    assert from_text(cluster.to_toml()) == cluster


def test_the_host_holds_back_small_kernels_only():
    fast = Cluster.named("h100:1x1")
    slow, slower = (replace(fast, host_launch=seconds) for seconds in (2e-6, 4e-6))
    assert planned(slow).step_seconds == pytest.approx(planned(fast).step_seconds, rel=0.01)
    tiny = [planned(cluster, widths=(8,) * 4, batch=8) for cluster in (slow, slower)]
    assert tiny[1].step_seconds == pytest.approx(2 * tiny[0].step_seconds, rel=0.001)
    assert 0.9 * tiny[0].step_seconds < tiny[0].lower_bound <= tiny[0].step_seconds


@pytest.mark.parametrize(("size", "seconds"), [(10**3, 4 * 10**3), (10**6, 10**6 + 9 * 10**4)])
def test_a_ring_takes_the_faster_protocol(size, seconds):
    link = Link("wire", 10, bandwidth=0.9, latency=0)
    cluster = Cluster("hand", (("f32", 1),), 1, 1, (link,), 0, protocols=(Protocols(1e4, 0.25),))
    gather = Traffic("all_gather", (Axis(10, 1),), size, 10)
    assert Prices(cluster).collective(gather, 1).seconds == pytest.approx(seconds)


def test_the_overhead_lowers_what_a_device_holds_but_not_a_memory_limit():
    peak = planned("h100:1x1", micro_batches=1, recompute="none").peak_memory
    cluster = replace(Cluster.named("h100:1x1"), reserved_memory=1000, allocator_share=0.25)
    options = {"micro_batches": 1, "recompute": "none"}
    roomy, tight = (replace(cluster, memory=int(peak * share)) for share in (1.26, 1.24))
    assert planned(roomy, **options).peak_memory == peak
    assert planned(tight, memory_limit=peak, **options).peak_memory == peak
    with pytest.raises(parcomp.ParcompError, match="no plan"):
        planned(tight, **options)


def test_only_a_preset_states_an_error():
    known, unseen = (planned(name).expected_error for name in ("h100:1x1", "mi300x:1x1"))
    assert 0 < known < unseen and planned("cpu:1x1").expected_error is None
