"""Reverse-mode differentiation of the single-device program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from parcomp.analysis.graph import Graph
from parcomp.api.options import Objective
from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import Value, quoted
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.op import Signature
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.training.decompose import DecomposePass
from parcomp.passes.training.expansion import expand
from parcomp.sharding.layout import Layout
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import FLOATS, Spec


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
                f"{name!r} is no float, so it has no gradient; leave it out", function.place
            )
    return [numbers[name] for name in objective.wrt]


@lru_cache(maxsize=1 << 12)
def _gradients(signature: Signature, wanted: tuple[bool, ...]) -> Template:
    kind: Any = signature.kind

    def build(b: Builder, *inputs: Value) -> list[Value | None]:
        grads = kind.vjp(b, *inputs, **signature.attrs)
        return [grad if needed else None for grad, needed in zip(grads, wanted, strict=True)]

    return trace([signature.spec, signature.spec, *signature.operands], build)


@lru_cache(maxsize=1 << 12)
def _sum(spec: Spec) -> Template:
    return trace([spec, spec], lambda b, x, y: [b.add(x, y)])


class _Backward:
    """One objective's backward pass, appended to the forward program."""

    def __init__(self, graph: Graph, b: Builder, wrt: Sequence[int], suffix: str) -> None:
        self.graph, self.b, self.suffix = graph, b, suffix
        self.values = [*graph.function.inputs, *(op.result for op in graph.ops)]
        self.grads: dict[int, Value] = {}
        self.sums: dict[int, int] = {}
        self.placed = all(graph.placements[node] for node in graph.computed)
        self.active = [False] * len(graph)
        for node in wrt:
            self.active[node] = True
        for node in graph.computed:
            if graph.spec(node).dtype in FLOATS:
                self.active[node] = any([self.active[x] for x in graph.operands[node]])

    def _emit(
        self,
        template: Template,
        inputs: Sequence[Value],
        name: str,
        origin: str,
        *boundary: Sequence[Layout],
    ) -> list[Value | None]:
        layouts: Any = boundary if self.placed else None
        return expand(
            self.b, template, inputs, name, origin, "backward", layouts, self.graph.devices
        )

    def add(self, node: int, grad: Value) -> None:
        if node in self.grads:
            self.sums[node] = self.sums.get(node, 0) + 1
            name = f"{self.graph.name(node)}{self.suffix}.sum{self.sums[node]}"
            held, terms = self.graph.layouts(node)[RESULT].without_partial, [self.grads[node], grad]
            template, origin = _sum(self.graph.spec(node)), self.graph.origin(node)
            (total,) = self._emit(template, terms, name, origin, [held, held], [held])
            assert total is not None
            grad = total
        self.grads[node] = grad

    def run(self) -> None:
        graph = self.graph
        for node in reversed(graph.computed):
            if node not in self.grads or not self.active[node]:
                continue
            op, operands = graph.op(node), graph.operands[node]
            if getattr(op, "vjp", None) is None:
                raise op.error("has no gradient; put nn.stop_gradient after it, or give it a vjp")
            try:
                template = _gradients(op.signature, tuple(self.active[x] for x in operands))
            except ParcompError as error:
                raise op.error(error.message) from None
            *needed, result = graph.layouts(node)
            inputs = [self.grads.pop(node), op.result, *op.inputs]
            held = [result.without_partial, result.without_partial, *needed]
            self.b.location = op.location
            grads = self._emit(template, inputs, op.label + self.suffix, op.origin, held, needed)
            for operand, grad in zip(operands, grads):
                if grad is not None:
                    self.add(operand, grad)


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
    are placed, each backward op takes its placement from its forward op.
    """

    name = "autodiff"

    objectives: tuple[Objective, ...] = ()
    gradients_mean: bool = False

    @property
    def changes_meaning(self) -> bool:
        return True

    def prerequisites(self) -> Sequence[Pass]:
        return (DecomposePass(train=True),)

    def transform(self, function: Function) -> None:
        objectives = self.objectives or (Objective(),)
        graph, wrts = Graph(function), [targets(function, o) for o in objectives]
        for objective in objectives:
            if objective.loss is not None:
                _check_loss(graph, objective.loss)
        outputs, results = list(function.outputs), list(function.results)
        arguments, b = list(function.arguments), function.reopen()
        scale = 1 / graph.devices if self.gradients_mean else 1.0
        for position, (objective, wrt) in enumerate(zip(objectives, wrts)):
            backward = _Backward(graph, b, wrt, f"$grad{position or ''}")
            if objective.loss is None:
                arguments += _seed_from_arguments(backward, scale, position)
            else:
                node = graph.outputs[objective.loss]
                backward.add(node, b.scalar(scale, graph.spec(node).dtype))
            backward.run()
            for node in wrt:
                outputs.append(backward.grads.get(node) or b.zeros_like(backward.values[node]))
                results.append(Result(gradient=node))
        function.replace(b, outputs, arguments, results)


def _seed_from_arguments(backward: _Backward, scale: float, position: int) -> list[Argument]:
    graph, arguments = backward.graph, []
    for k, node in enumerate(graph.outputs):
        spec = graph.spec(node)
        if spec.dtype in FLOATS and graph.results[k].partner is None:
            name = f"cotangent{k}" + (f".{position}" if position else "")
            held = graph.output_layout(k)
            arguments.append(Argument(name, layout=held if backward.placed else None))
            seed: Any = backward.b.input(spec)
            if scale != 1:
                scaled = trace([spec], lambda b, x: [b.mul(x, scale)])
                (seed,) = backward._emit(scaled, [seed], f"{name}$mean", name, [held], [held])
            backward.add(node, seed)
    return arguments
