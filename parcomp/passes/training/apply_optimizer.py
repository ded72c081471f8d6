"""Turns returned gradients into updated parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from parcomp.api.options import Objective
from parcomp.dialects.nn.base import widened
from parcomp.dialects.optimizers import SGD, Optimizer
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.training.autodiff import targets
from parcomp.passes.training.expansion import expand
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Spec

_CLIP_EPSILON = 1e-6


@lru_cache(maxsize=1 << 10)
def _update(optimizer: Optimizer, specs: tuple[Spec, ...]) -> Template:
    """Takes the weight, its gradient, the slots, the corrections, and the clip's scale if any."""

    def build(b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        wide, grad = widened(b, weight), widened(b, grad)
        if optimizer.clip_norm is not None:
            grad, state = b.mul(grad, b.to(state[-1], spec_of(grad).dtype)), state[:-1]
        moved, *slots = optimizer.update(b, wide, grad, *state)
        return b.to(moved, spec_of(weight).dtype), *slots

    return trace(specs, build)


@lru_cache(maxsize=1 << 10)
def _squares(spec: Spec, dtype: str) -> Template:
    def build(b: Builder, grad: Value) -> Sequence[Value]:
        wide = b.to(grad, dtype)
        return [b.reduce_sum(b.mul(wide, wide), axes=tuple(range(spec.ndim)))]

    return trace([spec], build)


class _UpdateBuilder:
    """The update phase, appended to a program that returns gradients."""

    def __init__(self, function: Function) -> None:
        self.function, self.arguments = function, list(function.arguments)
        self.placed = all(argument.layout for argument in self.arguments)
        self.outputs: list[Value] = []
        self.results: list[Result] = []
        self._names = {argument.name for argument in self.arguments}
        self._updated: set[int] = set()
        self.b = function.reopen()

    def emit(
        self, template: Template, inputs: Sequence[Value], origin: str, task: str, like: int | None
    ) -> Any:
        """All that is not a scalar lies as the parameter `like` does."""
        held = Layout(()) if like is None else self.arguments[like].layout
        layouts: Any = [held if spec.shape else Layout(()) for spec in template.inputs]
        boundary = (layouts, ()) if self.placed else None
        name, devices = f"{origin}${task}", self.function.devices
        return expand(self.b, template, inputs, name, origin, "update", boundary, devices)

    def state(self, name: str, spec: Spec, like: int | None) -> tuple[int, Value]:
        if name in self._names:
            raise ParcompError(
                f"the optimizer's state needs the name {name!r}; rename that argument"
            )
        held = Layout(()) if like is None else self.arguments[like].layout
        layout = held if self.placed else None
        self.arguments.append(Argument(name, "state", "zeros", like, layout=layout))
        return len(self.arguments) - 1, self.b.input(spec)

    def updates(self, node: int, value: Value) -> None:
        if node in self._updated:
            name = self.arguments[node].name
            raise ParcompError(f"two objectives update {name!r}; give each its own wrt")
        self._updated.add(node)
        self.outputs.append(value)
        self.results.append(Result(updates=node))

    def apply(self, optimizer: Optimizer, grads: dict[int, Value], prefix: str) -> None:
        dtype = "f64" if any(spec_of(grad).dtype == "f64" for grad in grads.values()) else "f32"
        shared = self._corrections(optimizer, dtype, prefix) if optimizer.counts_steps else []
        if optimizer.clip_norm is not None:
            shared.append(self._clip_scale(optimizer.clip_norm, grads, dtype, prefix))
        for node, grad in grads.items():
            name, spec = self.arguments[node].name, spec_of(grad)
            wide = spec._replace(dtype="f64" if spec.dtype == "f64" else "f32")
            slots = dict(self.state(f"{name}.{slot}", wide, node) for slot in optimizer.slots)
            inputs = [self.function.inputs[node], grad, *slots.values(), *shared]
            template = _update(optimizer, tuple(map(spec_of, inputs)))
            for pair in zip((node, *slots), self.emit(template, inputs, name, "update", node)):
                self.updates(*pair)

    def _corrections(self, optimizer: Optimizer, dtype: str, prefix: str) -> list[Value]:
        def build(b: Builder, done: Value) -> Sequence[Value]:
            step = b.add(done, 1)
            return step, *optimizer.corrections(b, b.to(step, dtype))

        node, done = self.state(f"{prefix}.step", Spec((), "i32"), None)
        step, *rest = self.emit(trace([spec_of(done)], build), [done], prefix, "step", None)
        self.updates(node, step)
        return rest

    def _clip_scale(self, most: float, grads: dict[int, Value], dtype: str, prefix: str) -> Value:
        def build(b: Builder, total: Value, *squares: Value) -> Sequence[Value]:
            for square in squares:
                total = b.add(total, square)
            return [b.minimum(b.div(most, b.add(b.sqrt(total), _CLIP_EPSILON)), 1)]

        squares = []
        for node, grad in grads.items():
            name = self.arguments[node].name
            squares += self.emit(_squares(spec_of(grad), dtype), [grad], name, "norm", node)
        template = trace(list(map(spec_of, squares)), build)
        return self.emit(template, squares, prefix, "clip", None)[0]


@dataclass(frozen=True)
class ApplyOptimizerPass(Pass):
    """Replaces the gradients that `autodiff` returned by the next parameters and optimizer state.

    The state becomes further arguments, in at least 32 bits and laid out as their parameters.
    """

    name = "apply-optimizer"

    objectives: tuple[Objective, ...] = ()

    @property
    def changes_meaning(self) -> bool:
        return True

    def transform(self, function: Function) -> None:
        objectives = self.objectives or (Objective(optimizer=SGD()),)
        wrts = [targets(function, objective) for objective in objectives]
        returned = list(zip(function.outputs, function.results))
        first = len(returned) - sum(map(len, wrts))
        if first < 0 or [r.gradient for _, r in returned[first:]] != [n for w in wrts for n in w]:
            raise ParcompError(
                "the module returns no gradients; run autodiff first", function.place
            )
        step, kept, rest = _UpdateBuilder(function), returned[:first], iter(returned[first:])
        for position, (objective, wrt) in enumerate(zip(objectives, wrts)):
            own = [next(rest) for _ in wrt]
            if objective.optimizer is None:
                kept += own
            else:
                grads = {node: grad for node, (grad, _) in zip(wrt, own)}
                step.apply(objective.optimizer, grads, f"optimizer{position or ''}")
        outputs = [*(value for value, _ in kept), *step.outputs]
        results = [*(result for _, result in kept), *step.results]
        function.replace(step.b, outputs, step.arguments, results)
