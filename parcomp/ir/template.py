"""Small programs that stand for one op: its decomposition, its gradient or its updates.

A template is traced once for a signature and then replayed, which is far quicker than tracing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value
from parcomp.ir.builder import Builder
from parcomp.ir.function import erase_unused
from parcomp.ir.op import Op, Signature
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Dims, Spec


@dataclass(frozen=True, eq=False)
class Template:
    """Values are numbered: first the inputs, then the results of each step."""

    inputs: tuple[Spec, ...]
    steps: tuple[tuple[Signature, Dims], ...]
    outputs: tuple[int | None, ...]

    @cached_property
    def makers(self) -> list[tuple[int, int]]:
        """For each value, its maker among the inputs and then the steps, and its slot there."""
        makers = [(i, RESULT) for i in range(len(self.inputs))]
        for i, (signature, _) in enumerate(self.steps, len(self.inputs)):
            makers += [(i, RESULT - k) for k in range(len(signature.specs))]
        return makers

    @cached_property
    def read(self) -> set[int | None]:
        """The values that a step or an output needs."""
        return {*self.outputs, *(i for _, operands in self.steps for i in operands)}

    def replay(
        self, inputs: Sequence[Value], emit: Callable[[int, Signature, list[Value]], Any]
    ) -> list[Value | None]:
        """Calls `emit(position, signature, operands)` for each step, and gives the outputs."""
        values = list(inputs)
        for position, (signature, operands) in enumerate(self.steps):
            values += signature.results_of(emit(position, signature, [values[i] for i in operands]))
        return [None if i is None else values[i] for i in self.outputs]


def trace(inputs: Sequence[Spec], build: Callable[..., Sequence[Value | None]]) -> Template:
    """Records `build(b, *inputs)`, less what is repeated or unused."""
    b = Builder()
    values = [b.input(spec) for spec in inputs]
    outputs = build(b, *values)
    erase_unused(b, (output for output in outputs if output is not None))
    numbers = {value: i for i, value in enumerate(values)}
    steps: dict[tuple[Signature, Dims], int] = {}
    count = len(inputs)
    for op in b.block.ops:
        assert isinstance(op, Op)
        step = op.signature, tuple(numbers[operand] for operand in op.inputs)
        if step not in steps:
            steps[step] = count
            count += len(op.results)
        numbers.update(zip(op.results, itertools.count(steps[step])))
    ends = tuple(None if output is None else numbers[output] for output in outputs)
    return Template(tuple(inputs), tuple(steps), ends)


@lru_cache(maxsize=1 << 12)
def decomposition(signature: Signature) -> Template:
    kind: Any = signature.kind
    if getattr(kind, "decompose", None) is None:
        raise ParcompError(
            f"this engine has no kernel for {kind.name}; register the op with a decomposition, "
            "or use the numpy engine"
        )
    return trace(
        signature.operands,
        lambda b, *xs: signature.results_of(kind.decompose(b, *xs, **signature.attrs)),
    )


def expand(
    b: Builder, signature: Signature, operands: Sequence[Value], known: Container[type[Op]]
) -> Any:
    """Emits an op, decomposed until only `known` kinds and kinds that cannot be are left."""
    if signature.kind in known or getattr(signature.kind, "decompose", None) is None:
        return b.emit(signature, operands)
    return replay_decomposed(signature, operands, lambda step, xs: expand(b, step, xs, known))


def replay_decomposed(
    signature: Signature, operands: Sequence[Any], apply: Callable[[Signature, list[Any]], Any]
) -> Any:
    """The op's result or results, from `apply(signature, operands)` on each of its steps."""
    results = decomposition(signature).replay(operands, lambda _, step, xs: apply(step, xs))
    return tuple(results) if len(results) > 1 else results[0]
