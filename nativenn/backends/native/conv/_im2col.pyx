"""The whole im2col matrix, for callers who ask for it. Convolution never builds one."""

cimport numpy as np
from cython cimport floating
from libc.string cimport memset

from .._arrays cimport data_of, for_type, size_of
from .._geometry cimport Geometry, geometry_of, position
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, inside
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels, Spacing

cdef struct Job:
    const Kernels* kernels
    Geometry g
    void* x
    void* cols
    bint to_columns

np.import_array()


def convert(Engine engine not None, np.ndarray x, np.ndarray cols, window, bint to_columns):
    """Run im2col if `to_columns`, and else col2im. `cols` is (N, C, kh, kw, OH, OW)."""
    cdef tuple shape = (<object>cols).shape
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(x)),
        geometry_of((<object>x).shape, shape[:2] + shape[4:], window), data_of(x), data_of(cols),
        to_columns,
    )
    cdef int threads = engine.threads_for(size_of(x) + size_of(cols), CHEAP_GRAIN)
    body = for_type(x, <Body>convert_planes[float], <Body>convert_planes[double])
    parallel_for(body, &job, job.g.batch * job.g.channels, threads)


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
    if not to_columns and g.volume:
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
