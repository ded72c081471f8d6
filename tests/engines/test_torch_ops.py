"""The torch code of every `nn` op against the op's `evaluate`, on one device in this process."""

import itertools
import math
import types
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parcomp import Objective, parallelize
from parcomp.dialects.nn.windows import windows
from parcomp.engines.interpreter import interpret
from parcomp.engines.torch.table import TABLE
from parcomp.engines.torch.writer import loaded, step_source
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.builder import KINDS
from parcomp.sharding.spec import BOOL, DTYPES, FLOATS, Spec, numpy_dtype
from tests.engines.torch_modules import as_local, function_of
from tests.op_examples import EXAMPLES, assert_close

torch = pytest.importorskip("torch")
from parcomp.engines.torch.arrays import to_array, to_tensor  # noqa: E402

ALONE = types.SimpleNamespace(rank=0, device=torch.device("cpu"))
seeded = settings(derandomize=True, deadline=None, max_examples=80)


def check(module, arrays):
    """Also fails if the program writes to an argument."""
    expected = interpret(module, arrays)
    source = step_source(as_local(module, 1), script=False)
    tensors = [to_tensor(array.copy()) for array in arrays]
    for found, wanted in zip(loaded(source).step(ALONE, *tensors), expected, strict=True):
        assert_close(to_array(found), wanted, source.split("\n\n\n")[1][:1500])
    assert [to_array(x).tobytes() for x in tensors] == [x.tobytes() for x in arrays]
    return source


