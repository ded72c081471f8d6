"""Two native classes, under names that say what they are outside their own modules."""

from parcomp._native.graph import Graph as PairwiseGraph
from parcomp._native.walk import Walk as NeighborhoodSearch

__all__ = ["NeighborhoodSearch", "PairwiseGraph"]
