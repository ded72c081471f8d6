import numpy as np
from numpy.typing import NDArray

from .graph import Graph
from .memory import Memory

def prune(graph: Graph, memory: Memory, alive: NDArray[np.uint8]) -> bool: ...
