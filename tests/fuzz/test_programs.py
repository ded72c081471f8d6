"""The differential fuzzer at a size for every commit, and the proof that it finds faults."""

from collections import Counter
from pathlib import Path

import pytest

from fuzz.differential import check
from fuzz.mechanisms import MECHANISMS
from fuzz.planted import FAULTS, planted
from fuzz.programs import Case, random_case
from fuzz.recipes import RECIPES
from fuzz.shrink import shrink
from parcomp.ir.builder import KINDS
from parcomp.ir.function import Function

BATCH = 50


def test_every_op_has_a_recipe():
    built_in = {k.name for k in KINDS.values() if k.__module__.startswith("parcomp.dialects.nn.")}
    assert {f"nn.{name}" for name in RECIPES} == built_in


@pytest.mark.parametrize("first", range(0, 6 * BATCH, BATCH))
def test_random_programs_give_the_single_device_results(first):
    outcomes = {seed: check(random_case(seed)) for seed in range(first, first + BATCH)}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.failed}
    assert sum(outcome.kind == "equal" for outcome in outcomes.values()) >= 0.9 * BATCH


def test_a_short_run_covers_every_mechanism():
    coverage = Counter()
    for seed in range(1000):
        assert not check(random_case(seed, searched=0.3, recipes=0.2), coverage=coverage).failed
        if coverage.keys() == set(MECHANISMS):
            break
    assert coverage.keys() == set(MECHANISMS)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("found/*.mlir")), ids=lambda p: p.stem
)
def test_what_a_long_run_found_stays_mended(path):
    assert check(Case.read(path.read_text(), str(path))) == ("equal", "")


def first_failure():
    cases = (random_case(seed, searched=0, recipes=0) for seed in range(1000))
    return next((case for case in cases if check(case).failed), None)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault):
    with planted(fault):
        case = first_failure()
    assert case and not check(case).failed


def test_a_failure_shrinks_to_a_small_file_that_still_fails():
    with planted("a lookup forgets its offset"):
        case = first_failure()
        small = Case.read(shrink(case, check).text())
        assert check(small).kind == "wrong value"
    (lookup,) = (op.name for op in Function(small.module).ops if op.inputs)
    assert lookup in ("nn.gather", "nn.scatter", "nn.grouped_matmul")
    assert small.options["devices"] <= 3
