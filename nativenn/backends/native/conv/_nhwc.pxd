from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine

cdef int convolve(Engine engine, const Operands* at, const Geometry* g, bint backward) except -1
