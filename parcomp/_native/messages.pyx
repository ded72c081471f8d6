# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Sequential tree-reweighted message passing (TRW-S) on the priced problem.

Each end of an edge holds a shift: costs moved from the edge's table to that node. Shifts change
no plan's cost, so the sum of every node's and edge's least shifted entry is a lower bound. Sweeps
raise it in floating point; `certify` adds it up in exact integers.
"""

cimport cython
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libcpp.map cimport map
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from .common cimport FORBIDDEN, fixed, to_array, to_fixed, to_python, wide
from .graph cimport Arc, Graph, entry
from .prices cimport Prices

cdef extern from "vectorised.h":
    # The result type of a function that is compiled for several instruction sets.
    ctypedef void vectorised_void "VECTORISED void"
    ctypedef double* Row "double* __restrict__"

cdef enum:
    LANES = 4  # Rows repeat their last entry up to a multiple of this, so loops have no tail.

cdef struct Port:
    int64_t shift_at
    int64_t other_shift_at
    int64_t table_at  # One padded row of this node's choices for each choice of the other.
    int other
    int other_size


cdef inline int padded(int size) noexcept nogil:
    return (size + LANES - 1) & -LANES


cdef inline void add_scaled(Row out, Row row, double scale, int width) noexcept nogil:
    cdef int i
    for i in range(width & -LANES):
        out[i] += scale * row[i]


cdef inline double take_least(Row row, int width) noexcept nogil:
    """Lowers a row until its least entry is zero, and says by how much."""
    cdef double least = row[0]
    cdef int i
    for i in range(width & -LANES):
        least = min(least, row[i])
    for i in range(width & -LANES):
        row[i] -= least
    return least


cdef inline void min_plus(Row out, Row table, Row shift, int rows, int width) noexcept nogil:
    """`out[i]` is the least `table[j, i] - shift[j]`."""
    cdef int i, j
    for i in range(width & -LANES):
        out[i] = table[i] - shift[0]
    for j in range(1, rows):
        table += width
        for i in range(width & -LANES):
            out[i] = min(out[i], table[i] - shift[j])


cdef inline int least_at(Row row, int size) noexcept nogil:
    cdef int i, best = 0
    for i in range(1, size):
        if row[i] < row[best]:
            best = i
    return best


cdef inline void feed_back(Row bias, Row given, int size, int chosen, double pull) noexcept nogil:
    """Biases each choice by a part of what it would cost more, bias aside, than the chosen."""
    cdef double chosen_cost = given[chosen] - bias[chosen]
    cdef int i
    for i in range(size):
        if given[i] - given[chosen] < FORBIDDEN / 2.0:
            bias[i] += pull * (given[i] - bias[i] - chosen_cost)


cdef vectorised_void sweep(
    Messages self, bint forward, int* rounded, int* favourite, double* scores
) noexcept nogil:
    """Each node takes all it can from the edges behind it, and shares it among those ahead."""
    cdef int step, node, size, width, i, at, behind, ahead
    cdef double bound = 0, share
    cdef double* shifts = self.shifts.data()
    cdef double* tables = self.tables.data()
    cdef double* belief = self.belief.data()
    cdef double* given = self.given.data()
    cdef Port* back
    cdef Port* front
    cdef Port* port
    for step in range(self.graph.nodes):
        node = step if forward else self.graph.nodes - 1 - step
        size = self.graph.sizes[node]
        width = padded(size)
        back = self.ports.data() + self.first_port[2 * node]
        front = self.ports.data() + self.first_port[2 * node + 1]
        behind, ahead = front - back, self.first_port[2 * node + 2] - self.first_port[2 * node + 1]
        if not forward:
            back, front, behind, ahead = front, back, ahead, behind

        for i in range(size):
            belief[i] = self.costs[self.graph.start[node] + i]
        if self.prices.first_load[node] < self.prices.first_load[node + 1]:
            for i in range(size):
                belief[i] += self.prices.charge(node, i)
        if self.pull:
            for i in range(size):
                belief[i] += self.bias[self.graph.start[node] + i]
        for i in range(size, width):
            belief[i] = belief[size - 1]
        for at in range(ahead):
            port = front + at
            add_scaled(belief, shifts + port.shift_at, 1, width)
        for i in range(width):
            given[i] = belief[i]
        for at in range(behind):
            port = back + at
            min_plus(
                shifts + port.shift_at,
                tables + port.table_at,
                shifts + port.other_shift_at,
                port.other_size,
                width,
            )
            add_scaled(belief, shifts + port.shift_at, 1, width)
            add_scaled(given, tables + port.table_at + rounded[port.other] * width, 1, width)

        rounded[node], favourite[node] = least_at(given, size), least_at(belief, size)
        bound += take_least(belief, width)
        share = (1 - 1e-12) / max(behind, ahead, 1)  # See `exact_shift`.
        for at in range(ahead):
            port = front + at
            add_scaled(shifts + port.shift_at, belief, -share, width)
        for i in range(size):
            scores[self.graph.start[node] + i] = belief[i]
        if self.pull:
            feed_back(&self.bias[self.graph.start[node]], given, size, rounded[node], self.pull)
    self.estimate = bound


@cython.final
cdef class Messages:
    cdef Graph graph
    cdef Prices prices
    cdef vector[double] costs
    cdef vector[double] tables
    cdef vector[double] shifts
    cdef vector[int64_t] shift_at  # Of each arc.
    cdef vector[int] first_port  # Two ranges a node: to earlier nodes, and to later ones.
    cdef vector[Port] ports
    cdef vector[double] belief
    cdef vector[double] given
    cdef vector[double] bias
    cdef vector[double] unbiased_shifts
    cdef double pull
    cdef bint forward
    cdef double estimate
    cdef readonly double sweep_work

    def __init__(self, Graph graph, Prices prices):
        self.graph, self.prices = graph, prices
        with nogil:
            self.lay_out()

    cdef int lay_out(self) except -1 nogil:
        cdef int node, at, i, later, size
        cdef int64_t shifts = 0
        cdef Arc* arc
        cdef map[pair[size_t, pair[int, int]], int64_t] stored
        cdef pair[size_t, pair[int, int]] key
        self.belief.resize(padded(self.graph.identity.size()))
        self.given.resize(self.belief.size())
        for node in range(self.graph.nodes):
            for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                self.shift_at.push_back(shifts)
                shifts += padded(self.graph.sizes[node])
        self.shifts.resize(shifts)
        self.first_port.push_back(0)
        for node in range(self.graph.nodes):
            size = self.graph.sizes[node]
            for i in range(size):
                self.costs.push_back(<double>self.own_cost(node, i))
            for later in range(2):
                for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                    arc = &self.graph.arcs[at]
                    if arc.other == node or (arc.other > node) != later:
                        continue
                    key.first, key.second = <size_t>arc.table, pair[int, int](size, arc.own_by)
                    if not stored.count(key):
                        stored[key] = self.tables.size()
                        self.store(arc, size)
                    self.ports.push_back(
                        Port(
                            self.shift_at[at],
                            self.shift_at[arc.twin],
                            stored[key],
                            arc.other,
                            self.graph.sizes[arc.other],
                        )
                    )
                    self.sweep_work += 18 + self.graph.sizes[arc.other] * (1 + 0.08 * size)
                self.first_port.push_back(self.ports.size())
            self.sweep_work += 50 + 6 * size
        return 0

    cdef wide own_cost(self, int node, int choice) noexcept nogil:
        """A node's cost with its self-loops, which pass no messages."""
        cdef wide cost = self.graph.costs[self.graph.start[node] + choice]
        cdef int at
        for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
            if self.graph.arcs[at].other == node:
                cost += entry(&self.graph.arcs[at], choice, choice)
        return cost

    cdef int store(self, Arc* arc, int size) except -1 nogil:
        cdef int i, j
        for j in range(self.graph.sizes[arc.other]):
            for i in range(padded(size)):
                self.tables.push_back(entry(arc, min(i, size - 1), j))
        return 0

    def sweep(self, int[::1] rounded, int[::1] favourite, double[::1] scores):
        """One sweep, the other way than the last. Gives an estimate of the bound.

        Writes a plan in which each node follows those behind it, each node's best choice on its
        own, and how much worse than that each choice looks.
        """
        self.forward = not self.forward
        with nogil:
            sweep(self, self.forward, &rounded[0], &favourite[0], &scores[0])
        return self.estimate - <double>self.prices.refund() / <double>fixed(1)

    def save(self):
        return to_array(self.shifts.data(), self.shifts.size() * sizeof(double), "float64")

    def resume(self, const double[::1] saved):
        """Goes on from the messages of a graph with the same edges and sizes."""
        self.shifts.assign(&saved[0], &saved[0] + saved.shape[0])

    def reinforce(self, double pull):
        """Makes sweeps favour the plan they are rounding to, until a pull of 0 undoes it all.

        Converged messages often hover between plans that do not mix. The feedback picks one.
        """
        if pull and not self.pull:
            self.unbiased_shifts = self.shifts
            self.bias.assign(self.graph.choices, 0)
        elif self.pull and not pull:
            self.shifts.swap(self.unbiased_shifts)
        self.pull = pull

    def certify(self, double[::1] regrets):
        """A true bound in fixed point. Plans with a choice cost at least its regret more."""
        cdef vector[wide] extra = vector[wide](self.graph.choices)
        cdef vector[wide] row, theirs, their_least
        cdef wide bound = -self.prices.refund(), least
        cdef int node, at, i, size
        cdef int64_t start
        with nogil:
            for node in range(self.graph.nodes):
                size, start = self.graph.sizes[node], self.graph.start[node]
                row.resize(size)
                for i in range(size):
                    row[i] = self.own_cost(node, i) * fixed(1)
                    row[i] += to_fixed(self.prices.charge(node, i))
                for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                    for i in range(size):
                        row[i] += exact_shift(self.shifts[self.shift_at[at] + i])
                    if self.graph.arcs[at].other > node:
                        bound += self.certify_edge(node, at, extra.data(), theirs, their_least)
                bound += add_above_least(&extra[start], row.data(), size)
            for start in range(self.graph.choices):
                regrets[start] = <double>extra[start] / <double>fixed(1) * (1 - 1e-15)
        return to_python(bound)

    cdef wide certify_edge(
        self, int node, int at, wide* extra, vector[wide]& theirs, vector[wide]& least
    ) except? -1 nogil:
        """The least shifted entry of an edge; adds what each choice costs more to `extra`."""
        cdef Arc* arc = &self.graph.arcs[at]
        cdef int i, j, size = self.graph.sizes[node], other_size = self.graph.sizes[arc.other]
        cdef wide own, value
        theirs.resize(other_size)
        least.assign(size + other_size, <wide>1 << 126)
        for j in range(other_size):
            theirs[j] = exact_shift(self.shifts[self.shift_at[arc.twin] + j])
        for i in range(size):
            own = exact_shift(self.shifts[self.shift_at[at] + i])
            for j in range(other_size):
                value = fixed(entry(arc, i, j)) - own - theirs[j]
                least[i] = min(least[i], value)
                least[size + j] = min(least[size + j], value)
        add_above_least(extra + self.graph.start[node], least.data(), size)
        return add_above_least(extra + self.graph.start[arc.other], &least[size], other_size)


cdef inline wide exact_shift(double shift) noexcept nogil:
    """Any value gives a true bound, but near FORBIDDEN rounding alone would cost it hundreds.

    So each edge gets a little back, out of the little more that sweeps leave at the node.
    """
    return to_fixed(shift - 1e-15 * fabs(shift))


cdef wide add_above_least(wide* out, const wide* row, int size) noexcept nogil:
    cdef wide least = row[0]
    cdef int i
    for i in range(size):
        least = min(least, row[i])
    for i in range(size):
        out[i] += row[i] - least
    return least
