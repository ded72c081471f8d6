import codecs
import re
from pathlib import Path

import numpy as np
import pytest

from tests.commands import SMALL, call

COMMANDS = ["parcomp-opt --auto-parallel", "parcomp plan", "parcomp run", "parcomp verify"]


def edited(old, new):
    assert old in SMALL
    return SMALL.replace(old, new).encode()


FILES = {
    "syntax": (edited("%act = nn", "%act nn"), 3, "expected"),
    "truncated": (SMALL[:200].encode(), 2, ""),
    "shape": (edited("16x32xf32", "17x32xf32"), 2, "nn.matmul: .*16.*17"),
    "dtype": (edited("16x32xf32", "16x32xf16"), 2, "f32 and f16; cast"),
    "result type": (edited("[0, 1]", "[0]"), 4, "gives tensor<32xf32>, not tensor<f32>"),
    "unknown op": (edited("nn.relu", "nn.reul"), 3, "unknown op nn.reul; did you mean 'nn.relu'"),
    "unknown attribute": (edited("axes", "axis"), 4, "did you mean 'axes'"),
    "dynamic shape": (edited("<8x16", "<?x16"), 2, "dynamic"),
    "unknown option": (
        b"builtin.module attributes {parcomp.options = {betta = 1.0}} {\n%s}" % SMALL.encode(),
        2,
        "no option 'betta'; did you mean 'beta'",
    ),
    "pin that does not divide the devices": (
        edited("%fc :", "%fc strategy [[3, 1]] :"),
        3,
        "3 pieces, and there are 8 devices",
    ),
    "pin on too many devices": (edited("%fc :", "%fc strategy [[4, 4]] :"), 3, "16 pieces"),
    "empty": (b"", 1, "empty"),
    "blank": (b" \n\n", 1, "empty"),
    "only a comment": (b"// to do\n", 1, "no function"),
    "binary": (bytes(range(256)), 2, "not text"),
    "nested": (edited("[0, 1]", "[" * 100_000), 4, "nest"),
    "newer version": (
        b"builtin.module attributes {parcomp.version = 2} {\n%s}" % SMALL.encode(),
        2,
        "version 1, not 2",
    ),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("fault", FILES)
def test_a_bad_file_gives_its_line_the_cause_and_the_fix(command, fault):
    content, line, cause = FILES[fault]
    Path("bad.mlir").write_bytes(content)
    error = call(f"{command} bad.mlir").error
    assert re.match(rf"bad\.mlir:{line}(:\d+)?: error: .*{cause}", error)
    assert "; " in error or " must " in error


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("missing.mlir", "missing.mlir: error: cannot read it: no such file"),
        (".", "is a directory"),
        ("net.mlir --device 4", "did you mean '--devices'"),
        ("net.mlir --devices 0", "devices must be a whole number from 1"),
        ("net.mlir --devices 2.5", "devices must be a whole number"),
        ("net.mlir --mode fast", "use one of auto, semi-auto, propagate, data-parallel"),
        ("net.mlir --random-plan x", "random_plan must be a whole number"),
        ("net.mlir --pin fc", "cannot read --pin 'fc'; write arg0=4,2"),
        ("net.mlir --pin fc=[[8,1]", "cannot read --pin"),
        ("net.mlir --pin arg2=1", "no argument or op to pin is named 'arg2'"),
        ("net.mlir --pin x=8", "needs 2 counts"),
        ("net.mlir --pin x=0,1", "at least 1"),
        ("net.mlir --pin x=3,1", "3 pieces, and there are 8 devices"),
        ("net.mlir --pin fc=[[16,1],[1,1]]", 'net.mlir:2:3: error: nn.matmul "fc": the pin makes'),
        ("net.mlir --pin fc=[[1,2],[4,1]]", "must be split alike"),
        ("net.mlir --pin fc=[[1.5,1],[1,1]]", 'nn.matmul "fc"'),
    ],
)
def test_a_bad_flag_is_refused(command, flags, message):
    assert message in call(f"{command} {flags}").error


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("parcomp plna net.mlir", "invalid choice: 'plna'"),
        ("parcomp-opt net.mlir -p shart", "there is no pass 'shart'; did you mean 'shard'"),
        ("parcomp-opt net.mlir -p shard{device=4}", "did you mean 'devices'"),
        ("parcomp-opt net.mlir -p shard{", "cannot read the passes"),
        ("parcomp-opt net.mlir --auto-parallel --rank 8", "use 0 to 7"),
        ("parcomp-opt net.mlir --emit torch", "add --auto-parallel"),
        ("parcomp-opt net.mlir -o nowhere/out.mlir", "cannot write it"),
        ("parcomp explain net.mlir acts", "there is no op 'acts'; did you mean 'act'"),
        ("parcomp run net.mlir", "the inputs lack 'x' or 'arg0'"),
        ("parcomp run net.mlir --inputs net.mlir", "not an .npz file"),
    ],
)
def test_a_bad_command_is_refused(line, message):
    assert message in call(line).error


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x": np.ones((4, 16))},
            "argument 'x' has the shape [4, 16]; give it as tensor<8x16xf32>",
        ),
        ({"x": np.ones((8, 16), int)}, "argument 'x' is int64; give it as float32"),
        ({"xx": np.ones((8, 16))}, "there is no argument 'xx'; did you mean 'x'"),
        ({"x": np.ones((8, 16)), "arg0": np.ones((8, 16))}, "given twice"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    np.savez("in.npz", w=np.ones((16, 32)), **arrays)
    assert "in.npz: error: " in (error := call("parcomp run net.mlir --inputs in.npz").error)
    assert message in error


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + SMALL.encode(),
        SMALL.replace("\n", "\r\n").encode(),
        SMALL.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["mark", "crlf", "utf-16"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(content):
    Path("saved.mlir").write_bytes(content)
    clean = call("parcomp-opt --auto-parallel net.mlir")
    assert clean.code == 0 and call("parcomp-opt --auto-parallel saved.mlir") == clean


def test_a_refusal_leaves_the_output_file_alone():
    Path("out.mlir").write_text("before")
    assert call("parcomp-opt --auto-parallel net.mlir --pin x=3,1 -o out.mlir").error
    assert Path("out.mlir").read_text() == "before"
