from pathlib import Path

import pytest

from parcomp import Cluster, ParcompError, ParcompWarning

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
        ("3e-6", "300", "links[1].latency must be seconds from 0 to 10, as in"),
        ("latency = 3e-6", "", "links[1] lacks 'latency'; add it"),
        ("size = 2", "size = 2.0", "links[0].size must be a whole number from 1, not 2.0"),
        ("size = 2", "size = 2\nSIZE = 2", "links[0] has one key in two spellings"),
        ("100GB/s", "100GT/s", "links[0].bandwidth must be a bandwidth such as"),
        ("100GB/s", "1,000GB/s", "links[0].bandwidth must be a bandwidth such as"),
        ("3e-6", '"3"', "links[1].latency must be a time such as"),
        ("8e13", '"80 TB"', "flops.bf16 must be a rate such as"),
        ("version = 1", 'version = "1"', "version must be a number, not '1'"),
        ("8e13", "80", "flops.bf16 must be operations a second from 1e3 to 1e21"),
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


def read_with(tmp_path, old, new):
    assert old in SAMPLE.read_text()
    (tmp_path / "c.toml").write_text(SAMPLE.read_text().replace(old, new), encoding="utf-8")
    return Cluster.named(tmp_path / "c.toml")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        *((x, 50e9) for x in ("400Gb", "400Gb/s", "400 Gbps", "400gbps", "400 Gbit/s", "0.4Tb/s")),
        *((x, 50e9) for x in ("50GB", "50 GB/s", "50GBps", "50 GByte/s", "50GB / sec", "5e10")),
        ("400Gib/s", 50 * 2**30),
        ("50GiB/s", 50 * 2**30),
    ],
)
def test_a_bandwidth_may_be_in_bits_or_in_bytes(tmp_path, text, wanted):
    assert read_with(tmp_path, "100GB/s", text).links[0].bandwidth == pytest.approx(wanted)


@pytest.mark.parametrize(
    "text", ["2.7us", "2.7 \u00b5s", "2.7\u03bcs", "2700 ns", "0.0027ms", "2.7e-6 s"]
)
def test_a_time_may_have_a_unit(tmp_path, text):
    assert read_with(tmp_path, "3e-6", f'"{text}"').links[1].latency == pytest.approx(2.7e-6)


@pytest.mark.parametrize("text", ["989 TFLOPS", "989TFLOP/s", "0.989 PFlops", "989 TOPS", "989T"])
def test_a_rate_may_have_a_unit(tmp_path, text):
    assert read_with(tmp_path, "8e13", f'"{text}"').rate("bf16") == pytest.approx(989e12)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"600GB/s"', "3350", "memory_bandwidth is 3350 bytes a second, which no real hardware"),
        ("8e13", "2250", "flops.bf16 is 2250 operations a second"),
        ("3e-6", "2.7", "latency is 2.7 seconds"),
        ("100GB/s", "400G", "'400G' is read as bytes"),
        ("100GB/s", "400gb/s", "'400gb/s' is read as bytes"),
    ],
)
def test_a_doubtful_figure_gets_a_warning(tmp_path, old, new, message):
    with pytest.warns(ParcompWarning, match=message):
        read_with(tmp_path, old, new)
