"""Element-wise activations and their gradients."""

from cython cimport floating
from cython.parallel cimport prange

from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine, parallel_for
from ..runtime._ranges cimport LINE_ELEMENTS, Range, address, ceil_div, elements_of

ctypedef void (*Unary)(void*, const void*, ptrdiff_t) noexcept nogil
ctypedef void (*Binary)(void*, const void*, const void*, ptrdiff_t) noexcept nogil

cdef struct Job:  # with one of the two kernels
    Unary unary
    Binary binary
    void* out
    void* x
    void* y
    Py_ssize_t size, itemsize


def relu(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).relu, NULL, out, x, x, CHEAP_GRAIN)


def relu_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    apply(engine, NULL, engine.kernels(sizeof(floating)).relu_grad, out, z, d, CHEAP_GRAIN)


def sigmoid(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).sigmoid, NULL, out, x, x, COSTLY_GRAIN)


def sigmoid_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = d[i] * (z[i] * (<floating>1 - z[i]))


def tanh(Engine engine not None, floating[::1] out, const floating[::1] x):
    apply(engine, engine.kernels(sizeof(floating)).tanh, NULL, out, x, x, COSTLY_GRAIN)


def tanh_grad(
    Engine engine not None, floating[::1] out, const floating[::1] z, const floating[::1] d
):
    cdef Py_ssize_t i, n = out.shape[0]
    cdef int threads = engine.threads_for(n, CHEAP_GRAIN)
    for i in prange(n, nogil=True, schedule="static", num_threads=threads):
        out[i] = d[i] * (<floating>1 - z[i] * z[i])


cdef int apply(
    Engine engine,
    Unary unary,
    Binary binary,
    floating[::1] out,
    const floating[::1] x,
    const floating[::1] y,
    double grain,
) except -1:
    cdef Py_ssize_t n = out.shape[0]
    cdef Job job = Job(unary, binary, address(out), address(x), address(y), n, sizeof(floating))
    parallel_for(apply_to, &job, ceil_div(n, LINE_ELEMENTS), engine.threads_for(n, grain), None)
    return 0


cdef void apply_to(const void* context, Range lines, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Range part = elements_of(lines, LINE_ELEMENTS, job.size)
    cdef Py_ssize_t at = part.start * job.itemsize
    if job.unary:
        job.unary(<char*>job.out + at, <char*>job.x + at, part.size)
    else:
        job.binary(<char*>job.out + at, <char*>job.x + at, <char*>job.y + at, part.size)
