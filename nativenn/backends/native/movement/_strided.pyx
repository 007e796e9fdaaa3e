"""The copy between tensors of any strides. A task is a tile of the two innermost axes."""

cimport numpy as np
from libc.string cimport memmove, memset

from .._arrays cimport bulk_of, layout_of, size_of
from .._axes cimport Axes, StridedAxis, Cursor, add_axis, advance, seek
from .._sums cimport Layout
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, balancing_parts, ceil_div, even_step
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Kernels, Matrix

cdef enum:
    TILE_SIDE = 64
    TILE = TILE_SIDE * TILE_SIDE
    LEAST_TRANSPOSED = 32  # elements of a plane that repay the micro-kernel

cdef struct Job:
    const Kernels* kernels
    char* dst
    char* src
    StridedAxis across, down  # the two innermost axes
    Py_ssize_t width, height  # of a tile
    bint transposing
    Axes axes  # first those of the elements, and then those of the tiles

np.import_array()


def copy(Engine engine not None, np.ndarray dst, np.ndarray src):
    """Copy between views of one shape and type."""
    cdef Job job
    cdef int i
    job.dst, job.src, job.axes.count = dst.data, src.data, 0
    if size_of(dst) == 0:
        return
    for i in reversed(range(dst.ndim)):
        add_axis(&job.axes, StridedAxis(dst.shape[i], dst.strides[i], src.strides[i]))
    run(engine, &job, dst)


def copy_part(
    Engine engine not None,
    np.ndarray part,
    np.ndarray whole,
    tuple starts,
    tuple steps,
    bint backward,
):
    """Copy a slice out of `whole`. With `backward`, copy it in and clear the rest."""
    cdef Py_ssize_t size = size_of(whole), spaced
    cdef char* corner = whole.data
    cdef Job job
    cdef int i
    if backward and size_of(part) < size:
        parallel_for(clear, corner, np.PyArray_NBYTES(whole), engine.threads_for(size, CHEAP_GRAIN))
    if size_of(part) == 0:
        return
    job.axes.count = 0
    for i in reversed(range(part.ndim)):
        corner += <Py_ssize_t>starts[i] * whole.strides[i]
        spaced = <Py_ssize_t>steps[i] * whole.strides[i]
        if backward:
            add_axis(&job.axes, StridedAxis(part.shape[i], spaced, part.strides[i]))
        else:
            add_axis(&job.axes, StridedAxis(part.shape[i], part.strides[i], spaced))
    job.dst, job.src = corner if backward else part.data, part.data if backward else corner
    run(engine, &job, part)


def copy_blocks(Engine engine not None, np.ndarray whole, tuple parts, int axis, bint joining):
    """Copy the consecutive parts of `whole` along an axis out of it, or, in `joining`, into it."""
    cdef Py_ssize_t start = 0
    cdef np.ndarray part
    for part in parts:
        copy_block(engine, whole, part, start, axis, joining)
        start += part.shape[axis]


def update(
    Engine engine not None, np.ndarray out, np.ndarray x, np.ndarray part, np.ndarray start,
    int axis,
):
    """Let `out`, which may be `x`, be `x` with `part` from `start` on along an axis."""
    if out.data != x.data:
        copy(engine, out, x)
    copy_block(engine, out, part, (<np.int64_t*>start.data)[0], axis, True)


