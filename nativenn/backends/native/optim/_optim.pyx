"""One-pass parameter updates. They flush subnormal results, which their state decays to."""

from cython cimport floating
from libc.math cimport pow, sqrt

from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, address, ceil_div, elements_of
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
    floating[::1] dst,
    const floating[::1] grad,
    floating[::1] velocity,
    double lr,
    double momentum,
    bint nesterov,
    double weight_decay,
):
    cdef SgdJob job = SgdJob(
        address(dst), address(grad), address(velocity), dst.shape[0], lr, momentum, weight_decay,
        nesterov,
    )
    cdef int threads = engine.threads_for(job.size, CHEAP_GRAIN)
    parallel_for(<Body>sgd_lines[floating], &job, ceil_div(job.size, LINE_ELEMENTS), threads)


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
