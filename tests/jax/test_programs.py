"""A part of the tables of programs. `benchmarks/jax_programs.py` runs them all."""

import jax
import pytest

import parcomp
from parcomp.ir.function import Function
from tests.jax import library_programs, programs
from tests.jax.agreement import assert_same, check

PROGRAMS = programs.PROGRAMS | library_programs.PROGRAMS
SEARCHED = """convolution_by_fft decoding_with_a_cache eight_bit_floats four_bit_weights
    own_partitioning equinox_runtime_check nnx_module_as_argument shard_map_on_one_device
    rounding_to_bfloat16"""
RANDOM = """complex_recurrence endless_loop_in_a_branch_not_taken own_combiners
    partly_manual_shard_map offloaded_activations precisions_and_barriers optax_muon equinox_mlp"""


@pytest.mark.parametrize("name", SEARCHED.split())
def test_a_searched_plan_agrees_with_jit(name):
    check(PROGRAMS[name], [None])


@pytest.mark.parametrize("name", RANDOM.split())
def test_a_random_plan_agrees_with_jit(name):
    check(PROGRAMS[name], [len(name)])


@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_every_engine_runs_a_loop_whose_count_depends_on_the_data(engine):
    fn, args = PROGRAMS["loops_with_counts_from_data"](None)
    program = parcomp.parallelize(parcomp.from_jax(fn, *args), devices=2, random_plan=0)
    assert any(op.signature.attrs.get("conditional") for op in Function(program.lowered).walk())
    assert_same(tuple(program.run(args, engine)), jax.jit(fn)(*args))


def test_the_body_of_such_a_loop_is_split():
    fn, args = PROGRAMS["decoding_with_a_cache"](None)
    plan = parcomp.parallelize(parcomp.from_jax(fn, *args), devices=4).plan
    products = [counts for name, counts in plan.strategies.items() if "scan_0.dot" in name]
    assert products == [[[4, 1], [1, 1]]] * 2  # The other two products have become attention.
    assert "priced at 11 trips" in plan.summary
