cimport cython
from libcpp.vector cimport vector

from .common cimport wide
from .elimination cimport Buckets
from .graph cimport Arc, Graph
from .ordering cimport Ordering, Pair
from .prices cimport Prices

cdef enum Ties:
    ANY
    LOWEST_CHOICES
    AT_RANDOM


@cython.final
cdef class Region:
    cdef Graph graph
    cdef Prices prices
    cdef Ordering ordering
    cdef Buckets buckets
    cdef readonly double work  # Done since it was last taken.

    cdef vector[int] nodes
    cdef vector[int] place  # Of each node of the graph in `nodes`, or -1.
    cdef vector[int] sizes
    cdef vector[int] first_option
    cdef vector[int] options
    cdef vector[Pair] pairs
    cdef vector[Arc*] arcs
    cdef vector[int] picks
    cdef int next_step

    cdef void clear(self) noexcept nogil
    cdef int add(self, int node, const int* options, int count) except -1 nogil
    cdef int lay_out(self, double max_table, bint by_fill, bint freeze) except -1 nogil
    cdef bint is_free(self, int node) noexcept nogil
    cdef int fill(self, const int* choices, Ties ties) except -1 nogil
    cdef int eliminate(self, double work) except -1 nogil
    cdef int decode(self, int* choices) except -1 nogil
    cdef wide priced_cost(self, const int* choices) noexcept nogil
