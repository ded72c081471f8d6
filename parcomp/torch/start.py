"""`parallelize`: from a model to a copy of it that holds only shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from parcomp.api.options import AUTO, Options
from parcomp.api.unstaged import without_stages
from parcomp.engines.torch.runtime.mesh import join_job
from parcomp.errors import ParcompError
from parcomp.importers.torch.exporting import call_arguments
from parcomp.support.files import StrPath
from parcomp.torch.first_values import fill
from parcomp.torch.job import settled_options
from parcomp.torch.module import ParallelModule
from parcomp.torch.pieces import held_by
from parcomp.torch.together import on_all, require_same

_FOR_STAGES = (
    "use parcomp.torch.auto_shard, or plan the whole step with "
    "parcomp.parallelize(parcomp.from_torch(model, inputs), stages=N, "
    'optimizer=...), and start its .emit("torch") with torchrun'
)


def parallelize(
    module: nn.Module,
    example_inputs: Any = (),
    example_kwargs: dict[str, Any] | None = None,
    *,
    options: Options | None = None,
    local_batch: bool = False,
    weights: StrPath | None = None,
    init: Callable[[nn.Module], object] | None = None,
    **overrides: Any,
) -> ParallelModule:
    """A copy of `module` that holds only this rank's shards. All ranks must call it.

    Every rank passes the whole batch and gets the whole outputs. With `local_batch`, each passes
    and gets its own rows instead, as under DDP, and the example is one rank's.

    The shards start from the checkpoint `weights`, or else from rank 0's values. Submodules on
    the meta device are filled one at a time by `init`, by default their `reset_parameters`.
    Other keywords are fields of `parcomp.Options`.
    """
    device = join_job()
    given = on_all(lambda: _checked(module, (options or Options()).replace(**overrides)))
    settled = settled_options(given, device)
    require_same(weights is None, "whether they load weights")
    example = call_arguments(example_inputs, example_kwargs)
    model = ParallelModule(module, example, settled, bool(local_batch), device)
    fill(module, held_by(model), weights, init, strict=False)
    return model


def _checked(module: nn.Module, options: Options) -> Options:
    options = without_stages(options, "parcomp.torch.parallelize", _FOR_STAGES)
    if options.micro_batches not in (AUTO, 1):
        raise ParcompError(
            "micro_batches needs the whole step, and here your own code computes the loss; "
            "call the module once for each micro-batch instead"
        )
    if not isinstance(module, nn.Module) or isinstance(module, ParallelModule):
        raise ParcompError(f"the model is a {type(module).__name__}; pass a plain torch.nn.Module")
    return options
