cdef class UseFields:
    cdef public object _operation, _index, _prev_use, _next_use


cdef class ResultFields:
    cdef public object _type, _name, op, index, first_use


cdef class OpFields:
    cdef readonly tuple inputs
    cdef dict _attributes
    cdef public object location, parent, _next_op, _prev_op
    cdef object _signature, _properties, _uses, _results

    cdef object signed(self)

    cdef inline tuple outputs(self):
        """The results are of a subclass of tuple whose indexing is written in Python."""
        return <tuple>self._results


cdef inline object identity(object value):
    """`id(value)`."""
    return <size_t><void*>value
