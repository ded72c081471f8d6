"""Any operator with static shapes as an `opaque` op, for a program that will run on PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from parcomp.dialects.opaque import OpaqueOp
from parcomp.engines.torch.spelling import python
from parcomp.errors import ParcompError
from parcomp.importers.torch.ops.complexes import Complex
from parcomp.importers.torch.ops.table import AtenBuilder
from parcomp.importers.torch.tensors import tensor_spec
from parcomp.ir.attributes import Value
from parcomp.ir.op import require

_SPELLED_AS_PRINTED = (torch.dtype, torch.layout, torch.memory_format)
_SEED_STRIDE = 0x3779B1
"""Keeps apart the seeds of the ops that share a key."""


def can_be_opaque(op: Any) -> bool:
    """Autograd has no rules for the primitives that PyTorch decomposes operators into."""
    is_operator = isinstance(op, torch._ops.OpOverload)
    return is_operator and op.namespace != "prims" and not op._schema.is_mutable


def _may_draw(op: Any) -> bool:
    """Nothing says whether a user's operator draws random numbers."""
    return op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags


def _spelled(x: Any, operands: list[Value]) -> str:
    """An argument as source code. Its tensors join `operands`, which are named by position."""
    if isinstance(x, Value):
        operands.append(x)
        return f"x{len(operands) - 1}"
    if isinstance(x, Complex):
        return f"torch.complex({_spelled(x.real, operands)}, {_spelled(x.imag, operands)})"
    if isinstance(x, list | tuple):
        return f"[{', '.join(_spelled(item, operands) for item in x)}]"
    if isinstance(x, torch.device):
        return "mesh.device"
    if isinstance(x, _SPELLED_AS_PRINTED):
        return str(x)
    if x is None or isinstance(x, bool | int | float | complex | str):
        return python(x)
    raise ParcompError(f"it takes a {type(x).__name__}")


def build_opaque(b: AtenBuilder, node: Node, args: Any, kwargs: Any) -> Any:
    example, operands = node.meta.get("val"), list[Value]()
    is_single = isinstance(example, torch.Tensor)
    examples: Any = [example] if is_single else example or []
    dense = (isinstance(x, torch.Tensor) and x.layout == torch.strided for x in examples)
    require(examples and all(dense), "it gives something other than dense tensors")
    parts, specs = [], []
    for k, tensor in enumerate(examples):
        result = "y" if is_single else f"y[{k}]"
        parts += [f"{result}.real", f"{result}.imag"] if tensor.is_complex() else [result]
        specs += [tensor_spec(tensor)] * (1 + tensor.is_complex())
    arguments = [_spelled(x, operands) for x in args]
    arguments += [f"{key}={_spelled(x, operands)}" for key, x in kwargs.items()]
    names = ", ".join(f"x{i}" for i in range(len(operands)))
    called = f"torch.ops.{node.target}({', '.join(arguments)})"
    code = f"lambda {names}: (lambda y: [{', '.join(parts)}])({called})"
    if seeded := _may_draw(node.target):
        key, salt = b.next_draw()
        b.draws_noise = True
        operands.append(b.add(key, (salt + 1) * _SEED_STRIDE % (1 << 30)))
    require(operands, "it takes no tensor")
    made = b.op(OpaqueOp, *operands, code=code, results=tuple(specs), seeded=seeded)
    values = iter(made if isinstance(made, tuple) else (made,))
    results = [
        Complex(next(values), next(values)) if x.is_complex() else next(values) for x in examples
    ]
    return results[0] if is_single else results