def check_built(build, *arrays):
    return check(function_of(build, *arrays), arrays)


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        numbers = [math.nan, math.inf, -math.inf, 0, -0.0, 1, -1, 0.5, -2.5, 3, 255.5, 4e4, -4e4]
        numbers += [2.0**31, 2.0**32, 2.0**63, -(2.0**63), 2.0**64] * (dtype != "f16")
        return np.array(numbers).astype(numpy_dtype(dtype))
    limits = np.iinfo(numpy_dtype(dtype))
    numbers = [0, 1, 2, 3, 7, limits.bits - 1, limits.bits, limits.max // 2, limits.max // 2 + 1]
    numbers += [limits.max - 1, limits.max, *([-1, -2, -7, limits.min] if limits.min else [])]
    return np.array(numbers, numpy_dtype(dtype))


def test_every_op_has_code_or_a_decomposition():
    lacking = {
        name
        for name, kind in KINDS.items()
        if name not in TABLE and getattr(kind, "decompose", None) is None
    }
    structure = {"control.scan", "func.call", "dist.optimization_barrier", "dist.wait"}
    assert lacking - structure == {"dist.reshard", "xla.opaque"}


@pytest.mark.parametrize("example", EXAMPLES, ids=repr)
def test_example(example):
    check(example.module(), example.inputs())


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("dtype", [BOOL, "i8", "i16", "ui8", "ui16", "ui32", "ui64", "f16"])
def test_examples_in_other_dtypes(dtype):
    rng, tried = np.random.default_rng(0), 0
    for example in EXAMPLES:
        if not example.operands or (old := example.operands[0].spec.dtype) != "f32":
            continue
        specs = [
            x.spec._replace(dtype=dtype) if x.spec.dtype == old else x.spec
            for x in example.operands
        ]
        operands = tuple(replace(x, spec=spec) for x, spec in zip(example.operands, specs))
        attrs = example.attrs | ({"dtype": dtype} if "dtype" in example.attrs else {})
        try:
            module = replace(example, operands=operands, attrs=attrs).module()
        except ParcompError:
            continue
        arrays = [
            array.astype(numpy_dtype(spec.dtype))
            if spec.dtype != dtype or dtype in FLOATS
            else np.asarray(rng.choice(edges(dtype), spec.shape))
            for spec, array in zip(specs, example.inputs())
        ]
        check(module, arrays)
        tried += 1
    assert tried > 30


BINARY = "add sub mul div floor_div rem pow maximum minimum bit_and bit_or bit_xor"
SHIFTS = "shift_left shift_right shift_right_signed"


def allowed(names, dtype):
    return [name for name in names.split() if dtype in KINDS[f"nn.{name}"].dtypes]


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_ops_on_all_pairs_of_edge_values(dtype):
    def build(b, x, y):
        return [
            *(getattr(b, name)(x, y) for name in allowed(f"{BINARY} {SHIFTS}", dtype)),
            *(getattr(b, name)(x) for name in allowed("neg abs sign relu bit_not", dtype)),
            *(b.compare(x, y, test=test) for test in ("eq", "ne", "lt", "le", "gt", "ge")),
            *(b.cast(x, dtype=target) for target in DTYPES),
        ]

    # Long rows reach the vector loops of torch's kernels, and their ends the scalar ones.
    check_built(build, np.tile(edges(dtype), 5)[None], edges(dtype)[:, None])


@pytest.mark.parametrize("dtype", DTYPES)
def test_constants_written_as_python_numbers(dtype):
    def build(b, x, mask):
        outputs = []
        for value in edges(dtype):
            c = b.full((), value, dtype)
            # NumPy takes a scalar power of 0.5 as a root in some dtypes, which differs at -inf.
            names = [n for n in allowed(f"{BINARY} {SHIFTS}", dtype) if (n, value) != ("pow", 0.5)]
            for pair in ((x, c), (c, x)):
                outputs += [getattr(b, name)(*pair) for name in names]
                outputs += [b.compare(*pair, test="lt"), b.select(mask, *pair)]
            outputs += [b.pad(x, c, low=(1,), high=(2,)), b.select(mask, c, c), c]
        return [*outputs, b.full(spec_of(x).shape, edges(dtype), dtype)]

    check_built(build, edges(dtype), np.arange(len(edges(dtype))) % 2 == 0)


def test_empty_operands():
    tried = 0
    for example in EXAMPLES:
        for size in {n for x in example.operands for n in x.spec.shape}:
            operands = tuple(
                replace(x, spec=Spec(tuple(n * (n != size) for n in x.spec.shape), x.spec.dtype))
                for x in example.operands
            )
            emptied = replace(example, operands=operands)
            try:
                module = emptied.module()
            except ParcompError:
                continue
            check(module, emptied.inputs())
            tried += 1
    assert tried > 300


@st.composite
def slides(draw, ndim):
    def each(values):
        return tuple(draw(values) for _ in range(ndim))

    small, ends = st.sampled_from([1, 1, 2, 3]), st.integers(-1, 3)
    attrs = {key: each(small) for key in ("strides", "dilation")}
    attrs["spread"] = each(small) if draw(st.booleans()) else ()
    return (
        each(st.integers(1, 9)),
        each(st.integers(1, 6)),
        attrs | {"padding": each(st.tuples(ends, ends))},
    )


@seeded
@given(st.integers(0, 3).flatmap(slides), st.integers(1, 2), st.sampled_from(["f64", "i32"]))
def test_any_convolution(slide, groups, dtype):
    sizes, taps, attrs = slide
    rng = np.random.default_rng(0)
    shapes = (2, 3 * groups, *sizes), (2 * groups, 3, *taps)
    x, w = (rng.integers(-5, 6, shape).astype(numpy_dtype(dtype)) for shape in shapes)
    check_built(lambda b, x, w: [b.conv(x, w, groups=groups, **attrs)], x, w)


@seeded
@given(slides(2), st.sampled_from(["max", "max", "min"]))
def test_any_window_with_ties_and_nans(slide, reduce):
    sizes, taps, attrs = slide
    lead = {"padding": ((0, 0),)}
    attrs = {key: value and lead.get(key, (1,)) + value for key, value in attrs.items()}
    rng = np.random.default_rng(0)
    x = rng.choice([-math.inf] * 6 + [0, 0, 1, 1, math.inf, math.nan], (2, *sizes))
    g = rng.random([w.steps for w in windows(x.shape, (1, *taps), **attrs)])
    attrs |= {"reduce": reduce, "window": (1, *taps)}
    check_built(
        lambda b, x, g: [b.reduce_window(x, **attrs), b.window_gradient(x, g, **attrs)], x, g
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("count", [3, 4])
def test_attention_keeps_nans_where_they_belong(causal, count):
    for slot, value in itertools.product(range(count), (math.nan, math.inf, -math.inf)):
        arrays = np.random.default_rng(0).standard_normal((count, 1, 4, 4), np.float32)
        arrays[slot, 0, 1, 0] = value
        check_built(lambda b, *xs: [b.attention(*xs, scale=0.5, causal=causal)], *arrays)
        check_built(lambda b, *xs: b.attention_forward(*xs, scale=0.5, causal=causal), *arrays)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shapes", [[(2, 3, 5, 4)] * 3, [(3, 5, 2), (3, 7, 2), (3, 7, 4), (1, 5, 7)]]
)
def test_attention_trains_on_the_fused_kernels(shapes, causal):
    rng = np.random.default_rng(0)
    q, k, v, *bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    for mask in bias:
        mask[:, 1] = -math.inf

    def build(b, g, *operands):
        results = b.attention_forward(*operands, scale=0.5, causal=causal)
        return [*results, *b.attention_backward(g, *results, *operands, scale=0.5, causal=causal)]

    g = rng.standard_normal((*q.shape[:-1], v.shape[-1]), np.float32)
    with torch.profiler.profile() as profile:
        check_built(build, g, q, k, v, *bias)
    called = [event.name for event in profile.events()]
    kernel = "aten::_scaled_dot_product_flash_attention_for_cpu"
    assert called.count(kernel) == called.count(f"{kernel}_backward") == 1
    assert "aten::matmul" not in called


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_calls_of_the_gpu_attention_kernels_fit_their_signatures(kernel, monkeypatch):
    from parcomp.engines.torch.runtime import attention

    monkeypatch.setattr(attention, "attention_kernel", lambda *_: kernel)
    shapes = [(3, 5, 6), (3, 7, 6), (3, 7, 12)] + ([(1, 5, 7)] if kernel == "efficient" else [])
    operands = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    y, log_sum = attention.attention_forward(*operands, scale=0.5, causal=False)
    grads = attention.attention_backward(y, y, log_sum, *operands, scale=0.5, causal=False)
    assert [x.shape for x in (y, log_sum, *grads)] == [(3, 5, 12), (3, 5), *shapes[:3]]


@seeded
@given(st.data())
def test_overwriting_dead_buffers_never_changes_a_result(data):
    def build(b, *values):
        values = list(values)
        moves = [
            lambda x, y: b.add(x, y),
            lambda x, y: b.sub(x, y),
            lambda x, y: b.tanh(x),
            lambda x, y: b.transpose(x, perm=(1, 0)),
            lambda x, y: b.reshape(b.reshape(x, shape=(9,)), shape=(3, 3)),
            lambda x, y: b.broadcast(
                b.slice(x, start=(1, 0), stop=(2, 3)), dims=(0, 1), shape=(3, 3)
            ),
            lambda x, y: b.stop_gradient(x),
            lambda x, y: b.full((3, 3), np.arange(9), "f64"),
        ]
        for _ in range(14):
            recent = st.sampled_from(values[-4:])
            values.append(data.draw(st.sampled_from(moves))(data.draw(recent), data.draw(recent)))
        return [values[-1], data.draw(st.sampled_from(values))]

    check_built(build, *np.random.default_rng(0).random((2, 3, 3)))


def gradient_step(build, *arrays):
    """The lowered vector-Jacobian product of `build`, checked, as the text of its function."""
    names = tuple(f"x{i}" for i in range(len(arrays)))
    program = parallelize(
        function_of(build, *arrays),
        devices=1,
        cost_model="time",
        objectives=Objective(loss=None, wrt=names),
    )
    cotangent = np.random.default_rng(1).standard_normal(arrays[0].shape).astype(arrays[0].dtype)
    check(program.reference, [*arrays, cotangent])
    return step_source(program.lowered, script=False).split("\n\n\n")[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("build", "kernels"),
    [
        (lambda b, x: b.gelu(x), ["gelu_backward"]),
        (lambda b, x: b.gelu(x, approximate=True), ["gelu_backward"]),
        (lambda b, x: b.relu(x), ["relu_gradient("]),
        (lambda b, x: b.layer_norm(x, axes=(2,)), ["layer_norm(", "layer_norm_gradient("]),
        (
            lambda b, x: b.add(x, b.layer_norm(x, axes=(1, 2))),
            ["layer_norm(", "layer_norm_gradient("],
        ),
        (lambda b, x: b.layer_norm(x, axes=(1,)), [".rsqrt"]),
        (lambda b, x: b.log_softmax(x, dim=2), [".log_softmax(", "_log_softmax_backward_data"]),
        (lambda b, x: b.softmax(x, dim=1), [".softmax(", "_softmax_backward_data"]),
        (lambda b, x: b.rms_norm(x, axes=(2,)), ["rms_norm(", "rms_norm_gradient("]),
        (lambda b, x: b.sigmoid(b.tanh(x)), ["sigmoid_backward", "tanh_backward"]),
    ],
)
def test_norms_activations_and_their_gradients_run_as_fused_kernels(build, kernels, dtype):
    x = np.random.default_rng(0).standard_normal((4, 4, 4)).astype(dtype)
    x[0, 0, 0] = math.nan
    step = gradient_step(lambda b, x: [build(b, x)], x)
    assert [kernel for kernel in kernels if kernel not in step] == []


def test_buffers_are_reused_and_freed_at_their_last_use():
    source = check_built(
        lambda b, x: [b.matmul(b.relu(b.matmul(x, x, name="h"), name="a"), x, name="y")],
        np.eye(32, dtype=np.float32),
    )
    lines = [line.partition("#")[0].strip() for line in source.splitlines()]
    start = lines.index("h = x0 @ x0")
    assert lines[start + 1 : start + 5] == ["a = h.relu_()", "del h", "y = a @ x0", "del a, x0"]
