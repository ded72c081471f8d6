"""Whatever a user's names and paths hold, parcomp reads back the text that it prints."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

import parcomp
from parcomp.api.loading import from_bytes
from parcomp.ir.builder import location
from parcomp.ir.function import Function
from parcomp.ir.op import place_of
from tests.commands import SMALL, call

# Lone surrogates too: Python reads a file name that is not UTF-8 into those.
ANY_TEXT = st.text(st.characters(exclude_categories=()), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(ANY_TEXT, min_size=4, max_size=4, unique=True), st.booleans())
@example(["größe", "层", "josé/m.mlir", "\udce9"], False)
@example(["größe", "层", "josé/m.mlir", "\udce9"], True)
@example(['"\\', "%x // y\r\n", "<" + "1x" * 40, "\0\u2028"], False)
@example(["1", "true", "= stablehlo.add", ", jax.a"], True)
def test_print_then_parse_keeps_any_text(texts, generic):
    argument, op, path, symbol = texts
    b = parcomp.Builder()
    b.location = location(path, 3, 7)
    result = b.relu(b.input(parcomp.Spec((2,), "f32")), name=op, reason=path)
    module = parcomp.build(b, [parcomp.Argument(argument, init=symbol)], [result])
    Function(module).set("parcomp.options", {"plan": path, "pins": {argument: 1}})
    Function(module).func.sym_name = type(Function(module).func.sym_name)(symbol)

    text = parcomp.to_text(module, generic=generic, locations=True)
    function = Function(from_bytes(text.encode(), "saved.mlir"))
    (relu,) = function.ops
    assert function.arguments == Function(module).arguments
    assert (relu.label, relu.attribute("reason")) == (op, path)
    assert (place_of(relu.location), function.func.sym_name.data) == (f"{path}:3:7", symbol)
    assert function.setting("parcomp.options") == {"plan": path, "pins": {argument: 1}}


def test_an_import_from_an_accented_folder_can_be_planned(tmp_path):
    (tmp_path / "josé").mkdir()
    model, imported = tmp_path / "josé" / "m.mlir", tmp_path / "o.mlir"
    model.write_text(SMALL.replace('nn.role = "parameter"', 'nn.name = "größe"'), "utf-8")
    assert call(f"parcomp import {model} --locations -o {imported}").code == 0
    plan = call(f"parcomp plan {imported} --json --devices 2").json
    assert "größe" in plan["slices"] and "josé" in plan["collectives"][0]["place"]
