"""The search under the time model: start from the expert recipes, and improve on the best."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

from parcomp.analysis.graph import Graph
from parcomp.analysis.liveness import profile
from parcomp.analysis.phases import infer_phases
from parcomp.analysis.strategies import divisors, strategy_of
from parcomp.api.options import Options
from parcomp.cost.cluster import Cluster
from parcomp.cost.prices import Timing
from parcomp.cost.step import Step
from parcomp.errors import ParcompError
from parcomp.search.outcome import Alternative, Baseline, Outcome, out_of_memory
from parcomp.search.timed import mesh as meshes
from parcomp.search.timed import recipes
from parcomp.search.timed.cost_graph import Network
from parcomp.search.timed.descent import Descent, Draft
from parcomp.search.timed.mesh import COPY, Mesh, cut_at, mesh_of
from parcomp.sharding.layout import Layout, is_plain
from parcomp.sharding.rule import RESULT, Placement
from parcomp.solver import Problem
from parcomp.support.units import show_bytes

_SMALL = 300
"""Up to this many classes, the search also tries every prime digit, and axes in pairs."""
_NEAR, _NEAR_GIVEN = 0.85, 0.5
"""An estimate within this ratio of the cluster's memory, or of a limit that the user gave, is
checked on the lowered program."""
_SPACE = "all placements of this program"

Drafts = dict[str, list[Draft]]


def _tensor_degrees(step: Step, cluster: Cluster) -> list[int]:
    """The degrees that an expert would try: within a node, or as needed to occupy all devices."""
    devices, node = cluster.devices, min(cluster.links[0].size, 16)
    atoms = (a for k in step.kinds if k.role == "data" for own in k.atoms for a in own)
    batch = next((atom.end // atom.start for atom in atoms if atom.kind == "batch"), 1)
    degrees = divisors(devices)[1:]
    enough = [degree for degree in degrees if devices // degree <= batch]
    near = [degree for degree in enough if degree <= max(node, 2 * enough[0])]
    return near if len(near) <= 4 else [near[0], *near[-3:]]


def _recipes(descent: Descent, cluster: Cluster) -> Iterator[tuple[str, Draft]]:
    """The leanest come first, in case time runs out."""
    flat = mesh_of(cluster.devices)
    yield "fsdp", descent.follow(flat, [recipes.fsdp])
    yield "zero1", descent.follow(flat, [recipes.zero1])
    yield "data-parallel", descent.follow(flat, [recipes.data_parallel])
    for degree in _tensor_degrees(descent.step, cluster)[::-1] or [1]:
        mesh = mesh_of(cluster.devices // degree, degree)
        if len(mesh) < 2:
            draft = descent.follow(mesh, [recipes.megatron])
            yield from (("megatron", draft), ("megatron+fsdp", draft))
        else:
            draft = descent.follow(mesh, [recipes.data_parallel, recipes.megatron])
            yield "megatron", draft
            yield "megatron+fsdp", descent.follow(mesh, [recipes.fsdp], draft)


def _baselines(descent: Descent, drafts: Sequence[tuple[str, Draft]]) -> dict[str, Baseline]:
    found = {}
    for name in ("data-parallel", "zero1", "fsdp", "megatron", "megatron+fsdp"):
        draft = min((draft for recipe, draft in drafts if recipe == name), key=descent.rank)
        seconds, _, _, sent, peak, _ = draft.estimate
        shape = "x".join(str(axis.size) for axis in draft.mesh) or "1"
        found[name] = Baseline(seconds, sent, peak, peak <= descent.limit, shape)
    return found


def _pinned_borders(step: Step) -> list[int]:
    return [b for kind in step.kinds if kind.fixed for b in meshes.borders(kind.fixed.axes)]


def _finer(mesh: Mesh, devices: int, strides: Sequence[int], most: int) -> Mesh:
    """`mesh` with as many of these borders as keep it to `most` axes."""
    for stride in strides:
        trial = cut_at(devices, [*meshes.borders(mesh), stride])
        mesh = trial if len(trial) <= most else mesh
    return mesh


def _improved(descent: Descent, cluster: Cluster, starts: list[Draft], options: Options) -> Draft:
    """Sweeps stop at local optima, so the best start on each of several meshes is swept."""
    step, devices = descent.step, cluster.devices
    recipe = recipes.busy if options.fully_use_devices else recipes.free
    small = len(step.kinds) <= _SMALL
    by_mesh: dict[Mesh, Draft] = {}
    for draft in sorted(starts, key=descent.rank):
        by_mesh.setdefault(draft.mesh, draft)
    levels = list(itertools.accumulate((link.size for link in cluster.links), int.__mul__))
    wanted = [*_pinned_borders(step), *levels]
    drafts = [
        descent.descend(draft, recipe) for draft in list(by_mesh.values())[: 6 if small else 2]
    ]
    drafts.sort(key=descent.rank)
    for draft in drafts[: 3 if small else 1]:
        finer = _finer(draft.mesh, devices, [*wanted, *divisors(devices) * small], 3 + small)
        if finer != draft.mesh:
            draft = descent.descend(descent.on(draft, finer), recipe, rounds=2 if small else 1)
        drafts.append(
            descent.descend(draft, recipe, together=2) if small and draft.mesh[1:] else draft
        )
    best = min(drafts, key=descent.rank)
    return descent.descend(best, recipe, rounds=4) if descent.rank(best)[0] else best


class _Search:
    def __init__(self, graph: Graph, options: Options) -> None:
        assert options.cluster is not None
        self.graph, self.options, self.cluster = graph, options, options.cluster
        self.limit = options.memory_limit or self.cluster.memory
        self.deadline = time.monotonic() + (options.time_limit or math.inf)
        self.timing = Timing(self.cluster, options.fusion_bytes)
        self.descent = self._descent(graph.placements, self.deadline)
        self.recipes: list[tuple[str, Draft]] = []
        self.unpinned = [
            placement if n < graph.first_op and graph.arguments[n].role == "batch" else None
            for n, placement in enumerate(graph.placements)
        ]
        self.is_pinned = self.unpinned != graph.placements

    def _descent(self, fixed: Sequence[Placement | None], deadline: float = math.inf) -> Descent:
        network = Network(Step(self.graph, self.timing, fixed), self.options.plain_boundaries)
        return Descent(network, self.limit, deadline)

    def best(self) -> Draft:
        descent, found = self.descent, []
        for name, draft in _recipes(descent, self.cluster):
            found.append((name, draft))
            if descent.late:
                break
        else:
            self.recipes = [] if self.is_pinned else found
        starts = [draft for _, draft in found]
        leader = min(starts, key=descent.rank)
        overflow, seconds = descent.rank(leader)
        if not overflow and seconds * (1 - self.options.gap) <= descent.step.bounds()[0]:
            return leader
        pinned = cut_at(self.cluster.devices, _pinned_borders(descent.step))
        if len(pinned) > 1:
            starts.append(descent.follow(pinned, [recipes.free] * len(pinned)))
        return _improved(descent, self.cluster, starts, self.options)

    def default(self) -> Draft:
        """What no pin decides is split by batch."""
        mesh = mesh_of(self.cluster.devices)
        if not self.is_pinned or self.options.mode == "data-parallel":
            return self.descent.follow(mesh, [recipes.data_parallel])
        mesh = cut_at(self.cluster.devices, _pinned_borders(self.descent.step))
        draft = self.descent.follow(mesh_of(self.cluster.devices), [recipes.data_parallel])
        return self.descent.descend(self.descent.on(draft, mesh), recipes.by_batch)

    def place(self, draft: Draft) -> None:
        for node, own in enumerate(self.descent.step.classes.tolist()):
            if not self.graph.is_source(node):
                self.graph.placements[node] = draft.placements[own]

    def peak(self, draft: Draft, measure: Callable[[], int]) -> int:
        """Places the draft. Near the limit the real program decides, as estimates miss a little."""
        self.place(draft)
        near, estimate = _NEAR_GIVEN if self.options.memory_limit else _NEAR, draft.estimate.peak
        return measure() if near * self.limit < estimate < self.limit / near else estimate

    def checked(self, draft: Draft, measure: Callable[[], int]) -> Draft:
        """Without a search, a plan may outgrow the cluster, but not a limit that the user gave."""
        if (peak := self.peak(draft, measure)) > self.limit:
            cause = f"this plan needs {show_bytes(peak)} a device, over {show_bytes(self.limit)}"
            if self.options.memory_limit:
                fix = "raise the memory limit, or let the mode auto search for a plan"
                raise ParcompError(f"{cause}; {fix}", self.graph.function.place)
            self.graph.warn(cause)
        return draft

    def fitted(self, draft: Draft, measure: Callable[[], int]) -> Draft:
        for _ in range(4):
            if (peak := self.peak(draft, measure)) <= self.limit:
                return draft
            if self.descent.rank(draft)[0]:
                break
            self.descent.limit = draft.estimate.peak - (peak - self.limit) - self.limit // 200
            self.descent.deadline = math.inf
            draft = _improved(self.descent, self.cluster, [draft], self.options)
            draft = min([draft, *(recipe for _, recipe in self.recipes)], key=self.descent.rank)
        step = self.descent.step
        _, sizes = step.bounds()
        held = profile(step.starts, step.lasts, sizes, len(sizes) + 1)
        live = (step.starts <= held.argmax()) & (held.argmax() <= step.lasts)
        tensors = [(node, math.ceil(sizes[node])) for node in live.nonzero()[0].tolist()]
        raise out_of_memory(self.graph, self.limit, int(held.max()), tensors, peak)

    def baselines(self) -> dict[str, Baseline]:
        descent = self.descent if not self.is_pinned else self._descent(self.unpinned)
        descent.limit = self.limit
        return _baselines(descent, self.recipes or list(_recipes(descent, self.cluster)))

    def problem(self, draft: Draft) -> Problem:
        """That of the innermost mesh axis, with the others held as the plan has them."""
        ruled: dict[int, recipes.Recipe] = {len(draft.mesh) - 1: recipes.free} if draft.mesh else {}
        menus = self.descent.network.menus(draft.mesh, draft.choices, ruled, keep=True)
        return self.descent.problem(draft, menus, self.descent.weight(draft))[0]

    def op_seconds(self, node: int) -> float:
        step, placement = self.descent.step, self.graph.placements[node]
        kind = step.kinds[step.classes[node]]
        return self.timing.op(kind.signature, placement, kind.touches).compute if placement else 0.0

    def alternatives(self, node: int, mesh: Mesh) -> list[Alternative]:
        graph, signature = self.graph, self.graph.signatures[node]
        step = Step(graph, self.timing, graph.placements, apart=node)
        placements = [kind.fixed or kind.signature.rule.replicated for kind in step.kinds]
        own = int(step.classes[node])
        borders = meshes.borders((*placements[own].axes, *mesh))
        mesh = _finer(mesh_of(graph.devices), graph.devices, borders, 3)
        mesh = mesh if len(mesh) > 1 else _finer(mesh, graph.devices, divisors(graph.devices), 2)
        rows = itertools.product((*meshes.options(step.kinds[own].atoms), COPY), repeat=len(mesh))
        others = (
            meshes.placement_of(signature.rule, mesh, row) for row in itertools.islice(rows, 250)
        )
        entries: list[Alternative] = []
        for placement in dict.fromkeys([placements[own], *filter(None, others)]):
            placements[own], layouts = placement, signature.rule.layouts(placement)
            if not entries or not meshes.leaves_devices_empty(signature.rule, placement):
                seconds = step.estimate(placements).seconds
                entries.append(
                    Alternative(strategy_of(signature, layouts), layouts, seconds, not entries)
                )
        return [entries[0], *sorted(entries[1:], key=lambda entry: entry.cost)]


def _arrive_as_used(graph: Graph, plain: bool) -> None:
    undecided = [node for node in range(graph.first_op) if not graph.placements[node]]
    graph.arrive_as_first_used()
    for node in undecided:
        shape, layout = graph.spec(node).shape, graph.layouts(node)[RESULT]
        kept = not plain or is_plain(shape, layout)
        graph.placements[node] = Placement((layout if kept else Layout.whole(len(shape))).dims)


def search(graph: Graph, options: Options, searched: bool, measure: Callable[[], int]) -> Outcome:
    """Places all undecided nodes. `measure` gives the true peak memory of the graph as placed."""
    infer_phases(graph)
    if not searched and all(graph.placements[node] for node in graph.computed):
        _arrive_as_used(graph, options.plain_boundaries)
    run = _Search(graph, options)
    draft = run.fitted(run.best(), measure) if searched else run.checked(run.default(), measure)
    seconds, peak = draft.estimate.seconds, draft.estimate.peak
    bound = run.descent.step.bounds()[0]
    optimal = seconds <= bound * (1 + 1e-12)
    return Outcome(
        seconds,
        seconds if optimal else bound,
        optimal,
        _SPACE,
        lambda: run.problem(draft),
        peak,
        run.op_seconds,
        lambda node: run.alternatives(node, draft.mesh),
        run.baselines,
    )
