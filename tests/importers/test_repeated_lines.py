"""Lines that repeat a known form are read in C, and must give what the full reader gives."""

import random

import pytest

from parcomp.errors import ParcompError
from parcomp.importers.stablehlo import syntax

NAMES = ["%0", "%a.b-c$", "%x#1", "%x#", "%é", "%", "%1#2#3", "%c_12"]
LINES = [
    "{} = stablehlo.add {}, {} : tensor<4xf32>",
    "{} = stablehlo.add {}, {} : tensor<4xf32> loc(#loc3)",
    '{} = stablehlo.add {}, {} : tensor<4xf32> loc("a%b.py":3:1)',
    "\t{} = stablehlo.add {}, {} : tensor<4xf32>\r",
    "{} = stablehlo.add {}, {} : tensor<4xf32> // 100% of it",
    "{} = stablehlo.add {},\n{} : tensor<4xf32>",
    "{} = call @f({}, {}) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>",
    "{}:2 = call @g({}) : (tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>)",
    "{} = stablehlo.reduce({} init: {}) applies stablehlo.add across dimensions = [0]"
    " : (tensor<4xf32>, tensor<f32>) -> tensor<f32>",
    "",
]


def read(text):
    try:
        return syntax.Source(text, "m.mlir").functions
    except ParcompError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(60))
def test_the_quick_reader_agrees_with_the_full_one(seed, monkeypatch):
    draw = random.Random(seed)
    names = NAMES if seed % 2 else [name for name in NAMES if name[-1] not in "#%3"]
    lines = [draw.choice(LINES).format(*draw.choices(names, k=3)) for _ in range(40)]
    text = "\n".join(["func.func @main() {", LINES[0].format(*NAMES[:3]), *lines, "return", "}"])
    quick = read(text)
    monkeypatch.setattr(syntax, "read_repeats", lambda lines, at, *_: at)
    assert quick == read(text)
    assert seed % 2 or len(quick["main"].statements) > 20
