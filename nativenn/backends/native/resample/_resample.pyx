"""Interpolation and its adjoint: one sparse matrix per axis, applied one axis at a time.

Both directions gather, so no two threads add to the same element. A task takes a few small
channels, or a band of one large channel, through all the passes while it is in cache.
"""

cimport numpy as np
from cython cimport floating
from libc.string cimport memcpy

from .._arrays cimport data_of, for_type, size_of
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport Range, ceil_div, reserve, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Kernels, Matrix, Taps

cdef enum:
    TASK_SIZE = 32768  # elements
    MIN_BAND = 16
    FEW_ROWS = 4  # so few rows do not repay being transposed

cdef struct Job:
    const Kernels* kernels
    char* out
    char* x
    Py_ssize_t[3] sizes, out_sizes
    Taps[3] taps
    Py_ssize_t[3] order  # the axes that change, in the order of their passes
    Py_ssize_t passes
    bint doubling
    Py_ssize_t planes, chunks, bands
    Py_ssize_t lanes  # rows that the pass along the last axis transposes at once
    Py_ssize_t[2] buffers, tiles  # where they lie in scratch memory

np.import_array()


def resample(Engine engine not None, np.ndarray out, np.ndarray x, list matrices, bint doubling):
    """Each spatial axis has its (starts, indices, weights), or None if it stays as it is.

    `doubling` says that the last axis's matrix only repeats each element.
    """
    if size_of(out) == 0:
        return
    cdef Job job
    cdef Py_ssize_t axis, i
    job.kernels, job.out, job.x = engine.kernels(np.PyArray_TYPE(x)), out.data, x.data
    for axis in range(3):
        job.sizes[axis], job.out_sizes[axis], job.taps[axis] = 1, 1, Taps(NULL, NULL, NULL)
    for i in range(len(matrices)):
        # Large inputs are cut along the first of the three, so an image's height goes there.
        axis = 2 if i == len(matrices) - 1 else i
        job.sizes[axis], job.out_sizes[axis] = x.shape[2 + i], out.shape[2 + i]
        if matrices[i] is not None:
            starts, indices, weights = matrices[i]
            job.taps[axis] = Taps(
                <ptrdiff_t*>data_of(starts), <ptrdiff_t*>data_of(indices), data_of(weights)
            )
    job.planes = x.shape[0] * x.shape[1]
    job.doubling = doubling
    order_passes(&job)
    if job.passes == 0:
        memcpy(job.out, job.x, np.PyArray_NBYTES(x))
        return

    cdef int threads = engine.threads_for(size_of(out) + size_of(x), CHEAP_GRAIN)
    if job.passes == 1 and job.order[0] == 2 and size_of(x) <= FEW_ROWS * job.sizes[2]:
        job.planes = size_of(x) // job.sizes[2]
        body = for_type(x, <Body>along_signals[float], <Body>along_signals[double])
        parallel_for(body, &job, job.out_sizes[2], threads)
        return
    cdef Scratch scratch = scratch_for(threads, plan_tasks(&job, threads))
    parallel_for(run_tasks, &job, job.chunks * job.bands, threads, scratch)


cdef void along_signals(const void* context, Range outputs, floating* _) noexcept nogil:
    """The only pass, along the last axis of a few rows. Threads share out its length."""
    cdef const Job* job = <Job*>context
    cdef Taps taps = job.taps[2]
    cdef floating* weights = <floating*>taps.weights
    cdef floating* x = <floating*>job.x
    cdef floating* out = <floating*>job.out
    cdef Py_ssize_t _row, o, t
    cdef double total
    for _row in range(job.planes):
        for o in range(outputs.start, outputs.start + outputs.size):
            total = -0.0 if taps.starts[o] < taps.starts[o + 1] else 0.0  # a lone -0 stays -0
            for t in range(taps.starts[o], taps.starts[o + 1]):
                total += weights[t] * x[taps.indices[t]]
            out[o] = <floating>total
        x, out = x + job.sizes[2], out + job.out_sizes[2]


cdef void run_tasks(const void* job, Range tasks, char* scratch) noexcept nogil:
    cdef Py_ssize_t task
    for task in range(tasks.start, tasks.start + tasks.size):
        run_task(<Job*>job, task, scratch)


cdef void order_passes(Job* job) noexcept:
    """The pass along the last axis costs the most, so it runs when there are the fewest rows."""
    cdef Py_ssize_t turn, axis
    job.passes = 0
    for turn in range(5):
        axis = turn if turn < 3 else 4 - turn
        if job.taps[axis].starts and (
            axis == 2 or (turn < 2) == (job.out_sizes[axis] < job.sizes[axis])
        ):
            job.order[job.passes] = axis
            job.passes += 1


