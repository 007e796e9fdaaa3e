from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef double speed(const Operands* at, const Geometry* g) noexcept
cdef int forward(Engine engine, const Operands* at, const Geometry* g, bint flipped) except -1
