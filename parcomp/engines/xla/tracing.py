"""Turns a lowered module into the JAX function that one device runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from parcomp.dialects.control import IndexOp, ScanOp
from parcomp.dialects.custom import CustomOp
from parcomp.dialects.dist import (
    REDUCING_COLLECTIVES,
    BarrierOp,
    DistOp,
    WaitOp,
    is_async,
    is_collective,
)
from parcomp.dialects.nn.activations import GeluGradientOp
from parcomp.dialects.nn.attention import Attention
from parcomp.dialects.nn.normalization import NormGradient
from parcomp.dialects.xla import BARRIER, OWN_PRECISION, PRECISION, AnnotationOp, OpaqueOp
from parcomp.engines.interpreter import with_last_uses
from parcomp.engines.xla.attention import attention
from parcomp.engines.xla.collectives import Collectives
from parcomp.engines.xla.opaque import run_annotation, run_kernel, run_opaque
from parcomp.engines.xla.ops import KERNELS, cast, zeros
from parcomp.engines.xla.verbatim import Callback
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.function import Function
from parcomp.ir.op import Body, Op, Signature
from parcomp.ir.template import replay_decomposed
from parcomp.passes.lowering.schedule import with_schedule
from parcomp.sharding.spec import ITEMSIZE


def _redoes_forward_steps(op: Op) -> bool:
    """Whether it is a gradient op that starts like its forward op."""
    if isinstance(op, Attention):
        return op.query_slot > 0
    return isinstance(op, GeluGradientOp | NormGradient)


def _is_narrow_product(op: Op) -> bool:
    """XLA's CPU backend begins such an op by widening its operands to f32."""
    is_product = op.declared_by == "rule" and op.signature.rule.flops > 0
    return is_product and op.signature.operands[0].dtype in ("f16", "bf16")


def _guards_collective(barrier: Op) -> bool:
    return isinstance(barrier.next_op, Op) and is_collective(barrier.next_op)


def _is_reducing(value: Value) -> bool:
    """Whether it is the result of a reduction that has yet to be awaited."""
    return isinstance(value.owner, REDUCING_COLLECTIVES) and is_async(value.owner)


def _apply(collectives: Collectives, signature: Signature, operands: Sequence[Array]) -> Any:
    """The op's result, or a tuple if it has several."""
    name, spec = signature.kind.name, signature.spec
    if len(signature.specs) == 1 and not spec.size:
        return zeros(spec)
    if issubclass(signature.kind, CustomOp) and (made := run_kernel(signature, operands)):
        return tuple(made) if len(made) > 1 else made[0]
    if name in KERNELS:
        return cast(KERNELS[name](spec, *operands, **signature.attrs), spec.dtype)
    if issubclass(signature.kind, DistOp):
        if (method := getattr(collectives, name.removeprefix("dist."), None)) is None:
            raise ParcompError(f"XLA cannot run {name}; run the pass insert-collectives first")
        return method(*operands, **signature.attrs)
    return replay_decomposed(signature, operands, partial(_apply, collectives))


def _pass_barrier(held_back: list[Value], values: dict[Value, Array]) -> None:
    """Each operand of a user's barrier is an op of its own, so that it may have its own layout.
    They pass one barrier again when the first of them is needed."""
    if live := [value for value in held_back if value in values]:
        values.update(zip(live, lax.optimization_barrier([values[value] for value in live])))
    held_back.clear()


