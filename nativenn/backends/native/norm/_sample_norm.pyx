"""Layer, RMS and group norm. A thread takes a set through all its passes while that is in cache.

`groups` is 0 for a norm along the last axis, and RMS norm is the one without a bias.
"""

cimport numpy as np
from cython cimport floating
from libc.math cimport sqrt
from libc.string cimport memset

from .._arrays cimport data_of, for_type, layout_of, size_of
from .._sums cimport SUM_BLOCK
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels, Line

cdef enum:
    PASSES = 3  # over a set, which is the work that repays a thread
    # Sums in the tensors' own type take this many terms, before they are added to those in float64.
    SHORT_LINE = 512
    FEW_SAMPLES = 64

cdef struct Job:
    const Kernels* kernels
    char* out
    const char* x
    const char* dy
    const char* weight
    const char* bias
    Py_ssize_t sets, groups, size
    Py_ssize_t channels, inner, lines  # of a set
    double eps
    bint centred
    # Each part of the sets has its own sums of dweight and dbias: in float64, then the recent ones.
    Py_ssize_t parts, stride
    char* sums

np.import_array()


def forward(
    Engine engine not None,
    np.ndarray out,
    np.ndarray x,
    np.ndarray weight,
    np.ndarray bias,
    Py_ssize_t groups,
    double eps,
):
    cdef Job job = job_of(engine, out, x, weight, groups, eps)
    job.bias, job.centred = data_of(bias), bias is not None
    cdef int threads = engine.threads_for(<double>PASSES * size_of(x), CHEAP_GRAIN)
    parallel_for(normalise_sets, &job, job.sets, threads)


def backward(
    Engine engine not None,
    np.ndarray dx,
    np.ndarray dweight,
    np.ndarray dbias,
    np.ndarray dy,
    np.ndarray x,
    np.ndarray weight,
    Py_ssize_t groups,
    double eps,
):
    cdef Job job = job_of(engine, dx, x, weight, groups, eps)
    cdef int threads = engine.threads_for(<double>PASSES * size_of(x), CHEAP_GRAIN)
    cdef Py_ssize_t n = size_of(weight)
    job.dy, job.centred, job.parts = data_of(dy), dbias is not None, max(min(threads, job.sets), 1)
    cdef Scratch scratch = scratch_for(job.parts, 2 * n * (sizeof(double) + job.kernels.itemsize))
    job.sums, job.stride = scratch.part(0), scratch.stride
    parallel_for(for_type(x, <Body>go_back[float], <Body>go_back[double]), &job, job.parts, threads)
    add_parts(&job, data_of(dweight), 0, n)
    if job.centred:
        add_parts(&job, data_of(dbias), n, n)


cdef Job job_of(
    Engine engine, np.ndarray out, np.ndarray x, np.ndarray weight, Py_ssize_t groups, double eps
) noexcept:
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.kernels, job.eps = engine.kernels(np.PyArray_ITEMSIZE(x)), eps
    job.out, job.x, job.weight = data_of(out), data_of(x), data_of(weight)
    job.groups, job.inner = max(groups, 1), layout_of(x, 1).inner if groups else 1
    job.channels = size_of(weight) // job.groups
    job.size, job.lines = job.channels * job.inner, job.channels if job.inner > 1 else 1
    job.sets = size_of(x) // job.size if job.size else 0
    return job


cdef void add_parts(const Job* job, char* out, Py_ssize_t first, Py_ssize_t n) noexcept:
    cdef double* totals = <double*>job.sums + first
    cdef Py_ssize_t part, c
    for part in range(1, job.parts):
        for c in range(n):
            totals[c] += (<double*>(job.sums + part * job.stride))[first + c]
    for c in range(n):
        if job.kernels.itemsize == sizeof(float):
            (<float*>out)[c] = <float>totals[c]
        else:
            (<double*>out)[c] = totals[c]


