"""Attention over long sequences, in a loop over blocks of queries.

Plans count no memory for the scores, and XLA would store them whole. A block has about as many
scores as all queries have elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from parcomp.dialects.nn.attention import Form
from parcomp.engines.xla.ops import reduced, widened
from parcomp.ir.op import Signature

_FEWEST_ROWS = 16
"""Products of fewer rows waste most of a matrix unit."""
_FEWEST_BLOCKS = 4
"""With fewer, the whole scores are small enough, and a loop would only take time to compile."""

Arrays = Sequence[Array]
Rows = Callable[[Array], Array]
"""Cuts one block out of an array whose second last dim counts the queries."""


def _block_rows(query: Any, key: Any) -> int:
    queries, width = query.shape[-2:]
    return max(_FEWEST_ROWS, queries * width // key.shape[-2])


def _over_blocks(
    block: Callable[[Rows, Array], tuple[Arrays, Arrays]],
    rows: int,
    filled: Arrays,
    summed: Arrays = (),
) -> list[Array]:
    """`block(cut, positions)` gives its rows of each of `filled`, and a term for each sum."""
    queries, dim = filled[0].shape[-2], filled[0].ndim - 2

    def add_block(start: Any, size: int, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, size, dim, allow_negative_indices=False)

        def put(x: Array, part: Array) -> Array:
            part = part.astype(x.dtype)
            return lax.dynamic_update_slice_in_dim(
                x, part, start, dim, allow_negative_indices=False
            )

        parts, terms = block(cut, start + jnp.arange(size))
        return list(map(put, state[0], parts)), list(map(lax.add, state[1], terms))

    blocks, rest = divmod(queries, rows)
    state: tuple[Arrays, Arrays] = list(filled), list(summed)
    state = lax.fori_loop(0, blocks, lambda i, state: add_block(i * rows, rows, state), state)
    if rest:
        state = add_block(blocks * rows, rest, state)
    return [*state[0], *state[1]]


def _scores(
    cut: Rows,
    positions: Array,
    q: Array,
    k: Array,
    bias: Arrays,
    scale: float,
    causal: bool,
    **_: Any,
) -> Array:
    scores = widened(cut(q)) @ widened(k).mT * scale
    for x in bias:
        scores += widened(x if x.shape[-2] == 1 else cut(x))
    if causal:
        return jnp.where(jnp.arange(k.shape[-2]) <= positions[:, None], scores, -jnp.inf)
    return scores


def _forward(q: Array, k: Array, v: Array, *bias: Array, **attrs: Any) -> tuple[Array, Array]:
    def block(cut: Rows, positions: Array) -> tuple[Arrays, Arrays]:
        scores = _scores(cut, positions, q, k, bias, **attrs)
        top = reduced(scores, "max", (scores.ndim - 1,))[..., None]
        blind = top == -jnp.inf
        weights = jnp.exp(scores - jnp.where(blind, 0, top))
        total = jnp.where(blind, 1, weights.sum(-1, keepdims=True))
        return [(weights / total) @ widened(v), top + jnp.log(total)], []

    y = jnp.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    log_sum = widened(jnp.zeros((*q.shape[:-1], 1), q.dtype))
    y, log_sum = _over_blocks(block, _block_rows(q, k), [y, log_sum])
    return y, log_sum[..., 0]


def _backward(
    g: Array, y: Array, log_sum: Array, q: Array, k: Array, v: Array, *bias: Array, **attrs: Any
) -> tuple[Array, ...]:
    shift = jnp.where(log_sum == -jnp.inf, 0, log_sum)[..., None]

    def block(cut: Rows, positions: Array) -> tuple[Arrays, Arrays]:
        weights = jnp.exp(_scores(cut, positions, q, k, bias, **attrs) - cut(shift))
        seed = widened(cut(g))
        level = (seed * widened(cut(y))).sum(-1, keepdims=True)
        d_products = weights * (seed @ widened(v).mT - level) * attrs["scale"]
        return [d_products @ widened(k)], [d_products.mT @ widened(cut(q)), weights.mT @ seed]

    sums = [widened(jnp.zeros_like(x)) for x in (k, v)]
    grads = _over_blocks(block, _block_rows(q, k), [jnp.zeros_like(q)], sums)
    return tuple(grad.astype(q.dtype) for grad in grads)


def _result(*operands: Array, **attrs: Any) -> Array:
    return _forward(*operands, **attrs)[0]


def _one_gradient(g: Array, *operands: Array, of: str, **attrs: Any) -> Array:
    grads = _backward(g, *_forward(*operands, **attrs), *operands, **attrs)
    return grads[("query", "key", "value").index(of)]


_KERNELS: dict[str, tuple[Callable[..., Any], int]] = {
    "nn.attention": (_result, 0),
    "nn.attention_forward": (_forward, 0),
    "nn.attention_backward": (_backward, 3),
    "nn.attention_gradient": (_one_gradient, 1),
}
"""Each with the position of the query among its operands. The key follows it."""


def blockwise_kernel(signature: Signature) -> Callable[..., Any] | None:
    """What computes the op from its operands and attributes, if it is a long attention."""
    if signature.kind.name not in _KERNELS or not all(spec.size for spec in signature.operands):
        return None
    kernel, slot = _KERNELS[signature.kind.name]
    query, key = signature.operands[slot : slot + 2]
    form = Form.of(signature.attrs)
    if form != Form(form.scale, form.causal) or query.shape[:-2] != key.shape[:-2]:
        return None
    return kernel if query.shape[-2] >= _FEWEST_BLOCKS * _block_rows(query, key) else None
