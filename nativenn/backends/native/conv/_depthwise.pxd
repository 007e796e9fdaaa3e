from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef bint suits(const Operands* at, const Geometry* g) noexcept
cdef int forward(Engine engine, const Operands* at, const Geometry* g) except -1
cdef int backward_filter(Engine engine, const Operands* at, const Geometry* g) except -1
