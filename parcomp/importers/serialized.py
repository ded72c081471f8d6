"""StableHLO in the binary forms that JAX saves, and formats that parcomp does not read."""

from __future__ import annotations

import re

from parcomp.errors import ParcompError
from parcomp.support import extras

_BYTECODE = b"ML\xefR"
_LENGTH_BYTES = 4
_MOST_HEADER_BYTES = 1 << 10

_VIA_JAX = "lower it with jax.jit(fn).lower(*arguments).as_text(), or save it with jax.export"
_VIA_SOURCE = "export the model that it came from, with torch.export.save or jax.export"
_OTHER_FORMATS = (
    (rb"\s*HloModule\b", "HLO text", f"give StableHLO instead: {_VIA_JAX}"),
    (rb"(?s)\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]", "an ONNX model", _VIA_SOURCE),
    (rb"(?s)....TFL3", "a TensorFlow Lite model", _VIA_SOURCE),
    (rb"(?s)\x0a.(jit|pjit|xla_computation)_.*?\x12.main", "an HLO proto", _VIA_JAX),
)
_OP = re.compile(r'^\s*%[^=\n]*=\s*"?(\w+)\.\w', re.MULTILINE)
_OTHER_DIALECTS = {
    "mhlo": "convert it with mlir-hlo-opt --hlo-legalize-to-stablehlo",
    "vhlo": "give the portable artifact itself, not its text",
    "torch": "give the archive of torch.export.save instead",
    **dict.fromkeys(("tosa", "linalg", "tf", "tfl", "onnx"), f"give StableHLO instead: {_VIA_JAX}"),
}
_KNOWN_DIALECTS = ("nn", "dist", "control", "xla", "stablehlo", "chlo", "sdy")


def _bytecode(data: bytes) -> bytes | None:
    """`jax.export` writes a flatbuffer, which holds the module behind its length. Taken from there,
    it needs none of the classes that the function's pytrees are made of."""
    start = data.find(_BYTECODE)
    if start <= 0:
        return data if start == 0 else None
    root = int.from_bytes(data[:_LENGTH_BYTES], "little")
    if not _LENGTH_BYTES <= root < min(start, _MOST_HEADER_BYTES):
        return None
    while True:
        end = start + int.from_bytes(data[start - _LENGTH_BYTES : start], "little")
        # The modules of the function's gradients come before its own.
        if (following := data.find(_BYTECODE, max(end, start + 1))) < 0:
            return data[start:end]
        start = following


def stablehlo_text(data: bytes, name: str) -> str | None:
    """Of MLIR bytecode, a portable artifact or what `jax.export` saves; None for other data."""
    if (bytecode := _bytecode(data)) is None:
        return None
    extras.require("jax")
    from jax.errors import JaxRuntimeError
    from jax.extend.mlir import deserialize_portable_artifact, ir
    from jax.interpreters import mlir

    with mlir.make_ir_context() as context:
        try:
            module = ir.Module.parse(bytecode)
            if b"vhlo" in bytecode:
                module = deserialize_portable_artifact(bytecode, context=context)
        except (ir.MLIRError, JaxRuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            fix = "it may be cut short, or need a newer JAX"
            raise ParcompError(f"jaxlib cannot read this bytecode ({cause}); {fix}", name) from None
        return str(module.operation.get_asm(enable_debug_info=True))


def refuse_other_formats(data: bytes, name: str) -> None:
    for pattern, what, fix in _OTHER_FORMATS:
        if re.match(pattern, data[:_MOST_HEADER_BYTES]):
            raise ParcompError(f"this is {what}, which parcomp does not read; {fix}", name)


def refuse_other_dialects(text: str, name: str) -> None:
    """Going by the first op that is not a constant or a call."""
    for op in _OP.finditer(text):
        if op[1] in _KNOWN_DIALECTS:
            return
        if fix := _OTHER_DIALECTS.get(op[1]):
            cause = f"this is MLIR in the dialect {op[1]}, which parcomp does not read"
            raise ParcompError(f"{cause}; {fix}", name)
