"""Optimizers, as recipes of `nn` ops. They follow PyTorch's definitions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from parcomp.errors import ParcompError
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.builder import Builder

_FRACTIONS = ("momentum", "beta1", "beta2")


@dataclass(frozen=True)
class Optimizer:
    """`clip_norm` scales the gradients down together, until their joint 2-norm is at most that."""

    learning_rate: float = 0.01
    weight_decay: float = 0.0
    clip_norm: float | None = None

    slots: ClassVar[tuple[str, ...]] = ()
    """The names of the tensors kept beside each parameter."""
    counts_steps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value, high = getattr(self, field.name), 1 if field.name in _FRACTIONS else math.inf
            if value is None and field.name == "clip_norm":
                continue
            if not isinstance(value, int | float) or not 0 <= value < high:
                limit = " and below 1" if high == 1 else ""
                raise ParcompError(f"{field.name} must be a number from 0{limit}, not {value!r}")

    def corrections(self, b: Builder, step: Value) -> Sequence[Value]:
        """Scalars that all updates share, from the number of this step."""
        return ()

    def update(self, b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        """The next weight and slots. `state` is the slots, then the corrections."""
        raise NotImplementedError

    def _decayed(self, b: Builder, weight: Value, grad: Value) -> Value:
        return b.add(grad, b.mul(weight, self.weight_decay)) if self.weight_decay else grad


@dataclass(frozen=True)
class SGD(Optimizer):
    """Plain gradient descent."""

    def update(self, b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        return [b.sub(weight, b.mul(self._decayed(b, weight, grad), self.learning_rate))]


@dataclass(frozen=True, kw_only=True)
class Momentum(Optimizer):
    """Descends along `velocity = momentum * velocity + gradient`."""

    momentum: float = 0.9
    slots = ("velocity",)

    def update(self, b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        velocity = b.add(b.mul(state[0], self.momentum), self._decayed(b, weight, grad))
        return b.sub(weight, b.mul(velocity, self.learning_rate)), velocity


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam with bias correction. Weight decay is added to the gradient."""

    learning_rate: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    slots = ("m", "v")
    counts_steps = True

    def corrections(self, b: Builder, step: Value) -> Sequence[Value]:
        # 1 - beta ** step, without the cancellation that it suffers in the first steps.
        rates = (math.log(beta) if beta else -math.inf for beta in (self.beta1, self.beta2))
        return [b.neg(b.expm1(b.mul(step, rate))) for rate in rates]

    def update(self, b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        return self._moved(b, weight, self._decayed(b, weight, grad), *state)

    def _moved(self, b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        m, v, first, second = (b.to(value, spec_of(weight).dtype) for value in state)
        m = b.add(b.mul(m, self.beta1), b.mul(grad, 1 - self.beta1))
        v = b.add(b.mul(v, self.beta2), b.mul(b.mul(grad, grad), 1 - self.beta2))
        scale = b.add(b.sqrt(b.div(v, second)), self.epsilon)
        return b.sub(weight, b.mul(b.div(m, scale), b.div(self.learning_rate, first))), m, v


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weight directly."""

    weight_decay: float = 0.01

    def update(self, b: Builder, weight: Value, grad: Value, *state: Value) -> Sequence[Value]:
        shrunk = b.mul(weight, 1 - self.learning_rate * self.weight_decay)
        return self._moved(b, shrunk, grad, *state)


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "momentum": Momentum,
    "adam": Adam,
    "adamw": AdamW,
}
