"""Makes a failing case as small as it can be while it fails in the same way."""

import gc
from dataclasses import replace

from fuzz.programs import Case, unrolled
from parcomp.ir.attributes import spec_of
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function, Result
from parcomp.ir.rewriting import copied
from parcomp.sharding.layout import nests
from parcomp.sharding.spec import FLOATS

PLANS_TRIED = 6
_DISPENSABLE = ("precision", "f32_sums", "micro_batches", "recompute")


def _rebuilt(function, outputs, cut=None, unpinned=None):
    """Just what `outputs` need, with the value `cut` as an argument."""
    needed = set(outputs)
    for op in reversed(function.ops):
        if needed.intersection(op.results) - {cut}:
            needed.update(op.inputs)
    records = dict(zip(function.inputs, function.arguments))
    if cut:
        name = f"{cut.op.label}_value{cut.index or ''}"
        records[cut] = Argument(name, "parameter" if _is_float(cut) else "data")
    records = {x: replace(r, pin=None) if x is unpinned else r for x, r in records.items()}
    b = Builder()
    values = {x: b.input(spec_of(x)) for x in records if x in needed}
    arguments = [records[x] for x in values]
    for op in function.ops:
        if needed.intersection(op.results) - {cut}:
            parts = op.signature, [values[x] for x in op.inputs], op.attributes
            if op.has_body:
                body = copied(op.body)
                copy = b.emit_with_body(*parts, body.b, body.outputs)
            else:
                copy = b.emit_op(*parts)
            values = dict(zip(op.results, copy.results)) | values
    pins = {x: r for x, r in zip(function.outputs, function.results) if x is not unpinned}
    results = [pins.get(x, Result()) for x in outputs]
    return Function.build(b, arguments, [values[x] for x in outputs], results)


def _is_float(value):
    return spec_of(value).dtype in FLOATS


def _smaller(case):
    function, options = Function(case.module), case.options
    outputs, ops = function.outputs, [op for op in function.ops if op.inputs]
    if options.get("gradients") or options.get("train"):
        plain = {k: v for k, v in options.items() if k not in ("gradients", "train", "optimizer")}
        yield replace(case, options=plain)
        if options.get("train"):
            yield replace(case, options=plain | {"gradients": True})
    for key in filter(options.get, _DISPENSABLE):
        yield replace(case, options={k: v for k, v in options.items() if k != key})
    if any(op.has_body and not op.conditional for op in function.ops):
        yield replace(case, module=unrolled(case.module))
    made = [x for op in ops if len(outputs) > 1 or outputs[0].owner is not op for x in op.results]
    for x in made if not options.get("train") else ():
        yield replace(case, module=_rebuilt(function, [x]))
    for x in reversed(made):
        if x.first_use is not None:
            yield replace(case, module=_rebuilt(function, outputs, cut=x))
    records = zip((*function.inputs, *outputs), (*function.arguments, *function.results))
    pins = {x: record.pin for x, record in records if record.pin}
    for x in pins:
        yield replace(case, module=_rebuilt(function, outputs, unpinned=x))
    for devices in range(1, options["devices"]):
        if all(nests(pin.axes, devices) for pin in pins.values()):
            yield replace(case, options=options | {"devices": devices})


def _replanned(case):
    """A random plan is drawn anew for a changed program, so the fault may need another seed."""
    yield case
    if "random_plan" in case.options:
        for seed in range(PLANS_TRIED):
            yield replace(case, options=case.options | {"random_plan": seed})


def shrink(case: Case, check) -> Case:
    kind = check(case).kind
    while True:
        trials = (trial for smaller in _smaller(case) for trial in _replanned(smaller))
        smaller = next((trial for trial in trials if check(trial).kind == kind), None)
        if smaller is None:
            return case
        case = smaller
        gc.collect(1)  # A long run collects only between its cases.
