from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef double forward_speed(const Operands* at, const Geometry* g) noexcept
cdef double reverse_speed(const Operands* at, const Geometry* g) noexcept
cdef double input_speed(const Operands* at, const Geometry* g) noexcept
cdef double filter_speed(const Operands* at, const Geometry* g) noexcept

cdef int forward(Engine engine, const Operands* at, const Geometry* g, bint flipped) except -1
cdef int backward_input(Engine engine, const Operands* at, const Geometry* g) except -1
cdef int backward_filter(Engine engine, const Operands* at, const Geometry* g) except -1
