"""The decoder of a published run as a graph, with the ops that its framework has kernels for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from networks import Network

import parcomp
from parcomp.dialects.nn.attention import attend
from parcomp.dialects.nn.experts import routed_experts
from parcomp.ir.function import Function
from parcomp.passes.training.set_precision import PRECISION

_EACH_TOKEN = ((0, 0), (1, 1))
_ROTARY_WIDTH = 64
"""What latent attention adds to each query and key."""


@dataclass(frozen=True)
class Decoder:
    """`gated` makes it a Llama, and otherwise it is a GPT. With `experts`, `ffn` is one's width.

    GELU stands for any activation, as each is one kernel.
    """

    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    seq: int
    batch: int
    gated: bool
    tied: bool
    dtype: str
    has_fused_norm: bool = True
    experts: int = 0
    top_k: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0
    dense_ffn: int = 0
    latent_ranks: tuple[int, ...] = ()
    """Of the queries, and of the keys and values."""

    def build(self, equal_layers: int) -> Any:
        net = Network(self.dtype)
        b, shape = net.b, (self.batch, self.seq)
        tokens = net.argument("tokens", shape, "i32", "data")
        targets = net.argument("targets", shape, "i32", "data")
        table = net.weight("embedding", self.vocab, self.hidden)
        x = b.gather(table, tokens, dims=(0,))
        for layer in range(self.dense_layers + equal_layers):
            name = f"layers.{layer}"
            x = b.add(x, self._attention(net, name, self._norm(net, f"{name}.norm1", x)))
            normed = self._norm(net, f"{name}.norm2", x)
            if self.experts and layer >= self.dense_layers:
                x = b.add(x, self._experts(net, name, normed))
            else:
                x = b.add(x, self._mlp(net, name, normed, self.dense_ffn or self.ffn))
        head = table if self.tied else net.weight("head.weight", self.vocab, self.hidden)
        logits = b.matmul(self._norm(net, "norm", x), head, transpose_b=True, name="head")
        picked = b.gather(b.log_softmax(logits, dim=2), targets, dims=(2,), batch=_EACH_TOKEN)
        loss = b.neg(b.reduce_mean(b.to(picked, "f32"), axes=(0, 1)))
        module = parcomp.build(b, net.arguments, [loss])
        # This asks for f32 sums of gradients. The pass would also widen all logits to f32, which
        # the fused loss kernels of these frameworks never hold.
        Function(module).set(PRECISION, "bf16-mixed" if self.dtype == "bf16" else "f32")
        return module

    def _norm(self, net: Network, name: str, x: Any) -> Any:
        b = net.b
        if self.has_fused_norm:
            # Such a kernel keeps only its input for the backward pass.
            normed = (b.rms_norm if self.gated else b.layer_norm)(x, axes=(2,), recompute=True)
        else:
            wide = b.to(x, "f32")
            mean_square = b.reduce_mean(b.mul(wide, wide), axes=(2,), keep_dims=True)
            normed = b.to(b.mul(wide, b.rsqrt(mean_square)), self.dtype)
        return b.mul(normed, net.weight(f"{name}.weight", self.hidden))

    def _heads(self, net: Network, name: str, x: Any, heads: int, width: int, rank: int) -> Any:
        inputs = self.hidden
        if rank:
            x, inputs = net.dense(f"{name}_down", x, inputs, rank), rank
        flat = net.dense(name, x, inputs, heads * width)
        apart = net.b.reshape(flat, shape=(self.batch, self.seq, heads, width))
        return net.b.transpose(apart, perm=(0, 2, 1, 3))

    def _attention(self, net: Network, name: str, x: Any) -> Any:
        b, (q_rank, kv_rank) = net.b, self.latent_ranks or (0, 0)
        width = self.head_dim + _ROTARY_WIDTH * bool(kv_rank)
        q = self._heads(net, f"{name}.q", x, self.heads, width, q_rank)
        k = self._heads(net, f"{name}.k", x, self.kv_heads, width, kv_rank)
        v = self._heads(net, f"{name}.v", x, self.kv_heads, self.head_dim, kv_rank)
        if self.gated:
            # A kernel for rotary positions reads and writes each element once, as this does.
            angles = b.iota(dim=0, shape=(self.seq, width), dtype=self.dtype)
            q, k = b.mul(q, angles), b.mul(k, angles)
        mixed = attend(b, q, k, v, scale=width**-0.5, causal=True, name=f"{name}.attention")
        merged = self.heads * self.head_dim
        flat = b.reshape(
            b.transpose(mixed, perm=(0, 2, 1, 3)), shape=(self.batch, self.seq, merged)
        )
        return net.dense(f"{name}.out", flat, merged, self.hidden)

    def _mlp(self, net: Network, name: str, x: Any, width: int) -> Any:
        b, up = net.b, net.dense(f"{name}.up", x, self.hidden, width)
        if self.gated:
            inner = b.mul(b.gelu(net.dense(f"{name}.gate", x, self.hidden, width)), up)
        else:
            inner = b.gelu(up)
        return net.dense(f"{name}.down", inner, width, self.hidden)

    def _experts(self, net: Network, name: str, x: Any) -> Any:
        b, hidden, ffn = net.b, self.hidden, self.ffn
        scores = b.softmax(net.dense(f"{name}.router", x, hidden, self.experts), dim=2)
        ids = b.top_k(scores, dim=2, k=self.top_k, indices=True)
        gates = b.gather(scores, ids, dims=(2,), batch=_EACH_TOKEN)
        gate = net.weight(f"{name}.experts.gate", self.experts, hidden, ffn)
        up = net.weight(f"{name}.experts.up", self.experts, hidden, ffn)
        down = net.weight(f"{name}.experts.down", self.experts, ffn, hidden)

        def expert(rows: Any, linear: Any) -> Any:
            return linear(b.mul(b.gelu(linear(rows, gate)), linear(rows, up)), down)

        routed = routed_experts(b, x, ids, gates, expert)
        if not self.shared_ffn:
            return routed
        return b.add(routed, self._mlp(net, f"{name}.shared", x, self.shared_ffn))
