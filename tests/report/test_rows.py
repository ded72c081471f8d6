import math
from pathlib import Path

import pytest

import parcomp
from parcomp.api.plan_rows import Unit

MLP = Path(__file__).parents[2] / "examples" / "mlp.mlir"


@pytest.mark.parametrize(
    ("options", "unit"), [({"devices": 4}, Unit.SCORE), ({"cluster": "a100:1x4"}, Unit.SECONDS)]
)
def test_rows_agree_with_the_plan_under_either_cost_model(options, unit):
    plan = parcomp.parallelize(parcomp.load(MLP), train=True, memory_limit="1GB", **options).plan
    rows = plan.rows
    assert (rows.cost_unit, rows.memory_limit) == (unit, 10**9)
    assert {row.name: row.tensor.local_shape for row in rows.arguments} == plan.slices
    assert all(list(map(list, op.strategy)) == plan.strategies[op.name] for op in rows.ops)
    assert 0 < math.fsum(op.cost for op in rows.ops) <= plan.cost * (1 + 1e-9)
    fc1 = next(op for op in rows.ops if op.name == "fc1")
    shapes = [tensor.spec.shape for tensor in (*fc1.operands, *fc1.results)]
    assert shapes == [(48, 768), (768, 3072), (48, 3072)]
    assert fc1.is_major and "mlp.mlir:9" in fc1.place
    assert list(rows.memory.phase_starts) == ["forward", "backward", "update"]
