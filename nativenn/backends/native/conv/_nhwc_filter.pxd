from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef int backward_filter(
    Engine engine, const Operands* at, const Geometry* g, bint skips_zeros
) except -1
