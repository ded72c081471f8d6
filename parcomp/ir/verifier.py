"""What every module must satisfy, and the names that its ops get."""

from __future__ import annotations

from collections import Counter

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp

from parcomp.errors import ParcompError, suggest
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import ROLES, Argument, Function, Result
from parcomp.ir.op import Op, place_of, require
from parcomp.sharding.layout import MAX_DEVICES, fits
from parcomp.sharding.spec import Spec


def check_devices(devices: object) -> None:
    valid = type(devices) is int and 1 <= devices <= MAX_DEVICES
    require(valid, f"devices must be a whole number from 1 to {MAX_DEVICES:,}, not {devices}")


def verify(module: ModuleOp) -> None:
    """Like `module.verify()`, with short located errors, and with parcomp's own conditions."""
    function = Function(module)
    end = function.block.last_op
    if not isinstance(end, ReturnOp):
        raise ParcompError("the function must end in func.return; add it", function.place)
    defined = set(function.inputs)
    for op in function.ops:
        if not isinstance(op, Op):
            raise ParcompError(f"{op.name} cannot stand here; remove it", place_of(op.location))
        if not defined.issuperset(op.inputs):
            raise op.error("uses a value that is not defined above it; reorder the ops")
        op.verify_()
        defined.add(op.result)
    try:
        require(defined.issuperset(function.outputs), "a result is not defined in the function")
        _check_signature(function)
    except ParcompError as error:
        raise ParcompError(error.message, error.place or function.place) from None


def _check_signature(function: Function) -> None:
    func = function.func
    check_devices(function.devices)
    for declared, values, entries, what in (
        (func.function_type.inputs, function.inputs, func.arg_attrs, "arguments"),
        (func.function_type.outputs, function.outputs, func.res_attrs, "results"),
    ):
        same = list(declared) == [value.type for value in values]
        require(same, f"the types of the {what} differ from the function's signature; fix one")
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
        _check_record(function, what, argument, spec_of(value), spec, argument.like, specs)
    results = zip(function.results, function.outputs, function.output_specs)
    for i, (result, value, spec) in enumerate(results):
        _check_record(function, f"result {i}", result, spec_of(value), spec, result.partner, specs)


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
    for op in function.ops:
        if op.label in labelled:
            raise op.error("another op has this name; rename one")
        if op.label:
            labelled.add(op.label)
    taken |= labelled
    positions: Counter[str] = Counter()
    for op in function.ops:
        if op.inputs:
            positions[op.name] += 1
            if not op.label:
                name = f"{op.name.partition('.')[2]}_{positions[op.name] - 1}"
                while name in taken:
                    name += "_"
                op.set_attribute("name", name)
