"""An auto-parallel compiler for neural networks.

The names listed here, and the modules `nn`, `initializers`, `checkpoint`, `jax` and `torch`, are
the public API. They load on first use, so that commands start quickly.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "ir.builder": ("Builder",),
    "dialects.custom": ("register_op",),
    "dialects.nn.sources": ("constant_of",),
    "ir.function": ("Argument",),
    "dialects.optimizers": ("SGD", "Adam", "AdamW", "Momentum"),
    "ir.attributes": ("spec_of",),
    "ir.replacing": ("replace_op",),
    "ir.parser": ("parse",),
    "ir.printer": ("to_text",),
    "engines.comparison": ("Verdict",),
    "errors": ("ParcompError", "ParcompWarning"),
    "importers.jax": ("from_jax",),
    "importers.stablehlo": ("from_stablehlo",),
    "importers.torch": ("from_torch",),
    "api.loading": ("build", "load"),
    "passes.external": ("register_pass",),
    "passes.manager": ("PassManager", "parallelize"),
    "api.options": ("Objective", "Options"),
    "api.plan": ("Plan",),
    "api.program": ("Program",),
    "cost.cluster": ("Cluster",),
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
    importlib.import_module("parcomp.dialects")  # Registers the ops.
    globals()[name] = exported = getattr(importlib.import_module(f"parcomp.{_HOME_OF[name]}"), name)
    return exported


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
