"""The reader, the simplifications and the errors, on text alone."""

import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError, ParcompWarning
from parcomp.importers.stablehlo import from_stablehlo
from parcomp.ir.function import Function
from parcomp.ir.op import place_of
from parcomp.ir.verifier import verify

X = np.arange(32, dtype=np.float32).reshape(4, 8)


def program(body, arguments="%x: M", results="M", head=""):
    """`M` is a 4x8 matrix, `R` one of its rows, `F` a float and `I` an integer."""
    text = f"module {{{head}\nfunc.func @main({arguments}) -> ({results}) {{{body}\n}}\n}}"
    types = {"M": "4x8xf32", "R": "1x8xf32", "F": "f32", "I": "i32"}
    return re.sub(r"\b[MRFI]\b", lambda match: f"tensor<{types[match[0]]}>", text)


def imported(*args, **kwargs):
    verify(module := from_stablehlo(program(*args, **kwargs), "m.mlir"))
    return Function(module)


def kinds(function):
    return [op.name.removeprefix("nn.") for op in function.ops if op.inputs]


def error_of(text):
    with pytest.raises(ParcompError) as caught:
        from_stablehlo(text, "m.mlir")
    return str(caught.value)


CENTRED = """
  %zero = stablehlo.constant dense<0.0> : F
  %two = stablehlo.constant dense<2.0> : F
  %four = stablehlo.multiply %two, %two : F
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1] : (M, F) -> tensor<4xf32>
  %1 = stablehlo.broadcast_in_dim %0, dims = [0] : (tensor<4xf32>) -> M
  %2 = stablehlo.broadcast_in_dim %four, dims = [] : (F) -> M
  %3 = stablehlo.divide %1, %2 : M
  %again = stablehlo.divide %1, %2 : M
  %dead = stablehlo.tanh %x : M
  %4 = stablehlo.subtract %x, %3 : M
  %5 = stablehlo.subtract %4, %again : M
  return %5 : M"""  # noqa: E501

LOOP = """
  %zero = stablehlo.constant dense<0> : I
  %stack = stablehlo.constant dense<0.0> : M
  %0:2 = stablehlo.while(%i = %zero, %rows = %stack) : I, M
  cond {
    %n = stablehlo.constant dense<4> : I
    %more = stablehlo.compare LT, %i, %n, SIGNED : (I, I) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %row = stablehlo.dynamic_slice %x, %i, %zero, sizes = [1, 8] : (M, I, I) -> R
    %new = stablehlo.negate %row : R
    %next = stablehlo.dynamic_update_slice %rows, %new, %i, %zero : (M, R, I, I) -> M
    %one = stablehlo.constant dense<1> : I
    %j = stablehlo.add %i, %one : I
    stablehlo.return %j, %next : I, M
  }
  return %0#1 : M"""

MESH = '\nsdy.mesh @mesh = <["a"=2, "b"=4]>'
CONSTRAINED = """
  %0 = sdy.sharding_constraint %x <@mesh, [{}, {"b"}]> : M
  %1 = stablehlo.reshape %0 : (M) -> tensor<32xf32>
  return %1 : tensor<32xf32>"""


def test_broadcasts_constants_repeats_and_dead_ops_vanish():
    function = imported(CENTRED)
    assert kinds(function) == ["reduce_sum", "div", "sub", "sub"]
    assert function.ops[-3].signature.spec.shape == (4, 1)
    np.testing.assert_array_equal(interpret(function.module, [X])[0], X - X.sum(1)[:, None] / 2)


def test_a_stack_filled_by_a_loop_is_one_concat():
    function = imported(LOOP)
    assert kinds(function) == ["slice", "neg"] * 4 + ["concat"]
    np.testing.assert_array_equal(interpret(function.module, [X])[0], -X)


def test_a_slice_of_a_stack_is_what_was_put_there():
    body = LOOP.replace("return %0#1 : M", "%1 = stablehlo.slice %0#1 [2:3, 0:8] : (M) -> R")
    assert kinds(imported(body + "\nreturn %1 : R", results="R")) == ["slice", "neg"]


