"""Well-known networks as forward graphs that return a loss. Nothing is allocated."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import parcomp
from parcomp import Argument, Spec


class Network:
    """Weights are kept in f32 and computed with in `dtype`."""

    def __init__(self, dtype: str) -> None:
        self.b, self.dtype = parcomp.Builder(), dtype
        self.arguments: list[Argument] = []

    def argument(self, name: str, shape: tuple[int, ...], dtype: str, role: str) -> Any:
        self.arguments.append(Argument(name, role))
        return self.b.input(Spec(shape, dtype))

    def weight(self, name: str, *shape: int) -> Any:
        return self.b.to(self.argument(name, shape, "f32", "parameter"), self.dtype)

    def dense(self, name: str, x: Any, inputs: int, outputs: int) -> Any:
        return self.b.matmul(x, self.weight(f"{name}.weight", inputs, outputs), name=name)

    def conv(self, name: str, x: Any, inputs: int, outputs: int, size: int, stride: int) -> Any:
        kernel = self.weight(f"{name}.weight", outputs, inputs, size, size)
        return self.b.conv2d(x, kernel, stride=stride, padding="same", name=name)

    def batch_norm(self, name: str, x: Any, channels: int) -> Any:
        roles = {"gamma": "parameter", "beta": "parameter", "mean": "buffer", "var": "buffer"}
        vectors = [self.argument(f"{name}.{k}", (channels,), "f32", r) for k, r in roles.items()]
        return self.b.batch_norm(x, *vectors, training=True, name=f"{name}.norm")

    def module(self, logits: Any, labels: Any, ndim: int) -> Any:
        """With the mean cross-entropy as its result."""
        b, dims = self.b, tuple(range(ndim))
        scores = b.log_softmax(b.to(logits, "f32"), dim=ndim)
        picked = b.gather(scores, labels, dims=(ndim,), batch=tuple((d, d) for d in dims))
        return parcomp.build(b, self.arguments, [b.neg(b.reduce_mean(picked, axes=dims))])


@dataclass(frozen=True)
class Perceptron:
    """A classifier with these widths, from its input to its classes. Equal ones are residual."""

    widths: tuple[int, ...]
    dtype: str = "bf16"

    def build(self, batch: int) -> Any:
        net = Network(self.dtype)
        x = net.argument("x", (batch, self.widths[0]), self.dtype, "data")
        labels = net.argument("labels", (batch,), "i32", "data")
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            y = net.b.tanh(net.dense(f"layers.{layer}", x, inputs, outputs))
            x = net.b.add(x, y) if inputs == outputs else y
        return net.module(x, labels, 1)


@dataclass(frozen=True)
class ConvNet:
    """A plain stack of convolutions, every second of which halves the image."""

    channels: tuple[int, ...]
    image: int
    normalized: bool
    classes: int = 1000
    dtype: str = "bf16"

    def build(self, batch: int) -> Any:
        net = Network(self.dtype)
        x = net.argument("images", (batch, 3, self.image, self.image), self.dtype, "data")
        labels = net.argument("labels", (batch,), "i32", "data")
        for layer, (inputs, outputs) in enumerate(itertools.pairwise((3, *self.channels))):
            name = f"layers.{layer}"
            x = net.conv(name, x, inputs, outputs, 3, stride=1 + layer % 2)
            x = net.b.relu(net.batch_norm(name, x, outputs) if self.normalized else x)
        pooled = net.b.reduce_mean(x, axes=(2, 3))
        return net.module(net.dense("head", pooled, self.channels[-1], self.classes), labels, 1)


@dataclass(frozen=True)
class Transformer:
    """A decoder. `gated` makes it a Llama: RMS norm, rotary positions, SwiGLU, no tied weight."""

    layers: int
    width: int
    heads: int
    hidden: int
    vocabulary: int
    sequence: int
    gated: bool = False
    key_heads: int = 0
    experts: int = 0
    dtype: str = "bf16"

    def build(self, batch: int) -> Any:
        net = Network(self.dtype)
        b, shape = net.b, (batch, self.sequence)
        tokens = net.argument("tokens", shape, "i32", "data")
        targets = net.argument("targets", shape, "i32", "data")
        table = net.weight("embedding", self.vocabulary, self.width)
        x = b.gather(table, tokens, dims=(0,))
        if not self.gated:
            x = b.add(x, net.weight("positions", self.sequence, self.width))
        for layer in range(self.layers):
            name = f"layers.{layer}"
            x = b.add(x, self._attention(net, name, self._norm(net, f"{name}.norm1", x), batch))
            mix = self._experts if self.experts else self._feed_forward
            x = b.add(x, mix(net, name, self._norm(net, f"{name}.norm2", x), batch))
        head = net.weight("head.weight", self.vocabulary, self.width) if self.gated else table
        logits = b.matmul(self._norm(net, "norm", x), head, transpose_b=True, name="head")
        return net.module(logits, targets, 2)

    def _norm(self, net: Network, name: str, x: Any) -> Any:
        norm = net.b.rms_norm if self.gated else net.b.layer_norm
        return net.b.mul(norm(x, axes=(2,), name=name), net.weight(f"{name}.weight", self.width))

    def _rotated(self, net: Network, x: Any, shape: tuple[int, ...]) -> Any:
        b, half = net.b, shape[-1] // 2
        low = b.slice(x, start=(0, 0, 0, 0), stop=(*shape[:3], half))
        high = b.slice(x, start=(0, 0, 0, half), stop=shape)
        steps = b.iota(dim=0, shape=(self.sequence, 1), dtype="f32")
        rates = b.exp(b.mul(b.iota(dim=0, shape=(half,), dtype="f32"), -math.log(1e4) / half))
        cos, sin = (b.to(wave(b.mul(steps, rates)), self.dtype) for wave in (b.cos, b.sin))
        first, second = b.sub(b.mul(low, cos), b.mul(high, sin)), b.mul(high, cos)
        return b.concat(first, b.add(second, b.mul(low, sin)), dim=3)

    def _attention(self, net: Network, name: str, x: Any, batch: int) -> Any:
        b, size, s = net.b, self.width // self.heads, self.sequence
        counts = (self.heads, *[self.key_heads or self.heads] * 2)
        if self.gated:
            parts = [
                net.dense(f"{name}.{p}", x, self.width, n * size) for p, n in zip("qkv", counts)
            ]
        else:
            fused = net.dense(f"{name}.qkv", x, self.width, 3 * self.width)
            parts = [
                b.slice(fused, start=(0, 0, i * self.width), stop=(batch, s, (i + 1) * self.width))
                for i in range(3)
            ]
        heads = []
        for i, (part, n) in enumerate(zip(parts, counts)):
            part = b.transpose(b.reshape(part, shape=(batch, s, n, size)), perm=(0, 2, 1, 3))
            part = self._rotated(net, part, (batch, n, s, size)) if self.gated and i < 2 else part
            if n < self.heads:
                copies = (batch, n, self.heads // n, s, size)
                part = b.broadcast(part, dims=(0, 1, 3, 4), shape=copies)
            heads.append(b.shaped(part, (batch, self.heads, s, size)))
        mixed = b.attention(*heads, scale=size**-0.5, causal=True, name=f"{name}.attention")
        merged = b.reshape(b.transpose(mixed, perm=(0, 2, 1, 3)), shape=(batch, s, self.width))
        return net.dense(f"{name}.out", merged, self.width, self.width)

    def _feed_forward(self, net: Network, name: str, x: Any, batch: int) -> Any:
        b, up = net.b, net.dense(f"{name}.up", x, self.width, self.hidden)
        if self.gated:
            gate = net.dense(f"{name}.gate", x, self.width, self.hidden)
            up = b.mul(b.mul(gate, b.sigmoid(gate)), up)
        return net.dense(f"{name}.down", up if self.gated else b.gelu(up), self.hidden, self.width)

    def _experts(self, net: Network, name: str, x: Any, batch: int) -> Any:
        """Each token goes to one expert, which has an equal share of slots in each sequence."""
        b, slots, both = net.b, self.sequence // self.experts, ((0, 0),)
        gates = b.softmax(net.dense(f"{name}.router", x, self.width, self.experts), dim=2)
        expert = b.argmax(gates, dim=2)
        one, zero = b.scalar(1, "i32"), b.scalar(0, "i32")
        chosen = b.one_hot(expert, one, zero, depth=self.experts)
        slot = b.sub(b.reduce_sum(b.mul(b.cumulative(chosen, dim=1), chosen), axes=(2,)), 1)
        shape = (batch, self.experts, slots, self.width)
        sent = b.scatter(x, expert, slot, dims=(1, 2), batch=both, shape=shape)
        up = net.weight(f"{name}.up.weight", self.experts, self.width, self.hidden)
        down = net.weight(f"{name}.down.weight", self.experts, self.hidden, self.width)
        done = b.matmul(b.gelu(b.matmul(sent, up, name=f"{name}.up")), down, name=f"{name}.down")
        back = b.gather(done, expert, slot, dims=(1, 2), batch=both)
        return b.mul(back, b.reduce_max(gates, axes=(2,), keep_dims=True))


@dataclass(frozen=True)
class WideResNet:
    """ResNet-50's layout with all channels `widening` times as many."""

    widening: int
    image: int = 224
    classes: int = 1000
    dtype: str = "bf16"

    def build(self, batch: int) -> Any:
        net = Network(self.dtype)
        b = net.b

        def conv(name: str, x: Any, inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
            return net.batch_norm(name, net.conv(name, x, inputs, outputs, size, stride), outputs)

        x = net.argument("images", (batch, 3, self.image, self.image), self.dtype, "data")
        labels = net.argument("labels", (batch,), "i32", "data")
        channels = 64 * self.widening
        x = b.relu(conv("stem", x, 3, channels, 7, 2))
        x = b.max_pool(x, window=3, stride=2, padding="same")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            inner = (64 << stage) * self.widening
            for block in range(blocks):
                name, stride = f"stage{stage}.{block}", 2 if stage and not block else 1
                y = b.relu(conv(f"{name}.a", x, channels, inner, 1))
                y = b.relu(conv(f"{name}.b", y, inner, inner, 3, stride))
                y = conv(f"{name}.c", y, inner, 4 * inner, 1)
                skip = x if block else conv(f"{name}.skip", x, channels, 4 * inner, 1, stride)
                x, channels = b.relu(b.add(y, skip)), 4 * inner
        pooled = b.reduce_mean(x, axes=(2, 3))
        return net.module(net.dense("head", pooled, channels, self.classes), labels, 1)


GPT2_SMALL = Transformer(12, 768, 12, 3072, 50257, 1024)
LLAMA_7B = Transformer(32, 4096, 32, 11008, 32000, 2048, gated=True)
LLAMA_70B = Transformer(80, 8192, 64, 28672, 32000, 4096, gated=True, key_heads=8)
MIXTURE = Transformer(24, 2048, 16, 8192, 32000, 2048, experts=64)
WIDE_RESNET = WideResNet(8)
MPT_7B = Transformer(32, 4096, 32, 16384, 50368, 2048)
MPT_13B = Transformer(40, 5120, 40, 20480, 50368, 2048)
