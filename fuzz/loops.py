"""Random loops: scans, `while` loops whose trip count depends on the data, and conditionals."""

from fuzz.draft import Draft
from parcomp.dialects.control import LoopBuilder, trip_index
from parcomp.ir.attributes import spec_of
from parcomp.ir.function import erase_unused
from parcomp.sharding.spec import BOOL, Spec

MOST_OPEN_TRIPS = 3
SLICED = 0.4
"""The share of a scan's operands of which each trip gets its own element."""


class _Body(Draft):
    """What would be an argument of a function is an operand of the loop."""

    def __init__(self, outer, trips):
        super().__init__(outer.rng)
        self.outer, self.trips, self.loop = outer, trips, LoopBuilder(self.b)
        self.empty_share, self.carries = outer.empty_share, []

    def carry(self, initial):
        self.carries.append(self.loop.carry(initial))
        self.values.append(self.carries[-1])

    def dtype(self, *among):
        return self.outer.dtype(*among)

    def buffer(self, spec):
        return self.loop.invariant(self.outer.buffer(spec))

    def argument(self, spec):
        if self.trips and self.chance(SLICED):
            x = self.loop.slice(self.outer.operand((self.trips, *spec.shape), spec.dtype))
        else:
            x = self.loop.invariant(self.outer.operand(*spec))
        self.values.append(x)
        return x

    def fill(self, grow):
        """Draws the ops, and gives their results."""
        for _ in range(self.one(1, 1, 2)):
            self.carry(self.outer.pick()[0])
        results, length = [], self.one(1, 1, 1, 2, 3)
        while len(results) < length:
            results += filter(None, [grow(self)])
        return results

    def next_values(self):
        """A carry may also stay as it is, or take the value of another input."""
        chosen = []
        for carry in self.carries:
            shape, dtype = spec = spec_of(carry)
            fitting = [x for x in self.values if spec_of(x).size == spec.size]
            x = fitting[-1] if self.chance(0.7) else self.rng.choice(fitting)
            chosen.append(self.b.to(self.b.shaped(x, shape), dtype))
        return chosen

    def accumulated(self, x):
        """The next value of a new carry, which sums `x` over the trips or keeps its last value."""
        spec = spec_of(x)
        initial = self.outer.b.full(spec.shape, 0, spec.dtype)
        before = self.loop.carry(initial if self.chance() else self.outer.operand(*spec))
        return self.b.add(before, x) if spec.dtype != BOOL and self.chance(0.7) else x


def _unread(results, yielded):
    return [x for x in dict.fromkeys(results) if x.first_use is None and x not in yielded]


def scan(draft, grow):
    """`grow(body)` adds an op, which may be a loop again. It gives the loop's results."""
    body = _Body(draft, trips=draft.one(1, 2, 2, 3, 4))
    if draft.chance(0.2):
        body.values.append(trip_index(body.b))
    results = body.fill(grow)
    carried, stacked = body.next_values(), []
    for x in _unread(results, carried):
        if draft.chance():
            stacked.append(x)
        else:
            carried.append(body.accumulated(x))
    if draft.chance(0.15):
        stacked.append(draft.rng.choice(body.values))
    erase_unused(body.b, [*carried, *stacked])
    reverse = draft.chance(0.3)
    return body.loop.finish(draft.b, carried, stacked, trips=body.trips, reverse=reverse).results


def _holds(draft, x):
    """A scalar that depends on all of `x`, so that the devices must agree on it."""
    b, spec = draft.b, spec_of(x)
    positive = b.to(b.compare(b.to(x, "f32"), 0, test="gt"), "i32")
    count = b.reduce_sum(positive, axes=tuple(range(spec.ndim)))
    return b.compare(count, spec.size // 3, test="ge")


def open_loop(draft, grow):
    """A conditional is such a loop whose body always ends it."""
    body, outer = _Body(draft, trips=None), draft.b
    b = body.b
    body.loop.carry(_holds(draft, draft.pick()[0]))
    done = b.add(body.loop.carry(outer.scalar(0, "i32")), 1)
    results = body.fill(grow)
    carried = body.next_values()
    carried += map(body.accumulated, _unread(results, carried))
    if draft.chance(0.25):
        goes_on = b.scalar(False, BOOL)
    else:
        limit = b.minimum(body.argument(Spec((), "i32")), MOST_OPEN_TRIPS)
        goes_on = b.compare(done, limit, test="lt")
        if draft.chance():
            goes_on = b.bit_and(goes_on, _holds(body, draft.rng.choice(carried)))
    carried = [goes_on, done, *carried]
    erase_unused(b, carried)
    # The cost model's guess has no bearing on the result.
    loop = body.loop.finish(outer, carried, [], trips=draft.one(1, 2, 10), conditional=True)
    return loop.results[draft.one(0, 1, 2, 2) :]
