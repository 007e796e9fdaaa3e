from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef bint try_backward_input(Engine engine, const Operands* at, const Geometry* g) except -1
