"""Loading the optional frameworks."""

from __future__ import annotations

import importlib
from typing import Any

from parcomp.errors import ParcompError


def require(module: str, extra: str | None = None) -> Any:
    """Imports `module`, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ParcompError(
            f"this needs {module}, which cannot be imported ({error}); in parcomp's folder, "
            f'run: pip install ".[{extra or module.partition(".")[0]}]"'
        ) from None
