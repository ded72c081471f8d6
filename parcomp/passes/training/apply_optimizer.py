"""Turns returned gradients into updated parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from parcomp.api.options import Objective
from parcomp.dialects.nn.base import widened
from parcomp.dialects.optimizers import SGD, Optimizer
from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.op import Signature
from parcomp.ir.template import Template, trace
from parcomp.passes.base import Pass
from parcomp.passes.training import loss_scaling
from parcomp.passes.training.autodiff import targets
from parcomp.passes.training.expansion import expand
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import BOOL, Spec

_CLIP_EPSILON = 1e-6


@lru_cache(maxsize=1 << 10)
def _update(optimizer: Optimizer, specs: tuple[Spec, ...], scaled: bool) -> Template:
    """Takes the weight, its gradient, the slots and the corrections. With clipping or a `scaled`
    loss it then takes a factor for the gradient, and with the latter whether all are finite."""

    def build(b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        wide, grad = widened(b, weight), widened(b, grad)
        if scaled or optimizer.clip_norm is not None:
            grad, state = b.mul(grad, b.to(state[-1], spec_of(grad).dtype)), state[:-1]
        moved, *slots = optimizer.update(b, wide, grad, *state)
        return b.to(moved, spec_of(weight).dtype), *slots

    return _skippable(trace(specs[:-1], build)) if scaled else trace(specs, build)


def _skippable(update: Template) -> Template:
    """The update with a last input. If that is false, it gives the old weight and slots."""

    def build(b: Builder, *inputs: Value) -> Sequence[Value | None]:
        weight, _, *state, finite = inputs
        olds = [weight, *state][: len(update.outputs)]
        makers = [update.makers[n][0] - len(update.inputs) for n in update.outputs if n is not None]
        old_of, chosen = dict(zip(makers, olds)), {}

        def emit(position: int, signature: Signature, operands: list[Value]) -> Any:
            """Later steps read the slot that was chosen, so the other need not be stored."""
            made = b.emit(signature, operands)
            if position not in old_of or len(signature.specs) > 1 or makers.count(position) > 1:
                return made
            chosen[position] = b.select(finite, made, old_of[position])
            return chosen[position]

        news = update.replay(inputs[:-1], emit)
        return [
            new if maker in chosen else b.select(finite, new, old)
            for maker, new, old in zip(makers, news, olds)
        ]

    return trace([*update.inputs, Spec((), BOOL)], build)


@lru_cache(maxsize=1 << 10)
def _squares(spec: Spec, dtype: str) -> Template:
    def build(b: Builder, grad: Value) -> Sequence[Value]:
        wide = b.to(grad, dtype)
        return [b.reduce_sum(b.mul(wide, wide), axes=tuple(range(spec.ndim)))]

    return trace([spec], build)


def _norm(b: Builder, squares: Sequence[Value]) -> Value:
    return b.sqrt(reduce(b.add, squares))


def _clip_factor(b: Builder, norm: Value, most: float) -> Value:
    return b.minimum(b.div(most, b.add(norm, _CLIP_EPSILON)), 1)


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

    def apply(
        self, optimizer: Optimizer, grads: dict[int, Value], prefix: str, scale: int | None
    ) -> None:
        """`scale` is the argument by which the gradients are multiplied, if there is one."""
        dtype = "f64" if any(spec_of(grad).dtype == "f64" for grad in grads.values()) else "f32"
        unscaling = [] if scale is None else self._unscaling(optimizer, grads, dtype, prefix, scale)
        shared = []
        if optimizer.counts_steps:
            shared += self._corrections(optimizer, dtype, prefix, unscaling[1:])
        if unscaling:
            shared += unscaling
        elif optimizer.clip_norm is not None:
            shared.append(self._clip_scale(optimizer.clip_norm, grads, dtype, prefix))
        for node, grad in grads.items():
            name, spec = self.arguments[node].name, spec_of(grad)
            wide = spec._replace(dtype="f64" if spec.dtype == "f64" else "f32")
            slots = dict(self.state(f"{name}.{slot}", wide, node) for slot in optimizer.slots)
            inputs = [self.function.inputs[node], grad, *slots.values(), *shared]
            template = _update(optimizer, tuple(map(spec_of, inputs)), scale is not None)
            for pair in zip((node, *slots), self.emit(template, inputs, name, "update", node)):
                self.updates(*pair)

    def _corrections(
        self, optimizer: Optimizer, dtype: str, prefix: str, finite: Sequence[Value]
    ) -> list[Value]:
        """A step that is skipped, as `finite` may say, does not count."""

        def build(b: Builder, done: Value, is_taken: Value | None = None) -> Sequence[Value]:
            step = b.add(done, 1)
            counted = step if is_taken is None else b.select(is_taken, step, done)
            return counted, *optimizer.corrections(b, b.to(step, dtype))

        node, done = self.state(f"{prefix}.step", Spec((), "i32"), None)
        step, *rest = self._scalars(build, [done, *finite], prefix, "step")
        self.updates(node, step)
        return rest

    def _scalars(
        self, build: Callable[..., Sequence[Value]], inputs: Sequence[Value], prefix: str, task: str
    ) -> list[Value]:
        return self.emit(trace(list(map(spec_of, inputs)), build), inputs, prefix, task, None)

    def _squared_norms(self, grads: dict[int, Value], dtype: str) -> list[Value]:
        squares = []
        for node, grad in grads.items():
            name = self.arguments[node].name
            squares += self.emit(_squares(spec_of(grad), dtype), [grad], name, "norm", node)
        return squares

    def _clip_scale(self, most: float, grads: dict[int, Value], dtype: str, prefix: str) -> Value:
        def build(b: Builder, *squares: Value) -> Sequence[Value]:
            return [_clip_factor(b, _norm(b, squares), most)]

        return self._scalars(build, self._squared_norms(grads, dtype), prefix, "clip")[0]

    def _unscaling(
        self, optimizer: Optimizer, grads: dict[int, Value], dtype: str, prefix: str, node: int
    ) -> list[Value]:
        """One factor that unscales and clips, and whether all gradients are finite.

        Their norm tells both, so each is read once. This also updates the scale, argument `node`.
        """

        def build(b: Builder, scale: Value, good_steps: Value, *squares: Value) -> Sequence[Value]:
            factor = b.div(1, b.to(scale, dtype))
            norm = b.mul(_norm(b, squares), factor)
            if optimizer.clip_norm is not None:
                factor = b.mul(factor, _clip_factor(b, norm, optimizer.clip_norm))
            finite = loss_scaling.is_finite(b, norm)
            return factor, finite, *loss_scaling.next_scale(b, scale, good_steps, finite)

        counter, good_steps = self.state(f"{prefix}.good_steps", Spec((), "i32"), None)
        inputs = [self.function.inputs[node], good_steps, *self._squared_norms(grads, dtype)]
        factor, finite, scale, good_steps = self._scalars(build, inputs, prefix, "unscale")
        self.updates(node, scale)
        self.updates(counter, good_steps)
        return [factor, finite]


def _loss_scale(function: Function, objective: Objective, position: int) -> int | None:
    """The argument that `autodiff` has added for an objective whose loss is scaled."""
    if not loss_scaling.scales_loss(function, objective):
        return None
    names = [argument.name for argument in function.arguments]
    if (name := loss_scaling.scale_name(position)) not in names:
        raise ParcompError(
            "under f16-mixed an optimizer needs a scaled loss; give autodiff the optimizer too, "
            "as with --train",
            function.place,
        )
    return names.index(name)


@dataclass(frozen=True)
class ApplyOptimizerPass(Pass):
    """Replaces the gradients that `autodiff` returned by the next parameters and optimizer state.

    The state becomes further arguments, in at least 32 bits and laid out as their parameters.
    Under `f16-mixed` it divides the gradients by the loss scale, skips the update if one is not
    finite, and adjusts the scale.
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
                scale = _loss_scale(function, objective, position)
                step.apply(objective.optimizer, grads, loss_scaling.optimizer_name(position), scale)
        outputs = [*(value for value, _ in kept), *step.outputs]
        results = [*(result for _, result in kept), *step.results]
        function.replace(step.b, outputs, step.arguments, results)
