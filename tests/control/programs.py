"""Programs with loops, calls and ops of several results, each beside its twin in JAX."""

import numpy as np

import parcomp
from parcomp.dialects.control import LoopBuilder, trip_index
from parcomp.dialects.nn.base import TensorOp
from parcomp.ir.builder import KINDS, register
from parcomp.sharding.rule import Rule, factors_of

ROWS, WIDTH, LAYERS, STEPS = 6, 8, 3, 2


class SquareAndSumOp(TensorOp):
    """The squares of a matrix, and its sums over the rows: only the second can be pending."""

    name = "nn.square_and_sum"

    @staticmethod
    def rule(x):
        rows, columns = factors_of(x)
        sums = ([columns], x.dtype)
        return Rule([[rows, columns]], [rows, columns], x.dtype, more_results=[sums])

    @staticmethod
    def evaluate(x):
        return x * x, x.sum(0)

    @staticmethod
    def vjp(b, grads, results, x):
        return [b.add(b.mul(b.mul(grads[0], x), 2), grads[1])]

    @staticmethod
    def decompose(b, x):
        return b.mul(x, x), b.reduce_sum(x, axes=(0,))


def with_op_of_two_results():
    register(SquareAndSumOp)
    yield
    del KINDS[SquareAndSumOp.name]


def _module(build):
    b = parcomp.Builder()
    shapes = (ROWS, WIDTH), (LAYERS, WIDTH, WIDTH), (WIDTH, WIDTH)
    x, stack, shared = (b.input(parcomp.Spec(shape, "f32")) for shape in shapes)
    arguments = [
        parcomp.Argument("x", "batch"),
        parcomp.Argument("stack", "parameter"),
        parcomp.Argument("shared", "parameter"),
    ]
    return parcomp.build(b, arguments, [build(b, x, stack, shared)])


def arrays():
    rng = np.random.default_rng(0)
    shapes = (ROWS, WIDTH), (LAYERS, WIDTH, WIDTH), (WIDTH, WIDTH)
    return [rng.standard_normal(shape, np.float32) / 3 for shape in shapes]


def layers(reverse=False):
    """A carry, a slice, an invariant, the index, a composite, a stack, and a dead carry."""

    def build(b, x, stack, shared):
        loop = LoopBuilder()
        inner, h, dead = loop.b, loop.carry(x), loop.carry(shared)
        h = inner.tanh(inner.matmul(h, loop.slice(stack), name="up"))
        h = inner.add(inner.matmul(h, loop.invariant(shared)), inner.to(trip_index(inner), "f32"))
        h = inner.layer_norm(inner.sin(h), axes=(1,))
        stacked = [inner.reduce_sum(inner.exp(h), axes=(0,))]
        op = loop.finish(b, [h, inner.neg(dead)], stacked, trips=LAYERS, reverse=reverse)
        final, _, sums = op.results
        ramp = b.iota(dim=0, shape=(LAYERS, WIDTH), dtype="f32")
        total = b.reduce_mean(b.mul(sums, ramp), axes=(0, 1))
        return b.add(b.reduce_sum(b.mul(final, x), axes=(0, 1)), total)

    def twin(jnp, x, stack, shared):
        h, total = x, 0
        for i in reversed(range(LAYERS)) if reverse else range(LAYERS):
            h = jnp.sin(jnp.tanh(h @ stack[i]) @ shared + i)
            h = (h - h.mean(1, keepdims=True)) / jnp.sqrt(h.var(1, keepdims=True) + 1e-5)
            total += jnp.exp(h).sum() * i / (LAYERS * WIDTH)
        return (h * x).sum() + total

    return _module(build), twin


def nested():
    """A loop in a loop, whose two carries swap places."""

    def build(b, x, stack, shared):
        outer, inner = LoopBuilder(), LoopBuilder()
        first, second = inner.carry(outer.carry(x)), inner.carry(outer.invariant(x))
        mixed = inner.b.matmul(first, inner.invariant(outer.slice(stack)))
        mixed = inner.b.tanh(inner.b.matmul(mixed, inner.invariant(outer.invariant(shared))))
        pair = inner.finish(outer.b, [second, mixed], [], trips=STEPS).results
        (h,) = outer.finish(b, [outer.b.sub(*pair)], [], trips=LAYERS).results
        return b.reduce_sum(b.mul(h, h), axes=(0, 1))

    def twin(jnp, x, stack, shared):
        h = x
        for weight in stack:
            first, second = h, x
            for _ in range(STEPS):
                first, second = second, jnp.tanh(first @ weight @ shared)
            h = first - second
        return (h * h).sum()

    return _module(build), twin


def two_results():
    def build(b, x, stack, shared):
        squares, sums = b.square_and_sum(b.matmul(x, shared))
        _, only_sums = b.square_and_sum(b.reduce_sum(stack, axes=(0,)))
        return b.reduce_sum(b.mul(b.mul(squares, sums), only_sums), axes=(0, 1))

    def twin(jnp, x, stack, shared):
        h = x @ shared
        return (h * h * h.sum(0) * stack.sum((0, 1))).sum()

    return _module(build), twin


def calls():
    matrix, square = f"tensor<{ROWS}x{WIDTH}xf32>", f"tensor<{WIDTH}x{WIDTH}xf32>"
    stack, scalar = f"tensor<{LAYERS}x{WIDTH}x{WIDTH}xf32>", "tensor<f32>"
    layer = f"({matrix}, {square}) -> ({matrix}, {scalar})"
    text = f"""
    func.func private @layer(%h: {matrix}, %w: {square}) -> ({matrix}, {scalar}) {{
      %fc = nn.matmul %h, %w : ({matrix}, {square}) -> {matrix}
      %0 = nn.tanh %fc : ({matrix}) -> {matrix}
      %1 = nn.reduce_mean %fc axes [0, 1] : ({matrix}) -> {scalar}
      func.return %0, %1 : {matrix}, {scalar}
    }}
    func.func @main(%x: {matrix} {{nn.role = "batch"}}, %stack: {stack} {{nn.role = "parameter"}},
                    %shared: {square} {{nn.role = "parameter"}}) -> {scalar} {{
      %deep = control.scan %x, %stack trips {LAYERS} carries 1 slices 1
          : ({matrix}, {stack}) -> {matrix} {{
      ^body(%h: {matrix}, %w: {square}):
        %each:2 = func.call @layer(%h, %w) : {layer}
        control.yield %each#0 : {matrix}
      }}
      %last, %loss = func.call @layer(%deep, %shared) : {layer}
      func.return %loss : {scalar}
    }}
    """

    def twin(jnp, x, stack, shared):
        for weight in stack:
            x = jnp.tanh(x @ weight)
        return (x @ shared).mean()

    return parcomp.parse(text), twin


PROGRAMS = {
    "layers": layers,
    "reversed": lambda: layers(reverse=True),
    "nested": nested,
    "two results": two_results,
    "calls": calls,
}
