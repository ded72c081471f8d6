"""Pipelines on gloo ranks, and their emitted scripts under torchrun."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import parcomp
from parcomp import nn
from parcomp.engines import torch as engine
from parcomp.engines.inputs import complete, seeded
from parcomp.engines.torch.ranks import LOOPBACK, LocalRanks
from parcomp.engines.torch.writer import loaded
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from tests.torch.ranks import call, torchrun

torch = pytest.importorskip("torch")


class Tied(nn.Layer):
    """The first and the last stage share a table, and a skip connection joins them."""

    def __init__(self):
        self.table = nn.Parameter((10, 8), "normal(0.0, 0.5)")
        self.layers = [nn.Dense(8, 8) for _ in range(6)]

    def forward(self, tokens, targets):
        x = first = nn.gather(self.table, tokens, dims=(0,))
        for layer in self.layers:
            x = x + nn.tanh(layer(x))
        return nn.cross_entropy(nn.matmul(x + first, self.table, transpose_b=True), targets)


@functools.cache
def planned(devices, stages, **options):
    tokens = np.zeros(24, np.int32)
    options = {"micro_batches": 4, "optimizer": "adam", "clip_norm": 0.1} | options
    module = nn.trace(Tied(), tokens, tokens)
    return parcomp.parallelize(module, devices=devices, stages=stages, **options)


@pytest.fixture(scope="module")
def ranks():
    """Gives ranks that are up, for a count."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda count: stack.enter_context(LocalRanks(count, [__name__])))


def assert_agrees(program, ranks, inputs=None):
    with mock.patch.object(
        engine, "run", functools.partial(engine.run, ranks=ranks(program.devices))
    ):
        verdict = program.verify(inputs, engine="torch")
    assert verdict.ok, verdict.message


@pytest.mark.parametrize(
    ("devices", "stages", "schedule", "micro_batches"),
    [
        (2, 2, "1f1b", 4),
        (2, 2, "interleaved", 3),
        (2, 2, "zero-bubble", 1),
        (3, 3, "1f1b", 2),
        (3, 3, "interleaved", 2),
        (3, 3, "zero-bubble", 6),
        (6, 2, "zero-bubble", 2),
        (6, 3, "1f1b", 4),
        (6, 3, "interleaved", 1),
    ],
)
def test_tied_weights_and_clipping_agree_with_one_device(
    ranks, devices, stages, schedule, micro_batches
):
    program = planned(devices, stages, schedule=schedule, micro_batches=micro_batches)
    assert (program.plan.stages, program.plan.schedule) == (stages, schedule)
    assert_agrees(program, ranks)


def test_a_random_sharding_inside_each_stage_agrees(ranks):
    assert_agrees(planned(6, 2, schedule="1f1b", random_plan=1), ranks)


def test_unsigned_and_boolean_values_pass_through_stages(ranks):
    def model(x, counts):
        wide, positive = counts + counts, x > 0
        for layer in layers:
            x = nn.tanh(layer(x))
        return nn.select(positive, x, -x), nn.select(x > 0, wide, counts)

    layers = [nn.Dense(8, 8) for _ in range(4)]
    counts = np.arange(32, dtype=np.uint32).reshape(4, 8) + (1 << 30)
    module = nn.trace(model, np.zeros((4, 8), np.float32), counts)
    program = parcomp.parallelize(module, devices=2, stages=2, micro_batches=2)
    assert_agrees(program, ranks, {"counts": counts})


def test_the_loops_of_different_tasks_stay_apart(ranks):
    rows, square = "tensor<4x8xf32>", "tensor<8x8xf32>"
    layers = "".join(
        f"""
        %y{n} = nn.matmul %x{n}, %w : ({rows}, {square}) -> {rows}
        %x{n + 1} = control.scan %y{n} trips 3 carries 1 slices 0 : ({rows}) -> {rows} {{
        ^body(%h: {rows}):
          %z{n} = nn.{op} %h : ({rows}) -> {rows}
          control.yield %z{n} : {rows}
        }}"""
        for n, op in enumerate(["sin", "tanh"])
    )
    head = f'func.func @main(%x0: {rows} {{nn.role = "batch"}}, %w: {square}) -> {rows}'
    module = parcomp.parse(f"{head} {{{layers}\n func.return %x2 : {rows} }}")
    program = parcomp.parallelize(module, devices=2, stages=2, micro_batches=2)
    assert "def loop_body_1" in program.emit("torch")
    assert_agrees(program, ranks)


