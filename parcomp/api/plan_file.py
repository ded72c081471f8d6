"""From a placed graph to a plan file, which a person can edit, and back in place of a search."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from parcomp.analysis.graph import Graph, normalized
from parcomp.analysis.routed_rows import assumed_imbalance
from parcomp.analysis.strategies import placement_of, strategy_of
from parcomp.api import plan_format
from parcomp.api.options import AUTO, IMPLY_TRAINING, Options, given, objectives_of
from parcomp.api.plan_format import (
    FORMAT,
    VERSION,
    StoredArgument,
    StoredPlacement,
    StoredPlan,
    parsed_axes,
)
from parcomp.cost.cluster import from_toml
from parcomp.dialects.optimizers import OPTIMIZERS, Optimizer
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import convert
from parcomp.ir.memory_record import OPENED, UNRAISED, Rewrites
from parcomp.ir.op import Signature, require
from parcomp.pipeline.record import PipelineRecord
from parcomp.sharding.layout import Axes, Layout, as_set, canonical, count, grid, nests
from parcomp.sharding.rule import RESULT, Placement

ANY_SIZES = "any sizes"
"""In the place of a model's fingerprint, it lets a plan serve ops of the same names."""

_TABLES = ("arguments", "strategies", "placements")
_PLAN_AGAIN = "so it is for another model; plan again"


def is_version_1(options: Options) -> bool:
    """Whether the options name a plan of version 1, which needs the very ops that release 1 made.

    A plan that is saved from such a run names those ops too, so it keeps that version.
    """
    return bool(options.plan and plan_format.read(options.plan).version == 1)


def is_opened(options: Options) -> bool:
    """Whether the options name a plan of the form that `passes.training.opening` describes."""
    return is_version_1(options) or bool(options.plan and plan_format.read(options.plan).opened)


def _fingerprint(graph: Graph) -> str:
    """Of the ops' kinds, types and wiring. Values such as the learning rate may change."""
    text = cache(lambda signature: signature.kind.name + signature.type_text)
    wires = ([graph.name(x) for x in graph.operands[node]] for node in graph.computed)
    lines = (f"{text(graph.signatures[n])}{w}" for n, w in zip(graph.computed, wires))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _training(options: Options) -> list[str]:
    return [
        type(o.optimizer).__name__.lower() if o.optimizer else "gradients"
        for o in objectives_of(options)
    ]


def _optimizer(options: Options) -> Optimizer | None:
    """The one that a plan file keeps. Objectives and a user's own class exist only in Python."""
    made = None if options.objectives else next(iter(objectives_of(options)), None)
    return made.optimizer if made and type(made.optimizer) in OPTIMIZERS.values() else None


def _stored_optimizer(plan: StoredPlan) -> Optimizer | None:
    if not plan.optimizer:
        return None
    kind = next((kind for name, kind in OPTIMIZERS.items() if plan.training == [name]), None)
    if kind is None:
        raise ParcompError(f"training must be a list of one of {', '.join(OPTIMIZERS)}; fix it")
    known = [field.name for field in dataclasses.fields(kind)]
    for key in plan.optimizer:
        require(key in known, f"its optimizer has no setting {key!r}; {suggest(key, known)}")
    return kind(**plan.optimizer)


def _axes_text(dims: tuple[Axes, ...]) -> list[list[str]]:
    return [[str(axis) for axis in axes] for axes in dims]


def _is_default(signature: Signature, placement: Placement, devices: int) -> bool:
    try:
        strategy = strategy_of(signature, signature.rule.layouts(placement))
        return placement_of(signature, strategy, devices) == placement
    except ParcompError:
        return False


