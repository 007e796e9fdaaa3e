"""The whole im2col matrix, for callers who ask for it. Convolution never builds one."""

from cython cimport floating
from libc.string cimport memset

from .._geometry cimport Geometry, geometry_of, position
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, address, inside
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels, Spacing

cdef struct Job:
    const Kernels* kernels
    Geometry g
    void* x
    void* cols
    bint to_columns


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
    cdef Job job
    job.kernels, job.to_columns = engine.kernels(sizeof(floating)), to_columns
    job.g = geometry_of(x_shape, cols_shape[:2] + cols_shape[4:], window)
    job.x, job.cols = address(out), address(source)
    if to_columns:
        job.x, job.cols = job.cols, job.x
    cdef int threads = engine.threads_for(out.shape[0] + source.shape[0], CHEAP_GRAIN)
    parallel_for(<Body>convert_planes[floating], &job, job.g.batch * job.g.channels, threads)


cdef void convert_planes(const void* context, Range planes, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t i
    for i in range(planes.start, planes.start + planes.size):
        convert_plane(
            job.kernels, &job.g, <floating*>job.x + i * job.g.volume,
            <floating*>job.cols + i * job.g.taps * job.g.out_volume, job.to_columns,
        )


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
