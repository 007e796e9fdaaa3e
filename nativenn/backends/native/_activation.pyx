"""Element-wise activations and their gradients."""

from cython cimport floating
from cython.parallel cimport prange

from ._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ._ranges cimport Range, address, aligned_share

ctypedef void (*Map)(void*, const void*, ptrdiff_t) noexcept nogil


def relu(Engine engine not None, floating[::1] out, const floating[::1] x):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = 0 if x[i] <= 0 else x[i]


def relu_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = unless(z[i] <= 0, d[i])


cdef inline floating unless(bint dropped, floating value) noexcept nogil:
    """Takes a value that is already loaded: a load that may not happen cannot be vectorised."""
    return 0 if dropped else value


def sigmoid(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).sigmoid, address(out), address(x), x.shape[0])


def sigmoid_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = d[i] * (z[i] * (<floating>1 - z[i]))


def tanh(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).tanh, address(out), address(x), x.shape[0])


def tanh_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = d[i] * (<floating>1 - z[i] * z[i])


cdef int apply(Engine engine, Map kernel, floating* out, floating* x, Py_ssize_t n) except -1:
    cdef int threads = engine.threads_for(n, COSTLY_GRAIN)
    cdef Py_ssize_t worker
    cdef Range part
    for worker in prange(threads, nogil=True, schedule="static", num_threads=threads):
        part = aligned_share(n, threads, worker, 16)
        kernel(out + part.start, x + part.start, part.size)
    return 0
