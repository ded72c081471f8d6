"""What leans on JAX's text or on its inner workings. `.ci/versions` runs it on other releases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import parcomp
import parcomp.jax
from parcomp.ir.function import Function
from tests.jax.agreement import assert_same, check, mesh_of_four
from tests.jax.programs import PROGRAMS, W, X

PLAIN = {
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "normal": lambda x: x + jax.random.normal(jax.random.key(x.argmax()), x.shape),
    "powers": lambda x: jnp.exp2(x) + jnp.log2(jnp.abs(x)),
    "running sums": lambda x: jnp.cumsum(x, 1) + jax.lax.cummax(x, 0, reverse=True),
}


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("name", PLAIN)
def test_common_ops_have_rules(name, platform):
    module = parcomp.from_jax(PLAIN[name], X, platform=platform)
    assert "xla.opaque" not in {op.name for op in Function(module).walk()}
    (found,) = parcomp.parallelize(module, devices=1).run([X])
    np.testing.assert_allclose(found, jax.jit(PLAIN[name])(X), rtol=1e-4, atol=1e-5)


def test_the_engine_runs_and_emits():
    module = parcomp.from_jax(lambda x, w: jnp.tanh(x @ w).sum(0), X, W)
    program = parcomp.parallelize(module, devices=4, random_plan=0)
    assert program.verify(engine="xla").ok
    assert "mhlo.num_replicas = 4" in program.emit("stablehlo")


@pytest.mark.parametrize(
    "name",
    [
        *("cholesky_solve", "pure_callbacks", "own_shard_map", "loops_with_counts_from_data"),
        *("nested_shard_maps", "callback_in_a_shard_map", "exported_with_symbolic_shapes"),
    ],
)
def test_parallelize_agrees_with_jit(name):
    check(PROGRAMS[name], [None])


def test_a_shard_map_gives_and_takes_unreduced_values():
    rows, parts = P("data"), P("data", unreduced={"model"})

    def fn(x):
        y = jax.shard_map(lambda x: lax.pcast(x, "model", to="unreduced"), out_specs=parts)(x)
        total = jax.shard_map(lambda y: lax.psum(y, "model"), out_specs=rows)(y)
        return total, jax.reshard(y, rows), jax.reshard(x, P(reduced={"data"}))

    with jax.set_mesh(Mesh(mesh_of_four().devices, ("data", "model"), (AxisType.Explicit,) * 2)):
        x = jax.device_put(X, P("data", "model"))
        found, expected = parcomp.jax.parallelize(fn)(x), jax.jit(fn)(x)
        assert list(map(jax.typeof, found)) == list(map(jax.typeof, expected))
        assert_same(found, expected)
        with pytest.raises(parcomp.ParcompError, match="a result is unreduced"):
            parcomp.jax.parallelize(lambda x: jnp.einsum("ij,ij->i", x, x, out_sharding=parts))(x)
