"""Small instances of every `nn` op, which the dialect, the lowering and the engines all walk."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import parcomp.dialects  # noqa: F401  Registers the ops.
from parcomp.ir.builder import KINDS, Builder
from parcomp.ir.function import Argument, Function
from parcomp.ir.op import signature_of
from parcomp.ir.verifier import name_ops
from parcomp.sharding.spec import BOOL, FLOATS, Spec, dtype_of, numpy_dtype


@dataclass(frozen=True)
class Operand:
    spec: Spec
    low: float | None = None
    high: float | None = None
    edges: tuple[float, ...] = ()
    """If given, every element is one of these, so there are ties."""

    def draw(self, rng):
        shape, dtype = self.spec
        if self.edges:
            array = rng.choice(np.array(self.edges, numpy_dtype(dtype)), shape)
        elif dtype == BOOL:
            array = rng.random(shape) < 0.5
        elif dtype not in FLOATS:
            low = (0 if dtype[0] == "u" else -9) if self.low is None else self.low
            array = rng.integers(low, 10 if self.high is None else self.high, shape)
        elif self.low is None:
            array = rng.standard_normal(shape)
        else:
            array = rng.uniform(self.low, self.high, shape)
        return np.asarray(array).astype(numpy_dtype(dtype))


@dataclass(frozen=True, eq=False)
class Example:
    id: str
    kind: type
    operands: tuple[Operand, ...]
    attrs: dict[str, Any]

    def __repr__(self):
        return self.id

    @property
    def signature(self):
        return signature_of(self.kind, tuple(operand.spec for operand in self.operands), self.attrs)

    @property
    def smooth(self):
        """Whether the inputs keep away from ties, infinities and NaN."""
        return not any(operand.edges for operand in self.operands)

    def module(self):
        """A function that returns just this op, named `op`, of the arguments x0, x1, ..."""
        b = Builder()
        inputs = [b.input(operand.spec) for operand in self.operands]
        made = b.op(self.kind, *inputs, name="op" if inputs else None, **self.attrs)
        arguments = [Argument(f"x{i}") for i in range(len(inputs))]
        module = Function.build(b, arguments, self.signature.results_of(made))
        name_ops(Function(module))
        return module

    def inputs(self, seed=0):
        rng = np.random.default_rng(seed)
        return [operand.draw(rng) for operand in self.operands]

    def in_f64(self):
        operands = tuple(
            replace(x, spec=x.spec._replace(dtype="f64")) if x.spec.dtype in FLOATS else x
            for x in self.operands
        )
        wide = {"dtype": "f64"} if self.attrs.get("dtype") in FLOATS else {}
        return replace(self, operands=operands, attrs=self.attrs | wide)


def assert_close(found, expected, message=""):
    """Equal in type and shape, and in value but for the rounding of a few operations."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), message
    tolerance = {"f16": 4e-3, "bf16": 3e-2, "f32": 2e-5, "f64": 1e-10}.get(dtype_of(expected))
    if tolerance is None:
        np.testing.assert_array_equal(found, expected, message)
    else:
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=message)


EXAMPLES: list[Example] = []
_COUNTS: Counter[str] = Counter()
NAN, INF = math.nan, math.inf
SPECIAL = (NAN, INF, -INF, 0.0, 1.0, -2.5)
TIES = (-1.0, 0.0, 2.0)


def t(text, low=None, high=None, *, edges=()):
    """An operand written as `6x8xf32`. Integers are drawn from `low` up to but not `high`."""
    *sizes, dtype = text.split("x")
    return Operand(Spec(tuple(map(int, sizes)), dtype), low, high, edges)


def add(names, *operands, **attrs):
    for name in names.split():
        specs = tuple(t(x) if isinstance(x, str) else x for x in operands)
        EXAMPLES.append(Example(f"{name}-{_COUNTS[name]}", KINDS[f"nn.{name}"], specs, attrs))
        _COUNTS[name] += 1


