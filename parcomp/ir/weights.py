"""The values that an imported model came with. They stay in memory and are never printed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp

Weights = Mapping[str, Callable[[], np.ndarray]]
"""By argument name. An array is made only when it is asked for."""

_KEY = "parcomp_weights"


def attach(module: ModuleOp, weights: Weights) -> None:
    module.__dict__[_KEY] = dict(weights)


def attached(module: ModuleOp) -> Weights:
    """Empty if the module has none. A clone starts without."""
    return module.__dict__.get(_KEY, {})
