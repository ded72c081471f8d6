import numpy as np
from numpy.typing import NDArray

from .graph import Graph
from .memory import Memory

class Contraction:
    def __init__(self, graph: Graph, memory: Memory, alive: NDArray[np.uint8]) -> None: ...
    def build(self) -> tuple[Graph, Memory]: ...
    def mapping(
        self,
    ) -> tuple[
        NDArray[np.int32],
        NDArray[np.int64],
        NDArray[np.int32],
        NDArray[np.int32],
        NDArray[np.int64],
    ]: ...
