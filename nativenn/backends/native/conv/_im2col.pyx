"""The whole im2col matrix, for callers who ask for it. Convolution never builds one."""

from cython cimport floating
from cython.parallel cimport prange
from libc.string cimport memset

from .._geometry cimport Geometry, geometry_of, position
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, address, inside
from ..simd._kernels cimport Kernels, Spacing


def convert(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] source,
    tuple x_shape,
    tuple cols_shape,
    window,
    bint to_columns,
):
    """im2col if `to_columns`, else col2im. `cols_shape` is (N, C, kh, kw, OH, OW)."""
    cdef const Kernels* kernels = engine.kernels(sizeof(floating))
    cdef Geometry g = geometry_of(x_shape, cols_shape[:2] + cols_shape[4:], window)
    cdef floating* x = address(source) if to_columns else address(out)
    cdef floating* cols = address(out) if to_columns else address(source)
    cdef int threads = engine.threads_for(out.shape[0] + source.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t i
    for i in prange(g.batch * g.channels, nogil=True, schedule="static", num_threads=threads):
        convert_plane(kernels, &g, x + i * g.volume, cols + i * g.taps * g.out_volume, to_columns)


cdef void convert_plane(
    const Kernels* kernels, const Geometry* g, floating* x, floating* cols, bint to_columns
) noexcept nogil:
    cdef Spacing s = Spacing(NULL, NULL, g.w.out, g.h.stride * g.w.size, g.w.stride, 0, 0)
    cdef Py_ssize_t ky, kx, top
    cdef Range down, across
    if not to_columns:
        memset(x, 0, g.volume * sizeof(floating))
    for ky in range(g.h.kernel):
        down = inside(position(&g.h, 0, ky), g.h.stride, g.h.out, g.h.size)
        for kx in range(g.w.kernel):
            across = inside(position(&g.w, 0, kx), g.w.stride, g.w.out, g.w.size)
            s.rows, s.columns = down.size, across.size
            if to_columns and s.rows * s.columns < g.out_volume:
                memset(cols, 0, g.out_volume * sizeof(floating))
            if s.rows and s.columns:
                top = position(&g.h, down.start, ky)
                s.dense = <char*>(cols + down.start * g.w.out + across.start)
                s.spaced = <char*>(x + top * g.w.size + position(&g.w, across.start, kx))
                if to_columns:
                    kernels.gather(&s)
                else:
                    kernels.scatter_add(&s)
            cols += g.out_volume
