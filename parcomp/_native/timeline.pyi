from collections.abc import Callable, Iterable

from xdsl.ir import SSAValue

from parcomp.ir.op import Op

class Timeline:
    """`sizes`, `starts` and `lasts` have an entry for each buffer."""

    now: int
    sizes: list[int]
    starts: list[int]
    lasts: list[int]
    buffer_of: dict[int, int]
    """By the `id` of a value."""
    def make(self, value: SSAValue, size: int, start: int) -> None: ...
    def read(self, values: Iterable[SSAValue]) -> None: ...
    def share(self, values: Iterable[SSAValue], originals: Iterable[SSAValue]) -> None: ...
    def run(
        self,
        ops: Iterable[Op],
        footprints: Iterable[tuple[tuple[int, ...], int] | None],
        run_other: Callable[[Op], None],
    ) -> None:
        """Each op takes one step of time and reads its operands. Its footprint gives the bytes of
        its results and those that it works in. An op without one is left to `run_other`."""
