cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .common cimport wide

# Memory that a node holds at the checkpoints `first <= t < last`, by choice.
cdef struct Load:
    int first
    int last
    int64_t at  # In `usages`.


@cython.final
cdef class Memory:
    cdef vector[wide] room  # At each checkpoint.
    cdef vector[int] first_load  # Of each node.
    cdef vector[Load] loads
    cdef vector[int64_t] usages

    cdef int excess(self, const int* choices, vector[wide]& found) except -1 nogil


@cython.final
cdef class Peak:
    cdef int leaves
    cdef vector[wide] highest
    cdef vector[wide] added

    cdef int reset(self, vector[wide]& values) except -1 nogil
    cdef void add(self, int first, int last, wide amount) noexcept nogil
    cdef wide value(self) noexcept nogil


cdef inline bint is_leaner(Memory memory, int node, int choice, int other) noexcept nogil:
    """Whether a choice never holds more than another."""
    cdef int at
    for at in range(memory.first_load[node], memory.first_load[node + 1]):
        if memory.usages[memory.loads[at].at + choice] > memory.usages[memory.loads[at].at + other]:
            return False
    return True
