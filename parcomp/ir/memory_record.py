"""What a module records of the rewrites that a plan file must repeat."""

from __future__ import annotations

from typing import NamedTuple

from parcomp.ir.function import Function

MICRO_BATCHES = "parcomp.micro_batches"
"""The module attribute that says into how many parts the batch has been cut."""
LOSS_PARTS = "parcomp.loss_parts"
"""The same for the tokens of the loss."""
RECOMPUTE = "parcomp.recompute"
"""The setting under which the replays were chosen, unless that was `auto`."""
FUSED_ATTENTION = "parcomp.fused_attention"
"""False once attention has been replaced by ops that store its scores."""
FIXED_REPLAYS = ("selective", "full")
"""The settings under which a rule says what is replayed, and no search."""
OPENED = "parcomp.opened"
"""Whether `decompose` has made the form that `passes.training.opening` describes."""
UNRAISED = "parcomp.unraised"
"""The pinned ops that `raise-attention` has left as they were."""
STACKED_RANKS = "parcomp.stacked_ranks"
"""The size of the leading dim that `passes.stack_ranks` has given the data."""
SEEDED_RESULTS = "parcomp.seeded_results"
"""The results that get a cotangent, where that is not every float."""


class Rewrites(NamedTuple):
    """A plan file stores these, as its placements are those of the rewritten ops."""

    micro_batches: int
    loss_parts: int
    recompute: str
    recomputed: tuple[str, ...]
    """The names of the ops that are replayed."""

    @staticmethod
    def of(function: Function) -> Rewrites:
        replayed = (op.attribute("replays") for op in function.having("replays"))
        return Rewrites(
            function.setting(MICRO_BATCHES, 1),
            function.setting(LOSS_PARTS, 1),
            function.setting(RECOMPUTE, "auto"),
            tuple(dict.fromkeys(filter(None, replayed))),
        )


def is_rewritten(function: Function) -> bool:
    rewrites = Rewrites.of(function)
    has_loops = rewrites.micro_batches > 1 or rewrites.loss_parts > 1
    return has_loops or bool(rewrites.recomputed) or function.stages > 1
