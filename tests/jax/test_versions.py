"""What leans on JAX's text or on its inner workings. `.ci/versions` runs it on other releases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import parcomp
from parcomp.ir.function import Function
from tests.jax.agreement import check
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
    "name", ["cholesky_solve", "pure_callbacks", "own_shard_map", "loops_with_counts_from_data"]
)
def test_parallelize_agrees_with_jit(name):
    check(PROGRAMS[name], [None])
