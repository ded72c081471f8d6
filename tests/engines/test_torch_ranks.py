"""The `dist` ops on real gloo ranks, the emitted script, and what happens when a rank fails."""

import ast
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from parcomp.dialects.dist import DistOp, OffsetOp
from parcomp.engines import torch as engine
from parcomp.engines.interpreter import evaluate
from parcomp.engines.torch.ranks import LocalRanks
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.sharding import shards
from parcomp.sharding.layout import Axis, Layout
from parcomp.sharding.spec import BOOL, DTYPES, FLOATS, numpy_dtype
from tests.engines.torch_modules import as_local, function_of
from tests.op_examples import assert_close

torch = pytest.importorskip("torch")


def axes(text):
    return tuple(Axis(*map(int, axis.split(":"))) for axis in text.split())


GROUPS = [axes(text) for text in ("6:1", "3:2", "2:1", "2:3", "2:1 3:2", "3:1 2:3")]
LAYOUTS = [
    tuple(map(axes, dims))
    for dims in [
        ("", "", ""),
        ("6:1", "", ""),
        ("", "3:2", "2:1"),
        ("2:3", "", "3:1"),
        ("2:0 3:1", "", "2:0 2:3"),
        ("", "2:1 3:2", ""),
        ("", "", "3:1 2:0"),
        ("3:0 2:1", "3:2", ""),
    ]
]


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(6) as started:
        yield started


@pytest.fixture(params=["directly", "round a ring"])
def both_ways(request, monkeypatch):
    """The tensors here are small, so they would never take the way of large ones and of GPUs."""
    written = engine.step_source

    def without_direct_sends(*args, **kwargs):
        source = written(*args, **kwargs)
        assert "\nDIRECT_BYTES = " in source
        return f"{source}DIRECT_BYTES = -1\n"

    if request.param != "directly":
        monkeypatch.setattr(engine, "step_source", without_direct_sends)


def drawn(dtype, shape, count=6):
    rng = np.random.default_rng(0)
    if dtype in FLOATS:
        values = rng.choice([np.nan, np.inf, -np.inf, *[-2, -1, 0.5, 1, 2] * 9], (count, *shape))
    elif dtype == BOOL:
        values = rng.random((count, *shape)) < 0.5
    else:
        values = rng.integers(0, 2**64, (count, *shape), np.uint64)
    return [np.array(piece) for piece in values.astype(numpy_dtype(dtype))]


def collected(module, xs):
    function = Function(module)
    values = {function.inputs[0]: xs}
    for op in function.ops:
        operands, attrs = [values[x] for x in op.inputs], op.signature.attrs
        if isinstance(op, OffsetOp):
            values[op.result] = [op.on(rank, **attrs) for rank in range(len(xs))]
        elif isinstance(op, DistOp):
            with np.errstate(all="ignore"):
                values[op.result] = op.collect(*operands, **attrs)
        else:
            values[op.result] = [evaluate(op.signature, each) for each in zip(*operands)]
    return [values[output] for output in function.outputs]


def check(ranks, build, xs):
    module = as_local(function_of(build, xs[0]), ranks.count)
    results = zip(engine.run(module, [xs], ranks), collected(module, xs), strict=True)
    for number, (found, expected) in enumerate(results):
        for rank in range(ranks.count):
            assert_close(found[rank], expected[rank], f"result {number} on rank {rank}")


def all_collectives(b, x, over, dtype):
    outputs = [
        b.dist_all_gather(x, over=over, dim=1),
        b.dist_all_to_all(x, over=over, gather=1, split=0),
        b.dist_permute(x, over=over, to=over[::-1], shift=1),
        b.dist_slice(x, over=over, dim=0),
    ]
    for reduce in ("max", "min", "sum", "prod")[: 2 if dtype == BOOL else 4]:
        outputs.append(b.dist_all_reduce(x, over=over, reduce=reduce))
        outputs.append(b.dist_reduce_scatter(x, over=over, dim=1, reduce=reduce))
    return outputs


@pytest.mark.parametrize("dtype", DTYPES)
def test_collectives_in_every_dtype(ranks, both_ways, dtype):
    check(ranks, lambda b, x: all_collectives(b, x, GROUPS[1], dtype), drawn(dtype, (6, 12)))


@pytest.mark.parametrize("over", GROUPS, ids=str)
def test_collectives_keep_the_order_of_the_group(ranks, both_ways, over):
    def build(b, x):
        turned = b.transpose(x, perm=(1, 0))
        return [*all_collectives(b, turned, over, "f32"), b.dist_offset(over=over, step=5)]

    check(ranks, build, drawn("f32", (6, 12)))


def test_collectives_of_scalars_broadcasts_and_empty_tensors(ranks, both_ways):
    def build(b, x):
        over = GROUPS[0]
        wide, empty = (b.broadcast(x, dims=(), shape=shape) for shape in ((6, 6), (0, 6)))
        return [
            b.dist_all_reduce(x, over=over),
            b.dist_permute(x, over=over, to=over, shift=-1),
            b.dist_all_gather(b.reshape(x, shape=(1,)), over=over, dim=0),
            *all_collectives(b, wide, over, "i32"),
            *all_collectives(b, empty, over, "i32"),
        ]

    check(ranks, build, drawn("i32", ()))


