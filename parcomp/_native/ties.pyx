# distutils: language = c++
"""Ties each factor of each op to the factor that wrote the dim which it reads."""

cimport cython
from libcpp.vector cimport vector

WINDOW = 0


@cython.final
cdef class UnionFind:
    cdef vector[int] parents

    cpdef int add(self, int count=1):
        cdef int item, first = self.parents.size()
        for item in range(first, first + count):
            self.parents.push_back(item)
        return first

    cpdef int root(self, int item) except -1:
        while self.parents.at(item) != item:
            self.parents[item] = self.parents[self.parents[item]]
            item = self.parents[item]
        return item

    cpdef join(self, int item, int other):
        cdef int root = self.root(other)
        self.parents[self.root(item)] = root


@cython.final
cdef class Ties:
    """Each factor of each node is an item, and so is each dim of a value that is not one factor."""

    cdef readonly list sizes
    cdef UnionFind items
    cdef list nested
    cdef vector[int] first_items, factor_counts
    cdef vector[vector[int]] value_dims

    def __init__(self, list rules, list operands, list leaders, list slots, list is_source):
        cdef int node, first, slot, dim, operand
        cdef tuple sizes, dims
        self.items, self.sizes, self.nested = UnionFind(), [], []
        self.value_dims.resize(len(rules))
        for node in range(len(rules)):
            sizes, dims = rules[node]
            first = self.add(sizes) if leaders[node] == node else self.first_items.at(leaders[node])
            self.first_items.push_back(first)
            self.factor_counts.push_back(len(sizes))
            for slot, operand in enumerate(<tuple?>operands[node]):
                # Each use of a source makes its own shard, so a source ties nothing together.
                if not is_source[operand]:
                    for dim in range(self.value_dims[operand].size()):
                        self.tie(self.value_dims[operand][dim], dims[slot][dim], first)
            for parts in <tuple?>dims[slots[node]]:
                self.value_dims[node].push_back(self.dim_item(parts, first))

    cdef int add(self, tuple sizes) except -1:
        self.sizes.extend(sizes)
        return self.items.add(len(sizes))

    cdef int dim_item(self, tuple parts, int first) except -1:
        """The item of a result dim: that of its factor, or a new one if it is not one factor."""
        if len(parts) == 1 and parts[0][1] >= 0:
            return first + <int>parts[0][1]
        size = 1
        for part, _ in parts:
            size *= part
        cdef int item = self.add((size,))
        self.tie(item, parts, first)
        return item

    cdef tie(self, int dim_item, tuple parts, int first):
        """Ties a dim to the factors that make it up, in the node whose items begin at `first`."""
        cdef int factor
        start = 1
        for size, factor in parts:
            if factor >= 0:
                if len(parts) > 1:
                    self.nested.append((dim_item, start, first + factor))
                elif size == self.sizes[first + factor]:
                    self.items.join(first + factor, dim_item)
                else:
                    self.nested.append((dim_item, WINDOW, first + factor))
            start *= size

    def groups(self):
        cdef size_t node
        cdef int item, first
        cdef list groups = []
        for node in range(self.first_items.size()):
            first = self.first_items[node]
            own = [self.items.root(item) for item in range(first, first + self.factor_counts[node])]
            groups.append(tuple(own))
        return groups

    def nestings(self):
        return {
            (self.items.root(outer), start, self.items.root(inner))
            for outer, start, inner in self.nested
        }
