# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Some nodes with some of their choices, solved exactly while the other nodes are held."""

cimport cython

from .common cimport fixed, random_bits, to_fixed, to_python
from .graph cimport entry


@cython.final
cdef class Region:
    """Python takes the whole graph: `select`, `plan`, then `begin`, `advance` and `finish`."""

    def __init__(self, Graph graph, Prices prices=None):
        self.graph, self.prices = graph, prices
        self.ordering, self.buckets = Ordering(), Buckets()
        self.place.assign(graph.nodes, -1)

    def select(self, const unsigned char[::1] allowed=None):
        """Takes every node, with the allowed choices (at least one each) or with all."""
        cdef int node, i
        cdef vector[int] kept
        cdef bint everything = allowed is None
        with nogil:
            self.clear()
            for node in range(self.graph.nodes):
                if everything:
                    self.add(node, self.graph.identity.data(), self.graph.sizes[node])
                    continue
                kept.clear()
                for i in range(self.graph.sizes[node]):
                    if allowed[self.graph.start[node] + i]:
                        kept.push_back(i)
                self.add(node, kept.data(), kept.size())

    def plan(self, double max_table, bint by_fill):
        """The work and table entries of one elimination, or None if a table is too large."""
        cdef bint narrow
        with nogil:
            narrow = self.lay_out(max_table, by_fill, False)
        return (self.buckets.work, self.buckets.entries) if narrow else None

    def begin(self, int[::1] choices, bint lowest_choices):
        """Fills the tables. Of equal plans, `lowest_choices` finds the least sum of choices."""
        cdef int node
        with nogil:
            for node in self.nodes:
                choices[node] = self.options[self.first_option[self.place[node]]]
            self.fill(&choices[0], LOWEST_CHOICES if lowest_choices else ANY)

    def advance(self, double work):
        """Eliminates for about that long, and says whether the end is reached."""
        cdef bint done
        with nogil:
            done = self.eliminate(work)
        return done

    def finish(self, int[::1] choices):
        """Writes the best plan and gives its priced cost, in fixed point."""
        cdef wide cost
        with nogil:
            self.decode(&choices[0])
            cost = self.priced_cost(&choices[0])
        return to_python(cost)

    def take_work(self):
        work, self.work = self.work, 0
        return work

    cdef void clear(self) noexcept nogil:
        cdef int node
        for node in self.nodes:
            self.place[node] = -1
        self.nodes.clear()
        self.sizes.clear()
        self.first_option.clear()
        self.options.clear()

    cdef int add(self, int node, const int* options, int count) except -1 nogil:
        self.place[node] = self.nodes.size()
        self.nodes.push_back(node)
        self.sizes.push_back(count)
        self.first_option.push_back(self.options.size())
        self.options.insert(self.options.end(), options, options + count)
        return 0

    cdef int lay_out(self, double max_table, bint by_fill, bint freeze) except -1 nogil:
        cdef int place, at, node, other
        self.pairs.clear()
        self.arcs.clear()
        for place in range(<int>self.nodes.size()):
            node = self.nodes[place]
            if self.sizes[place] == 1:
                continue
            for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                other = self.place[self.graph.arcs[at].other]
                if other > place and self.sizes[other] > 1:
                    self.pairs.push_back(Pair(place, other))
                    self.arcs.push_back(&self.graph.arcs[at])
        cdef bint narrow = self.ordering.plan(self.sizes, self.pairs, max_table, by_fill, freeze)
        self.work += self.ordering.work + 60 * (self.nodes.size() + self.pairs.size())
        if narrow:
            self.buckets.lay_out(self.sizes, self.pairs, self.ordering.order)
        return narrow

    cdef inline bint is_free(self, int node) noexcept nogil:
        return self.place[node] >= 0 and self.buckets.step[self.place[node]] >= 0

    cdef int fill(self, const int* choices, Ties ties) except -1 nogil:
        """Nodes that are not free keep their `choices`; edges to them become node costs."""
        cdef int place, node, size, at, i
        cdef const int* options
        cdef wide* row
        cdef Arc* arc
        cdef Pair pair
        self.buckets.allocate()
        self.next_step = 0
        for place in self.ordering.order:
            node, size, row = self.nodes[place], self.sizes[place], self.buckets.unary(place)
            options = &self.options[self.first_option[place]]
            for i in range(size):
                row[i] = fixed(self.graph.costs[self.graph.start[node] + options[i]])
                if ties == LOWEST_CHOICES:
                    row[i] += options[i]
                elif ties == AT_RANDOM:
                    row[i] += random_bits(&self.ordering.random) >> 48
            if self.prices is not None and (
                self.prices.first_load[node] < self.prices.first_load[node + 1]
            ):
                for i in range(size):
                    row[i] += to_fixed(self.prices.charge(node, options[i]))
            for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                arc = &self.graph.arcs[at]
                if arc.other == node or not self.is_free(arc.other):
                    for i in range(size):
                        row[i] += fixed(entry(arc, options[i], choices[arc.other]))
                self.work += 8 + size
            self.work += 40 + 8 * size
        for at in range(<int>self.pairs.size()):
            if self.buckets.pair_factor[at] >= 0:
                pair = self.pairs[at]
                self.buckets.set_pair(
                    at,
                    pair,
                    self.arcs[at],
                    &self.options[self.first_option[pair.u]],
                    &self.options[self.first_option[pair.v]],
                )
                self.work += 20 + 1.5 * self.sizes[pair.u] * self.sizes[pair.v]
        return 0

    cdef int eliminate(self, double work) except -1 nogil:
        work += self.work
        while self.next_step < <int>self.buckets.buckets.size():
            if self.work > work:
                return False
            self.buckets.eliminate(self.next_step)
            self.work += self.buckets.buckets[self.next_step].work
            self.next_step += 1
        return True

    cdef int decode(self, int* choices) except -1 nogil:
        cdef int place
        self.picks.resize(self.nodes.size())
        self.buckets.decode(self.picks.data())
        for place in self.ordering.order:
            choices[self.nodes[place]] = self.options[self.first_option[place] + self.picks[place]]
        self.work += 40 * self.nodes.size()
        return 0

    cdef wide priced_cost(self, const int* choices) noexcept nogil:
        cdef wide total = self.graph.total(choices) * fixed(1)
        cdef int node
        if self.prices is not None:
            total -= self.prices.refund()
            for node in range(self.graph.nodes):
                total += to_fixed(self.prices.charge(node, choices[node]))
        return total