# Sources.
add("constant", value=1.5, shape=(6, 4), dtype="f32")
add("constant", value=(1, -2, 3, 4, 5, 6), shape=(2, 3), dtype="i64")
add("constant", value=-INF, shape=(), dtype="bf16")
add("constant", value=(True, False), shape=(2,), dtype="i1")
add("constant", value=tuple(i / 7 for i in range(24)), shape=(4, 6), dtype="f16")
add("iota", dim=0, shape=(7, 4), dtype="i32")
add("iota", dim=1, shape=(2, 12), dtype="f32")
add("iota", dim=0, shape=(5,), dtype="ui32")

# Elementwise.
add("neg abs sign floor ceil round exp expm1 sin cos tanh sigmoid erf erfc", "6x5xf32")
add("stop_gradient relu gelu", "6x5xf32")
add("gelu", "4x6xf32", approximate=True)
add("gelu tanh sigmoid", "4x6xbf16")
add("log log1p sqrt rsqrt", t("6x5xf32", 0.3, 4))
add("erf_inv", t("6x5xf32", -0.9, 0.9))
add("neg abs sign relu bit_not", "6x5xi32")
add("sign floor relu exp tanh sigmoid log sqrt", t("6x5xf32", edges=SPECIAL))
add("round", t("6x5xf32", edges=(-1.5, -0.5, 0.5, 1.5, 2.5)))
add("bit_not", "6x5xi1")
add("add sub mul maximum minimum atan2", "6x1x4xf32", "5x4xf32")
add("add mul", "6x8xf16", "f16")
add("sub", "8xf64", "3x8xf64")
add("add", "0x4xf32", "4xf32")
add("add", "4x6xf32", "4x6xf32")
add("div floor_div rem", "6x4xf32", t("4xf32", 0.5, 2))
add("pow", t("6x4xf32", 0.5, 2), "6x1xf32")
add("pow", t("6x4xf32", edges=TIES), t("6x4xf32", edges=(0.0, 2.0, 3.0)))
add("add sub mul maximum minimum", "6x4xi32", "4xi32")
add("div floor_div rem pow", "6x8xi32", t("6x8xi32", -3, 4))
add("div rem add", t("6x8xui8", 0, 256), t("6x8xui8", 0, 5))
add("maximum minimum", t("6x8xf32", edges=SPECIAL), t("6x8xf32", edges=SPECIAL))
add("maximum minimum bit_and bit_or bit_xor", "6x4xi1", "4xi1")
add("bit_and bit_or bit_xor", "6x4xi64", "6x4xi64")
add("shift_left shift_right shift_right_signed", "6x8xi32", t("6x8xi32", -2, 35))
add("shift_left shift_right shift_right_signed mul", t("6x8xui32", 0, 2**32), t("8xui32", 0, 35))
for test in ("eq", "ne", "lt", "le", "gt", "ge"):
    add("compare", t("6x8xf32", edges=SPECIAL), t("8xf32", edges=SPECIAL), test=test)
add("compare", t("6x4xui32", 0, 2**32), t("4xui32", 0, 2**32), test="lt")
add("select", "6x1xi1", "6x4xf32", "f32")
add("select", "i1", "4xi32", "3x4xi32")
add("cast", "6x4xf32", dtype="bf16")
add("cast", "6x4xf16", dtype="f64")
add("cast", t("6x8xf32", edges=(*SPECIAL, 3e9, -3e9, 2.9)), dtype="i32")
add("cast", t("6x4xi32", -300, 300), dtype="ui8")
add("cast", t("6x4xf32", edges=SPECIAL), dtype="i1")
add("cast", "6x4xi1", dtype="f32")
add("bitcast", "6x4xf32", dtype="ui32")
add("bitcast", "6x4xbf16", dtype="i16")

# The gradients of activations.
add("relu_gradient tanh_gradient sigmoid_gradient gelu_gradient", "5x6xf32", "5x6xf32")
add("relu_gradient tanh_gradient sigmoid_gradient gelu_gradient", "4x6xbf16", "4x6xbf16")
add("gelu_gradient", "5x6xf32", "5x6xf32", approximate=True)
add("relu_gradient", "8x6xf32", t("8x6xf32", edges=SPECIAL))

