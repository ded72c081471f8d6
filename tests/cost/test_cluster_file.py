from pathlib import Path

import pytest

from parcomp import Cluster, ParcompError

SAMPLE = Path(__file__).parents[1] / "formats" / "v1" / "cluster.toml"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encoding_line_ends_and_case_of_keys_do_not_matter(tmp_path, encoding, line_end):
    text = SAMPLE.read_text()
    for key in ("version", "links", "flops", "bf16", "latency"):
        text = text.replace(key, key.upper())
    (tmp_path / "c.toml").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert Cluster.named(tmp_path / "c.toml") == Cluster.named(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("overlap", "overlab", "the cluster has no key 'overlab'; did you mean 'overlap'?"),
        ("0.5", "nan", "overlap must be a number from 0 to 1, not nan"),
        ("0.5", "true", "overlap must be a number from 0 to 1, not True"),
        ("3e-6", "300", "links[1].latency must be a number of seconds from 0 to 10, not 300"),
        ("latency = 3e-6", "", "links[1] lacks 'latency'; add it"),
        ("size = 2", "size = 2.0", "links[0].size must be a whole number from 1, not 2.0"),
        ("size = 2", "size = 2\nSIZE = 2", "links[0] has one key in two spellings"),
        ("100GB/s", "100Gb/s", "links[0].bandwidth '100Gb/s' reads as bits"),
        ("8e13", "80", "flops.bf16 must be operations a second, 1e3 to 1e21, not 80"),
        ("bf16", "bfl16", "did you mean 'bf16'?"),
        ("f32", "f64", "flops lacks 'f32'"),
        ("[flops]", "[[flops]]", "flops must be a table of keys and values"),
        ("version = 1", "version = 2\nnew = 1", "upgrade parcomp"),
    ],
)
def test_a_fault_is_named_with_its_place_and_fix(tmp_path, old, new, message):
    (tmp_path / "c.toml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ParcompError) as refusal:
        Cluster.named(tmp_path / "c.toml")
    assert message in refusal.value.message and refusal.value.place == str(tmp_path / "c.toml")
