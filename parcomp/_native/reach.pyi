import numpy as np

def spread(marked: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
    """Marks each node to which edges lead from a marked one. The marks are bytes."""
