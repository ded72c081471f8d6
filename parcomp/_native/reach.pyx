# distutils: language = c++
# cython: wraparound=False
"""Following the edges of a program's graph."""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector


def spread(unsigned char[::1] marked, const int64_t[:] sources, const int64_t[:] targets):
    cdef Py_ssize_t node, edge
    cdef vector[Py_ssize_t] first_edge, next_edge, pending
    first_edge.assign(marked.shape[0], -1)
    for edge in range(sources.shape[0]):
        next_edge.push_back(first_edge.at(sources[edge]))
        first_edge[sources[edge]] = edge
    for node in range(marked.shape[0]):
        if marked[node]:
            pending.push_back(node)
    while not pending.empty():
        edge = first_edge[pending.back()]
        pending.pop_back()
        while edge >= 0:
            if not marked[targets[edge]]:
                marked[targets[edge]] = True
                pending.push_back(targets[edge])
            edge = next_edge[edge]
