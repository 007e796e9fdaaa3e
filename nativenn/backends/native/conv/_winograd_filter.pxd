from .._geometry cimport Operands
from ..runtime._engine cimport Engine
from ._tiling cimport Tiling

cdef int backward_filter(Engine engine, const Operands* at, const Tiling* tiling) except -1
