# distutils: language = c++
"""When the buffers of a program are made and last read."""

from .ops cimport OpFields, identity


cdef class Timeline:
    cdef public object now
    cdef readonly list sizes, starts, lasts
    cdef readonly dict buffer_of

    def __init__(self):
        self.now, self.sizes, self.starts, self.lasts, self.buffer_of = 0, [], [], [], {}

    cdef allocate(self, size, start):
        self.sizes.append(size)
        self.starts.append(start)
        self.lasts.append(self.now)

    cpdef make(self, value, size, start):
        self.buffer_of[identity(value)] = len(self.sizes)
        self.allocate(size, start)

    cpdef read(self, values):
        for value in values:
            self.lasts[self.buffer_of[identity(value)]] = self.now

    cpdef share(self, values, originals):
        for value, original in zip(values, originals):
            self.buffer_of[identity(value)] = self.buffer_of[identity(original)]

    def run(self, ops, footprints, run_other):
        cdef OpFields op
        cdef tuple sizes
        for op, footprint in zip(ops, footprints):
            self.now += 1
            self.read(op.inputs)
            if footprint is None:
                run_other(op)
                continue
            sizes, working_bytes = footprint
            for k in range(len(sizes)):
                self.make(op.outputs()[k], sizes[k], self.now)
            if working_bytes:
                self.allocate(working_bytes, self.now)
