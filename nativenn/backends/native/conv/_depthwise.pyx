"""Depthwise convolution. With one filter per channel there is no matrix to multiply.

Each channel takes one lane (see _channel_blocks.pyx), so strides and small images leave none idle.
"""

from cython cimport floating
from libc.string cimport memcpy, memset

from ..runtime._ranges cimport CACHE_LINE, Range, reserve
from ..simd._kernels cimport Panel
from ._channel_blocks cimport (
    ChannelBlocks, Region, channel_blocks_for, channels_at, enter, is_depthwise, load_tile,
    load_weights, move_pixels, region_pixels, run,
)
from ._input_tiles cimport is_compact, list_terms
from ._panels cimport SUMMED_TERMS

cdef struct Job:
    ChannelBlocks blocks
    Py_ssize_t taps, extra  # offsets in scratch memory: the table of taps, and the pass's own room


cdef bint suits(const Operands* at, const Geometry* g) noexcept:
    return is_depthwise(at, g) and is_compact(g, region_pixels(at, g))


cdef Job job_for(const Operands* at, const Geometry* g) noexcept:
    cdef Job job = Job(channel_blocks_for(at, g, region_pixels(at, g), 1), 0, 0)
    job.taps = reserve(&job.blocks.scratch_bytes, g.taps * sizeof(ptrdiff_t))
    return job


cdef int forward(Engine engine, const Operands* at, const Geometry* g) except -1:
    cdef Job job = job_for(at, g)
    job.extra = reserve(&job.blocks.scratch_bytes, CACHE_LINE)
    return run(engine, slide, &job.blocks, g.batch * job.blocks.count, g)


cdef void slide(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Operands* at = &job.blocks.at
    cdef Py_ssize_t size = at.kernels.itemsize, index, task, image
    cdef char* bias = <char*>memset(scratch + job.extra, 0, CACHE_LINE)
    cdef Region r
    cdef Range channels
    cdef ptrdiff_t* terms = <ptrdiff_t*>(scratch + job.taps)
    list_terms(&job.blocks.tiles, 1, terms, False)
    for index in range(job.blocks.regions):
        r = enter(&job.blocks, index, terms, scratch)
        for task in range(tasks.start, tasks.start + tasks.size):
            image = task // job.blocks.count
            channels = channels_at(&job.blocks, task % job.blocks.count)
            load_weights(&r, channels, NULL)
            if at.finish.bias:
                memcpy(bias, at.finish.bias + channels.start * size, channels.size * size)
                r.panel.finish.bias = bias
            load_tile(&r, image, channels)
            at.kernels.lanewise(&r.panel)
            move_pixels(&r, image, channels, False)


cdef int backward_filter(Engine engine, const Operands* at, const Geometry* g) except -1:
    """A task is one channel block of all the images, and has its totals in float64."""
    cdef Job job = job_for(at, g)
    cdef Py_ssize_t totals = job.blocks.count * g.taps * at.kernels.lanes
    job.extra = reserve(&job.blocks.scratch_bytes, totals * sizeof(double))
    return run(engine, correlate, &job.blocks, job.blocks.count, g)


cdef void correlate(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    if job.blocks.at.kernels.itemsize == sizeof(float):
        correlate_into(<float*>job.blocks.at.w, job, tasks, scratch)
    else:
        correlate_into(<double*>job.blocks.at.w, job, tasks, scratch)


cdef void correlate_into(floating* dw, const Job* job, Range tasks, char* scratch) noexcept nogil:
    cdef const ChannelBlocks* blocks = &job.blocks
    cdef Py_ssize_t lanes = blocks.at.kernels.lanes, taps = blocks.tiles.g.taps
    cdef Py_ssize_t each = taps * lanes, index, image, i, c, tap
    cdef ptrdiff_t* terms = <ptrdiff_t*>(scratch + job.taps)
    cdef double* totals = <double*>(scratch + job.extra)
    cdef Range channels
    cdef Region r
    memset(totals, 0, tasks.size * each * sizeof(double))
    list_terms(&blocks.tiles, 1, terms, False)
    for index in range(blocks.regions):
        r = enter(blocks, index, terms, scratch)
        for image in range(blocks.tiles.g.batch):
            for i in range(tasks.size):
                channels = channels_at(blocks, tasks.start + i)
                load_tile(&r, image, channels)
                move_pixels(&r, image, channels, True)
                add_products(&r, totals + i * each, <floating*>(scratch + blocks.weights))
    for i in range(tasks.size):
        channels = channels_at(blocks, tasks.start + i)
        for c in range(channels.size):
            for tap in range(taps):
                dw[(channels.start + c) * taps + tap] = <floating>totals[i * each + tap * lanes + c]


cdef inline void add_products(const Region* r, double* totals, floating* sums) noexcept nogil:
    """This is the forward sum, with the pixels and the taps swapped."""
    cdef Py_ssize_t lanes = r.blocks.at.kernels.lanes, done = 0, i
    cdef Panel p = r.panel
    p.c.data, p.rows, p.count = <char*>sums, r.panel.terms, r.panel.depth
    while done < r.panel.count:
        p.b, p.terms = r.panel.c.data + done * lanes * sizeof(floating), r.panel.rows + done
        p.depth = min(r.panel.count - done, SUMMED_TERMS)
        r.blocks.at.kernels.lanewise(&p)
        for i in range(p.count * lanes):
            totals[i] += sums[i]
        done += p.depth
