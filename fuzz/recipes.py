"""For each op, a way to draw operands and attributes. A few draws are illegal, and are refused."""

import math

from parcomp.dialects.nn.base import replaced
from parcomp.dialects.nn.elementwise import Binary, Unary
from parcomp.dialects.nn.windows import windows
from parcomp.ir.attributes import spec_of
from parcomp.ir.builder import KINDS
from parcomp.sharding.spec import BOOL, DTYPES, FLOATS, INTEGERS, ITEMSIZE, NUMBERS, Spec

RECIPES = {}
"""By op name: `recipe(draft, build)`, which calls `build(*operands, **attrs)`."""
WEIGHTS = {}
REDUCTIONS = ("sum", "sum", "max", "min", "prod")


def recipe(names, weight=1.0):
    def register(function):
        for name in names.split():
            RECIPES[name], WEIGHTS[name] = function, weight
        return function

    return register


def _elementwise(kind):
    def draw(d, build):
        x, shape = d.pick(kind.dtypes)
        if issubclass(kind, Unary):
            return build(x)
        return build(*d.rng.sample([x, d.operand(d.stretchable(shape), x)], 2))

    return draw


for full_name, kind in KINDS.items():
    if issubclass(kind, Unary | Binary):
        recipe(full_name.removeprefix("nn."), 3 if kind.linear else 0.25)(_elementwise(kind))
WEIGHTS["mul"] = 2


@recipe("constant iota", 0.2)
def _source(d, build):
    return d.source(Spec(d.sizes(d.one(0, 1, 2, 3)), d.dtype()))


@recipe("relu_gradient tanh_gradient sigmoid_gradient gelu_gradient", 0.1)
def _activation_gradient(d, build):
    x, shape = d.pick(FLOATS)
    return build(d.operand(shape, x), x)


@recipe("gelu", 0.3)
def _gelu(d, build):
    return build(d.pick(FLOATS)[0], approximate=d.chance())


@recipe("compare", 0.5)
def _compare(d, build):
    x, shape = d.pick()
    return build(
        x, d.operand(d.stretchable(shape), x), test=d.one("eq", "ne", "lt", "le", "gt", "ge")
    )


@recipe("select")
def _select(d, build):
    x, shape = d.pick()
    return build(d.operand(d.stretchable(shape), BOOL), x, d.operand(d.stretchable(shape), x))


@recipe("cast")
def _cast(d, build):
    return build(d.pick()[0], dtype=d.rng.choice(d.one(FLOATS, DTYPES)))


@recipe("bitcast", 0.2)
def _bitcast(d, build):
    # Not of a float: the bits of a NaN, and the sign of a zero, may depend on the plan.
    x, _ = d.pick(INTEGERS)
    width = ITEMSIZE[spec_of(x).dtype]
    return build(x, dtype=d.rng.choice([t for t in NUMBERS if ITEMSIZE[t] == width]))


@recipe("matmul", 4)
def _matmul(d, build):
    x, shape = d.pick(NUMBERS, (1, 4))
    flip_a, flip_b = d.chance(0.3), d.chance(0.3)
    inner = shape[-2] if flip_a and len(shape) > 1 else shape[-1]
    matrix = (inner, d.size())[:: -1 if flip_b else 1]
    other = (inner,) if d.chance(0.1) else d.stretchable(shape[:-2]) + matrix
    return build(x, d.operand(other, x), transpose_a=flip_a, transpose_b=flip_b)


@recipe("dot", 2)
def _dot(d, build):
    x, shape = d.pick(NUMBERS)
    shared = d.dims(shape)
    other = [shape[i] for i in shared] + list(d.sizes(d.one(0, 1, 1, 2), 16))
    order = d.rng.sample(range(len(other)), len(other))
    pairs = tuple((i, order.index(j)) for j, i in enumerate(shared))
    cut, dtype = d.rng.randint(0, len(pairs)), spec_of(x).dtype
    dtype = d.one(dtype, {"bf16": "f32", "f16": "f32", "i8": "i32"}.get(dtype, dtype))
    y = d.operand([other[j] for j in order], x)
    return build(x, y, batch=pairs[:cut], contract=pairs[cut:], dtype=dtype)


