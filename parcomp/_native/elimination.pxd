cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .common cimport wide
from .graph cimport Arc
from .ordering cimport Pair

# A table over some steps, stored row-major with the latest step outermost. It waits in the
# bucket of its earliest step, whose choices are therefore contiguous.
cdef struct Factor:
    int64_t at  # In `values`.
    int scope_at  # In `scopes`.
    int arity
    int next  # In the same bucket, or -1.

cdef struct Bucket:
    int node
    int size
    int64_t unary_at
    int first_factor
    int64_t work
    int message  # The factor that eliminating this step leaves.

# How one factor's cursor moves with one step of the message's scope.
cdef struct Stride:
    int cursor
    int64_t by
    bint last  # The factor depends on no deeper step, so its row is known.


@cython.final
cdef class Buckets:
    cdef vector[int] step  # Of each node, or -1 if it is held.
    cdef vector[Bucket] buckets
    cdef vector[Factor] factors
    cdef vector[int] scopes
    cdef vector[int] pair_factor
    cdef vector[wide] values
    cdef int first_message  # The factors before it are edges; the rest follow the steps.
    cdef double entries
    cdef double work

    cdef vector[int] level
    cdef vector[wide*] cursors
    cdef vector[vector[Stride]] strides
    cdef vector[wide] rows
    cdef vector[wide] block

    cdef int lay_out(
        self, vector[int]& sizes, vector[Pair]& pairs, vector[int]& order
    ) except -1 nogil
    cdef int add_factor(self, int scope_at) except -1 nogil
    cdef int allocate(self) except -1 nogil
    cdef wide* unary(self, int node) noexcept nogil
    cdef void set_pair(
        self, int index, Pair pair, const Arc* arc, const int* rows, const int* columns
    ) noexcept nogil
    cdef int eliminate(self, int step) except -1 nogil
    cdef wide* scan(
        self, Factor* message, int level, int size, wide* row, wide* out
    ) noexcept nogil
    cdef int64_t offset(self, Factor* factor, int steps, const int* choices) noexcept nogil
    cdef wide* row_given(self, int step, const int* choices) noexcept nogil
    cdef void decode(self, int* choices) noexcept nogil
