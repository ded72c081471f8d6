"""Computing a device's part of an f16 sum or product in f32. See `held_spec`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from parcomp.dialects.custom import CustomOp
from parcomp.dialects.nn.base import Site, widened
from parcomp.dialects.nn.experts import Grouped
from parcomp.dialects.nn.indexing import GatherOp
from parcomp.dialects.nn.widening import MATRIX_PRODUCTS, in_f32
from parcomp.dialects.xla import OpaqueOp
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.op import Signature
from parcomp.passes.lowering.borders import with_borders
from parcomp.sharding.layout import Layout, held_spec
from parcomp.sharding.rule import RESULT


def runs_in_f32(signature: Signature, layouts: tuple[Layout, ...]) -> bool:
    """A lookup rounds nothing, and a user's op may know no other dtypes, so those are cast."""
    if held_spec(signature.spec, layouts[RESULT]) is signature.spec:
        return False
    return len(signature.specs) == 1 and not issubclass(
        signature.kind, GatherOp | CustomOp | OpaqueOp
    )


def wide_part(
    b: Builder, signature: Signature, layouts: tuple[Layout, ...], operands: Sequence[Value]
) -> Value:
    """`local_op` with an f32 result. Operands that are parts themselves are f32 already."""
    kind: Any = signature.kind
    site, attrs = Site(signature, layouts), signature.attrs
    shards = with_borders(b, signature, layouts, operands)
    if issubclass(kind, Grouped):
        return kind.localize(b, site, *shards, **attrs | {"dtype": "f32"})
    if kind in MATRIX_PRODUCTS:
        return b.shaped(in_f32(b, kind, shards, attrs), site.shape)
    if "dtype" in attrs:
        attrs = attrs | {"dtype": "f32"}
    return kind.localize(b, site, *(widened(b, shard) for shard in shards), **attrs)
