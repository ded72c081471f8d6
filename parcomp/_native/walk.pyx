# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Large neighbourhood search: a plan that improves by solving one region after another."""

cimport cython
from libc.math cimport INFINITY, exp
from libc.stdint cimport int64_t, uint64_t
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from .common cimport random_below, random_bits, random_unit, to_array, to_python, wide
from .graph cimport Arc, Graph, entry
from .memory cimport Load, Memory, Peak
from .prices cimport Prices
from .region cimport AT_RANDOM, Region

cdef int FAN_OUT = 12  # A region grows through about this many of a node's edges at most.
cdef double STEEPEST = 4  # The penalty's exponent at which it goes on as a straight line.


cdef inline double penalty(double excess) noexcept nogil:
    return exp(excess) if excess < STEEPEST else exp(STEEPEST) * (1 + excess - STEEPEST)


@cython.final
cdef class Walk:
    """Lowers cost plus a penalty on memory, and remembers the best plan that fitted.

    At a watched time the penalty is `price * softness * exp(excess / softness)`, so a byte at the
    limit costs `price`. A strict walk also never moves further over the limit.
    """

    cdef Graph graph
    cdef Memory memory
    cdef Prices prices
    cdef Region region
    cdef Peak peak
    cdef uint64_t random

    cdef vector[int] choices
    cdef vector[int] proposal  # Equal to `choices` between moves.
    cdef vector[int] best
    cdef wide total
    cdef wide best_cost

    cdef vector[double] base_prices
    cdef vector[double] excess
    cdef double softness
    cdef bint strict

    cdef vector[int] ranked  # Each node's choices, the most promising first.
    cdef vector[int] frontier
    cdef vector[int] options
    cdef vector[int] group
    cdef vector[char] grouped
    cdef vector[double] scratch

    def __init__(self, Graph graph, Memory memory, Prices prices, uint64_t seed):
        self.graph, self.memory, self.prices = graph, memory, prices
        self.region, self.peak = Region(graph, prices), Peak()
        self.random = seed
        self.region.ordering.random = random_bits(&self.random)
        self.grouped.resize(graph.nodes)
        self.ranked.resize(graph.choices)

    def restart(self, const int[::1] choices):
        cdef vector[wide] excess
        with nogil:
            self.choices.assign(&choices[0], &choices[0] + self.graph.nodes)
            self.proposal = self.choices
            self.total = self.graph.total(self.choices.data())
            self.memory.excess(self.choices.data(), excess)
            self.peak.reset(excess)
            self.best_cost = <wide>1 << 126
            self.remember()

    def rank(self, const double[::1] scores):
        """Moves will mostly try the choices with the lowest scores."""
        cdef vector[pair[double, int]] row
        cdef int node, i
        with nogil:
            for node in range(self.graph.nodes):
                row.clear()
                for i in range(self.graph.sizes[node]):
                    row.push_back(pair[double, int](scores[self.graph.start[node] + i], i))
                sort(row.begin(), row.end())
                for i in range(self.graph.sizes[node]):
                    self.ranked[self.graph.start[node] + i] = row[i].second

    def steer(self, const double[::1] prices, double softness, bint strict):
        """Sets the penalty. Must follow every restart and every newly watched time."""
        self.base_prices.assign(&prices[0], &prices[0] + prices.shape[0])
        self.softness, self.strict = softness, strict
        with nogil:
            self.prices.excess_of(self.choices.data(), self.excess)

    @property
    def plan(self):
        return to_array(self.choices.data(), self.choices.size() * sizeof(int), "int32")

    @property
    def cost(self):
        return to_python(self.total)

    def best_plan(self, below):
        """The cheapest plan since the restart that fitted, if it costs less than `below`."""
        if self.best_cost == <wide>1 << 126 or to_python(self.best_cost) >= below:
            return None
        return to_array(self.best.data(), self.best.size() * sizeof(int), "int32")

    def wander(self, double work, int nodes, int options, double max_table, double jitter):
        """Solves random regions of about that many nodes and options. Gives the work done."""
        with nogil:
            while self.region.work < work:
                self.grow(1 + nodes // 2 + random_below(&self.random, nodes), options)
                self.move(max_table, jitter)
        return self.region.take_work()

    def fuse(self, const int[::1] other, double max_table, double jitter):
        """Takes whatever is better in another plan. Gives the work done."""
        cdef int node
        cdef int[2] both
        with nogil:
            self.region.clear()
            for node in range(self.graph.nodes):
                if other[node] != self.choices[node]:
                    both[0], both[1] = self.choices[node], other[node]
                    self.region.add(node, both, 2)
            self.move(max_table, jitter)
            # Freezing can block a change that only pays as a whole, so each is also tried so.
            for node in self.region.nodes:
                self.proposal[node] = other[node]
            self.judge_proposal()
        return self.region.take_work() + 10 * self.graph.nodes

    cdef int random_centre(self) noexcept nogil:
        """Half the time, a node that holds memory at a watched time, if one is soon found."""
        cdef int node
        for _ in range(1 if random_below(&self.random, 2) else 30):
            node = random_below(&self.random, self.graph.nodes)
            if self.prices.first_load[node] < self.prices.first_load[node + 1]:
                break
        return node

    cdef int grow(self, int nodes, int options) except -1 nogil:
        """A connected region round a random node. Hubs, which are dear to solve, seldom join."""
        cdef int node, at, degree
        self.region.clear()
        self.frontier.assign(1, self.random_centre())
        while not self.frontier.empty() and <int>self.region.nodes.size() < nodes:
            at = random_below(&self.random, self.frontier.size())
            node, self.frontier[at] = self.frontier[at], self.frontier.back()
            self.frontier.pop_back()
            degree = self.graph.first_arc[node + 1] - self.graph.first_arc[node]
            if self.region.place[node] >= 0 or self.graph.sizes[node] == 1:
                continue
            if degree > nodes and not self.region.nodes.empty():
                continue
            self.enlist(node, options)
            for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                if self.region.nodes.size() == 1 or random_below(&self.random, degree) < FAN_OUT:
                    if self.region.place[self.graph.arcs[at].other] < 0:
                        self.frontier.push_back(self.graph.arcs[at].other)
            self.region.work += 100 + 5 * degree
        self.region.work += 300
        return 0

    cdef int enlist(self, int node, int count) except -1 nogil:
        """Adds a node with its present choice and mostly the best-ranked others."""
        cdef int i, choice, size = self.graph.sizes[node]
        self.options.assign(1, self.choices[node])
        for i in range(size):
            choice = self.ranked[self.graph.start[node] + i]
            if <int>self.options.size() == count:
                break
            if choice != self.choices[node] and (
                size - i < count or random_below(&self.random, 8)
            ):
                self.options.push_back(choice)
        return self.region.add(node, self.options.data(), self.options.size())

    cdef int move(self, double max_table, double jitter) except -1 nogil:
        """Solves the region at roughly the penalty's slope, and keeps what truly helps."""
        cdef size_t time
        cdef double slope, tilt = jitter * (2 * random_unit(&self.random) - 1)
        self.scratch.resize(self.excess.size())
        for time in range(self.excess.size()):
            slope = max(-1.0, min(self.excess[time] / self.softness, STEEPEST))
            self.scratch[time] = self.base_prices[time] * exp(slope + tilt)
        self.prices.assign(self.scratch.data())
        self.region.work += 20 * self.excess.size()
        self.region.lay_out(max_table, False, True)
        self.region.fill(self.choices.data(), AT_RANDOM)
        self.region.eliminate(INFINITY)
        self.region.decode(self.proposal.data())
        return self.judge_proposal()

    cdef int judge_proposal(self) except -1 nogil:
        """Changes that do not touch are independent but for memory, so each is judged alone."""
        cdef int node, member
        cdef wide change
        for node in self.region.nodes:
            if self.proposal[node] == self.choices[node]:
                continue
            change = self.gather(node)
            if <double>change + self.penalty_change() <= 0 and self.take_memory():
                self.total += change
                for member in self.group:
                    self.choices[member] = self.proposal[member]
                for member in range(<int>self.excess.size()):
                    self.excess[member] += self.scratch[member]
                self.remember()
            for member in self.group:
                self.proposal[member] = self.choices[member]
                self.grouped[member] = False
        return 0

    cdef wide gather(self, int seed) except? -1 nogil:
        """Collects in `group` the changed nodes connected to one, and gives the change in cost."""
        cdef wide doubled = 0, change
        cdef size_t done = 0
        cdef int node, at, before, after
        cdef Arc* arc
        self.group.assign(1, seed)
        self.grouped[seed] = True
        while done < self.group.size():
            node = self.group[done]
            before, after, done = self.choices[node], self.proposal[node], done + 1
            change = self.graph.costs[self.graph.start[node] + after]
            doubled += 2 * (change - self.graph.costs[self.graph.start[node] + before])
            for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                arc = &self.graph.arcs[at]
                change = entry(arc, after, self.proposal[arc.other])
                change -= entry(arc, before, self.choices[arc.other])
                if arc.other == node or self.proposal[arc.other] == self.choices[arc.other]:
                    change *= 2  # Unlike the edges within the group, it is met only once.
                elif not self.grouped[arc.other]:
                    self.grouped[arc.other] = True
                    self.group.push_back(arc.other)
                doubled += change
                self.region.work += 10
        return doubled >> 1

    cdef double penalty_change(self) except? -1 nogil:
        """Also leaves in `scratch` how the group changes memory at each watched time."""
        cdef int node, at, time
        cdef Load load
        cdef double amount, total = 0, held = 0
        self.scratch.assign(self.excess.size() + 1, 0)
        for node in self.group:
            for at in range(self.prices.first_load[node], self.prices.first_load[node + 1]):
                load = self.prices.loads[at]
                amount = self.prices.usages[load.at + self.proposal[node]]
                amount -= self.prices.usages[load.at + self.choices[node]]
                self.scratch[load.first] += amount
                self.scratch[load.last] -= amount
        for time in range(<int>self.excess.size()):
            held += self.scratch[time]
            self.scratch[time] = held
            if held:
                total += self.base_prices[time] * (
                    penalty((self.excess[time] + held) / self.softness)
                    - penalty(self.excess[time] / self.softness)
                )
        self.region.work += 50 + 5 * self.excess.size()
        return total * self.softness if total else 0  # Softness is infinite with no limit.

    cdef bint take_memory(self) noexcept nogil:
        """Moves the exact peak by the group's change, unless strictness forbids that."""
        cdef wide allowed = max(self.peak.value(), <wide>0)
        self.shift_peak(1)
        if self.strict and self.peak.value() > allowed:
            self.shift_peak(-1)
            return False
        return True

    cdef void shift_peak(self, int sign) noexcept nogil:
        cdef int node, at
        cdef Load load
        cdef int64_t amount
        for node in self.group:
            for at in range(self.memory.first_load[node], self.memory.first_load[node + 1]):
                load = self.memory.loads[at]
                amount = self.memory.usages[load.at + self.proposal[node]]
                amount -= self.memory.usages[load.at + self.choices[node]]
                if amount:
                    self.peak.add(load.first, load.last, sign * amount)
                    self.region.work += 100

    cdef int remember(self) except -1 nogil:
        if self.total < self.best_cost and self.peak.value() <= 0:
            self.best, self.best_cost = self.choices, self.total
            self.region.work += self.graph.nodes // 8
        return 0
