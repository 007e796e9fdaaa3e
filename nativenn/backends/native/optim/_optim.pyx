"""One-pass parameter updates. Their state decays towards 0, so they flush subnormal results."""

cimport numpy as np
from cython cimport floating
from libc.math cimport pow, sqrt

from .._arrays cimport bulk_of, data_of, for_type, size_of
from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, ceil_div, elements_of
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport AdamSettings, Kernels, flush_subnormals, restore_subnormals

cdef struct AdamJob:
    const Kernels* kernels
    AdamSettings settings
    char* dst
    char* grad
    char* moms
    char* vels
    char* max_vels
    Py_ssize_t size

cdef struct SgdJob:
    void* dst
    void* grad
    void* velocity
    Py_ssize_t size
    double lr, momentum, weight_decay
    bint nesterov

np.import_array()


def adam_step(
    Engine engine not None,
    np.ndarray dst,
    np.ndarray grad,
    np.ndarray moms,
    np.ndarray vels,
    np.ndarray max_vels,
    double step,
    double lr,
    double beta1,
    double beta2,
    double eps,
    double weight_decay,
    bint decoupled,
):
    cdef AdamJob job
    job.kernels, job.size = engine.kernels(np.PyArray_TYPE(dst)), size_of(dst)
    job.settings = AdamSettings(
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        step_size=lr / (1 - pow(beta1, step)),
        vel_scale=1 / sqrt(1 - pow(beta2, step)),
        decay=0 if decoupled else weight_decay,
        shrink=1 - lr * weight_decay if decoupled else 1,
    )
    job.dst, job.grad, job.moms = data_of(dst), data_of(grad), data_of(moms)
    job.vels, job.max_vels = data_of(vels), data_of(max_vels)
    cdef int threads = engine.threads_for(bulk_of(dst), COSTLY_GRAIN)
    parallel_for(adam_lines, &job, ceil_div(job.size, LINE_ELEMENTS), threads)


cdef void adam_lines(const void* context, Range lines, char* _) noexcept nogil:
    cdef const AdamJob* job = <AdamJob*>context
    cdef Range part = elements_of(lines, LINE_ELEMENTS, job.size)
    cdef Py_ssize_t at = part.start * job.kernels.itemsize
    cdef unsigned mode = flush_subnormals()
    job.kernels.adam(
        job.dst + at, job.grad + at, job.moms + at, job.vels + at,
        job.max_vels + at if job.max_vels else NULL, part.size, &job.settings,
    )
    restore_subnormals(mode)


def sgd_step(
    Engine engine not None,
    np.ndarray dst,
    np.ndarray grad,
    np.ndarray velocity,
    double lr,
    double momentum,
    bint nesterov,
    double weight_decay,
):
    cdef SgdJob job = SgdJob(
        data_of(dst), data_of(grad), data_of(velocity), size_of(dst), lr, momentum, weight_decay,
        nesterov,
    )
    cdef int threads = engine.threads_for(bulk_of(dst), CHEAP_GRAIN)
    body = for_type(dst, <Body>sgd_lines[float], <Body>sgd_lines[double])
    parallel_for(body, &job, ceil_div(job.size, LINE_ELEMENTS), threads)


cdef void sgd_lines(const void* context, Range lines, floating* _) noexcept nogil:
    cdef const SgdJob* job = <SgdJob*>context
    cdef Range part = elements_of(lines, LINE_ELEMENTS, job.size)
    cdef floating* dst = <floating*>job.dst
    cdef floating* grad = <floating*>job.grad
    cdef floating* velocity = <floating*>job.velocity
    cdef floating lr = <floating>job.lr, momentum = <floating>job.momentum, step, speed
    cdef floating weight_decay = <floating>job.weight_decay
    cdef bint nesterov = job.nesterov
    cdef unsigned mode = flush_subnormals()
    cdef Py_ssize_t i
    for i in range(part.start, part.start + part.size):
        step = grad[i] + weight_decay * dst[i] if weight_decay != 0 else grad[i]
        if velocity:
            speed = momentum * velocity[i] + step
            velocity[i] = speed
            step = step + momentum * speed if nesterov else speed
        dst[i] -= lr * step
    restore_subnormals(mode)
