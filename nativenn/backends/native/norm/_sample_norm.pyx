"""Layer, RMS and group norm. A thread takes a set through all its passes while that is in cache.

`groups` is 0 for a norm along the last axis, and RMS norm is the one without a bias.
"""

cimport numpy as np
from libc.math cimport isfinite, ldexp, sqrt
from libc.string cimport memset

from .._arrays cimport data_of, layout_of, size_of
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Kernels, Line

cdef enum:
    PASSES = 2  # over each set, for estimating the work
    # Sums in the tensors' own type take this many terms, before they are added to those in float64.
    SHORT_LINE = 1024
    FEW_SAMPLES = 128
    # Several small sets take each pass together, so that none waits for its sums and its root.
    BAND = 8
    BAND_ELEMENTS = 2048
    TRIES = 4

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
    Py_ssize_t band
    # Each part of the sets has three times 2 * C numbers for dweight and dbias: their totals in
    # float64, the sums of recent terms in their own type, and one set's sums.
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
    cdef Scratch scratch = scratch_for(job.parts, 3 * 2 * n * sizeof(double))
    job.sums, job.stride = scratch.part(0), scratch.stride
    parallel_for(go_back, &job, job.parts, threads)
    add_parts(&job, data_of(dweight), 0, n)
    if job.centred:
        add_parts(&job, data_of(dbias), n, n)


