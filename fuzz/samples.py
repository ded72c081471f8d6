"""Clean files of each format, for the reader fuzzer to damage."""

import itertools
import json
import re
import tempfile
from functools import cache
from pathlib import Path
from random import Random

import parcomp
from fuzz.differential import plan
from fuzz.networks import random_recipe
from fuzz.opaque import KINDS_OF_TORCH
from fuzz.programs import random_case
from parcomp.cost.cluster import PRESETS, Cluster
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.printer import to_text

RECIPE_DEVICES = 4

CALLS = """\
func.func private @layer(%x: tensor<6x4xf32>, %w: tensor<4x4xf32>) -> tensor<6x4xf32> {
  %fc = nn.matmul %x, %w : (tensor<6x4xf32>, tensor<4x4xf32>) -> tensor<6x4xf32>
  func.return %fc : tensor<6x4xf32>
}
func.func @main(%x: tensor<6x4xf32>, %ws: tensor<3x4x4xf32>) -> tensor<6x4xf32> {
  %layers = control.scan %x, %ws trips 3 carries 1 slices 1
      : (tensor<6x4xf32>, tensor<3x4x4xf32>) -> tensor<6x4xf32> {
  ^body(%h: tensor<6x4xf32>, %w: tensor<4x4xf32>):
    %step = func.call @layer(%h, %w) : (tensor<6x4xf32>, tensor<4x4xf32>) -> tensor<6x4xf32>
    control.yield %step : tensor<6x4xf32>
  }
  func.return %layers : tensor<6x4xf32>
}
"""


@cache
def ir(number):
    """A single-device or a lowered program, in custom or generic syntax."""
    if number % 20 == 19:
        return CALLS
    cases = (random_case(seed, searched=0, recipes=0) for seed in itertools.count(number, 1000))
    # No text can hold an operator of PyTorch.
    case = next(
        c for c in cases if not any(isinstance(op, KINDS_OF_TORCH) for op in c.module.walk())
    )
    Function(case.module).set("dist.devices", case.options["devices"])
    try:
        module = plan(case).lowered if number % 4 == 0 else case.module
    except ParcompError:
        module = case.module
    return to_text(module, generic=number % 5 == 0, locations=number % 7 == 0)


def _jax_programs():
    import jax
    import jax.numpy as jnp
    from jax import lax

    def step(w, x):
        gradient = jax.grad(lambda w: jax.nn.log_softmax(jax.nn.gelu(x @ w)).mean())(w)
        return w - 0.1 * gradient

    def images(w, x):
        y = lax.conv(x.reshape(1, 2, 3, 4), w.reshape(2, 2, 3, 3), (1, 2), "SAME")
        return jax.grad(
            lambda y: lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2), (1,) * 4, "VALID").sum()
        )(y)

    def lookups(w, x):
        ids = x.argmax(1)
        return w[ids], w.at[ids].add(x), jnp.take_along_axis(x, ids[:, None], 1)

    def loop(w, x):
        return lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h.sum()), x[0], x)

    def cuts(w, x):
        joined = jnp.concatenate([jnp.pad(x, 1)[::2, 1:-1], w.T[::-1]])
        window = lax.dynamic_slice(joined, (x[0, 0].astype(int), 1), (2, 3))
        return lax.dynamic_update_slice(w, window, (1, 2)), joined.astype(jnp.bfloat16)

    def orders(w, x):
        mask = jnp.array([True, False] * 3) | (jnp.arange(6) > 4)
        return (
            lax.top_k(x, 2),
            jnp.sort(w, 0),
            jnp.cumsum(jnp.where(mask, x, jnp.array([1.5, 2] * 3)), 1),
        )

    def open_loop(w, x):
        return lax.while_loop(lambda h: (h * h).sum() > 1, lambda h: h @ w / 9, x)

    def branches(w, x):
        y = lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x)
        return lax.switch(x.argmax(), [jnp.sin, jnp.abs, lambda y: y * 2], y)

    def without_rules(w, x):
        return lax.linalg.cholesky(w, symmetrize_input=False), jnp.fft.rfft(x).real

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((6, 6), (4, 6))]
    for program in (step, images, lookups, loop, cuts, orders, open_loop, branches, without_rules):
        yield jax.jit(program, donate_argnums=(0,) * (program is step)).lower(*shapes)


