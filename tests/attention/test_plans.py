"""What attention costs, and the context parallelism that the search finds."""

import numpy as np
import pytest

import parcomp
from parcomp import nn
from parcomp.dialects.nn.attention import Attention, AttentionOp
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.op import signature_of
from parcomp.sharding.layout import Axis
from parcomp.sharding.rule import Placement
from tests.op_examples import t


def rule_of(queries, keys, **form):
    specs = (parcomp.Spec((rows, 1), "f32") for rows in (queries, keys, keys))
    return signature_of(AttentionOp, tuple(specs), {"scale": 1.0, **form}).rule


def visible(queries, keys, offset, window):
    ahead = np.arange(keys) - np.arange(queries)[:, None] - offset
    before, after = (np.inf if n < 0 else n for n in window)
    return (-before <= ahead) & (ahead <= after)


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_counts_the_scores_that_are_seen(seed):
    rng = np.random.default_rng(seed)
    queries, keys = map(int, rng.integers(100, 400, 2))
    form = {
        "offset": int(rng.integers(-50, 50)),
        "window": rng.choice([-1, 0, 30, 200], 2).tolist(),
    }
    scores = rule_of(queries, keys, **form).flops / 4
    # Each of the two edges of the band may count half of its scores.
    assert abs(scores - visible(queries, keys, **form).sum()) <= queries / 2


@pytest.mark.parametrize(("length", "ways"), [(4096, 2), (4096, 8), (4099, 3), (1001, 4)])
def test_every_device_has_an_equal_share_of_causal_work(length, ways):
    rule = rule_of(length, length, causal=True)
    assert rule.share(Placement(((Axis(ways, 1),),))) == pytest.approx(1 / ways, rel=0.01)


def test_a_short_window_is_balanced_as_it_is():
    assert not rule_of(4096, 4096, causal=True, window=(63, 0)).zigzags((Axis(4, 1),))


def one_long_sequence(heads, key_heads, length):
    width, b = 128, parcomp.Builder()
    sizes = [heads * width, key_heads * width, key_heads * width]
    x = b.input(parcomp.Spec((1, length, 4096), "bf16"))
    weights = [b.input(parcomp.Spec((4096, size), "bf16")) for size in sizes]
    qkv = [
        b.reshape(b.matmul(x, w), shape=(1, length, n // width, width))
        for w, n in zip(weights, sizes)
    ]
    y = b.attention(*(b.transpose(h, perm=(0, 2, 1, 3)) for h in qkv), scale=0.1, causal=True)
    arguments = [parcomp.Argument("x"), *(parcomp.Argument(n, "parameter") for n in "qkv")]
    return parcomp.build(b, arguments, [b.l2_loss(y)])


@pytest.mark.parametrize("length", [65536, 65531])
def test_the_search_splits_the_queries_of_attention_with_few_heads(length):
    program = parcomp.parallelize(one_long_sequence(1, 1, length), cluster="h100:8", train=True)
    ops = [op for op in Function(program.lowered).walk() if isinstance(op, Attention)]
    assert [op.signature.attrs["shards"] for op in ops] == [8, 8]
    words = " ".join(str(program.plan).split())
    assert "context parallel 8 ways" in words
    assert "attention splits its queries 8 ways and gathers its keys, balanced in a zigzag" in words
    assert program.plan.lower_bound <= program.plan.step_seconds


def test_the_summary_names_an_all_to_all_from_the_sequence_to_the_heads():
    module = one_long_sequence(32, 8, 65536)
    ops = Function(module).ops
    pins = {op.label: [[1, 8, 1], [1, 1]] for op in ops if op.name == "nn.matmul"}
    program = parcomp.parallelize(module, cluster="h100:8", pins=pins)
    assert "all_to_all" in {collective.kind for collective in program.plan.collectives}
    words = " ".join(str(program.plan).split())
    assert "context parallel 8 ways" in words and "tensor parallel" not in words
    assert "attention exchanges the sequence for heads 8 ways (Ulysses)" in words


def test_a_window_shortens_the_step():
    def seconds(**form):
        spec = parcomp.Spec((1, 8, 32768, 128), "bf16")
        module = nn.trace(lambda *qkv: nn.attention(*qkv, scale=0.1, **form), spec, spec, spec)
        return parcomp.parallelize(module, cluster="h100:1").plan.step_seconds

    whole = seconds()
    assert seconds(causal=True) == pytest.approx(whole / 2, rel=0.02)
    assert seconds(causal=True, window=(2047, 0)) == pytest.approx(whole / 16, rel=0.05)


QKV = "4x6x2xf32 2x7x2xf32 2x7x2xf32"


@pytest.mark.parametrize(
    ("operands", "attrs", "message"),
    [
        ("4x6x2xf32 3x7x2xf32 3x7x2xf32", {}, "must divide the query's"),
        (f"{QKV} 1x6x7xi1", {}, "the bias is i1; cast it"),
        (f"{QKV} 1x6x7xi1", {"roles": "masks"}, "there is no role 'masks'"),
        (f"{QKV} 1x6x7xi1", {"roles": "mask bias"}, "names 2 operands, and 1 follow"),
        (f"{QKV} 1x6x1xi32", {"roles": "query_segment"}, "needs a key_segment"),
        (f"{QKV} 1x6x7xi32 1x1x7xi32", {"roles": "query_segment key_segment"}, r"\[4, 6, 1\]"),
        (QKV, {"window": (5,)}, "give the keys before and after"),
        (QKV, {"dropout": 0.1}, "one seeds operand"),
        (QKV, {"soft_cap": -1.0}, "soft_cap must be positive"),
    ],
)
def test_refusals(operands, attrs, message):
    specs = tuple(t(text).spec for text in operands.split())
    with pytest.raises(ParcompError, match=message):
        signature_of(AttentionOp, specs, {"scale": 1.0, **attrs})
