cimport cython
from libcpp.vector cimport vector

from .common cimport wide
from .graph cimport Graph
from .memory cimport Load, Memory


@cython.final
cdef class Prices:
    cdef Graph graph
    cdef Memory memory
    cdef vector[int] times  # The watched checkpoints, in order.
    cdef vector[int] rank  # How many of them lie before each checkpoint.
    cdef vector[double] summed  # The prices before each watched time.
    # The memory's loads, counted in watched times, with equal ranges of a node merged.
    cdef vector[int] first_load
    cdef vector[Load] loads
    cdef vector[double] usages

    cdef int regroup(self) except -1 nogil
    cdef void assign(self, const double* prices) noexcept nogil
    cdef double price(self, int first, int last) noexcept nogil
    cdef double charge(self, int node, int choice) noexcept nogil
    cdef wide refund(self) noexcept nogil
    cdef int excess_of(self, const int* choices, vector[double]& found) except -1 nogil
