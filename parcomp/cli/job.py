"""A model and its options as a command got them, which can be compiled again with changes."""

from __future__ import annotations

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from parcomp.api.loading import from_bytes, is_archive, read_model
from parcomp.api.options import Options
from parcomp.api.program import Program
from parcomp.importers.transformers import configs
from parcomp.ir.function import Function
from parcomp.passes.manager import PassManager, run_in_place
from parcomp.passes.settings import module_options
from parcomp.support import progress
from parcomp.support.files import decode_text


class Job:
    def __init__(self, model: str, options: Options, batch: int | None, seq: int | None) -> None:
        self.options, self._batch, self._seq = options, batch, seq
        progress.doing(f"reading {model}")
        is_sized = (batch, seq, options.plan) != (None, None, None)
        self._data, self._name = read_model(model, is_sized)
        self._loaded: dict[tuple[int | None, int | None], ModuleOp] = {}

    @property
    def is_config(self) -> bool:
        """Whether --batch and --seq decide its shapes."""
        return not is_archive(self._data) and configs.is_json(decode_text(self._data, self._name))

    def _load(self, batch: int | None, seq: int | None) -> ModuleOp:
        progress.doing(f"importing {self._name}")
        return from_bytes(self._data, self._name, batch, seq, self.options.plan)

    def compiled(self, keep_source: bool) -> Program:
        manager, module = PassManager(None, self.options), self._load(self._batch, self._seq)
        # A recipe is set beside a search of the source.
        if keep_source or self.options.recipe or "recipe" in module_options(Function(module)):
            return manager.run(module)
        return run_in_place(manager, module, None, lambda: module)

    def compiled_with(self, changes: dict[str, Any]) -> Program:
        """`changes` may hold options, `batch` and `seq`."""
        options = dict(changes)
        sizes = options.pop("batch", self._batch), options.pop("seq", self._seq)
        if sizes not in self._loaded:
            self._loaded[sizes] = self._load(*sizes)
        return PassManager(None, self.options, **options).run(self._loaded[sizes])
