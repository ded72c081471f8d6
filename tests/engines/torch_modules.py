"""Small hand-built programs for the tests of the torch engine."""

from dataclasses import replace

from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import Spec, dtype_of


def function_of(build, *arrays):
    """A module of `build(b, *inputs)`, with inputs like `arrays`."""
    b = Builder()
    inputs = [b.input(Spec(array.shape, dtype_of(array))) for array in arrays]
    return Function.build(b, [Argument(f"x{i}") for i in range(len(inputs))], build(b, *inputs))


def as_local(module, devices):
    """Declares a module to be the program of each of `devices` devices."""
    function = Function(module)
    arguments, results = (
        [replace(x, layout=Layout.whole(spec.ndim)) for x, spec in zip(records, specs)]
        for records, specs in (
            (function.arguments, function.input_specs),
            (function.results, function.output_specs),
        )
    )
    function.annotate(arguments, results)
    function.set("dist.local", True)
    function.set("dist.devices", devices)
    return module
