cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .common cimport wide

# An edge as one of its ends sees it. A self-loop has a single arc, which walks the diagonal.
cdef struct Arc:
    const int64_t* table
    int own_by
    int other_by
    int other
    int twin  # The same edge from the other end.


cdef inline int64_t entry(const Arc* arc, int64_t own, int64_t other) noexcept nogil:
    return arc.table[own * arc.own_by + other * arc.other_by]


@cython.final
cdef class Graph:
    cdef readonly int nodes
    cdef readonly int edges
    cdef readonly int64_t choices
    cdef readonly int64_t entries  # Of all edges, counting a shared table each time.
    cdef vector[int] sizes
    cdef vector[int] identity  # 0, 1, 2, ... up to the largest size.
    cdef vector[int] first_arc
    cdef vector[Arc] arcs
    cdef const int64_t[::1] start
    cdef const int64_t[::1] costs
    cdef const int64_t[::1] table_costs

    cdef wide total(self, const int* choices) noexcept nogil
