"""Finding the loss and other named parts in what a model returns, and leaving the rest out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from torch import Tensor

from parcomp.errors import ParcompError
from parcomp.torch.skeleton import TensorStandIn, taken_apart

LOSS = "loss"
Names = tuple[str | int, ...]


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 0 and x.is_floating_point()


def _part(output: Any, name: str | int) -> Any:
    if isinstance(output, Mapping):
        if isinstance(name, int) and name not in output and name < len(output):
            return list(output.values())[name]
        return output.get(name)
    if isinstance(name, int):
        return output[name] if isinstance(output, Sequence) and name < len(output) else None
    return None if isinstance(output, Tensor) else getattr(output, name, None)


def loss_in(output: Any) -> Tensor | None:
    """The output itself, its part named `loss`, or its first part, if that is a float scalar."""
    return next(filter(_is_scalar, (output, _part(output, LOSS), _part(output, 0))), None)


def tensors_named(output: Any, names: Names) -> list[Tensor] | None:
    """Those under these keys, attributes or positions. None if the output lacks one of them."""
    parts = [_part(output, name) for name in names]
    parts = [loss_in(output) if x is None and n == LOSS else x for n, x in zip(names, parts)]
    return None if any(x is None for x in parts) else taken_apart(parts)[1]


class DroppedOutputError(ParcompError, AttributeError):
    """`hasattr` takes it for a no."""


class Dropped(TensorStandIn):
    """Stands where an output was not computed. Trainers cast and move all outputs, so it allows
    that."""

    def _same(self, *args: Any, **kwargs: Any) -> Self:
        return self

    to = float = half = bfloat16 = cpu = detach = contiguous = clone = _same

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DroppedOutputError(
            "this output was not computed; add its name to outputs= of auto_shard(), and call the "
            "model itself instead of forward_backward()"
        )

    __getattr__ = __getitem__ = __bool__ = __float__ = __neg__ = __matmul__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls()._refuse()

    def __repr__(self) -> str:
        return "<an output that was not computed>"