def exchange_odd_tensors():
    from parcomp.engines.torch.runtime.messages import Incoming, Outgoing, link_groups

    dist, grid = torch.distributed, torch.arange(128 * 128.0).view(128, 128)
    rank, groups = dist.get_rank(), link_groups(2)
    small = [
        grid[:3, 5] > 200,
        grid[1, 2].double(),
        grid[:2, :3].T.bfloat16(),
        grid[7, 7].expand(5),
    ]
    for tensors in ([grid.T, *small, grid[:0], grid[64:]], small[:1], small[1:2], [grid[:, :0]]):
        empty = [torch.empty(x.shape, dtype=x.dtype) for x in tensors]
        outgoing = Outgoing(tensors, 1 - rank, groups[rank])
        arrived = Incoming(empty, 1 - rank, groups[1 - rank]).arrived()
        outgoing.wait()
        assert all(map(torch.equal, arrived, tensors))
        assert len(outgoing.works) <= 3


def test_messages_cross_and_carry_tensors_of_any_shape_and_stride(ranks):
    ranks(2).call(exchange_odd_tensors)


def started_on_rank(source):
    """The program, the mesh and this rank's pieces."""
    code = loaded(source)
    mesh = code.Mesh(code.DEVICES, code.GROUPS, code.join_job())
    own = code.PIPELINE.arguments_of(mesh.rank)
    pieces = [
        torch.zeros(code.piece_shape(split), dtype=split.dtype) if name in own else None
        for name, split in code.ARGUMENTS.items()
    ]
    return code, mesh, pieces


def left_after_each_task(source):
    """The bytes that tasks have read or written, and that something still holds."""
    code, mesh, pieces = started_on_rank(source)
    seen, left = weakref.WeakValueDictionary(), []

    def watched(task):
        def run(mesh, trip, bundles):
            seen.update({id(x): x for bundle in bundles for x in bundle})
            made = task(mesh, trip, bundles)
            seen.update({id(x): x for bundle in made for x in bundle})
            left.append(sum(x.nbytes for x in seen.values()))
            return made

        return run

    code.TASKS[:] = map(watched, code.TASKS)
    results = code.donating_step(mesh, pieces)
    return (
        max(left),
        sum(x.nbytes for x in seen.values()),
        sum(x.nbytes for x in results if x is not None),
    )


def test_a_step_frees_what_it_has_used(ranks):
    program = planned(2, 2, schedule="1f1b", micro_batches=12)
    for most, at_end, results in ranks(2).call(left_after_each_task, program.emit("torch")):
        assert most <= program.plan.peak_memory
        assert at_end <= results


def whole_results(source, arrays):
    """As the emitted module's docstring shows it."""
    code, mesh, pieces = started_on_rank(source)
    for name, i in code.PIPELINE.arguments_of(mesh.rank).items():
        pieces[i] = code.shard(torch.tensor(arrays[i]), code.ARGUMENTS[name], mesh.rank)
    results = enumerate(code.step(mesh, *pieces))
    return [code.PIPELINE.whole_result(mesh, i, piece).numpy() for i, piece in results]


