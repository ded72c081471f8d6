"""Evaluators that round in other ways than a program says, to tell rounding from a fault."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from parcomp.dialects.custom import CustomOp
from parcomp.dialects.nn.elementwise import Elementwise
from parcomp.dialects.nn.reductions import CumulativeOp
from parcomp.engines.interpreter import evaluate
from parcomp.ir.op import Signature
from parcomp.ir.template import replay_decomposed
from parcomp.sharding.spec import FLOATS, dtype_of, numpy_dtype

EPSILON = {"f16": 2.0**-10, "bf16": 2.0**-7, "f32": 2.0**-23, "f64": 2.0**-52}
"""The distance from 1 to the next float."""


def scale_of(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(array.astype(np.float64, copy=False))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind not in "biu"  # To NumPy, bf16 is of no known kind.


def to_f64(array: np.ndarray) -> np.ndarray:
    """Floats as f64; anything else as it is."""
    return array.astype(np.float64, copy=False) if is_float(array) else array


def evaluate_in_f64(signature: Signature, arrays: Sequence[np.ndarray]) -> Any:
    """One `nn` op, with f64 in the place of every float type."""
    kind, attrs = signature.kind, signature.attrs
    declared = [spec.dtype for spec in signature.operands]
    with np.errstate(all="ignore"):
        if getattr(kind, "reads_bits", False):
            arrays = [array.astype(numpy_dtype(own)) for array, own in zip(arrays, declared)]
        elif issubclass(kind, CustomOp):
            # A user's function may be written for f32 alone.
            arrays = [
                array.astype(np.float32) if own in FLOATS and own != "f64" else array
                for array, own in zip(arrays, declared)
            ]
        elif arrays and attrs.get("dtype") in FLOATS:
            attrs = attrs | {"dtype": "f64"}
        made = signature.results_of(kind.evaluate(*arrays, **attrs))
        dtypes = ["f64" if spec.dtype in FLOATS else spec.dtype for spec in signature.specs]
        results = tuple(
            np.asarray(result).astype(numpy_dtype(dtype), copy=False)
            for result, dtype in zip(made, dtypes, strict=True)
        )
    return results if len(results) > 1 else results[0]


class NoisyEvaluator:
    """Moves each result at random, as far as a right plan or another engine's kernel might.

    A kernel may miss by an ulp. A plan adds up a sum's terms in another order and rounds each
    device's partial sum, and it may carry those through linear ops before it adds them.
    An op that has a decomposition is computed by that. Without a `seed` there is no noise.
    """

    def __init__(self, seed: int | None, in_f64: bool) -> None:
        self._rng = None if seed is None else np.random.default_rng(seed)
        self._in_f64 = in_f64
        self._partial_sums: dict[int, float] = {}
        """How large the partial sums of a live array typically are, by its id."""

    def __call__(self, signature: Signature, arrays: Sequence[np.ndarray]) -> Any:
        if getattr(signature.kind, "decompose", None):
            return replay_decomposed(signature, arrays, self)
        made = (evaluate_in_f64 if self._in_f64 else evaluate)(signature, arrays)
        if self._rng is None or not arrays:
            return made
        results = tuple(
            self._moved(signature, arrays, result, self._rng) if is_float(result) else result
            for result in signature.results_of(made)
        )
        return results if len(results) > 1 else results[0]

    def _moved(
        self,
        signature: Signature,
        arrays: Sequence[np.ndarray],
        result: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        with np.errstate(all="ignore"):
            size, partial_sums = self._rounded_size(signature, arrays, result)
            if np.any(size):
                reach = np.nan_to_num(_epsilon(signature, result) * size, posinf=0)
                moved = to_f64(result) + reach * rng.uniform(-1, 1, result.shape)
                # Adding zero would lose the sign of -0.
                result = np.where(reach == 0, result, np.asarray(moved).astype(result.dtype))
        if partial_sums:
            result = result.view()  # An op may return its operand, whose id is taken.
            self._partial_sums[id(result)] = partial_sums
            weakref.finalize(result, self._partial_sums.pop, id(result))
        return result

    def _rounded_size(
        self, signature: Signature, arrays: Sequence[np.ndarray], result: np.ndarray
    ) -> tuple[np.ndarray | float, float]:
        """How large the numbers are that get rounded, and how large the result's partial sums."""
        kind, magnitudes = signature.kind, np.abs(to_f64(result))
        if issubclass(kind, CustomOp) or len(signature.specs) > 1:
            # Nothing is known of how such an op computes, so its terms may cancel.
            return magnitudes + scale_of(result), 0.0
        carried = 0.0
        if signature.rule.linear:
            carried = max(self._partial_sums.get(id(array), 0.0) for array in arrays)
        combine = _combines_by(signature)
        if combine == "sum":
            if all(map(_is_whole, arrays)) and scale_of(result) * _epsilon(signature, result) < 1:
                return 0.0, 0.0
            # Where terms cancel, their 2-norm is how large the partial sums get.
            squares = [np.square(to_f64(x)) if is_float(x) else x for x in arrays]
            norms = np.sqrt(np.abs(evaluate_in_f64(signature, squares)))
            has_one_term = norms == magnitudes
            size = np.nan_to_num(np.where(has_one_term, 0, magnitudes + norms), posinf=0)
            typical = float(size.sum()) / max(int(np.count_nonzero(size)), 1)
            return size + carried, max(carried, typical)
        if combine == "prod":
            return magnitudes, 0.0
        if not issubclass(kind, Elementwise):
            return 0.0, carried
        if signature.rule.linear:
            # Every engine rounds an addition or a cast correctly.
            return carried, carried
        # Whole numbers are exact, and so is an operand that `maximum` or `select` passes on.
        is_exact = magnitudes == np.rint(magnitudes)
        for array in arrays:
            is_exact = is_exact | (magnitudes == np.abs(to_f64(array)))
        return np.where(is_exact, 0, magnitudes), 0.0


def _epsilon(signature: Signature, result: np.ndarray) -> float:
    """How far one rounding may move an op's result, as a share of it."""
    dtype = dtype_of(result)
    if dtype in ("f16", "bf16"):
        # Kernels compute these in f32 and round once, so they miss by half an ulp at most.
        return EPSILON[dtype] / 2
    if issubclass(signature.kind, CustomOp) and signature.spec.dtype != "f64":
        return EPSILON["f32"]
    return EPSILON[dtype]


def _combines_by(signature: Signature) -> str | None:
    """The reduction by which the op makes one element of several, if it does."""
    if issubclass(signature.kind, CumulativeOp):
        return signature.attrs["reduce"]
    rule = signature.rule
    return rule.reduce if rule.reduced or rule.halos or rule.flops else None


def _is_whole(array: np.ndarray) -> bool:
    """Counts and masks add up exactly, and programs compare them for equality."""
    wide = to_f64(array)
    return not is_float(array) or bool((wide == np.rint(wide)).all())
