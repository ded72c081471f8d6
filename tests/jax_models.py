"""Small JAX training steps. Each model gives a loss function, its parameters and a batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY, EXPERTS = 8, 8, 16, 4, 24, 4


def _normal(rng, *shape):
    fan_in = np.prod(shape[:-1]) if len(shape) > 1 else 16
    return (rng.normal(size=shape) / np.sqrt(fan_in)).astype(np.float32)


def _labels(rng, classes, *shape):
    return rng.integers(0, classes, shape, dtype=np.int32)


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def mlp(rng):
    def loss(params, x, y):
        for w, b in params[:-1]:
            x = jax.nn.relu(x @ w + b)
        w, b = params[-1]
        return jnp.mean((x @ w + b - y) ** 2)

    params = [(_normal(rng, m, n), _normal(rng, n)) for m, n in ((12, 24), (24, 24), (24, 4))]
    return loss, params, (_normal(rng, BATCH, 12), _normal(rng, BATCH, 4))


def convnet(rng):
    def conv(x, w, stride=1, groups=1):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, w, (stride, stride), "SAME", dimension_numbers=numbers, feature_group_count=groups
        )

    def loss(params, images, labels):
        x = conv(images, params["stem"])
        x = (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) + params["shift"]
        x = lax.reduce_window(jnp.tanh(x), -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        x = x + jax.nn.silu(conv(x, params["depthwise"], groups=8))
        logits = conv(x, params["down"], stride=2).mean((1, 2)) @ params["head"]
        return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()

    params = {
        "stem": _normal(rng, 3, 3, 3, 8),
        "shift": _normal(rng, 8),
        "depthwise": _normal(rng, 3, 3, 1, 8),
        "down": _normal(rng, 3, 3, 8, 12),
        "head": _normal(rng, 12, 6),
    }
    return loss, params, (_normal(rng, BATCH, 8, 8, 3), _labels(rng, 6, BATCH))


def _norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * (1 + scale)


def _attention(block, x):
    fused = _norm(x, block["norm"]) @ block["qkv"]
    q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(fused, 3, -1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
    return x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ block["out"]


def _block(block, x):
    x = _attention(block, x)
    return x + jax.nn.gelu(x @ block["up"]) @ block["down"]


def _block_params(rng):
    return {
        "norm": _normal(rng, WIDTH),
        "qkv": _normal(rng, WIDTH, 3 * WIDTH),
        "out": _normal(rng, WIDTH, WIDTH),
        "up": _normal(rng, WIDTH, 2 * WIDTH),
        "down": _normal(rng, 2 * WIDTH, WIDTH),
    }


def _language_model(rng, blocks, body):
    """The embedding is tied to the output projection."""

    def loss(params, tokens, targets, *rest):
        x = body(params["blocks"], params["embedding"][tokens] + params["position"], *rest)
        return _cross_entropy(x @ params["embedding"].T, targets)

    embedding, position = _normal(rng, VOCABULARY, WIDTH), _normal(rng, LENGTH, WIDTH)
    params = {"embedding": embedding, "position": position, "blocks": blocks}
    return loss, params, tuple(_labels(rng, VOCABULARY, BATCH, LENGTH) for _ in range(2))


def gpt(rng):
    def body(blocks, x):
        for block in blocks:
            x = _block(block, x)
        return x

    return _language_model(rng, [_block_params(rng) for _ in range(2)], body)


def scan(rng):
    def body(stacked, x):
        return lax.scan(lambda x, block: (_block(block, x), None), x, stacked)[0]

    blocks = [_block_params(rng) for _ in range(3)]
    return _language_model(rng, jax.tree.map(lambda *xs: np.stack(xs), *blocks), body)


def dropout(rng):
    def body(block, x, key):
        x = jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x / 0.75, 0)
        return jax.checkpoint(_block)(block, x)

    loss, params, batch = _language_model(rng, _block_params(rng), body)
    return loss, params, (*batch, np.array([7, 11], np.uint32))


def moe(rng):
    def body(block, x):
        x = _attention(block, x)
        gates, chosen = lax.top_k(jax.nn.softmax(x @ block["router"]), 2)
        routed = jax.nn.one_hot(chosen, EXPERTS)
        slots = jax.nn.one_hot(jnp.cumsum(routed.sum(2), 1).astype(int) - 1, LENGTH // 2)
        inputs = jnp.einsum("bske,bsec,bsd->ebcd", routed, slots, x)
        hidden = jax.nn.gelu(jnp.einsum("ebcd,edf->ebcf", inputs, block["up"]))
        outputs = jnp.einsum("ebcf,efd->ebcd", hidden, block["down"])
        return x + jnp.einsum("bsk,bske,bsec,ebcd->bsd", gates, routed, slots, outputs)

    block = _block_params(rng) | {
        "router": _normal(rng, WIDTH, EXPERTS),
        "up": _normal(rng, EXPERTS, WIDTH, WIDTH),
        "down": _normal(rng, EXPERTS, WIDTH, WIDTH),
    }
    return _language_model(rng, block, body)


MODELS = {model.__name__: model for model in (mlp, convnet, gpt, scan, dropout, moe)}


def training_step(name, seed=0):
    """`step(params, velocity, *batch) -> (params, velocity, loss)`, and arguments for it."""
    rng = np.random.default_rng(seed)
    loss, params, batch = MODELS[name](rng)

    def step(params, velocity, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
        return jax.tree.map(lambda p, v: p - 0.1 * v, params, velocity), velocity, value

    velocity = jax.tree.map(lambda p: _normal(rng, *p.shape) / 100, params)
    return step, (params, velocity, *batch)


def stablehlo(name):
    """The text of a training step whose state is donated, and its flat arguments."""
    step, args = training_step(name)
    return jax.jit(step, donate_argnums=(0, 1)).lower(*args).as_text(), jax.tree.leaves(args)
