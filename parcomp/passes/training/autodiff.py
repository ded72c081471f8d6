"""Reverse-mode differentiation of the single-device program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parcomp.analysis.graph import Graph
from parcomp.api.options import Objective, default_of
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import Value, quoted, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.memory_record import SEEDED_RESULTS, STACKED_RANKS
from parcomp.ir.template import trace
from parcomp.ir.verifier import name_ops
from parcomp.passes.base import Pass
from parcomp.passes.control_flow import InlinePass
from parcomp.passes.training import loss_scaling
from parcomp.passes.training.backward import Backward, active_nodes
from parcomp.passes.training.decompose import DecomposePass
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import FLOATS


def targets(function: Function, objective: Objective) -> list[int]:
    """The arguments by which an objective differentiates."""
    floats = [spec.dtype in FLOATS for spec in function.input_specs]
    if objective.wrt is None:
        roles = (argument.role for argument in function.arguments)
        found = [n for n, role in enumerate(roles) if role == "parameter" and floats[n]]
        if not found and objective.loss is not None:
            stepping = any(result.updates is not None for result in function.results)
            fix = 'mark its weights {nn.role = "parameter"}'
            fix = "it is a training step already, so leave out --train" if stepping else fix
            raise ParcompError(f"the module has no parameter to train; {fix}", function.place)
        return found
    numbers = {argument.name: n for n, argument in enumerate(function.arguments)}
    for name in objective.wrt:
        if name not in numbers:
            raise ParcompError(
                f"there is no argument {name!r}; {suggest(name, numbers)}", function.place
            )
        if not floats[numbers[name]]:
            raise ParcompError(
                f"{name!r} is not a float, so it has no gradient; leave it out", function.place
            )
    return [numbers[name] for name in objective.wrt]


def _check_loss(graph: Graph, loss: int) -> None:
    if not 0 <= loss < len(graph.outputs):
        message = f"there is no result {loss} to use as the loss; return a scalar"
        raise ParcompError(message, graph.function.place)
    node = graph.outputs[loss]
    if graph.spec(node).shape or graph.spec(node).dtype not in FLOATS:
        message = (
            f"the loss (result {loss}, {quoted(graph.name(node))}) is {graph.spec(node)}, and must "
            "be a float scalar; reduce it, as with nn.reduce_mean"
        )
        if node < graph.first_op:
            raise ParcompError(message, graph.function.place)
        raise graph.op(node).error(message)


@dataclass(frozen=True)
class AutodiffPass(Pass):
    """Appends the backward pass of each objective, and a result for each gradient.

    It runs on the single-device program, so collectives need no gradients. If the forward ops
    are placed, each backward op takes its placement from its forward op. Under `f16-mixed`, the
    gradients that are meant for an optimizer are multiplied by a new argument, the loss scale.
    """

    name = "autodiff"

    objectives: tuple[Objective, ...] = ()
    gradients_mean: bool = False
    opened_plan: bool = False
    pins: Mapping[str, Any] = default_of("pins")

    @property
    def changes_meaning(self) -> bool:
        return True

    def prerequisites(self) -> Sequence[Pass]:
        return (InlinePass(), DecomposePass(True, self.opened_plan, self.pins))

    def transform(self, function: Function) -> None:
        objectives = self.objectives or (Objective(),)
        graph, wrts = Graph(function), [targets(function, o) for o in objectives]
        for objective in objectives:
            if objective.loss is not None:
                _check_loss(graph, objective.loss)
        outputs, results = list(function.outputs), list(function.results)
        arguments, b = list(function.arguments), function.reopen()
        scale = 1 / graph.function.ranks if self.gradients_mean else 1.0
        for position, (objective, wrt) in enumerate(zip(objectives, wrts)):
            backward = Backward(graph, b, active_nodes(graph, wrt), f"$grad{position or ''}")
            if objective.loss is None:
                arguments += _seed_from_arguments(backward, scale, position)
            else:
                node = graph.outputs[objective.loss]
                backward.add(node, b.scalar(scale, graph.spec(node).dtype))
            if loss_scaling.scales_loss(function, objective):
                arguments.append(loss_scaling.scale_argument(function, position, backward.placed))
                _scale_seeds(backward, b.input(loss_scaling.SCALE_SPEC))
            backward.run(function.ops)
            for node in wrt:
                outputs.append(backward.take(node))
                results.append(Result(gradient=node))
        function.replace(b, outputs, arguments, results)
        if graph.loops:
            name_ops(Function(function.module))


def _scale_seeds(backward: Backward, scale: Value) -> None:
    def build(b: Builder, seed: Value, scale: Value) -> Sequence[Value]:
        return [b.mul(seed, b.to(scale, spec_of(seed).dtype))]

    graph = backward.graph
    for node, seed in list(backward.grads.items()):
        held, name = (
            graph.layout(node).without_partial,
            f"{graph.name(node)}{backward.suffix}.scaled",
        )
        template = trace([spec_of(seed), spec_of(scale)], build)
        scaled: list[Any] = backward.emit(
            template, [seed, scale], name, graph.origin(node), [held, Layout(())], [held]
        )
        (backward.grads[node],) = scaled


def _seed_from_arguments(backward: Backward, scale: float, position: int) -> list[Argument]:
    graph, arguments = backward.graph, []
    for k in graph.function.setting(SEEDED_RESULTS, range(len(graph.outputs))):
        node = graph.outputs[k]
        spec = graph.spec(node)
        if spec.dtype in FLOATS and graph.results[k].partner is None:
            name = f"cotangent{k}" + (f".{position}" if position else "")
            held = graph.output_layout(k)
            role = "batch" if graph.function.setting(STACKED_RANKS) else "data"
            arguments.append(Argument(name, role, layout=held if backward.placed else None))
            seed: Any = backward.b.input(spec)
            if scale != 1:
                scaled = trace([spec], lambda b, x: [b.mul(x, scale)])
                (seed,) = backward.emit(scaled, [seed], f"{name}$mean", name, [held], [held])
            backward.add(node, seed)
    return arguments
