from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef bint suits(const Operands* at, const Geometry* g) noexcept
cdef int backward_input(Engine engine, const Operands* at, const Geometry* g) except -1
