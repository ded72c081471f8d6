"""What the engines hold while attention runs, and which kernels they call."""

import itertools
import types

import numpy as np
import pytest

from parcomp.dialects.nn.attention import Form
from parcomp.ir.function import Function
from parcomp.sharding.spec import numpy_dtype
from tests.attention.problems import plain

BF16 = numpy_dtype("bf16")


def xla_memory(program):
    from parcomp.engines.xla import Executable

    return Executable(program.lowered).memory_analysis()


def test_xla_holds_under_a_fifth_of_what_plain_jit_does():
    jax = pytest.importorskip("jax")
    problem = plain((1, 4, 8192, 64), (1, 2, 8192, 64), causal=True)

    def loss(*qkv):
        by_rows = (x.swapaxes(1, 2) for x in qkv)
        return (jax.nn.dot_product_attention(*by_rows, is_causal=True) ** 2).sum()

    theirs = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*problem.floats).compile().memory_analysis()
    assert xla_memory(problem.program()).temp_size_in_bytes < theirs.temp_size_in_bytes / 5


@pytest.mark.parametrize("devices", [1, 4])
def test_xla_keeps_near_the_plans_memory_at_32k_tokens(devices):
    pytest.importorskip("jax")
    problem = plain((1, 4, 32768, 16), (1, 4, 32768, 16), causal=True, soft_cap=30.0)
    problem.floats.append(np.zeros((1, 4, 1, 32768), np.float32))
    program = problem.program(devices, cost_model="time")
    held = xla_memory(program)
    total = held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes
    assert total < 1.25 * program.plan.peak_memory


def traced_torch(problem):
    """The names of the ops that the emitted step calls, and the largest tensor that it makes."""
    torch = pytest.importorskip("torch")
    from torch.utils._python_dispatch import TorchDispatchMode

    from parcomp.engines.torch.writer import loaded, step_source

    called, sizes = [], []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            made = function(*arguments, **(options or {}))
            if "attention" in function.__name__:
                tensors = [*arguments[:3], (options or {}).get("attn_mask")]
                assert all(x.stride(-1) == 1 for x in tensors if x is not None)
            called.append(function.__name__.partition(".")[0])
            for x in made if isinstance(made, tuple) else [made]:
                sizes.append(x.untyped_storage().nbytes() if isinstance(x, torch.Tensor) else 0)
            return made

    step = loaded(step_source(problem.program().lowered, script=False)).step
    # Transposed, as the operands of attention often are.
    tensors = [
        torch.tensor(x).mT.contiguous().mT if x.ndim else torch.tensor(x) for x in problem.arrays
    ]
    with Recorder():
        step(types.SimpleNamespace(rank=0, device=torch.device("cpu")), *tensors)
    return called, max(sizes)


LENGTH = 2048
IDS = np.arange(LENGTH, dtype=np.int32)[None, None, None] // 300
KERNEL = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.mark.parametrize("form", ["bias", "padding", "window", "segments", "soft_cap", "dropout"])
def test_torch_builds_nothing_of_the_size_of_the_scores(form):
    problem = plain((1, 2, LENGTH, 16), (1, 1, LENGTH, 16), causal=True)
    problem.options |= {"window": {"window": (600, 0)}, "soft_cap": {form: 9.0}}.get(form, {})
    problem.floats += [np.ones((1, 2, 1, LENGTH), np.float32)] * (form == "bias")
    problem.masks = [IDS > 0] * (form == "padding")
    problem.segments = [IDS.mT.copy(), IDS] * (form == "segments")
    problem.rate = 0.1 * (form == "dropout")
    called, largest = traced_torch(problem)
    assert largest <= LENGTH * LENGTH / 4  # A quarter of one boolean mask.
    assert (KERNEL in called) == (form not in ("soft_cap", "dropout"))
    if form in ("bias", "padding"):
        assert called.count(KERNEL) == called.count(f"{KERNEL}_backward") == 1


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_the_gpu_branches_of_torch_compute_the_same(kernel, monkeypatch):
    """The CPU's kernel stands in for the GPU's, and demands what those do."""
    torch = pytest.importorskip("torch")
    from parcomp.engines.torch.runtime import attention, attention_kernels

    aten = torch.ops.aten

    def check(q, k, causal):
        assert not causal or q.shape[-2] == k.shape[-2]
        assert kernel == "flash" or q.shape[1] == k.shape[1]

    def forward(q, k, v, mask=None, _=True, *, is_causal, scale):
        check(q, k, is_causal)
        return getattr(aten, KERNEL)(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)

    def backward(g, q, k, v, *rest, scale):
        mask, y, rows, causal = (
            (None, *rest[:2], rest[7]) if kernel == "flash" else (*rest[:3], rest[7])
        )
        check(q, k, causal)
        operands = g, q, k, v, y, rows[..., : q.shape[-2]], 0.0, causal
        return getattr(aten, f"{KERNEL}_backward")(*operands, attn_mask=mask, scale=scale)

    name = f"_scaled_dot_product_{kernel}_attention"
    fakes = types.SimpleNamespace(**{name: forward, f"{name}_backward": backward})
    fake_torch = types.SimpleNamespace(**vars(torch) | {"ops": types.SimpleNamespace(aten=fakes)})
    monkeypatch.setattr(attention_kernels, "torch", fake_torch)
    monkeypatch.setattr(attention, "attention_kernel", lambda *_: kernel)
    window = (-1, -1) if kernel == "flash" else (30, 0)
    problem = plain((2, 4, 90, 8), (2, 2, 140, 8), causal=True, offset=60, window=window)
    operands = list(map(torch.tensor, problem.floats))
    y, log_sum = attention.attention_forward(*operands, **problem.options)
    saved = torch.tensor(problem.g), y, log_sum
    grads = attention.attention_backward(*saved, *operands, **problem.options)
    problem.check([None, *(x.numpy() for x in (y, *grads))])


