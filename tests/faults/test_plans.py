"""Known faults of other partitioners that lie in the plan or in stored state, not in a value."""

import itertools
import math

import numpy as np
import pytest

import parcomp
from parcomp import checkpoint
from parcomp.analysis.graph import Graph
from parcomp.cost.cluster import PRESETS
from parcomp.cost.node_info import node_infos
from parcomp.cost.prices import Prices
from parcomp.cost.timeline import LINK
from parcomp.initializers import Normal
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import Function
from parcomp.search.timed import recipes
from parcomp.search.timed.axis_candidates import CandidateGenerator
from parcomp.search.timed.choices import all_replicated
from parcomp.search.timed.mesh import mesh_of
from parcomp.sharding.layout import Axis, Layout, grid
from parcomp.sharding.routes import Traffic
from parcomp.sharding.shards import assemble, cut, transfers
from tests.faults.cases import prepared
from tests.search.test_timed import slow

MODELS = pytest.mark.parametrize("cost_model", ["classic", "time"])


def module(build, **arguments):
    """Each argument is a shape, a dtype and a role."""
    b = parcomp.Builder()
    output = build(b, *(b.input(parcomp.Spec(*entry[:2])) for entry in arguments.values()))
    return parcomp.build(b, [parcomp.Argument(n, e[2]) for n, e in arguments.items()], [output])


def dense(rows, width):
    return module(
        lambda b, x, w: b.l2_loss(b.matmul(x, w)),
        x=((rows, width), "f32", "batch"),
        w=((width, width), "f32", "parameter"),
    )


@pytest.mark.parametrize("split", [(4, 1), (1, 4), (8, 1)])
def test_random_initial_values_do_not_depend_on_the_split(split):
    spec, layout = parcomp.Spec((8, 8), "f32"), Layout(grid(split))
    pieces = [Normal().piece(spec, layout, rank, seed=3) for rank in range(8)]
    assert np.array_equal(assemble(pieces, layout, spec.shape), Normal().whole(spec, seed=3))


@MODELS
def test_a_reshard_never_builds_the_whole_tensor(cost_model):
    program, _, _ = prepared("reshard_between_unrelated_splits", cost_model=cost_model)
    assert max(op.signature.spec.size for op in Function(program.lowered).ops) == 512
    assert sum(collective.bytes_sent for collective in program.plan.collectives) <= 512 * 4


def test_an_exchange_brings_each_device_only_its_own_elements():
    received = [0] * 8
    for move in transfers((16, 16, 16), grid((2, 1, 4)), grid((1, 8, 1)), 8):
        received[move.receiver] += math.prod(map(len, move.put))
    assert received == [512] * 8


@MODELS
def test_a_scalar_stays_whole_beside_a_split_tensor(cost_model):
    program, _, _ = prepared("scalar_beside_split_router_scores", cost_model=cost_model)
    assert program.plan.strategies["mul_0"] == [[8, 1, 1], []]
    assert not program.plan.collectives


@MODELS
def test_a_pin_that_does_not_divide_gives_unequal_pieces(cost_model):
    program, _, _ = prepared("pin_that_does_not_divide", cost_model=cost_model)
    assert spec_of(Function(program.lowered).inputs[0]).shape == (3, 16)


@MODELS
def test_a_pin_among_the_options_that_does_not_divide_is_kept_too(cost_model):
    model = module(lambda b, x: b.relu(x), x=((17, 16), "f32", "data"))
    plan = parcomp.parallelize(model, devices=8, pins={"x": (8, 1)}, cost_model=cost_model).plan
    assert plan.slices["x"] == (3, 16)


@MODELS
@pytest.mark.parametrize(
    "name",
    [
        "tied_table-update",
        "parameter_read_directly_and_through_a_reshape-free",
        "parameter_read_directly_and_through_a_reshape-apart",
    ],
)
def test_a_parameter_with_two_uses_is_stored_once(name, cost_model):
    function = Function(prepared(name, cost_model=cost_model)[0].lowered)
    assert [argument.role for argument in function.arguments].count("parameter") == 1
    (result,) = [result for result in function.results if result.partner is not None]
    assert result.layout == function.arguments[result.partner].layout


def test_a_lookup_is_split_and_no_dim_has_more_pieces_than_elements():
    def build(b, ids, table, w):
        hidden = b.gather(table, ids, dims=(0,), name="lookup")
        return b.l2_loss(b.matmul(b.relu(hidden), w))

    model = module(
        build,
        ids=((32, 4096), "i32", "batch"),
        table=((32000, 4096), "bf16", "parameter"),
        w=((4096, 4096), "bf16", "parameter"),
    )
    program = parcomp.parallelize(model, cluster="h100:32x8", train=True)
    lowered = Function(program.lowered)
    (lookup,) = [op for op in lowered.ops if op.label == "lookup"]
    assert lookup.signature.spec.size <= 4096 * 4096
    for op in Function(program.reference).ops:
        for spec, counts in zip(op.signature.operands, program.plan.strategies.get(op.label, ())):
            assert all(count <= size for count, size in zip(counts, spec.shape))


