"""A step as sections: its loops over micro-batches, and the runs of ops between them."""

from __future__ import annotations

from typing import NamedTuple

from xdsl.ir import BlockArgument, OpResult

from parcomp.dialects.control import ScanOp
from parcomp.ir.attributes import Value
from parcomp.ir.function import Function
from parcomp.ir.op import Op


class Section(NamedTuple):
    ops: list[Op]
    """Without sources, since each task makes its own."""
    loop: ScanOp | None = None

    @property
    def trips(self) -> int:
        return self.loop.trips if self.loop else 1


def is_source(op: object) -> bool:
    return isinstance(op, Op) and not op.inputs and not op.has_body


def position_of(value: Value) -> int:
    """Among its op's results, or among its block's inputs."""
    assert isinstance(value, OpResult | BlockArgument)
    return value.index


def _is_scalar(op: Op) -> bool:
    return not op.has_body and all(spec.size <= 1 for spec in op.signature.specs)


def sections_of(function: Function) -> list[Section]:
    """A section without a loop, which may be empty, stands before and after each loop.

    Scalars that follow from the arguments alone, such as Adam's corrections, go into the first.
    Otherwise every stage's update would wait for the stage that computes them.
    """
    sections = [Section([])]
    early: set[object] = {function.block}
    for op in function.ops:
        if isinstance(op, ScanOp) and op.attribute("pipelined"):
            sections += [Section([x for x in op.body.ops if not is_source(x)], op), Section([])]
        elif is_source(op):
            early.add(op)
        elif all(x.owner in early for x in op.inputs) and _is_scalar(op):
            early.add(op)
            sections[0].ops.append(op)
        else:
            sections[-1].ops.append(op)
    return sections


def origins(sections: list[Section]) -> dict[Value, Value]:
    """For each input and result of the sections' loops, the value that it passes on."""
    passed: dict[Value, Value] = {}
    for _, loop in sections:
        if loop:
            pairs = (*zip(loop.body.inputs, loop.inputs), *zip(loop.results, loop.body.outputs))
            for port, value in pairs:
                passed[port] = passed.get(value, value)
    return passed
