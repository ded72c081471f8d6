"""Variables that stand for a resharded copy of a value, which several uses share.

The solver's costs lie on edges, one for each use. Without a copy between a value and its uses, two
uses that need the same gather would each pay for it. These variables only guide the solver: the
copies that are really made follow from the placements, by each value's route.
"""

from __future__ import annotations

from functools import lru_cache

from parcomp.analysis.sub_factors import IndexKind, SubFactor, SubFactors
from parcomp.cost.node_info import NodeInfo, Role
from parcomp.ir.op import Op, Signature, signature_of
from parcomp.sharding.rule import Rule, factors_of
from parcomp.sharding.spec import Spec


class _Identity(Op):
    """Takes a value in any layout and hands it on. If `linear`, the value may be partial."""

    name = "copy"
    declared_by = "rule"

    @staticmethod
    def rule(x: Spec, *, linear: bool) -> Rule:
        factors = factors_of(x)
        return Rule([factors], factors, x.dtype, linear=linear)


def copy_info(producer: NodeInfo, may_be_partial: bool) -> NodeInfo:
    """The variable for the layout of a copy of the value of `producer`."""
    # Booleans have no sum to leave pending.
    may_be_partial = may_be_partial and producer.spec.dtype != "i1"
    return NodeInfo(
        signature=signature_of(_Identity, (producer.spec,), {"linear": may_be_partial}),
        sub_factors=_by_dim(producer.signature, producer.value_slot, producer.sub_factors),
        role=Role.COPY,
        phase=None,
        materialized=(),
        may_be_partial=may_be_partial,
        overlappable=producer.overlappable,
        fixed=None,
        trips=producer.trips,
    )


@lru_cache(maxsize=1 << 12)
def _by_dim(signature: Signature, slot: int, by_factor: SubFactors) -> SubFactors:
    """The sub-factors of each dim of a slot, from those of the factors that make it up.

    A copy's factors are its dims. It can also split a part of a dim that the producer never does.
    """
    dims = []
    for parts in signature.rule.slots[slot]:
        of_dim, above = [], 1  # The product of the sizes before this part.
        for size, factor in parts:
            if factor >= 0:
                of_dim += [
                    sub._replace(start=sub.start * above, end=sub.end * above)
                    for sub in by_factor[factor]
                ]
            elif size > 1:
                of_dim.append(SubFactor(above, size * above, IndexKind.OTHER, reach=0))
            above *= size
        dims.append(tuple(of_dim))
    return tuple(dims)
