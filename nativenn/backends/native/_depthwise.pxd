from cython cimport floating

from ._engine cimport Engine
from ._geometry cimport Geometry

cdef bint suits(const Geometry* g, Py_ssize_t groups) noexcept

cdef int forward(
    Engine engine, Geometry* g, floating* y, floating* x, floating* w, floating* bias, bint relu
) except -1
cdef int backward_input(
    Engine engine, Geometry* g, floating* dx, floating* dy, floating* w
) except -1
cdef int backward_filter(
    Engine engine, Geometry* g, floating* dw, floating* x, floating* dy
) except -1
