# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""The costs of a problem, as the kernels read them."""

cimport cython

from .common cimport FORBIDDEN, to_array, to_python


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
        cdef int node, edge, u, v
        cdef const int64_t* table
        self.nodes, self.edges = node_start.shape[0] - 1, edges.shape[0]
        self.choices = node_costs.shape[0]
        self.start, self.costs, self.table_costs = node_start, node_costs, table_costs
        self.sizes.resize(self.nodes)
        self.first_arc.resize(self.nodes + 1)
        for edge in range(self.edges):
            self.first_arc[edges[edge, 0] + 1] += 1
            self.first_arc[edges[edge, 1] + 1] += edges[edge, 0] != edges[edge, 1]
        for node in range(self.nodes):
            self.first_arc[node + 1] += self.first_arc[node]
            self.sizes[node] = node_start[node + 1] - node_start[node]
            while <int>self.identity.size() < self.sizes[node]:
                self.identity.push_back(self.identity.size())

        cdef vector[int] free = self.first_arc
        self.arcs.resize(free.back())
        for edge in range(self.edges):
            u, v, table = edges[edge, 0], edges[edge, 1], &table_costs[table_start[edges[edge, 2]]]
            self.entries += <int64_t>self.sizes[u] * self.sizes[v]
            if u == v:
                self.arcs[free[u]] = Arc(table, self.sizes[u] + 1, 0, u, free[u])
            else:
                self.arcs[free[u]] = Arc(table, self.sizes[v], 1, v, free[v])
                self.arcs[free[v]] = Arc(table, 1, self.sizes[v], u, free[u])
                free[v] += 1
            free[u] += 1

    @property
    def node_start(self):
        return self.start.base

    def restricted(self, const unsigned char[::1] allowed):
        """The same graph, except that other choices than the allowed cost FORBIDDEN."""
        cdef Graph other = Graph.__new__(Graph)
        cdef vector[int64_t] costs
        cdef int64_t at
        for at in range(self.choices):
            costs.push_back(self.costs[at] if allowed[at] else max(self.costs[at], FORBIDDEN))
        other.costs = to_array(costs.data(), costs.size() * sizeof(int64_t), "int64")
        other.nodes, other.edges, other.choices = self.nodes, self.edges, self.choices
        other.entries, other.sizes, other.identity = self.entries, self.sizes, self.identity
        other.first_arc, other.arcs = self.first_arc, self.arcs
        other.start, other.table_costs = self.start, self.table_costs
        return other

    def cost(self, const int[::1] choices):
        cdef wide total
        with nogil:
            total = self.total(&choices[0])
        return to_python(total)

    cdef wide total(self, const int* choices) noexcept nogil:
        cdef wide total = 0
        cdef int node, at
        for node in range(self.nodes):
            total += self.costs[self.start[node] + choices[node]]
            for at in range(self.first_arc[node], self.first_arc[node + 1]):
                if self.arcs[at].other <= node:
                    total += entry(&self.arcs[at], choices[node], choices[self.arcs[at].other])
        return total
