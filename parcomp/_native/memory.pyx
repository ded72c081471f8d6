# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""The memory limit, as one constraint at each time that could overflow."""

cimport cython
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair

from .common cimport from_python
from .graph cimport Graph


@cython.final
cdef class Memory:
    """Usages count from each node's leanest choice; `room` is what those choices leave."""

    @staticmethod
    def unlimited(Graph graph):
        cdef Memory self = Memory()
        self.first_load.resize(graph.nodes + 1)
        return self

    @staticmethod
    def limited(Graph graph, const int64_t[::1] usages, const int64_t[:, ::1] intervals, limit):
        """Keeps as checkpoints only the times just before something is freed."""
        cdef Memory self = Memory()
        cdef wide room = from_python(min(limit, 1 << 100)), spread = 0
        cdef vector[int64_t] least = vector[int64_t](graph.nodes)
        cdef vector[int64_t] most = vector[int64_t](graph.nodes)
        cdef vector[Load] spans = vector[Load](graph.nodes)
        # At equal times ends sort first: they carry the complement of the node.
        cdef vector[pair[int64_t, int]] events
        cdef pair[int64_t, int] event
        cdef int node
        cdef int64_t at
        cdef bint rising = False
        for node in range(graph.nodes):
            least[node] = most[node] = usages[graph.start[node]]
            for at in range(graph.start[node], graph.start[node + 1]):
                least[node], most[node] = min(least[node], usages[at]), max(most[node], usages[at])
            if most[node] and intervals[node, 0] < intervals[node, 1]:
                events.push_back(pair[int64_t, int](intervals[node, 0], node))
                events.push_back(pair[int64_t, int](intervals[node, 1], ~node))
        sort(events.begin(), events.end())

        for event in events:
            if event.second >= 0:
                node = event.second
                spans[node].first = self.room.size()
                room -= least[node]
                spread += most[node] - least[node]
            else:
                node = ~event.second
                if rising and spread > room:
                    self.room.push_back(room)
                spans[node].last = self.room.size()
                room += least[node]
                spread -= most[node] - least[node]
            rising = event.second >= 0

        self.first_load.push_back(0)
        for node in range(graph.nodes):
            if spans[node].first < spans[node].last and least[node] < most[node]:
                self.loads.push_back(Load(spans[node].first, spans[node].last, self.usages.size()))
                for at in range(graph.start[node], graph.start[node + 1]):
                    self.usages.push_back(usages[at] - least[node])
            self.first_load.push_back(self.loads.size())
        return self

    @property
    def checkpoints(self):
        return self.room.size()

    def overflow(self, const int[::1] choices):
        """The checkpoint at which a plan is furthest over the limit, or None if it fits."""
        cdef vector[wide] excess
        cdef int time, worst = -1
        with nogil:
            self.excess(&choices[0], excess)
            for time in range(<int>excess.size()):
                if excess[time] > (0 if worst < 0 else excess[worst]):
                    worst = time
        return None if worst < 0 else worst

    cdef int excess(self, const int* choices, vector[wide]& found) except -1 nogil:
        """How far a plan is over the limit at each checkpoint."""
        cdef int node, at, time
        cdef Load load
        cdef wide held = 0
        found.assign(self.room.size() + 1, 0)
        for node in range(<int>self.first_load.size() - 1):
            for at in range(self.first_load[node], self.first_load[node + 1]):
                load = self.loads[at]
                found[load.first] += self.usages[load.at + choices[node]]
                found[load.last] -= self.usages[load.at + choices[node]]
        found.pop_back()
        for time in range(<int>found.size()):
            held += found[time]
            found[time] = held - self.room[time]
        return 0


@cython.final
cdef class Peak:
    """The largest of some values, under additions to ranges of them: a segment tree."""

    cdef int reset(self, vector[wide]& values) except -1 nogil:
        cdef int at
        self.leaves = 1
        while self.leaves < <int>values.size():
            self.leaves *= 2
        self.highest.assign(2 * self.leaves, -(<wide>1 << 120))
        self.added.assign(2 * self.leaves, 0)
        for at in range(<int>values.size()):
            self.highest[self.leaves + at] = values[at]
        for at in range(self.leaves - 1, 0, -1):
            self.highest[at] = max(self.highest[2 * at], self.highest[2 * at + 1])
        return 0

    cdef void add(self, int first, int last, wide amount) noexcept nogil:
        cdef int low = first + self.leaves, high = last + self.leaves, at
        cdef int[2] ends = [low, high - 1]
        while low < high:
            if low & 1:
                self.highest[low] += amount
                self.added[low] += amount
            if high & 1:
                self.highest[high - 1] += amount
                self.added[high - 1] += amount
            low, high = (low + 1) >> 1, high >> 1
        for at in ends:
            while (at := at >> 1):
                self.highest[at] = max(self.highest[2 * at], self.highest[2 * at + 1])
                self.highest[at] += self.added[at]

    cdef wide value(self) noexcept nogil:
        return self.highest[1]