def _sliding(d, ndim):
    def each(*choices):
        return tuple(d.one(*choices) for _ in range(ndim)) if d.chance(0.4) else ()

    ends = [(low, high) for low in (-1, 0, 0, 1, 1, 2, 4) for high in (-1, 0, 0, 1, 1, 3)]
    spread = each(1, 2, 3) if d.chance() else ()
    return {
        "strides": each(1, 2, 3),
        "padding": each(*ends),
        "dilation": each(1, 2),
        "spread": spread,
    }


def _taps(d, sizes):
    return tuple(min(d.one(1, 1, 2, 3, 3, size - 1, size), size) or 1 for size in sizes)


@recipe("conv", 4)
def _conv(d, build):
    x, (_, channels, *space) = d.pick(FLOATS, (3, 4))
    groups = d.rng.choice([n for n in (1, 1, 2, 3, 4) if channels % n == 0])
    kernel = (groups * d.one(1, 2, 3, 4), channels // groups, *_taps(d, space))
    return build(x, d.operand(kernel, x), groups=groups, **_sliding(d, len(space)))


@recipe("conv2d")
def _conv2d(d, build):
    x, (_, channels, *space) = d.pick(FLOATS, (4, 4))
    w = d.operand((d.size(), channels, *_taps(d, space)), x)
    return build(x, w, stride=d.one(1, 2, (3, 1)), padding=d.one("same", "valid"))


@recipe("max_pool avg_pool")
def _pool(d, build):
    x, shape = d.pick(FLOATS, (3, 4))
    window = _taps(d, shape[2:])
    return build(x, window=window, stride=d.one(1, 2, window), padding=d.one("same", "valid"))


@recipe("reduce_window", 3)
def _reduce_window(d, build):
    x, shape = d.pick(ndim=(1, 3))
    reduce = d.one("sum", "max", "min" if spec_of(x).dtype in FLOATS else "prod")
    return build(x, reduce=reduce, window=_taps(d, shape), **_sliding(d, len(shape)))


@recipe("window_gradient", 0.3)
def _window_gradient(d, build):
    x, shape = d.pick(FLOATS, (1, 3))
    taps, attrs = _taps(d, shape), _sliding(d, len(shape))
    g = d.operand([w.steps for w in windows(shape, taps, **attrs)], x)
    return build(x, g, reduce=d.one("max", "min"), window=taps, **attrs)


def _attention_extras(d, q, scores):
    """Some operands that may follow the value, each with its role."""
    *batch, queries, keys = scores

    def operand(shape, like):
        return d.operand([d.one(1, n) for n in shape], like)

    extras = [("bias", operand(scores, q)) for _ in range(d.one(0, 0, 0, 1, 1, 2))]
    if d.chance(0.2):
        extras.append(("mask", operand(scores, BOOL)))
    for kind in ("segment", "position"):
        if d.chance(0.15):
            extras.append((f"query_{kind}", operand((*batch, queries, 1), "i32")))
            extras.append((f"key_{kind}", operand((*batch, 1, keys), "i32")))
    if d.chance(0.15):
        extras.append(("seeds", operand((*batch, queries, 1), "ui32")))
    return extras


def _attention_operands(d, biased=False):
    q, (*batch, queries, width) = d.pick(FLOATS, (2, 4))
    keys, depth = d.one(queries, d.size()), d.one(width, d.size())
    shared = [d.one(n, n, math.gcd(n, d.one(1, 2, 3))) if n else n for n in batch]
    extras = [("bias", d.operand((*batch, d.one(1, queries), keys), q))] if biased else []
    extras += _attention_extras(d, q, (*batch, queries, keys))
    roles = [role for role, _ in extras]
    attrs = {
        "scale": 0.4,
        "causal": d.chance(),
        "window": d.one((), (), (d.one(-1, 0, 2), d.one(-1, 0, 3))),
        "offset": d.one(0, 0, keys - queries, -1),
        "soft_cap": d.one(0.0, 0.0, 2.0),
        "dropout": 0.25 if "seeds" in roles else 0.0,
        "roles": " ".join(roles),
    }
    k, v = (d.operand((*shared, keys, size), q) for size in (width, depth))
    return [q, k, v, *(x for _, x in extras)], (*batch, queries, depth), attrs


@recipe("attention", 1.5)
@recipe("attention_forward", 0.5)
def _attention(d, build):
    operands, _, attrs = _attention_operands(d)
    return build(*operands, **attrs)


@recipe("attention_backward", 0.3)
def _attention_backward(d, build):
    operands, shape, attrs = _attention_operands(d)
    results = d.b.attention_forward(*operands, **attrs)
    return build(d.operand(shape, operands[0]), *results, *operands, **attrs)


@recipe("attention_bias_gradient", 0.2)
def _attention_bias_gradient(d, build):
    operands, shape, attrs = _attention_operands(d, biased=True)
    results = d.b.attention_forward(*operands, **attrs)
    return build(d.operand(shape, operands[0]), *results, *operands, **attrs)


@recipe("dropout_seeds", 0.1)
def _dropout_seeds(d, build):
    return build(d.operand((), "i32"), shape=(*d.sizes(d.one(1, 2)), 1), salt=d.one(0, 5))


@recipe("attention_gradient", 0.2)
def _attention_gradient(d, build):
    operands, shape, attrs = _attention_operands(d)
    return build(
        d.operand(shape, operands[0]), *operands, of=d.one("query", "key", "value"), **attrs
    )


@recipe("reduce_sum", 3)
@recipe("reduce_max reduce_min reduce_prod reduce_mean")
def _reduce(d, build):
    x, shape = d.pick()
    return build(x, axes=d.dims(shape)[: d.one(1, 1, 4)], keep_dims=d.chance())


@recipe("argmax softmax log_softmax")
def _along(d, build):
    x, shape = d.pick(ndim=(1, 4))
    return build(x, dim=d.dim(shape))


@recipe("softmax_gradient log_softmax_gradient", 0.2)
def _along_gradient(d, build):
    y, shape = d.pick(FLOATS, (1, 4))
    return build(d.operand(shape, y), y, dim=d.dim(shape))


@recipe("cumulative")
def _cumulative(d, build):
    x, shape = d.pick(ndim=(1, 4))
    return build(x, dim=d.dim(shape), reduce=d.one(*REDUCTIONS), reverse=d.chance())


@recipe("argsort sort", 0.4)
def _sort(d, build):
    x, shape = d.pick(ndim=(1, 4))
    return build(x, dim=d.dim(shape), descending=d.chance())


@recipe("top_k", 0.5)
def _top_k(d, build):
    x, shape = d.pick(ndim=(1, 4))
    dim = d.dim(shape)
    return build(x, dim=dim, k=d.rng.randint(0, shape[dim]), indices=d.chance(0.3))


@recipe("softmax_cross_entropy")
def _cross_entropy(d, build):
    x, shape = d.pick(FLOATS, (1, 4))
    return build(x, d.operand(shape, x))


@recipe("l2_loss flatten", 0.7)
def _plain(d, build):
    return build(d.pick()[0])


@recipe("layer_norm rms_norm")
def _norm(d, build):
    x, shape = d.pick(FLOATS, (1, 4))
    return build(x, axes=d.dims(shape, 1), epsilon=d.one(1e-5, 0.5))


@recipe("layer_norm_gradient rms_norm_gradient", 0.2)
def _norm_gradient(d, build):
    x, shape = d.pick(FLOATS, (1, 4))
    return build(d.operand(shape, x), x, axes=d.dims(shape, 1), epsilon=d.one(1e-5, 0.5))


@recipe("batch_norm")
def _batch_norm(d, build):
    x, shape = d.pick(FLOATS, (2, 4))
    gamma, beta = d.operand(shape[1:2], x), d.operand(shape[1:2], x)
    mean, variance = (d.buffer(spec_of(gamma)) for _ in range(2))
    return build(x, gamma, beta, mean, variance, training=d.chance(0.8), epsilon=0.1)


@recipe("prelu", 0.5)
def _prelu(d, build):
    x, shape = d.pick(FLOATS, (2, 4))
    return build(x, d.operand(d.one((1,), shape[1:2]), x))


@recipe("dropout", 0.5)
def _dropout(d, build):
    key = d.buffer(Spec((), d.one("i32", "ui32", "i64")))
    return build(d.pick(FLOATS)[0], key, rate=d.one(0.0, 0.25, 0.5), salt=d.one(0, 7))


@recipe("reshape", 5)
def _reshape(d, build):
    x, shape = d.pick()
    rest, sizes = math.prod(shape), []
    for _ in range(d.one(0, 1, 1, 2, 3)):
        sizes.append(d.rng.choice([n for n in (*range(1, 13), *shape) if n and rest % n == 0]))
        rest //= sizes[-1]
    sizes.insert(d.rng.randint(0, len(sizes)), rest)
    return build(x, shape=tuple(sizes))


@recipe("squeeze", 0.4)
def _squeeze(d, build):
    x, shape = d.pick()
    return build(x, axes=tuple(dim for dim, size in enumerate(shape) if size == 1))


@recipe("transpose", 2)
def _transpose(d, build):
    x, shape = d.pick(ndim=(2, 4))
    return build(x, perm=d.dims(shape, len(shape)))


@recipe("broadcast", 1.5)
def _broadcast(d, build):
    x, shape = d.pick(ndim=(0, 3))
    wide = list(d.sizes(len(shape) + d.one(0, 1, 1)))
    dims = sorted(d.rng.sample(range(len(wide)), len(shape)))
    for size, dim in zip(shape, dims):
        wide[dim] = wide[dim] if size == 1 else size
    return build(x, dims=dims, shape=wide)


def _range(d, size):
    parts = [n for n in (2, 3, 4) if size % n == 0]
    if parts and d.chance(0.4):
        piece = size // (n := d.rng.choice(parts))
        first = d.rng.randrange(n)
        return first * piece, d.rng.randint(first + 1, n) * piece, 1
    if d.chance(0.6):
        return 0, size, 1
    first = d.rng.randint(0, size // 2)
    return first, d.rng.randint(first, size), d.one(1, 1, 2, 3)


@recipe("slice", 3)
def _slice(d, build):
    x, shape = d.pick(ndim=(1, 4))
    start, stop, step = zip(*(_range(d, size) for size in shape))
    return build(x, start=start, stop=stop, step=step)


@recipe("concat", 2)
def _concat(d, build):
    x, shape = d.pick(ndim=(1, 4))
    dim = d.dim(shape)
    sizes = [d.one(shape[dim], shape[dim] // 2, d.size()) for _ in range(d.one(0, 1, 1, 2))]
    return build(x, *(d.operand(replaced(shape, dim, size), x) for size in sizes), dim=dim)


@recipe("pad", 1.5)
def _pad(d, build):
    x, shape = d.pick(ndim=(1, 4))
    low, high = ([d.one(0, 0, 0, 1, 2, size // 2, size) for size in shape] for _ in range(2))
    interior = [d.one(0, 0, 0, 0, 1, 2) for _ in shape]
    return build(x, d.operand((), x), low=low, high=high, interior=interior)


@recipe("reverse", 0.5)
def _reverse(d, build):
    x, shape = d.pick()
    return build(x, dims=d.dims(shape))


def _box(d):
    x, shape = d.pick(ndim=(1, 4))
    dims = d.dims(shape)[:2]
    sizes = {dim: d.rng.randint(0, shape[dim]) for dim in dims}
    return x, sizes, [d.operand((), "i32") for _ in dims]


@recipe("dynamic_slice", 0.6)
def _dynamic_slice(d, build):
    x, sizes, starts = _box(d)
    return build(x, *starts, dims=tuple(sizes), sizes=tuple(sizes.values()))


@recipe("dynamic_update", 0.6)
def _dynamic_update(d, build):
    x, sizes, starts = _box(d)
    update = d.operand([sizes.get(dim, size) for dim, size in enumerate(spec_of(x).shape)], x)
    return build(x, update, *starts, dims=tuple(sizes))


def _lookup(d, shape):
    """Indices into a table, the attributes for them, and the shape of what they address."""
    dims = d.dims(shape, 1)
    dims, tied = dims[: (n := d.one(1, 1, 2))], dims[n:]
    points = (*(shape[dim] for dim in tied), *d.sizes(d.one(0, 1, 1, 2), 24))
    dtype = d.one("i32", "i64")
    indices = [d.operand(d.stretchable(points) if i else points, dtype) for i in range(len(dims))]
    rest = (size for dim, size in enumerate(shape) if dim not in dims + tied)
    batch = tuple((dim, i) for i, dim in enumerate(tied))
    return indices, {"dims": dims, "batch": batch}, (*points, *rest)


@recipe("gather", 2.5)
def _gather(d, build):
    table, shape = d.pick(ndim=(1, 4))
    indices, attrs, _ = _lookup(d, shape)
    return build(table, *indices, **attrs)


@recipe("scatter", 2)
def _scatter(d, build):
    table, shape = d.pick(ndim=(1, 3))
    indices, attrs, written = _lookup(d, shape)
    return build(
        d.operand(written, table), *indices, reduce=d.one(*REDUCTIONS), shape=shape, **attrs
    )


@recipe("one_hot", 0.6)
def _one_hot(d, build):
    on = d.operand((), d.dtype())
    return build(d.pick(INTEGERS, (0, 3))[0], on, d.operand((), on), depth=d.size())


def _routing(d, rows):
    """The ids, the number of experts and, now and then, a home."""
    home = d.dim(rows) if rows and d.chance(0.3) else -1
    experts = d.one(1, 2, 2, 3, 4, 4, 6, 8) if home < 0 else rows[home] * d.one(1, 1, 2)
    if len(rows) == 1 and d.chance(0.3):
        return d.b.group_ids(d.operand((experts,), "i32"), rows=rows[0]), experts, home
    return d.operand(rows, d.one("i32", "i32", "i64")), experts, home


def _times_expert(d, build, x, ids, experts, home):
    matrix, transpose = (spec_of(x).shape[-1], d.size()), d.chance()
    w = d.operand((experts, *matrix[:: -1 if transpose else 1]), x)
    return build(x, w, ids, transpose=transpose, home=home, dtype=spec_of(x).dtype)


@recipe("grouped_matmul", 2)
def _expert_layer(d, build):
    """Often with a second product after any ops, which dispatching must reorder or leave alone."""
    x, shape = d.pick(FLOATS, (1, 4))
    ids, experts, home = _routing(d, shape[:-1])
    y = _times_expert(d, build, x, ids, experts, home)
    if d.chance(0.3):
        y = d.b.add(y, d.b.gather(d.operand((experts, spec_of(y).shape[-1]), y), ids, dims=(0,)))
    while d.chance(0.6):
        d.values.append(y)
        name = d.rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
        made = RECIPES[name](d, getattr(d.b, name))
        z = made[0] if isinstance(made, tuple) else made
        if spec_of(z).ndim and spec_of(z).shape[:-1] == shape[:-1] and spec_of(z).dtype in FLOATS:
            y = z
    return _times_expert(d, build, y, ids, experts, home) if d.chance(0.7) else y


@recipe("grouped_outer", 0.7)
def _grouped_outer(d, build):
    x, shape = d.pick(FLOATS, (1, 4))
    ids, experts, home = _routing(d, shape[:-1])
    y = d.operand((*shape[:-1], d.size()), x)
    if d.chance():
        y = _times_expert(d, d.b.grouped_matmul, y, ids, experts, home)
    return build(x, y, ids, experts=experts, home=home, dtype=spec_of(x).dtype)


@recipe("group_ids", 0.1)
def _group_ids(d, build):
    return build(d.pick(("i32", "i64"), (1, 1))[0], rows=d.size())


@recipe("dispatch_order", 0.2)
def _dispatch_order(d, build):
    ids, shape = d.pick(("i32", "i64"), (2, 2))
    homes = math.gcd(shape[1], d.one(2, 4, 12))
    return build(ids, experts=homes * d.one(1, 2), homes=homes)
