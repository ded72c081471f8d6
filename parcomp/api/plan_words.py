"""A plan in the words of the field. All of it is read off the placements."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from parcomp.analysis.arithmetic import (
    ContextParallelism,
    Degrees,
    context_parallelism,
    model_flops,
    parallelism,
    products,
)
from parcomp.analysis.graph import Graph
from parcomp.analysis.tensor_kinds import GRADIENTS, OPTIMIZER_STATE, WEIGHTS, TensorKinds
from parcomp.api.module_names import ModuleNames, folded, pattern_of
from parcomp.api.options import Options, objectives_of
from parcomp.dialects.nn.indexing import GatherOp
from parcomp.ir.memory_record import FUSED_ATTENTION, LOSS_PARTS, MICRO_BATCHES, RECOMPUTE
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.passes.training.set_precision import PRECISION
from parcomp.sharding.layout import Layout, count
from parcomp.support.units import counted

_NOTABLE_SHARE = 0.05
"""A smaller share of the arithmetic or of the bytes is not worth a clause."""
_VISIBLE_SHARE = 0.01
"""Shares that fall short of the whole by less than this add up, but for their rounding."""
_MOST_NAMED = 4
_WORD = re.compile(r"[^\W\d_]")
_PARALLELISM = {
    "data": "data parallel",
    "expert": "expert parallel",
    "tensor": "tensor parallel",
    "sequence": "sequence split",
    "spatial": "images split",
}


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _notable(amounts: Counter[str]) -> list[tuple[str, float]]:
    """The largest shares, and at least one."""
    total = sum(amounts.values()) or 1
    first, *others = [(words, n / total) for words, n in amounts.most_common(_MOST_NAMED)]
    return [first, *(other for other in others if other[1] >= _NOTABLE_SHARE)]


def _leave_a_rest(shares: Iterable[tuple[str, float]]) -> bool:
    return sum(share for _, share in shares) <= 1 - _VISIBLE_SHARE


def _degrees_text(degrees: Degrees, devices: int, is_context: bool) -> str:
    parts, copies = [], devices
    words = _PARALLELISM | ({"sequence": "context parallel"} if is_context else {})
    for kind, degree in degrees._asdict().items():
        if degree > 1:
            parts.append(f"{words[kind]} {degree} ways")
            copies //= degree
    if copies > 1:
        parts.append(f"repeated on {copies} devices")
    return " x ".join(parts)


def _attention_text(way: ContextParallelism) -> str:
    parts = []
    if way.to_heads > 1:
        parts.append(f"exchanges the sequence for heads {way.to_heads} ways (Ulysses)")
    if way.queries > 1:
        balance = ", balanced in a zigzag" if way.zigzag else ""
        parts.append(f"splits its queries {way.queries} ways and gathers its keys{balance}")
    return f"attention {', and '.join(parts)}" if parts else ""


def _splits(kinds: TensorKinds) -> Iterator[str]:
    ways: Counter[str] = Counter()
    for way, amount in context_parallelism(kinds).items():
        ways[_attention_text(way)] += amount
    of_attention = [words for words, _ in _notable(ways) if words] if ways else []
    work: Counter[str] = Counter()
    for degrees, amount in parallelism(kinds).items():
        work[_degrees_text(degrees, kinds.graph.devices, bool(of_attention))] += amount
    if work:
        shares = _notable(work)
        for words, share in shares:
            is_all = share > 1 - _VISIBLE_SHARE
            yield words if is_all else f"{words} for {share:.0%} of the arithmetic"
        if _leave_a_rest(shares):
            yield "other splits for the rest"
    yield from of_attention


def _sharding(graph: Graph, tensors: Iterable[tuple[int, Layout]]) -> str | None:
    sizes: Counter[str] = Counter()
    for node, layout in tensors:
        shards = count(layout.axes)
        words = f"sharded {shards} ways" if shards > 1 else "replicated"
        sizes[words] += graph.spec(node).nbytes
    if not sizes:
        return None
    shares = _notable(sizes)
    if shares[0][1] > 1 - _NOTABLE_SHARE:
        return shares[0][0]
    rest = ["the rest otherwise"] * _leave_a_rest(shares)
    return listed([f"{share:.0%} {words}" for words, share in shares] + rest)


def _kept_gradients(kinds: TensorKinds) -> list[tuple[int, Layout]]:
    """The running sums of a loop over micro-batches, or else the gradients as they are read."""
    graph, of_node = kinds.graph, kinds.of_node
    carries = [
        (port, graph.layout(port))
        for loop in graph.loops
        if loop.op.attribute("batch_dims") is not None
        for port in loop.inputs[: loop.op.carries]
        if of_node[port] == GRADIENTS
    ]
    if carries:
        return carries
    read = {
        node: graph.layouts(user)[slot]
        for node in graph.computed
        if of_node[node] == GRADIENTS
        for user, slot in graph.uses[node]
        if of_node[user] != GRADIENTS and graph.spec(user).shape
    }
    for k, node in enumerate(graph.outputs):
        if of_node[node] == GRADIENTS:
            read[node] = graph.output_layout(k)
    return list(read.items())


def _gathering(kinds: TensorKinds) -> str | None:
    """When products and lookups get larger pieces of the weights than a device stores."""
    graph = kinds.graph
    when: dict[int, str] = {}
    lookups = (node for node in graph.computed if graph.signatures[node].kind is GatherOp)
    for node in (*products(graph), *lookups):
        for operand, needed in zip(graph.operands[node], graph.layouts(node)):
            weight = kinds.weight_of.get(operand)
            if weight is None or count(graph.layout(weight).axes) <= count(needed.axes):
                continue
            is_ready = count(graph.layout(operand).axes) <= count(needed.axes)
            when.setdefault(weight, "once a step (ZeRO)" if is_ready else "for each use (FSDP)")
    sizes: Counter[str] = Counter()
    for weight, words in when.items():
        sizes[words] += graph.spec(weight).nbytes
    total = sum(graph.spec(node).nbytes for node in kinds.arguments(WEIGHTS)) or 1
    shares = [(words, size / total) for words, size in sizes.most_common()]
    if not shares or shares[0][1] < _NOTABLE_SHARE:
        return None
    if shares[0][1] > 1 - _NOTABLE_SHARE:
        return f"weights gathered {shares[0][0]}"
    (words, share), *others = (each for each in shares if each[1] >= _VISIBLE_SHARE)
    parts = [f"{share:.0%} of the weights gathered {words}"]
    parts += [f"{share:.0%} {words}" for words, share in others]
    return listed(parts + ["the rest used as stored"] * _leave_a_rest(shares))


def _state(kinds: TensorKinds) -> Iterator[str]:
    graph = kinds.graph

    def stored(kind: str) -> str | None:
        nodes = (node for node in kinds.arguments(kind) if graph.spec(node).shape)
        return _sharding(graph, ((node, graph.layout(node)) for node in nodes))

    shardings = {
        "weights": stored(WEIGHTS),
        "gradients": _sharding(graph, _kept_gradients(kinds)),
        "optimizer state": stored(OPTIMIZER_STATE),
    }
    for sharding in dict.fromkeys(filter(None, shardings.values())):
        clause = f"{listed([k for k, own in shardings.items() if own == sharding])} {sharding}"
        is_zero = shardings["weights"] == "replicated" != sharding
        yield f"{clause} (ZeRO)" if is_zero else clause
    if gathering := _gathering(kinds):
        yield gathering


def _costly_reasons(graph: Graph) -> list[str]:
    """Why further loops run. A loop without products, as one that counts labels, costs little."""
    heavy = set(products(graph))
    costly = (loop.op for loop in graph.loops if not heavy.isdisjoint(loop.body))
    return [reason for op in costly if (reason := op.attribute("reason"))]


def _largest_part(total: int, parts: int) -> str:
    return f"up to {total // parts + 1}" if total % parts else str(total // parts)


def _micro_batches(kinds: TensorKinds) -> Iterator[str]:
    graph = kinds.graph
    trips = graph.function.setting(MICRO_BATCHES, 1)
    if trips > 1 and kinds.examples:
        rows = -(-kinds.examples // trips)
        # Split experts take rows from the examples of other devices, so they tell nothing here.
        splits = [degrees for degrees, _ in parallelism(kinds).most_common()]
        usual = next((degrees for degrees in splits if degrees.expert == 1), splits[0])
        each = f", {_largest_part(rows, usual.data)} a device" if usual.data > 1 else ""
        yield f"{trips} micro-batches of {_largest_part(kinds.examples, trips)}{each}"
    elif trips > 1:
        yield f"{trips} micro-batches"
    if reasons := _costly_reasons(graph):
        named = [reason.removeprefix("later ops need all of ") for reason in reasons]
        if len(named) > _MOST_NAMED:
            named[_MOST_NAMED:] = [f"{len(named) - _MOST_NAMED} more"]
        loops = "a further loop" if len(reasons) == 1 else f"{len(reasons)} further loops"
        yield f"{loops}, as later ops need all of {listed(named)}"


def _recomputed(graph: Graph, names: ModuleNames) -> Iterator[str]:
    """Names the modules, or else the kinds of op, that spare the most bytes."""
    replays = [node for node in graph.computed if graph.op(node).attribute("replays")]
    if not replays:
        return
    modules: dict[str, dict[str, None]] = {}
    sizes: Counter[str] = Counter()
    for node in replays:
        module = names.module(node)
        if module and not _WORD.search(module):
            module = None  # A position in a list of weights tells less than the kind of op.
        family = pattern_of(module) if module else graph.op(node).name.partition(".")[2]
        modules.setdefault(family, {})[module or graph.name(node)] = None
        sizes[family] += graph.spec(node).nbytes * graph.trips[node]
    replayed_products = {names.module(n) for n in replays if graph.signatures[n].rule.flops}
    kept_products = {names.module(node) for node in products(graph)} - replayed_products
    parts = []
    for family, _ in sizes.most_common(_MOST_NAMED):
        members = list(modules[family])
        name = folded(members) if pattern_of(members[0]) == family else family
        short = name.rpartition("*.")[2]
        short = short if _WORD.search(short) else name
        if members[0] in kept_products:
            short = f"part of {short}"
        parts.append(f"{short} x{len(members)}" if len(members) > 1 else short)
    if len(sizes) > _MOST_NAMED:
        parts.append(counted(len(sizes) - _MOST_NAMED, "smaller part"))
    extra = sum(graph.signatures[node].rule.flops * graph.trips[node] for node in replays)
    share = extra / (model_flops(graph).total() or 1)
    price = f" ({share:.1%} more arithmetic)" if extra else ""
    by_rule = {"full": "whole layers", "selective": "all but the products of each layer"}
    if what := by_rule.get(graph.function.setting(RECOMPUTE)):
        yield f"{what} recomputed{price}"
    else:
        yield f"recomputed: {listed(parts)}{price}"


def workload(graph: Graph, options: Options) -> str | None:
    """The parameters, the tokens and the optimizer, if the module came from a config."""
    batch, seq = (graph.function.setting(f"parcomp.{key}") for key in ("batch", "seq"))
    if type(batch) is not int or type(seq) is not int:
        return None
    size = sum(graph.spec(n).size for n, a in enumerate(graph.arguments) if a.role == "parameter")
    optimizers = [type(o.optimizer).__name__ for o in objectives_of(options) if o.optimizer]
    if optimizers:
        training = f"trained with {listed(optimizers)}"
    else:
        training = "with a backward pass" if "backward" in graph.phases else "no training"
    sizes = f"{counted(batch, 'sequence')} x {seq:,} tokens a step"
    return f"{size:,} parameters, {sizes}, {training}"


def pipeline_clause(pipeline: Pipeline, bubble: float) -> str:
    devices, schedule = counted(pipeline.devices, "device"), pipeline.tasks.record.schedule
    stages = f"a pipeline of {pipeline.stages} stages of {devices}"
    return f"{stages}, {schedule} schedule, {bubble:.1%} bubble"


def clauses(kinds: TensorKinds, names: ModuleNames) -> list[str]:
    graph = kinds.graph
    words = [*_splits(kinds), *_state(kinds)] if graph.devices > 1 else []
    if graph.function.ranks == 1:
        words.append("on one device")
    words += [*_micro_batches(kinds), *_recomputed(graph, names)]
    if (parts := graph.function.setting(LOSS_PARTS, 1)) > 1:
        words.append(f"the loss in {parts} parts")
    if not graph.function.setting(FUSED_ATTENTION, True):
        words.append("attention not fused")
    if precision := graph.function.setting(PRECISION):
        words.append(f"{precision} precision")
    elif dtypes := [dtype for dtype, _ in model_flops(graph).most_common()]:
        words.append(f"products in {listed(dtypes)}")
    return words or ["nothing to compute"]
