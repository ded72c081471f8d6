"""Layers: plain objects that hold parameters and record ops when called."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from parcomp.initializers import Constant, Initializer, Uniform
from parcomp.nn.parameter import Parameter
from parcomp.nn.recording import current, user_error
from parcomp.nn.tensor import Operand, Tensor, apply, pin

Size = int | Sequence[int]
"""One number for all spatial dims, or one for each."""


class Layer:
    """A subclass writes `forward`, and keeps its parts in attributes, lists or dicts."""

    _strategy: Sequence[Sequence[int]] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise user_error(f"{type(self).__name__} has no forward method; write one")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording = current()
        first = len(recording.ops)
        with recording.inside(self):
            result = self.forward(*args, **kwargs)
        if self._strategy is not None and len(recording.ops) > first:
            pin(recording.ops[first], self._strategy)
        return result

    @property
    def training(self) -> bool:
        """Whether the trace in progress is for training."""
        return current().training

    def shard(self, strategy: Sequence[Sequence[int]]) -> Self:
        """Pins the layer's first op, such as the matmul of a `Dense`."""
        self._strategy = strategy
        return self

    def parameters(self) -> dict[str, Parameter]:
        """By attribute path, buffers included. A shared one goes by its first path."""
        return {path: member for path, member in walk(self) if isinstance(member, Parameter)}

    def _members(self) -> Any:
        return vars(self)


def walk(root: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The layers and parameters in `root`, each once, with their attribute paths."""
    seen = set() if seen is None else seen
    if id(root) in seen or not isinstance(root, Layer | Parameter | Mapping | list | tuple):
        return
    seen.add(id(root))
    if isinstance(root, Layer | Parameter):
        yield path, root
    if not isinstance(root, Parameter):
        members = root._members() if isinstance(root, Layer) else root
        for key, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            yield from walk(member, f"{path}.{key}" if path else str(key), seen)


class Sequential(Layer):
    """Calls layers or functions in turn. Their paths are their positions."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self.layers = list(layers)

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def _members(self) -> Any:
        others = {key: member for key, member in vars(self).items() if key != "layers"}
        return dict(enumerate(self.layers)) | others


class Dense(Layer):
    """`x @ weight.T + bias`, with a weight `[outputs, inputs]`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        init: Initializer | str = "xavier",
        dtype: Any = "f32",
    ) -> None:
        self.weight = Parameter((outputs, inputs), init, dtype)
        self.bias = Parameter(outputs, "zeros", dtype) if bias else None

    def forward(self, x: Operand) -> Tensor:
        y = apply("matmul", x, self.weight, transpose_b=True)
        return y if self.bias is None else y + self.bias


class Experts(Layer):
    """`count` MLPs, of which a router gives each token the `k` with the highest scores.

    Their outputs are weighted by the softmax of those scores. With `gated`, the activation
    multiplies a second projection, as in SwiGLU. No token is dropped.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        count: int,
        k: int,
        *,
        activation: Callable[[Tensor], Tensor] | None = None,
        gated: bool = False,
        dtype: Any = "f32",
    ) -> None:
        """The default `activation` is GELU."""
        self.k, self.activation = k, activation or partial(apply, "gelu")
        self.router = Dense(width, count, bias=False, dtype=dtype)

        def stacked(outputs: int, inputs: int) -> Parameter:
            bound = math.sqrt(6 / max(outputs + inputs, 1))  # Xavier's, for each matrix by itself.
            return Parameter((count, outputs, inputs), Uniform(-bound, bound), dtype)

        self.gate = stacked(hidden, width) if gated else None
        self.up, self.down = stacked(hidden, width), stacked(width, hidden)

    def forward(self, x: Operand) -> Tensor:
        scores, last = self.router(x), x.ndim - 1
        ids = apply("top_k", scores, dim=last, k=self.k, indices=True)
        weights = apply("softmax", apply("top_k", scores, dim=last, k=self.k), dim=last)
        rows = apply("broadcast", x, dims=(*range(last), last + 1), shape=(*ids.shape, x.shape[-1]))

        def linear(rows: Tensor, w: Parameter) -> Tensor:
            return apply("grouped_matmul", rows, w, ids, transpose=True, dtype=x.dtype)

        if self.gate is None:
            hidden = self.activation(linear(rows, self.up))
        else:
            hidden = self.activation(linear(rows, self.gate)) * linear(rows, self.up)
        return (linear(hidden, self.down) * weights[..., None]).sum(last)


