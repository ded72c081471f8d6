"""The loop op."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from parcomp.engines.torch.runtime.mesh import Mesh


def scan(
    mesh: Mesh,
    body: Callable[..., list[Tensor]],
    trips: range,
    carried: list[Tensor],
    sliced: Sequence[Tensor],
    invariant: Sequence[Tensor],
) -> list[Tensor]:
    """The last carried values, and then the stack of each further value that `body` gives.

    The body empties the list `carried`, so that it can free each value at its last use.
    """
    carries = len(carried)
    stacks: list[Tensor] = []
    for trip in trips:
        carried = body(mesh, trip, carried, *(stack[trip] for stack in sliced), *invariant)
        stacks = stacks or [row.new_empty(len(trips), *row.shape) for row in carried[carries:]]
        for stack in reversed(stacks):
            stack[trip] = carried.pop()
    return carried + stacks


def while_loop(
    mesh: Mesh,
    body: Callable[..., list[Tensor]],
    carried: list[Tensor],
    invariant: Sequence[Tensor],
) -> list[Tensor]:
    """The carried values, once the first of them is false."""
    if not carried[0]:
        return [x.clone() for x in carried]  # The caller may overwrite its operands later.
    while carried[0]:
        carried = body(mesh, 0, carried, *invariant)
    return carried
