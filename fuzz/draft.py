"""A random program while it grows: its values so far, and ways to find or make an operand."""

import math
from random import Random

from parcomp.ir.attributes import spec_of
from parcomp.ir.builder import Builder
from parcomp.sharding.spec import BOOL, DTYPES, FLOATS, Spec

SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 4, 5, 6, 6, 7, 8, 8, 9, 12, 16)
MOST_ELEMENTS = 1200


class Draft:
    def __init__(self, rng: Random):
        self.rng, self.b = rng, Builder()
        self.values = []
        self.usual_dtype = rng.choice(["f32"] * 5 + ["f64"] * 3 + ["bf16", "f16"])
        self.empty_share = rng.choice([0, 0, 0, 0, 0.15])

    def chance(self, share=0.5):
        return self.rng.random() < share

    def one(self, *choices):
        return self.rng.choice(choices)

    def size(self):
        return 0 if self.chance(self.empty_share) else self.rng.choice(SIZES)

    def sizes(self, ndim, most=300):
        while math.prod(shape := tuple(self.size() for _ in range(ndim))) > most:
            pass
        return shape

    def dim(self, shape):
        return self.rng.randrange(len(shape))

    def dims(self, shape, fewest=0):
        """Some different dims, in any order."""
        return tuple(self.rng.sample(range(len(shape)), self.rng.randint(fewest, len(shape))))

    def dtype(self, among=DTYPES):
        if self.usual_dtype in among and self.chance(0.75):
            return self.usual_dtype
        return self.rng.choice(among)

    def stretchable(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance():
            return shape
        kept = shape[self.rng.randint(0, len(shape)) :]
        return tuple(1 if self.chance(0.3) else size for size in kept)

    def pick(self, among=DTYPES, ndim=(0, 4)):
        """A value with `ndim` in that range, and its shape. Recent values are likelier."""
        fitting = [x for x in self.values if ndim[0] <= spec_of(x).ndim <= ndim[1]]
        if fitting and self.chance(0.93):
            x = self.rng.choice(fitting[-2:] if self.chance(0.7) else fitting)
            x = x if spec_of(x).dtype in among else self.b.to(x, self.dtype(among))
        else:
            wanted = min(max(self.one(0, 1, 1, 2, 2, 2, 2, 3, 3, 4), ndim[0]), ndim[1])
            x = self.argument(Spec(self.sizes(wanted), self.dtype(among)))
        return x, spec_of(x).shape

    def operand(self, shape, like):
        """A value of this shape, and of the dtype that `like` is or has."""
        spec = Spec(tuple(shape), like if isinstance(like, str) else spec_of(like).dtype)
        same = [x for x in self.values if spec_of(x) == spec]
        if same and self.chance(0.6):
            return self.rng.choice(same)
        as_large = [x for x in self.values if spec_of(x).size == spec.size > 1]
        if as_large and self.chance(0.3):
            return self.b.to(self.b.shaped(self.rng.choice(as_large), shape), spec.dtype)
        return self.source(spec) if self.chance(0.15) else self.argument(spec)

    def source(self, spec):
        if spec.ndim and spec.dtype != BOOL and self.chance(0.4):
            return self.b.iota(dim=self.dim(spec.shape), **spec._asdict())
        numbers = (0, 1) if spec.dtype == BOOL else (0, 1, 2, 3, 10)
        numbers += (-1.5, 0.25) if spec.dtype in FLOATS else ()
        listed = spec.size and self.chance(0.3)
        value = self.rng.choices(numbers, k=spec.size) if listed else self.rng.choice(numbers)
        return self.b.full(spec.shape, value, spec.dtype)

    def buffer(self, spec):
        """An input that no other op reads."""
        return self.b.input(spec)

    def argument(self, spec):
        self.values.append(self.b.input(spec))
        return self.values[-1]
