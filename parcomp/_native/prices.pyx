# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""A price per byte at a few watched times, in place of the limit: Lagrangian relaxation.

A plan that fits costs at least its cost plus its charges, less the refund. Charges are rounded
down and the refund up, so this holds exactly although prices are floating point.
"""

cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport floor, frexp, ldexp
from libcpp.algorithm cimport lower_bound

from .common cimport to_array, to_fixed


@cython.final
cdef class Prices:
    def __init__(self, Graph graph, Memory memory):
        self.graph, self.memory = graph, memory
        self.regroup()

    def __len__(self):
        return self.times.size()

    def watch(self, int time):
        """Adds a checkpoint and gives its position, or None if it is watched already."""
        cdef int position = self.rank[time]
        if self.rank[time + 1] > position:
            return None
        self.times.insert(self.times.begin() + position, time)
        with nogil:
            self.regroup()
        return position

    def set(self, const double[::1] prices):
        if prices.shape[0] != <int>self.times.size():
            raise ValueError("one price is needed for each watched time")
        self.assign(&prices[0])

    def excess(self, const int[::1] choices):
        """How far a plan is over the limit at each watched time."""
        cdef vector[double] found
        with nogil:
            self.excess_of(&choices[0], found)
        return to_array(found.data(), found.size() * sizeof(double), "float64")

    def charges(self):
        """Of every choice of every node."""
        cdef vector[double] found
        cdef int node, i
        for node in range(self.graph.nodes):
            for i in range(self.graph.sizes[node]):
                found.push_back(self.charge(node, i))
        return to_array(found.data(), found.size() * sizeof(double), "float64")

    @property
    def checkpoints(self):
        return self.times

    def room(self, int position):
        return <double>self.memory.room[self.times[position]]

    cdef int regroup(self) except -1 nogil:
        cdef int node, at, time, i, first, last, size
        cdef size_t group
        cdef Load load
        self.rank.clear()
        for time in range(<int>self.memory.room.size() + 1):
            at = lower_bound(self.times.begin(), self.times.end(), time) - self.times.begin()
            self.rank.push_back(at)
        self.summed.assign(self.times.size() + 1, 0)
        self.first_load.assign(1, 0)
        self.loads.clear()
        self.usages.clear()
        for node in range(self.graph.nodes):
            size = self.graph.sizes[node]
            for at in range(self.memory.first_load[node], self.memory.first_load[node + 1]):
                load = self.memory.loads[at]
                first, last = self.rank[load.first], self.rank[load.last]
                if first == last:
                    continue
                group = self.first_load.back()
                while group < self.loads.size() and (
                    self.loads[group].first != first or self.loads[group].last != last
                ):
                    group += 1
                if group == self.loads.size():
                    self.loads.push_back(Load(first, last, self.usages.size()))
                    self.usages.resize(self.usages.size() + size)
                for i in range(size):
                    self.usages[self.loads[group].at + i] += self.memory.usages[load.at + i]
            self.first_load.push_back(self.loads.size())
        return 0

    cdef void assign(self, const double* prices) noexcept nogil:
        """Rounds the prices to a common unit, so that every sum of them is exact."""
        cdef int time, exponent, count = self.times.size()
        cdef double total = 1e-200, price
        for time in range(count):
            total += prices[time]
        frexp(total, &exponent)
        cdef double unit = ldexp(1, exponent - 50)
        for time in range(count):
            # The refund must stay within what `to_fixed` can hold.
            price = min(prices[time], 1e20 / (<double>self.memory.room[self.times[time]] + 1))
            self.summed[time + 1] = self.summed[time] + floor(price / unit) * unit

    cdef inline double price(self, int first, int last) noexcept nogil:
        return self.summed[last] - self.summed[first]

    cdef double charge(self, int node, int choice) noexcept nogil:
        cdef double total = 0
        cdef int at
        cdef Load* load
        for at in range(self.first_load[node], self.first_load[node + 1]):
            load = &self.loads[at]
            total += self.price(load.first, load.last) * self.usages[load.at + choice]
        cdef int terms = self.memory.first_load[node + 1] - self.memory.first_load[node]
        return total * (1 - (2 * terms + 4) * DBL_EPSILON)

    cdef wide refund(self) noexcept nogil:
        """The price of all the room, in fixed point."""
        cdef wide total = 0
        cdef double worth
        cdef size_t time
        for time in range(self.times.size()):
            worth = self.price(time, time + 1) * <double>self.memory.room[self.times[time]]
            if worth:
                total += to_fixed(worth * (1 + 4 * DBL_EPSILON)) + 1
        return total

    cdef int excess_of(self, const int* choices, vector[double]& found) except -1 nogil:
        cdef int node, at, time
        cdef Load load
        cdef double held = 0
        found.assign(self.times.size() + 1, 0)
        for node in range(self.graph.nodes):
            for at in range(self.first_load[node], self.first_load[node + 1]):
                load = self.loads[at]
                found[load.first] += self.usages[load.at + choices[node]]
                found[load.last] -= self.usages[load.at + choices[node]]
        found.pop_back()
        for time in range(<int>found.size()):
            held += found[time]
            found[time] = held - <double>self.memory.room[self.times[time]]
        return 0
