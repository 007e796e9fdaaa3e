from cython cimport floating

from ._engine cimport Engine
from ._geometry cimport Geometry
from ._kernels cimport Kernels

cdef bint suits(const Kernels* kernels, const Geometry* g, Py_ssize_t groups) noexcept

cdef int convolve(
    Engine engine,
    const Geometry* g,
    Py_ssize_t groups,
    floating* y,
    floating* x,
    floating* w,
    floating* bias,
    bint relu,
    bint flipped,
) except -1
