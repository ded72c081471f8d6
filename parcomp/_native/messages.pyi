import numpy as np
from numpy.typing import NDArray

from .graph import Graph
from .prices import Prices

class Messages:
    sweep_work: float
    def __init__(self, graph: Graph, prices: Prices) -> None: ...
    def sweep(
        self, rounded: NDArray[np.int32], favourite: NDArray[np.int32], scores: NDArray[np.float64]
    ) -> float: ...
    def certify(self, regrets: NDArray[np.float64]) -> int: ...
