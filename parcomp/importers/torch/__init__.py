"""Takes in PyTorch modules, exported programs and `.pt2` archives.

`exporting` and `archive` give an exported program, `functional` leaves only ops that have an
entry in `ops`, and `program` turns that into a module. Only the forward graph is read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from parcomp.ir import import_forms
from parcomp.ir.function import Function
from parcomp.support.extras import require

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from parcomp.importers.torch.program import ImportedProgram

__all__ = ["from_torch", "import_program", "load_archive"]


def from_torch(
    model: Any, example_inputs: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> ModuleOp:
    """The module of a `torch.nn.Module` or a `torch.export.ExportedProgram`.

    `example_inputs` is a tuple, one tensor, or a dict of keyword arguments. Only the shapes and
    dtypes of its tensors matter, so they and the model may be on the meta device.

    The arguments are the tensor inputs, and then the parameters and buffers by their state-dict
    names. The results are the tensor outputs, and then the next values of mutated buffers.
    """
    return import_program(model, example_inputs, example_kwargs).module


def import_program(
    model: Any, example_inputs: Any = (), example_kwargs: Mapping[str, Any] | None = None
) -> ImportedProgram:
    """`from_torch`, with what it takes to call the module as one calls the model."""
    require("torch")
    from parcomp.importers.torch.experts import routing_experts
    from parcomp.importers.torch.exporting import exported
    from parcomp.importers.torch.program import convert

    export = partial(exported, model, example_inputs, example_kwargs)
    with routing_experts():
        program = export()
    imported = convert(program)
    _offer_dense(imported.module, lambda: convert(export(), dense_experts=True))
    return imported


def load_archive(data: bytes, name: str) -> ModuleOp:
    """The module of a file that `torch.export.save` wrote. Nothing in it is unpickled."""
    require("torch")
    from parcomp.importers.torch.archive import read_archive
    from parcomp.importers.torch.program import convert

    program, without_values, unsupported = read_archive(data, name)
    converted = partial(convert, program, name, without_values, unsupported)
    module = converted().module
    _offer_dense(module, partial(converted, dense_experts=True))
    return module


def _offer_dense(module: ModuleOp, import_densely: Callable[[], ImportedProgram]) -> None:
    from parcomp.importers.experts import has_experts

    if has_experts(Function(module)):
        import_forms.offer(module, import_forms.DENSE, lambda: import_densely().module)
