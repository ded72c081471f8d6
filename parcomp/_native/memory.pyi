import numpy as np
from numpy.typing import NDArray

from .graph import Graph

class Memory:
    checkpoints: int
    @staticmethod
    def unlimited(graph: Graph) -> Memory: ...
    @staticmethod
    def limited(
        graph: Graph, usages: NDArray[np.int64], intervals: NDArray[np.int64], limit: int
    ) -> Memory: ...
    def overflow(self, choices: NDArray[np.int32]) -> int | None: ...