cdef inline Line first_line(const Job* job, Py_ssize_t index) noexcept nogil:
    """A set's statistics, with its first channel, or with all of them if each is one element.

    Deviations from the first element keep every digit of float32 in float64. For float64 itself,
    a second pass takes them from the mean.
    """
    cdef Py_ssize_t itemsize = job.kernels.itemsize, done, _
    cdef Line line = Line(
        job.x + index * job.size * itemsize, job.weight, job.size, 0, 0, job.inner > 1
    )
    cdef double sums[2]
    cdef double shift = 0, fraction = 1.0 / job.size
    if job.centred:
        line.mean = (<float*>line.x)[0] if itemsize == sizeof(float) else (<double*>line.x)[0]
    for _ in range(2 if job.centred and itemsize == sizeof(double) else 1):
        sums[0] = sums[1] = done = 0
        while done < job.size:
            job.kernels.deviations(
                sums, line.x + done * itemsize, min(job.size - done, SUM_BLOCK), line.mean
            )
            done += SUM_BLOCK
        if job.centred:
            shift = sums[0] * fraction
            line.mean += shift
    cdef double variance = sums[1] * fraction - shift * shift
    line.inverse = 1 / sqrt((0 if variance < 0 else variance) + job.eps)
    if job.groups > 1:
        line.weight += index % job.groups * job.channels * itemsize
    if line.shared:
        line.size = job.inner
    return line


cdef void normalise_sets(const void* context, Range sets, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t index, _
    cdef const char* bias
    cdef Line line
    for index in range(sets.start, sets.start + sets.size):
        line = first_line(job, index)
        for _ in range(job.lines):
            bias = job.bias + (line.weight - job.weight) if job.bias else NULL
            job.kernels.normalise(job.out + (line.x - job.x), &line, bias)
            next_line(job, &line)


cdef inline void next_line(const Job* job, Line* line) noexcept nogil:
    line.x += line.size * job.kernels.itemsize
    line.weight += job.kernels.itemsize * (1 if line.shared else line.size)


cdef void go_back(const void* context, Range parts, floating* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t n = job.groups * job.channels, part, index, c, at, waiting, _
    cdef double* totals
    cdef floating* recent
    cdef double means[2]
    cdef Range sets
    cdef Line line
    for part in range(parts.start, parts.start + parts.size):
        totals, sets = <double*>(job.sums + part * job.stride), share(job.sets, job.parts, part)
        recent, waiting = <floating*>(totals + 2 * n), 0
        memset(totals, 0, job.stride)
        for index in range(sets.start, sets.start + sets.size):
            line = first_line(job, index)
            sum_set(job, line, means, totals, recent)
            means[0], means[1] = means[0] / job.size if job.centred else 0, means[1] / job.size
            for _ in range(job.lines):
                at = line.x - job.x
                job.kernels.norm_grad(job.out + at, &line, job.dy + at, means)
                next_line(job, &line)
            waiting += 1
            if waiting == FEW_SAMPLES * job.groups or index == sets.start + sets.size - 1:
                for c in range(2 * n):
                    totals[c] += recent[c]
                    recent[c] = 0
                waiting = 0


cdef inline void sum_set(
    const Job* job, Line line, double* sums, double* totals, floating* recent
) noexcept nogil:
    """Find a set's sums of g and of g * xhat, and add its terms of dweight and dbias."""
    cdef Py_ssize_t n = job.groups * job.channels, length = line.size, c = 0, done, _
    cdef const floating* weight
    cdef double own[2]
    sums[0] = sums[1] = 0
    for _ in range(job.lines):
        own[0] = own[1] = done = 0
        weight = <floating*>line.weight
        while done < length:
            line.size = min(length - done, SHORT_LINE)
            line.weight = <char*>(weight + (0 if line.shared else done))
            c = <floating*>line.weight - <floating*>job.weight
            job.kernels.norm_sums(own, recent + c, recent + n + c, &line, job.dy + (line.x - job.x))
            line.x += line.size * sizeof(floating)
            done += line.size
        if line.shared:
            totals[c] += own[1]
            totals[n + c] += own[0]
            own[0], own[1] = own[0] * weight[0], own[1] * weight[0]
            line.weight += sizeof(floating)
        sums[0] += own[0]
        sums[1] += own[1]