class Conv2d(Layer):
    """On images (batch, channel, height, width). `padding` is `valid`, `same` or a size."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Size,
        stride: Size = 1,
        padding: str | Size = "valid",
        *,
        bias: bool = True,
        init: Initializer | str = "he",
        dtype: Any = "f32",
    ) -> None:
        self.stride, self.padding = stride, padding
        self.weight = Parameter((outputs, inputs, *_pair(kernel)), init, dtype)
        self.bias = Parameter(outputs, "zeros", dtype) if bias else None

    def forward(self, x: Operand) -> Tensor:
        if isinstance(self.padding, str):
            y = apply("conv2d", x, self.weight, stride=self.stride, padding=self.padding)
        else:
            padding = tuple((size, size) for size in _pair(self.padding))
            y = apply("conv", x, self.weight, strides=_pair(self.stride), padding=padding)
        return y if self.bias is None else y + self.bias.reshape(-1, 1, 1)


def _pair(size: Size) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size, size)


class BatchNorm(Layer):
    """Normalises dim 1: by the whole batch in training, and else by the moving statistics."""

    def __init__(
        self, channels: int, *, epsilon: float = 1e-5, momentum: float = 0.1, dtype: Any = "f32"
    ) -> None:
        self.epsilon, self.momentum = epsilon, momentum
        self.gamma = Parameter(channels, "ones", dtype)
        self.beta = Parameter(channels, "zeros", dtype)
        self.moving_mean = Parameter(channels, "zeros", dtype, trainable=False)
        self.moving_variance = Parameter(channels, "ones", dtype, trainable=False)

    def forward(self, x: Operand) -> Tensor:
        vectors = self.gamma, self.beta, self.moving_mean, self.moving_variance
        attrs = {"training": self.training, "epsilon": self.epsilon, "momentum": self.momentum}
        return apply("batch_norm", x, *vectors, **attrs)


class LayerNorm(Layer):
    """Normalises the last dim."""

    def __init__(self, size: int, *, epsilon: float = 1e-5, dtype: Any = "f32") -> None:
        self.epsilon = epsilon
        self.gamma, self.beta = Parameter(size, "ones", dtype), Parameter(size, "zeros", dtype)

    def forward(self, x: Operand) -> Tensor:
        return apply("layer_norm", x, axes=-1, epsilon=self.epsilon) * self.gamma + self.beta


class Embedding(Layer):
    def __init__(
        self, rows: int, size: int, *, init: Initializer | str = "normal", dtype: Any = "f32"
    ) -> None:
        self.weight = Parameter((rows, size), init, dtype)

    def forward(self, indices: Operand) -> Tensor:
        return self.weight[indices]


class PReLU(Layer):
    """A ReLU that leaks by a trained slope: one for each channel, or one in all."""

    def __init__(self, channels: int = 1, slope: float = 0.25, *, dtype: Any = "f32") -> None:
        self.slope = Parameter(channels, Constant(slope), dtype)

    def forward(self, x: Operand) -> Tensor:
        return apply("prelu", x, self.slope)


class _Pool(Layer):
    _kind: str

    def __init__(self, window: Size, stride: Size | None = None, padding: str = "valid") -> None:
        self.window, self.padding = window, padding
        self.stride = window if stride is None else stride

    def forward(self, x: Operand) -> Tensor:
        return apply(self._kind, x, window=self.window, stride=self.stride, padding=self.padding)


class MaxPool(_Pool):
    _kind = "max_pool"


class AvgPool(_Pool):
    _kind = "avg_pool"


class Dropout(Layer):
    """Drops a share `rate` in training. Each step and each call has a mask of its own."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = rate
        self.key = Parameter((), Uniform(0, 2**30), "i32", trainable=False)

    def forward(self, x: Operand) -> Operand:
        if not self.training:
            return x
        return apply("dropout", x, self.key, rate=self.rate, salt=len(current().ops))
