"""Programs in plain JAX that `parallelize` must run as `jax.jit` does.

Each takes a mesh of 2 x 2 devices, and gives a function and its arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify
from jax.experimental import pallas as pl
from jax.experimental.compute_on import compute_on
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def positive_definite(*shape):
    a = normal(*shape)
    return a @ a.mT + shape[-1] * np.eye(shape[-1], dtype=np.float32)


X, W = normal(8, 16), normal(16, 16) / 4


@program
def cholesky_solve(mesh):
    def loss(a, b):
        return (jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), b) ** 2).sum()

    return jax.value_and_grad(loss), (positive_definite(8, 6, 6), normal(8, 6, 2))


@program
def decompositions(mesh):
    def fn(a):
        q, r = jnp.linalg.qr(a)
        values = jnp.linalg.svd(a, compute_uv=False), jnp.linalg.eigvalsh(a)
        return q @ r, values, jnp.linalg.slogdet(a), jnp.linalg.inv(a)

    return fn, (positive_definite(4, 5, 5),)


@program
def matrix_exponential(mesh):
    return jax.scipy.linalg.expm, (W[:6, :6],)


@program
def conjugate_gradients(mesh):
    def fn(a, b):
        return jax.scipy.sparse.linalg.cg(lambda v: a @ v, b, tol=1e-7)[0]

    return fn, (positive_definite(16, 16), normal(16))


@program
def convolution_by_fft(mesh):
    def loss(kernel, x):
        spectrum = jnp.fft.rfft(x, 32) * jnp.fft.rfft(kernel, 32)
        return jnp.tanh(jnp.fft.irfft(spectrum)[..., :16]).mean()

    return jax.value_and_grad(loss), (normal(4, 16), normal(8, 4, 16))


@program
def complex_rotary_embedding(mesh):
    def fn(x, w):
        turns = jnp.exp(1j * jnp.outer(jnp.arange(8), 0.5 ** jnp.arange(8)))
        pairs = (x @ w).reshape(8, 8, 2)
        turned = lax.complex(pairs[..., 0], pairs[..., 1]) * turns
        return jnp.stack([turned.real, turned.imag], -1).reshape(8, 16)

    return fn, (X, W)


@program
def complex_recurrence(mesh):
    def fn(decay, b, xs):
        def step(h, x):
            h = decay * h + x @ b
            return h, jnp.abs(h)

        last, sizes = lax.scan(step, jnp.full((8, 16), 1 - 2j), xs)
        return last.T, sizes, last.sum(0) / jnp.array([1j, 2, 3, 4 + 1j] * 4)

    return fn, ((0.5 * np.exp(1j * W[0])).astype("complex64"), W + 1j * W.T, normal(5, 8, 16))


@program
def eight_bit_floats(mesh):
    def fn(x, w):
        narrow = x.astype(jnp.float8_e4m3fn)
        padded = jnp.pad(narrow.T, 2, constant_values=1.5).astype(jnp.float8_e5m2)
        return jnp.dot(narrow, w, preferred_element_type=jnp.float32), padded

    return fn, (X, W.astype(jnp.float8_e4m3fn))


@program
def four_bit_weights(mesh):
    def fn(x, w):
        return x @ w.T.astype(jnp.float32), jnp.clip(x, -7, 7).astype(jnp.int4)

    return fn, (X, (W * 8).clip(-8, 7).astype(jnp.int4))


@program
def special_functions(mesh):
    def fn(x):
        x, special = jnp.abs(x) + 0.5, jax.scipy.special
        return special.gammaln(x), special.digamma(x), special.gammainc(x, 2.0), special.i1e(x)

    return fn, (X,)


@program
def other_generators(mesh):
    def fn(key, x):
        key, used = jax.random.split(key)
        return key, x * jax.random.bernoulli(used, 0.5, x.shape)

    return fn, (jax.random.key(1, impl="rbg"), X)


@program
def rejection_sampling(mesh):
    def fn(key, rates):
        return jax.random.poisson(key, rates), jax.random.gamma(key, rates)

    return fn, (jax.random.key(2), np.abs(X[:, :4]) * 5 + 1)


@program
def decoding_with_a_cache(mesh):
    def decode(table, w, prompt):
        def step(state):
            at, tokens, cache, done = state
            query = jnp.tanh(table[tokens[:, at]] @ w)
            cache = lax.dynamic_update_slice(cache, query[:, None], (0, at, 0))
            scores = jnp.where(jnp.arange(12) <= at, jnp.einsum("bd,btd->bt", query, cache), -1e9)
            mixed = jnp.einsum("bt,btd->bd", jax.nn.softmax(scores), cache)
            token = jnp.where(done, 0, jnp.argmax(mixed @ table.T, -1))
            return at + 1, tokens.at[:, at + 1].set(token), cache, done | (token % 3 == 0)

        tokens = jnp.zeros((8, 12), int).at[:, 0].set(prompt)
        start = 0, tokens, jnp.zeros((8, 12, 16)), jnp.zeros(8, bool)
        return lax.while_loop(lambda s: (s[0] < 11) & ~s[3].all(), step, start)[:3]

    return decode, (normal(32, 16), W, np.arange(8, dtype=np.int32) * 3)


@program
def loops_with_counts_from_data(mesh):
    def fn(x, w, counts):
        def repeated(x, n):
            return lax.fori_loop(0, n, lambda i, x: jnp.tanh(x @ w) + i, x), None

        return lax.scan(repeated, x, counts)[0], jax.vmap(repeated)(x[:3], counts)[0]

    return fn, (X, W, np.array([2, 0, 3], np.int32))


@program
def endless_loop_in_a_branch_not_taken(mesh):
    def fn(x):
        def grown(x):
            return lax.while_loop(lambda x: x.max() < 100, lambda x: x * 2, x)

        return [lax.cond(y.max() > 0, grown, jnp.negative, y) for y in (x, -jnp.abs(x))]

    return fn, (X,)


@program
def own_combiners(mesh):
    def fn(x, at):
        mixed = lax.reduce_window(x, 0.0, lambda a, b: jnp.maximum(a, b), (1, 3), (1, 1), "SAME")
        return x.at[at].apply(jnp.sin), mixed, jnp.sort(x + 1j * x[::-1])

    return fn, (X, np.array([1, 1, 5], np.int32))


@program
def pure_callbacks(mesh):
    def fn(x, w):
        y = x @ w
        return jax.pure_callback(lambda y: np.sort(y, 0), jax.typeof(y), y) @ w

    return fn, (X, W)


@program
def checked_errors(mesh):
    def fn(x):
        checkify.check(x.sum() < 0, "the sum is {}", x.sum())
        return jnp.log(x[0])

    def checked(x):
        error, y = checkify.checkify(fn, checkify.all_checks)(x)
        return [leaf for leaf in jax.tree.leaves(error) if leaf.dtype != "int32"], y

    return checked, (np.abs(X),)


@program
def own_shard_map(mesh):
    def product(x, w):
        y = lax.psum(x @ w, "model") + lax.axis_index("data")
        return lax.ppermute(y, "data", [(0, 1), (1, 0)])

    specs = P("data", "model"), P("model")
    mapped = jax.shard_map(product, mesh=mesh, in_specs=specs, out_specs=P("data"))
    return jax.value_and_grad(lambda w, x: jnp.sin(mapped(x @ w, w)).sum()), (W, X)


@program
def partly_manual_shard_map(mesh):
    def centred(x):
        return x - lax.pmean(jnp.linalg.norm(x), "data")

    rows = P("data")
    mapped = jax.shard_map(centred, mesh=mesh, in_specs=rows, out_specs=rows, axis_names={"data"})
    return lambda x, w: lax.scan(lambda x, _: (mapped(x @ w), None), x, length=3)[0], (X, W)


@program
def nested_shard_maps(mesh):
    """The `axis_index` of a partly manual one is another one inside it."""

    def inner(x):
        return x * lax.axis_index("model"), lax.psum(x, "model") * 1j

    def outer(x):
        specs = {"in_specs": P(None, "model"), "out_specs": (P("model"), P())}
        return jax.shard_map(inner, axis_names={"model"}, **specs)(x + lax.axis_index("data"))

    rows = P("data")
    return jax.shard_map(outer, mesh=mesh, in_specs=rows, out_specs=rows, axis_names={"data"}), (X,)


@program
def shard_map_on_one_device(mesh):
    def body(x):
        moved = (lax.ppermute(x, "data", pairs) for pairs in ([], [(0, 0)]))
        return lax.psum(x, "data") + lax.axis_index("data"), lax.all_gather(x, "data"), *moved

    alone, rows = Mesh(mesh.devices[0, :1], ("data",)), P("data")
    return jax.shard_map(body, mesh=alone, in_specs=rows, out_specs=rows), (X,)


@program
def callback_in_a_shard_map(mesh):
    def body(x):
        return jax.pure_callback(lambda x: np.sort(x, 0), jax.typeof(x), x)

    rows = P("data")
    return jax.shard_map(body, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False), (X,)


@program
def exported_with_symbolic_shapes(mesh):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 16"), "float32")
    return jax.export.export(jax.jit(lambda x: jnp.tanh(x @ W)))(rows).call, (X,)


@program
def rounding_to_bfloat16(mesh):
    return lambda x: lax.reduce_precision(x, 8, 7) - x, (X,)


@program
def own_partitioning(mesh):
    @custom_partitioning
    def spectrum(x):
        return jnp.abs(jnp.fft.fft(x))

    def partition(mesh, arguments, result):
        return mesh, lambda x: jnp.abs(jnp.fft.fft(x)), result.sharding, (result.sharding,)

    spectrum.def_partition(partition, sharding_rule="i j -> i j", need_replication_factors=("j",))
    rows = NamedSharding(mesh, P("data"))
    return lambda x: spectrum(lax.with_sharding_constraint(x, rows)), (X,)


@program
def interpreted_pallas_kernel(mesh):
    def kernel(x, y):
        y[...] = jnp.exp(x[...]) + pl.program_id(0)

    rows = pl.BlockSpec((2, 16), lambda i: (i, 0))
    call = pl.pallas_call(kernel, X, grid=4, in_specs=[rows], out_specs=rows, interpret=True)
    return lambda x, w: call(x @ w), (X, W)


@program
def offloaded_activations(mesh):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["hidden"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    layer = jax.checkpoint(
        lambda x, w: (jnp.sin(checkpoint_name(x @ w, "hidden")), None), policy=policy
    )
    return jax.grad(lambda ws, x: lax.scan(layer, x, ws)[0].sum()), (normal(3, 16, 16) / 4, X)


@program
def precisions_and_barriers(mesh):
    def loss(w, x):
        y, w = lax.optimization_barrier((jnp.dot(x, w, precision="highest"), w))
        y = jnp.dot(y, w, precision=("high", "default"))
        y = lax.conv(y[None, None], w[None, None, :3, :3], (1, 1), "SAME", precision="highest")
        return jnp.dot(y, w, precision="F32_F32_F32").sum()

    return jax.value_and_grad(loss), (W, X)


@program
def metadata_and_host_compute(mesh):
    def fn(x, w):
        with set_xla_metadata(stage="first"):
            y = jnp.tanh(x @ w)
        return compute_on("device_host")(jax.jit(jnp.cos))(y)

    return fn, (X, W)


@program
def platform_branches(mesh):
    return lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), (X,)


@program
def per_example_gradients(mesh):
    def fn(w, x):
        grads = jax.vmap(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), (None, 0))(w, x)
        norms = jnp.linalg.norm(grads, axis=(1, 2), keepdims=True)
        return (grads / jnp.maximum(norms, 1)).mean(0)

    return fn, (W, X)


@program
def sampling_from_logits(mesh):
    def fn(key, logits):
        falling = jnp.sort(logits)[:, ::-1]
        kept = (jnp.cumsum(jax.nn.softmax(falling), -1) < 0.9).sum(-1, keepdims=True)
        least = jnp.take_along_axis(falling, kept, -1)
        return jax.random.categorical(key, jnp.where(logits < least, -jnp.inf, logits))

    return fn, (jax.random.key(0), X)


@program
def internal_refs(mesh):
    def fn(x, w):
        total = jax.new_ref(jnp.zeros_like(x))
        lax.fori_loop(0, 3, lambda i, _: jax.ref.addupdate(total, ..., (x + i) @ w), None)
        return total[...]

    return fn, (X, W)
