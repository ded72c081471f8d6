import numpy as np
from numpy.typing import NDArray

from .region import Region

class Frontier:
    complete: bool
    size: int
    def __init__(
        self, region: Region, choices: NDArray[np.int32], max_regret: int, beam: int
    ) -> None: ...
    def advance(self, work: float) -> tuple[float, bool]: ...
    def finish(self, choices: NDArray[np.int32]) -> bool: ...
