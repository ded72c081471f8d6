"""The models for which the stored plans were made. Like the samples, they never change."""

import numpy as np

from parcomp import nn

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 8, 6, 16, 4, 12


class Block(nn.Layer):
    """Has each op whose gradient or decomposition a stored plan may name."""

    def __init__(self):
        self.tokens, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Dense(WIDTH, WIDTH) for _ in range(3))
        self.up, self.down = nn.Dense(WIDTH, 2 * WIDTH), nn.Dense(2 * WIDTH, WIDTH)
        self.bias = nn.Parameter((1, HEADS, LENGTH, LENGTH), "normal")
        self.drop, self.head = nn.Dropout(0.25), nn.Dense(WIDTH, VOCABULARY)

    def forward(self, tokens, labels):
        x = self.tokens(tokens)
        normed = self.norm(x)
        q, k, v = (
            layer(normed).reshape(BATCH, LENGTH, HEADS, -1).transpose(0, 2, 1, 3)
            for layer in (self.query, self.key, self.value)
        )
        mixed = nn.attention(q, k, v, scale=0.5, causal=True)
        mixed = mixed + nn.attention(q, k, v, self.bias, scale=0.5)
        x = x + mixed.transpose(0, 2, 1, 3).reshape(BATCH, LENGTH, WIDTH)
        hidden = self.up(nn.rms_norm(x, axes=(2,)))
        hidden = nn.gelu(hidden) + nn.gelu(hidden, approximate=True) * nn.sigmoid(hidden)
        x = x + self.drop(self.down(nn.relu(hidden)))
        x = x * nn.softmax(nn.tanh(x), dim=2)
        return nn.cross_entropy(self.head(x).reshape(-1, VOCABULARY), labels.reshape(-1))


def traced_block():
    tokens = nn.Batch((BATCH, LENGTH), "i32")
    return nn.trace(Block(), tokens, tokens)


def jax_step(scanned):
    """An SGD step over three checkpointed layers, and its arguments."""
    import jax
    import jax.numpy as jnp

    @jax.checkpoint
    def layer(x, weights):
        return x + jnp.tanh(x @ weights["up"]) @ weights["down"], None

    def loss(params, x):
        if scanned:
            return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)
        for i in range(3):
            x, _ = layer(x, {name: stacked[i] for name, stacked in params.items()})
        return jnp.mean(x**2)

    def step(params, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value

    rng = np.random.default_rng(0)
    shapes = {"up": (3, WIDTH, 2 * WIDTH), "down": (3, 2 * WIDTH, WIDTH)}
    params = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    return step, (params, rng.standard_normal((BATCH, WIDTH), np.float32))


def torch_model():
    """A checkpointed encoder layer that returns its loss, and its input."""
    import torch
    from torch.nn import functional
    from torch.utils.checkpoint import checkpoint

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.rms = torch.nn.LayerNorm(WIDTH), torch.nn.RMSNorm(WIDTH)
            self.qkv, self.out = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)

        def mlp(self, x):
            return functional.silu(self.out(functional.gelu(self.rms(x))))

        def forward(self, x):
            heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + mixed.transpose(1, 2).flatten(2)
            x = x + checkpoint(self.mlp, x, use_reentrant=False)
            return -functional.log_softmax(x.relu(), -1)[..., 0].mean()

    torch.manual_seed(0)
    return Encoder(), torch.randn(BATCH, LENGTH, WIDTH)


def adam_step():
    """An Adam step with dropout, its first state, and a batch. The state has four dtypes."""
    import jax
    import jax.numpy as jnp

    def loss(params, key, x):
        hidden = jnp.tanh(x @ params["up"]) * jax.random.bernoulli(key, 0.75, (len(x), 8))
        return jnp.mean((hidden @ params["down"] - x) ** 2)

    def step(state, x):
        key, used = jax.random.split(state["key"])
        grads = jax.grad(loss)(state["params"], used, x)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["mean"], grads)
        square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, state["square"], grads)
        params = jax.tree.map(
            lambda p, m, s: p - 0.01 * m / (jnp.sqrt(s) + 1e-3), state["params"], mean, square
        )
        counters = {"key": key, "count": state["count"] + 1}
        narrow = jnp.round(4 * params["up"]).astype(jnp.bfloat16)
        return {"params": params, "mean": mean, "square": square, "narrow": narrow} | counters

    rng = np.random.default_rng(0)
    up, down, x = (rng.standard_normal(shape, np.float32) for shape in [(4, 8), (8, 4), (6, 4)])
    params = {"up": up, "down": down}
    zeros = jax.tree.map(np.zeros_like, params)
    state = {"params": params, "mean": zeros, "square": zeros, "narrow": up.astype(jnp.bfloat16)}
    return step, state | {"key": jax.random.key(3), "count": np.int32(0)}, x


def ragged_step():
    """The gradients of sorted tokens through `ragged_dot`, and the arguments."""
    import jax
    import jax.numpy as jnp

    def loss(w, x):
        ids = x[:, :3].argmax(1)
        order = jnp.argsort(ids)
        y = jax.lax.ragged_dot(x[order], w, jnp.bincount(ids, length=3))
        return jnp.mean(jnp.tanh(y[jnp.argsort(order)]) * x)

    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal(shape, np.float32) for shape in [(3, 4, 4), (BATCH, 4)])
    return jax.value_and_grad(loss), (w, x)


def mixtral_block():
    """An expert layer of transformers that returns a loss, and its input."""
    import torch
    from transformers.models.mixtral import MixtralConfig, modeling_mixtral

    config = MixtralConfig(hidden_size=8, intermediate_size=8, num_local_experts=4)
    config._experts_implementation = "grouped_mm"
    block = modeling_mixtral.MixtralSparseMoeBlock(config)
    block.register_forward_hook(lambda module, inputs, y: y.float().square().mean())
    torch.manual_seed(0)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return block.bfloat16(), torch.randn(BATCH, 2, 8).bfloat16()
