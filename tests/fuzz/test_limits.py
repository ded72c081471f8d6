"""Files past a limit, or made to be costly, get a quick answer under a cap on memory and time."""

import gzip
import multiprocessing
import resource
import sys
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from fuzz import samples
from parcomp.cli.main import main
from parcomp.support.files import MAX_FILE_BYTES

MEMORY_CAP = 3 << 30
CPU_CAP = 60
DEEP = "[" * 1_000_000


def function(type_, body="", attributes=""):
    result = "%y" if body else "%x"
    return (
        f"builtin.module attributes {{{attributes}}} {{\n"
        f"func.func @main(%x: {type_}) -> {type_} {{\n{body}\n"
        f"func.return {result} : {type_}\n}}\n}}\n"
    )


def imported(body, type_="tensor<4xf32>", rest=""):
    return (
        f"module {{\nfunc.func public @main(%x: {type_}) -> {type_} {{\n{body}\n"
        f"return %y : {type_}\n}}\n{rest}}}\n"
    )


def call(name, operand="%x", result="%y"):
    return f"{result} = call @{name}({operand}) : (tensor<4xf32>) -> tensor<4xf32>"


def doubling_calls(depth):
    def helper(name, body):
        head = f"func.func private @{name}(%x: tensor<4xf32>) -> tensor<4xf32>"
        return f"{head} {{\n{body}\nreturn %y : tensor<4xf32>\n}}\n"

    twice = (f"{call(f'f{i + 1}', '%x', '%h')}\n{call(f'f{i + 1}', '%h')}" for i in range(depth))
    bodies = [*twice, "%y = stablehlo.sine %x : tensor<4xf32>"]
    return imported(call("f0"), rest="".join(helper(f"f{i}", b) for i, b in enumerate(bodies)))


def relu(dims):
    type_ = f"tensor<{'2x' * dims}f32>"
    return function(type_, f"%y = nn.relu %x : ({type_}) -> {type_}")


def counted_loop(trips):
    return imported(LOOP.replace("TRIPS", str(trips)))


LOOP = """\
%zero = stablehlo.constant dense<0> : tensor<i64>
%r:2 = stablehlo.while(%i = %zero, %h = %x) : tensor<i64>, tensor<4xf32>
cond {
  %end = stablehlo.constant dense<TRIPS> : tensor<i64>
  %go = stablehlo.compare LT, %i, %end, SIGNED : (tensor<i64>, tensor<i64>) -> tensor<i1>
  stablehlo.return %go : tensor<i1>
} do {
  %one = stablehlo.constant dense<1> : tensor<i64>
  %next = stablehlo.add %i, %one : tensor<i64>
  %sine = stablehlo.sine %h : tensor<4xf32>
  stablehlo.return %next, %sine : tensor<i64>, tensor<4xf32>
}
%y = stablehlo.sine %r#1 : tensor<4xf32>"""

HUGE = "tensor<1000000x1000000xf32>"
LARGE = "tensor<16384x32768xf32>"
SMALL = "tensor<4xf32>"
PLAN, VERIFY, SOLVE = "plan FILE", "verify FILE", "solve FILE"
CLUSTER, STORED_PLAN = "plan NETWORK --cluster FILE", "plan NETWORK --plan FILE"