# Contractions.
add("matmul", "6x8xf32", "8x5xf32")
add("matmul", "7x6xf32", "4x7xf32", transpose_a=True, transpose_b=True)
add("matmul", "2x1x4x6xf32", "3x6x4xf32")
add("matmul", "3x4x6xbf16", "8x6xbf16", transpose_b=True)
add("matmul", "6xf32", "2x6x4xf32")
add("matmul", "4x6xf64", "6xf64")
add("matmul", "7xf32", "7xf32")
add("matmul", "4x6xi32", "6x3xi32")
add("matmul", "4x0xf32", "0x6xf32")
add("dot", "4x3x6xf32", "6x5x3xf32", batch=((1, 2),), contract=((2, 0),), dtype="f32")
add("dot", "2x4x3xf32", "3x5x2xf32", contract=((2, 0), (0, 2)), dtype="f32")
add("dot", "3x2x4xf32", "2x3xf32", batch=((1, 0), (0, 1)), dtype="f32")
add("dot", "4xf32", "6xf32", dtype="f32")
add("dot", "4x6xbf16", "6x5xbf16", contract=((1, 0),), dtype="f32")
add("dot", t("4x6xi8", -100, 100), t("6x5xi8", -100, 100), contract=((1, 0),), dtype="i32")
add("conv", "2x3x8x7xf32", "4x3x3x3xf32", padding=((1, 1), (1, 1)))
add("conv", "2x4x9x8xf32", "6x2x3x2xf32", strides=(2, 3), padding=((0, 2), (1, 0)), groups=2)
add("conv", "2x4x12xf32", "4x1x3xf32", dilation=(2,), padding=((4, 0),), groups=4)
add("conv", "2x2x5x4xf32", "3x2x3x3xf32", spread=(2, 2), padding=((1, 2), (2, -1)))
add("conv", "2x2x11xf32", "2x2x2xf32", spread=(3,), strides=(2,), dilation=(2,), padding=((-2, 3),))
add("conv", "3x2x8x6xf32", "2x2x8x4xf32", padding=((1, 1), (0, 0)))
add("conv", "2x2x13xf32", "3x2x6xf32", dilation=(2,))
add("conv", "1x2x4x4x4xf32", "2x2x2x1x3xf32", strides=(2, 1, 1))
add("conv", "2x4x6x6xbf16", "4x4x1x1xbf16")
add("conv2d", "2x3x7x8xf32", "4x3x3x3xf32", stride=2, padding="same")
add("conv2d", "4x2x6x6xf32", "2x2x3x2xf32")
add("conv2d", "2x2x7x6xf32", "2x2x3x2xf32", stride=(1, 2), padding="same")
add("attention attention_forward", "2x3x6x4xf32", "2x3x5x4xf32", "2x3x5x2xf32", scale=0.5)
add(
    "attention attention_forward",
    "2x2x4x8xf32",
    "2x2x4x8xf32",
    "2x2x4x8xf32",
    scale=0.3,
    causal=True,
)
add(
    "attention attention_forward",
    "3x4x2xf32",
    "3x6x2xf32",
    "3x6x3xf32",
    "1x4x6xf32",
    scale=1.0,
    causal=True,
)
add(
    "attention attention_forward", "3x4x2xbf16", "3x6x2xbf16", "3x6x2xbf16", "3x1x6xbf16", scale=0.7
)
add(
    "attention attention_forward",
    "8x2xf32",
    "2x2xf32",
    "2x3xf32",
    t("8x2xf32", edges=(0.0, -INF)),
    scale=1.0,
)
G_AND_Y, QKV = ["3x4x5xf32"] * 2, ("3x4x2xf32", "3x6x2xf32", "3x6x5xf32")
add("attention_backward", *G_AND_Y, t("3x4xf32", 1, 3), *QKV, "1x4x6xf32", scale=0.5)
add("attention_backward", *G_AND_Y, t("3x4xf32", 1, 3), *QKV, scale=0.5, causal=True)
add(
    "attention_backward",
    *["2x2x4x8xbf16"] * 2,
    t("2x2x4xf32", 2, 3),
    *["2x2x4x8xbf16"] * 3,
    scale=0.2,
)
for of in ("query", "key", "value"):
    add("attention_gradient", "3x4x5xf32", *QKV, "3x4x6xf32", of=of, scale=0.5)
    add("attention_gradient", "3x4x5xf32", *QKV, of=of, scale=0.5, causal=True)
