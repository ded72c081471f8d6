"""A finished plan, as people and programs read it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from parcomp.analysis.peak_tensors import bytes_by_kind
from parcomp.analysis.routed_rows import assumed_imbalance
from parcomp.analysis.strategies import strategy_of
from parcomp.api import plan_file
from parcomp.api.options import AUTO
from parcomp.api.plan_rows import PlanRows
from parcomp.api.timing import beside_plan
from parcomp.api.tool_settings import Settings, of_both_tools
from parcomp.cost.cluster import expected_error
from parcomp.dialects.dist import DistOp, traffic_of
from parcomp.dialects.expert_parallel import ExpertParallelOp, stray_traffic
from parcomp.dialects.nn.base import Fused
from parcomp.errors import ParcompError, suggest
from parcomp.ir.function import Function
from parcomp.ir.memory_record import MICRO_BATCHES, RECOMPUTE
from parcomp.ir.op import Op, Signature, place_of
from parcomp.passes.lowering.pipeline import Pipeline
from parcomp.passes.planning.pricing import Pricing
from parcomp.passes.training.decompose import expansion
from parcomp.passes.training.expansion import step_name
from parcomp.pipeline.instructions import Send
from parcomp.pipeline.record import PipelineRecord
from parcomp.search.classic.collectives import Priced
from parcomp.search.outcome import BEST_RECIPE, Alternative, Baseline, OutOfMemory, RecipeCost
from parcomp.sharding.layout import Axes, Axis
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Dims
from parcomp.support.files import StrPath, write_text
from parcomp.support.units import show_bytes, show_seconds

_ROUNDING = 1 + 1e-9
"""Two sums of the same seconds may differ by this factor."""


class Collective(NamedTuple):
    """One op of the lowered program that communicates."""

    kind: str
    bytes: int
    """The larger of its operand and its result, on one device."""
    group_size: int
    bytes_sent: float
    """By one device in all its `runs`, with ring algorithms."""
    axes: Axes
    phase: str
    reason: str
    place: str | None
    runs: int = 1
    """How often a step runs it, which is more than once in a loop."""
    stage: int = 0
    """The stage of a pipeline whose devices run it. For a `send`, the one that sends."""


_WHY = {
    "all_reduce": "combines the partial results",
    "reduce_scatter": "combines the partial results and splits them",
    "all_gather": "joins the pieces",
    "all_to_all": "moves the split to another dim",
    "permute": "hands pieces to other devices",
    "exchange": "recuts the pieces",
}


def _phase_of(collective: Op) -> str:
    """A loop over micro-batches holds both passes, and the sums that it gives are gradients."""
    value: Any = collective.inputs[0]
    while isinstance(maker := value.owner, Op) and collective.phase == "forward":
        if maker.has_body:
            yielded = maker.body.outputs[value.index].owner
            return yielded.phase if isinstance(yielded, Op) else maker.phase
        if maker.label or len(maker.inputs) != 1:
            break
        value = maker.inputs[0]  # Lowering has put this op between them.
    return collective.phase


def collectives_of(lowered: Function) -> list[Collective]:
    found = []
    for op in lowered.walk():
        if isinstance(op, DistOp) and op.communicates:
            moved, width = traffic_of(op)
            reason = (
                f"{_WHY.get(op.kind, 'reshards')}: {op.attribute('reason', 'as the program says')}"
            )
            sizes = moved.elements * width, moved.group_size, moved.sent * width * op.runs
            phase, place = _phase_of(op), place_of(op.location)
            found.append(Collective(op.kind, *sizes, moved.axes, phase, reason, place, op.runs))
        elif isinstance(op, ExpertParallelOp):
            reason = f"takes stray rows to their experts: {op.label}"
            for moved, width, rounds in stray_traffic(op.signature):
                runs, place = rounds * op.runs, place_of(op.location)
                sizes = moved.elements * width, moved.group_size, moved.sent * width * runs
                found.append(
                    Collective(moved.kind, *sizes, moved.axes, op.phase, reason, place, runs)
                )
    return found


def _pipeline_collectives(pipeline: Pipeline) -> list[Collective]:
    """Those inside the tasks, and a `send` for each tensor that goes to another stage."""
    found = []
    for task, module in zip(pipeline.tasks.tasks, pipeline.modules):
        for each in collectives_of(Function(module)):
            runs, sent = each.runs * task.trips, each.bytes_sent * task.trips
            found.append(each._replace(runs=runs, bytes_sent=sent, stage=task.stage))
    for stage, instructions in enumerate(pipeline.instructions):
        sends = Counter((x.key[0], x.peer) for x in instructions if isinstance(x, Send))
        for (bundle, peer), runs in sends.items():
            # The two ranks differ as if by one digit, which tells the links that they cross.
            axes = (Axis(2, abs(peer - stage) * pipeline.devices),)
            for value, spec in zip(pipeline.bundles.values[bundle], pipeline.bundles.specs[bundle]):
                name, maker = pipeline.tasks.chunks.named_origin(value)
                phase, place = (
                    (maker.phase, place_of(maker.location)) if maker else ("forward", None)
                )
                reason = f"passes from stage {stage} to stage {peer}: {name}"
                sizes = spec.nbytes, 2, spec.nbytes * runs
                found.append(Collective("send", *sizes, axes, phase, reason, place, runs, stage))
    return found


class Plan:
    """What was decided and what it costs. docs/commands.md explains each figure.

    `cost` is in the classic model's units, or in seconds under the time model. No plan in `space`
    costs less than `lower_bound`. `rows` has the tables that reports are made of.
    """

    def __init__(
        self,
        pricing: Pricing,
        final: Function,
        composites: Mapping[str, Signature],
        seconds: float,
        search: Callable[[], Plan] | None = None,
    ) -> None:
        """`search` plans the same model without the recipe that this plan follows."""
        self._graph, self._outcome, self._model = pricing
        self._options = self._model.options
        self._final, self._composites, self._search = final, composites, search
        self.rows = PlanRows(pricing, final)
        function = self._graph.function
        self.stages: int = function.stages
        self.schedule: str | None = (
            PipelineRecord.of(function).schedule if self.stages > 1 else None
        )
        self.seconds = seconds
        self.devices: int = function.ranks
        self.cost_model: str = self._model.name
        self.cluster = self._model.cluster
        self.cost: float = self.rows.timing.seconds if self.rows.timing else self._outcome.cost
        # An estimate that reaches the bound proves nothing if the schedule falls short of it.
        self.optimal: bool = self._outcome.optimal and self.cost <= self._outcome.cost * _ROUNDING
        self.lower_bound: float = self.cost if self.optimal else self._outcome.lower_bound
        self.space: str = self._outcome.space
        self.cut_short: str | None = self._outcome.cut_short
        self.step_seconds: float | None = self.cost if self.cluster else None
        self.micro_batches: int = self._graph.function.setting(MICRO_BATCHES, 1)
        default = AUTO if self._model.plans_whole_step else "none"
        self.recipe: str | None = str(self._outcome.recipe) if self._outcome.recipe else None
        self.recompute: str = self._graph.function.setting(RECOMPUTE, default)
        self.expert_imbalance: float | None = assumed_imbalance(self._graph)

    def __str__(self) -> str:
        cost = f"{show_seconds(self.cost)} a step" if self.cluster else f"cost {self.cost:,.2f}"
        machine = self.cluster.name if self.cluster else f"{self.devices} devices"
        memory = (
            f"{show_bytes(self.peak_memory)} a device{'' if self.fits else ', which is too much'}"
        )
        return f"Plan for {machine}: {self.summary}; {cost}; {memory}"

    def __repr__(self) -> str:
        return f"<{self}>"

    @cached_property
    def strategies(self) -> dict[str, list[list[int]]]:
        """For each op by name, a list of split counts for each operand."""
        graph = self._graph
        layouts = {graph.name(node): graph.layouts(node) for node in graph.computed}
        found = {
            graph.name(n): strategy_of(graph.signatures[n], graph.layouts(n))
            for n in graph.computed
        }
        for name, composite in self._composites.items():
            if issubclass(composite.kind, Fused) and name in layouts:
                continue
            if self._model.plans_whole_step and (boundary := _boundary(name, composite, layouts)):
                found[name] = strategy_of(composite, boundary)
        return {name: [list(counts) for counts in strategy] for name, strategy in found.items()}

    @cached_property
    def slices(self) -> dict[str, Dims]:
        """For each argument, the shape of the shard that a device holds."""
        pairs = zip(self._final.arguments, self._final.input_specs)
        return {
            a.name: a.layout.local_shape(spec.shape) if a.layout else spec.shape
            for a, spec in pairs
        }

    @cached_property
    def collectives(self) -> list[Collective]:
        pipeline = self.rows.pipeline
        if pipeline:
            return _pipeline_collectives(pipeline)
        return collectives_of(self.rows.lowered if self._final.is_local else self._final)

    @cached_property
    def argument_stages(self) -> dict[str, int]:
        """For each argument, the stage whose devices hold it."""
        pipeline, names = self.rows.pipeline, [a.name for a in self._final.arguments]
        return dict(zip(names, pipeline.tasks.argument_stages if pipeline else [0] * len(names)))

    @property
    def bytes_sent(self) -> int:
        """By a device of the stage that sends the most."""
        sent = [0.0] * self.stages
        for collective in self.collectives:
            sent[collective.stage] += collective.bytes_sent
        return round(max(sent))

    @cached_property
    def peak_memory(self) -> int:
        if self.rows.pipeline:
            return self.rows.pipeline.fullest.peak
        return self._model.peak_memory(self._outcome, self._final)

    @cached_property
    def fits(self) -> bool:
        """Whether the peak is within the memory limit, or else within a device's memory."""
        limit = self.rows.memory_limit
        return limit is None or self.peak_memory <= limit

    @cached_property
    def memory_by_kind(self) -> dict[str, int]:
        """The bytes of weights, gradients, optimizer state, activations and buffers at the peak."""
        return bytes_by_kind(self.rows.held, self.peak_memory)

    @property
    def mfu(self) -> float | None:
        """The model's own arithmetic in a step, over what the devices could do in that time."""
        work = self.rows.arithmetic
        if work is None or not self.step_seconds:
            return None
        return work.flops / (work.device_rate * self.devices * self.step_seconds)

    @property
    def summary(self) -> str:
        """The plan in the words of the field."""
        return "; ".join(self.rows.clauses)

    @property
    def fusion(self) -> dict[str, int]:
        """For each parameter whose gradient travels in a bucket, its group. Group 1 is last."""
        return {a.name: a.bucket for a in self._final.arguments if a.bucket is not None}

    @cached_property
    def searched(self) -> Plan | None:
        """For a plan that follows a recipe, the one that a search finds, if any fits."""
        try:
            return self._search() if self.recipe and self._search else None
        except OutOfMemory:
            return None

    @cached_property
    def _recipe_costs(self) -> dict[str, RecipeCost]:
        if self.searched:
            return self.searched._recipe_costs
        estimated = self._outcome.promised or self._outcome.cost
        return {
            name: cost._replace(baseline=beside_plan(cost.baseline, estimated, self.cost))
            for name, cost in self._outcome.baselines().items()
        }

    @cached_property
    def baselines(self) -> dict[str, Baseline]:
        """The expert recipes under the same time model; empty under the classic model."""
        return {name: cost.baseline for name, cost in self._recipe_costs.items()}

    @property
    def best_recipe(self) -> str | None:
        """The baseline `best-recipe`, as the option `recipe` takes it. None if that would refuse
        it, as the model is too small for the devices."""
        best = self._recipe_costs.get(BEST_RECIPE)
        return str(best.recipe) if best and not best.leaves_devices_idle else None

    @property
    def best_recipe_settings(self) -> dict[str, Settings]:
        """The same as the flags of `megatron` and of `torchtitan`."""
        if self.best_recipe is None:
            return {}
        best = self._recipe_costs[BEST_RECIPE]
        recipe = replace(best.recipe, flash=(self.searched or self)._options.fused_attention)
        batch = self.rows.examples or self._graph.function.setting("parcomp.batch")
        dtype = self.rows.arithmetic.dtype if self.rows.arithmetic else "f32"
        return of_both_tools(recipe, batch, best.layers_by_chunk, dtype)

    @property
    def expected_error(self) -> float | None:
        """The median error of `step_seconds` on published runs, as a share. None if the cluster is
        no preset of an accelerator."""
        return expected_error(self.cluster) if self.cluster else None

    @property
    def memory(self) -> int | None:
        """What the classic model holds against `device_memory_capacity`."""
        return self._model.resident_bytes(self._graph)

    @property
    def priced(self) -> list[Priced]:
        """The forward collectives as the classic model prices them."""
        return self._model.priced_collectives(self._graph)

    def explain(self, op: str) -> list[Alternative]:
        """An op's strategies by the cost of the plan if only that op changed, its own first."""
        graph = self._graph
        nodes = {graph.name(node): node for node in graph.computed}
        if op not in nodes:
            steps = [node for node in graph.computed if graph.origin(node) == op]
            if op in self._composites and steps:
                # The step that reads the composite's first operand shows how that is split.
                return self._alternatives(steps[0])
            raise ParcompError(f"there is no op {op!r}; {suggest(op, nodes)}", graph.function.place)
        return self._alternatives(nodes[op])

    def _alternatives(self, node: int) -> list[Alternative]:
        """The change that each makes is estimated, and added to the plan's own cost."""
        found = self._outcome.alternatives(node)
        if self.rows.timing is None:
            return found
        return [each._replace(cost=self.cost + (each.cost - found[0].cost)) for each in found]

    def save(self, path: StrPath) -> None:
        """Writes a plan file, which the option `plan` reads."""
        write_text(path, plan_file.to_text(self._graph, self._options))

    def to_json(self) -> dict[str, Any]:
        """What `parcomp plan --json` prints."""
        keys = "devices cost_model cost lower_bound optimal space seconds step_seconds bytes_sent"
        return {key: getattr(self, key) for key in keys.split()} | {
            "cluster": self.cluster and self.cluster.name,
            "micro_batches": self.micro_batches,
            "recompute": self.recompute,
            "expert_imbalance": self.expert_imbalance,
            "stages": self.stages,
            "schedule": self.schedule,
            "argument_stages": self.argument_stages if self.stages > 1 else {},
            "cut_short": self.cut_short,
            "fits": self.fits,
            "summary": self.summary,
            "mfu": self.mfu,
            "peak_memory": self.peak_memory,
            "memory_by_kind": self.memory_by_kind,
            "expected_error": self.expected_error,
            "baselines": self._baselines_json(),
            "recipe": self.recipe,
            "searched": self._searched_json(),
            "strategies": self.strategies,
            "slices": self.slices,
            "collectives": [collective_json(collective) for collective in self.collectives],
            "fusion": self.fusion,
            "opaque_ops": [row._asdict() for row in self.rows.opaque],
        }

    def _baselines_json(self) -> dict[str, Any]:
        table = {name: baseline._asdict() for name, baseline in self.baselines.items()}
        for name, cost in self._recipe_costs.items():
            table[name]["recipe"] = str(cost.recipe)
        for tool, settings in self.best_recipe_settings.items():
            table[BEST_RECIPE][tool] = str(settings)
        return table

    def _searched_json(self) -> dict[str, Any] | None:
        if self.searched is None:
            return None
        keys = "step_seconds", "peak_memory", "mfu", "summary"
        own, other = self.rows.seconds_by_kind, self.searched.rows.seconds_by_kind
        saved = {kind: own[kind] - other[kind] for kind in own}
        return {key: getattr(self.searched, key) for key in keys} | {"seconds_saved": saved}


def collective_json(collective: Collective) -> dict[str, Any]:
    return collective._asdict() | {"axes": [str(axis) for axis in collective.axes]}


def _boundary(name: str, composite: Signature, layouts: Mapping[str, Any]) -> tuple | None:
    """A decomposed op's layouts: each operand's where it is first read, and its result's."""
    template = expansion(composite)
    found: dict[int | None, Any] = {}
    for position, (_, operands) in enumerate(template.steps):
        if step := operands and layouts.get(step_name(name, position), layouts.get(name)):
            for slot, operand in enumerate(operands):
                found.setdefault(operand, step[slot])
            found[len(template.inputs) + position] = step[RESULT]
    whole = composite.rule.layouts(composite.rule.replicated)
    ends = (*range(len(template.inputs)), template.outputs[0])
    return tuple(found.get(end, default) for end, default in zip(ends, whole))
