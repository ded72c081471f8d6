import io
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import serialize_portable_artifact
from jaxlib.mlir.dialects import stablehlo

import parcomp
from parcomp.errors import ParcompError
from parcomp.ir.function import Function

Weights = namedtuple("Weights", "up")
jax.export.register_namedtuple_serialization(Weights, serialized_name="tests.Weights")

ARGUMENTS = Weights(np.eye(8, dtype="f") / 2), np.arange(32, dtype="f").reshape(4, 8) / 32


@jax.jit
def step(weights, x):
    return jax.scipy.special.erf(x @ weights.up), jax.lax.top_k(x, 2)[0]


def bytecode():
    step.lower(*ARGUMENTS).compiler_ir().operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


SAVED = {
    "bytecode": bytecode,
    "portable": lambda: serialize_portable_artifact(bytecode(), stablehlo.get_current_version()),
    "export": lambda: bytes(jax.export.export(step)(*ARGUMENTS).serialize(vjp_order=1)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_module_runs_as_jit_does(form, tmp_path):
    (path := tmp_path / "model").write_bytes(data := SAVED[form]())
    module = parcomp.load(path)
    assert [argument.name for argument in Function(module).arguments] == ["weights.up", "x"]
    assert parcomp.to_text(parcomp.from_stablehlo(data, str(path))) == parcomp.to_text(module)
    found = parcomp.parallelize(module, devices=2).run(jax.tree.leaves(ARGUMENTS))
    for ours, theirs in zip(found, step(*ARGUMENTS), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def exported(*arguments, **options):
    return bytes(jax.export.export(jax.jit(jnp.sin), **options)(*arguments).serialize())


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (lambda: bytecode()[:200], "may be cut short"),
        (lambda: step.lower(*ARGUMENTS).as_text("hlo").encode(), "HLO text.*as_text"),
        (
            lambda: step.lower(*ARGUMENTS).compiler_ir("hlo").as_serialized_hlo_module_proto(),
            "an HLO proto",
        ),
        (lambda: b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\xb5\x01", "ONNX.*torch.export"),
        (lambda: b"func.func @f(%x: tensor<f32>) {\n  %0 = tosa.abs %x", "the dialect tosa"),
        (lambda: exported(1.0, platforms=("cpu", "tpu")), "several platforms"),
        (
            lambda: exported(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "float32")),
            "give every dim a size",
        ),
    ],
)
def test_other_files_are_named_with_the_way_in(make, wanted, tmp_path):
    (path := tmp_path / "model").write_bytes(make())
    with pytest.raises(ParcompError, match=wanted):
        parcomp.load(path)
