"""Attention as people write it, drawn at random, in JAX or in PyTorch."""

import math
import random
from typing import NamedTuple

import numpy as np

from parcomp.dialects.nn.attention import Attention
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.ir.verifier import verify
from parcomp.passes.raising.raise_attention import RaiseAttentionPass

QUERIES, WIDTH = 11, 4
"""No other dim is a multiple of the lengths, so a tensor that has both shows by its size."""


class Spelling(NamedTuple):
    batch: int
    key_heads: int
    group: int
    keys: int
    product: str
    scale: str
    soft_cap: bool
    bias: str
    masks: tuple
    hiding: str
    fill: float
    softmax: str


MASKS = [
    "causal",
    "tril",
    "constant",
    "window",
    "distance",
    "keys",
    "outer",
    "product",
    "segments",
    "chunks",
    "positions",
]


def draw(seed):
    r = random.Random(seed)
    bias = r.choice(["none", "none", "none", "heads", "keys"])
    return Spelling(
        # With one example, the gradient of a bias for each head is that of the scores.
        batch=r.choice([2, 3] if bias == "heads" else [1, 2, 3]),
        key_heads=r.choice([1, 2]),
        group=r.choice([1, 1, 2, 3]),
        keys=r.choice([QUERIES, QUERIES, 13]),
        product=r.choice(["einsum", "matmul", "grouped", "merged", "keys first"]),
        scale=r.choice(["query", "key", "times", "divided", "late", "learned"]),
        soft_cap=r.random() < 0.25,
        bias=bias,
        masks=tuple(r.sample(MASKS, r.choice([0, 1, 1, 2, 2, 3]))),
        hiding=r.choice(["where", "where not", "each", "add", "blend"]),
        fill=r.choice([-math.inf, -1e9, -1e30, float(np.finfo(np.float32).min)]),
        softmax=r.choice(["library", "library", "plain", "shifted", "reciprocal", "log"]),
    )


def needs_a_square(s):
    """An added mask stays a bias if it may hide all keys of scores that are more than products."""
    is_added = s.hiding == "add" and math.isfinite(s.fill)
    return s.bias == "heads" or (is_added and (s.soft_cap or s.bias != "none"))


def inputs(s, seed):
    """The floats, and the integers that say which tokens are real and where they stand."""
    rng = np.random.default_rng(seed)
    heads = s.key_heads * s.group
    shapes = {
        "q": (s.batch, QUERIES, heads, WIDTH),
        "k": (s.batch, s.keys, s.key_heads, WIDTH),
        "v": (s.batch, s.keys, s.key_heads, WIDTH + 1),
        "bias": (heads, QUERIES, s.keys) if s.bias == "heads" else (s.batch, 1, 1, s.keys),
    }
    floats = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    floats["temperature"] = rng.uniform(1, 2, (heads, 1, 1)).astype(np.float32)
    ids = rng.integers(0, 3, (s.batch, s.keys), np.int32)
    if s.fill == -math.inf or s.softmax == "plain":
        # Rows that see no key would make all gradients NaN.
        ids = np.maximum(ids, 1)
    return floats, ids


def _mask(xp, kind, s, ids):
    rows, columns = xp.arange(QUERIES)[:, None], xp.arange(s.keys)[None, :]
    of_queries, of_keys = ids[:, None, :QUERIES, None], ids[:, None, None, :]
    match kind:
        case "causal":
            return rows + (s.keys - QUERIES) >= columns
        case "tril":
            return xp.tril(xp.ones((QUERIES, s.keys))) != 0
        case "constant":
            return xp.asarray(np.tri(QUERIES, s.keys, 1, bool))
        case "window":
            return (rows - columns < 3) & ~(columns > rows)
        case "distance":
            return xp.abs(rows - columns) <= 2
        case "keys":
            return of_keys > 0
        case "outer":
            return (of_queries != 0) & (of_keys != 0)
        case "product":
            return of_queries * of_keys != 0
        case "segments":
            return of_queries == of_keys
        case "chunks":
            return rows // 3 == columns // 3
    return of_queries >= of_keys