def to_text(graph: Graph, options: Options) -> str:
    """`placements` has only the ops whose devices are not in the order that the counts imply."""
    tables: dict[str, dict[str, Any]] = {key: {} for key in _TABLES}
    for node in range(graph.first_op):
        layout = graph.layouts(node)[RESULT]
        entry: dict[str, Any] = {"type": str(graph.spec(node)), "split": layout.counts}
        if layout.dims != grid(layout.counts):
            entry["axes"] = _axes_text(layout.dims)
        tables["arguments"][graph.name(node)] = entry
    is_default = cache(_is_default)
    for node in graph.computed:
        signature, placement, name = (
            graph.signatures[node],
            graph.placements[node],
            graph.name(node),
        )
        tables["strategies"][name] = strategy_of(signature, graph.layouts(node))
        if placement and not is_default(signature, placement, graph.devices):
            *factors, pending = _axes_text((*placement.factors, placement.partial))
            tables["placements"][name] = {"factors": factors, "pending": pending}
    head = {
        "format": FORMAT,
        "version": 1 if is_version_1(options) else VERSION,
        "model": _fingerprint(graph),
        "devices": graph.function.ranks,
        "cost_model": options.cost_model,
        "cluster": options.cluster and options.cluster.to_toml(),
        "training": _training(options),
    }
    if (optimizer := _optimizer(options)) and not is_version_1(options):
        head["optimizer"] = dataclasses.asdict(optimizer)
    for key in ("precision", "fused_attention", "batch", "seq"):
        if (value := graph.function.setting(f"parcomp.{key}")) is not None:
            head[key] = value
    if options.cost_model == "time" and not is_version_1(options):
        head |= Rewrites.of(graph.function)._asdict()
        if (stages := graph.function.stages) > 1:
            pipeline = PipelineRecord.of(graph.function)
            head |= {"stages": stages, "schedule": pipeline.schedule, "cuts": pipeline.cuts}
        if options.memory_limit is not None:
            # Under a limit, lowering merges and overlaps fewer collectives.
            head["memory_limit"] = options.memory_limit
        if imbalance := assumed_imbalance(graph):
            head["expert_imbalance"] = imbalance
        if options.f32_sums:
            head["f32_sums"] = True
    if graph.function.setting(OPENED) and not is_version_1(options):
        head["opened"] = True
    if unraised := graph.function.setting(UNRAISED):
        head["unraised"] = unraised
    parts = [f'  "{key}": {json.dumps(value)}' for key, value in head.items()]
    for key, table in tables.items():
        rows = ",".join(f"\n    {json.dumps(k)}: {json.dumps(v)}" for k, v in table.items())
        parts.append(f'  "{key}": {{{rows}\n  }}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


@contextmanager
def _blamed_on(path: str, what: str = "") -> Iterator[None]:
    try:
        yield
    except ParcompError as error:
        raise ParcompError(what + error.message, error.place or path) from None


def settings(options: Options) -> dict[str, Any]:
    """The options under which the plan was made."""
    path = options.plan or ""
    plan = plan_format.read(path)
    with _blamed_on(path):
        stored = given(Options(devices=plan.devices, cost_model=plan.cost_model))
        require(len(stored) == 2, "a plan needs the keys devices and cost_model; add them")
        asked = {
            "devices": options.cluster.devices if options.cluster else options.devices,
            "cost_model": options.cost_model,
        }
        for key, value in stored.items():
            require(
                asked[key] in (None, value),
                f"this plan was made with {key} {value}, not {asked[key]}; plan again, or use that",
            )
        stored |= _rewrite_settings(plan, options)
        # The stored limit must not hide that the devices at hand are smaller.
        if plan.memory_limit and (
            not options.cluster or plan.memory_limit <= options.cluster.capacity
        ):
            stored["memory_limit"] = plan.memory_limit
        stored |= given(Options(expert_imbalance=plan.expert_imbalance))
        if plan.precision is not None:
            stored |= given(Options(precision=plan.precision))
        if options.precision not in (None, stored.get("precision")):
            was = f"precision {plan.precision}" if plan.precision else "the model's own dtypes"
            raise ParcompError(
                f"this plan was made with {was}, not precision {options.precision}; "
                "plan again, or leave the option out"
            )
        if given(options).get("fused_attention") not in (None, plan.fused_attention):
            was = "with" if plan.fused_attention else "without"
            message = f"this plan was made {was} fused attention"
            raise ParcompError(f"{message}; plan again, or leave the option out")
        stored["fused_attention"] = plan.fused_attention
        if plan.f32_sums:
            message = "this plan was made with f32_sums; plan again, or leave the option out"
            require(given(options).get("f32_sums", True), message)
            stored["f32_sums"] = True
        if plan.cluster:
            stored["cluster"] = from_toml(str(plan.cluster), path)
            same = stored["cluster"].devices == stored["devices"]
            require(same, "its cluster and its devices give different counts; make them agree")
    return stored


def training(options: Options, trains: bool) -> dict[str, Any]:
    """The options of training that the plan stands in for. `trains` is what holds without it."""
    path = options.plan or ""
    plan = plan_format.read(path)
    if plan.version == 1 or options.optimizer or options.objectives:
        return {}
    # A classic plan holds only the forward ops, so it also serves without training.
    is_whole_step = plan.cost_model == "time"
    if is_whole_step and not plan.training:
        return {"train": False}
    with _blamed_on(path):
        optimizer = _stored_optimizer(plan)
    if optimizer is None or not (is_whole_step or trains):
        return {}
    tuned = {name: getattr(optimizer, name) for name in ("learning_rate", "clip_norm")}
    return {"optimizer": optimizer, **tuned}


def _rewrite_settings(plan: StoredPlan, options: Options) -> dict[str, Any]:
    """`auto` takes whatever the plan has."""
    keys = "micro_batches", "recompute", "stages", "schedule"
    stored = given(Options(**{key: getattr(plan, key) for key in keys}))
    if plan.stages == 1 and options.schedule != AUTO:
        raise ParcompError("this plan has no stages; plan again, or leave out the schedule")
    for key, value in stored.items():
        asked = given(options).get(key, AUTO)
        require(
            asked in (AUTO, value),
            f"this plan was made with {key} {value}, not {asked}; plan again, or leave that out",
        )
    return stored


def sizes(path: str, batch: int | None, seq: int | None) -> tuple[int | None, int | None]:
    """The batch and the sequence length of a config: the plan's, which given ones must equal."""
    plan = plan_format.read(path)
    for flag, stored, asked in (("batch", plan.batch, batch), ("seq", plan.seq, seq)):
        if stored is not None and asked not in (None, stored):
            message = f"this plan was made with --{flag} {stored}, not {asked}"
            raise ParcompError(f"{message}; plan again, or use that", path)
    return plan.batch or batch, plan.seq or seq


def _check_names(what: str, names: list[str], stored: dict[str, Any]) -> None:
    for name in names:
        require(name in stored, f"the plan lacks the {what} {name!r}, {_PLAN_AGAIN}")
    for name in sorted(stored.keys() - set(names)):
        raise ParcompError(f"the plan has an {what} {name!r} that the model lacks, {_PLAN_AGAIN}")


def _flags(optimizer: Optimizer) -> str:
    """Or its Python form, if it has settings without flags."""
    name, default = type(optimizer).__name__, type(optimizer)()
    flags = [f"--optimizer {name.lower()}"]
    for key, value in dataclasses.asdict(optimizer).items():
        if value != getattr(default, key):
            if key not in IMPLY_TRAINING:
                return f"optimizer=parcomp.{optimizer!r}"
            flags.append(f"--{key.replace('_', '-')} {value}")
    return " ".join(flags)


def _check_training(graph: Graph, plan: StoredPlan, options: Options) -> None:
    """Other settings of the optimizer are welcome for as long as they make the same ops."""
    if options.cost_model != "time" or plan.version == 1 or not plan.training:
        return
    if plan.training == _training(options) and plan.model == _fingerprint(graph):
        return
    stored = _stored_optimizer(plan)
    if stored and stored != _optimizer(options):
        raise ParcompError(
            f"this plan was made with {_flags(stored)}, and the training options given now "
            "change its ops; leave those out, or plan again"
        )
    if not stored:
        raise ParcompError(
            f"this plan is for training with {plan.training}, whose settings it does not keep; "
            "give the same model and the same objectives or optimizer, or plan again"
        )


def _check_model(graph: Graph, plan: StoredPlan, options: Options) -> None:
    if options.cost_model == "time" and plan.training != _training(options):
        if not plan.training:
            raise ParcompError(
                "this plan was made without training; give --no-train, or plan again"
            )
        was = f"training with {plan.training}"
        raise ParcompError(f"this plan is for {was}; give the same --train and --optimizer")
    arguments = [graph.name(node) for node in range(graph.first_op)]
    _check_names("argument", arguments, plan.arguments)
    is_sized = plan.model != ANY_SIZES
    for node, name in enumerate(arguments) if is_sized else ():
        stored, spec = plan.arguments[name].type, graph.spec(node)
        require(
            stored == str(spec), f"the plan has {name!r} as {stored}, not {spec}, {_PLAN_AGAIN}"
        )
    _check_names("op", [graph.name(node) for node in graph.computed], plan.strategies)
    require(
        not is_sized or plan.model == _fingerprint(graph),
        f"the plan's ops differ from the model's in kind, type or wiring, {_PLAN_AGAIN}",
    )


def _argument(graph: Graph, node: int, entry: StoredArgument) -> Placement:
    shape, counts = graph.spec(node).shape, convert("split", "Dims", entry.split)
    require(len(counts) == len(shape) and min(counts, default=1) > 0, "give a count for each dim")
    dims = parsed_axes(entry.axes)
    layout = Layout(dims if tuple(map(count, dims)) == counts else grid(counts))
    placement = Placement(normalized(layout, shape).dims)
    fitting = nests(layout.axes, graph.devices)
    fitting = fitting and graph.signatures[node].rule.allows(placement, graph.devices)
    require(fitting, f"{graph.devices} devices cannot hold it as {layout}; fix its split")
    return placement


def _op(graph: Graph, node: int, counts: Any, exact: StoredPlacement | None) -> Placement:
    """Counts that were edited win over the exact placement."""
    signature, strategy = graph.signatures[node], convert("its strategy", "Strategy", counts)
    if exact is not None:
        factors, (pending,) = parsed_axes(exact.factors), parsed_axes((exact.pending,))
        placement = signature.rule.completed(Placement(factors, pending))
        require(
            signature.rule.allows(placement, graph.devices), "its placement does not fit; remove it"
        )
        sizes = (factor.size for factor in signature.rule.factors)
        placement = Placement(tuple(map(canonical, sizes, placement.factors)), as_set(pending))
        if strategy_of(signature, signature.rule.layouts(placement)) == strategy:
            return placement
    return placement_of(signature, strategy, graph.devices)


def place(graph: Graph, options: Options) -> None:
    """Pins given as options win over the file."""
    if not (path := options.plan):
        raise ParcompError("load-plan needs a file; give it as load-plan{plan=FILE}")
    plan = plan_format.read(path)
    sizes(path, graph.function.setting("parcomp.batch"), graph.function.setting("parcomp.seq"))
    with _blamed_on(path):
        _check_training(graph, plan, options)
        _check_model(graph, plan, options)
    for node in (*range(graph.first_op), *graph.computed):
        name = graph.name(node)
        with _blamed_on(path, f"{name!r}: "):
            if node >= graph.first_op:
                # The steps of a pinned composite have taken over its placement.
                named = name in options.pins or graph.origin(node) in options.pins
                if not (named and graph.placements[node]):
                    entry = plan.strategies[name], plan.placements.get(name)
                    graph.placements[node] = _op(graph, node, *entry)
            elif not graph.arguments[node].pin:
                graph.placements[node] = _argument(graph, node, plan.arguments[name])
