from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef double speed(Engine engine, const Operands* at, const Geometry* g) except -1
cdef int backward_filter(Engine engine, const Operands* at, const Geometry* g) except -1
