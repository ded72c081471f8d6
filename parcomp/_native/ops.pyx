# distutils: language = c++
"""xDSL's ops, results and uses with their fields in C, and what every pass does to many of them.

New objects are filled in directly, without the checks that they cannot fail.
"""

from cpython.object cimport PyObject_GenericSetAttr

from xdsl import ir

cdef object SSAValues = ir.SSAValues
cdef object blank = object.__new__
cdef object filled_tuple = tuple.__new__


cdef class UseFields:
    pass


cdef class ResultFields:
    @property
    def type(self):
        return self._type

    @property
    def owner(self):
        return self.op


class Use(UseFields, ir.Use):
    pass


class OpResult(ResultFields, ir.OpResult):
    __hash__, __eq__ = object.__hash__, object.__eq__  # As in xDSL, but not written in Python.


cdef object use_type = Use, result_type = OpResult


cdef class OpFields:
    """Hides the fields of xDSL's `Operation`, so a class must list it first among its bases."""

    @property
    def _operands(self):
        return filled_tuple(SSAValues, self.inputs or ())

    @_operands.setter
    def _operands(self, operands):
        self.inputs = tuple(operands)

    @property
    def results(self):
        return self._results

    @results.setter
    def results(self, results):
        self._results = filled_tuple(SSAValues, results)

    @property
    def _operand_uses(self):
        return self._uses or ()

    @_operand_uses.setter
    def _operand_uses(self, uses):
        self._uses = uses

    @property
    def attributes(self):
        return self._attributes

    @attributes.setter
    def attributes(self, attributes):
        self._attributes = attributes if type(attributes) is dict else dict(attributes)

    @property
    def properties(self):
        if self._properties is None:  # Few ops are ever asked.
            self._properties = dict(self._signature.properties) if self._signature else {}
        return self._properties

    @properties.setter
    def properties(self, properties):
        self._properties = properties

    cdef object signed(self):
        if self._signature is None:
            self._signature = self._fresh_signature()
        return self._signature

    @property
    def signature(self):
        return self.signed()

    @signature.setter
    def signature(self, signature):
        self._properties, self._signature = self.properties, signature

    @signature.deleter
    def signature(self):
        self.signature = None

    @property
    def result(self):
        return self.outputs()[0]

    def attribute(self, key, default=None):
        attribute = self._attributes.get(key)
        return default if attribute is None else attribute.data

    @property
    def label(self):
        name = self._attributes.get("name")
        return "" if name is None else name.data

    @property
    def phase(self):
        phase = self._attributes.get("phase")
        return "forward" if phase is None else phase.data


cdef UseFields add_use(value, OpFields op, index):
    cdef UseFields use = UseFields.__new__(use_type)
    use._operation, use._index = op, index
    if type(value) is result_type:
        use._next_use, (<ResultFields>value).first_use = (<ResultFields>value).first_use, use
    else:
        use._next_use, value.first_use = value.first_use, use
    if type(use._next_use) is use_type:
        (<UseFields>use._next_use)._prev_use = use
    elif use._next_use is not None:
        use._next_use._prev_use = use
    return use


cpdef OpFields make_op(signature, operands, attributes, location):
    cdef OpFields op = OpFields.__new__(signature.kind)
    cdef ResultFields result
    cdef list results = []
    op.inputs = tuple(operands)
    op._uses = tuple([add_use(op.inputs[slot], op, slot) for slot in range(len(op.inputs))])
    for type_ in <tuple?>signature.types:
        result = ResultFields.__new__(result_type)
        result._type, result.op, result.index = type_, op, len(results)
        results.append(result)
    op._results = filled_tuple(SSAValues, results)
    op._attributes, op.location, op._signature = dict(attributes), location, signature
    return op


cpdef OpFields append_op(block, signature, operands, attributes, location):
    cdef OpFields op = make_op(signature, operands, attributes, location)
    last = block._last_op
    op.parent, op._prev_op, block._last_op = block, last, op
    if last is None:
        block._first_op = op
    else:
        last._next_op = op
    return op


def append_copy(block, OpFields op not None, dict values not None):
    cdef list operands = [values[identity(operand)] for operand in op.inputs]
    cdef OpFields copy = append_op(block, op.signed(), operands, op._attributes, op.location)
    for k in range(len(op.outputs())):
        values[identity(op.outputs()[k])] = copy.outputs()[k]
    return copy


def ops_in(block):
    cdef list ops = []
    op = block._first_op
    while op is not None:
        ops.append(op)
        op = (<OpFields>op)._next_op if isinstance(op, OpFields) else op._next_op
    return ops


def instances(list ops not None, kinds):
    """Types are asked once each, as `isinstance` is slow to say no."""
    cdef dict known = {}
    cdef list found = []
    for op in ops:
        if (is_wanted := known.get(type(op))) is None:
            is_wanted = known[type(op)] = isinstance(op, kinds)
        if is_wanted:
            found.append(op)
    return found


def having(list ops not None, keys):
    cdef list found = []
    cdef OpFields op
    for op in ops:
        for key in keys:
            if key in op._attributes:
                found.append(op)
                break
    return found


def any_has_body(list ops not None):
    kinds = {type(op) for op in ops}
    return any([getattr(kind, "has_body", False) for kind in kinds])


def relink(block, list ops not None):
    previous = None
    for op in ops:
        op.parent, op._prev_op, op._next_op = block, previous, None
        if previous is None:
            block._first_op = op
        else:
            previous._next_op = op
        previous = op
    block._last_op = previous


def unchecked(kind, **fields):
    attribute = blank(kind)
    for name, value in fields.items():
        PyObject_GenericSetAttr(attribute, name, value)
    return attribute


def map_alike(function, ops, *keys):
    cdef dict known = {}
    cdef list answers = []
    cdef OpFields op
    for op in ops:
        likeness = op.signed()
        for key in keys:
            if (attribute := op._attributes.get(key)) is not None:
                likeness = likeness, key, identity(attribute)
        if (answer := known.get(likeness, known)) is known:
            answer = known[likeness] = function(op)
        answers.append(answer)
    return answers


def number_results(ops, dict numbers not None):
    cdef list results = [], makers = [], operands = []
    cdef OpFields op
    for op in ops:
        read = tuple([numbers[identity(operand)] for operand in op.inputs])
        for result in op.outputs():
            numbers[identity(result)] = len(numbers)
            results.append(result)
            makers.append(op)
            operands.append(read)
            read = ()
    return results, makers, operands


def maker_positions(ops):
    cdef dict positions = {}
    cdef list makers = [], own
    cdef OpFields op
    for op in ops:
        own = []
        for operand in op.inputs:
            if (maker := positions.get(identity(operand))) is not None:
                own.append(maker)
        for result in op.outputs():
            positions[identity(result)] = len(makers)
        makers.append(own)
    return makers
