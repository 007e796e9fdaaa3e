from .._geometry cimport Operands
from ..runtime._engine cimport Engine
from ._tiling cimport Tiling

cdef int convolve(Engine engine, const Operands* at, const Tiling* tiling, bint flipped) except -1