GROUPED = "2x4x6x2xf32", "2x2x7x2xf32", "2x2x7x3xf32"
IDS = t("2x1x6x1xi32", 0, 2), t("2x1x1x7xi32", 0, 2)
SAVED = "2x4x6x3xf32", "2x4x6x3xf32", t("2x4x6xf32", 1, 3)
for extras, form in [
    ((), {"causal": True, "offset": 1, "soft_cap": 1.5}),
    (("1x4x1x7xf32", "2x1x6x7xi1"), {"window": (2, 1), "roles": "bias mask"}),
    (IDS, {"causal": True, "roles": "query_segment key_segment"}),
    ((*IDS, "2x4x6x1xui32"), {"dropout": 0.3, "roles": "query_position key_position seeds"}),
    ((t("i32", 0, 2),), {"causal": True, "shards": 2, "zigzag": True, "roles": "shard"}),
]:
    add("attention attention_forward", *GROUPED, *extras, scale=0.5, **form)
    add("attention_backward", *SAVED, *GROUPED, *extras, scale=0.5, **form)
add("attention_bias_gradient", *SAVED, *GROUPED, "1x4x6x7xf32", scale=0.5, causal=True)
add("attention_bias_gradient", *SAVED, *GROUPED, "1x4x1x7xf32", "2x1x1x7xf32", of=1, scale=0.5)
add("dropout_seeds", "i32", shape=(3, 4, 1), salt=2)

# Reductions and norms.
REDUCTIONS = "reduce_sum reduce_max reduce_min reduce_prod"
add(f"{REDUCTIONS} reduce_mean", "5x6x4xf32", axes=(0, 2))
add(f"{REDUCTIONS} reduce_mean", "4x7xbf16", axes=(1,), keep_dims=True)
add(REDUCTIONS, t("4x7xi32", -3, 4), axes=(1,))
add(REDUCTIONS, "0x4xf32", axes=(0,))
add("reduce_sum", "4x6xf32", axes=())
add("reduce_max reduce_min", "7x6xi1", axes=(0,))
add("reduce_max reduce_min", t("12x3xf32", edges=SPECIAL), axes=(1,))
add("reduce_max reduce_prod", t("8x4xf32", edges=TIES), axes=(1,))
add("reduce_max", t("3x7xf32", -9, -1), axes=(0, 1))
add("argmax", "5x7xf32", dim=1)
add("argmax", t("7x8xf32", edges=SPECIAL), dim=0, dtype="i64")
add("argmax", t("4x9xi32", 0, 3), dim=1)
for reduce in ("sum", "prod", "max", "min"):
    add("cumulative", "5x6xf32", dim=1, reduce=reduce)
    add("cumulative", "5x6xf32", dim=0, reduce=reduce, reverse=True)
