# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Finds choices that no plan needs, if there is one that costs less than FORBIDDEN."""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from .common cimport FORBIDDEN, wide
from .graph cimport Arc, Graph, entry
from .memory cimport Load, Memory, is_leaner

cdef enum:
    MAX_COMPARED = 400  # Dominance is cubic in a node's choices.
    READS_PER_ENTRY = 100  # It gives up after this many, to stay linear in the problem.


def prune(Graph graph, Memory memory, unsigned char[::1] alive):
    """Clears `alive` for the needless choices. False if that leaves some node with none."""
    cdef int node
    cdef int64_t reads = READS_PER_ENTRY * (graph.entries + graph.choices)
    with nogil:
        drop_unaffordable(graph, memory, &alive[0])
        if not drop_unsupported(graph, &alive[0]):
            with gil:
                return False
        for node in range(graph.nodes):
            if graph.sizes[node] <= MAX_COMPARED and reads > 0:
                drop_dominated(graph, memory, node, &alive[0], &reads)
    return True


cdef int drop_unaffordable(Graph graph, Memory memory, unsigned char* alive) except -1 nogil:
    """Forbidden choices, and those that overflow even if all other nodes are lean."""
    cdef int node, at, i, level = 0, count = memory.room.size()
    cdef Load load
    cdef wide room
    # least[level * count + t] is the least room in the 2 ** level checkpoints from t on.
    cdef vector[wide] least = memory.room
    while 2 << level <= count:
        for i in range(count):
            at = level * count
            least.push_back(min(least[at + i], least[at + min(i + (1 << level), count - 1)]))
        level += 1
    for node in range(graph.nodes):
        for i in range(graph.sizes[node]):
            alive[graph.start[node] + i] = graph.costs[graph.start[node] + i] < FORBIDDEN
        for at in range(memory.first_load[node], memory.first_load[node + 1]):
            load, level = memory.loads[at], 0
            while 2 << level <= load.last - load.first:
                level += 1
            room = min(
                least[level * count + load.first], least[level * count + load.last - (1 << level)]
            )
            for i in range(graph.sizes[node]):
                if memory.usages[load.at + i] > room:
                    alive[graph.start[node] + i] = False
    return 0


cdef int drop_unsupported(Graph graph, unsigned char* alive) except -1 nogil:
    """Arc consistency: a choice goes if some neighbour has no choice left to go with it."""
    cdef vector[int] waiting
    cdef vector[char] queued = vector[char](graph.nodes, True)
    cdef int node, at, i, j
    cdef unsigned char* own
    cdef unsigned char* theirs
    cdef Arc* arc
    for node in range(graph.nodes):
        waiting.push_back(node)
    cdef size_t done = 0
    while done < waiting.size():
        node, done = waiting[done], done + 1
        queued[node], own = False, alive + graph.start[node]
        for i in range(graph.sizes[node]):
            if own[i]:
                break
        else:
            return False
        for at in range(graph.first_arc[node], graph.first_arc[node + 1]):
            arc = &graph.arcs[at]
            if arc.other == node:
                continue
            theirs = alive + graph.start[arc.other]
            for j in range(graph.sizes[arc.other]):
                if not theirs[j]:
                    continue
                for i in range(graph.sizes[node]):
                    if own[i] and entry(arc, i, j) < FORBIDDEN:
                        break
                else:
                    theirs[j] = False
                    if not queued[arc.other]:
                        queued[arc.other] = True
                        waiting.push_back(arc.other)
    return True


cdef void drop_dominated(
    Graph graph, Memory memory, int node, unsigned char* alive, int64_t* reads
) noexcept nogil:
    cdef unsigned char* own = alive + graph.start[node]
    cdef int worse, better
    for worse in range(graph.sizes[node] - 1, -1, -1):
        for better in range(graph.sizes[node] if own[worse] else 0):
            if better == worse or not own[better]:
                continue
            reads[0] -= 1
            if not is_leaner(memory, node, better, worse):
                continue
            if never_dearer(graph, node, better, worse, alive, reads):
                own[worse] = False
                break


cdef bint never_dearer(
    Graph graph, int node, int better, int worse, const unsigned char* alive, int64_t* reads
) noexcept nogil:
    """Whether swapping `worse` for `better` never adds cost, whatever the rest is."""
    cdef int at, j
    cdef Arc* arc
    cdef int64_t most, before
    cdef wide change = graph.costs[graph.start[node] + better]
    change -= graph.costs[graph.start[node] + worse]
    for at in range(graph.first_arc[node], graph.first_arc[node + 1]):
        arc, most = &graph.arcs[at], -FORBIDDEN
        reads[0] -= graph.sizes[arc.other]
        for j in range(graph.sizes[arc.other]):
            before = entry(arc, worse, j)
            if before < FORBIDDEN and alive[graph.start[arc.other] + j]:
                if entry(arc, better, j) >= FORBIDDEN:
                    return False
                most = max(most, entry(arc, better, j) - before)
        change += most
    return change <= 0
