"""Small PyTorch models, and the comparison of an imported one with eager PyTorch."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.importers.torch import import_program
from parcomp.importers.torch.tensors import to_numpy
from parcomp.ir.function import Function
from parcomp.ir.verifier import verify
from parcomp.ir.weights import attached


class Call(nn.Module):
    """A function as a module. It gets the `layers` before its inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class Decoder(nn.Module):
    """One layer with grouped-query attention, complex rotary embeddings and a tied table."""

    def __init__(self, words=24, width=16, heads=4, length=6):
        super().__init__()
        self.heads, self.size = heads, width // heads
        self.embed = nn.Embedding(words, width, padding_idx=1)
        self.norm = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.SiLU(), nn.Linear(32, width))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight
        angles = torch.outer(torch.arange(length), torch.linspace(0.1, 1, self.size // 2))
        turns = torch.polar(torch.ones_like(angles), angles)
        self.register_buffer("turns", turns, persistent=False)

    def rotated(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns[: x.shape[2]]).flatten(-2)

    def forward(self, ids, labels):
        x = self.embed(ids)
        heads = self.qkv(self.norm(x)).unflatten(-1, (-1, self.size)).transpose(1, 2)
        q, k, v = heads.split([self.heads, self.heads // 2, self.heads // 2], 1)
        mixed = F.scaled_dot_product_attention(
            self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.mlp(mixed.transpose(1, 2).flatten(2))
        return F.cross_entropy(self.head(x).mT, labels, ignore_index=0, label_smoothing=0.1)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3, padding=1, groups=4),
            nn.GroupNorm(2, 8),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8, 5),
        )

    def forward(self, images, labels):
        return F.cross_entropy(self.body(images), labels)


class Experts(nn.Module):
    """Top-2 routing into a fixed number of slots an expert."""

    def __init__(self, width=8, experts=4, slots=6):
        super().__init__()
        self.router, self.slots = nn.Linear(width, experts), slots
        self.weight = nn.Parameter(torch.randn(experts, width, width) / 3)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(2)
        chosen, experts = chosen.flatten(), len(self.weight)
        slot = F.one_hot(chosen, experts).cumsum(0).gather(1, chosen[:, None])[:, 0] - 1
        fits, slot = slot < self.slots, slot.clamp(max=self.slots - 1)
        queues = x.new_zeros(experts, self.slots, x.shape[1])
        queues.index_put_((chosen, slot), x.repeat_interleave(2, 0) * fits[:, None], True)
        done = torch.einsum("esi,eio->eso", queues, self.weight).tanh()[chosen, slot]
        weighted = done * (gates.flatten() * fits)[:, None]
        return torch.zeros_like(x).index_add(0, torch.arange(len(chosen)) // 2, weighted)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True, bidirectional=True)
        self.gru, self.cell = nn.GRUCell(8, 4), nn.LSTMCell(4, 4)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.cell(self.gru(states[:, 0], self.gru(states[:, -1])))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv1d(2, 4, 4, 2, 1, padding_mode="reflect"), nn.InstanceNorm1d(4), nn.ELU()
        )
        self.up, self.wider = nn.ConvTranspose1d(4, 2, 4, 2, 1), nn.Upsample(scale_factor=2)

    def forward(self, x):
        low = self.down(x)
        return torch.cat([self.up(low), self.wider(low), x], 1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, x, padding):
        return self.layer(x, src_key_padding_mask=padding)


def example(name):
    """A model of `MODELS` with seeded weights, and inputs for it."""
    torch.manual_seed(0)
    kind, inputs = MODELS[name]
    return shaken(kind()), inputs()


def shaken(model):
    """Zero biases and unit scales would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 10
    return model


MODELS = {
    "decoder": (Decoder, lambda: (torch.randint(24, (8, 6)), torch.randint(24, (8, 6)))),
    "convnet": (ConvNet, lambda: (torch.randn(8, 3, 8, 8), torch.randint(5, (8,)))),
    "experts": (Experts, lambda: (torch.randn(12, 8),)),
    "recurrent": (Recurrent, lambda: (torch.randn(4, 3, 4),)),
    "unet": (UNet, lambda: (torch.randn(4, 2, 12),)),
    "encoder": (Encoder, lambda: (torch.randn(4, 5, 8), torch.arange(20).view(4, 5) % 7 > 4)),
}


def arrays_for(module, inputs):
    """The inputs, the attached weights, and zeros for the random key."""
    function, weights = Function(module), attached(module)
    held = function.arguments[len(inputs) :]
    return [*map(to_numpy, inputs), *(weights.get(a.name, lambda: np.int32(0))() for a in held)]


def assert_close(found, wanted, what, tolerance):
    wanted = to_numpy(wanted)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), what
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(found, wanted, what)
        return
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
    np.testing.assert_allclose(found, wanted, tolerance, tolerance * scale, err_msg=what)


def assert_agrees(model, args=(), kwargs=None, *, gradients=True, tolerance=1e-4, **options):
    """Compares outputs, mutated buffers and all gradients with those of eager PyTorch.

    With `options`, such as `devices`, the step is planned and run on the simulator.
    """
    imported = import_program(model, args, kwargs)
    verify(imported.module)
    function = Function(imported.module)
    names = [argument.name for argument in function.arguments]
    arrays = arrays_for(imported.module, imported.flatten_inputs(args, kwargs or {}))

    def tracked(x):
        return x.clone().requires_grad_(gradients and x.is_floating_point())

    model = copy.deepcopy(model)
    args, kwargs = pytree.tree_map_only(torch.Tensor, tracked, (args, kwargs or {}))
    tensors = dict(zip(names, imported.flatten_inputs(args, kwargs)))
    tensors |= dict(model.named_parameters()) | dict(model.named_buffers())
    leaves = pytree.tree_leaves(model(*args, **kwargs))
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    wanted = {f"output {i}": output for i, output in enumerate(outputs)}
    for result in function.results[len(outputs) :]:
        wanted[f"next {names[result.updates]}"] = tensors[names[result.updates]]

    if gradients:
        wrt = tuple(name for name in names if name in tensors and tensors[name].requires_grad)
        floats = [output for output in outputs if output.is_floating_point()]
        seeds = [torch.randn(output.shape).to(output.dtype) for output in floats]
        total = sum((output * seed).sum() for output, seed in zip(floats, seeds))
        grads = torch.autograd.grad(total, [tensors[n] for n in wrt], materialize_grads=True)
        wanted |= {f"gradient of {name}": grad for name, grad in zip(wrt, grads)}
        arrays += map(to_numpy, seeds)
        options["objectives"] = (parcomp.Objective(loss=None, wrt=wrt),)

    if "devices" in options:
        found = parcomp.parallelize(imported.module, **options).run(arrays)
    elif gradients:
        step = parcomp.PassManager("autodiff", **options).run(imported.module).lowered
        found = interpret(step, arrays)
    else:
        found = interpret(imported.module, arrays)
    for array, (what, tensor) in zip(found, wanted.items(), strict=True):
        assert_close(array, tensor, what, tolerance)
    return imported.module
