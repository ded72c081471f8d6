"""Runs of primitive ops that one of torch's fused kernels computes.

Composites and gradients reach an engine in pieces, and eager torch pays a pass over memory for
each. Where a plan puts a collective or a mask among the pieces, nothing matches and they run as
they are. Pieces that nothing else needs are dropped later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from parcomp.engines.torch.patterns import Bindings, Pattern, number_in
from parcomp.engines.torch.spelling import call, python
from parcomp.engines.torch.table import Code
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Op
from parcomp.sharding.spec import FLOATS, Spec

if TYPE_CHECKING:
    from parcomp.engines.torch.statements import Listing, Variable

_X, _Y, _G, _REST, _COUNT, _EPSILON = (Pattern() for _ in range(6))


def _gelu_slopes(x: Pattern) -> dict[str, Pattern]:
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    exact = Pattern("erf", x * math.sqrt(0.5)) + 1 + x * (Pattern("exp", x * x * -0.5) * scale)
    gate = Pattern("tanh", x * (x * x * (scale * cubic) + scale))
    rough = gate + 1 + x * (Pattern("sub", 1, gate * gate) * (x * x * (3 * scale * cubic) + scale))
    return {"none": exact * 0.5, "tanh": rough * 0.5}


_GELU_GRADIENTS = {kind: _G * slope for kind, slope in _gelu_slopes(_X).items()}
_RELU_GRADIENT = Pattern("select", Pattern("compare", _Y, 0, test="gt"), _G, 0)

_SUM = Pattern("reduce_sum", _X, keep_dims=True)
_CENTRED = _X - _SUM / _COUNT
_SQUARES = Pattern("reduce_sum", _CENTRED * _CENTRED, keep_dims=True)
_VARIANCE = _SQUARES / _COUNT + _EPSILON
_SCALE = Pattern("rsqrt", _VARIANCE)
_LAYER_NORM = _CENTRED * _SCALE

_PULL = Pattern("reduce_sum", _G * _CENTRED)
_STRETCH = Pattern("broadcast", Pattern("reshape", _PULL) * (_SCALE / _VARIANCE * -0.5) / _COUNT)
_CENTRED_GRADIENT = _G * _SCALE + _STRETCH * _CENTRED + _STRETCH * _CENTRED
_DRIFT = Pattern("reduce_sum", -_CENTRED_GRADIENT)
_SHIFT = Pattern("broadcast", Pattern("reshape", _DRIFT) / _COUNT)
_LAYER_NORM_GRADIENTS = _CENTRED_GRADIENT + _SHIFT, _REST + _CENTRED_GRADIENT + _SHIFT

_PRODUCT, _NEGATED = _X * _Y, -_X
_PLUS_PRODUCT = _REST + _PRODUCT
_SUM_OF_NEGATED = Pattern("reduce_sum", _NEGATED)


def _attrs(value: Any) -> dict[str, Any]:
    return value.owner.signature.attrs


def _row_dims(found: Bindings) -> int:
    """Over how many last dims a match of a layer norm really is one, or 0."""
    shape, axes = spec_of(found[_X]).shape, _attrs(found[_SUM])["axes"]
    last = tuple(range(len(shape) - len(axes), len(shape)))
    thin = spec_of(found[_SUM]).shape
    sums = (found[part] for part in (_SUM, _SQUARES, _PULL, _DRIFT) if part in found)
    sound = (
        all(tuple(sorted(_attrs(total)["axes"])) == last for total in sums)
        and number_in(found[_COUNT]) == math.prod(shape[d] for d in axes)
        and (number_in(found[_EPSILON]) or 0) > 0
        and not spec_of(found[_COUNT]).ndim
        and not spec_of(found[_EPSILON]).ndim
        and all(
            spec_of(found[part].owner.inputs[0]).shape == thin  # type: ignore[union-attr]
            and spec_of(found[part]).shape == shape
            for part in (_STRETCH, _SHIFT)
            if part in found
        )
    )
    return len(axes) if sound else 0


class Fusions:
    """Adds fused statements to a body."""

    def __init__(self, body: Listing) -> None:
        self._body = body
        self._norms: dict[Value, tuple[Variable, ...]] = {}
        self._by_root: dict[str, list[Callable[[Op], Variable | None]]] = {
            "nn.mul": [self._gelu_gradient, self._layer_norm],
            "nn.select": [self._relu_gradient],
            "nn.add": [self._layer_norm_gradient, self._plus_product],
            "nn.reduce_sum": [self._sum_of_negated],
        }

    def find(self, op: Op) -> Variable | None:
        """The op's result, if a fused kernel gives it."""
        spec = op.signature.spec
        tries = self._by_root.get(op.name, ()) if spec.dtype in FLOATS and spec.size else ()
        return next(filter(None, (attempt(op) for attempt in tries)), None)

    def _matches(self, op: Op, pattern: Pattern, *full: Pattern) -> Iterator[Bindings]:
        """The match, if there is one in which the `full` parts are not broadcast."""
        found = pattern.match(op.result)
        if found and all(spec_of(found[part]) == op.signature.spec for part in full):
            yield found

    def _add(self, code: Code | str, *operands: Value | Variable) -> Variable:
        return self._body.add_fused(code, operands)[0]

    def _gelu_gradient(self, op: Op) -> Variable | None:
        for kind, pattern in _GELU_GRADIENTS.items():
            for found in self._matches(op, pattern, _G, _X):
                text = call("torch.ops.aten.gelu_backward", "$0", "$1", approximate=kind)
                return self._add(text, found[_G], found[_X])
        return None

    def _relu_gradient(self, op: Op) -> Variable | None:
        for found in self._matches(op, _RELU_GRADIENT, _G, _Y):
            return self._add("relu_gradient($0, $1)", found[_G], found[_Y])
        return None

    def _layer_norm(self, op: Op) -> Variable | None:
        for found in self._matches(op, _LAYER_NORM, _X):
            if op.signature.spec.dtype in ("f32", "f64") and (dims := _row_dims(found)):
                text = call("layer_norm", "$0", dims=dims, epsilon=number_in(found[_EPSILON]))
                scale: tuple[str, Spec] = "scale", spec_of(found[_SCALE])
                self._norms[found[_SCALE]] = self._body.add_fused(text, [found[_X]], scale)
                return self._norms[found[_SCALE]][0]
        return None

    def _layer_norm_gradient(self, op: Op) -> Variable | None:
        for pattern in _LAYER_NORM_GRADIENTS:
            for found in self._matches(op, pattern, _G, _X):
                if found[_SCALE] in self._norms and (dims := _row_dims(found)):
                    unit, scale = self._norms[found[_SCALE]]
                    text = call("unit_gradient", "$0", "$1", dims=dims)
                    pulled = self._add(text, found[_G], unit)
                    if _REST not in found:
                        return self._add(Code("$0 * $1", {"$0": "$0.mul_($1)"}), pulled, scale)
                    return self._add(_addcmul(), found[_REST], pulled, scale)
        return None

    def _plus_product(self, op: Op) -> Variable | None:
        for found in self._matches(op, _PLUS_PRODUCT, _REST):
            product: Any = found[_PRODUCT]
            # A product that is made much earlier may free its operands, and one of 16 bits rounds.
            plain = number_in(found[_X]) is None and number_in(found[_Y]) is None
            near = _is_near(product.owner, op) and op.signature.spec.dtype in ("f32", "f64")
            if plain and near and product.has_one_use():
                return self._add(_addcmul(), found[_REST], found[_X], found[_Y])
        return None

    def _sum_of_negated(self, op: Op) -> Variable | None:
        found, attrs = _SUM_OF_NEGATED.match(op.result), op.signature.attrs
        if found and attrs["axes"] and found[_NEGATED].has_one_use():
            total = call("$0.sum", python(attrs["axes"]), keepdim=attrs["keep_dims"] or None)
            return self._add(f"-{total}", found[_X])
        return None


def _is_near(earlier: Any, op: Op) -> bool:
    for _ in range(4):
        earlier = earlier and earlier.next_op
        if earlier is op:
            return True
    return False


def _addcmul() -> Code:
    return Code("$0.addcmul($1, $2)", {"$0": "$0.addcmul_($1, $2)"})
