# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Min-sum variable elimination in exact integers.

The caller lays out the tables for an order, fills those of nodes and edges, eliminates each step
and decodes. One layout serves any number of fillings.
"""

cimport cython
from libc.string cimport memcpy
from libcpp.algorithm cimport reverse, sort

from .common cimport fixed


cdef inline void add_rows(wide* out, const wide* a, const wide* b, int64_t size) noexcept nogil:
    cdef int64_t i
    for i in range(size):
        out[i] = a[i] + b[i]


cdef inline void least_sums(
    wide* out, const wide* row, const wide* block, int count, int size
) noexcept nogil:
    """`out[j]` is the least `row[i] + block[j, i]`."""
    cdef int i, j
    cdef wide least
    for j in range(count):
        least = row[0] + block[0]
        for i in range(1, size):
            least = min(least, row[i] + block[i])
        out[j] = least
        block += size


@cython.final
cdef class Buckets:
    cdef int lay_out(
        self, vector[int]& sizes, vector[Pair]& pairs, vector[int]& order
    ) except -1 nogil:
        """Finds every table's scope and place, and counts `entries` and `work`."""
        cdef int step, node, index, other, i, scope_at, count = order.size()
        cdef Pair pair
        cdef Factor factor
        cdef double before, work
        self.entries = 0
        self.step.assign(sizes.size(), -1)
        self.level.assign(count, -1)
        self.buckets.resize(count)
        self.factors.clear()
        self.scopes.clear()
        self.pair_factor.clear()
        for step in range(count):
            self.step[order[step]] = step
            node = order[step]
            self.buckets[step] = Bucket(node, sizes[node], <int64_t>self.entries, -1, 0, -1)
            self.entries += sizes[node]
        for pair in pairs:
            step, other = self.step[pair.u], self.step[pair.v]
            index = -1
            if step >= 0 and other >= 0 and step != other:
                self.scopes.push_back(max(step, other))
                self.scopes.push_back(min(step, other))
                index = self.add_factor(self.scopes.size() - 2)
            self.pair_factor.push_back(index)
        self.first_message = self.factors.size()
        self.work = 0

        for step in range(count):
            scope_at = self.scopes.size()
            index = self.buckets[step].first_factor
            while index >= 0:
                factor = self.factors[index]
                for i in range(factor.arity - 1):
                    other = self.scopes[factor.scope_at + i]
                    if self.level[other] != step:
                        self.level[other] = step
                        self.scopes.push_back(other)
                index = factor.next
            sort(self.scopes.begin() + scope_at, self.scopes.end())
            reverse(self.scopes.begin() + scope_at, self.scopes.end())
            before = self.entries
            self.buckets[step].message = self.add_factor(scope_at)
            work = 80 + (self.entries - before) * (0.6 * self.buckets[step].size + 3)
            self.buckets[step].work = <int64_t>work
            self.work += work
        return 0

    cdef int add_factor(self, int scope_at) except -1 nogil:
        """A factor over the steps from `scope_at` to the end of `scopes`."""
        cdef int i, index = self.factors.size()
        cdef int arity = self.scopes.size() - scope_at
        cdef Factor factor = Factor(<int64_t>self.entries, scope_at, arity, -1)
        cdef double entries = 1
        for i in range(factor.arity):
            entries *= self.buckets[self.scopes[scope_at + i]].size
        if factor.arity:
            factor.next = self.buckets[self.scopes.back()].first_factor
            self.buckets[self.scopes.back()].first_factor = index
        self.entries += entries
        self.factors.push_back(factor)
        return index

    cdef int allocate(self) except -1 nogil:
        if self.values.size() < self.entries:
            self.values.clear()
            self.values.resize(<size_t>self.entries)
        return 0

    cdef wide* unary(self, int node) noexcept nogil:
        """The costs of a node that is not held, for the caller to fill."""
        return &self.values[self.buckets[self.step[node]].unary_at]

    cdef void set_pair(
        self, int index, Pair pair, const Arc* arc, const int* rows, const int* columns
    ) noexcept nogil:
        """Fills an edge between two free nodes from some rows and columns of its table."""
        cdef wide* out = &self.values[self.factors[self.pair_factor[index]].at]
        cdef int outer = self.step[pair.u], inner = self.step[pair.v], i, j
        cdef int64_t outer_by = arc.own_by, inner_by = arc.other_by
        if outer < inner:
            outer, inner, rows, columns = inner, outer, columns, rows
            outer_by, inner_by = inner_by, outer_by
        cdef int size = self.buckets[inner].size
        for i in range(self.buckets[outer].size):
            for j in range(size):
                out[j] = fixed(arc.table[rows[i] * outer_by + columns[j] * inner_by])
            out += size

    cdef int eliminate(self, int step) except -1 nogil:
        """Computes the message of one step; those of all earlier steps must be there."""
        cdef Bucket* bucket = &self.buckets[step]
        cdef Factor* message = &self.factors[bucket.message]
        cdef Factor* factor
        cdef int i, other, size = bucket.size, index = bucket.first_factor
        cdef int64_t by
        cdef wide* out = &self.values[message.at]
        if <int>self.strides.size() < message.arity:
            self.strides.resize(message.arity)
        if <int>self.rows.size() < (message.arity + 1) * size:
            self.rows.resize((message.arity + 1) * size)
        for i in range(message.arity):
            self.level[self.scopes[message.scope_at + i]] = i
            self.strides[i].clear()

        cdef wide* row = self.rows.data()
        memcpy(row, &self.values[bucket.unary_at], size * sizeof(wide))
        self.cursors.clear()
        while index >= 0:
            factor = &self.factors[index]
            if factor.arity == 1:
                add_rows(row, row, &self.values[factor.at], size)
            by = size
            for i in range(factor.arity - 2, -1, -1):
                other = self.scopes[factor.scope_at + i]
                self.strides[self.level[other]].push_back(
                    Stride(self.cursors.size(), by, i == factor.arity - 2)
                )
                by *= self.buckets[other].size
            self.cursors.push_back(&self.values[factor.at])
            index = factor.next

        if message.arity:
            other = self.scopes[message.scope_at + message.arity - 1]
            by = <int64_t>size * self.buckets[other].size
            if <int64_t>self.block.size() < by:
                self.block.resize(by)
            self.scan(message, 0, size, row, out)
        else:
            out[0] = row[0]
            for i in range(1, size):
                out[0] = min(out[0], row[i])
        return 0

    cdef wide* scan(
        self, Factor* message, int level, int size, wide* row, wide* out
    ) noexcept nogil:
        """Writes the entries below one choice for each outer step, and returns their end.

        `row` sums the factors that those choices settle, so each is added as seldom as can be.
        """
        cdef int count = self.buckets[self.scopes[message.scope_at + level]].size
        cdef Stride* strides = self.strides[level].data()
        cdef int i, uses = self.strides[level].size()
        cdef wide** cursors = self.cursors.data()
        cdef wide* total
        if level == message.arity - 1:
            total = cursors[strides[0].cursor]
            for i in range(1, uses):
                add_rows(self.block.data(), total, cursors[strides[i].cursor], count * size)
                total = self.block.data()
            least_sums(out, row, total, count, size)
            return out + count

        cdef wide* deeper = self.rows.data() + (level + 1) * size
        for _ in range(count):
            total = row
            for i in range(uses):
                if strides[i].last:
                    add_rows(deeper, total, cursors[strides[i].cursor], size)
                    total = deeper
            out = self.scan(message, level + 1, size, total, out)
            for i in range(uses):
                cursors[strides[i].cursor] += strides[i].by
        for i in range(uses):
            cursors[strides[i].cursor] -= strides[i].by * count
        return out

    cdef int64_t offset(self, Factor* factor, int steps, const int* choices) noexcept nogil:
        """The row-major index of some nodes' choices in the first `steps` of a factor's scope."""
        cdef int64_t at = 0
        cdef Bucket* bucket
        cdef int i
        for i in range(steps):
            bucket = &self.buckets[self.scopes[factor.scope_at + i]]
            at = at * bucket.size + choices[bucket.node]
        return at

    cdef wide* row_given(self, int step, const int* choices) noexcept nogil:
        """The least cost of each choice of a step and all below it, given the later steps'."""
        cdef Bucket* bucket = &self.buckets[step]
        cdef wide* row = self.rows.data()
        cdef Factor* factor
        cdef int64_t at
        cdef int index = bucket.first_factor
        memcpy(row, &self.values[bucket.unary_at], bucket.size * sizeof(wide))
        while index >= 0:
            factor = &self.factors[index]
            at = factor.at + bucket.size * self.offset(factor, factor.arity - 1, choices)
            add_rows(row, row, &self.values[at], bucket.size)
            index = factor.next
        return row

    cdef void decode(self, int* choices) noexcept nogil:
        """Writes the best choice of each free node, the first on a tie."""
        cdef wide* row
        cdef int step, i, best
        for step in range(<int>self.buckets.size() - 1, -1, -1):
            row, best = self.row_given(step, choices), 0
            for i in range(1, self.buckets[step].size):
                if row[i] < row[best]:
                    best = i
            choices[self.buckets[step].node] = best
