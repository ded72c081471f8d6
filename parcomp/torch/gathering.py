"""When whole weights are gathered for a model's own code, and when their gradients are reduced.

Ranks may take different branches, as under LayerDrop, or generate for different lengths. So the
collectives either follow an order that is fixed beforehand, or the ranks vote before each one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from parcomp.torch.buckets import Bucket
from parcomp.torch.pieces import piece_of
from parcomp.torch.together import vote

Waiting = Callable[[], dict[int, Tensor]]


class Gathering(ABC):
    """For one call and its backward pass. Tensors and buckets are known by their numbers."""

    def __init__(self, tensors: Sequence[Tensor], buckets: Sequence[Bucket]) -> None:
        self._tensors, self._buckets = tensors, buckets
        self._bucket_of = {n: b for b, bucket in enumerate(buckets) for n in bucket.splits}
        self._arriving: dict[int, Waiting] = {}
        self._wholes: dict[int, dict[int, Tensor]] = {}
        self._deposits: OrderedDict[int, dict[int, Tensor]] = OrderedDict()
        self._reducing: list[Waiting] = []
        self._reduced: dict[int, Tensor] = {}
        self.on_drop: Callable[[Collection[int]], None] = lambda _: None
        """It is told of the tensors whose wholes are about to be freed."""

    @abstractmethod
    def whole(self, number: int) -> Tensor: ...

    @abstractmethod
    def end_pass(self) -> None:
        """Every rank calls it after the forward pass, and after a backward pass."""

    @abstractmethod
    def start_backward(self, once: Collection[int], never: Collection[int]) -> None:
        """Of these tensors it is known how many gradients each will get at most."""

    @abstractmethod
    def _after_deposit(self, number: int) -> None: ...

    @abstractmethod
    def _reduce_the_rest(self) -> None: ...

    def deposit(self, number: int, gradient: Tensor) -> None:
        held = self._deposits.setdefault(self._bucket_of[number], {})
        held[number] = held[number] + gradient if number in held else gradient
        self._after_deposit(number)

    def gradients(self) -> dict[int, Tensor]:
        """This rank's pieces of the ranks' mean. It ends the backward pass."""
        self._reduce_the_rest()
        self.end_pass()
        self._await_reductions(0)
        reduced, self._reduced = self._reduced, {}
        return reduced

    def free(self) -> None:
        for bucket in [*self._arriving, *self._wholes]:
            self._drop(bucket)

    def _start_gather(self, bucket: int) -> None:
        splits = self._buckets[bucket].splits
        pieces = [piece_of(self._tensors[number], split) for number, split in splits.items()]
        self._arriving[bucket] = self._buckets[bucket].start_gather(pieces)

    def _arrived(self, bucket: int) -> dict[int, Tensor]:
        if bucket in self._arriving:
            self._wholes[bucket] = self._arriving.pop(bucket)()
        return self._wholes[bucket]

    def _drop(self, bucket: int) -> None:
        self.on_drop(self._arrived(bucket).keys())
        del self._wholes[bucket]

    def _start_reduce(self, bucket: int) -> None:
        self._reducing.append(self._buckets[bucket].start_reduce(self._deposits.pop(bucket, {})))

    def _await_reductions(self, but: int) -> None:
        while len(self._reducing) > but:
            for number, piece in self._reducing.pop(0)().items():
                earlier = self._reduced.get(number)
                self._reduced[number] = piece if earlier is None else earlier + piece


class Resident(Gathering):
    """The whole model is gathered at once, and reduced from its last bucket on, as under DDP."""

    def __init__(self, tensors: Sequence[Tensor], buckets: Sequence[Bucket]) -> None:
        super().__init__(tensors, buckets)
        for bucket in range(len(buckets)):
            self._start_gather(bucket)
        self._unreduced: list[int] = []
        self._awaited: dict[int, set[int]] = {}
        self._once: Collection[int] = ()

    def whole(self, number: int) -> Tensor:
        return self._arrived(self._bucket_of[number])[number]

    def end_pass(self) -> None:
        """The optimizer may change a piece as soon as no gather reads it."""
        for bucket in list(self._arriving):
            self._arrived(bucket)

    def start_backward(self, once: Collection[int], never: Collection[int]) -> None:
        self._unreduced = [b for b, bucket in enumerate(self._buckets) if bucket.trained]
        self._awaited = {b: self._buckets[b].splits.keys() - never for b in self._unreduced}
        self._once = once

    def _after_deposit(self, number: int) -> None:
        assert self._bucket_of[number] in self._unreduced, "a gradient came after its reduction"
        if number in self._once:
            self._awaited[self._bucket_of[number]].discard(number)
        while self._unreduced and not self._awaited[self._unreduced[-1]]:
            self._start_reduce(self._unreduced.pop())

    def _reduce_the_rest(self) -> None:
        while self._unreduced:
            self._start_reduce(self._unreduced.pop())


class OnDemand(Gathering):
    """A few buckets are whole at a time. All ranks serve the least request that any has made, with
    zeros for a gradient that they lack, and a rank that is done serves until all are."""

    _MOST_WHOLE = 4
    _MOST_UNREDUCED = 2
    _OCCASION = "a gather or a reduction of the model's weights"

    def __init__(self, tensors: Sequence[Tensor], buckets: Sequence[Bucket]) -> None:
        super().__init__(tensors, buckets)
        self._gathered: list[int] = []
        """The same on all ranks, oldest first."""
        self._in_use: set[int] = set()
        self._direction = 1
        self._split = [b for b, bucket in enumerate(buckets) if bucket.is_split]
        for bucket in set(range(len(buckets))).difference(self._split):
            self._start_gather(bucket)
        self._done = 2 * len(buckets)

    def _serve_until(self, request: int) -> None:
        """Request `b` reduces bucket `b`, and `len(buckets) + b` gathers it."""
        while True:
            served = int(vote(self._OCCASION, [request])[0].least)
            if served < len(self._buckets):
                self._start_reduce(served)
                self._await_reductions(but=1)
            elif served < self._done:
                self._gather(served - len(self._buckets))
            if served == request:
                return

    def _gather(self, bucket: int) -> None:
        if len(self._gathered) == self._MOST_WHOLE:
            self._drop(self._gathered[0])
        self._gathered.append(bucket)
        self._start_gather(bucket)

    def _drop(self, bucket: int) -> None:
        super()._drop(bucket)
        self._in_use.discard(bucket)
        if bucket in self._gathered:
            self._gathered.remove(bucket)

    def _fetch(self, bucket: int) -> None:
        if bucket not in self._gathered:
            self._serve_until(len(self._buckets) + bucket)

    def whole(self, number: int) -> Tensor:
        bucket = self._bucket_of[number]
        if not self._buckets[bucket].is_split:
            return self._arrived(bucket)[number]
        self._fetch(bucket)
        whole = self._arrived(bucket)[number]
        if bucket not in self._in_use:
            self._in_use.add(bucket)
            following = self._split.index(bucket) + self._direction
            if 0 <= following < len(self._split):
                self._fetch(self._split[following])
        return whole

    def end_pass(self) -> None:
        self._serve_until(self._done)
        for bucket in list(self._gathered):
            self._drop(bucket)

    def start_backward(self, once: Collection[int], never: Collection[int]) -> None:
        self._direction = -1

    def _after_deposit(self, number: int) -> None:
        self._deposits.move_to_end(self._bucket_of[number])
        if len(self._deposits) > self._MOST_UNREDUCED:
            self._serve_until(next(iter(self._deposits)))

    def _reduce_the_rest(self) -> None:
        while self._deposits:
            self._serve_until(next(iter(self._deposits)))
