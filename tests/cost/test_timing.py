import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parcomp import Cluster, ParcompError
from parcomp.cost.cluster import PRESETS
from parcomp.cost.prices import Prices
from parcomp.sharding.layout import Axis
from parcomp.sharding.routes import Traffic

H100 = Cluster.named("h100:8x8")
KINDS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "exchange"]


def seconds(kind, size, axis):
    return sum(Prices(H100).collective(Traffic(kind, (axis,), size, axis.size), 1))


def test_tiny_all_reduce_in_a_node_takes_fifteen_microseconds():
    assert seconds("all_reduce", 4, Axis(8, 1)) == pytest.approx(15e-6, rel=0.01)


def test_large_all_reduce_follows_the_ring_formula():
    ring = 2 * 7 / 8 * 1e10 / H100.links[0].bandwidth
    assert seconds("all_reduce", 10**10, Axis(8, 1)) == pytest.approx(ring, rel=0.001)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(KINDS), st.integers(1, 10**10), st.integers(0, 10**10))
def test_larger_messages_and_slower_links_cost_more(kind, size, more):
    for axis in (Axis(8, 1), Axis(8, 8), Axis(64, 1)):
        assert seconds(kind, size, axis) <= seconds(kind, size + more, axis)
    assert seconds(kind, size, Axis(8, 1)) < seconds(kind, size, Axis(8, 8))


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_survive_a_file(preset, tmp_path):
    cluster = Cluster.named(f"{preset.upper()}:2x4")
    (tmp_path / "c.toml").write_text(cluster.to_toml())
    assert Cluster.named(tmp_path / "c.toml") == cluster
    assert cluster.devices == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("h10:1x8", "did you mean 'h100'"),
        ("h100:0x8", "from 1 to"),
        ("h100:8y8", "nodes x devices"),
    ],
)
def test_bad_cluster(text, message):
    with pytest.raises(ParcompError, match=message):
        Cluster.named(text)


def test_a_preset_answers_to_its_data_sheet_name():
    assert Cluster.named("A100-80GB:2x8") == Cluster.named("a100:2x8")
