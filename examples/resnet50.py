"""Writes the IR of ResNet-50 with a large classifier, as a function that returns its loss.

    python examples/resnet50.py -o examples/resnet50.mlir
    python examples/resnet50.py --batch 16 --image 32 --classes 64 | parcomp-opt --auto-parallel

This is the variant of MindSpore's auto-parallel tests: a stage shrinks the image in its last
block, the classifier computes in f16, and the loss is spelled out op by op.
"""

import argparse
import sys

import parcomp
from parcomp import nn
from parcomp.ir.function import Function
from parcomp.support.files import write_text

OPTIONS = {"beta": 400.0, "elementwise_follow": True}


def conv(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, "same", bias=False)


class Bottleneck(nn.Layer):
    def __init__(self, inputs, outputs, stride):
        width = outputs // 4
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm(outputs)
        self.stride, self.widens = stride, inputs != outputs
        if self.widens:
            self.conv_down_sample = conv(inputs, outputs, 1, stride)
            self.bn_down_sample = nn.BatchNorm(outputs)

    def forward(self, x):
        y = nn.relu(self.bn1(self.conv1(x)), name="relu1")
        y = nn.relu(self.bn2(self.conv2(y)), name="relu2")
        y = self.bn3(self.conv3(y))
        if self.widens:
            x = self.bn_down_sample(self.conv_down_sample(x))
        elif self.stride > 1:
            x = nn.max_pool(x, window=1, stride=self.stride, padding="same")
        return nn.relu(y + x, name="relu3")


def stage(blocks, inputs, outputs, stride):
    middle = (Bottleneck(outputs, outputs, 1) for _ in range(blocks - 2))
    return nn.Sequential(
        Bottleneck(inputs, outputs, 1), *middle, Bottleneck(outputs, outputs, stride)
    )


class HalfDense(nn.Dense):
    """Keeps its parameters in f32 and computes in f16."""

    def forward(self, x):
        x = nn.cast(x, dtype="f16", name="cast_x")
        weight = nn.cast(self.weight, dtype="f16", name="cast_weight")
        y = nn.matmul(x, weight, transpose_b=True)
        return y + nn.cast(self.bias, dtype="f16", name="cast_bias")


class CrossEntropy(nn.Layer):
    def forward(self, logits, label):
        logits = logits.astype("f32")
        top = nn.reduce_max(logits, axes=(0, 1), keep_dims=True, name="max")
        exp = nn.exp(logits - top)
        log = nn.log(exp / nn.reduce_sum(exp, axes=1, keep_dims=True, name="sum_exp"))
        picked = log * nn.one_hot(label, depth=logits.shape[1])
        losses = nn.mul(-1, nn.reduce_sum(picked, axes=1, name="sum"), name="negate")
        return nn.reduce_mean(losses, axes=0, name="mean")


class ResNet50(nn.Layer):
    def __init__(self, classes):
        self.conv1, self.bn1 = conv(3, 64, 7, 2), nn.BatchNorm(64)
        self.max_pool = nn.MaxPool(3, 2, "same")
        self.layer1 = stage(3, 64, 256, 2)
        self.layer2 = stage(4, 256, 512, 2)
        self.layer3 = stage(6, 512, 1024, 2)
        self.layer4 = stage(3, 1024, 2048, 1)
        self.end_point = HalfDense(2048, classes)
        self.loss = CrossEntropy()

    def forward(self, x, label):
        x = self.max_pool(nn.relu(self.bn1(self.conv1(x)), name="relu"))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        x = nn.reduce_mean(x, axes=(2, 3), keep_dims=True, name="mean")
        return self.loss(self.end_point(nn.squeeze(x, axes=(2, 3), name="squeeze")), label)


def build(batch=256, image=224, classes=65_536):
    images, labels = nn.Batch((batch, 3, image, image)), nn.Batch((batch,), "i32")
    module = nn.trace(ResNet50(classes), images, labels)
    Function(module).set("parcomp.options", OPTIONS)
    return module


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--image", type=int, default=224, help="height and width")
    parser.add_argument("--classes", type=int, default=65_536)
    parser.add_argument("-o", "--output", help="the file to write; standard output if left out")
    args = parser.parse_args()
    if min(args.batch, args.image, args.classes) < 1:
        parser.error("--batch, --image and --classes must be at least 1")
    command = f"--batch {args.batch} --image {args.image} --classes {args.classes}"
    text = f"// Written by examples/resnet50.py {command}\n"
    text += parcomp.to_text(build(args.batch, args.image, args.classes))
    if args.output:
        write_text(args.output, text)
    else:
        sys.stdout.write(text)


if __name__ == "__main__":
    try:
        main()
    except parcomp.ParcompError as error:
        sys.exit(str(error))