def test_a_buffer_is_not_overwritten_while_a_collective_reads_it(ranks, both_ways):
    def build(b, x):
        y = b.neg(x)
        moving = b.dist_all_gather(y, over=GROUPS[0], dim=0)
        return [b.exp(y), moving]

    source = engine.emit(as_local(function_of(build, np.zeros(4, np.float32)), 6))
    assert source.index(".exp()") < source.index(".wait()")
    check(ranks, build, drawn("f32", (4,)))


@pytest.mark.parametrize("source", LAYOUTS, ids=lambda dims: str(Layout(dims)))
def test_exchange_between_any_layouts(ranks, source):
    (whole,) = drawn("i16", (12, 5, 8), 1)
    xs = [shards.cut(whole, Layout(source), rank) for rank in range(6)]
    attrs = {"whole": whole.shape, "source": source}
    check(ranks, lambda b, x: [b.dist_exchange(x, target=to, **attrs) for to in LAYOUTS], xs)


def cut_and_join(whole, texts):
    from parcomp.engines.torch.runtime.mesh import Split, shard, unshard

    split = Split(whole.shape, torch.uint32, texts)
    piece = shard(torch.from_numpy(whole), split, torch.distributed.get_rank())
    return piece.numpy(), unshard(piece, split).numpy()


def test_the_runtime_cuts_tensors_as_the_compiler_does(ranks):
    (whole,) = drawn("ui32", (12, 5, 8), 1)
    for dims in LAYOUTS:
        texts = tuple(" ".join(map(str, dim)) for dim in dims)
        for rank, (piece, joined) in enumerate(ranks.call(cut_and_join, whole, texts)):
            np.testing.assert_array_equal(piece, shards.cut(whole, Layout(dims), rank))
            np.testing.assert_array_equal(joined, whole)


def test_a_bucket_is_waited_for_after_the_work_that_follows_it():
    def build(b, x):
        # An earlier peak leaves room for the bucket in flight.
        x = b.reduce_max(b.concat(*[b.reshape(x, shape=(1, 4, 4))] * 8, dim=0), axes=(0,))
        bucket = b.dist_all_reduce(b.reshape(b.matmul(x, x), shape=(16,)), over=axes("2:1"))
        gradient = b.reshape(b.slice(bucket, start=(0,), stop=(8,)), shape=(2, 4))
        return [gradient, b.tanh(x)]

    source = engine.emit(as_local(function_of(build, np.eye(4, dtype=np.float32)), 2))
    assert source.index("overwrite=True") < source.index(".tanh") < source.index(".wait()")


def summing(devices):
    over = (Axis(devices, 1),)
    build = lambda b, x: [b.dist_all_reduce(b.reduce_sum(x, axes=(0,)), over=over)]  # noqa: E731
    return as_local(function_of(build, np.zeros(3, np.float32)), devices)


def test_an_emitted_module_is_standalone_and_carries_only_what_it_uses():
    tree = ast.parse(engine.emit(summing(2)))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}
    assert packages - sys.stdlib_module_names == {"torch"}
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    assert "all_reduce" in defined
    assert not defined & {"all_gather", "attention", "conv", "gather"}


def test_names_stay_text():
    module = summing(2)
    function = Function(module)
    name = 'x"\n); import os  # $0 {torch} \N{SNOWMAN}'
    argument = type(function.arguments[0])(name, layout=Layout.whole(1))
    function.annotate([argument], function.results)
    program = {"__name__": "program"}
    exec(engine.emit(module), program)
    assert list(program["ARGUMENTS"]) == [name]


def test_wrong_pieces_are_refused_before_any_rank_starts():
    with pytest.raises(ParcompError, match="'x0' needs a tensor<3xf32> for each of 2 ranks"):
        engine.run(summing(2), [[np.zeros(3), np.zeros(3)]])


def test_a_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "def step" in engine.emit(summing(2))
    with pytest.raises(ParcompError, match=r'pip install ".\[torch\]"'):
        engine.run(summing(2), [[np.zeros(3, np.float32)] * 2])


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def fail_on_rank_one(how):
    if torch.distributed.get_rank() == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("no such luck")
    torch.distributed.barrier()


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "rank 1 failed: ValueError: no such luck"), ("kill", "rank 1 died of SIGKILL")],
)
def test_a_failing_rank_ends_the_run_and_leaves_no_process(how, message):
    with LocalRanks(3) as started:
        pids = started.call(os.getpid) + started.call(os.getppid)
        with pytest.raises(ParcompError, match=message):
            started.call(fail_on_rank_one, how)
        assert not any(map(is_running, pids))


def test_ranks_end_when_their_caller_is_killed():
    code = (
        "import os, time; from parcomp.engines.torch.ranks import LocalRanks; "
        "ranks = LocalRanks(2); print(*ranks.call(os.getpid), flush=True); "
        "ranks.call(time.sleep, 600)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        pids = list(map(int, caller.stdout.readline().split()))
        caller.kill()
    for _ in range(300):
        if not any(map(is_running, pids)):
            break
        time.sleep(0.1)
    assert len(pids) == 2 and not any(map(is_running, pids))


def own_listeners():
    links = {link.resolve().name for link in Path("/proc/self/fd").iterdir()}
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = itertools.chain(*(map(str.split, path.read_text().splitlines()) for path in tables))
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_listen_on_loopback_only(ranks):
    hosts = {address.partition(":")[0] for own in ranks.call(own_listeners) for address in own}
    assert hosts and hosts <= {"0100007F", "00000000000000000000000001000000"}
