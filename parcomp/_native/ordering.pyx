# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Greedy elimination orders, in time near linear in the graph."""

cimport cython
from libc.math cimport log2
from libc.stdint cimport INT64_MAX

from .common cimport random_unit

cdef enum:
    BIT = 256  # The unit of `Vertex.bits`.
    MAX_FILL = 1023


cdef inline uint64_t pair_key(int u, int v) noexcept nogil:
    """Never 0, which marks an empty slot, since `u` and `v` differ."""
    return <uint64_t>min(u, v) << 32 | <uint64_t>max(u, v)


@cython.final
cdef class Ordering:
    """Chooses the order in which to eliminate nodes, so that the tables stay small."""

    cdef int plan(
        self, vector[int]& sizes, vector[Pair]& pairs, double max_table, bint by_fill, bint freeze
    ) except -1 nogil:
        """Fills `order`, taking the smallest table first or, `by_fill`, the fewest new edges.

        Nodes of one choice are left out. Where every table would exceed `max_table`, `freeze`
        leaves out a well-connected node too; without it the plan stops and returns false.
        """
        cdef int node, count = sizes.size()
        cdef size_t slots = 64
        cdef int64_t bits
        cdef Pair pair
        self.by_fill, self.max_bits = by_fill, <int64_t>(BIT * log2(max_table))
        self.frozen, self.work = 0, 0
        self.order.clear()
        self.links.clear()
        self.tournament.assign(2 * count + 2, INT64_MAX)
        self.vertices.resize(count)
        while slots < 6 * pairs.size():
            slots *= 2
        self.joined.assign(slots, 0)
        for node in range(count):
            bits = <int64_t>(BIT * log2(sizes[node]))
            self.vertices[node] = Vertex(-1, 0, bits, bits, sizes[node] == 1)
        for pair in pairs:
            if pair.u != pair.v and sizes[pair.u] > 1 and sizes[pair.v] > 1:
                self.join(pair.u, pair.v)
        for node in range(count):
            if sizes[node] > 1:
                self.enqueue(node)

        while (node := self.dequeue()) >= 0:
            if self.vertices[node].table_bits <= self.max_bits or not self.vertices[node].degree:
                self.order.push_back(node)
                self.remove(node, True)
            elif freeze:
                self.frozen += 1
                self.remove(self.busiest_near(node), False)
            else:
                return False
        return True

    cdef inline size_t slot(self, int u, int v) noexcept nogil:
        """Where the edge is in the hash set `joined`, or where it would go."""
        cdef uint64_t key = pair_key(u, v)
        cdef size_t mask = self.joined.size() - 1
        cdef size_t at = (key * 0x9E3779B97F4A7C15ULL >> 32) & mask
        while self.joined[at] and self.joined[at] != key:
            at = (at + 1) & mask
        return at

    cdef int join(self, int u, int v) except -1 nogil:
        cdef size_t at = self.slot(u, v)
        if self.joined[at]:
            return 0
        self.joined[at] = pair_key(u, v)
        cdef Vertex* vertex
        for _ in range(2):
            vertex = &self.vertices[u]
            self.links.push_back(Link(v, vertex.first_link))
            vertex.first_link = self.links.size() - 1
            vertex.degree += 1
            vertex.table_bits += self.vertices[v].bits
            u, v = v, u
        if self.links.size() > self.joined.size():
            self.joined.assign(4 * self.joined.size(), 0)
            for at in range(0, self.links.size(), 2):
                u, v = self.links[at].node, self.links[at + 1].node
                self.joined[self.slot(u, v)] = pair_key(u, v)
        return 0

    cdef int neighbours(self, int node, vector[int]& found) except -1 nogil:
        """Links to nodes that are gone are dropped only here, which keeps hubs cheap."""
        cdef int* link = &self.vertices[node].first_link
        found.clear()
        while link[0] >= 0:
            if self.vertices[self.links[link[0]].node].gone:
                link[0] = self.links[link[0]].next
            else:
                found.push_back(self.links[link[0]].node)
                link = &self.links[link[0]].next
        return 0

    cdef int enqueue(self, int node) except -1 nogil:
        cdef Vertex* vertex = &self.vertices[node]
        cdef int64_t fill = 0
        cdef size_t i, j
        if vertex.table_bits > self.max_bits:
            fill = MAX_FILL
        elif self.by_fill and vertex.degree > 1:
            self.neighbours(node, self.others)
            for i in range(self.others.size()):
                for j in range(i):
                    fill += not self.joined[self.slot(self.others[i], self.others[j])]
            self.work += vertex.degree * vertex.degree
            fill = min(fill, MAX_FILL - 1)
        self.set_key(node, fill << 48 | min(vertex.table_bits, 0xFFFF) << 32 | node)
        return 0

    cdef inline void set_key(self, int node, int64_t key) noexcept nogil:
        """Unlike a heap, a tournament needs no branch that depends on the keys."""
        cdef int64_t* winners = self.tournament.data()
        cdef size_t at = self.vertices.size() + node
        if winners[at] == key:
            return
        winners[at] = key
        while at > 1:
            key = min(key, winners[at ^ 1])
            at >>= 1
            winners[at] = key

    cdef int dequeue(self) noexcept nogil:
        cdef int64_t key = self.tournament[1]
        if key == INT64_MAX:
            return -1
        self.set_key(key & 0x7FFFFFFF, INT64_MAX)
        return key & 0x7FFFFFFF

    cdef int remove(self, int node, bint connect) except -1 nogil:
        cdef size_t i, j
        cdef int other
        self.vertices[node].gone = True
        self.set_key(node, INT64_MAX)
        self.neighbours(node, self.around)
        for i in range(self.around.size()):
            other = self.around[i]
            self.vertices[other].degree -= 1
            self.vertices[other].table_bits -= self.vertices[node].bits
            for j in range(i if connect else 0):
                self.join(other, self.around[j])
        for other in self.around:
            self.enqueue(other)
        self.work += 100 + 60 * self.around.size()
        return 0

    cdef int busiest_near(self, int node) except -1 nogil:
        """A neighbour of high degree, with some chance so that repeated plans differ."""
        cdef int other, busiest = node
        cdef double score, most = 0
        self.neighbours(node, self.around)
        for other in self.around:
            score = self.vertices[other].degree * (0.2 + random_unit(&self.random))
            if score > most:
                busiest, most = other, score
        return busiest