def on_fused_kernels(problem, platform, ways=1):
    """The result and the gradients, from one call for each shard of a zigzag."""
    import jax

    from parcomp.engines.xla.fused_attention import fused_attention

    q, k, v = problem.floats
    roles = "query_segment key_segment " * bool(problem.segments) + "shard" * (ways > 1)
    form = Form(**problem.options, roles=roles, shards=ways, zigzag=ways > 1)

    @jax.jit
    def step(g, *operands):
        fused = fused_attention(operands, form, platform)
        y, log_sum = fused.forward()
        return y, *fused.backward(g, y, log_sum)

    y, *grads = (np.zeros(x.shape) for x in (problem.g, q, k, v))
    halves = np.arange(q.shape[-2]).reshape(ways, 2, -1)
    for shard in range(ways):
        rows = np.concatenate([halves[shard, 0], halves[-1 - shard, 1]])
        extras = [x[:, :, rows] for x in problem.segments[:1]] + problem.segments[1:]
        extras += [np.int32(shard)] * (ways > 1)
        y[:, :, rows], grads[0][:, :, rows], *terms = step(
            problem.g[:, :, rows], q[:, :, rows], k, v, *extras
        )
        for total, term in zip(grads[1:], terms):
            total += np.asarray(term, float)
    return [None, y, *grads]


@pytest.mark.parametrize("ways", [1, 2])
def test_the_tpu_kernel_gives_the_right_values_when_interpreted(ways, monkeypatch):
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    from parcomp.engines.xla.fused_attention import Splash

    monkeypatch.setattr(Splash, "interpret", True)
    length = 256 * ways
    options = {"window": (100, 0), "soft_cap": 2.0} if ways == 1 else {}
    problem = plain((1, 2, length, 128), (1, 1, length, 128), BF16, causal=True, **options)
    ids = np.arange(length, dtype=np.int32)[None, None, None] // 200
    # The first queries have a segment that no key has.
    problem.segments = [np.where(np.arange(length) < 5, 9, ids).astype(np.int32).mT, ids]
    problem.check(on_fused_kernels(problem, "tpu", ways), tolerance=0.06)


@pytest.fixture
def with_cudnn(monkeypatch):
    pytest.importorskip("jax")
    from jax._src.cudnn import fused_attention_stablehlo as library

    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(library, "check_compute_capability", lambda _: True)


@pytest.mark.parametrize(("platform", "devices"), list(itertools.product(["gpu", "tpu"], [1, 2])))
def test_accelerators_are_given_their_fused_kernels(platform, devices, with_cudnn):
    import jax

    from parcomp.engines.xla.tracing import device_function

    problem = plain((2, 4, 1024, 128), (2, 2, 1024, 128), BF16, causal=True)
    function = Function(problem.program(devices).lowered)
    mesh, same = jax.sharding.AbstractMesh((devices,), ("x",)), jax.sharding.PartitionSpec()
    body = device_function(function, ("x",), platform)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=same, out_specs=same, check_vma=False)
    shards = [jax.ShapeDtypeStruct(x.type.get_shape(), BF16) for x in function.inputs]
    lowering = "cuda" if platform == "gpu" else platform
    text = jax.jit(mapped).trace(*shards).lower(lowering_platforms=(lowering,)).as_text()
    calls = {"gpu": ["fmhaSoftmax(", "fmhaSoftmaxBackward"], "tpu": ["splash_mha_fwd", "mha_dkv"]}
    assert all(call in text for call in calls[platform])
    assert "dot_general" not in text or platform == "tpu"