cdef Job job_of(
    Engine engine, np.ndarray out, np.ndarray x, np.ndarray weight, Py_ssize_t groups, double eps
) noexcept:
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.kernels, job.eps = engine.kernels(np.PyArray_TYPE(x)), eps
    job.out, job.x, job.weight = data_of(out), data_of(x), data_of(weight)
    job.groups, job.inner = max(groups, 1), layout_of(x, 1).inner if groups else 1
    job.channels = size_of(weight) // job.groups
    job.size, job.lines = job.channels * job.inner, job.channels if job.inner > 1 else 1
    job.sets = size_of(x) // job.size if job.size else 0
    job.band = min(BAND_ELEMENTS // max(job.size, 1) + 1, BAND)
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


cdef inline void start_line(const Job* job, Py_ssize_t index, Line* line) noexcept nogil:
    """A set's first channel, or all of them if each is one element.

    It is never copied whole, since that would stall until its fields have reached the cache.
    """
    cdef Py_ssize_t channel = index % job.groups * job.channels if job.groups > 1 else 0
    line.x = job.x + index * job.size * job.kernels.itemsize
    line.weight, line.shared = job.weight + channel * job.kernels.itemsize, job.inner > 1
    line.size, line.mean, line.inverse = job.inner if line.shared else job.size, 0, 1


cdef inline void sum_run(const Job* job, const Line* line, Range run, double* sums) noexcept nogil:
    """Sum the deviations of some of a set's elements."""
    cdef Py_ssize_t at
    cdef Line part
    part.mean, part.inverse, part.shared = line.mean, line.inverse, line.shared
    sums[0] = sums[1] = sums[2] = sums[3] = 0
    while run.size:
        at, part.size = run.start * job.kernels.itemsize, min(run.size, SHORT_LINE)
        part.x, part.weight = line.x + at, line.weight + (0 if line.shared else at)
        job.kernels.deviations(sums, &part, job.dy + (part.x - job.x) if job.dy else NULL)
        run.start, run.size = run.start + part.size, run.size - part.size


cdef inline void sum_set(
    const Job* job, const Line* line, double* sums, double* own
) noexcept nogil:
    """In a backward pass with shared weights, `own` gets the sums of dy and of dy * xhat."""
    cdef Py_ssize_t c
    cdef double part[4]
    cdef double weight
    sum_run(job, line, Range(0, 0 if line.shared and job.dy else job.size), sums)
    for c in range(job.channels if line.shared and job.dy else 0):
        sum_run(job, line, Range(c * job.inner, job.inner), part)
        weight, own[2 * c], own[2 * c + 1] = entry(job, line.weight, c), part[2], part[3]
        sums[0], sums[1] = sums[0] + part[0], sums[1] + part[1]
        sums[2], sums[3] = sums[2] + weight * part[2], sums[3] + weight * part[3]


cdef inline double entry(const Job* job, const char* vector, Py_ssize_t i) noexcept nogil:
    return (<float*>vector)[i] if job.kernels.itemsize == sizeof(float) else (<double*>vector)[i]


cdef void measure(const Job* job, Line* line, double* totals) noexcept nogil:
    """Find a set's statistics, and add the gradients of weights and biases that are shared.

    One pass sums the deviations from 0 and their squares. If that has lost digits, since the mean
    is large or the squares are out of range, another starts from a better centre or scale.
    """
    cdef bint single = job.kernels.itemsize == sizeof(float)
    cdef Py_ssize_t n = job.groups * job.channels, tries = 0, c
    cdef double* own = totals + 4 * n if totals else NULL
    cdef double sums[4]
    cdef double fraction = 1.0 / job.size, least = 1e-30 if single else 1e-290, mean, square, eps
    while True:
        sum_set(job, line, sums, own)
        mean, square = sums[0] * fraction if job.centred else 0, sums[1] * fraction
        eps, tries = job.eps * line.inverse * line.inverse, tries + 1
        if tries == TRIES:
            break
        if line.inverse == 1 and not isfinite(square):
            line.inverse = ldexp(1, -80 if single else -600)
        elif line.inverse == 1 and square + eps < least and -1 < line.mean < 1:
            line.inverse = ldexp(1, 80 if single else 600)
        elif 2 * mean * mean > square:
            line.mean += mean / line.inverse
            line.mean = <float>line.mean if single else line.mean
        else:
            break
    square -= mean * mean
    cdef double inverse = 1 / sqrt((0 if square < 0 else square) + eps)
    if line.inverse < 1 and square <= 0 and job.eps:
        inverse = 1 / sqrt(job.eps) / line.inverse  # the scaled eps may have vanished
    line.mean += mean / line.inverse
    line.inverse *= inverse
    line.shift = sums[2] * fraction if job.centred else 0
    line.slope = (sums[3] - mean * sums[2]) * inverse * fraction
    if line.shared and totals:
        totals += (line.weight - job.weight) // job.kernels.itemsize
        for c in range(job.channels):
            totals[c] += (own[2 * c + 1] - mean * own[2 * c]) * inverse
            totals[n + c] += own[2 * c]


cdef void take_sets(const Job* job, Range sets, double* totals) noexcept nogil:
    cdef Py_ssize_t n = job.groups * job.channels, size = job.kernels.itemsize, count, i, at, c, _
    cdef char* recent = <char*>(totals + 2 * n) if totals else NULL
    cdef Line lines[BAND]
    cdef Line* line
    while sets.size:
        count = min(sets.size, job.band)
        for i in range(count):
            start_line(job, sets.start + i, &lines[i])
            measure(job, &lines[i], totals)
        for i in range(count):
            line = &lines[i]
            for _ in range(job.lines):
                at, c = line.x - job.x, line.weight - job.weight
                if totals:
                    job.kernels.norm_grad(
                        job.out + at, recent + c, recent + n * size + c, line, job.dy + at
                    )
                else:
                    job.kernels.normalise(job.out + at, line, job.bias + c if job.bias else NULL)
                line.x, line.weight = line.x + line.size * size, line.weight + size
        sets = Range(sets.start + count, sets.size - count)


cdef void normalise_sets(const void* job, Range sets, char* _) noexcept nogil:
    take_sets(<Job*>job, sets, NULL)


cdef void go_back(const void* context, Range parts, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t n = job.groups * job.channels, part, count, c
    cdef double* totals
    cdef Range sets
    for part in range(parts.start, parts.start + parts.size):
        totals, sets = <double*>(job.sums + part * job.stride), share(job.sets, job.parts, part)
        memset(totals, 0, 2 * n * sizeof(double))
        while sets.size:
            count = min(sets.size, FEW_SAMPLES * job.groups)
            memset(totals + 2 * n, 0, 2 * n * job.kernels.itemsize)
            take_sets(job, Range(sets.start, count), totals)
            for c in range(2 * n):
                totals[c] += entry(job, <char*>(totals + 2 * n), c)
            sets = Range(sets.start + count, sets.size - count)
