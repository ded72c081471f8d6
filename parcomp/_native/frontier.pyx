# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Elimination under the memory limit: each table entry holds its trade-offs of cost and memory.

A plan's regret is how far its priced cost lies above the least. One that fits costs at least the
Lagrangian bound plus its regret, so only entries and partial plans of small regret are visited.
"""

cimport cython
from libc.stdint cimport int64_t
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from .common cimport from_python, to_fixed, wide
from .elimination cimport Bucket, Buckets, Factor
from .memory cimport Load, Memory
from .prices cimport Prices
from .region cimport Region

# A state is a partial plan: these numbers, then the memory that it holds at each watched time.
cdef enum:
    REGRET = 0
    COST = 1  # Less a constant of its table entry.
    TRAIL = 2  # An index of `trails`; while `prune` has not seen it, a pair of them.
    HELD = 3

cdef enum:
    MAX_PAIRS = 1 << 18  # Tried in one join.
    MAX_RIVALS = 48  # Compared with a state when more than one time is watched.
    NO_TRAIL = 0

# A table entry that some plan of small regret uses.
cdef struct Cell:
    int64_t index
    wide regret  # The least of any plan that uses it.
    size_t first  # Its states are these numbers of its step's.
    size_t last

ctypedef pair[int64_t, wide] Reached
ctypedef pair[pair[wide, wide], size_t] Ranked


@cython.final
cdef class Frontier:
    """Needs a region of the whole graph, eliminated at the present prices, and its best plan."""

    cdef Region region
    cdef Buckets buckets
    cdef Prices prices
    cdef Memory memory
    cdef wide max_regret
    cdef size_t beam
    cdef size_t stride
    cdef vector[wide] room
    cdef readonly bint complete  # False once the beam has dropped a state.
    cdef double work
    cdef size_t stored

    cdef int step  # Runs down while marking cells, and up while filling them.
    cdef bint marking
    cdef size_t cell
    cdef vector[vector[Reached]] reached
    cdef vector[vector[Cell]] cells
    cdef vector[vector[wide]] states
    cdef vector[wide] total  # The states of the finished components together.
    cdef vector[pair[int, int]] trails  # Two trails, or a node's complement and its choice.

    cdef vector[int] picks
    cdef vector[wide] partial
    cdef vector[wide] gathered
    cdef vector[wide] joined
    cdef vector[Ranked] ranked
    cdef vector[size_t] kept

    def __init__(self, Region region, const int[::1] choices, max_regret, size_t beam):
        cdef int node, time, steps = region.buckets.buckets.size()
        self.region, self.buckets, self.prices = region, region.buckets, region.prices
        self.memory = region.prices.memory
        self.max_regret, self.beam, self.complete = from_python(max_regret), beam, True
        self.stride = HELD + self.prices.times.size()
        self.total.resize(self.stride)
        for node in range(region.graph.nodes):
            if not region.is_free(node):
                self.hold(self.total.data(), node, choices[node])
        for time in range(<int>self.prices.times.size()):
            self.room.push_back(self.memory.room[self.prices.times[time]] - self.total[HELD + time])
        self.total.assign(self.stride, 0)
        if not self.fits(self.total.data()):
            self.total.clear()
        self.trails.resize(NO_TRAIL + 1)
        self.picks.resize(region.nodes.size())
        self.reached.resize(steps)
        self.cells.resize(steps)
        self.states.resize(steps)
        self.step, self.marking = steps - 1, True

    @property
    def size(self):
        """Roughly the bytes in use."""
        return 8 * self.trails.size() + self.stored

    def advance(self, double work):
        """Goes on for about that long. Gives the work done, and whether the end is reached."""
        self.work = 0
        with nogil:
            while self.work < work and self.marking:
                self.mark_next()
            while self.work < work and self.step < <int>self.cells.size():
                self.fill_next()
        return self.work, not self.marking and self.step == <int>self.cells.size()

    def finish(self, int[::1] choices):
        """Writes the cheapest plan found that fits at the watched times; false if there is none."""
        if self.total.empty():
            return False
        cdef vector[int] waiting = [<int>self.total[TRAIL]]
        cdef pair[int, int] trail
        while not waiting.empty():
            trail = self.trails[waiting.back()]
            waiting.pop_back()
            if trail.first < 0:
                choices[~trail.first] = trail.second
            elif trail.first != NO_TRAIL or trail.second != NO_TRAIL:
                waiting.push_back(trail.first)
                waiting.push_back(trail.second)
        return True

    cdef int mark_next(self) except -1 nogil:
        """Passes one cell's regret down to the entries of the messages that it sums."""
        if self.step < 0:
            self.marking, self.step = False, 0
            return 0
        if self.cell == 0:
            self.collect_cells()
        cdef Bucket* bucket = &self.buckets.buckets[self.step]
        cdef Cell* cell = &self.cells[self.step][self.cell]
        cdef wide* regrets = self.regrets(cell)
        cdef int pick, index
        for pick in range(bucket.size):
            if cell.regret + regrets[pick] > self.max_regret:
                continue
            self.picks[bucket.node], index = pick, bucket.first_factor
            while index >= self.buckets.first_message:
                self.reached[index - self.buckets.first_message].push_back(
                    Reached(self.entry_of(index), cell.regret + regrets[pick])
                )
                index = self.buckets.factors[index].next
                self.work += 80
                self.stored += sizeof(Reached)
        self.cell += 1
        if self.cell == self.cells[self.step].size():
            self.step, self.cell = self.step - 1, 0
        return 0

    cdef int collect_cells(self) except -1 nogil:
        cdef vector[Reached] reached
        cdef Reached item
        reached.swap(self.reached[self.step])
        self.stored -= reached.size() * sizeof(Reached)
        if reached.empty():  # The last step of a component.
            reached.push_back(Reached(0, 0))
        sort(reached.begin(), reached.end())
        for item in reached:
            if self.cells[self.step].empty() or self.cells[self.step].back().index != item.first:
                self.cells[self.step].push_back(Cell(item.first, item.second, 0, 0))
                self.stored += sizeof(Cell)
        return 0

    cdef wide* regrets(self, Cell* cell) noexcept nogil:
        """Sets `picks` to a cell of this step, and gives what each choice there adds to regret."""
        cdef Bucket* bucket = &self.buckets.buckets[self.step]
        cdef Factor* message = &self.buckets.factors[bucket.message]
        cdef int64_t index = cell.index
        cdef Bucket* other
        cdef int i
        for i in range(message.arity - 1, -1, -1):
            other = &self.buckets.buckets[self.buckets.scopes[message.scope_at + i]]
            self.picks[other.node], index = index % other.size, index // other.size
        cdef wide* row = self.buckets.row_given(self.step, self.picks.data())
        for i in range(bucket.size):
            row[i] -= self.buckets.values[message.at + cell.index]
        self.work += 150 + 6 * bucket.size
        return row

    cdef inline int64_t entry_of(self, int index) noexcept nogil:
        cdef Factor* factor = &self.buckets.factors[index]
        return self.buckets.offset(factor, factor.arity, self.picks.data())

    cdef int fill_next(self) except -1 nogil:
        """Finds the states of one cell from those of the messages that it sums."""
        cdef Bucket* bucket = &self.buckets.buckets[self.step]
        cdef Cell* cell = &self.cells[self.step][self.cell]
        cdef wide* regrets = self.regrets(cell)
        cdef wide allowed = self.max_regret - cell.regret
        cdef int pick, index, sources = 0
        self.gathered.clear()
        for pick in range(bucket.size):
            if regrets[pick] > allowed:
                continue
            self.picks[bucket.node], index = pick, bucket.first_factor
            self.start_state(bucket.node, pick, regrets[pick])
            while index >= self.buckets.first_message:
                self.join_message(index, allowed)
                index = self.buckets.factors[index].next
            self.gathered.insert(self.gathered.end(), self.partial.begin(), self.partial.end())
            sources += 1
        if sources > 1:
            self.prune(self.gathered, self.partial)
        cdef vector[wide]* states = &self.states[self.step]
        cell.first = states.size()
        cell.last = cell.first + self.partial.size()
        states.insert(states.end(), self.partial.begin(), self.partial.end())
        self.stored += self.partial.size() * sizeof(wide)
        self.cell += 1
        if self.cell == self.cells[self.step].size():
            self.close_step()
        return 0

    cdef int close_step(self) except -1 nogil:
        cdef Bucket* bucket = &self.buckets.buckets[self.step]
        cdef int index = bucket.first_factor
        while index >= self.buckets.first_message:
            self.release(index - self.buckets.first_message)
            index = self.buckets.factors[index].next
        if not self.buckets.factors[bucket.message].arity:
            self.join(self.total, self.partial.data(), self.partial.size(), self.max_regret)
            self.release(self.step)
        self.step, self.cell = self.step + 1, 0
        return 0

    cdef void release(self, int step) noexcept nogil:
        cdef vector[wide] nothing
        self.stored -= self.states[step].size() * sizeof(wide)
        self.states[step].swap(nothing)

    cdef int start_state(self, int place, int pick, wide regret) except -1 nogil:
        cdef int node = self.region.nodes[place]
        cdef int choice = self.region.options[self.region.first_option[place] + pick]
        self.partial.assign(self.stride, 0)
        self.partial[REGRET] = regret
        self.partial[COST] = regret - to_fixed(self.prices.charge(node, choice))
        self.partial[TRAIL] = self.trails.size()
        self.trails.push_back(pair[int, int](~node, choice))
        self.hold(self.partial.data(), node, choice)
        if not self.fits(self.partial.data()):
            self.partial.clear()
        return 0

    cdef void hold(self, wide* state, int node, int choice) noexcept nogil:
        cdef int at, time
        cdef Load load
        for at in range(self.memory.first_load[node], self.memory.first_load[node + 1]):
            load = self.memory.loads[at]
            for time in range(self.prices.rank[load.first], self.prices.rank[load.last]):
                state[HELD + time] += self.memory.usages[load.at + choice]
            self.work += 5

    cdef inline bint fits(self, const wide* state) noexcept nogil:
        cdef size_t time
        for time in range(self.room.size()):
            if state[HELD + time] > self.room[time]:
                return False
        return True

    cdef int join_message(self, int index, wide allowed) except -1 nogil:
        cdef int step = index - self.buckets.first_message
        cdef int64_t wanted = self.entry_of(index)
        cdef Cell* cells = self.cells[step].data()
        cdef size_t half, count = self.cells[step].size()
        while count > 1:
            half = count // 2
            cells, count = cells + (half if cells[half].index <= wanted else 0), count - half
        return self.join(
            self.partial, self.states[step].data() + cells.first, cells.last - cells.first, allowed
        )

    cdef int join(
        self, vector[wide]& states, const wide* others, size_t length, wide allowed
    ) except -1 nogil:
        """Replaces `states` by the best sums of one of them and one of the others."""
        cdef size_t i, j = 0, k, at, stride = self.stride
        cdef size_t pairs = (states.size() // stride) * (length // stride)
        cdef size_t skip = 1 + pairs // MAX_PAIRS
        self.complete &= skip == 1
        self.joined.clear()
        while j < length:
            i = 0
            while i < states.size():
                if states[i + REGRET] + others[j + REGRET] <= allowed:
                    at = self.joined.size()
                    for k in range(stride):
                        self.joined.push_back(states[i + k] + others[j + k])
                    self.joined[at + TRAIL] = ~(states[i + TRAIL] << 32 | others[j + TRAIL])
                    if not self.fits(&self.joined[at]):
                        self.joined.resize(at)
                i += stride
            j += skip * stride
        self.work += 60 + 3 * pairs // skip
        return self.prune(self.joined, states)

    cdef int prune(self, vector[wide]& states, vector[wide]& out) except -1 nogil:
        """Keeps the states that no other beats in both cost and memory, cheapest first."""
        cdef size_t at = 0, k
        cdef Ranked item
        cdef wide trail
        self.ranked.clear()
        while at < states.size():
            item.first.first, item.first.second, item.second = states[at + COST], 0, at
            for k in range(HELD, self.stride):
                item.first.second += states[at + k]
            self.ranked.push_back(item)
            at += self.stride
        sort(self.ranked.begin(), self.ranked.end())
        self.work += self.ranked.size() * (25 + 6 * self.stride)
        self.kept.clear()
        for item in self.ranked:
            if not self.is_beaten(states.data(), item.second):
                self.kept.push_back(item.second)
        if self.kept.size() > self.beam:
            self.thin(states.data())
        out.clear()
        for at in self.kept:
            if states[at + TRAIL] < 0:
                trail, states[at + TRAIL] = ~states[at + TRAIL], self.trails.size()
                self.trails.push_back(pair[int, int](trail >> 32, trail & 0x7FFFFFFF))
            out.insert(out.end(), &states[at], &states[at] + self.stride)
        return 0

    cdef bint is_beaten(self, const wide* states, size_t at) noexcept nogil:
        cdef size_t back, k, rival, rivals = 1 if self.room.size() <= 1 else MAX_RIVALS
        for back in range(min(rivals, self.kept.size())):
            rival = self.kept[self.kept.size() - 1 - back]
            self.work += 3
            for k in range(HELD, self.stride):
                if states[rival + k] > states[at + k]:
                    break
            else:
                return True
        return False

    cdef void thin(self, const wide* states) noexcept nogil:
        """Keeps a spread from cheap to lean: the least regret in each run, and the leanest."""
        cdef size_t run, i, best, count = self.kept.size() - 1, runs = self.beam - 1
        for run in range(runs):
            best = self.kept[run * count // runs]
            for i in range(run * count // runs, (run + 1) * count // runs):
                if states[self.kept[i] + REGRET] < states[best + REGRET]:
                    best = self.kept[i]
            self.kept[run] = best
        self.kept[runs] = self.kept.back()
        self.kept.erase(self.kept.begin() + self.beam, self.kept.end())
        self.complete = False
