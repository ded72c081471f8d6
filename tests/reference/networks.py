"""The networks of the reference cases.

They restate the auto-parallel unit tests of MindSpore (Apache-2.0, copyright Huawei Technologies
Co., Ltd). Each function returns a fresh module.
"""

from examples.resnet50 import ResNet50
from parcomp import Spec, nn
from parcomp.nn import Batch


def data(*shapes):
    return [Spec(shape, "f32") for shape in shapes]


def weight(*shape, dtype="f32"):
    return nn.Parameter(shape, "xavier", dtype)


def losses(logits, label, counts=None):
    labels = nn.one_hot(label, depth=logits.shape[1], strategy=counts and [counts, [], []])
    return nn.softmax_cross_entropy(logits, labels, strategy=counts and [counts, counts])


def add_relu():
    def network(x, y):
        return nn.relu((x + y).shard([[8, 1], [8, 1]])).shard([[1, 1]])

    return nn.trace(network, *data((128, 32), (128, 32)))


def transposed_classifier(size, matmul=None, rows=None):
    w = weight(128, size)

    def network(x, label):
        logits = nn.transpose(
            nn.matmul(x, w, strategy=matmul), perm=(1, 0), strategy=rows and [rows]
        )
        return losses(logits, label, rows)

    return nn.trace(network, Batch((size, 128)), Batch((size,), "i32"))


def broadcast_both():
    return nn.trace(lambda x, y, b: (x @ y) // b, *data((64, 32), (32, 1), (1, 64)))


def common_parameter(inputs):
    w = weight(64, 64, dtype="f16")

    def network(*xs):
        first = xs[0] @ w.astype("f32")
        return (xs[inputs // 2] @ w.astype("f32")) @ first

    return nn.trace(network, *data(*[(64, 64)] * inputs))


def double_star_cast():
    def network(x, y, z, w):
        first, second = x @ y, z @ w
        return second.astype("f16") @ first.astype("f16")

    return nn.trace(network, *data((32, 8), (8, 16), (8, 16), (16, 32)))


def double_subgraphs():
    wd, wt = weight(8, 8, 8, 8), weight(8, 8, 8, 8)

    def network(x):
        shared = nn.relu(x * wd * wt)
        return shared.sum(3), shared.mean(3)

    return nn.trace(network, *data((8, 8, 8, 8)))


def two_towers():
    short, tall = (
        nn.Sequential(*(nn.Dense(128, 128, bias=False) for _ in range(depth))) for depth in (4, 8)
    )
    return nn.trace(
        lambda x, label: losses(short(x) + tall(x), label), Batch((128, 128)), Batch((128,), "i32")
    )


def l2_loss(strategy=None):
    return nn.trace(lambda x: nn.l2_loss(x, strategy=strategy), Batch((32, 8, 8)))


def lenet5():
    net = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, bias=False), nn.relu, nn.MaxPool(2)),
        *(nn.Conv2d(6, 16, 5, bias=False), nn.relu, nn.MaxPool(2), nn.flatten),
        *(nn.Dense(400, 120), nn.relu, nn.Dense(120, 84), nn.relu, nn.Dense(84, 10)),
    )
    return nn.trace(
        lambda x, label: nn.softmax_cross_entropy(net(x), label),
        Batch((8, 1, 32, 32)),
        Batch((8, 10)),
    )


def matmul_sub():
    def network(x, y, b):
        return ((x @ y).shard([[2, 2], [2, 2]]) - b).shard([[4, 2], [4, 2]])

    return nn.trace(network, *data((64, 32), (32, 64), (64, 64)))


def mul_prelu():
    images = 16, 3, 128, 32
    return nn.trace(lambda x, y, b: nn.prelu(x * y, b), *data(images, images, (3,)))


def prelu_parameter():
    w = weight(4)
    return nn.trace(lambda x: nn.prelu(x, nn.relu(w)), *data((4, 4, 32, 64)))


def resnet50(classes):
    return nn.trace(ResNet50(classes), Batch((256, 3, 224, 224)), Batch((256,), "i32"))


def two_batch_norm():
    first, second = nn.BatchNorm(64), nn.BatchNorm(64)

    def network(x):
        return second(nn.relu(first(x)) + nn.constant(1.0, shape=x.shape))

    return nn.trace(network, *data((64, 64)), training=False)


def two_matmul(then=lambda x: x):
    return nn.trace(lambda x, y, b: then(x @ y @ b), *data((128, 32), (32, 64), (64, 64)))
