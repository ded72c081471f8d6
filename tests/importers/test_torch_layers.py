"""Every layer of `torch.nn`, alone and in a `Sequential`, against the layer itself.

Alone it is imported as `from_torch` does. In a `Sequential` it is traced as `auto_shard` does, for
two ranks at once, so each rank's result must be what the layer gives for that rank's input.
"""

import copy
import inspect

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.utils import _pytree as pytree

import parcomp
from parcomp.dialects.opaque import OpaqueOp
from parcomp.engines import interpreter
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.torch.calls import Call
from parcomp.torch.pieces import held_by
from parcomp.torch.tracing import Tracer

CPU = torch.device("cpu")
MATRIX, SEQUENCE = (3, 4), (3, 2, 4)


def image(dims):
    return (2, 4, *(4,) * dims)


def labels(*shape):
    return lambda: torch.randint(4, shape)


def signs():
    return torch.randint(2, MATRIX) * 2.0 - 1


def chances():
    return torch.rand(MATRIX)


def _layers():
    """By name: the arguments of the layer, and then a shape or a maker for each input."""
    plain = """CELU ELU Flatten GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity
        LeakyReLU LogSigmoid Mish PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink
        Softsign Tanh Tanhshrink Dropout AlphaDropout"""
    pairs = "CosineSimilarity PairwiseDistance HuberLoss L1Loss MSELoss SmoothL1Loss PoissonNLLLoss"
    table = dict.fromkeys(plain.split(), ((), MATRIX))
    table |= dict.fromkeys(pairs.split(), ((), MATRIX, MATRIX))
    table |= dict.fromkeys(("Softmax", "Softmin", "LogSoftmax"), ((1,), MATRIX))
    table |= dict.fromkeys(("LayerNorm", "RMSNorm", "SyncBatchNorm"), ((4,), MATRIX))
    table |= dict.fromkeys(("RNN", "GRU", "LSTM"), ((4, 3), SEQUENCE))
    table |= dict.fromkeys(("Linear", "RNNCell", "GRUCell", "LSTMCell"), ((4, 3), MATRIX))
    table |= dict.fromkeys(("Embedding", "EmbeddingBag"), ((4, 3), labels(3, 2)))
    table |= dict.fromkeys(
        ("CrossEntropyLoss", "NLLLoss", "MultiMarginLoss"), ((), MATRIX, labels(3))
    )
    table |= dict.fromkeys(("HingeEmbeddingLoss", "SoftMarginLoss"), ((), MATRIX, signs))
    by_chance = "BCEWithLogitsLoss", "KLDivLoss", "MultiLabelSoftMarginLoss"
    table |= dict.fromkeys(by_chance, ((), MATRIX, chances))
    triplets = "TripletMarginLoss", "TripletMarginWithDistanceLoss"
    table |= dict.fromkeys(triplets, ((), MATRIX, MATRIX, MATRIX))
    of_two = """ChannelShuffle PixelShuffle PixelUnshuffle LocalResponseNorm CrossMapLRN2d Unfold"""
    table |= dict.fromkeys(of_two.split(), ((2,), image(2)))
    resizing = "Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d"
    table |= dict.fromkeys(resizing, ((6,), image(2)))
    for dims in (1, 2, 3):
        by_family = {
            "Conv ConvTranspose": (4, 2, 3),
            "AdaptiveAvgPool AdaptiveMaxPool AvgPool MaxPool": (2,),
            "BatchNorm InstanceNorm": (4,),
            "CircularPad ReflectionPad ReplicationPad ZeroPad": (1,),
            "ConstantPad LPPool": (2, 2),
            "Dropout": (),
        }
        for families, arguments in by_family.items():
            table |= {f"{name}{dims}d": (arguments, image(dims)) for name in families.split()}
        table[f"MaxUnpool{dims}d"] = (
            (2,),
            (2, 4, *(1,) * dims),
            lambda d=dims: torch.randint(2, (2, 4, *(1,) * d)),
        )
    block = 4, 2, 8, 0.0
    return table | {
        "AdaptiveLogSoftmaxWithLoss": ((4, 4, [2], 2.0), MATRIX, labels(3)),
        "BCELoss": ((), chances, chances),
        "Bilinear": ((4, 4, 2), MATRIX, MATRIX),
        "CTCLoss": (
            (),
            SEQUENCE,
            lambda: torch.randint(1, 4, (2, 1)),
            lambda: (3, 3),
            lambda: (1, 1),
        ),
        "CosineEmbeddingLoss": ((), MATRIX, MATRIX, lambda: signs()[:, 0]),
        "FeatureAlphaDropout": ((), image(2)),
        "Fold": (((3, 3), 2), (2, 4, 4)),
        "FractionalMaxPool2d": ((2, 2), image(2)),
        "FractionalMaxPool3d": ((2, 2), image(3)),
        "GaussianNLLLoss": ((), MATRIX, MATRIX, chances),
        "GroupNorm": ((2, 4), image(1)),
        "LinearCrossEntropyLoss": ((4, 4), MATRIX, labels(3)),
        "MarginRankingLoss": ((), MATRIX, MATRIX, signs),
        "MultiLabelMarginLoss": ((), MATRIX, labels(3, 4)),
        "MultiheadAttention": ((4, 2), SEQUENCE, SEQUENCE, SEQUENCE),
        "Softmax2d": ((), image(2)),
        "Threshold": ((0.1, 2.0), MATRIX),
        "Transformer": ((4, 2, 1, 1, 8, 0.0), SEQUENCE, SEQUENCE),
        "TransformerDecoder": ((nn.TransformerDecoderLayer(*block), 1), SEQUENCE, SEQUENCE),
        "TransformerDecoderLayer": (block, SEQUENCE, SEQUENCE),
        "TransformerEncoder": ((nn.TransformerEncoderLayer(*block), 1), SEQUENCE),
        "TransformerEncoderLayer": (block, SEQUENCE),
        "Unflatten": ((1, (2, 2)), MATRIX),
    }