def test_every_rank_can_have_the_whole_results_of_sharded_stages(ranks):
    program = planned(6, 2, schedule="1f1b", optimizer="sgd", random_plan=2)
    function = Function(program.lowered)
    assert any(result.layout.axes for result in function.results)
    arrays = complete(function, {}, {}, seeded(program.reference, 0))
    expected = program.run(arrays)
    for wholes in ranks(6).call(whole_results, program.emit("torch"), arrays):
        for found, wanted in zip(wholes, expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


def call_wrongly(source):
    code, mesh, pieces = started_on_rank(source)
    with pytest.raises(ValueError, match="give None for each argument of another stage"):
        code.step(mesh, *(piece for piece in pieces if piece is not None))
    with pytest.raises(ValueError, match="is None, but this rank's stage holds it"):
        code.step(mesh, *[None] * len(pieces))
    with pytest.raises(ValueError, match=r"cut it with shard\(\)"):
        code.step(mesh, *[torch.zeros(1)] * len(pieces))


def test_wrong_pieces_are_refused_before_anything_is_sent(ranks):
    ranks(2).call(call_wrongly, planned(2, 2, schedule="1f1b").emit("torch"))


def test_more_micro_batches_add_no_code():
    few, many = (planned(2, 2, schedule="1f1b", micro_batches=n).emit("torch") for n in (3, 12))
    assert many.count("\n") < few.count("\n") + 40
    assert re.findall(r"^def \w+", few, re.M) == re.findall(r"^def \w+", many, re.M)
    assert "parcomp" not in many.split('"""', 2)[2]


def test_the_emitted_script_trains_under_torchrun(tmp_path):
    program = planned(2, 2, schedule="interleaved", optimizer="momentum", learning_rate=0.5)
    script, function = tmp_path / "program.py", Function(program.lowered)
    script.write_text(program.emit("torch"))
    arrays = complete(function, {}, {}, seeded(program.reference, 0))
    names = [argument.name for argument in function.arguments]
    torch.save(dict(zip(names, map(torch.tensor, arrays))), tmp_path / "in.pt")

    files = "--inputs", tmp_path / "in.pt", "--outputs", tmp_path / "out.pt"
    printed = torchrun(2, script, *files, "--steps", 3)
    alone, losses = planned(1, 1, optimizer="momentum", learning_rate=0.5, micro_batches=1), []
    for _ in range(3):
        expected = alone.run(arrays)
        losses.append(expected[0])
        for result, array in zip(function.results, expected):
            if result.updates is not None:
                arrays[result.updates] = array
    for found, wanted in zip(torch.load(tmp_path / "out.pt"), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
    shown = list(map(float, re.findall(r"result 0 = ([\d.]+)", printed)))
    np.testing.assert_allclose(shown, losses, rtol=1e-4)


def step_until_last_rank_dies(source):
    code, mesh, pieces = started_on_rank(source)

    def dying(task):
        return lambda mesh, trip, bundles: (
            os.kill(os.getpid(), signal.SIGKILL) if trip == 2 else task(mesh, trip, bundles)
        )

    if mesh.rank == code.DEVICES - 1:
        code.TASKS[:] = map(dying, code.TASKS)
    code.donating_step(mesh, pieces)


def test_a_killed_rank_ends_a_local_run(ranks):
    source = planned(3, 3, schedule="1f1b").emit("torch")
    with pytest.raises(ParcompError, match="rank 2 died of SIGKILL"):
        ranks(3).call(step_until_last_rank_dies, source)
    ranks.cache_clear()


def test_a_rank_with_no_launcher_to_end_it_names_its_killed_peer(tmp_path):
    (tmp_path / "program.py").write_text(planned(2, 2, schedule="1f1b").emit("torch"))
    start = (
        "import os, runpy, torch.distributed as dist; "
        "store, rank = dist.FileStore('store', 2), int(os.environ['RANK']); "
        "dist.init_process_group('gloo', store=store, rank=rank, world_size=2); "
        "dist.isend = (lambda *_: os.kill(os.getpid(), 9)) if rank else dist.isend; "
        "runpy.run_path('program.py', run_name='__main__')"
    )
    job = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LOOPBACK}
    first, second = (
        subprocess.Popen(
            [sys.executable, "-c", start],
            cwd=tmp_path,
            env=job | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    with first, second:
        try:
            error = first.communicate(timeout=120)[1]
        finally:
            first.kill()
            second.kill()
    assert first.returncode == 1
    assert "rank 0 lost rank 1 of another stage" in error.splitlines()[-1]


def refuse_stages_in_a_module(plan):
    import parcomp.torch

    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 4), torch.zeros(2, 4)
    for options, cause in [
        ({"stages": 2, "micro_batches": 4}, "stages=2"),
        ({"schedule": "1f1b"}, "the schedule 1f1b"),
        ({"plan": plan}, "the 2 stages of the plan"),
    ]:
        with pytest.raises(ParcompError, match=f"cannot run {cause}.*parcomp.from_torch"):
            parcomp.torch.parallelize(model, x, **options)
    parallel = parcomp.torch.parallelize(model, x, stages="auto")
    torch.testing.assert_close(parallel(x), model(x))


def test_a_module_with_the_callers_own_loop_refuses_stages(tmp_path):
    planned(2, 2, schedule="1f1b").plan.save(tmp_path / "plan.json")
    call(2, refuse_stages_in_a_module, str(tmp_path / "plan.json"))


def test_a_jax_function_refuses_stages():
    pytest.importorskip("jax")
    import parcomp.jax

    with pytest.raises(ParcompError, match=r"cannot run stages=2.*parcomp\.from_jax"):
        parcomp.jax.parallelize(lambda x: x @ x, stages=2)
    squared = parcomp.jax.parallelize(lambda x: x @ x @ x, stages="auto", devices=2)
    assert squared.plan(np.ones((4, 4), np.float32)).program.plan.stages == 1
