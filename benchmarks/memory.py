"""A plan's peak memory beside what each engine takes. Exits with 1 if a target is missed.

python benchmarks/memory.py
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from memory_engines import one_rank_of, torch_peak, torch_step, xla_peak
from networks import Transformer

import parcomp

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
        from memory_jax import Llama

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
    "Llama, 2 stages": built(LLAMA, 64, stages=2, schedule="1f1b", micro_batches=4),
    "GPT, 2 stages, interleaved": built(GPT, 64, stages=2, schedule="interleaved", micro_batches=4),
    "config, 4 stages, zero-bubble": from_config(
        LLAMA_CONFIG, 64, 128, stages=4, schedule="zero-bubble", micro_batches=8
    ),
}
SCANNED_LAYERS, SCANNED_BATCH = 32, 32
MOST_COMPILE_RATIO, MOST_MEMORY_RATIO = 2.0, 1.25
RECOMPUTED = Transformer(8, 256, 4, 768, 512, 128, gated=True, key_heads=2, dtype="f32")
RECOMPUTED_BATCH, TIMED_STEPS = 16, 9
MB = 1e6


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def peaks() -> bool:
    """Each plan's peak beside each engine's."""
    print_head("Step", "Plan MB", *(f"{name} over plan" for name in ENGINES))
    ratios: dict[str, list[float]] = {engine: [] for engine in ENGINES}
    for name, case in CASES.items():
        program = case.program()
        planned = program.plan.peak_memory
        cells = dict.fromkeys(ENGINES, "")
        for engine, measure in ENGINES.items():
            if (peak := measure(program)) is not None:
                ratios[engine].append(peak / planned)
                cells[engine] = f"{peak / planned:.2f}"
        print_row(name, f"{planned / MB:.1f}", *cells.values())
    print_row("Mean", "", *(f"{statistics.mean(column):.2f}" for column in ratios.values()))
    return all(abs(ratio - 1) <= TOLERANCE for column in ratios.values() for ratio in column)


def scan() -> bool:
    """XLA's compile time and memory for scanned, checkpointed layers, beside `jax.jit`."""
    from memory_jax import Llama, beside_jit

    model = Llama(SCANNED_LAYERS, SCANNED_BATCH, scan=True, checkpoint=True)
    ours, theirs = beside_jit(model, CLUSTER, DEVICES)
    time_ratio = ours.cpu_seconds / theirs.cpu_seconds
    memory_ratio = ours.peak_bytes / theirs.peak_bytes
    print_head("Program", "Compile, CPU s", "Memory MB")
    for name, compiled in (("parcomp", ours), ("`jax.jit`, data parallel", theirs)):
        print_row(name, f"{compiled.cpu_seconds:.2f}", f"{compiled.peak_bytes / MB:.1f}")
    print_row("Ratio", f"{time_ratio:.2f}", f"{memory_ratio:.2f}")
    return time_ratio <= MOST_COMPILE_RATIO and memory_ratio <= MOST_MEMORY_RATIO


def recomputation() -> bool:
    """Whole layers beside the search's choice under the same memory, on one torch rank."""

    def planned(**options: Any) -> parcomp.Program:
        alone = {"cluster": "a100:1x1", "micro_batches": 1}
        return built(RECOMPUTED, RECOMPUTED_BATCH, **alone, **options).program()

    full = planned(recompute="full")
    programs = {"full": full, "auto": planned(memory_limit=full.plan.peak_memory)}
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    with one_rank_of(1):
        steps = {name: torch_step(program) for name, program in programs.items()}
        for _ in range(TIMED_STEPS):
            for name, step in steps.items():
                seconds[name].append(timeit.timeit(step, number=1))
    measured = {name: statistics.median(times) for name, times in seconds.items()}
    modelled = {name: program.plan.step_seconds for name, program in programs.items()}
    print_head("`--recompute`", "Plan MB", "Torch MB", "Modelled ms", "Measured ms")
    for name, program in programs.items():
        held = (f"{size / MB:.1f}" for size in (program.plan.peak_memory, torch_peak(program)))
        print_row(name, *held, f"{modelled[name] * 1e3:.3f}", f"{measured[name] * 1e3:.0f}")
    return modelled["auto"] < modelled["full"] and measured["auto"] < measured["full"]


def main() -> int:
    tables = {table.__name__: table for table in (peaks, scan, recomputation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="one table instead of all")
    only = parser.parse_args().only
    missed = [name for name, table in tables.items() if only in (None, name) and not table()]
    if missed:
        print(f"\nmissed a target in: {', '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
