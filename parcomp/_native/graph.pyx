# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""The costs of a problem, as the kernels read them."""

cimport cython

from .common cimport to_python


@cython.final
cdef class Graph:
    """Borrows the arrays of a `Problem`, which has checked them."""

    def __init__(
        self,
        const int64_t[::1] node_start,
        const int64_t[::1] node_costs,
        const int[:, ::1] edges,
        const int64_t[::1] table_start,
        const int64_t[::1] table_costs,
    ):
        cdef Py_ssize_t i
        self.count = node_start.shape[0] - 1
        self.start, self.costs, self.table_costs = node_start, node_costs, table_costs
        self.sizes.resize(self.count)
        self.pairs.resize(edges.shape[0])
        self.tables.resize(edges.shape[0])
        for i in range(self.count):
            self.sizes[i] = node_start[i + 1] - node_start[i]
            while <int>self.identity.size() < self.sizes[i]:
                self.identity.push_back(self.identity.size())
        for i in range(edges.shape[0]):
            self.pairs[i] = Pair(edges[i, 0], edges[i, 1])
            self.tables[i] = &table_costs[table_start[edges[i, 2]]]

    def cost(self, const int[::1] choices):
        return to_python(self.total(&choices[0]))

    cdef wide total(self, const int* choices) noexcept nogil:
        cdef wide total = 0
        cdef size_t i
        cdef Pair pair
        for i in range(self.sizes.size()):
            total += self.costs[self.start[i] + choices[i]]
        for i in range(self.pairs.size()):
            pair = self.pairs[i]
            total += self.tables[i][<int64_t>choices[pair.u] * self.sizes[pair.v] + choices[pair.v]]
        return total