class _Tracer:
    def __init__(
        self,
        names: tuple[str, ...],
        devices: int,
        platform: str | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self.names, self.devices, self.platform, self.callbacks = (
            names,
            devices,
            platform,
            callbacks,
        )

    def run(self, body: Body, arrays: Sequence[Array], trip: Any = None) -> list[Array]:
        # It caches the rank, which belongs to the trace of one body.
        collectives = Collectives(self.names, self.devices)
        values = dict(zip(body.inputs, arrays, strict=True))
        held_back: list[Value] = []
        for op, finished in with_last_uses(body):
            if held_back and not set(held_back).isdisjoint(op.inputs):
                _pass_barrier(held_back, values)
            operands = [values[operand] for operand in op.inputs]
            if _redoes_forward_steps(op) or (self.platform == "cpu" and _is_narrow_product(op)):
                # XLA would share those steps with another op, and keep their results in between.
                operands = lax.optimization_barrier(operands)
            results: Sequence[Array]
            if isinstance(op, ScanOp):
                results = self._while(op, operands) if op.conditional else self._scan(op, operands)
            elif isinstance(op, AnnotationOp) and op.signature.attrs["what"] == BARRIER:
                results = operands
                held_back.append(op.result)
            elif isinstance(op, IndexOp):
                results = [trip]
            elif isinstance(op, BarrierOp):
                # XLA would put off a gradient whose reduction is under way, and keep its operands.
                tied = [] if _guards_collective(op) else [x for x in values if _is_reducing(x)]
                results, sums = lax.optimization_barrier((operands, [values[x] for x in tied]))
                values.update(zip(tied, sums))
            elif isinstance(op, WaitOp):
                results = operands  # XLA splits a collective into a start and an end by itself.
            else:
                scope = op.attribute("named_scope")
                with jax.named_scope(scope) if scope else nullcontext():
                    results = self._computed(collectives, op, operands)
            values.update(zip(op.results, results))
            for value in finished:
                del values[value]
        _pass_barrier(held_back, values)
        return [values[output] for output in body.outputs]

    def _computed(self, collectives: Collectives, op: Op, operands: list[Array]) -> Sequence[Array]:
        if isinstance(op, OpaqueOp):
            return run_opaque(collectives, self.callbacks, op.signature, operands)
        precision = op.attribute(OWN_PRECISION, "")
        if isinstance(op, Attention) and all(x.size for x in operands):
            made = attention(op.signature, operands, self.platform, precision)
            return op.signature.results_of(made)
        if isinstance(op, AnnotationOp):
            return [run_annotation(op.signature, *operands)]
        # A step of a decomposed attention has both its words, and takes the module's precision.
        is_own = len(precision.split()) == 1
        with jax.default_matmul_precision(precision) if is_own else nullcontext():
            return op.signature.results_of(_apply(collectives, op.signature, operands))

    def _while(self, loop: ScanOp, operands: Sequence[Array]) -> list[Array]:
        carried, _, invariant = loop.roles(operands)

        def one_trip(carry: list[Array]) -> list[Array]:
            return self.run(loop.body, [*carry, *invariant])

        return lax.while_loop(lambda carry: carry[0], one_trip, list(carried))

    def _scan(self, loop: ScanOp, operands: Sequence[Array]) -> list[Array]:
        carried, sliced, invariant = loop.roles(operands)

        def one_trip(carry: list[Array], elements: list[Array]) -> tuple[list[Array], list[Array]]:
            trip, *rows = elements
            yielded = self.run(loop.body, [*carry, *rows, *invariant], trip)
            return yielded[: loop.carries], yielded[loop.carries :]

        stacks = [lax.iota(np.int32, loop.trips), *sliced]
        final, stacked = lax.scan(one_trip, list(carried), stacks, reverse=loop.reverse)
        return [*final, *stacked]


def device_function(
    function: Function,
    names: tuple[str, ...],
    platform: str | None,
    callbacks: Sequence[Callback] = (),
) -> Callable[..., list[Array]]:
    """What to give `shard_map` on a mesh with the axes `names`, with `check_vma=False`.

    Without a `platform`, the function runs on any.
    """
    function = with_schedule(function.module)
    specs = [*map(spec_of, function.inputs)]
    specs += [spec for op in function.walk() for spec in op.signature.specs]
    wide = any(ITEMSIZE[spec.dtype] == 8 for spec in specs)
    precision = function.setting(PRECISION)

    def per_device(*arrays: Array) -> list[Array]:
        with (
            jax.enable_x64(True) if wide else nullcontext(),
            jax.default_matmul_precision(precision) if precision else nullcontext(),
            # The caller's strictness is about its own code, which has been traced by now.
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return _Tracer(names, function.devices, platform, callbacks).run(function, arrays)

    return per_device
