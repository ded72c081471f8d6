"""The products that the engines really run, counted as they run, over the routed count."""

from functools import cache

import numpy as np
import pytest

import parcomp
from parcomp.engines.inputs import shards_of
from parcomp.ir.function import Function
from tests.experts import layer

DEVICES, EXPERTS = 2, 16
SIZES = {"batch": 4, "length": 256, "width": 6, "hidden": 4, "experts": EXPERTS, "k": 2}
ROUTED = 3 * 2 * (4 * 256 * 2) * (3 * 6 * 4)
DENSE = 2 * (4 * 256) * (2 * 6 * 6 + 3 * 6 * 2 + 3 * 6 * 6)
"""The arithmetic of a step in the experts, and in the three products around them."""
LOADS = ["even", "random"]


@cache
def lowered():
    options = {"devices": DEVICES, "cost_model": "time", "objectives": layer.GRADIENTS}
    pins = layer.split_products(experts=DEVICES)
    return parcomp.parallelize(layer.module(**SIZES), **options, pins=pins).lowered


def shards(routing):
    return shards_of(Function(lowered()), list(layer.arguments(routing, **SIZES).values()))


def counted_step(source, pieces):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from parcomp.engines.torch.runtime.mesh import Mesh, join_job
    from parcomp.engines.torch.writer import loaded

    program = loaded(source)
    mesh = Mesh(program.DEVICES, program.GROUPS, join_job())
    in_place = {torch.ops.aten.addmm_: lambda _, x, y, **__: 2 * x[0] * x[1] * y[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        program.step(mesh, *map(torch.tensor, pieces))
    return counter.get_total_flops()


def test_torch_runs_exactly_the_routed_arithmetic():
    pytest.importorskip("torch")
    from parcomp.engines.torch.ranks import LocalRanks
    from parcomp.engines.torch.writer import step_source

    source = step_source(lowered(), script=False)
    with LocalRanks(DEVICES) as ranks:
        for routing in LOADS:
            counts = ranks.map(counted_step, [(source, own) for own in zip(*shards(routing))])
            assert sum(counts) - DENSE == ROUTED


def test_xla_runs_little_more_than_the_routed_arithmetic(monkeypatch):
    """XLA's own analysis counts the body of a loop once, so each product reports when it runs."""
    jax = pytest.importorskip("jax")
    from parcomp.engines.xla.replicas import local_devices
    from parcomp.engines.xla.tracing import device_function

    dot_general, counts = jax.lax.dot_general, []

    def counted(x, y, dims, *more, **options):
        product = dot_general(x, y, dims, *more, **options)
        flops = 2 * product.size * int(np.prod([x.shape[dim] for dim in dims[0][0]]))
        jax.debug.callback(lambda: counts.append(flops))
        return product

    monkeypatch.setattr(jax.lax, "dot_general", counted)
    mesh = jax.sharding.Mesh(np.array(local_devices(DEVICES)), ("devices",))
    split = jax.NamedSharding(mesh, jax.P("devices"))
    step = device_function(Function(lowered()), ("devices",), "cpu")
    mapped = jax.shard_map(
        lambda *own: [y[None] for y in step(*(x[0] for x in own))],
        mesh=mesh,
        in_specs=split.spec,
        out_specs=split.spec,
        check_vma=False,
    )
    compiled = jax.jit(mapped)
    for routing in LOADS:
        counts.clear()
        jax.block_until_ready(
            compiled(*(jax.device_put(np.stack(x), split) for x in shards(routing)))
        )
        jax.effects_barrier()
        assert ROUTED <= sum(counts) - DENSE <= {"even": 1, "random": 1.15}[routing] * ROUTED
