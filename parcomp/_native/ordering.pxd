cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

cdef struct Pair:
    int u
    int v

cdef struct Link:
    int node
    int next

cdef struct Vertex:
    int first_link
    int degree
    int64_t bits  # log2 of its own size, in fixed point.
    int64_t table_bits  # The same for the table that eliminating it would scan.
    bint gone


@cython.final
cdef class Ordering:
    cdef vector[int] order
    cdef int frozen
    cdef double work
    cdef uint64_t random

    cdef bint by_fill
    cdef int64_t max_bits
    cdef vector[Vertex] vertices
    cdef vector[Link] links
    cdef vector[uint64_t] joined
    cdef vector[int64_t] tournament  # A binary tree of least keys, with a leaf for each node.
    cdef vector[int] around
    cdef vector[int] others

    cdef int plan(
        self, vector[int]& sizes, vector[Pair]& pairs, double max_table, bint by_fill, bint freeze
    ) except -1 nogil
    cdef size_t slot(self, int u, int v) noexcept nogil
    cdef int join(self, int u, int v) except -1 nogil
    cdef int neighbours(self, int node, vector[int]& found) except -1 nogil
    cdef int enqueue(self, int node) except -1 nogil
    cdef void set_key(self, int node, int64_t key) noexcept nogil
    cdef int dequeue(self) noexcept nogil
    cdef int remove(self, int node, bint connect) except -1 nogil
    cdef int busiest_near(self, int node) except -1 nogil
