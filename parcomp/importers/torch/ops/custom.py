"""Ops from `torch.library`, as the ops that `parcomp.register_op` gave their names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from parcomp.dialects.custom import CustomOp
from parcomp.importers.torch.ops.table import AtenBuilder, Entry, by_name
from parcomp.ir.attributes import Value
from parcomp.ir.builder import KINDS


def registered_entry(op: Any) -> Entry | None:
    """`lib::op` is `lib_op`, or else `op`. Tensors are its operands, and the rest attributes."""
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    names = op._schema.name.replace("::", "_"), op._schema.name.partition("::")[2]
    kinds = (KINDS.get(f"nn.{name}") for name in names)
    if not (kind := next((k for k in kinds if k and issubclass(k, CustomOp)), None)):
        return None

    def entry(b: AtenBuilder, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Value:
        given = by_name(op, args, kwargs)
        operands = [x for x in given.values() if isinstance(x, Value)]
        attrs = {key: x for key, x in given.items() if x is not None and not isinstance(x, Value)}
        return b.op(kind, *operands, **attrs)

    return entry
