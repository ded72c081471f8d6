"""Cuts a whole step into the chunks of a pipeline, from the times of its folded form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from parcomp.analysis.equal_layers import look_of
from parcomp.analysis.graph import Graph
from parcomp.cost.folded_pipeline import Deal
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.errors import ParcompError
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.fold import MIDDLE, Fold, Trace
from parcomp.pipeline import cuts
from parcomp.pipeline.chunks import Chunks
from parcomp.support.units import counted


def _input_bytes(graph: Graph, node: int) -> int:
    return max(graph.spec(operand).nbytes for operand in graph.operands[node])


class Blocks:
    """The pieces of the folded step between two points at which a chunk may begin.

    `sequence` has the whole step as such blocks, with those of the middle layer repeated.
    """

    def __init__(self, fold: Fold, prices: Prices) -> None:
        function = Function(cloned(fold.function.module))
        ops = cuts.markable_ops(function, 2)
        starts = cuts.candidate_starts(ops, 2)
        cuts.mark(ops, starts)
        graph, chunks = Graph(function), Chunks(function)
        trace, model = fold.trace(graph), StepCostModel(graph, prices, graph.placements)
        self._block_of = dict(zip(trace.origins, chunks.of_argument))
        self._seconds = np.zeros(len(starts) + 1)
        for op, block in chunks.of_op.items():
            node = graph.node_of(op.result)
            self._block_of[trace.origins[node]] = block
            if op.phase != "update":
                self._seconds[block] += model.op_seconds(node, op.signature.rule.replicated)
        firsts = [graph.node_of(ops[start].result) for start in (0, *starts)]
        self._kinds = np.unique([trace.parts[node] for node in firsts], return_inverse=True)[1]
        """Equal for the blocks that play one part in the layers."""
        origins = [trace.origins[node] for node in firsts]
        middle = [block for block, node in enumerate(origins) if fold.stand_in(node) == MIDDLE]
        blocks = list(enumerate(origins))
        if middle:
            blocks[middle[0] : middle[-1] + 1] = [
                (block, fold.in_layer(origins[block], min(layer, len(fold.layers) - 2)))
                for layer in range(MIDDLE, MIDDLE + fold.weight)
                for block in middle
            ]
        else:  # No cut could fall between the equal layers.
            blocks = blocks[:1]
        self.sequence = [block for block, _ in blocks]
        self.stream_bytes = float(
            np.median([_input_bytes(graph, firsts[b]) for b in self.sequence])
        )
        """What passes from one block to the next, for the whole batch."""
        period, looks = len(middle) or 1, [look_of(graph.signatures[node]) for node in firsts]
        first = middle[0] if middle else len(blocks)
        pattern = looks[first : first + period]
        while middle and first > period and looks[first - period : first] == pattern:
            first -= period
        self._layer_starts = range(first, len(blocks), period)
        """The positions in `sequence` at which a layer after the first begins, or the head."""
        last = max(self._layer_starts, default=0)
        is_whole_layer = period > 1 and len(blocks) - last == period
        has_head = fold.stand_in(blocks[last][1]) is None and not is_whole_layer
        self._depth = len(self._layer_starts) + 1 - has_head
        """With any layers that differ a little from the others, and so were not folded."""
        self.even_borders = cache(self._even_borders)
        self.between_layers = cache(self._between_layers)
        self._names = [fold.whole.name(origin) for _, origin in blocks]

    def of_nodes(self, trace: Trace) -> np.ndarray:
        return np.array([self._block_of.get(origin, 0) for origin in trace.origins])

    def _even_borders(self, chunks: int) -> list[int]:
        """Where the chunks after the first begin, if they are to take nearly equal times."""
        if chunks > len(self.sequence):
            blocks = counted(len(self.sequence), "block")
            message = f"the step has {blocks}, too few for {chunks} chunks"
            raise ParcompError(f"{message}; use fewer stages or virtual stages")
        return cuts.even_borders(self._seconds[self.sequence], chunks)

    def _between_layers(self, chunks: int, balance: bool) -> list[int]:
        """The same for chunks of whole layers, where there are enough. Without `balance` each gets
        equally many if it can, whatever the embedding and the head take."""
        starts = self._layer_starts
        if chunks > len(starts) + 1:
            return self.even_borders(chunks)
        each, rest = divmod(self._depth, chunks)
        if not balance and not rest:
            return list(starts[each - 1 :: each][: chunks - 1])
        seconds = np.add.reduceat(self._seconds[self.sequence], [0, *starts])
        return [starts[layer - 1] for layer in cuts.even_borders(seconds, chunks)]

    def layers_by_chunk(self, borders: Sequence[int]) -> list[int]:
        """Empty if a border lies inside a layer."""
        starts = self._layer_starts
        if not set(borders) <= set(starts):
            return []
        return np.diff([0, *(starts.index(x) + 1 for x in borders), self._depth]).tolist()

    def deal(self, stages: int, borders: Sequence[int]) -> tuple[Deal, tuple[str, ...]]:
        """The chunks, and the names of the whole step's ops that begin them."""
        parts = [part.tolist() for part in np.split(self.sequence, borders)]
        return Deal(stages, parts, {}), tuple(self._names[border] for border in borders)

    def unevenness(self, stages: int, borders: Sequence[int], has_spare: bool) -> float:
        """The pace of the pipeline, over that of equal chunks. With no micro-batch to spare, each
        round of chunks waits for its slowest. Spare ones fill about half of
        those waits, and no pace is faster than that of the busiest stage."""
        seconds = np.add.reduceat(self._seconds[self.sequence], [0, *borders]).reshape(-1, stages)
        pace = seconds.max(axis=1).sum()
        if has_spare:
            pace = (pace + seconds.sum(axis=0).max()) / 2
        return float(pace * stages / seconds.sum())

    def shares(self, deal: Deal) -> dict[int, np.ndarray]:
        """What share of the blocks like each one a stage has, for the stages that may be fullest:
        the first, and any other that has more of some kind of block than each stage before it."""
        counts = np.zeros((deal.stages, self._kinds.max() + 1))
        for chunk, blocks in enumerate(deal.chunks):
            np.add.at(counts[chunk % deal.stages], self._kinds[blocks], 1)
        shares = (counts / counts.sum(axis=0))[:, self._kinds]
        watched: dict[int, np.ndarray] = {}
        for stage, own in enumerate(shares):
            if not any((own <= earlier).all() for earlier in watched.values()):
                watched[stage] = own
        return watched
