"""One error for all the ops that an importer cannot take, so that a user learns of them at once."""

from __future__ import annotations

from collections import Counter

from parcomp.errors import ParcompError


class Unsupported:
    """Collects refused ops while an importer reads on; `check` then reports them all."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str | None]] = Counter()
        self._first_places: dict[tuple[str, str | None], str | None] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, op: str, place: str | None, reason: str | None = None) -> None:
        """`reason` is for an op of which only some forms are refused."""
        self._counts[op, reason] += 1
        self._first_places.setdefault((op, reason), place)

    def check(
        self, name: str | None, fix: str = "rewrite these parts of the model with other ops"
    ) -> None:
        """Raises if any op was refused. `name` is that of the model's file."""
        if not self:
            return
        lines = []
        for (op, reason), count in self._counts.items():
            place = self._first_places[op, reason]
            uses = "1 use" if count == 1 else f"{count} uses"
            where = f", {'at' if count == 1 else 'the first at'} {place}" if place else ""
            lines.append(f"  {op}{f' ({reason})' if reason else ''}: {uses}{where}")
        ops = "op" if len(lines) == 1 else "ops"
        raise ParcompError("\n".join([f"{len(lines)} unsupported {ops}; {fix}:", *lines]), name)
