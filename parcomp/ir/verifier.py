"""What every module must satisfy, and the names that its ops get."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import count
from operator import attrgetter

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import ErasedSSAValue, Operation

from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import MAX_NESTING, spec_of
from parcomp.ir.builder import YieldOp
from parcomp.ir.function import ROLES, Argument, Function, Result
from parcomp.ir.op import Body, Op, place_of, require
from parcomp.sharding.layout import MAX_DEVICES, fits
from parcomp.sharding.spec import Spec


def check_devices(devices: object) -> None:
    valid = type(devices) is int and 1 <= devices <= MAX_DEVICES
    require(valid, f"devices must be a whole number from 1 to {MAX_DEVICES:,}, not {devices}")


def check_stages(stages: object, devices: int) -> None:
    valid = type(stages) is int and stages >= 1 and devices % stages == 0
    fix = f"use a number of stages that divides {devices}"
    require(valid, f"{devices} devices cannot form {stages} equal stages; {fix}")


def verify(module: ModuleOp) -> None:
    """Like `module.verify()`, with short located errors, and with parcomp's own conditions."""
    function = Function(module)
    try:
        for func in (function.func, *function.callees.values()):
            _check_body(Body(func.body.block), ReturnOp, place_of(func.location))
        _check_signature(function)
        _check_calls(function)
    except ParcompError as error:
        raise ParcompError(error.message, error.place or function.place) from None


def _check_body(body: Body, terminator: type[Operation], place: str | None) -> None:
    what = "the function" if terminator is ReturnOp else "the body"
    if not isinstance(body.block.last_op, terminator):
        raise ParcompError(f"{what} must end in {terminator.name}; add it", place)
    defined = set(body.inputs)
    for op in body.ops:
        if not isinstance(op, Op):
            raise ParcompError(f"{op.name} is not allowed here; remove it", place_of(op.location))
        if not defined.issuperset(op.inputs):
            if any(isinstance(value, ErasedSSAValue) for value in op.inputs):
                raise op.error("uses a value that was erased; replace its uses before erasing it")
            if any(value.owner.parent_op() is not op.parent_op() for value in op.inputs):
                raise op.error("uses a value from outside its loop; pass it as an operand")
            raise op.error("uses a value that is not defined above it; reorder the ops")
        if op.has_body and [len(region.blocks) for region in op.regions] == [1]:
            _check_body(op.body, YieldOp, place_of(op.location))
        op.verify_()
        defined.update(op.results)
    if not defined.issuperset(body.outputs):
        raise ParcompError(f"a result is not defined in {what}", place)


def calls_in(body: Body) -> list[Op]:
    return [op for op in body.walk() if op.name == "func.call"]


def _check_calls(function: Function) -> None:
    callees = {name: Body(func.body.block) for name, func in function.callees.items()}
    called: dict[str, list[str]] = {}
    for name, body in (("", function), *callees.items()):
        called[name] = []
        for call in calls_in(body):
            callee = call.signature.attrs["callee"]
            if callee not in callees:
                raise call.error(f"there is no function {callee!r}; {suggest(callee, callees)}")
            taken, given = callees[callee].inputs, callees[callee].outputs
            declared = tuple(map(spec_of, taken)), tuple(map(spec_of, given))
            if declared != (call.signature.operands, call.signature.specs):
                raise call.error(f"its type differs from that of {callee!r}; make them agree")
            called[name].append(callee)
    try:
        order = list(TopologicalSorter(called).static_order())
    except CycleError as error:
        raise ParcompError(f"the function {error.args[1][0]!r} calls itself; use a loop") from None
    depths: dict[str, int] = {}
    for name in order:
        depths[name] = 1 + max((depths[callee] for callee in called[name]), default=0)
        require(depths[name] <= MAX_NESTING, f"calls nest over {MAX_NESTING} deep; flatten them")


def _check_signature(function: Function) -> None:
    func = function.func
    check_devices(function.ranks)
    check_stages(function.stages, function.ranks)
    for declared, values, entries, what in (
        (func.function_type.inputs, function.inputs, func.arg_attrs, "arguments"),
        (func.function_type.outputs, function.outputs, func.res_attrs, "results"),
    ):
        same = list(declared) == [value.type for value in values]
        require(
            same, f"the types of the {what} differ from the function's signature; make them agree"
        )
        require(not entries or len(entries) == len(values), f"give attributes for all {what}")
    arguments, specs = function.arguments, function.input_specs
    for name, uses in Counter(argument.name for argument in arguments).items():
        require(uses == 1, f"{uses} arguments are named {name!r}; rename them")
    for argument, value, spec in zip(arguments, function.inputs, specs):
        what = f"argument {argument.name!r}"
        if argument.role not in ROLES:
            raise ParcompError(
                f"{what} has the role {argument.role!r}; {suggest(argument.role, ROLES)}"
            )
        if argument.batch_dim is not None:
            _check_batch_dim(what, argument, spec)
        _check_record(function, what, argument, spec_of(value), spec, argument.like, specs)
    results = zip(function.results, function.outputs, function.output_specs)
    for i, (result, value, spec) in enumerate(results):
        _check_record(function, f"result {i}", result, spec_of(value), spec, result.partner, specs)


def _check_batch_dim(what: str, argument: Argument, spec: Spec) -> None:
    has = f"{what} has nn.batch_dim = {argument.batch_dim}"
    fix = f"use one from 0 to {spec.ndim - 1}" if spec.ndim else "remove it"
    require(argument.batch_dim in range(spec.ndim), f"{has}, but {spec} has no such dim; {fix}")
    require(
        argument.role != "batch" or argument.batch_dim == 0,
        f'{has}, but the role "batch" means dim 0; give it the role "data"',
    )


def _check_record(
    function: Function,
    what: str,
    record: Argument | Result,
    local: Spec,
    spec: Spec,
    partner: int | None,
    input_specs: list[Spec],
) -> None:
    for layout in filter(None, (record.pin, record.layout)):
        fitting = len(layout.dims) == spec.ndim and all(map(fits, spec.shape, layout.dims))
        require(fitting and not layout.partial, f"{what}: the layout {layout} does not fit {spec}")
    if function.is_local:
        shard = record.layout and record.layout.local_shape(spec.shape)
        require(shard == local.shape, f"{what}: its dist.layout and dist.whole do not give {local}")
    else:
        require(record.whole is None, f"{what}: only a lowered program has dist.whole; remove it")
    if partner is not None:
        require(0 <= partner < len(input_specs), f"{what} names argument {partner}; there is none")
        same = input_specs[partner].shape == spec.shape
        if isinstance(record, Result):
            same = input_specs[partner] == spec
        require(same, f"{what} is {spec}, unlike argument {partner}, to which it belongs")


def name_ops(function: Function) -> None:
    """Names each op that has operands and no name by its kind and its position among those."""
    if function.is_local:
        return
    taken = {argument.name for argument in function.arguments}
    labelled: set[str] = set()
    ops = list(function.walk())
    for op in filter(attrgetter("label"), ops):
        if op.label in labelled:
            raise op.error("another op has this name; rename one")
        labelled.add(op.label)
    taken |= labelled
    positions: dict[str, Iterator[int]] = defaultdict(count)
    for op in ops:
        if op.inputs or op.has_body:
            kind = op.name.partition(".")[2]  # Two dialects may have an op of one name.
            position = next(positions[kind])
            if not op.label:
                name = f"{kind}_{position}"
                while name in taken:
                    name += "_"
                op.set_attribute("name", name)
