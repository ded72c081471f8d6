"""Random attention with all its options, and what eager PyTorch makes of it when written out."""

import math
from dataclasses import dataclass, field

import numpy as np

import parcomp
from parcomp.dialects.nn.attention import Dropout, attend
from parcomp.dialects.nn.dropout import DropoutOp
from parcomp.ir.attributes import spec_of
from parcomp.sharding.spec import Spec, dtype_of

DROPOUT_KEY, DROPOUT_SALT = 11, 3


@dataclass
class Problem:
    """`floats` are the query, the key, the value and the biases. `g` weighs the result."""

    floats: list
    g: np.ndarray
    options: dict
    masks: list = field(default_factory=list)
    segments: list = field(default_factory=list)
    positions: list = field(default_factory=list)
    rate: float = 0.0

    @property
    def arrays(self):
        key = [np.array(DROPOUT_KEY, np.int32)] if self.rate else []
        return [*self.floats, self.g, *self.masks, *self.segments, *self.positions, *key]

    def program(self, devices=1, **options):
        """It gives a loss, the result, and the gradient of each float."""
        b = parcomp.Builder()
        inputs = iter([b.input(Spec(x.shape, dtype_of(x))) for x in self.arrays])
        (q, k, v, *biases), (g,), masks, segments, positions = (
            [next(inputs) for _ in group]
            for group in (self.floats, [self.g], self.masks, self.segments, self.positions)
        )
        ndim = spec_of(q).ndim
        y = attend(
            b,
            q,
            k,
            v,
            biases=biases,
            masks=masks,
            segments=[segments] if segments else [],
            positions=[positions] if positions else [],
            dropout=Dropout(next(inputs), self.rate, DROPOUT_SALT) if self.rate else None,
            name="attention",
            **self.options,
        )
        loss = b.reduce_sum(b.mul(y, g), axes=tuple(range(ndim)))
        names = [f"x{i}" for i in range(len(self.arrays))]
        module = parcomp.build(b, list(map(parcomp.Argument, names)), [loss, y])
        if devices > 1:
            options["pins"] = {"attention": self._split_queries(module, devices)}
        objective = parcomp.Objective(wrt=names[: len(self.floats)])
        return parcomp.parallelize(
            module, devices=devices, objectives=[objective], mode="propagate", **options
        )

    def _split_queries(self, module, devices):
        (op,) = (op for op in module.walk() if getattr(op, "label", "") == "attention")
        counts = [[1] * spec.ndim for spec in op.signature.operands]
        for slot, dim in op.signature.rule.query_dims.items():
            if slot >= 0:
                counts[slot][dim] = devices
        return counts

    def expected(self):
        import torch

        q, k, v, *biases = leaves = [
            torch.tensor(x.astype(np.float64), requires_grad=True) for x in self.floats
        ]
        for dim in range(q.ndim - 2):
            k, v = (x.repeat_interleave(q.shape[dim] // x.shape[dim], dim) for x in (k, v))
        options = self.options
        scores = q @ k.mT * options["scale"]
        if cap := options.get("soft_cap"):
            scores = cap * torch.tanh(scores / cap)
        scores = scores + sum(biases)
        ahead = np.arange(k.shape[-2]) - np.arange(q.shape[-2])[:, None] - options.get("offset", 0)
        before, after = (math.inf if n < 0 else n for n in options.get("window", (-1, -1)))
        visible = (-before <= ahead) & (ahead <= (0 if options.get("causal") else after))
        for mask in self.masks:
            visible = visible & mask
        if self.segments:
            visible = visible & (self.segments[0] == self.segments[1])
        if self.positions:
            visible = visible & (self.positions[0] >= self.positions[1])
        visible = torch.tensor(visible) & (scores > -math.inf)
        weights = torch.where(visible, scores, -1e300).softmax(-1)
        if options.get("blind", "zero") == "zero":
            weights = weights * visible
        if self.rate:
            ones, key = np.ones(weights.shape), np.array(DROPOUT_KEY)
            weights = weights * torch.tensor(
                DropoutOp.evaluate(ones, key, rate=self.rate, salt=DROPOUT_SALT)
            )
        y = weights @ v
        loss = (y * torch.tensor(self.g.astype(np.float64))).sum()
        return [x.detach().numpy() for x in (loss, y, *torch.autograd.grad(loss, leaves))]

    def check(self, found, tolerance=2e-4):
        for number, (ours, theirs) in enumerate(zip(found, self.expected(), strict=True)):
            if number:  # The loss sums too many roundings.
                message = f"result {number} with {self.options}"
                np.testing.assert_allclose(
                    ours.astype(float), theirs, tolerance, tolerance, err_msg=message
                )


def plain(query, key, dtype=np.float32, depth=None, seed=0, **options):
    rng, depth = np.random.default_rng(seed), depth or key[-1]
    shapes = query, key, (*key[:-1], depth), (*query[:-1], depth)
    *floats, g = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    return Problem(floats, g, {"scale": query[-1] ** -0.5, **options})


def drawn(seed):
    """Long enough for several tiles, and of a length that they do not divide."""
    rng = np.random.default_rng(seed)

    def one(*choices):
        return choices[rng.integers(len(choices))]

    def thin(*shape):
        return tuple(one(1, size) for size in shape)

    lead, shared = one(((2, 4), (2, 2)), ((1, 2, 2), (1, 2, 1)), ((2, 2), (1, 2)), ((3,), (3,)))
    queries = one(131, 200, 256)
    keys = one(queries, queries, 150, 290)
    problem = plain(
        (*lead, queries, 8),
        (*shared, keys, 8),
        depth=one(8, 8, 5, 12),
        seed=seed,
        causal=one(True, True, False),
        offset=one(0, 0, keys - queries),
        window=one((-1, -1), (-1, -1), (40, 0), (70, 9)),
        soft_cap=one(0, 0, 0, 1.5),
    )
    for _ in range(one(0, 0, 1, 1, 2)):
        bias = rng.standard_normal(thin(*lead, queries, keys)).astype(np.float32)
        problem.floats.append(np.where(rng.random(bias.shape) < one(0, 0.3), -np.inf, bias))
    if one(0, 0, 1):
        problem.masks = [rng.random((*thin(*lead, queries), keys)) < 0.6]
    for ids in (problem.segments, problem.positions):
        if one(0, 0, 0, 1):
            line = np.sort(rng.integers(0, 4, (lead[0], *[1] * len(lead), 290), np.int32))
            ids += [line[..., :queries].mT.copy(), line[..., :keys].copy()]
    problem.rate = one(0, 0, 0, 0, 0.3)
    if not problem.rate and len(problem.floats) == 3:
        problem.options["blind"] = one("zero", "mean")
    return problem
