"""One-pass parameter updates. They flush subnormal results, which their state decays to."""

from cython cimport floating
from cython.parallel cimport prange
from libc.math cimport pow, sqrt, sqrtf

from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine, parallel_for
from ..runtime._ranges cimport LINE_ELEMENTS, Range, address, aligned_share, ceil_div, elements_of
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


def adam_p(
    Engine engine not None,
    floating[::1] dst,
    floating lr,
    const floating[::1] moms,
    const floating[::1] vels,
    floating eps,
):
    cdef Py_ssize_t i, n = dst.shape[0]
    cdef int threads = engine.threads_for(n, COSTLY_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        if floating is float:
            dst[i] += lr * (moms[i] / (sqrtf(vels[i]) + eps))
        else:
            dst[i] += lr * (moms[i] / (sqrt(vels[i]) + eps))


def adam_step(
    Engine engine not None,
    floating[::1] dst,
    const floating[::1] grad,
    floating[::1] moms,
    floating[::1] vels,
    floating[::1] max_vels,
    double step,
    double lr,
    double beta1,
    double beta2,
    double eps,
    double weight_decay,
    bint decoupled,
):
    cdef AdamJob job
    job.kernels, job.size = engine.kernels(sizeof(floating)), dst.shape[0]
    job.settings = AdamSettings(
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        step_size=lr / (1 - pow(beta1, step)),
        vel_scale=1 / sqrt(1 - pow(beta2, step)),
        decay=0 if decoupled else weight_decay,
        shrink=1 - lr * weight_decay if decoupled else 1,
    )
    job.dst, job.grad, job.moms = <char*>address(dst), <char*>address(grad), <char*>address(moms)
    job.vels, job.max_vels = <char*>address(vels), <char*>address(max_vels)
    cdef int threads = engine.threads_for(job.size, COSTLY_GRAIN)
    parallel_for(adam_lines, &job, ceil_div(job.size, LINE_ELEMENTS), threads, None)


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
    floating[::1] dst,
    const floating[::1] grad,
    floating[::1] velocity,
    floating lr,
    floating momentum,
    bint nesterov,
    floating weight_decay,
):
    cdef floating* params = address(dst)
    cdef floating* slopes = address(grad)
    cdef floating* speeds = address(velocity)
    cdef int threads = engine.threads_for(dst.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t worker
    cdef unsigned mode
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        mode = flush_subnormals()
        descend(
            params, slopes, speeds, aligned_share(dst.shape[0], threads, worker, LINE_ELEMENTS),
            lr, momentum, nesterov, weight_decay,
        )
        restore_subnormals(mode)


cdef void descend(
    floating* dst,
    floating* grad,
    floating* velocity,
    Range part,
    floating lr,
    floating momentum,
    bint nesterov,
    floating weight_decay,
) noexcept nogil:
    cdef floating step, speed
    cdef Py_ssize_t i
    for i in range(part.start, part.start + part.size):
        step = grad[i] + weight_decay * dst[i] if weight_decay != 0 else grad[i]
        if velocity:
            speed = momentum * velocity[i] + step
            velocity[i] = speed
            step = step + momentum * speed if nesterov else speed
        dst[i] -= lr * step
