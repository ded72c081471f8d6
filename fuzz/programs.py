"""Random programs with their options and inputs, and the `.mlir` files that hold them."""

import json
import zlib
from dataclasses import dataclass, replace
from functools import partial
from random import Random

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from fuzz.draft import MOST_ELEMENTS, Draft
from fuzz.layouts import random_layout
from fuzz.loops import open_loop, scan
from fuzz.networks import Network, random_recipe
from fuzz.opaque import opaque_op, standing_in
from fuzz.recipes import RECIPES, WEIGHTS
from parcomp.api.options import PRECISIONS
from parcomp.errors import ParcompError
from parcomp.ir.attributes import spec_of
from parcomp.ir.builder import KINDS
from parcomp.ir.flattening import flatten
from parcomp.ir.function import Argument, Function, Result, erase_unused
from parcomp.ir.op import Op
from parcomp.ir.parser import parse
from parcomp.ir.printer import to_text
from parcomp.ir.rewriting import cloned
from parcomp.ir.verifier import name_ops
from parcomp.pipeline.record import SCHEDULES, chunks_a_stage
from parcomp.sharding.spec import BOOL, FLOATS, numpy_dtype

# Most cases are small: they cost a fraction of a large one, and most faults shrink to one op.
DEVICES = (*range(1, 17), *[2] * 10, *[3] * 6, *[4] * 10, *[6] * 4, 8, 8, 12)
LENGTHS = (*[1] * 8, *[2] * 6, *[3] * 3, 4, 5, 8)
SEARCHED = 0.06
STAGED = 0.25
FOLLOW_A_RECIPE = 0.02
SET_PRECISION = 0.15
SCANS, OPEN_LOOPS, OPAQUE_OPS = 0.025, 0.025, 0.03
"""The shares of a program's ops."""
_HEADER = "// fuzz: "


@dataclass(frozen=True)
class Case:
    module: ModuleOp
    options: dict
    """Those of `parallelize`, but for `gradients`, which asks for a vector-Jacobian product."""
    seed: int
    """That of the inputs."""

    def text(self):
        header = json.dumps({"seed": self.seed, "options": self.options})
        return f"{_HEADER}{header}\n{to_text(self.module)}"

    @staticmethod
    def read(text, name="<case>"):
        with standing_in():
            module = parse(text, name)
        return Case(module, **json.loads(text.partition("\n")[0].removeprefix(_HEADER)))


def unrolled(module):
    copy = cloned(module)
    flatten(Function(copy), unrolls=lambda loop: True)
    return copy