add("cumulative", "4x6xi32", dim=1)
add("softmax log_softmax", "5x7xf32", dim=1)
add("softmax log_softmax", t("6x4xf32", -500, 500), dim=0)
add("softmax", "4x6xbf16", dim=1)
add("softmax_cross_entropy", "6x7xf32", t("6x7xf32", 0, 1))
add("l2_loss", "5x6xf32")
add("layer_norm rms_norm", "3x4x7xf32", axes=(2,))
add("layer_norm rms_norm", "4x3x2xbf16", axes=(0, 2), epsilon=0.01)
add("layer_norm", t("4x6xf64", 1e4, 1e4 + 1), axes=(1,))
add("softmax_gradient log_softmax_gradient", "5x7xf32", t("5x7xf32", -2, 1), dim=1)
add("softmax_gradient log_softmax_gradient", "6x4xbf16", t("6x4xbf16", -2, 1), dim=0)
add("layer_norm_gradient rms_norm_gradient", "3x4x7xf32", "3x4x7xf32", axes=(2, 1))
add("layer_norm_gradient rms_norm_gradient", "4x3x2xf32", "4x3x2xf32", axes=(0, 2), epsilon=0.01)
add("layer_norm_gradient rms_norm_gradient", "5x8xbf16", t("5x8xbf16", 20, 22), axes=(1,))
for training in (False, True):
    vectors = "4xf32", "4xf32", "4xf32", t("4xf32", 0.5, 2)
    add("batch_norm", "5x4x3x2xf32", *vectors, training=training)
    add("batch_norm", "6x4xbf16", *vectors, training=training, epsilon=0.01)
add("prelu", "3x4x5xf32", "4xf32")
add("prelu", "6x4xf32", "1xf32")
add("dropout", "7x6xf32", "i32", rate=0.4, salt=3)
add("dropout", "12xbf16", "ui32", rate=0.5)

# Windows.
for reduce in ("sum", "max", "min"):
    add("reduce_window", "2x9x8xf32", reduce=reduce, window=(1, 3, 2), strides=(1, 2, 2))
    add("reduce_window", "3x10xf32", reduce=reduce, window=(2, 3), padding=((0, 1), (2, 2)))
add("reduce_window", "2x9xf32", reduce="sum", window=(1, 3), dilation=(1, 2), spread=(1, 2))
add("reduce_window", "2x11xf32", reduce="max", window=(1, 2), padding=((0, 0), (-1, -2)))
add("reduce_window", t("12xi32", -3, 4), reduce="prod", window=(3,), padding=((1, 1),))
add("reduce_window", "2x12xi32", reduce="max", window=(1, 3), dilation=(1, 2))
add("window_gradient", "2x8x6xf32", "2x4x3xf32", reduce="max", window=(1, 2, 2), strides=(1, 2, 2))
add(
    "window_gradient",
    t("4x9xf32", edges=TIES),
    "4x5xf32",
    reduce="min",
    window=(1, 3),
    strides=(1, 2),
    padding=((0, 0), (1, 1)),
)
add("max_pool avg_pool", "2x3x7x8xf32", window=3, stride=2, padding="same")
add("max_pool avg_pool", "2x4x6x6xf32", window=2, stride=2)
add("max_pool avg_pool", "2x2x7x6xf32", window=(3, 2), stride=(2, 1), padding="same")
add("max_pool", t("2x2x9xf32", -9, -1), window=3, stride=1, padding="same")

# Views and slices.
add("reshape", "4x6xf32", shape=(2, 2, 3, 2))
add("reshape", "2x3x4xf32", shape=(24,))
add("reshape", "6x4xi32", shape=(4, 6))
add("reshape", "5x1x6xf32", shape=(30, 1))
add("reshape", "3x5x4xi1", shape=(5, 3, 4))
add("reshape", "4x24xf32", shape=(4, 3, 4, 2))
add("reshape", "0x4xf32", shape=(2, 0))
add("reshape", "1x1xf32", shape=())
add("flatten", "4x2x3x2xf32")
add("squeeze", "4x1x6x1xf32", axes=(1, 3))
add("transpose", "4x5x6xf32", perm=(2, 0, 1))
add("transpose", "4x6xi1", perm=(1, 0))
add("broadcast", "4x1xf32", dims=(1, 2), shape=(3, 4, 6))
add("broadcast", "i32", dims=(), shape=(5, 2))
add("slice", "5x24xf32", start=(0, 8), stop=(5, 16))
add("slice", "7x9xf32", start=(1, 2), stop=(6, 9), step=(1, 3))
add("slice", "4x6xi32", start=(0, 3), stop=(4, 3))
add("concat", "5x4xf32", "5x8xf32", "5x4xf32", dim=1)
add("concat", "3x6xi1", "0x6xi1", "2x6xi1", dim=0)
add("concat", "3x6xf32", "2x6xf32", dim=0)
add("pad", "5x8xf32", "f32", low=(0, 4), high=(0, 8))
add("pad", "3x4x4xf32", "f32", low=(1, 0, 0), high=(2, 1, 0), interior=(0, 2, 0))
add("pad", "0x4xi32", "i32", low=(1, 0), high=(1, 0))
add("reverse", "5x6x2xf32", dims=(0, 2))
add("dynamic_slice", "7x6xf32", t("i32", 0, 5), dims=(0,), sizes=(3,))
add("dynamic_slice", "4x6x5xf32", t("i64", 7, 9), t("i64", -4, 0), dims=(2, 0), sizes=(2, 3))
add("dynamic_update", "7x6xf32", "3x6xf32", t("i32", 0, 5), dims=(0,))
add("dynamic_update", "4x6xi32", "4x2xi32", t("ui32", 5, 9), dims=(1,))

