from ._engine cimport Engine
from ._geometry cimport Geometry, Operands

cdef bint suits(const Operands* at, const Geometry* g) noexcept
cdef int backward_input(Engine engine, const Operands* at, const Geometry* g) except -1
