"""A plan's peak memory beside what each engine takes. Exits with 1 if a target is missed.

python -m benchmarks.memory
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import parcomp
from benchmarks.memory_engines import torch_peak, xla_peak
from benchmarks.networks import Transformer

TOLERANCE = 0.25
CLUSTER, DEVICES = "a100:1x8", 8
ENGINES = {"xla": xla_peak, "torch": torch_peak}


class Case(NamedTuple):
    build: Callable[[], Any]
    options: dict[str, Any]

    def program(self) -> parcomp.Program:
        return parcomp.parallelize(self.build(), **{"cluster": CLUSTER} | self.options)


def built(network: Transformer, batch: int, **options: Any) -> Case:
    return Case(lambda: network.build(batch), {"optimizer": "adam"} | options)


def imported(layers: int, batch: int, options: dict[str, Any] | None = None, **fields: Any) -> Case:
    def build() -> Any:
        from benchmarks.memory_jax import Llama

        return Llama(layers, batch, **fields).build()

    return Case(build, options or {})


def from_config(fields: dict[str, Any], batch: int, seq: int, **options: Any) -> Case:
    def build() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.json")
            path.write_text(json.dumps(fields))
            return parcomp.load(path, batch=batch, seq=seq)

    return Case(build, options)


GPT = Transformer(4, 256, 4, 1024, 2048, 128, dtype="f32")
LLAMA = Transformer(4, 256, 4, 768, 2048, 128, gated=True, key_heads=2, dtype="f32")
WIDE = Transformer(4, 512, 8, 1536, 2048, 64, gated=True, dtype="f32")
LONG = Transformer(2, 128, 4, 384, 512, 2048, gated=True, dtype="f32")
MIXED = Transformer(4, 256, 4, 768, 2048, 128, gated=True, key_heads=2)
LLAMA_CONFIG = {
    "model_type": "llama",
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}

CASES = {
    "GPT, data parallel": built(GPT, 32, mode="data-parallel"),
    "Llama": built(LLAMA, 32),
    "Llama, bf16": built(MIXED, 32),
    "wide Llama, data parallel": built(WIDE, 8, mode="data-parallel"),
    "wide Llama, tight limit": built(WIDE, 32, memory_limit="90MB"),
    "long Llama": built(LONG, 8),
    "JAX": imported(4, 32),
    "JAX, checkpoints": imported(4, 32, checkpoint=True),
    "JAX, scan": imported(8, 32, scan=True),
    "JAX, scan, checkpoints": imported(32, 32, scan=True, checkpoint=True),
    "config, f32": from_config(LLAMA_CONFIG, 32, 128, precision="f32"),
    "config, mixed": from_config(LLAMA_CONFIG, 32, 128),
    "config, micro-batches": from_config(LLAMA_CONFIG, 128, 128, micro_batches=4),
    "config, full": from_config(LLAMA_CONFIG, 32, 512, recompute="full"),
    "Llama, full": built(LLAMA, 64, recompute="full"),
    "Llama, searched": built(LLAMA, 64, micro_batches=1, memory_limit="90MB"),
    "Llama, micro-batches": built(LLAMA, 64, micro_batches=4),
    "wide Llama, micro-batches": built(WIDE, 64, micro_batches=4, memory_limit="70MB"),
    "JAX, micro-batches": imported(4, 64, {"micro_batches": 4}),
    "JAX, scan, tight": imported(32, 32, {"memory_limit": "45MB"}, scan=True, checkpoint=True),
}
