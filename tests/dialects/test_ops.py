"""What every op promises, checked on the table of examples."""

import numpy as np
import pytest

from parcomp.dialects.nn.base import Composite, Fused, TensorOp
from parcomp.dialects.nn.dropout import DropoutOp
from parcomp.engines.interpreter import evaluate, interpret
from parcomp.ir.attributes import spec_of
from parcomp.ir.builder import KINDS
from parcomp.ir.function import Function
from parcomp.ir.op import signature_of
from parcomp.ir.parser import parse
from parcomp.ir.printer import to_text
from parcomp.ir.template import decomposition, expand, trace
from parcomp.sharding.spec import FLOATS, Spec
from tests.op_examples import EXAMPLES, assert_close

# Only XLA can run the ops of its dialect, so tests/jax holds those against jax.jit.
NN = [x for name, x in KINDS.items() if issubclass(x, TensorOp) and not name.startswith("xla.")]
# These are only ever made by gradient rules, or are defined to have no slope.
WITHOUT_GRADIENT = {"attention_gradient", "window_gradient", "stop_gradient"}


def run(template, arrays):
    return template.replay(arrays, lambda _, found, operands: evaluate(found, operands))


def primitive_steps(signature):
    """The op as differentiation sees it: composites and gradient ops are opened."""
    opened = {k for k in NN if issubclass(k, Composite) or (issubclass(k, Fused) and not k.vjp)}
    return trace(
        signature.operands,
        lambda b, *xs: signature.results_of(expand(b, signature, xs, set(NN) - opened)),
    )


def results(signature, arrays):
    return signature.results_of(evaluate(signature, arrays))


def gradients(signature, arrays, *cotangents):
    """Reverse mode over one op, written apart from the pass that does it for whole programs."""
    template = primitive_steps(signature)
    values, made = list(arrays), []
    for step, operands in template.steps:
        made.append(range(len(values), len(values) + len(step.specs)))
        values += results(step, [values[i] for i in operands])
    grads = dict(zip(template.outputs, cotangents))
    for ends, (step, operands) in reversed(list(zip(made, template.steps))):
        if any(i in grads for i in ends) and step.spec.dtype in FLOATS and step.kind.vjp:
            seeds = [grads.get(i, np.zeros_like(values[i])) for i in ends]
            inputs = [*seeds, *(values[i] for i in (*ends, *operands))]
            for i, spec, grad in zip(operands, step.operands, run(vjp_of(step), inputs)):
                if grad is not None and spec.dtype in FLOATS:
                    grads[i] = grads.get(i, 0) + grad
    return [grads.get(i, np.zeros(array.shape)) for i, array in enumerate(arrays)]


def vjp_of(signature):
    count = len(signature.specs)

    def build(b, *inputs):
        ends = inputs[:2] if count == 1 else (inputs[:count], inputs[count : 2 * count])
        grads = signature.kind.vjp(b, *ends, *inputs[2 * count :], **signature.attrs)
        for grad, spec in zip(grads, signature.operands, strict=True):
            assert grad is None or spec.dtype not in FLOATS or spec_of(grad) == spec
        return grads

    return trace([*signature.specs, *signature.specs, *signature.operands], build)


def differentiable(example):
    floats = [spec.dtype in FLOATS for spec in example.signature.operands]
    wanted = example.kind.name.removeprefix("nn.") not in WITHOUT_GRADIENT
    return wanted and any(floats) and example.signature.spec.dtype in FLOATS


@pytest.mark.parametrize("kind", NN, ids=lambda kind: kind.name)
def test_op_is_complete(kind):
    assert kind.__doc__ and kind.rule and kind.evaluate
    assert any(example.kind is kind for example in EXAMPLES)
    assert kind.decompose or not issubclass(kind, Composite | Fused)


@pytest.mark.parametrize("example", EXAMPLES, ids=repr)
def test_text_reads_back(example):
    module = example.module()
    text = to_text(module)
    for form in (text, to_text(module, generic=True)):
        again = parse(form)
        assert to_text(again) == text
        (op,) = Function(again).ops
        assert op.signature.attrs == example.signature.attrs


@pytest.mark.parametrize("example", [e for e in EXAMPLES if e.kind.decompose], ids=repr)
def test_decomposition_means_the_same(example):
    for seed in range(3):
        arrays = example.inputs(seed)
        stepwise = run(decomposition(example.signature), arrays)
        for result, expected in zip(stepwise, interpret(example.module(), arrays), strict=True):
            assert_close(result, expected)


@pytest.mark.parametrize("example", [e for e in EXAMPLES if differentiable(e)], ids=repr)
def test_gradients_have_the_types_of_the_operands(example):
    found, arrays = example.signature, example.inputs()
    grads = gradients(found, arrays, *map(np.ones_like, results(found, arrays)))
    assert [grad.shape for grad in grads] == [array.shape for array in arrays]


@pytest.mark.parametrize(
    "example", [e for e in EXAMPLES if differentiable(e) and e.smooth], ids=repr
)
def test_gradients_match_finite_differences(example):
    example, rng, step = example.in_f64(), np.random.default_rng(1), 1e-6
    found, arrays = example.signature, example.inputs()
    cotangents = [rng.standard_normal(spec.shape) for spec in found.specs]
    for slot, grad in enumerate(gradients(found, arrays, *cotangents)):
        for _ in range(3 if found.operands[slot].dtype in FLOATS else 0):
            direction = rng.standard_normal(grad.shape)
            ups, downs = (
                results(found, [*arrays[:slot], arrays[slot] + by * direction, *arrays[slot + 1 :]])
                for by in (step, -step)
            )
            slope = sum(
                (cotangent * np.subtract(up, down, where=up != down, out=np.zeros_like(up))).sum()
                for cotangent, up, down in zip(cotangents, ups, downs)
            )
            slope /= 2 * step
            assert (grad * direction).sum() == pytest.approx(slope, rel=2e-5, abs=2e-6)


@pytest.mark.parametrize(
    ("name", "attrs", "x", "expected"),
    [
        ("relu", {}, [-1, 0, 2], [0, 0, 1]),
        ("abs", {}, [-1, 0, 2], [-1, 0, 1]),
        ("stop_gradient", {}, [1, 2], [0, 0]),
        ("reduce_max", {"axes": (0,)}, [3, 1, 3], [0.5, 0, 0.5]),
        ("reduce_prod", {"axes": (0,)}, [2, 0, 3], [0, 6, 0]),
        ("reduce_prod", {"axes": (0,)}, [2, 0, 0], [0, 0, 0]),
        ("cumulative", {"dim": 0, "reduce": "prod"}, [2, 0, 3, 0], [1, 8, 0, 0]),
        ("cumulative", {"dim": 0, "reduce": "max"}, [1, 3, 2, 3], [1, 2, 0, 1]),
        ("reduce_window", {"reduce": "max", "window": (2,)}, [3, 3, 1], [1, 1, 0]),
    ],
)
def test_gradient_at_ties_and_zeros(name, attrs, x, expected):
    x = np.array(x, np.float64)
    found = signature_of(KINDS[f"nn.{name}"], (Spec(x.shape, "f64"),), attrs)
    assert gradients(found, [x], np.ones(found.spec.shape))[0].tolist() == expected


@pytest.mark.filterwarnings("error")
def test_dropout_hashes_its_key_without_a_warning_of_overflow():
    x, key = np.ones(64, np.float32), np.array(12345, np.int32)
    dropped = DropoutOp.evaluate(x, key, rate=0.5, salt=7)
    assert set(dropped) == {0, 2}
