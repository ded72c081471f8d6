"""Trains LeNet-5 on 8 simulated devices, and checks the loss curve against one device's.

    python examples/train_lenet.py

The data are the 1,797 handwritten digits that scikit-learn ships (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository). Needs `pip install parcomp[examples]`.
"""

import argparse
import itertools
import sys

import numpy as np
from scipy.ndimage import zoom

import parcomp
from parcomp import nn

try:
    from sklearn.datasets import load_digits
    from tqdm import tqdm
except ImportError as missing:
    sys.exit(f"error: {missing}; run: pip install 'parcomp[examples]'")

BATCH, HELD_OUT = 64, 360
COMPARED_STEPS, MAX_DRIFT, MIN_ACCURACY = 20, 1e-4, 0.95


class LeNet5(nn.Layer):
    def __init__(self):
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.pool = nn.MaxPool(2)
        self.fc1, self.fc2, self.fc3 = nn.Dense(400, 120), nn.Dense(120, 84), nn.Dense(84, 10)

    def forward(self, images):
        x = self.pool(nn.relu(self.conv1(images)))
        x = self.pool(nn.relu(self.conv2(x)))
        x = nn.relu(self.fc1(nn.flatten(x)))
        return self.fc3(nn.relu(self.fc2(x)))

    def loss(self, images, labels):
        return nn.cross_entropy(self(images), labels)


def digits():
    """The training set and the held-out set, enlarged from 8 x 8 to LeNet's 32 x 32."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images = zoom(data.images[order, None] / 8 - 0.6, (1, 1, 4, 4), order=1).astype(np.float32)
    labels = data.target[order].astype(np.int32)
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def batches(images, labels):
    rng = np.random.default_rng(1)
    while True:
        order = rng.permutation(len(labels))
        for chosen in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            yield images[chosen], labels[chosen]


def train(data, steps, label, **options):
    net = LeNet5()
    inputs = nn.Batch((BATCH, 1, 32, 32)), nn.Batch((BATCH,), "i32")
    optimizer = parcomp.Momentum(learning_rate=0.02)
    step = nn.parallelize(net.loss, *inputs, optimizer=optimizer, **options)
    losses = []
    progress = tqdm(itertools.islice(batches(*data), steps), f"{label:13}", steps, unit="step")
    for batch in progress:
        losses.append(float(step(*batch)))
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    return net, np.array(losses)


def accuracy(net, images, labels, **options):
    logits = nn.parallelize(net, images, **options)(images)
    return np.mean(logits.argmax(axis=1) == labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--steps", type=int, default=132)
    parser.add_argument("--engine", default="numpy")
    args = parser.parse_args()
    if args.steps < COMPARED_STEPS:
        parser.error(f"--steps must be at least {COMPARED_STEPS}")
    data, held_out = digits()
    _, alone = train(data, COMPARED_STEPS, "one device", devices=1)
    passed = True
    for mode in "data-parallel", "auto":
        options = {"devices": args.devices, "mode": mode, "engine": args.engine}
        net, losses = train(data, args.steps, mode, **options)
        drift = np.abs(losses[:COMPARED_STEPS] - alone).max()
        score = accuracy(net, *held_out, **options)
        print(
            f"{mode} on {args.devices} devices: held-out accuracy {score:.1%}; the first "
            f"{COMPARED_STEPS} losses are within {drift:.1e} of one device's"
        )
        passed &= bool(drift <= MAX_DRIFT and score > MIN_ACCURACY)
    return 0 if passed else f"failed: needs over {MIN_ACCURACY:.0%} and a drift within {MAX_DRIFT}"


if __name__ == "__main__":
    try:
        sys.exit(main())
    except parcomp.ParcompError as error:
        sys.exit(str(error))