def test_an_initial_value_counts_once():
    function = imported(CENTRED.replace("dense<0.0>", "dense<10.0>"))
    wanted = X - (X.sum(1)[:, None] + 10) / 2
    np.testing.assert_array_equal(interpret(function.module, [X])[0], wanted)


def test_a_barrier_keeps_recomputed_ops_apart():
    body = """
      %0 = stablehlo.tanh %x : M
      %1 = stablehlo.optimization_barrier %x : M
      %2 = stablehlo.tanh %1 : M
      return %0, %2 : M, M"""
    assert kinds(imported(body, results="M, M")) == ["tanh", "tanh"]


def test_ops_may_span_lines_and_carry_comments():
    body = """
      // %1 = nothing
      %0 = "stablehlo.transpose"(%x) {  // swaps
        permutation = dense<[1, 0]> : tensor<2xi64>, note = "100%x // kept"
      } : (M) -> tensor<8x4xf32>
      "func.return"(%0) : (tensor<8x4xf32>) -> ()"""
    function = imported(body, results="tensor<8x4xf32>")
    np.testing.assert_array_equal(interpret(function.module, [X])[0], X.T)


@pytest.mark.parametrize(
    ("literal", "type_", "wanted"),
    [
        ("[0xFF80, 1.5]", "2xbf16", [-np.inf, 1.5]),
        ('"0x0000803F00000040"', "2xf32", [1, 2]),
        ('"0x0501"', "9xi1", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ('"0x010001"', "3xi1", [1, 0, 1]),
        ('"0x01"', "3xi1", [1, 0, 0]),
        ('"0xFF"', "20xi1", [1] * 20),
        ("18446744073709551615", "2xui64", [2**64 - 1] * 2),
        ("", "0xi32", []),
    ],
)
def test_literals(literal, type_, wanted):
    body = (
        f"\n%0 = stablehlo.constant dense<{literal}> : tensor<{type_}>\nreturn %0 : tensor<{type_}>"
    )
    assert interpret(imported(body, "", f"tensor<{type_}>").module, [])[0].tolist() == wanted


def test_donated_arguments_are_state():
    arguments = "%a: M {jax.buffer_donor = true}, %b: M {tf.aliasing_output = 0 : i32}, %c: M"
    function = imported("\nreturn %c, %c : M, M", arguments, "M, M")
    assert [(a.name, a.role) for a in function.arguments] == [
        ("arg0", "state"),
        ("arg1", "state"),
        ("arg2", "data"),
    ]
    assert [result.updates for result in function.results] == [1, 0]


@pytest.mark.parametrize(
    ("annotation", "pin"),
    [
        ('sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {"b"}]>', "[[2:4], [4:1]]"),
        ('sdy.sharding = #sdy.sharding<@mesh, [{}, {"b", "a"}]>', "[[], [4:1, 2:4]]"),
        ('sdy.sharding = #sdy.sharding<@mesh, [{"b":(1)2, ?}p1, {"b":(2)2}]>', "[[2:2], [2:1]]"),
        ('sdy.sharding = #sdy.sharding<@mesh, [{}, {}], replicated={"a"}>', "[[], []]"),
        ("sdy.sharding = #sdy.sharding<@mesh, [{?}, {?}]>", "None"),
        ('mhlo.sharding = "{devices=[4,2]<=[2,4]T(1,0)}"', "[[4:1], [2:4]]"),
        ('mhlo.sharding = "{devices=[2,1,4]<=[8] last_tile_dim_replicate}"', "[[2:4], []]"),
    ],
)
def test_shardings_are_pins(annotation, pin):
    function = imported("\nreturn %x : M", f"%x: M {{{annotation}}}", f"M {{{annotation}}}", MESH)
    assert str(function.arguments[0].pin) == str(function.results[0].pin) == pin
    assert function.setting("dist.devices") == 8


def test_a_constraint_is_a_placed_op_that_views_do_not_absorb():
    pinned, _ = imported(CONSTRAINED, results="tensor<32xf32>", head=MESH).ops
    assert str(pinned.signature.rule.layouts(pinned.placement)[-1]) == "[[], [4:1]]"


def test_the_plan_keeps_pins_and_constraints():
    argument = '%x: M {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}'
    module = imported(CONSTRAINED, argument, "tensor<32xf32>", MESH).module
    planned = parcomp.parallelize(module)
    lowered = Function(planned.lowered)
    assert str(lowered.arguments[0].layout) == "[[2:4], []]"
    assert (4, 2) in [op.signature.spec.shape for op in lowered.ops]
    np.testing.assert_array_equal(planned.run([X])[0], X.ravel())


def test_ops_are_placed_at_the_users_line_or_else_in_the_file():
    body = """
      %0 = stablehlo.tanh %x : M loc(#named)
      %1 = stablehlo.negate %0 : M loc(unknown)
      return %1 : M"""
    text = (
        program(body, "%x: M loc(\"params['w'][0]\")")
        + '\n#named = loc("jit(f)/tanh"(callsite(#library at #user)))'
        + '\n#library = loc("/env/site-packages/flax/linear.py":9:1)'
        + '\n#user = loc("model.py":12:4 to :20)'
    )
    function = Function(from_stablehlo(text, "m.mlir"))
    assert [place_of(op.location) for op in function.ops] == ["model.py:12:5", "m.mlir:4:1"]
    assert function.arguments[0].name == "params.w.0"


def test_one_error_lists_every_unsupported_op():
    body = """
      %0 = stablehlo.partition_id : tensor<ui32>
      %1 = stablehlo.tuple %x : tuple<M>
      %2 = stablehlo.partition_id : tensor<ui32>
      return %x : M"""
    assert error_of(program(body)).splitlines()[1:] == [
        "  stablehlo.partition_id (a collective outside a shard_map): 2 uses, "
        "the first at m.mlir:3:1",
        "  stablehlo.tuple (on tuple<tensor<4x8xf32>>): 1 use, at m.mlir:4:1",
    ]


def test_ops_without_a_rule_pass_through():
    body = """
      %0 = stablehlo.custom_call @my_kernel(%x) : (M) -> M
      %1 = stablehlo.custom_call @my_kernel(%0) : (M) -> M
      return %1 : M"""
    function = imported(body)
    module, (first, second) = function.module, function.ops
    assert first.signature is second.signature
    assert parcomp.to_text(parcomp.parse(parcomp.to_text(module))) == parcomp.to_text(module)
    for engine in ("numpy", "torch"):
        with pytest.raises(ParcompError, match="only XLA can run my_kernel"):
            program = parcomp.parallelize(module, devices=2)
            program.emit(engine) if engine == "torch" else program.run([np.ones((4, 8), "f")])


def test_what_newer_releases_of_jax_write():
    body = """
      %zero = stablehlo.constant dense<1.0> : tensor<4xf32>
      %0:2 = chlo.scan(%x) inits (%zero) dimension=1  attributes {is_reverse = true} {
      ^bb0(%input: tensor<4xf32>, %carry: tensor<4xf32>):
        %sum = stablehlo.add %input, %carry : tensor<4xf32>
        stablehlo.return %sum, %sum : tensor<4xf32>, tensor<4xf32>
      } : (M, tensor<4xf32>) -> (M, tensor<4xf32>)
      %1 = stablehlo.log2 %0#0 : M
      %2 = stablehlo.exp2 %x : M
      %3 = stablehlo.fma %1, %2, %x : M
      return %3 : M"""
    x = np.linspace(0, 1, 32, dtype="f").reshape(4, 8)
    wanted = np.log2(1 + x[:, ::-1].cumsum(1)[:, ::-1]) * np.exp2(x) + x
    np.testing.assert_allclose(interpret(imported(body).module, [x])[0], wanted, rtol=1e-5)


def test_a_custom_call_may_name_a_registered_op():
    call = "stablehlo.custom_call @softmax(%x) {backend_config = {dim = 1 : i64}} : (M) -> M"
    assert kinds(imported(f"\n%0 = {call}\nreturn %0 : M")) == ["softmax"]


def test_a_call_without_results_is_dropped_with_a_warning():
    with pytest.warns(ParcompWarning, match="m.mlir:3:1: the call of @log is dropped"):
        assert not imported("\nstablehlo.custom_call @log(%x) : (M) -> ()\nreturn %x : M").ops


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", "m.mlir: error: there is no function @main"),
        (program(CENTRED)[:-4], "is the file cut short?"),
        (program(CENTRED.replace("%x, %3", "%y, %3")), "m.mlir:12:1: error: %y is not defined"),
        (
            program(CENTRED.replace("dims = [0]", "dims = [1]")),
            "m.mlir:7:1: error: stablehlo.broad",
        ),
        (program(CENTRED, results="R"), "returns other types than it declares"),
        (program("\n%0 = call @main(%x) : (M) -> M\nreturn %0 : M"), "remove the recursion"),
        (program("\n%0 = call @mian(%x) : (M) -> M\nreturn %0 : M"), "did you mean 'main'"),
        (program("\nreturn", "%x: tensor<?xf32>", ""), "an argument (of tensor<?xf32>)"),
        (program(CONSTRAINED.replace('"b"', '"c"'), head=MESH), 'the mesh has no axis "c"'),
        (program("\n%0 = mine.abs %x : (M) -> M\nreturn %0 : M"), "mine.abs: 1 use, at m.mlir:3:1"),
    ],
    ids=range(10),
)
def test_bad_text_gives_the_place_and_the_cause(text, wanted):
    assert wanted in error_of(text)