# Indexing. Some indices fall outside the table.
add("gather", "7x6xf32", t("4x3xi32", -1, 9), dims=(0,))
add("gather", "4x5x6xf32", t("3x1xi64", 0, 6), t("2xi64", 0, 4), dims=(2, 0))
add("gather", "4x7xf32", t("4x3xi32", 0, 7), dims=(1,), batch=((0, 0),))
add("gather", "6x4xi1", t("5xi32", 0, 6), dims=(0,))
add("gather", "6x4xi32", t("i32", 0, 6), dims=(0,))
for reduce in ("sum", "prod", "max", "min"):
    add("scatter", "9x4xf32", t("9xi32", -1, 7), dims=(0,), shape=(6, 4), reduce=reduce)
add("scatter", "4x5xf32", t("4x5xi64", 0, 7), dims=(1,), batch=((0, 0),), shape=(4, 7))
add("scatter", "6x2xi32", t("6xi32", 0, 3), t("6xi32", 0, 4), dims=(2, 0), shape=(4, 2, 3))
add("scatter", "4xbf16", t("i32", 0, 3), dims=(1,), shape=(4, 3))
add("one_hot", t("6xi32", -1, 9), "f32", "f32", depth=7)
add("one_hot", t("2x3xui8", 0, 4), "i32", "i32", depth=4)
for descending in (False, True):
    add("argsort sort", "4x7xf32", dim=1, descending=descending)
    add("argsort sort", t("7x4xf32", edges=SPECIAL), dim=0, descending=descending)
add("argsort sort", t("4x9xi32", 0, 3), dim=1, descending=True)
add("top_k", "6x7xf32", dim=1, k=3)
add("top_k", t("7x4xf32", edges=TIES), dim=0, k=2, indices=True)

# Routed experts. Some ids name no expert.
EIGHT_EXPERTS = {"experts": 8, "dtype": "f32"}
add("grouped_matmul", "6x2x4xf32", "3x4x5xf32", t("6x2xi32", -1, 4), dtype="f32")
add("grouped_matmul", "7x6xbf16", "4x3x6xbf16", t("7xi64", 2, 3), transpose=True, dtype="f32")
add("grouped_outer", "6x2x4xf32", "6x2x5xf32", t("6x2xi32", -1, 4), experts=3, dtype="f32")
add("grouped_outer", "7x6xbf16", "7x3xbf16", t("7xi64", 2, 3), experts=4, dtype="f32")
add("grouped_matmul", "3x4x2x6xf32", "8x6x4xf32", t("3x4x2xi32", -1, 9), home=1, dtype="f32")
add("grouped_outer", "3x4x2x6xf32", "3x4x2x4xf32", t("3x4x2xi32", -1, 9), home=1, **EIGHT_EXPERTS)
add("dispatch_order", t("5x12xi32", -1, 9), experts=8, homes=4)
add("dispatch_order", t("3x6xi64", 2, 3), experts=3, homes=3)
add("group_ids", t("5xi32", 0, 4), rows=9)
