"""Programs on Flax, optax and Equinox, in the form of those in `programs`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.jax.programs import W, X, normal

PROGRAMS = {}
KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(0, 32, (8, 8), np.int32)


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def filled(init, *args):
    """Random values in the shapes of `init(*args)`, which take far less time than the real ones."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(init, *args))
    values = (np.abs(normal(*x.shape, seed=n)) / 8 - 0.05 for n, x in enumerate(leaves))
    return tree.unflatten(np.asarray(value, x.dtype) for value, x in zip(values, leaves))


def linen_step(model, x, **kwargs):
    """One step of SGD on the mean square of the model's output, with whatever state it updates."""
    variables = filled(lambda: model.init({"params": KEY, "dropout": KEY}, x, **kwargs))
    params, optimizer = variables.pop("params"), optax.sgd(0.1, momentum=0.9)

    def step(state, rest, x, key):
        def loss(params):
            y, updated = model.apply(
                {"params": params, **rest}, x, rngs={"dropout": key}, mutable=list(rest), **kwargs
            )
            return jnp.mean(jnp.square(y.astype(jnp.float32))), updated

        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), rest, value

    return step, (TrainState.create(apply_fn=None, params=params, tx=optimizer), variables, x, KEY)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0])
        attention = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=False)
        x += attention(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.RMSNorm()(x)), approximate=False)), None


@program
def linen_scanned_transformer(mesh):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed, rngs = nn.Embed(32, 16), {"params": True, "dropout": True}
            stack = nn.scan(nn.remat(Block), {"params": 0}, split_rngs=rngs, length=3)
            return embed.attend(stack()(embed(tokens), None)[0])

    return linen_step(Model(), TOKENS)


@program
def linen_batch_norm(mesh):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(8, (3, 3))(x)))
            x = nn.ConvTranspose(4, (2, 2), (2, 2))(nn.max_pool(x, (2, 2), (2, 2)))
            return nn.GroupNorm(2)(x) * x

    return linen_step(Model(), normal(4, 8, 8, 3))


@program
def linen_lstm(mesh):
    cells = nn.RNN(nn.OptimizedLSTMCell(8)), nn.RNN(nn.GRUCell(8))
    lengths = np.array([6, 2, 3, 5], np.int32)
    return linen_step(nn.Bidirectional(*cells), normal(4, 6, 8), seq_lengths=lengths)


@program
def linen_spectral_norm(mesh):
    return linen_step(nn.SpectralNorm(nn.Dense(8)), X, update_stats=True)


@program
def linen_fp8(mesh):
    model = nn.Dense(16, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    gradient = jax.grad(lambda variables, x: jnp.sin(model.apply(variables, x)).sum())
    return gradient, (model.init(KEY, X), X)


@program
def linen_decoding(mesh):
    model = nn.MultiHeadDotProductAttention(4, decode=True)
    variables = filled(model.init, KEY, normal(8, 6, 16))

    def decode(params, cache, x, limit):
        def step(state):
            count, x, cache = state
            y, new = model.apply({"params": params, "cache": cache}, x, mutable="cache")
            return count + 1, x + y, new["cache"]

        return jax.lax.while_loop(lambda state: state[0] < limit, step, (0, x, cache))

    return decode, (variables["params"], variables["cache"], X[:, None], 4)


@program
def linen_logical_axes(mesh):
    rules = ("batch", "data"), ("hidden", "model")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.with_logical_constraint(nn.Dense(32)(x), ("batch", "hidden"), rules, mesh)
            return nn.Dense(16)(nn.silu(x))

    return linen_step(Model(), X)


@program
def linen_initialisers(mesh):
    dense = nn.Dense(16, kernel_init=nn.initializers.orthogonal())
    return nn.Sequential([dense, nn.Dense(8)]).init, (KEY, X)


@program
def nnx_step(mesh):
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(16, 32, rngs=rngs),
        nnx.BatchNorm(32, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
    )
    model = nnx.Sequential(*layers, nnx.gelu, nnx.Linear(32, 16, rngs=rngs))
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)))

    def step(state, x):
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    return step, (state, X)


