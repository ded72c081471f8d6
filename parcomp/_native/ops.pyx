# distutils: language = c++
"""Making and listing xDSL ops, which every pass does many thousand times.

These fill in xDSL's objects directly, and skip the checks that a newly made op cannot fail.
"""

from xdsl.ir import OpResult, SSAValues, Use

cdef object blank = object.__new__
cdef object filled_tuple = tuple.__new__


cpdef make_op(signature, operands, attributes, location):
    op = blank(signature.kind)
    cdef list uses = [], results = []
    for operand in operands:
        use, earlier = blank(Use), operand.first_use
        use._operation, use._index, use._prev_use, use._next_use = op, len(uses), None, earlier
        if earlier is not None:
            earlier._prev_use = use
        operand.first_use = use
        uses.append(use)
    for type_ in <tuple?>signature.types:
        result = blank(OpResult)
        result._type, result.op, result.index = type_, op, len(results)
        results.append(result)
    op._operands, op._operand_uses = filled_tuple(SSAValues, operands), tuple(uses)
    op.results = filled_tuple(SSAValues, results)
    op.properties, op.attributes = dict(signature.properties), dict(attributes)
    op.location, op.signature = location, signature
    return op


def append_op(block, signature, operands, attributes, location):
    op, last = make_op(signature, operands, attributes, location), block._last_op
    op.parent, op._prev_op, block._last_op = block, last, op
    if last is None:
        block._first_op = op
    else:
        last._next_op = op
    return op


def ops_in(block):
    cdef list ops = []
    op = block._first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops
