from .._geometry cimport Geometry, Operands
from ..runtime._engine cimport Engine


cdef inline bint suits(const Operands* at, const Geometry* g) noexcept:
    cdef bint depthwise = at.groups == g.channels == g.out_channels > 1
    return depthwise and g.h.kernel == g.w.kernel == 3 and g.w.dilation == 1 and g.w.stride <= 2


cdef int convolve(Engine engine, const Operands* at, const Geometry* g, bint flipped) except -1