def test_calls_that_double_at_each_level_are_refused_before_inlining():
    def function(name, body):
        return f"\nfunc.func private @{name}(%x: M) -> M {{{body}\n}}"

    twice = "\n%0 = call @f{0}(%x) : (M) -> M\n%1 = call @f{0}(%0) : (M) -> M\nreturn %1 : M"
    head = "".join(function(f"f{i}", twice.format(i + 1)) for i in range(40))
    # Inlining would fail at once on the missing @f40.
    assert "over 3,000,000 ops" in error_of(program(twice.format(0), head=head))


SEEDS = (program(CENTRED), program(LOOP), program(CONSTRAINED, results="tensor<32xf32>", head=MESH))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(SEEDS), st.randoms(use_true_random=False))
def test_damaged_text_gives_a_valid_module_or_an_error(text, random):
    tokens = re.findall(r"\w+|.", text, re.DOTALL)
    tokens[random.randrange(len(tokens))] = random.choice([*tokens, "", "-1", "99"])
    with warnings.catch_warnings(action="ignore"):
        try:
            module = from_stablehlo("".join(tokens))
        except ParcompError as error:
            assert error.place
        else:
            verify(module)


def test_importing_needs_no_jax():
    script = (
        "import sys; sys.modules['jax'] = sys.modules['jaxlib'] = None\n"
        "from parcomp.importers.stablehlo import from_stablehlo\n"
        "from_stablehlo(sys.stdin.read())"
    )
    subprocess.run([sys.executable, "-c", script], input=program(LOOP), text=True, check=True)


def test_a_region_may_not_reuse_a_name_that_it_sees():
    """The body's `%n` would otherwise change the count that the condition reads."""
    body = """
    %n = stablehlo.constant dense<4> : I
    %zero = stablehlo.constant dense<0> : I
    %r:2 = stablehlo.while(%i = %zero, %h = %x) : I, M
    cond {
      %go = stablehlo.compare LT, %i, %n : (I, I) -> tensor<i1>
      stablehlo.return %go : tensor<i1>
    } do {
      %one = stablehlo.constant dense<1> : I
      %next = stablehlo.add %i, %one : I
      %twice = stablehlo.add %h, %h : M
      stablehlo.return %next, %twice : I, M
    }
    return %r#1 : M"""
    np.testing.assert_array_equal(interpret(from_stablehlo(program(body)), [X])[0], 16 * X)
    with pytest.raises(ParcompError, match=r":\d+:1: .* defines %n, which is defined around it"):
        from_stablehlo(program(body.replace("%one", "%n")))