@program
def nnx_module_as_argument(mesh):
    model = nnx.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0))
    return lambda model, x: model(x), (model, normal(4, 8, 16))


def optax_step(optimizer, steps=1):
    params = {"up": W, "down": normal(16, 8) / 4, "bias": normal(8)}

    def step(params, state, x):
        def loss(params):
            return optax.huber_loss(
                jnp.tanh(x @ params["up"]) @ params["down"] + params["bias"]
            ).mean()

        def update(carry, _):
            params, state = carry
            value, grads = jax.value_and_grad(loss)(params)
            extra = {"value": value, "grad": grads, "value_fn": loss}
            updates, state = optimizer.update(grads, state, params, **extra)
            return (optax.apply_updates(params, updates), state), value

        return jax.lax.scan(update, (params, state), length=steps)

    optimizer = optax.with_extra_args_support(optimizer)
    return step, (params, jax.jit(optimizer.init)(params), X)


@program
def optax_adamw_with_schedule(mesh):
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 10)
    adamw = optax.inject_hyperparams(optax.adamw)(schedule)
    return optax_step(optax.chain(optax.clip_by_global_norm(0.1), adamw), steps=3)


@program
def optax_adafactor(mesh):
    return optax_step(optax.adafactor(1e-2, min_dim_size_to_factor=8))


@program
def optax_accumulation(mesh):
    return optax_step(optax.apply_if_finite(optax.MultiSteps(optax.lamb(1e-2), 2), 3), steps=3)


@program
def optax_muon(mesh):
    return optax_step(optax.contrib.muon(1e-2))


@program
def optax_line_search(mesh):
    return optax_step(optax.lbfgs(memory_size=2))


@program
def optax_noisy_sgd(mesh):
    return optax_step(optax.chain(optax.noisy_sgd(0.1, key=0), optax.ema(0.9)))


@program
def optax_ctc_loss(mesh):
    def loss(w, x, labels):
        return optax.ctc_loss(x @ w, jnp.zeros((4, 8)), labels, jnp.zeros((4, 3))).mean()

    return jax.value_and_grad(loss), (W, normal(4, 8, 16), TOKENS[:4, :3] % 15 + 1)


@program
def equinox_mlp(mesh):
    params, static = eqx.partition(eqx.nn.MLP(16, 4, 32, 2, key=KEY), eqx.is_array)
    rows = NamedSharding(mesh, P("data"))

    def step(params, x):
        model, x = eqx.combine(params, static), eqx.filter_shard(x, rows)
        grads = eqx.filter_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        return eqx.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, grads))

    return step, (params, X)


@program
def equinox_attention(mesh):
    layers = eqx.nn.MultiheadAttention(4, 16, key=KEY), eqx.nn.RotaryPositionalEmbedding(16)
    params, static = eqx.partition(layers, eqx.is_array)

    def loss(params, x):
        attention, rotary = eqx.combine(params, static)
        return jax.vmap(lambda x: attention(rotary(x), rotary(x), x))(x).var()

    return jax.value_and_grad(loss), (params, normal(4, 8, 16))


@program
def equinox_runtime_check(mesh):
    def fn(x, w):
        return eqx.error_if(x @ w, jnp.isnan(x).any(), "the input has NaN") @ w

    return fn, (X, W)


@program
def equinox_checkpointed_while(mesh):
    def loss(w, x, limit):
        def step(state):
            return state[0] + 1, jnp.tanh(state[1] @ w)

        loop = eqx.internal.while_loop
        _, y = loop(lambda s: s[0] < limit, step, (0, x), max_steps=8, kind="checkpointed")
        return y.sum()

    return jax.value_and_grad(loss), (W, X, 5)
