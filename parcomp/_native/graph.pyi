import numpy as np
from numpy.typing import NDArray

class Graph:
    nodes: int
    edges: int
    choices: int
    entries: int
    node_start: NDArray[np.int64]
    def __init__(
        self,
        node_start: NDArray[np.int64],
        node_costs: NDArray[np.int64],
        edges: NDArray[np.int32],
        table_start: NDArray[np.int64],
        table_costs: NDArray[np.int64],
    ) -> None: ...
    def restricted(self, allowed: NDArray[np.uint8]) -> Graph: ...
    def cost(self, choices: NDArray[np.int32]) -> int: ...
