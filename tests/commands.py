"""Both commands, called in this process, and small models to give them."""

import contextlib
import io
import json
import shlex
from pathlib import Path
from typing import NamedTuple

import parcomp
from parcomp.cli import main, opt

MLP = Path(__file__).parents[1] / "examples" / "mlp.mlir"

SMALL = """\
func.func @main(%x: tensor<8x16xf32> {nn.role = "batch"}, \
%w: tensor<16x32xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %fc = nn.matmul %x, %w : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  %act = nn.relu %fc : (tensor<8x32xf32>) -> tensor<8x32xf32>
  %loss = nn.reduce_mean %act axes [0, 1] : (tensor<8x32xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
"""


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one short line of a refusal."""
        assert self.code != 0 and not self.out
        assert self.err.count("\n") == 1 and len(self.err) < 500, self.err
        return self.err.strip()


def call(line):
    program, *arguments = shlex.split(line)
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = {"parcomp": main, "parcomp-opt": opt}[program].main(arguments)
        except SystemExit as stop:
            code = stop.code
    return Done(code, out.getvalue(), err.getvalue())


def chain(names, rows=8, width=16):
    """A dense layer for each name."""
    b = parcomp.Builder()
    x, arguments = b.input(parcomp.Spec((rows, width), "f32")), [parcomp.Argument("x", "batch")]
    for i, name in enumerate(names):
        arguments.append(parcomp.Argument(f"w{i}", "parameter"))
        x = b.matmul(x, b.input(parcomp.Spec((width, width), "f32")), name=name)
    return parcomp.build(b, arguments, [x])