def random_array(spec, name, seed):
    """Keyed by name, so that an argument keeps its value while a case shrinks."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    shape, dtype = spec
    if dtype == BOOL:
        array = rng.random(shape) < 0.5
    elif dtype not in FLOATS:
        array = rng.integers(0 if dtype[0] == "u" else -1, rng.choice([3, 6, 12]), shape)
    else:
        array = rng.normal(rng.choice([0, 0, 2, -2]), 1, shape)
        # Quarters add up exactly, and bring ties and zeros.
        array = np.round(array * 4) / 4 if seed % 2 else array
        if seed % 7 == 0:
            array = np.where(rng.random(shape) < 0.03, rng.choice([np.nan, np.inf, -np.inf]), array)
    return np.asarray(array).astype(numpy_dtype(dtype))


def grow(draft, name=None):
    """Adds one op, and gives one of its results, or None if the draw was illegal or too large."""
    name = name or draft.rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
    try:
        result = RECIPES[name](draft, partial(draft.b.op, KINDS[f"nn.{name}"]))
    except ParcompError:
        return None
    if isinstance(result, tuple):
        result = draft.rng.choice(result)
    spec = spec_of(result)
    if spec.size > MOST_ELEMENTS or spec.ndim > 5 or not (spec.size or draft.empty_share):
        return None
    draft.values.append(result)
    return result


def _grow_any(draft, needs_gradient):
    """As `grow`, but it may add a loop or an opaque op, all of whose results it then gives."""

    def grow_body(body):
        return next(reversed(_grow_any(body, needs_gradient)), None)

    draw = draft.rng.random()
    if draw < SCANS:
        results = scan(draft, grow_body)
    elif draw < SCANS + OPAQUE_OPS:
        results = opaque_op(draft, needs_gradient)
    elif draw < SCANS + OPAQUE_OPS + OPEN_LOOPS and not needs_gradient:
        results = open_loop(draft, grow_body)
    else:
        return list(filter(None, [grow(draft)]))
    draft.values += results
    return list(results)


def _outputs(draft, results, loss):
    outputs = [x for x in results if x.first_use is None or draft.chance(0.15)] or results[-1:]
    if draft.chance(0.05):
        outputs.append(draft.rng.choice(draft.values))
    if not loss:
        return outputs
    b, total = draft.b, None
    for x in outputs:
        weighted = b.mul(b.to(x, "f32"), draft.operand(spec_of(x).shape, "f32"))
        term = b.reduce_sum(weighted, axes=tuple(range(spec_of(x).ndim)))
        total = term if total is None else b.add(total, term)
    return [total]


def _task(rng):
    draw = rng.random()
    if draw < 0.35:
        return {"gradients": True}
    if draw < 0.45:
        return {"train": True, "optimizer": rng.choice(["sgd", "momentum", "adam", "adamw"])}
    return {}


def _options(rng, searched):
    options = {"devices": rng.choice(DEVICES), "cost_model": rng.choice(["classic", "time"])}
    if rng.random() >= searched:
        options["random_plan"] = rng.randrange(1000)
    else:
        options["mode"] = rng.choice(["auto"] * 5 + ["semi-auto", "propagate", "data-parallel"])
    return options | _task(rng)


def _choose_dtypes(rng, arguments, options):
    if any(x.role == "parameter" for x in arguments) and rng.random() < SET_PRECISION:
        options["precision"] = rng.choice(PRECISIONS)
    if options.get("cost_model") != "classic" and rng.random() < 0.1:
        options["f32_sums"] = True


def _is_plain(op):
    return isinstance(op, Op) and not op.has_body


def _trade_time_for_memory(rng, b, arguments, options):
    """Any dim of any argument may be the batch: the result must be the same whichever it is."""
    if rng.random() < 0.3:
        for op in filter(_is_plain, b.block.walk()):
            op.set_attribute("recompute", rng.random() < 0.6 or None)
    if options.get("cost_model") == "classic":
        return
    if rng.random() < 0.15:
        options["recompute"] = rng.choice(["none", "full"])
    dims = [
        (n, dim, size)
        for n, x in enumerate(b.block.args)
        for dim, size in enumerate(spec_of(x).shape)
        if size > 1
    ]
    if dims and rng.random() < 0.4:
        n, dim, size = rng.choice(dims)
        arguments[n] = replace(arguments[n], batch_dim=dim)
        options["micro_batches"] = min(rng.choice([2, 2, 2, 3, 3, 4, 5]), size)


def _cut_into_stages(rng, b, options):
    """The devices drawn so far become those of one stage. Half of the cuts are drawn too, as any
    op may be in any chunk."""
    if options.get("cost_model") == "classic" or options["devices"] > 6 or rng.random() > STAGED:
        return
    stages, schedule = rng.choice([2, 2, 3]), rng.choice(SCHEDULES)
    # A loop goes to the chunk of its body.
    parts = ([x for x in op.walk() if _is_plain(x) and x.inputs] for op in b.block.ops)
    ops, chunks = list(filter(None, parts)), stages * chunks_a_stage(schedule)
    if len(ops) < chunks:
        return
    options |= {"stages": stages, "schedule": schedule, "devices": options["devices"] * stages}
    if rng.random() < 0.5:
        for n, part in enumerate(rng.sample(ops, rng.randint(chunks, len(ops)))):
            chunk = n if n < chunks else rng.randrange(2 * stages)
            for op in part:
                op.set_attribute("chunk", chunk)


def _grown(draft, length, options):
    needs_gradient, results = "gradients" in options or "train" in options, []
    while length:
        made = _grow_any(draft, needs_gradient)
        results += made
        length -= bool(made)
    return results


def _case(draft, arguments, outputs, results, options, seed):
    _choose_dtypes(Random(f"dtypes {seed}"), arguments, options)
    module = Function.build(draft.b, arguments, outputs, results)
    name_ops(Function(module))
    return Case(module, options, seed)


def recipe_case(seed):
    """A network and up to two random ops, under the option `recipe`."""
    rng = Random(seed)
    (recipe, devices), draft = random_recipe(rng), Draft(rng)
    options = {"devices": devices, "recipe": str(recipe)}
    if rng.random() < 0.6:
        options |= {"train": True, "optimizer": rng.choice(["sgd", "sgd", "momentum", "adam"])}
    network = Network(draft, recipe)
    batch, last = network.build()
    results = [last, *_grown(draft, rng.choice([0, 0, 1, 2]), options)]
    outputs = _outputs(draft, results, "train" in options)
    erase_unused(draft.b, outputs)
    roles = dict.fromkeys(draft.values, "data") | dict.fromkeys(network.weights, "parameter")
    roles[batch] = "batch"
    arguments = [
        Argument(f"x{i}", roles.get(x, "buffer")) for i, x in enumerate(draft.b.block.args)
    ]
    return _case(draft, arguments, outputs, None, options, seed)


def random_case(seed, searched=SEARCHED, recipes=FOLLOW_A_RECIPE):
    """`searched` and `recipes` are the shares of cases whose plan is made so, and not drawn."""
    if Random(f"recipe {seed}").random() < recipes:
        return recipe_case(seed)
    rng = Random(seed)
    options, draft = _options(rng, searched), Draft(rng)
    results = _grown(draft, rng.choice(LENGTHS), options)
    outputs = _outputs(draft, results, "train" in options)
    erase_unused(draft.b, outputs)

    def pin(x):
        wanted = rng.random() < 0.2
        return random_layout(rng, spec_of(x).shape, options["devices"]) if wanted else None

    def role(x):
        if spec_of(x).dtype in FLOATS and x in draft.values:
            return rng.choice(["parameter", "parameter", "data"])
        return "data" if x in draft.values else "buffer"

    arguments = [Argument(f"x{i}", role(x), pin=pin(x)) for i, x in enumerate(draft.b.block.args)]
    if "train" in options and all(argument.role != "parameter" for argument in arguments):
        del options["train"], options["optimizer"]
    results = [Result(pin=pin(x)) for x in outputs]
    _trade_time_for_memory(Random(f"memory {seed}"), draft.b, arguments, options)
    _cut_into_stages(Random(f"stages {seed}"), draft.b, options)
    return _case(draft, arguments, outputs, results, options, seed)