def _hidden(xp, s, scores, masks):
    fill = s.fill
    if s.hiding == "each":
        for mask in masks:
            scores = xp.where(mask, scores, fill)
        return scores
    mask = math.prod(masks[1:], start=masks[0])
    if s.hiding == "where":
        return xp.where(mask, scores, fill)
    if s.hiding == "add":
        return scores + xp.where(mask, 0.0, fill)
    if s.hiding == "blend" and math.isfinite(fill):
        return scores * (1.0 * mask) + fill * (1 - 1.0 * mask)
    return xp.where(~mask, fill, scores)


def _softmax(xp, nn, s, x):
    if s.softmax == "library":
        return nn.softmax(x, -1)
    if s.softmax == "log":
        return xp.exp(nn.log_softmax(x, -1))
    top = x.max(-1).values if xp.__name__ == "torch" else x.max(-1)
    e = xp.exp(x if s.softmax == "plain" else x - top[..., None])
    return e * (1 / e.sum(-1))[..., None] if s.softmax == "reciprocal" else e / e.sum(-1)[..., None]


def attention(xp, nn, s, q, k, v, bias, temperature, ids):
    """`xp` is `jax.numpy` or `torch`, and `nn` has its softmax."""
    heads, scale = s.key_heads * s.group, WIDTH**-0.5
    q, k = q * scale if s.scale == "query" else q, k * scale if s.scale == "key" else k
    if s.product != "grouped":
        repeat = getattr(xp, "repeat_interleave", None) or xp.repeat
        k, v = repeat(k, s.group, 2), repeat(v, s.group, 2)
    if s.product == "grouped":
        q = q.reshape(s.batch, QUERIES, s.key_heads, s.group, WIDTH)
        scores = xp.einsum("btkgd,bskd->bkgts", q, k)
    elif s.product == "einsum":
        scores = xp.einsum("bthd,bshd->bhts", q, k)
    else:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        if s.product == "merged":
            q, k, v = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v))
        scores = (k @ q.mT).mT if s.product == "keys first" else q @ k.mT
    scores = scores.reshape(s.batch, heads, QUERIES, s.keys)
    is_late = s.scale == "late" and s.fill < -1e9
    if s.scale in ("times", "divided", "late") and not is_late:
        scores = scores / (1 / scale) if s.scale == "divided" else scale * scores
    if s.scale == "learned":
        scores = scores / temperature if s.group > 1 else 0.5 * scores * temperature
    if s.soft_cap:
        scores = 1.5 * xp.tanh(scores / 1.5)
    if s.bias != "none":
        scores = scores + bias
    if s.masks:
        scores = _hidden(xp, s, scores, [_mask(xp, kind, s, ids) for kind in s.masks])
    weights = _softmax(xp, nn, s, scores * scale if is_late else scores)
    if s.product == "grouped":
        weights = weights.reshape(s.batch, s.key_heads, s.group, QUERIES, s.keys)
        return xp.einsum("bkgts,bskd->btkgd", weights, v).reshape(s.batch, QUERIES, heads, -1)
    if s.product == "einsum":
        return xp.einsum("bhts,bshd->bthd", weights, v)
    y = weights.reshape(*v.shape[:-2], QUERIES, s.keys) @ v
    return y.reshape(s.batch, heads, QUERIES, -1).swapaxes(1, 2)


def raised(module, **options):
    copy = cloned(module)
    RaiseAttentionPass(**options).transform(Function(copy))
    verify(copy)
    return copy


def attention_ops(module):
    return [op for op in Function(module).walk() if isinstance(op, Attention)]


def squares(module, queries, keys):
    """The results that hold each query with each key."""
    results = ((op, spec) for op in Function(module).walk() for spec in op.signature.specs)
    return [f"{op.label}: {spec}" for op, spec in results if spec.size % (queries * keys) == 0]