# The command, the content of its file, and words of the refusal. With no words it must succeed.
CASES = {
    "large file": (PLAN, MAX_FILE_BYTES + 1, "limit of 2048 MiB"),
    "many ops": (PLAN, lambda: "% = 0\n" * 9_000_000, "limit of 2,000,000 ops"),
    "deep IR": (PLAN, DEEP, "nest over 64 deep"),
    "many minus signs": (
        PLAN,
        function(SMALL, f"%y = nn.constant value {'-' * 100_000}1 : () -> {SMALL}"),
        "deep",
    ),
    "open string": (PLAN, function(SMALL, attributes='a = "' + "x" * 100_000), "not closed"),
    "dense attribute": (PLAN, function(SMALL, attributes=f"a = dense<0.0> : {HUGE}"), "dense"),
    "wide integer": (PLAN, function(SMALL, attributes="a = 1 : i999999999999"), "type"),
    "many dims": (PLAN, function(f"tensor<{'1x' * 1_000_000}f32>"), "32 dims"),
    "many elements": (PLAN, function(f"tensor<{'1000000x' * 4}f32>"), "2^56 elements"),
    "many devices": (PLAN, function(SMALL, attributes="dist.devices = 65537"), "65,536"),
    "the most devices": (f"{PLAN} --devices 65536", function(HUGE), None),
    "large simulation": (f"{VERIFY} --random-plan 0", function(HUGE), "the limit is 16 GiB"),
    "many simulated devices": (f"{VERIFY} --devices 8192", function(SMALL), "on 4096"),
    "many torch ranks": (f"{VERIFY} --devices 65 --engine torch", function(LARGE), "limit of 64"),
    "many XLA devices": (f"{VERIFY} --devices 513 --engine xla", function(LARGE), "at most 512"),
    "the most dims": (f"{PLAN} --cluster h100:8x8", relu(32), None),
    "long scan": (f"{PLAN} --cost-model classic", counted_loop(20_001), None),
    "deep StableHLO": (PLAN, imported(f"%y = stablehlo.constant dense<{DEEP}> : {SMALL}"), "error"),
    "large splat": (
        "import FILE -o OUT",
        imported(f"%y = stablehlo.constant dense<1.0> : {HUGE}", HUGE),
        None,
    ),
    "recursive call": (
        PLAN,
        imported(f"%h = stablehlo.sine %x : {SMALL}\n{call('main', '%h')}"),
        "error",
    ),
    "doubling calls": (PLAN, doubling_calls(40), "over 3,000,000 ops"),
    "endless loop": (PLAN, counted_loop(10**12), None),
    "many batch dims": (
        "import FILE -o OUT",
        imported(
            "%y = stablehlo.custom_call @lapack_spotrf_ffi(%x) {mhlo.frontend_attributes = "
            f'{{num_batch_dims = "{1 << 40}"}}}} : ({SMALL}) -> {SMALL}'
        ),
        None,
    ),
    "long splat list": (
        PLAN,
        imported(
            f'%y = "stablehlo.reverse"(%x) {{dimensions = dense<0> : tensor<{1 << 32}xi64>}}'
            f" : ({SMALL}) -> {SMALL}"
        ),
        "over 1,048,576 entries",
    ),
    "many layers": (
        f"{PLAN} --batch 2 --seq 4",
        samples.config(1).replace('"n_layer": 1', f'"n_layer": {1 << 40}'),
        "limit of 10,000 layers",
    ),
    "deep cluster": (CLUSTER, "a = " + DEEP[:100_000], "TOML"),
    "large cluster file": (CLUSTER, 2 << 20, "limit of 1 MiB"),
    "large cluster": (CLUSTER, samples.cluster(1).replace("size = 2", "size = 999"), "65,536"),
    "deep plan": (STORED_PLAN, DEEP, "too deep"),
    "large plan": (STORED_PLAN, 257 << 20, "limit of 256 MiB"),
    "deep instance": (SOLVE, '{"problem": {"name": ' + DEEP, "deep"),
    "gzip bomb": (SOLVE, lambda: gzip.compress(b" " * (1 << 22)) * 600, "error"),
}


def run_case(name, folder):
    """In a process of its own, as the caps cannot be lifted again."""
    command, content, _ = CASES[name]
    paths = {word: Path(folder, word.lower()) for word in ("FILE", "NETWORK", "OUT")}
    paths["NETWORK"].write_text(samples.NETWORK)
    with paths["FILE"].open("wb") as file:
        if isinstance(content, int):
            file.truncate(content)
        else:
            content = content() if callable(content) else content
            file.write(content.encode() if isinstance(content, str) else content)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP, CPU_CAP))
    with Path(folder, "stderr").open("w") as stderr, redirect_stderr(stderr):
        sys.exit(main([str(paths.get(word, word)) for word in command.split()]))


@pytest.mark.parametrize("name", CASES)
def test_the_answer_comes_within_the_caps(name, tmp_path):
    # A fork server pays for the imports once, and has none of this process's threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "parcomp.passes.manager", "parcomp.importers.stablehlo"]
    )
    process = context.Process(target=run_case, args=(name, tmp_path))
    process.start()
    process.join()
    words, said = CASES[name][2], (tmp_path / "stderr").read_text()
    assert (process.exitcode > 0) if words else (process.exitcode == 0), said
    assert (words or "") in said and "Traceback" not in said and "memory" not in said.lower()
    assert len(said) < 2000