LAYERS = _layers()
NO_LAYERS = [
    "Container",
    "DataParallel",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss2d",
    "ParameterDict",
    "ParameterList",
    "RNNBase",
    "RNNCellBase",
    "Sequential",
]
RANDOM = ("Dropout", "RReLU", "Fractional")
FALLING_BACK = {"AdaptiveLogSoftmaxWithLoss", "CTCLoss", "CrossMapLRN2d", "GaussianNLLLoss"}
"""PyTorch cannot export these."""
REFUSED_ALONE = {*FALLING_BACK, "FractionalMaxPool2d", "FractionalMaxPool3d", "RReLU"}
"""`from_torch` also refuses an op that it lacks, which `auto_shard` runs as it is."""


class Spread(nn.Module):
    """A `Sequential` passes on one value, so a layer of several inputs gets them from a tuple."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input):
        return self.layer(*input)


def made(name):
    torch.manual_seed(0)
    arguments, *_ = LAYERS[name]
    kind = getattr(nn, name)
    in_place = {"inplace": True} if "inplace" in inspect.signature(kind).parameters else {}
    return kind(*arguments, **in_place).train(name != "SyncBatchNorm")


def inputs_of(name):
    return tuple(torch.randn(x) if isinstance(x, tuple) else x() for x in LAYERS[name][1:])


def expected_of(model, inputs):
    outputs = pytree.tree_leaves(copy.deepcopy(model)(*copy.deepcopy(inputs)))
    return [x.detach().numpy() for x in outputs if x is not None]


def assert_alike(name, results, expected):
    for result, wanted in zip(results, expected):
        assert result.shape == wanted.shape
        if not any(word in name for word in RANDOM):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)


def test_the_table_has_every_layer():
    kinds = (
        name for name, x in vars(nn).items() if inspect.isclass(x) and issubclass(x, nn.Module)
    )
    assert {name for name in kinds if not name.startswith("Lazy")} - set(NO_LAYERS) == set(LAYERS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_alone(name):
    layer, inputs = made(name), inputs_of(name)
    if name in REFUSED_ALONE:
        with pytest.raises(ParcompError, match=r"unsupported op|torch\.export cannot trace"):
            parcomp.from_torch(layer, inputs)
        return
    program = parcomp.parallelize(
        parcomp.from_torch(layer, inputs), devices=1, cost_model="classic"
    )
    results = program.run([x.numpy() for x in inputs if torch.is_tensor(x)])
    assert_alike(name, results, expected_of(layer, inputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_in_a_sequential_for_two_ranks(name):
    layer, by_rank = made(name), [inputs_of(name), inputs_of(name)]
    if len(by_rank[0]) > 1:
        model, by_rank = nn.Sequential(Spread(layer)), [(inputs,) for inputs in by_rank]
    elif by_rank[0][0].is_floating_point():
        width = by_rank[0][0].shape[-1]
        model = nn.Sequential(nn.Linear(width, width), layer)
    else:
        model = nn.Sequential(layer, nn.Linear(3, 3))
    calls, tensors = zip(*(Call.of((inputs, {}), CPU) for inputs in by_rank))
    try:
        trace = Tracer(model, model.forward, CPU, stacked_ranks=2).trace(calls[0])
    except ParcompError:
        trace = None
    assert (trace is None or trace.unfaithful is not None) == (name in FALLING_BACK)
    if name in FALLING_BACK:
        return
    function, expected = Function(trace.module), [expected_of(model, x) for x in by_rank]
    expected = list(map(np.stack, zip(*expected)))
    if any(isinstance(op, OpaqueOp) for op in function.ops):
        assert [spec.shape for spec in function.output_specs] == [x.shape for x in expected]
        return
    held = {key: x.detach().numpy() for key, x in held_by(model).items()}
    arrays = [torch.stack(pair).numpy() for pair in zip(*tensors)]
    arrays += [held.get(key, np.int32([1, 2])) for key in trace.names[trace.inputs :]]
    assert_alike(name, interpreter.interpret(trace.module, arrays), expected)
