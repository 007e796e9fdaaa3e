from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef bint try_backward_filter(
    Engine engine, const Operands* at, const Geometry* g, double rival
) except -1
