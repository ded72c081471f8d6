# distutils: language = c++
# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Merges each node whose choice a neighbour dictates into that neighbour.

The smaller problem has the same optimum, provided that this is below FORBIDDEN.
"""

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport INT64_MAX, int64_t
from libcpp.algorithm cimport sort
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from .common cimport FORBIDDEN, to_array
from .graph cimport Arc, Graph, entry
from .memory cimport Memory, is_leaner

ctypedef pair[int, int] Ints


cdef inline int64_t capped_sum(int64_t a, int64_t b) noexcept nogil:
    return min(a + min(b, FORBIDDEN), FORBIDDEN)


@cython.final
cdef class Contraction:
    cdef Graph graph
    cdef Memory memory
    cdef const unsigned char[::1] alive

    cdef vector[int] leader_arc  # From each node to the neighbour that it follows, or -1.
    cdef vector[int] group  # Each node's node in the smaller problem.
    cdef vector[int] roots
    cdef vector[vector[int]] members
    cdef vector[int64_t] first_follow
    cdef vector[int] follows  # Each node's choice, for each choice of its group.

    cdef vector[int64_t] node_start
    cdef vector[int64_t] node_costs
    cdef vector[int] edges
    cdef vector[int64_t] table_start
    cdef vector[int64_t] table_costs
    cdef unordered_map[string, int] table_ids

    def __init__(self, Graph graph, Memory memory, const unsigned char[::1] alive):
        self.graph, self.memory, self.alive = graph, memory, alive
        with nogil:
            self.choose_leaders()
            self.form_groups()

    def build(self):
        """The smaller graph and its memory."""
        cdef Memory memory = Memory()
        cdef int group
        with nogil:
            self.node_costs.resize(self.node_start.back())
            self.table_start.push_back(0)
            memory.room = self.memory.room
            memory.first_load.push_back(0)
            for group in range(<int>self.roots.size()):
                self.merge_costs(group)
                self.merge_loads(group, memory)
        graph = Graph(
            numbers(self.node_start),
            numbers(self.node_costs),
            to_array(self.edges.data(), self.edges.size() * sizeof(int), "int32").reshape(-1, 3),
            numbers(self.table_start),
            numbers(self.table_costs),
        )
        return graph, memory

    def mapping(self):
        """Node `v` takes `follows[first[v] + choice of group[v]]`; gives those and the roots."""
        return (
            to_array(self.group.data(), self.group.size() * sizeof(int), "int32"),
            numbers(self.first_follow),
            to_array(self.follows.data(), self.follows.size() * sizeof(int), "int32"),
            to_array(self.roots.data(), self.roots.size() * sizeof(int), "int32"),
            numbers(self.node_start),
        )

    cdef int choose_leaders(self) except -1 nogil:
        """A forest of edges that leave a node one sensible choice for each of its leader's."""
        cdef vector[int] tree  # Union-find, to keep out cycles.
        cdef int node, at, other
        self.leader_arc.assign(self.graph.nodes, -1)
        for node in range(self.graph.nodes):
            tree.push_back(node)
        for node in range(self.graph.nodes - 1, -1, -1):
            for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                other = self.graph.arcs[at].other
                while tree[other] != other:
                    tree[other] = tree[tree[other]]
                    other = tree[other]
                if other != node and self.can_follow(node, at):
                    self.leader_arc[node], tree[node] = at, other
                    break
        return 0

    cdef bint can_follow(self, int node, int at) noexcept nogil:
        cdef int j, other = self.graph.arcs[at].other
        for j in range(self.graph.sizes[other]):
            if self.alive[self.graph.start[other] + j] and self.response(node, at, j) < 0:
                return False
        return True

    cdef int response(self, int node, int at, int theirs) noexcept nogil:
        """A node's only sensible choice beside a neighbour's, or -1 if there are several."""
        cdef Arc* arc = &self.graph.arcs[at]
        cdef bint leaf = self.graph.first_arc[node + 1] - self.graph.first_arc[node] == 1
        cdef int64_t start = self.graph.start[node], cost, least = INT64_MAX
        cdef int i, best = -1
        for i in range(self.graph.sizes[node]):
            if self.alive[start + i] and entry(arc, i, theirs) < FORBIDDEN:
                if best >= 0 and not leaf:
                    return -1
                cost = self.graph.costs[start + i] + entry(arc, i, theirs)
                if cost < least or (cost == least and is_leaner(self.memory, node, i, best)):
                    best, least = i, cost
        for i in range(self.graph.sizes[node] if leaf and best >= 0 else 0):
            if self.alive[start + i] and entry(arc, i, theirs) < FORBIDDEN:
                if not is_leaner(self.memory, node, best, i):
                    return -1
        return best

    cdef int form_groups(self) except -1 nogil:
        """Walks down from each root. All roots with one choice left make a single group."""
        cdef int root, i, group, size, settled = -1
        cdef size_t done
        self.group.resize(self.graph.nodes)
        self.first_follow.resize(self.graph.nodes)
        self.node_start.push_back(0)
        for root in range(self.graph.nodes):
            if self.leader_arc[root] >= 0:
                continue
            self.first_follow[root] = self.follows.size()
            for i in range(self.graph.sizes[root]):
                if self.alive[self.graph.start[root] + i]:
                    self.follows.push_back(i)
            size, group = self.follows.size() - self.first_follow[root], self.roots.size()
            if size == 1 and settled >= 0:
                group = settled
            else:
                settled = group if size == 1 else settled
                self.roots.push_back(root)
                self.members.resize(group + 1)
                self.node_start.push_back(self.node_start.back() + size)
            done = self.members[group].size()
            self.members[group].push_back(root)
            while done < self.members[group].size():
                self.enrol_followers(self.members[group][done], group, size)
                done += 1
        return 0

    cdef int enrol_followers(self, int node, int group, int size) except -1 nogil:
        cdef int at, i
        cdef Arc* arc
        self.group[node] = group
        for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
            arc = &self.graph.arcs[at]
            if self.leader_arc[arc.other] == arc.twin:
                self.members[group].push_back(arc.other)
                self.first_follow[arc.other] = self.follows.size()
                for i in range(size):
                    self.follows.push_back(self.response(arc.other, arc.twin, self.choice(node, i)))
        return 0

    cdef inline int choice(self, int node, int of_group) noexcept nogil:
        return self.follows[self.first_follow[node] + of_group]

    cdef inline int size(self, int group) noexcept nogil:
        return self.node_start[group + 1] - self.node_start[group]

    cdef int merge_costs(self, int group) except -1 nogil:
        """Adds up a group's own costs, and one table to each later group."""
        cdef int64_t* costs = &self.node_costs[self.node_start[group]]
        cdef int node, at, i, j, other, columns, size = self.size(group)
        cdef vector[pair[int, Ints]] outward
        cdef vector[int64_t] table
        cdef Arc* arc
        cdef size_t index
        for node in self.members[group]:
            for i in range(size):
                j = self.choice(node, i)
                costs[i] = capped_sum(costs[i], self.graph.costs[self.graph.start[node] + j])
            for at in range(self.graph.first_arc[node], self.graph.first_arc[node + 1]):
                arc = &self.graph.arcs[at]
                if self.group[arc.other] > group:
                    outward.push_back(pair[int, Ints](self.group[arc.other], Ints(node, at)))
                elif self.group[arc.other] == group and arc.other >= node:
                    for i in range(size):
                        costs[i] = capped_sum(
                            costs[i], entry(arc, self.choice(node, i), self.choice(arc.other, i))
                        )
        sort(outward.begin(), outward.end())
        for index in range(outward.size()):
            other, node = outward[index].first, outward[index].second.first
            arc, columns = &self.graph.arcs[outward[index].second.second], self.size(other)
            table.resize(<size_t>size * columns)
            for i in range(size):
                for j in range(columns):
                    table[i * columns + j] = capped_sum(
                        table[i * columns + j],
                        entry(arc, self.choice(node, i), self.choice(arc.other, j)),
                    )
            if index + 1 == outward.size() or outward[index + 1].first != other:
                self.add_edge(group, other, table)
                table.clear()
        return 0

    cdef int add_edge(self, int u, int v, vector[int64_t]& table) except -1 nogil:
        """Moves each row's and column's least entry to its node; stores what is left, once."""
        cdef int rows = self.size(u), columns = self.size(v)
        cdef int64_t cost
        move_least(table.data(), rows, columns, columns, 1, &self.node_costs[self.node_start[u]])
        move_least(table.data(), columns, 1, rows, columns, &self.node_costs[self.node_start[v]])
        for cost in table:
            if cost:
                break
        else:
            return 0
        cdef string key = string(<char*>table.data(), table.size() * sizeof(int64_t))
        cdef int known = self.table_start.size() - 1
        cdef pair[string, int] item = pair[string, int](key, known)
        cdef int index = dereference(self.table_ids.insert(item).first).second
        if index == known:
            self.table_costs.insert(self.table_costs.end(), table.begin(), table.end())
            self.table_start.push_back(self.table_costs.size())
        self.edges.push_back(u)
        self.edges.push_back(v)
        self.edges.push_back(index)
        return 0

    cdef int merge_loads(self, int group, Memory merged) except -1 nogil:
        """Sums the members' loads over equal ranges, as far as the sums fit."""
        cdef vector[pair[Ints, Ints]] ranges
        cdef pair[Ints, Ints] item
        cdef Ints open_range = Ints(-1, -1)
        cdef int node, at, i, size = self.size(group)
        cdef int64_t most, highest = 0
        cdef const int64_t* usages
        for node in self.members[group]:
            for at in range(self.memory.first_load[node], self.memory.first_load[node + 1]):
                item.first = Ints(self.memory.loads[at].first, self.memory.loads[at].last)
                item.second = Ints(node, at)
                ranges.push_back(item)
        sort(ranges.begin(), ranges.end())
        for item in ranges:
            node, at = item.second.first, item.second.second
            usages = &self.memory.usages[self.memory.loads[at].at]
            most = 0
            for i in range(size):
                most = max(most, usages[self.choice(node, i)])
            if not most:
                continue
            if item.first != open_range or most > INT64_MAX - highest:
                open_range, highest = item.first, 0
                merged.loads.push_back(self.memory.loads[at])
                merged.loads.back().at = merged.usages.size()
                merged.usages.resize(merged.usages.size() + size)
            highest += most
            for i in range(size):
                merged.usages[merged.loads.back().at + i] += usages[self.choice(node, i)]
        merged.first_load.push_back(merged.loads.size())
        return 0


cdef void move_least(
    int64_t* table, int lines, int64_t line_by, int length, int64_t by, int64_t* costs
) noexcept nogil:
    cdef int line, i
    cdef int64_t least
    for line in range(lines):
        least = FORBIDDEN
        for i in range(length):
            least = min(least, table[line * line_by + i * by])
        costs[line] = capped_sum(costs[line], least)
        for i in range(length):
            if table[line * line_by + i * by] < FORBIDDEN or least == FORBIDDEN:
                table[line * line_by + i * by] -= least


cdef object numbers(vector[int64_t]& values):
    return to_array(values.data(), values.size() * sizeof(int64_t), "int64")
