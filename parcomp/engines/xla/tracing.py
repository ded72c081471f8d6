"""Turns a lowered module into the JAX function that one device runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
from jax import Array, lax

from parcomp.dialects.dist import DistOp
from parcomp.engines.interpreter import with_last_uses
from parcomp.engines.xla.collectives import Collectives
from parcomp.engines.xla.ops import KERNELS, cast, zeros
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Op, Signature
from parcomp.ir.template import decomposition
from parcomp.sharding.spec import ITEMSIZE


def _apply(collectives: Collectives, signature: Signature, operands: Sequence[Array]) -> Array:
    name = signature.kind.name
    if not signature.spec.size:
        return zeros(signature.spec)
    if name in KERNELS:
        return cast(
            KERNELS[name](signature.spec, *operands, **signature.attrs), signature.spec.dtype
        )
    if issubclass(signature.kind, DistOp):
        if (method := getattr(collectives, name.removeprefix("dist."), None)) is None:
            raise ParcompError(f"XLA cannot run {name}; run the pass insert-collectives first")
        return method(*operands, **signature.attrs)
    replay: Any = decomposition(signature).replay
    return replay(operands, lambda _, step, xs: _apply(collectives, step, xs))[0]


def _repeated_collectives(function: Function) -> set[Op]:
    """Those that redo one of an earlier phase, so that its result need not stay in memory."""
    numbers: dict[Value, object] = {value: value for value in function.inputs}
    firsts: dict[tuple, Op] = {}
    repeats = set()
    for op in function.ops:
        first = firsts.setdefault((op.signature, *(numbers[x] for x in op.inputs)), op)
        if first.phase != op.phase and getattr(op, "communicates", False):
            repeats.add(first := op)
        numbers[op.result] = first
    return repeats


def _latest_work(live: Iterable[Value], op: Op) -> list[Value]:
    """The newest result that the phase of `op` has computed from something of an earlier step."""
    for value in reversed(list(live)):
        maker = value.owner
        if isinstance(maker, Op) and maker.phase == op.phase and len(maker.inputs) > 1:
            return [value]
    return []


def device_function(function: Function, names: tuple[str, ...]) -> Callable[..., list[Array]]:
    """What to give `shard_map` on a mesh with the axes `names`, with `check_vma=False`."""
    repeats = _repeated_collectives(function)
    every_value = (*function.inputs, *(op.result for op in function.ops))
    wide = any(ITEMSIZE[spec_of(value).dtype] == 8 for value in every_value)

    def per_device(*arrays: Array) -> list[Array]:
        collectives = Collectives(names, function.devices)
        values = dict(zip(function.inputs, arrays, strict=True))
        with jax.enable_x64(True) if wide else nullcontext():
            for op, finished in with_last_uses(function):
                operands = [values[operand] for operand in op.inputs]
                if op in repeats:
                    # Or XLA would merge it with the first one, or start it just as early.
                    anchor = {value: values[value] for value in _latest_work(values, op)}
                    operands, held = lax.optimization_barrier((operands, [*anchor.values()]))
                    values.update(zip(anchor, held))
                values[op.result] = _apply(collectives, op.signature, operands)
                for value in finished:
                    del values[value]
        return [values[output] for output in function.outputs]

    return per_device
