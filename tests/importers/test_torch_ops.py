"""ATen ops against eager PyTorch: values, dtypes and gradients. One trace covers a family."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.torch_models import Call, assert_agrees

FAMILIES = {}


def family(*shapes, **options):
    def register(function):
        FAMILIES[function.__name__] = function, shapes, options
        return function

    return register


@family((3, 4))
def unary(x):
    names = "neg abs sign relu sin cos tan sinh cosh tanh exp expm1 exp2 sigmoid erf erfc atan"
    unit, positive = x.tanh() * 0.9, x.abs() + 1.1
    return (
        [getattr(torch, name)(x) for name in f"{names} asinh floor ceil round trunc frac".split()],
        [unit.asin(), unit.acos(), unit.atanh(), unit.erfinv(), positive.acosh(), positive.log()],
        [positive.log2(), positive.log10(), positive.log1p(), positive.sqrt(), positive.rsqrt()],
        [x.reciprocal(), x.square(), x**3, positive**0.5, positive**-0.5, positive**x, 2**x],
        [(x / 0).isinf(), x.log().isnan(), x.signbit()],
    )


@family((4, 6))
def activations(x):
    x = torch.cat([x * 100, x.round() * 3, x])
    names = "gelu silu mish elu selu celu softplus leaky_relu relu6 hardtanh hardsigmoid hardswish"
    return (
        [getattr(F, name)(x) for name in f"{names} logsigmoid softsign glu".split()],
        [F.gelu(x, approximate="tanh"), F.prelu(x, x[-1]), F.softplus(x, 2, 5), F.celu(x, 2)],
        [x.clamp(-3, 3), x.clamp(min=0), x.clamp_max(3), x.clamp(x[-1] - 1, x[-2] + 1)],
    )


@family((3, 4), (4,))
def binary(x, y):
    return (
        [x.add(y, alpha=2), x.sub(y, alpha=3), 1 - x, x * y, x / y, x % y, x.fmod(y), x.atan2(y)],
        [x.div(y, rounding_mode=mode) for mode in ("floor", "trunc")],
        [x.max(y), x.min(y), x.fmax(y), x.lerp(y, 0.3), x.where(x > y, 2), x.addcmul(x, y)],
        [x.masked_fill(x < 0, -1e9), x.masked_fill(y > 0, y[0])],
    )


@family((3, 4), gradients=False)
def promotion(x):
    whole, flags, half = (x * 9).long(), x > 0, x.half()
    small = whole.to(torch.uint8)
    return (
        [whole / 2, whole // -3, whole % -3, whole * 0.5, whole + x, whole**2, whole.sqrt()],
        [whole > 0.5, whole.int() + whole[0, 0], half + x[0, 0], half + x, half * 1e-7 * 1e5],
        [flags + flags, flags * flags[0], flags + 1, ~flags, flags ^ flags[1], flags.sum()],
        [small + 250, small >> 1, whole >> 1, whole << 2, whole & 6, small.sum(), small.any()],
        [whole.logical_and(x), x.logical_not(), flags.cumsum(1), flags.diff(), whole.argmin(1)],
        [x.view(torch.int32), x.bfloat16().double(), torch.ones(()) // 0.1, whole.clamp(max=0.5)],
    )


@family((2, 3, 4))
def reductions(x):
    ties = x.round() + x - x.detach()
    return (
        [x.sum(), x.sum((0, -1), True), x.mean(-2), x.prod(1), ties.amax((0, 1)), ties.min()],
        [ties.max(-1), ties.min(0, True), x.argmax(), x.argmin(-1, True), (x > 0).all(1)],
        [x.var(), x.var(1, unbiased=False), x.std(-1), torch.var_mean(x, (0, 2), keepdim=True)],
        [x.norm(), x.norm(1, -1), x.norm(3, 0), x.norm(math.inf, 1), F.normalize(x.relu(), dim=0)],
        [x.logsumexp(-1), x.softmax(0), x.log_softmax(-1), x.cumsum(-2), x.cumprod(2), x.cummax(1)],
        [x.sort(1, True), x.argsort(), x.topk(2), x.topk(1, 0, False), x[0, 0, 0].sum(-1)],
        [torch.cdist(x, x[0, :2] + 1), torch.cdist(x.view(-1, 2).repeat(3, 1), x[0, :, :2] + 1)],
        [torch.bucketize(x, torch.linspace(-1, 1, 5)), x.detach().histc(4, -1, 1)],
    )


@family((2, 3, 4))
def shapes(x):
    return (
        [x.permute(-1, 0, 1), x.mT, x.movedim(0, -1), x[:, None].expand(3, -1, 2, -1, -1)],
        [x[-1], x[:, -2:], x[..., 1::2], x[:, 2:1], x[..., -9:9], x.narrow(-1, -3, 2)],
        [x.split(3, -1), x.chunk(2, 1), x.unbind(-2), torch.stack([x, x * 2], -2)],
        [torch.cat([torch.empty(0), x, x.long()], -1), x.repeat(2, 1, 2, 1), x.tile(2)],
        [x.repeat_interleave(2, 1), x.flip(0, -1), x.roll((1, -5), (1, 2)), x.roll(2)],
        [x.tril(-1), x.triu(1), x.diagonal(1, -1, 1), x.diag_embed(), x.unfold(1, 2, 1)],
        [x.as_strided((3, 2), (2, 5), 1), x.diff(2), F.pixel_shuffle(x.view(1, 4, 2, 3), 2)],
        [F.pad(x, (2, -1, 0, 1), value=3), F.unfold(x, 2), F.fold(x.view(4, 6), (3, 4), 2)],
        [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
        [torch.arange(2, -3, -2), torch.arange(0.5, 2, 0.25), torch.eye(2, 3), x.new_full((2,), 7)],
    )


@family((4, 3, 5), (4, 3, 5))
def indexing(x, y):
    rows, columns = torch.tensor([[3, -1], [0, 2]]), torch.tensor([-5, 2])
    order, some = y.argsort(-1), y.argsort(-1)[:3, :2, :2] % 3
    cut = y[:3, :2, :2]
    return (
        [x[rows], x[rows, :, columns], x[:, rows % 3, columns], x[..., columns], x[1, :, rows]],
        [x.index_select(-1, rows[1]), x.gather(-1, order), x.gather(0, some), F.one_hot(some, 3)],
        [x.scatter(-1, order, y), x.scatter(1, some, 2.0), x.scatter_add(0, some, cut)],
        [x.scatter_reduce(1, some, cut, how) for how in ("prod", "mean", "amax")],
        [x.scatter_reduce(2, some, cut, how, include_self=False) for how in ("mean", "amin")],
        [x.index_put((rows,), y[0], accumulate=True), x.index_put((rows[1],), y[:2])],
        [x.index_add(0, rows[1], y[:2]), x.index_fill(2, rows[1], 5), x.masked_scatter(y > 0, y)],
        [F.embedding(some, x[0], padding_idx=1)],
        [F.embedding_bag(some[0], x[0], mode=mode) for mode in ("sum", "mean", "max")],
    )


@family((4, 3, 5), (4, 3, 5))
def assignments(x, y):
    z = x.clone()
    z[1:, -1] = y[:3, 0]
    z[..., ::2] *= 2
    z.transpose(0, 2)[1].add_(y[..., 0].T)
    z[y > 1] = 7
    z[:, torch.tensor([-1, 0]), torch.tensor([1, 3])] = y[:, 0, :2]
    z[:, torch.arange(3) != 1] = y[:, :2]
    z[2].diagonal().zero_()
    return z.view(-1).relu_(), z


@family((2, 3, 4), (2, 4, 4), (4,))
def products(x, y, v):
    return (
        [x @ y, x @ v, v @ y, v @ v, x[:, None] @ y.mT, F.linear(x, y[0], v), F.linear(x, v)],
        [torch.baddbmm(v, x, y, beta=2, alpha=3), torch.addmm(v, x.view(6, 4), y[0]), v.outer(v)],
        [torch.tensordot(x, y, ([0, -1], [0, 1])), F.bilinear(x, x, y, v[:2])],
        [torch.einsum("bij,bjk,k->ib", x, y, v), torch.einsum("...j,...jj", x[:, 0], y)],
        [torch.einsum("bij,bkl->ki", x, y[:1]), torch.einsum("bii", y), torch.einsum("i,j", v, v)],
    )


@family((2, 4, 5, 3), (2, 2, 6, 3), (5, 6))
def attention(q, k, bias):
    attend, visible = F.scaled_dot_product_attention, (bias > 0) & (torch.arange(5) > 0)[:, None]
    return (
        [attend(q, q, q), attend(q[0], q[1], q[1], scale=2), attend(q, k[:1, :1], k[:, :1])],
        [attend(q, k, k * 2, mask, enable_gqa=True) for mask in (bias, visible)],
        [attend(q, k, k, is_causal=True, enable_gqa=True)],
    )


@family((2, 4, 7, 6), (4, 2, 3, 2), (4,))
def convolutions(x, w, bias):
    return (
        [F.conv2d(x, w, bias, (2, 1), (1, 0), (1, 2), 2), F.conv2d(x[0, :2], w, padding="same")],
        [F.conv1d(x[0].mT[:, :2], w[..., 0], bias, 3), F.conv3d(x[:, None], w[:, None], padding=1)],
        [F.conv_transpose2d(x, w, bias, (2, 3), (3, 0), (1, 2), 2, (2, 1))],
    )


@family((2, 3, 7, 6))
def pooling(x):
    return (
        [F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 2, dilation=2)],
        [F.max_pool2d(x, (3, 2), 2, 1, return_indices=True), F.max_pool3d(x, 2)],
        [F.avg_pool2d(x, 3, 2, 1, True, counted) for counted in (True, False)],
        [F.avg_pool1d(x[0], 2), F.avg_pool2d(x, 2, divisor_override=3)],
        [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 2), (9, None))],
        [F.adaptive_max_pool2d(x, (3, 4), True), F.adaptive_max_pool1d(x[0], 1)],
    )


@family((2, 3, 5, 4))
def resampling(x):
    modes = "nearest", "nearest-exact", "bilinear", "bicubic", "area"
    return (
        [F.interpolate(x, (7, 3), mode=mode) for mode in modes],
        [F.interpolate(x, scale_factor=(2, 1.7), mode=mode) for mode in modes[:3]],
        [F.interpolate(x[0], 9, mode="linear", align_corners=True)],
        [F.interpolate(x, (2, 3), mode="bicubic", antialias=True)],
    )


@family((4, 6, 5), (6,), (5,))
def norms(x, channels, last):
    mean, variance = channels.detach(), channels.detach().exp()
    return (
        [F.layer_norm(x, (5,), last, last * 2, 0.1), F.layer_norm(x, (6, 5))],
        [F.rms_norm(x, (5,), last, 0.1), F.rms_norm(x * 1e-4, (5,))],
        [F.group_norm(x, 3, channels, -channels, 0.1), F.instance_norm(x, weight=channels)],
        [F.batch_norm(x, mean, variance, channels), F.batch_norm(x, None, None, training=True)],
    )


@family((4, 3, 5), (4, 3, 5))
def losses(x, y):
    labels, weight = y.argmax(1), torch.tensor([0.5, 2, 3])
    ignored, soft = labels.where(y[:, 0] < 0.5, -100), y.softmax(1)
    return (
        [F.cross_entropy(x, ignored, reduction=how) for how in ("none", "mean", "sum")],
        [F.cross_entropy(x, labels, weight, ignore_index=1, label_smoothing=0.2)],
        [F.cross_entropy(x, soft, weight, label_smoothing=0.2), F.nll_loss(x, labels, weight)],
        [F.cross_entropy(x[0, :, 0], labels[0, 0], weight), F.mse_loss(x, y), F.l1_loss(x, y)],
        [F.binary_cross_entropy_with_logits(x, soft), F.binary_cross_entropy(x.sigmoid(), soft)],
        [F.huber_loss(x, y), F.kl_div(x, soft, reduction="sum"), F.cosine_similarity(x, y)],
    )


@family((3, 4, 2), (4,))
def complex_numbers(x, angles):
    z, turn = torch.view_as_complex(x), torch.polar(angles.abs(), angles)[None]
    mixed = torch.cat([z * turn.conj() + 1, z * angles - 2j])
    return torch.view_as_real(mixed[1:]), mixed.real, torch.complex(angles, x[..., 0]).imag


@family((4,))
def branches(x):
    x = x.abs() + 1
    return [torch.cond(y.sum() > 0, lambda y: y.sqrt(), lambda y: y * 2, (y,)) for y in (x, -x)]


@family((6, 8), (3, 8, 8), tolerance=2e-2)
def grouped_products(x, w):
    return torch._grouped_mm(x.bfloat16(), w.bfloat16(), torch.tensor([2, 2, 6]).int())


@pytest.mark.parametrize("name", FAMILIES)
def test_family_agrees_with_eager(name):
    function, sizes, options = FAMILIES[name]
    torch.manual_seed(0)
    assert_agrees(Call(function), tuple(torch.randn(size) for size in sizes), **options)


_bound = st.none() | st.integers(-6, 6)
_index = (
    st.integers(-4, 3)
    | st.builds(slice, _bound, _bound, st.integers(1, 3))
    | st.lists(st.integers(-4, 3), min_size=2, max_size=2)
)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(_index, min_size=1, max_size=3))
def test_any_index_reads_and_accumulates_as_in_eager(index):
    def read_and_write(x):
        y = x.clone()
        y[tuple(index)] = x[tuple(index)] * 2
        return x[tuple(index)], y

    assert_agrees(Call(read_and_write), (torch.arange(80.0).view(4, 5, 4),), gradients=False)
