cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .common cimport wide
from .ordering cimport Pair


@cython.final
cdef class Graph:
    cdef readonly int count
    cdef vector[int] sizes
    cdef vector[int] identity  # 0, 1, 2, ... up to the largest size.
    cdef vector[Pair] pairs
    cdef vector[const int64_t*] tables
    cdef const int64_t[::1] start
    cdef const int64_t[::1] costs
    cdef const int64_t[::1] table_costs

    cdef wide total(self, const int* choices) noexcept nogil
