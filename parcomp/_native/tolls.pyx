# distutils: language = c++
"""The flow of tolls through a step. `cost/bound/tolls.py` says what they are."""

cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector


@cython.final
cdef class Flow:
    cdef Py_ssize_t first_op
    cdef vector[int64_t] starts, operands, makers, is_product, results, arguments
    cdef vector[double] work, limits
    cdef vector[double] asked  # Of each value, by its uses.
    cdef vector[double] asks  # By each op, of each of its operands.
    cdef vector[double] repeats, granted

    def __init__(self, first_op, starts, operands, makers, is_product, work, next_values):
        self.first_op, self.starts, self.operands = first_op, starts, operands
        self.makers, self.is_product, self.work = makers, is_product, work
        for result, argument in next_values:
            self.results.push_back(result)
            self.arguments.push_back(argument)

    def run(self, limits):
        self.limits = limits
        self.demand()
        self.granted.assign(self.limits.size(), 0)
        for _ in range(2):  # The first round finds what the new weights can pay for the old.
            self.grant()
        return self.granted, self.repeats

    cdef demand(self):
        cdef Py_ssize_t node, edge, operand, count = self.limits.size()
        cdef double rest
        self.asked.assign(count, 0)
        self.asks.assign(count, 0)
        self.repeats.assign(count, 0)
        for node in self.results:
            self.asked[node] += self.limits[node]
        for node in range(count - 1, self.first_op - 1, -1):
            self.asks[self.makers[node]] += min(self.asked[node], self.limits[node])
            self.repeats[node] = min(self.asks[node], self.work[node])
            rest = self.asks[node] - self.work[node]
            for edge in range(self.starts[node], self.starts[node + 1]):
                operand = self.operands[edge]
                if self.is_product[node]:
                    self.asked[operand] += self.limits[operand]
                elif rest > 0:
                    self.asked[operand] += min(rest, self.limits[operand])

    cdef grant(self):
        """Each value shares out what it gets in proportion to what its uses ask."""
        cdef Py_ssize_t node, count = self.limits.size()
        cdef size_t k
        cdef double gets
        cdef vector[double] from_results, met
        from_results.assign(self.first_op, 0)
        met.assign(count, 0)
        for k in range(self.results.size()):
            node = self.results[k]
            from_results[self.arguments[k]] += self.limits[node] * self.granted[node]
        for node in range(count):
            if self.asks[node]:
                met[node] = min(self.supply(node) / self.asks[node], 1.0)
            if not self.asked[node]:
                continue
            if node < self.first_op:
                gets = min(from_results[node], self.limits[node])
            else:
                gets = min(self.asked[node], self.limits[node]) * met[self.makers[node]]
            self.granted[node] = gets / self.asked[node]

    cdef double supply(self, Py_ssize_t node) noexcept:
        """What an op can pay: its own repetition, and what its operands grant it."""
        cdef Py_ssize_t edge, operand
        cdef double passed_on = 0, rest = self.asks[node] - self.work[node]
        if rest > 0 and not self.is_product[node]:
            for edge in range(self.starts[node], self.starts[node + 1]):
                operand = self.operands[edge]
                passed_on += min(rest, self.limits[operand]) * self.granted[operand]
        return self.work[node] + passed_on
