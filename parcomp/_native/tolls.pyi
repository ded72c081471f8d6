from collections.abc import Sequence

class Flow:
    def __init__(
        self,
        first_op: int,
        starts: Sequence[int],
        operands: Sequence[int],
        makers: Sequence[int],
        is_product: Sequence[bool],
        work: Sequence[float],
        next_values: Sequence[tuple[int, int]],
    ) -> None:
        """Node `n` may ask the nodes `operands[starts[n] : starts[n + 1]]` to pay."""
    def run(self, limits: Sequence[float]) -> tuple[list[float], list[float]]:
        """`limits` has the price of gathering each value. Returns for each node the share of what
        its uses ask that it can give, and what they claim of the cost of repeating it."""