cdef Py_ssize_t plan_tasks(Job* job, int threads) noexcept:
    """Cut the work into chunks of channels or bands of rows, and return the scratch size."""
    cdef Py_ssize_t size = job.kernels.itemsize, height = job.out_sizes[0], total = 0, i, axis
    cdef Py_ssize_t volume = max(
        job.sizes[0] * job.sizes[1] * job.sizes[2], height * job.out_sizes[1] * job.out_sizes[2]
    )
    job.lanes = 2 * job.kernels.tile_columns
    cdef Py_ssize_t planes = max(TASK_SIZE // volume, job.lanes // (height * job.out_sizes[1]), 1)
    job.chunks = min(ceil_div(ceil_div(job.planes, planes), threads) * threads, job.planes)
    job.bands = min(ceil_div(volume, TASK_SIZE), ceil_div(height, MIN_BAND)) if planes == 1 else 1

    cdef Py_ssize_t[3] dims = [0, job.sizes[1], job.sizes[2]]
    for i in range(job.bands):
        dims[0] = max(dims[0], rows_read(job, share(height, job.bands, i)).size)
    for i in range(job.passes):
        axis = job.order[i]
        if axis == 2:
            job.lanes = min(job.lanes, planes * dims[0] * dims[1])
            job.tiles[0] = reserve(&total, job.lanes * job.sizes[2] * size)
            job.tiles[1] = reserve(&total, job.lanes * job.out_sizes[2] * size)
        dims[axis] = job.out_sizes[axis] if axis else ceil_div(height, job.bands)
        if i < job.passes - 1:
            job.buffers[i] = reserve(&total, planes * dims[0] * dims[1] * dims[2] * size)
    return total


cdef Range rows_read(const Job* job, Range band) noexcept nogil:
    """The part of the input's first axis that a band of the output needs."""
    cdef const Taps* taps = &job.taps[0]
    if job.bands == 1:
        return Range(0, job.sizes[0])
    if taps.starts == NULL:
        return band
    cdef Py_ssize_t first = job.sizes[0], end = 0, i
    for i in range(taps.starts[band.start], taps.starts[band.start + band.size]):
        first, end = min(first, taps.indices[i]), max(end, taps.indices[i] + 1)
    return Range(first, end - first) if end else Range(0, 0)


cdef void run_task(const Job* job, Py_ssize_t task, char* scratch) noexcept nogil:
    cdef Range planes = share(job.planes, job.chunks, task // job.bands)
    cdef Range band = share(job.out_sizes[0], job.bands, task % job.bands)
    cdef Range rows = rows_read(job, band)
    cdef Py_ssize_t size = job.kernels.itemsize, i, axis, outer, inner, length, o
    cdef Py_ssize_t[3] dims = [rows.size, job.sizes[1], job.sizes[2]]
    cdef Py_ssize_t first_row = planes.start * job.sizes[0] + rows.start
    cdef char* source = job.x + first_row * dims[1] * dims[2] * size
    cdef char* target
    cdef Matrix src, dst
    cdef Taps taps
    for i in range(job.passes):
        if i < job.passes - 1:
            target = scratch + job.buffers[i]
        else:
            o = planes.start * job.out_sizes[0] + band.start
            target = job.out + o * job.out_sizes[1] * job.out_sizes[2] * size
        axis = job.order[i]
        taps, length = job.taps[axis], job.out_sizes[axis]
        if axis == 2 and job.doubling:
            outer = planes.size * dims[0] * dims[1] * dims[2]
            if size == sizeof(float):
                repeat(<float*>target, <float*>source, outer)
            else:
                repeat(<double*>target, <double*>source, outer)
        elif axis == 2:
            along_rows(job, target, source, planes.size * dims[0] * dims[1], scratch)
        else:
            outer, inner = planes.size * dims[0], dims[2]
            if axis == 0:
                outer, inner, length = planes.size, dims[1] * dims[2], band.size
                taps.starts += band.start
            for o in range(outer):
                src = Matrix(source + o * dims[axis] * inner * size, inner, NULL)
                dst = Matrix(target + o * length * inner * size, inner, NULL)
                job.kernels.blend(&dst, &src, &taps, 0 if axis else rows.start, length, inner)
        dims[axis], source = length, target


cdef void repeat(floating* out, const floating* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[2 * i] = out[2 * i + 1] = x[i]


cdef void along_rows(
    const Job* job, char* target, char* source, Py_ssize_t rows, char* scratch
) noexcept nogil:
    """The last axis has no contiguous lines to blend, so tiles of rows are transposed for it."""
    cdef Py_ssize_t size = job.kernels.itemsize, n = job.sizes[2], m = job.out_sizes[2]
    cdef Py_ssize_t done = 0, lanes
    cdef Matrix before = Matrix(scratch + job.tiles[0], job.lanes, NULL)
    cdef Matrix after = Matrix(scratch + job.tiles[1], job.lanes, NULL)
    cdef Matrix src, dst
    while done < rows:
        lanes = min(job.lanes, rows - done)
        src = Matrix(source + done * n * size, n, NULL)
        dst = Matrix(target + done * m * size, m, NULL)
        job.kernels.transpose(&before, &src, lanes, n, 0)
        job.kernels.blend(&after, &before, &job.taps[2], 0, m, lanes)
        job.kernels.transpose(&dst, &after, m, lanes, 0)
        done += lanes
