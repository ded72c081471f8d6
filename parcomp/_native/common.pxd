"""Number types and small inline helpers that every kernel shares."""

from libc.stdint cimport int64_t, uint64_t

cdef extern from *:
    # Holds any sum of costs with FRACTION_BITS to spare, so that nothing has to saturate.
    ctypedef long long wide "__int128"

cdef enum:
    FRACTION_BITS = 32

cdef extern from *:
    const int64_t FORBIDDEN "1000000000000000000LL"


cdef inline wide fixed(int64_t cost) noexcept nogil:
    """A cost in fixed point. The fraction holds a tie-break, or part of a price."""
    return <wide>cost * (<wide>1 << FRACTION_BITS)


cdef inline wide to_fixed(double value) noexcept nogil:
    """Rounds towards zero, and stops at a size that leaves room for any sum of such values."""
    if -2e9 < value < 2e9:
        return <int64_t>(value * 4294967296.0)
    return <wide>(max(-1e21, min(value, 1e21)) * 4294967296.0)


cdef inline object to_python(wide value):
    return (<object><int64_t>(value >> 64) << 64) + <object><uint64_t>value


cdef inline wide from_python(object value) except? -1:
    cdef wide high = <int64_t>(value >> 64), low = <uint64_t>(value & 0xFFFFFFFFFFFFFFFF)
    return high * (<wide>1 << 64) + low


cdef inline object to_array(const void* data, size_t size, str dtype):
    """A NumPy copy of `size` bytes."""
    import numpy
    return numpy.frombuffer(bytearray((<const char*>data)[:size] if size else b""), dtype)


cdef inline uint64_t random_bits(uint64_t* state) noexcept nogil:
    """SplitMix64."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t z = state[0]
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline int random_below(uint64_t* state, int bound) noexcept nogil:
    return <int>(((random_bits(state) >> 32) * <uint64_t>bound) >> 32)


cdef inline double random_unit(uint64_t* state) noexcept nogil:
    return <double>(random_bits(state) >> 11) / 9007199254740992.0
