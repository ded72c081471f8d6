# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Elimination over a whole graph."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from .common cimport fixed, wide
from .elimination cimport Buckets
from .graph cimport Graph
from .ordering cimport Ordering, Pair


@cython.final
cdef class Exact:
    cdef Graph graph
    cdef Ordering ordering
    cdef Buckets buckets

    def __init__(self, Graph graph, uint64_t seed):
        self.graph, self.ordering, self.buckets = graph, Ordering(), Buckets()
        self.ordering.random = seed

    def plan(self, double max_table, bint by_fill, bint freeze):
        cdef bint whole
        with nogil:
            whole = self.ordering.plan(self.graph.sizes, self.graph.pairs, max_table, by_fill, freeze)
            if whole:
                self.buckets.lay_out(self.graph.sizes, self.graph.pairs, self.ordering.order)
        return (self.buckets.work, self.buckets.entries) if whole else None

    def minimise(self, int[::1] choices, const double[::1] extra):
        cdef int node, i, j, step
        cdef size_t e
        cdef wide* row
        cdef Pair pair
        cdef const int64_t* table
        cdef int64_t width
        cdef bint priced = extra is not None
        with nogil:
            self.buckets.allocate()
            for node in self.ordering.order:
                row = self.buckets.unary(node)
                for i in range(self.graph.sizes[node]):
                    row[i] = fixed(self.graph.costs[self.graph.start[node] + i]) + i
                    if priced:
                        row[i] += <wide>(extra[self.graph.start[node] + i] * 4294967296.0)
            for e in range(self.graph.pairs.size()):
                pair, table = self.graph.pairs[e], self.graph.tables[e]
                width = self.graph.sizes[pair.v]
                if self.buckets.pair_factor[e] >= 0:
                    self.buckets.set_pair(e, pair, table, width, self.graph.identity.data(), self.graph.identity.data())
                elif self.buckets.step[pair.u] >= 0:
                    row = self.buckets.unary(pair.u)
                    for i in range(self.graph.sizes[pair.u]):
                        row[i] += fixed(table[i * width + (i if pair.u == pair.v else choices[pair.v])])
                elif self.buckets.step[pair.v] >= 0:
                    row = self.buckets.unary(pair.v)
                    for i in range(width):
                        row[i] += fixed(table[choices[pair.u] * width + i])
            for step in range(<int>self.ordering.order.size()):
                self.buckets.eliminate(step)
            self.buckets.decode(&choices[0])
