import re

import pytest

import parcomp
from parcomp.report.text import alternatives_text, plan_text
from tests.commands import SMALL, call, chain


def rows(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def test_the_table_has_each_op_and_each_collective():
    plan = parcomp.parallelize(parcomp.parse(SMALL), devices=4, pins={"fc": [[1, 1], [1, 4]]}).plan
    text = plan_text(plan)
    assert text.startswith("Plan for 4 devices, by the classic cost model\n")
    assert f"{plan.cost:,.2f}, optimal among" in text
    ops = [row for row in rows(text) if row[0] in plan.strategies]
    assert ops[0][:4] == ["fc", "matmul", "[[1,1],[1,4]]", "8x16, 16x8 -> 8x8"]
    assert sum(float(row[4].replace(",", "")) for row in ops) == pytest.approx(plan.cost)
    assert ["all_gather", "512 B", "4", "forward", "joins the pieces: x to fc"] in rows(text)


def test_a_plan_without_a_search_claims_nothing():
    plan = parcomp.parallelize(parcomp.parse(SMALL), mode="data-parallel").plan
    assert ", not proven optimal\n" in plan_text(plan)


def test_a_long_table_is_folded():
    plan = parcomp.parallelize(chain(f"fc{i}" for i in range(300))).plan
    assert ["fc* x300", "matmul"] in [row[:2] for row in rows(plan_text(plan))]
    assert len(plan_text(plan).splitlines()) < 20
    assert "fc299" in plan_text(plan, fold=False)


@pytest.mark.filterwarnings("error::parcomp.ParcompWarning")
def test_the_modules_account_for_a_step_without_traffic():
    module = chain((f"fc{i}" for i in range(70)), rows=8192, width=8192)
    plan = parcomp.parallelize(module, cluster="h100:1x2").plan
    busy = re.search(r"busy for ([\d.]+) ms of the step", plan_text(plan))[1]
    assert plan.bytes_sent == 0
    assert float(busy) / 1e3 == pytest.approx(plan.step_seconds, rel=0.01)


def test_folding_keeps_the_most_expensive_rows():
    b = parcomp.Builder()
    sizes = range(8, 8 * 251, 8)
    outputs = [b.relu(b.input(parcomp.Spec((n,), "f32")), name=f"op{n}") for n in sizes]
    module = parcomp.build(b, [parcomp.Argument(f"x{n}") for n in sizes], outputs)
    text = plan_text(parcomp.parallelize(module).plan)
    assert "op2000 " in text and "op8 " not in text and "226 lesser rows" in text


def test_control_characters_do_not_reach_the_terminal(tmp_path):
    name = "a\x1b[2J\x07\n\x9b\u202eb"
    module = chain([name])
    plan = parcomp.parallelize(module, pins={name: [[1, 8], [8, 1]]}).plan
    (tmp_path / "net.mlir").write_text(parcomp.to_text(module))
    refusal = call(f"parcomp explain {tmp_path}/net.mlir unknown").err
    for text in (plan_text(plan), alternatives_text(plan, name, plan.explain(name)), refusal):
        assert r"a\x1b[2J\x07" in text and text.replace("\n", "").isprintable()
