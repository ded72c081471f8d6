"""A layout as the users of Megatron-LM and torchtitan state it, such as `dp=16,tp=4,pp=2`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from parcomp.api import checks
from parcomp.errors import ParcompError, suggest
from parcomp.ir.memory_record import FIXED_REPLAYS
from parcomp.pipeline.record import (
    INTERLEAVED,
    ONE_F_ONE_B,
    SCHEDULES,
    ZERO_BUBBLE,
    ZERO_BUBBLE_2P,
    chunks_a_stage,
)
from parcomp.sharding.layout import MAX_DEVICES

FSDP = 3
"""The stage of ZeRO at which the weights are sharded too."""
_EXAMPLE = "dp=16,tp=4,pp=2,zero=1,micro_batch=1,recompute=full"
_PAPER_SCHEDULES = {"zb-1p": ZERO_BUBBLE, "zb-2p": ZERO_BUBBLE_2P}
_DEGREE = checks.number(1, MAX_DEVICES, int)


def _schedule(name: str, value: Any) -> str:
    return checks.word(*SCHEDULES)(name, _PAPER_SCHEDULES.get(str(value).lower(), value))


_CHECKS = {
    "zero": checks.number(0, FSDP, int),
    "sp": checks.switch,
    "micro_batch": checks.number(1, 1 << 40, int),
    "recompute": checks.word("none", *FIXED_REPLAYS),
    "schedule": _schedule,
    "balance": checks.switch,
    "flash": checks.switch,
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/recipes.md describes each knob. None leaves one to its default or to another option."""

    dp: int | None = None
    tp: int = 1
    pp: int | None = None
    cp: int = 1
    ep: int = 1
    zero: int = 0
    fsdp_group: int | None = None
    sp: bool = False
    micro_batch: int | None = None
    recompute: str | None = None
    schedule: str | None = None
    virtual_stages: int | None = None
    balance: bool = False
    flash: bool | None = None

    @staticmethod
    def read(given: Any) -> Recipe:
        """From its text, or from a mapping of its knobs."""
        if isinstance(given, Recipe):
            return given
        pairs = given.items() if isinstance(given, Mapping) else _pairs(str(given))
        known, knobs = [field.name for field in fields(Recipe)], {}
        for spelling, value in pairs:
            key = str(spelling).lower().replace("-", "_")
            if key not in known:
                raise ParcompError(f"a recipe has no knob {spelling!r}; {suggest(key, known)}")
            if key in knobs:
                raise ParcompError(f"the recipe gives {key} twice; keep one")
            knobs[key] = _CHECKS.get(key, _DEGREE)(f"the recipe's {key}", value)
        return Recipe(**knobs)

    def __str__(self) -> str:
        """As `read` takes it, without the knobs that change nothing."""
        silent = asdict(Recipe(pp=1, virtual_stages=1, recompute="none"))
        knobs = ((key, value) for key, value in asdict(self).items() if value is not None)
        return ",".join(
            f"{key}={int(value) if isinstance(value, bool) else value}"
            for key, value in knobs
            if value != silent[key]
        )

    @property
    def stages(self) -> int:
        return self.pp or 1

    @property
    def replicas(self) -> int:
        return self.dp or 1

    @property
    def chunks(self) -> int:
        """Those of one stage."""
        return self.virtual_stages or 1

    @property
    def shards(self) -> int:
        """Over how many devices ZeRO shards. As in Megatron-LM, those of `cp` count too."""
        return (self.fsdp_group or self.replicas * self.cp) if self.zero else 1

    def on(self, devices: int) -> Recipe:
        """With `dp` and the pipeline settled. It raises if the knobs contradict each other."""
        others = self.tp * self.stages * self.cp
        dp = self.dp or max(devices // others, 1)
        if dp * others != devices:
            raise ParcompError(
                f"the recipe's dp x tp x pp x cp is {dp} x {self.tp} x {self.stages} x {self.cp} = "
                f"{dp * others:,}, but there are {devices:,} devices; change one or the other"
            )
        recipe = replace(self._with_pipeline(), dp=dp, recompute=self.recompute or "none")
        recipe._check_groups()
        return recipe

    def _with_pipeline(self) -> Recipe:
        if self.stages == 1:
            if self.chunks > 1 or self.schedule not in (None, ONE_F_ONE_B):
                knob = "virtual_stages" if self.chunks > 1 else "schedule"
                raise ParcompError(f"the recipe's {knob} needs a pipeline; give pp, or drop it")
            return replace(self, pp=1, schedule=None, virtual_stages=1)
        schedule = self.schedule or (INTERLEAVED if self.chunks > 1 else ONE_F_ONE_B)
        chunks = self.virtual_stages or chunks_a_stage(schedule)
        if (chunks > 1) != (schedule == INTERLEAVED):
            raise ParcompError(
                f"the recipe's schedule {schedule} cannot have virtual_stages={chunks}; "
                f"only {INTERLEAVED} has several, and it needs at least 2"
            )
        return replace(self, schedule=schedule, virtual_stages=chunks)

    def _check_groups(self) -> None:
        copies = self.replicas * self.cp
        if self.fsdp_group and not self.zero:
            raise ParcompError("the recipe's fsdp_group needs zero=1, 2 or 3; add one, or drop it")
        if copies % self.shards:
            message = f"the recipe's fsdp_group={self.shards} does not divide dp x cp = {copies}"
            raise ParcompError(f"{message}; use a divisor")
        if copies * self.tp % self.ep:
            message = f"the recipe's ep={self.ep} does not divide dp x cp x tp = {copies * self.tp}"
            raise ParcompError(f"{message}; use a divisor")
        borders = sorted(self.borders)
        if any(outer % inner for inner, outer in itertools.pairwise(borders)):
            raise ParcompError(
                f"the groups of the recipe {self} do not nest; of tp, tp x cp, tp x fsdp_group and "
                "ep, each must divide those that are larger"
            )

    @property
    def borders(self) -> set[int]:
        """The ranks of a stage are in Megatron-LM's order: tp innermost, then cp, then dp."""
        return {self.tp, self.tp * self.cp, self.tp * self.shards, self.ep}


def _pairs(text: str) -> list[tuple[str, str]]:
    items = re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()
    pairs = [item.partition("=") for item in items]
    if not pairs or not all(key and value for key, _, value in pairs):
        raise ParcompError(f"cannot read the recipe {text[:80]!r}; write it as in {_EXAMPLE}")
    return [(key, value) for key, _, value in pairs]