cdef int copy_block(
    Engine engine, np.ndarray whole, np.ndarray part, Py_ssize_t start, int axis, bint joining
) except -1:
    if size_of(part) == 0:
        return 0
    cdef Layout layout = layout_of(whole, axis)
    cdef Py_ssize_t unit = np.PyArray_ITEMSIZE(whole), wide = layout.channels * layout.inner * unit
    cdef Py_ssize_t narrow = part.shape[axis] * layout.inner * unit  # the bytes in one of its rows
    cdef char* block = whole.data + start * layout.inner * unit
    cdef Job job
    job.axes.count = 0
    add_axis(&job.axes, StridedAxis(narrow // unit, unit, unit))
    if joining:
        job.dst, job.src = block, part.data
        add_axis(&job.axes, StridedAxis(layout.outer, wide, narrow))
    else:
        job.dst, job.src = part.data, block
        add_axis(&job.axes, StridedAxis(layout.outer, narrow, wide))
    return run(engine, &job, part)


cdef void clear(const void* memory, Range span, char* _) noexcept nogil:
    memset(<char*>memory + span.start, 0, span.size)


cdef int run(Engine engine, Job* job, np.ndarray moved) except -1:
    cdef Py_ssize_t size = size_of(moved), most
    cdef int threads = engine.threads_for(bulk_of(moved), CHEAP_GRAIN)
    job.kernels = engine.kernels(np.PyArray_TYPE(moved))
    choose_plane(job)
    cdef StridedAxis across = job.across, down = job.down
    if job.transposing:
        most = max(TILE_SIDE, TILE // down.length)
    else:  # memmove is quickest on long runs
        most = ceil_div(across.length, balancing_parts(size // across.length, threads, threads))
    job.width = even_step(across.length, most, LINE_ELEMENTS)
    job.height = even_step(down.length, max(TILE // job.width, 1), 16 if job.transposing else 1)
    job.axes.axis[0], job.axes.axis[1] = tiled(across, job.width), tiled(down, job.height)
    cdef Py_ssize_t planes = size // (across.length * down.length)
    cdef Py_ssize_t tiles = planes * job.axes.axis[0].length * job.axes.axis[1].length
    return parallel_for(copy_tiles, job, tiles, threads)


cdef void choose_plane(Job* job) noexcept:
    """If the tensors are contiguous along different axes, those two make the plane."""
    cdef StridedAxis* axis = job.axes.axis
    cdef Py_ssize_t unit = job.kernels.itemsize
    cdef int i
    while job.axes.count < 2:
        axis[job.axes.count] = StridedAxis(1, 0, 0)
        job.axes.count += 1
    job.transposing = False
    for i in range(1, job.axes.count if axis[0].dst == unit and axis[0].src != unit else 0):
        if axis[i].src == unit and axis[0].length * axis[i].length >= LEAST_TRANSPOSED:
            axis[1], axis[i] = axis[i], axis[1]
            job.transposing = True
            break
    job.across, job.down = axis[0], axis[1]


cdef inline StridedAxis tiled(StridedAxis axis, Py_ssize_t step) noexcept:
    return StridedAxis(ceil_div(axis.length, step), axis.dst * step, axis.src * step)


cdef void copy_tiles(const void* context, Range tiles, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t _tile
    cdef Cursor at
    seek(&at, &job.axes, tiles.start)
    for _tile in range(tiles.size):
        copy_tile(
            job, job.dst + at.dst, job.src + at.src,
            min(job.height, job.down.length - at.index[1] * job.height),
            min(job.width, job.across.length - at.index[0] * job.width),
        )
        advance(&at, &job.axes, 0)


cdef inline void copy_tile(
    const Job* job, char* dst, char* src, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    cdef Py_ssize_t unit = job.kernels.itemsize, r
    cdef StridedAxis across = job.across, down = job.down
    cdef Matrix target, source
    if job.transposing:
        target, source = Matrix(dst, down.dst // unit, NULL), Matrix(src, across.src // unit, NULL)
        job.kernels.transpose(&target, &source, columns, rows, 0)
        return
    across.length = columns
    for r in range(rows):
        if across.dst == across.src == unit:
            memmove(dst + r * down.dst, src + r * down.src, columns * unit)
        elif unit == sizeof(float):
            copy_spaced(dst + r * down.dst, src + r * down.src, across, sizeof(float))
        else:
            copy_spaced(dst + r * down.dst, src + r * down.src, across, sizeof(double))


cdef inline void copy_spaced(
    char* dst, const char* src, StridedAxis axis, size_t unit
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(axis.length):
        memmove(dst + i * axis.dst, src + i * axis.src, unit)
