"""An auto-parallel compiler for neural networks.

The names listed here, and the modules `nn`, `initializers`, `checkpoint`, `jax` and `torch`, are
the public API. They load on first use, so that commands start quickly.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "dialects.builder": ("Builder",),
    "dialects.custom": ("register_op",),
    "dialects.function": ("Argument",),
    "dialects.optimizers": ("SGD", "Adam", "AdamW", "Momentum"),
    "dialects.text": ("parse", "to_text"),
    "engines.comparison": ("Verdict",),
    "errors": ("ParcompError", "ParcompWarning"),
    "importers.jax": ("from_jax",),
    "importers.stablehlo": ("from_stablehlo",),
    "importers.torch": ("from_torch",),
    "loading": ("build", "load"),
    "manager": ("PassManager", "parallelize"),
    "options": ("Objective", "Options"),
    "plan": ("Plan",),
    "program": ("Program",),
    "sharding.cluster": ("Cluster",),
    "sharding.spec": ("Spec",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_MODULES = ("checkpoint", "initializers", "jax", "nn", "torch")

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"parcomp.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'parcomp' has no attribute {name!r}")
    globals()[name] = found = getattr(importlib.import_module(f"parcomp.{_HOME_OF[name]}"), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
