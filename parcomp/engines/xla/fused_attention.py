"""Attention on the fused kernels that JAX brings: cuDNN's for GPUs, and Splash for TPUs.

A kernel's mask is fixed when it is compiled, and all devices run one program. So a device that has
a shard of causal queries calls it once for the square on the diagonal, and then in a loop for each
square to the left of that.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from parcomp.dialects.nn.attention.form import (
    UNBOUNDED,
    Band,
    Form,
    QueryRun,
    kernel_batch_dims,
    kernel_shape,
)

Arrays = Sequence[Array]

_TPU_LANES = 128
_TPU_BLOCK = 512
"""Splash runs several times faster with blocks of this size than with its default."""


class Kernel(Protocol):
    """Its operands are `[batch, heads, rows, width]`, and then any segments of queries and keys."""

    def __init__(self, form: Form) -> None: ...

    def takes(self, operands: Arrays, band: Band) -> bool: ...

    def forward(self, operands: Arrays, band: Band) -> tuple[Array, Array]: ...

    def backward(self, saved: Arrays, operands: Arrays, band: Band) -> Arrays:
        """`saved` has `g`, `y` and the log-sum-exp, which may be over more keys than these."""


class Cudnn:
    def __init__(self, form: Form) -> None:
        # The public function rounds the log-sum-exp to 16 bits, and its gradient takes none.
        from jax._src.cudnn import fused_attention_stablehlo

        self.form, self.library = form, fused_attention_stablehlo

    def takes(self, operands: Arrays, band: Band) -> bool:
        q, k, v, *segments = operands
        is_causal = band.last == 0 and band.first <= 0 and q.shape[-2] == k.shape[-2]
        if segments or self.form.soft_cap or not (is_causal or band == Band()):
            return False
        if q.dtype not in (jnp.bfloat16, jnp.float16) or min(q.shape[-2], k.shape[-2]) < 2:
            return False
        try:
            layout, version = self._layout, self.library.check_cudnn_version()
            self.library.check_is_flash_attention(q, k, v, layout, version, False, True)
        except (NotImplementedError, RuntimeError):
            return False
        return self.library.check_compute_capability("8.0")

    @property
    def _layout(self) -> int:
        return self.library.AttentionLayout.BNTH.value

    def _options(self, band: Band) -> dict[str, Any]:
        types = self.library.MaskType
        return {
            "scale": self.form.scale,
            "seed": 0,
            "dropout_rate": 0.0,
            "mask_type": types.NO_MASK if band == Band() else types.CAUSAL,
            "sliding_window_length": None if band.first == -UNBOUNDED else 1 - band.first,
        }

    def forward(self, operands: Arrays, band: Band) -> tuple[Array, Array]:
        q, k, v = operands
        return self.library.dot_product_attention(
            q, k, v, qkv_layout="BNTH", return_residual=True, **self._options(band)
        )

    def backward(self, saved: Arrays, operands: Arrays, band: Band) -> Arrays:
        g, y, log_sum = saved
        # The bias, two lengths, two offsets and two page tables.
        unused = [jnp.zeros(0, g.dtype)] * 7
        return self.library._dot_product_attention_bwd_rule(
            variadic_args=(False, False),
            layout=self._layout,
            is_training=True,
            return_residual=False,
            res=(*operands, *unused, log_sum, y),
            grad_output=g,
            **self._options(band),
        )[:3]


class Splash:
    interpret = False
    """Whether Pallas runs the kernel as plain ops, which it can on any device."""

    def __init__(self, form: Form) -> None:
        from jax.experimental.pallas.ops.tpu.splash_attention import (
            splash_attention_kernel,
            splash_attention_mask,
        )

        self.form, self.library, self.masks = form, splash_attention_kernel, splash_attention_mask

    def takes(self, operands: Arrays, band: Band) -> bool:
        q, k, _, *segments = operands
        queries, keys = q.shape[-2], k.shape[-2]
        if q.dtype != jnp.bfloat16 or queries % _TPU_LANES or keys % _TPU_LANES:
            return False
        fits = len(segments) <= 2 and all(x.shape[1] == 1 and x.dtype == np.int32 for x in segments)
        return fits and band.shows_each_query_a_key(queries, keys)

    def _kernel(self, q: Array, k: Array, band: Band, **options: Any) -> Any:
        shape = q.shape[-2], k.shape[-2]
        mask: Any = self.masks.FullMask(shape)
        if band != Band():
            window: Any = tuple(None if n == UNBOUNDED else n for n in (-band.first, band.last))
            mask = self.masks.LocalMask(shape, window, offset=0)
        rows, keys = (math.gcd(size, _TPU_BLOCK) for size in shape)
        return self.library.make_splash_mha_single_device(
            self.masks.MultiHeadMask([mask] * q.shape[1]),
            block_sizes=self.library.BlockSizes(rows, keys, keys, rows, keys, keys, rows, keys),
            attn_logits_soft_cap=self.form.soft_cap or None,
            interpret=self.interpret,
            **options,
        )

    def _inputs(self, operands: Arrays) -> tuple[Any, ...]:
        """The kernel has no scale, and takes one example at a time."""
        q, k, v, *segments = operands
        rows = [jnp.broadcast_to(x[:, 0, :, 0], (len(q), x.shape[2])) for x in segments]
        return q * self.form.scale, k, v, self.library.SegmentIds(*rows) if rows else None

    def forward(self, operands: Arrays, band: Band) -> tuple[Array, Array]:
        kernel = self._kernel(operands[0], operands[1], band, save_residuals=True)
        y, (log_sum,) = jax.vmap(kernel)(*self._inputs(operands))
        blind = log_sum < self.library.DEFAULT_MASK_VALUE / 2
        return jnp.where(blind[..., None], 0, y), jnp.where(blind, -np.inf, log_sum)

    def backward(self, saved: Arrays, operands: Arrays, band: Band) -> Arrays:
        kernel = self._kernel(operands[0], operands[1], band)
        masks = kernel.dq_mask_info, kernel.dkv_mask_info

        def one_example(g: Array, y: Array, log_sum: Array, *inputs: Any) -> Arrays:
            read = (*inputs, None, y, log_sum, *masks)
            return self.library._splash_attention_bwd(res=read, do=g, **kernel.kwargs)[3:6]

        d_q, d_k, d_v = jax.vmap(one_example)(*saved, *self._inputs(operands))
        return d_q * self.form.scale, d_k, d_v


KERNELS: dict[str | None, type[Kernel]] = {"gpu": Cudnn, "tpu": Splash}


def _rows(x: Array, start: Any, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, 2, allow_negative_indices=False)


class FusedAttention:
    def __init__(self, kernel: Kernel, operands: Arrays, form: Form, batch_dims: int) -> None:
        self.kernel, self.form, self.batch_dims, self.given = kernel, form, batch_dims, operands
        extras = form.by_role(operands[3:])
        self.shard = sum(extras["shard"])
        segments = [*extras["query_segment"], *(x.mT for x in extras["key_segment"])]
        self.operands = list(map(self._folded, [*operands[:3], *segments]))
        self.runs = form.runs(operands[0].shape[-2])
        self.side = self.runs[0].stop
        """That of the squares, if the queries are a shard."""

    def _folded(self, x: Array) -> Array:
        return x.reshape(kernel_shape(x.shape, self.batch_dims))

    def _square(self, run: QueryRun, start: Any) -> list[Array]:
        """The operands for a run of queries, and for as many keys from `start`."""
        starts = run.start, start, start, run.start, start
        return [_rows(x, first, self.side) for x, first in zip(self.operands, starts)]

    def is_possible(self) -> bool:
        q, k, _, *segments = self.operands
        if [x.shape[2] for x in segments] not in ([], [q.shape[2], k.shape[2]]):
            return False
        if self.form.shards == 1:
            return self.kernel.takes(self.operands, self.form.band)
        is_even = self.side * len(self.runs) * self.form.shards == k.shape[2]
        if (
            not is_even
            or self.side * len(self.runs) != q.shape[2]
            or self.form.band != Band(last=0)
        ):
            return False
        return self.kernel.takes(
            jax.eval_shape(lambda: self._square(self.runs[0], 0)), Band(last=0)
        )

    def _forward_run(self, run: QueryRun) -> tuple[Array, Array]:
        def merge(square: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            y, log_sum = state
            part, own = self.kernel.forward(self._square(run, square * self.side), Band())
            both = jnp.logaddexp(log_sum, own)
            share = jnp.where(own == -np.inf, 0, jnp.exp(own - both))[..., None]
            return y + (part - y) * share, both

        position = run.position(self.shard)
        y, log_sum = self.kernel.forward(self._square(run, position), self.form.band)
        state = y.astype(np.float32), log_sum
        mixed, log_sum = lax.fori_loop(np.int32(0), position // self.side, merge, state)
        return mixed.astype(y.dtype), log_sum

    def forward(self) -> tuple[Array, Array]:
        if self.form.shards == 1:
            y, log_sum = self.kernel.forward(self.operands, self.form.band)
        else:
            y, log_sum = (jnp.concat(x, axis=2) for x in zip(*map(self._forward_run, self.runs)))
        rows = self.given[0].shape[:-1]
        return y.reshape(*rows, -1), log_sum.reshape(rows)

    def _backward_run(self, run: QueryRun, saved: Arrays, sums: Arrays) -> list[Array]:
        own = [_rows(x, run.start, self.side) for x in saved]

        def add(start: Array, band: Band, sums: Arrays) -> list[Array]:
            terms = self.kernel.backward(own, self._square(run, start), band)
            firsts: list[Array | int] = [run.start, start, start]
            return [
                lax.dynamic_update_slice_in_dim(x, _rows(x, first, self.side) + term, first, 2)
                for x, term, first in zip(sums, terms, firsts)
            ]

        position = run.position(self.shard)
        return lax.fori_loop(
            np.int32(0),
            position // self.side,
            lambda square, sums: add(square * self.side, Band(), sums),
            add(position, self.form.band, sums),
        )

    def backward(self, g: Array, y: Array, log_sum: Array) -> tuple[Array, ...]:
        g, y = self._folded(g), self._folded(y)
        saved = g, y, jnp.where(log_sum == -np.inf, 0, log_sum).reshape(g.shape[:-1])
        if self.form.shards == 1:
            grads = self.kernel.backward(saved, self.operands, self.form.band)
        else:
            grads = [jnp.zeros(x.shape, np.float32) for x in self.operands[:3]]
            for run in self.runs:
                grads = self._backward_run(run, saved, grads)
        return tuple(grad.reshape(x.shape).astype(x.dtype) for grad, x in zip(grads, self.given))


def fused_attention(operands: Arrays, form: Form, platform: str | None) -> FusedAttention | None:
    """None if the platform has no kernel for such attention."""
    batch_dims = kernel_batch_dims(operands[0].shape, operands[1].shape)
    roles = set(form.role_names(len(operands) - 3)) - {"shard", "query_segment", "key_segment"}
    if platform not in KERNELS or batch_dims is None or roles or form.scale <= 0:
        return None
    try:
        fused = FusedAttention(KERNELS[platform](form), operands, form, batch_dims)
        if not fused.is_possible():
            return None
        results = jax.eval_shape(fused.forward)
        jax.eval_shape(fused.backward, results[0], *results)
    except (ImportError, AttributeError, TypeError) as error:
        # JAX does not promise to keep the functions that take a log-sum-exp.
        message = (
            f"the fused attention of JAX {jax.__version__} is not as parcomp expects ({error})"
        )
        warnings.warn(f"{message}, so attention runs in slower loops", stacklevel=1)
        return None
    return fused