@cache
def _stablehlo_texts():
    return [
        text
        for lowered in _jax_programs()
        for text in (
            *[lowered.as_text()] * 3,
            lowered.as_text(debug_info=True),
            lowered.compiler_ir().operation.get_asm(print_generic_op_form=True),
        )
    ]


def stablehlo(number):
    return _stablehlo_texts()[number % len(_stablehlo_texts())]


def cluster(number):
    text = Cluster.named(f"{list(PRESETS)[number % len(PRESETS)]}:2x{number % 4 + 1}").to_toml()
    in_words = 'memory = "80 GiB"\nmemory_bandwidth = "2 TB/s"\n'
    return text if number % 2 else in_words + re.sub("(?m)^memory.*\n", "", text)


def instance(number):
    rng = Random(number)
    counts = [rng.randint(1, 3) for _ in range(rng.randint(2, 5))]
    edges = [rng.sample(range(len(counts)), 2) for _ in counts]

    def numbers(length):
        return [rng.randrange(40) for _ in range(length)]

    nodes = {
        "intervals": [sorted(numbers(2)) for _ in counts],
        "costs": list(map(numbers, counts)),
        "usages": list(map(numbers, counts)),
    }
    tables = {"nodes": edges, "costs": [numbers(counts[u] * counts[v]) for u, v in edges]}
    problem = {"name": "sample", "nodes": nodes, "edges": tables, "usage_limit": 70}
    return json.dumps({"problem": problem}, indent=number % 2 or None)


NETWORK = """\
func.func @main(%x: tensor<12x8xf32>, %w: tensor<8x6xf32> {nn.role = "parameter"}) -> tensor<f32> {
  %y = nn.matmul %x, %w : (tensor<12x8xf32>, tensor<8x6xf32>) -> tensor<12x6xf32>
  %z = nn.reshape %y : (tensor<12x6xf32>) -> tensor<4x18xf32>
  %p = nn.softmax %z dim 1 : (tensor<4x18xf32>) -> tensor<4x18xf32>
  %loss = nn.l2_loss %p : (tensor<4x18xf32>) -> tensor<f32>
  func.return %loss : tensor<f32>
}
"""
"""The model that plans and clusters are tried on."""

NETWORK_WITH_BATCH = """\
func.func @main(
    %x: tensor<8x4x6xf32> {nn.role = "batch"}, %w: tensor<6x8xf32> {nn.role = "parameter"}
) -> tensor<8x4x8xf32> {
  %y = nn.matmul %x, %w : (tensor<8x4x6xf32>, tensor<6x8xf32>) -> tensor<8x4x8xf32>
  %z = nn.tanh %y : (tensor<8x4x8xf32>) -> tensor<8x4x8xf32>
  %p = nn.softmax %z dim 2 : (tensor<8x4x8xf32>) -> tensor<8x4x8xf32>
  %q = nn.add %p, %y : (tensor<8x4x8xf32>, tensor<8x4x8xf32>) -> tensor<8x4x8xf32>
  func.return %q : tensor<8x4x8xf32>
}
"""
"""The model that recipes are tried on."""


@cache
def recipe(number):
    rng = Random(number)
    while True:
        drawn, devices = random_recipe(rng)
        if devices == RECIPE_DEVICES and drawn.ep == 1:
            return str(drawn)


def config(number):
    """That of a Hugging Face model."""
    common = {"vocab_size": 32, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2}
    if number % 2:
        own = {"model_type": "gpt2", "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 16}
        own |= {"activation_function": "gelu_new", "attn_pdrop": 0.1}
    else:
        own = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_size": 8}
        own |= {"intermediate_size": 12, "num_hidden_layers": 1, "rms_norm_eps": 1e-05}
        own |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 10000.0}
    return json.dumps(own | common, indent=2)


@cache
def plan_file(number):
    model = "time" if number % 3 == 0 else "classic"
    options = {"devices": (4, 6, 8, 12)[number % 4], "random_plan": number, "cost_model": model}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.json")
        parcomp.parallelize(parcomp.parse(NETWORK), **options).plan.save(path)
        return path.read_text()
