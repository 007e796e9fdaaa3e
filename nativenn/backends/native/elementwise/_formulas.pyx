"""The element-wise formulas that take settings or update in place.

They share one entry point, since each adds to the build time. The C compiler vectorises the loops.
"""

cimport numpy as np
from cython cimport floating
from libc.math cimport sqrt, sqrtf

from .._arrays cimport bulk_of, data_of, for_type, size_of
from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, ceil_div, elements_of
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels, flush_subnormals, restore_subnormals

cpdef enum:
    AXPY, AXPYS, SCALE, FILL, SCALED_DIFF, SCALED_SQUARE_DIFF, ADAM_P

cdef struct Job:
    const Kernels* kernels
    int formula
    void* out
    void* a
    void* b
    double scale, eps
    Py_ssize_t size

np.import_array()


def apply(
    Engine engine not None,
    np.ndarray out,
    int formula,
    np.ndarray a,
    np.ndarray b,
    double scale,
    double eps,
):
    """What a formula does not use is None or 0."""
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(out)), formula, data_of(out), data_of(a), data_of(b),
        scale, eps, size_of(out),
    )
    cdef double grain = COSTLY_GRAIN if formula == ADAM_P else CHEAP_GRAIN
    cdef Py_ssize_t lines = ceil_div(job.size, LINE_ELEMENTS)
    body = for_type(out, <Body>apply_to[float], <Body>apply_to[double])
    parallel_for(body, &job, lines, engine.threads_for(bulk_of(out), grain))


cdef void apply_to(const void* context, Range lines, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Range part = elements_of(lines, LINE_ELEMENTS, job.size)
    cdef floating* out = <floating*>job.out + part.start
    cdef floating* a = <floating*>job.a + part.start if job.a else NULL
    cdef floating* b = <floating*>job.b + part.start if job.b else NULL
    cdef floating scale = <floating>job.scale, eps = <floating>job.eps
    cdef Py_ssize_t n = part.size, i
    cdef unsigned mode
    if job.formula == AXPY:
        for i in range(n):
            out[i] += scale * a[i]
    elif job.formula == AXPYS:
        for i in range(n):
            out[i] += scale * a[i] * a[i]
    elif job.formula == SCALE:
        mode = flush_subnormals()  # running averages decay through this formula
        for i in range(n):
            out[i] *= scale
        restore_subnormals(mode)
    elif job.formula == FILL:
        job.kernels.fill(out, &scale, n)
    elif job.formula == SCALED_DIFF:
        for i in range(n):
            out[i] = scale * (a[i] - b[i])
    elif job.formula == SCALED_SQUARE_DIFF:
        for i in range(n):
            out[i] = scale * ((a[i] - b[i]) * (a[i] - b[i]))
    elif job.formula == ADAM_P:
        for i in range(n):
            out[i] += scale * (a[i] / (root(b[i]) + eps))


cdef inline floating root(floating x) noexcept nogil:
    if floating is float:
        return sqrtf(x)
    else:
        return sqrt(x)
