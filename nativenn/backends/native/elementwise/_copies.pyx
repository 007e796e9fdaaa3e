"""Copies: of blocks, and through the mask of dropout."""

from cython cimport floating
from libc.math cimport ceil
from libc.stdint cimport uint64_t
from libc.string cimport memmove

from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport Range, address, ceil_div, elements_of, share
from ..runtime._thread_pool cimport Body, parallel_for

cdef enum:
    MASK_BLOCK = 256

cdef struct Block:  # of rows, with strides in bytes
    char* data
    Py_ssize_t plane, row

cdef struct Copy:  # a task is one of `parts` parts of a row
    Block dst, src
    Py_ssize_t height, width, parts, itemsize

cdef struct Dropout:
    void* out
    void* x
    Py_ssize_t size
    uint64_t key, threshold
    double factor


def copy(Engine engine not None, floating[:, :, :] dst, const floating[:, :, :] src):
    """Copy between blocks of one shape, whose last axis is contiguous."""
    cdef Py_ssize_t height = dst.shape[1], rows = dst.shape[0] * height, width = dst.shape[2]
    if rows == 0 or width == 0:
        return
    cdef int threads = engine.threads_for(rows * width, CHEAP_GRAIN)
    cdef Copy job = Copy(
        Block(<char*>&dst[0, 0, 0], dst.strides[0], dst.strides[1]),
        Block(<char*>&src[0, 0, 0], src.strides[0], src.strides[1]),
        height, width, min(threads, width) if rows < 4 * threads else 1, sizeof(floating),
    )
    parallel_for(copy_rows, &job, rows * job.parts, threads)


cdef void copy_rows(const void* context, Range tasks, char* _) noexcept nogil:
    cdef const Copy* job = <Copy*>context
    cdef Py_ssize_t task, plane, row
    cdef Range part
    for task in range(tasks.start, tasks.start + tasks.size):
        plane, row = task // job.parts // job.height, task // job.parts % job.height
        part = share(job.width, job.parts, task % job.parts)
        memmove(
            job.dst.data + plane * job.dst.plane + row * job.dst.row + part.start * job.itemsize,
            job.src.data + plane * job.src.plane + row * job.src.row + part.start * job.itemsize,
            part.size * job.itemsize,
        )


def dropout(
    Engine engine not None, floating[::1] out, const floating[::1] x, double rate, uint64_t seed
):
    cdef Dropout job = Dropout(
        address(out), address(x), out.shape[0], mix(seed), <uint64_t>ceil(rate * 2.0**53),
        1 / (1 - rate) if rate < 1 else 0,
    )
    cdef int threads = engine.threads_for(job.size, COSTLY_GRAIN)
    parallel_for(<Body>drop_blocks[floating], &job, ceil_div(job.size, MASK_BLOCK), threads)


cdef void drop_blocks(const void* context, Range blocks, floating* _) noexcept nogil:
    cdef const Dropout* job = <Dropout*>context
    cdef Py_ssize_t i
    cdef Range block
    for i in range(blocks.start, blocks.start + blocks.size):
        block = elements_of(Range(i, 1), MASK_BLOCK, job.size)
        drop(
            <floating*>job.out + block.start, <floating*>job.x + block.start, block, job.key,
            job.threshold, <floating>job.factor,
        )


cdef void drop(
    floating* out, const floating* x, Range block, uint64_t key, uint64_t threshold, floating factor
) noexcept nogil:
    # The hash multiplies 64-bit integers, which most vector units cannot, so it has its own loop.
    cdef int kept[MASK_BLOCK]
    cdef uint64_t state = key + <uint64_t>block.start * 0x9E3779B97F4A7C15ULL
    cdef Py_ssize_t i
    for i in range(block.size):
        state += 0x9E3779B97F4A7C15ULL
        kept[i] = mix(state) >> 11 >= threshold
    for i in range(block.size):
        out[i] = x[i] * (kept[i] * factor)


cdef inline uint64_t mix(uint64_t z) noexcept nogil:
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)
