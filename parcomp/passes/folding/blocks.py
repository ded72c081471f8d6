"""Cuts a whole step into the chunks of a pipeline, from the times of its folded form."""

from __future__ import annotations

import numpy as np

from parcomp.analysis.graph import Graph
from parcomp.cost.folded_pipeline import Deal
from parcomp.cost.prices import Prices
from parcomp.cost.step import StepCostModel
from parcomp.ir.function import Function
from parcomp.ir.rewriting import cloned
from parcomp.passes.folding.fold import MIDDLE, Fold, Trace
from parcomp.passes.planning.shapes import Shape
from parcomp.pipeline import cuts
from parcomp.pipeline.chunks import Chunks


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
                (block, fold.in_layer(origins[block], layer))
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
        self._known_borders: dict[int, list[int]] = {}
        self._names = [fold.whole.name(origin) for _, origin in blocks]

    def of_nodes(self, trace: Trace) -> np.ndarray:
        return np.array([self._block_of.get(origin, 0) for origin in trace.origins])

    def _borders(self, chunks: int) -> list[int]:
        if chunks not in self._known_borders:
            self._known_borders[chunks] = cuts.even_borders(self._seconds[self.sequence], chunks)
        return self._known_borders[chunks]

    def deal(self, stages: int, chunks_a_stage: int) -> tuple[Deal, tuple[str, ...]]:
        """Chunks of nearly equal time, and the names of the whole step's ops that begin them."""
        borders = self._borders(stages * chunks_a_stage)
        parts = [part.tolist() for part in np.split(self.sequence, borders)]
        return Deal(stages, parts, {}), tuple(self._names[border] for border in borders)

    def unevenness(self, shape: Shape) -> float:
        """The pace of the pipeline, over that of equal chunks. With no micro-batch to spare, each
        round of chunks waits for its slowest. Spare ones fill about half of
        those waits, and no pace is faster than that of the busiest stage."""
        borders = [0, *self._borders(shape.stages * shape.chunks)]
        seconds = np.add.reduceat(self._seconds[self.sequence], borders).reshape(-1, shape.stages)
        pace = seconds.max(axis=1).sum()
        if shape.micro_batches > shape.stages:
            pace = (pace + seconds.sum(axis=0).max()) / 2
        return float(pace * shape.stages / seconds.sum())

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
