"""Element-wise activations and their gradients."""

from cython cimport floating
from cython.parallel cimport prange

from ._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ._kernels cimport Kernels
from ._ranges cimport Range, aligned_share

ctypedef void (*Map)(void*, const void*, ptrdiff_t) noexcept nogil


def relu(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).relu, out, x, CHEAP_GRAIN)


def relu_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef const Kernels* kernels = engine.kernels(sizeof(floating))
    cdef int threads = engine.threads_for(out.shape[0], CHEAP_GRAIN)
    cdef Py_ssize_t worker
    cdef Range part
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        part = aligned_share(out.shape[0], threads, worker, 16)
        if part.size:
            kernels.relu_grad(&out[part.start], &z[part.start], &d[part.start], part.size)


def sigmoid(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).sigmoid, out, x, COSTLY_GRAIN)


def sigmoid_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = d[i] * (z[i] * (<floating>1 - z[i]))


def tanh(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).tanh, out, x, COSTLY_GRAIN)


def tanh_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = d[i] * (<floating>1 - z[i] * z[i])


cdef int apply(
    Engine engine, Map kernel, floating[::1] out, const floating[::1] x, double grain
) except -1:
    cdef int threads = engine.threads_for(out.shape[0], grain)
    cdef Py_ssize_t worker
    cdef Range part
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        part = aligned_share(out.shape[0], threads, worker, 16)
        if part.size:
            kernel(&out[part.start], &x[part.start], part.size)
    return 0
