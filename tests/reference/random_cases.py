"""Small random networks in the case format, with each op's factors for the slow model."""

import math

from tests.reference.slow_model import Model, strategy_of

KINDS = [
    *("matmul", "matmul", "matmul", "add", "sub", "mul", "div", "floor_div", "relu", "exp", "log"),
    *("cast", "prelu", "transpose", "squeeze", "flatten", "reduce_sum", "reduce_mean"),
    *("reduce_max", "l2_loss", "one_hot", "softmax_cross_entropy", "conv2d", "max_pool"),
    "batch_norm",
]


class Network:
    def __init__(self, rng, devices):
        self.rng, self.devices, self.inputs, self.ops = rng, devices, [], []

    def size(self):
        return self.rng.choice([1, 2, 3, 4, 12, self.devices, self.devices, 8 * self.devices])

    def input(self, shape, dtype, roles=("data", "batch", "parameter", "parameter", "constant")):
        splits = shape and shape[0] % self.devices == 0
        role = self.rng.choice([role for role in roles if splits or role != "batch"])
        entry = {"name": f"in{len(self.inputs)}", "shape": shape, "dtype": dtype, "role": role}
        trainable = role == "parameter" and self.rng.random() < 0.8
        self.inputs.append(entry | {"trainable": trainable, "value": 1.0})
        return self.inputs[-1]

    def operand(self, shape, dtype):
        known = [x for x in self.inputs + self.ops if (x["shape"], x["dtype"]) == (shape, dtype)]
        return (
            self.rng.choice(known)
            if known and self.rng.random() < 0.6
            else self.input(shape, dtype)
        )

    def add(self, kind, operands, shape, factors, dtype=None, **attrs):
        self.ops.append(
            {"name": f"op{len(self.ops)}", "kind": kind, "operands": [x["name"] for x in operands]}
            | {"attrs": attrs, "shape": shape, "dtype": dtype or operands[0]["dtype"]}
            | {"factors": factors}
        )

    def add_by_batch(self, kind, operands, shape, batched=1, **attrs):
        shapes = [*(x["shape"] for x in operands), shape]
        dims = [[None] * len(shape) for shape in shapes]
        for own in (*dims[:batched], dims[-1]):
            own[0] = 0
        self.add(kind, operands, shape, [shape[:1], *dims], **attrs)

    def grow(self, x, kind):
        """Adds such an op if `x` suits it."""
        rng, shape, dtype = self.rng, x["shape"], x["dtype"]
        dims = list(range(len(shape)))
        if kind in ("relu", "exp", "log"):
            self.add(kind, [x], shape, [shape, dims, dims])
        elif kind == "cast":
            to = rng.choice(["float16", "float32"])
            self.add(kind, [x], shape, [shape, dims, dims], to, to=to)
        elif kind in ("add", "sub", "mul", "div", "floor_div"):
            self.broadcasting(x, kind)
        elif kind == "l2_loss":
            self.add(kind, [x], [], [shape, dims, []])
        elif kind == "transpose" and shape:
            perm = rng.sample(dims, len(dims))
            self.add(kind, [x], [shape[d] for d in perm], [shape, dims, perm], perm=perm)
        elif kind == "squeeze" and 1 in shape:
            kept = [d for d in dims if d != shape.index(1)]
            self.add(
                kind, [x], [shape[d] for d in kept], [shape, dims, kept], axes=[shape.index(1)]
            )
        elif kind.startswith("reduce") and shape:
            axes, keep = sorted(rng.sample(dims, rng.randint(1, len(dims)))), rng.random() < 0.5
            kept = [None if d in axes else d for d in dims if keep or d not in axes]
            sizes = [1 if d is None else shape[d] for d in kept]
            self.add(kind, [x], sizes, [shape, dims, kept], axes=axes, keep_dims=keep)
        elif kind == "prelu" and len(shape) > 1:
            size = rng.choice([1, shape[1]])
            slope = [1 if size > 1 else None]
            self.add(kind, [x, self.operand([size], dtype)], shape, [shape, dims, slope, dims])
        elif kind == "flatten" and len(shape) > 1:
            self.add_by_batch(kind, [x], [shape[0], math.prod(shape[1:])])
        elif kind == "batch_norm" and len(shape) in (2, 4):
            vectors = [self.input(shape[1:2], dtype, ["parameter"]) for _ in range(4)]
            self.add_by_batch(kind, [x, *vectors], shape, training=rng.random() < 0.5, epsilon=1e-5)
        elif len(shape) == 2:
            self.on_matrix(x, kind)
        elif len(shape) == 4 and kind in ("conv2d", "max_pool"):
            self.on_image(x, kind)

    def broadcasting(self, x, kind):
        other = [self.size() if n == 1 else self.rng.choice([1, n, n]) for n in x["shape"]]
        operands = [x, self.operand(other[self.rng.choice([0, 0, 1]) :], x["dtype"])]
        self.rng.shuffle(operands)
        padded = [[1] * (len(other) - len(y["shape"])) + y["shape"] for y in operands]
        shape = list(map(max, *padded))
        dims = [
            [d if n > 1 else None for d, n in enumerate(y["shape"], len(shape) - len(y["shape"]))]
            for y in operands
        ]
        self.add(kind, operands, shape, [shape, *dims, list(range(len(shape)))])

    def on_matrix(self, x, kind):
        shape, dtype = x["shape"], x["dtype"]
        if kind == "matmul":
            a, b = (self.rng.choice([1, -1]) for _ in range(2))
            (i, k), j = shape[::a], self.size()
            operands = [x, self.operand([k, j][::b], dtype)]
            factors = [[i, k, j], [0, 1][::a], [1, 2][::b], [0, 2]]
            self.add(kind, operands, [i, j], factors, transpose_a=a < 0, transpose_b=b < 0)
        elif kind == "softmax_cross_entropy":
            self.add_by_batch(kind, [x, self.operand(shape, dtype)], shape[:1], batched=2)
        elif kind == "one_hot":
            scalars = [self.input([], dtype, ["constant", "data"]) for _ in range(2)]
            operands = [self.input(shape[:1], "int32", ["data", "batch"]), *scalars]
            self.add(kind, operands, shape, [shape, [0], [], [], [0, 1]], dtype, depth=shape[1])

    def on_image(self, x, kind):
        (batch, channels, *space), rng = x["shape"], self.rng
        window, stride = [rng.randint(1, min(n, 3)) for n in space], [rng.randint(1, 2), 1]
        attrs = {"stride": stride, "padding": rng.choice(["same", "valid"])}
        lost = [k if attrs["padding"] == "valid" else 1 for k in window]
        space = [(n - k) // step + 1 for n, k, step in zip(space, lost, stride)]
        if kind == "max_pool":
            self.add_by_batch(kind, [x], [batch, channels, *space], window=window, **attrs)
        else:
            weight = self.operand([self.size(), channels, *window], x["dtype"])
            self.add_by_batch(kind, [x, weight], [batch, weight["shape"][0], *space], **attrs)


def random_case(rng):
    devices = rng.choice([1, 2, 4, 4, 6, 8, 8, 12])
    net, length = Network(rng, devices), rng.randint(1, 4)
    net.input(
        [net.size() for _ in range(rng.choice([1, 2, 2, 2, 3, 4]))], "float32", ["data", "batch"]
    )
    while len(net.ops) < length:
        net.grow(rng.choice((net.inputs[:1] + net.ops)[-2:]), rng.choice(KINDS))
    used = {name for op in net.ops for name in op["operands"]}
    options = {
        "beta": rng.choice([0.5, 20.0, 260.0]),
        "elementwise_follow": rng.random() < 0.3,
        "fully_use_devices": rng.random() < 0.8,
        "fusion_algorithm": rng.randint(1, 2),
        "fusion_times": rng.randint(2, 4),
        "fusion_tail_percent": rng.choice([0, 0.1, 0.5]),
        "fusion_tail_time": rng.choice([0.2, 5.0]),
        "fusion_computation_time": rng.choice([0.001, 0.1]),
    }
    case = {
        "mode": rng.choice(["auto", "auto", "auto", "semi_auto", "data_parallel"]),
        "devices": devices,
        "rank": rng.randrange(devices),
        "options": options,
        "inputs": net.inputs,
        "ops": net.ops,
        "outputs": [op["name"] for op in net.ops if op["name"] not in used],
        "loss": "outputs",
    }
    options["tensor_slice_align"], options["tensor_slice_align_size"] = rng.random() < 0.2, 4
    options["device_memory_capacity"] = rng.choice([2**34, 2 ** rng.randint(6, 13)])
    for op in net.ops:
        counts = rng.choice(Model(case | {"mode": "auto"}).candidates(op))
        if rng.random() < 0.2 and math.prod(counts) in (1, devices):
            op |= {"counts": counts, "strategy": strategy_of(op, counts)}
    return case
