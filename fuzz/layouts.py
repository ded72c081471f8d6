"""Random layouts, and pieces that are built without the code under test."""

import math

import numpy as np

from parcomp.sharding.layout import Axis, Layout, as_set, canonical, fits

SIZES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 12, 16, 18, 24, 24, 48)


def random_digits(rng, devices):
    """The prime digits of the rank, in any of their nestings."""
    primes, rest = [], devices
    for prime in range(2, devices + 1):
        while rest % prime == 0:
            primes.append(prime)
            rest //= prime
    rng.shuffle(primes)
    digits = [Axis(prime, math.prod(primes[:i])) for i, prime in enumerate(primes)]
    rng.shuffle(digits)
    return digits


def random_axes(rng, size, digits):
    """`digits` as the axes of a dim, now and then with a kept digit among or after them."""
    axes = list(digits)
    kept = [n for n in (2, 3, 4) if size % n == 0]
    if axes and kept and rng.random() < 0.35:
        axes.insert(rng.randrange(len(axes) + 1), Axis(rng.choice(kept), 0))
    for choice in (axes, digits):
        if fits(size, tuple(choice)):
            return canonical(size, choice)
    return ()


def random_layout(rng, shape, devices, partial=False, reduce="sum"):
    shares = [[] for _ in range(len(shape) + 2)]
    for digit in random_digits(rng, devices):
        rng.choice(shares).append(digit)
    dims = tuple(random_axes(rng, size, share) for size, share in zip(shape, shares))
    pending = as_set(shares[-1]) if partial else ()
    return Layout(dims, pending, reduce) if pending else Layout(dims)


def owned(size, axes, rank):
    """The global index at each position of a piece, and -1 at padding."""
    granule = axes[-1].size if axes and not axes[-1].stride else 1
    radices = [axis.size for axis in axes]
    unit = math.prod(axis.size for axis in axes if axis.stride) * granule
    indices = np.arange(-(-size // unit) * unit)
    indices[size:] = -1
    if granule > 1:
        axes, radices = axes[:-1], radices[:-1]
    digits = tuple(rank // a.stride % a.size if a.stride else slice(None) for a in axes)
    return indices.reshape(*radices, len(indices) // math.prod(radices))[digits].ravel()


def piece_of(array, layout, rank):
    """Padded with NaN."""
    indices = [owned(size, axes, rank) for size, axes in zip(array.shape, layout.dims)]
    padded = np.pad(array, (0, 1), constant_values=np.nan) if array.ndim else array
    return np.asarray(padded[np.ix_(*indices)])