def lookup(width):
    return module(
        lambda b, ids, table: b.gather(table, ids, dims=(0,), name="lookup"),
        ids=((32, 4096), "i32", "data"),
        table=((1000, width), "bf16", "parameter"),
    )


@pytest.mark.parametrize("pieces", [1, 32])
def test_a_lookup_takes_the_time_and_the_memory_of_what_it_writes(pieces):
    """The search starts from a split batch, so it would keep that even if lookups were free."""
    cluster, pins = parcomp.Cluster.named("h100:4x8"), {"lookup": ((1, 1), (pieces, 1))}
    plan = parcomp.parallelize(lookup(4096), cluster=cluster, pins=pins).plan
    written = 32 * 4096 * 4096 * 2 // pieces
    assert not plan.collectives
    assert 1 <= plan.step_seconds * cluster.memory_bandwidth / written <= 2
    assert plan.peak_memory >= written


@pytest.mark.parametrize("width", [4096, 100])
def test_the_search_is_offered_no_more_pieces_than_elements(width):
    graph = Graph(Function(parcomp.PassManager("infer-batch").run(lookup(width)).lowered))
    infos = node_infos(graph, graph.placements, graph.ancestors(graph.outputs))
    generator = CandidateGenerator(infos, Prices(parcomp.Cluster.named("h100:32x8")), False)
    mesh = mesh_of(256)
    current = [all_replicated(mesh)] * len(infos)
    *_, offered = generator.generate(mesh, current, {0: recipes.anything}, keep_current=False)
    counts = {layout.counts for layout in offered.slots[-1].layouts}
    assert counts == {(1, 1, 1), (1, 256, 1), (1, 1, 256 if width >= 256 else 1)}


def test_the_step_time_includes_the_gradient_all_reduce():
    """The link is so slow that local work cannot make up for a missing collective."""
    cluster = slow(2, bandwidth=1e6)
    options = {"cluster": cluster, "mode": "data-parallel", "train": True}
    plan = parcomp.parallelize(dense(8, 1024), **options).plan
    gradient = 1024 * 1024 * 4
    assert plan.bytes_sent >= gradient
    sending = plan.bytes_sent / cluster.links[0].bandwidth
    assert sending <= plan.step_seconds <= 1.1 * sending


def test_the_search_avoids_a_gradient_all_reduce_that_costs_more_than_it_saves():
    options = {"cluster": slow(2, bandwidth=1e7), "pins": {"w": (1, 1)}, "train": True}
    plan = parcomp.parallelize(dense(8, 1024), fully_use_devices=False, **options).plan
    activations = 8 * 1024 * 4
    assert plan.bytes_sent < 2 * activations


def test_a_larger_all_gather_never_costs_less():
    def seconds(elements):
        model = module(lambda b, x: b.relu(x, strategy=[[1]]), x=((elements,), "f32", "data"))
        options = {"cluster": "h100:8x8", "pins": {"x": (64,)}}
        plan = parcomp.parallelize(model, **options).plan
        assert [collective.kind for collective in plan.collectives] == ["all_gather"]
        return plan.step_seconds, plan.rows.timing.stages[0].busy(LINK)

    for times in zip(*(seconds(1 << power) for power in range(8, 28))):
        assert all(less < more for less, more in itertools.pairwise(times))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "all_reduce", "all_to_all"])
def test_the_price_of_a_collective_itself_rises_with_its_size(kind, preset):
    """In a whole step, the growing local work would hide a price that falls."""
    prices = Prices(parcomp.Cluster.named(f"{preset}:8x4"))
    for axis in (Axis(4, 1), Axis(8, 4), Axis(32, 1)):
        sizes = [round(2 ** (eighths / 8)) for eighths in range(64, 256)]
        times = [prices.collective(Traffic(kind, (axis,), n, axis.size), 1).seconds for n in sizes]
        assert all(less < more for less, more in itertools.pairwise(times))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("axis", [Axis(8, 8), Axis(64, 1)], ids=str)
def test_the_search_pays_more_for_a_larger_all_gather_across_eight_nodes(axis, preset):
    prices, split = Prices(parcomp.Cluster.named(f"{preset}:8x8")), Layout(((axis,),))
    specs = [parcomp.Spec((size // 4,), "f32") for size in (10**6, 1 << 20, 2 * 10**6, 2 << 20)]
    times = [prices.reshard(x, split, Layout.whole(1), False).communication for x in specs]
    assert all(less < more for less, more in itertools.pairwise(times))


def test_a_checkpoint_with_an_empty_piece_loads(tmp_path):
    pytest.importorskip("safetensors")
    vector, layout = np.arange(6, dtype=np.float32), Layout(grid((4,)))
    pieces = {rank: cut(vector, layout, rank) for rank in range(4)}
    checkpoint.save(tmp_path, {"v": checkpoint.Sharded(parcomp.Spec((6,), "f32"), layout, pieces)})
    saved = checkpoint.Checkpoint(tmp_path)
    assert np.array_equal(saved.read("v"), vector)
    assert all(np.array_equal(saved.read("v", layout, rank), pieces[rank]) for rank in pieces)
