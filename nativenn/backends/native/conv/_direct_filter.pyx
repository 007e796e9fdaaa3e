"""The filter gradient with one filter in each lane: _direct.pyx, with pixels and terms swapped.

A task sums one block of the gradient over the whole batch, so threads share no partial sums.
"""

from libc.string cimport memset

from .._geometry cimport Patch, patch_at
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport (
    Range, aligned_share, balancing_parts, ceil_div, elements_of, reserve, share
)
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, Kernels, Matrix, Panel
from ._input_tiles cimport (
    InputTiles, clear_tiles, fill_tiles, input_tiles_for, is_compact, list_pixels, list_terms,
    move_outputs,
)
from ._panels cimport SUMMED_BLOCKS, adding, blank_panel, panel_speed, panel_width

cdef enum:
    PIXELS = 512  # of a patch
    ROWS = 512  # terms of the filters that a task sums
    SUM_BYTES = 256 << 10

cdef struct Job:
    Operands at
    InputTiles tiles
    Py_ssize_t channels, filters  # of one group
    Py_ssize_t channel_parts, filter_parts  # a task is one group and one part of each
    double work
    int threads
    Py_ssize_t panel_sums  # the bytes of one panel's sums
    Py_ssize_t tile, pixels, terms, panel, sums, scratch_bytes


cdef bint try_backward_filter(
    Engine engine, const Operands* at, const Geometry* g, double rival
) except -1:
    """Run the pass if this method is estimated to beat the speed `rival`. Return whether it did."""
    if not (1 < g.taps <= ROWS and is_compact(g, PIXELS)):
        return False
    cdef Job job = job_for(engine, at, g)
    cdef Py_ssize_t tasks = at.groups * job.channel_parts * job.filter_parts
    if not speed(&job, tasks) > rival:
        return False
    cdef Scratch scratch = scratch_for(job.threads, job.scratch_bytes)
    parallel_for(run_tasks, &job, tasks, job.threads, scratch, job.work)
    return True


cdef double speed(const Job* job, Py_ssize_t tasks) noexcept:
    cdef const Geometry* g = &job.tiles.g
    cdef double rows = job.channels // job.channel_parts * g.taps
    cdef double busy = min(tasks, job.threads), pixels = <double>g.batch * g.out_volume
    return (
        panel_speed(job.at.kernels, job.filters)
        * busy / job.threads * rows / (rows + 20) * pixels / (pixels + 12)
    )


cdef Job job_for(Engine engine, const Operands* at, const Geometry* g) except *:
    cdef Py_ssize_t size = at.kernels.itemsize, width = panel_width(at.kernels)
    cdef Job job
    job.at, job.tiles = at[0], input_tiles_for(g, PIXELS, False, 1)
    job.channels, job.filters = g.channels // at.groups, g.out_channels // at.groups
    job.work = <double>g.batch * g.out_volume * g.channels * g.taps * job.filters
    job.threads = engine.threads_for(job.work, PRODUCT_GRAIN)

    cdef Py_ssize_t panels = ceil_div(job.filters, width), tasks
    job.channel_parts = ceil_div(job.channels, ROWS // g.taps)
    job.filter_parts = ceil_div(panels, max(SUM_BYTES // (ROWS * width * size), 1))
    tasks = at.groups * job.channel_parts * job.filter_parts
    job.filter_parts *= balancing_parts(tasks, job.threads, panels // job.filter_parts)
    tasks = at.groups * job.channel_parts * job.filter_parts
    job.channel_parts *= balancing_parts(tasks, job.threads, job.channels // job.channel_parts)

    cdef Py_ssize_t channels = ceil_div(job.channels, job.channel_parts)
    cdef Py_ssize_t rows = channels * g.taps, pixels = job.tiles.pixels
    job.panel_sums, job.scratch_bytes = rows * width * size, 0
    job.tile = reserve(&job.scratch_bytes, channels * job.tiles.size * size)
    job.pixels = reserve(&job.scratch_bytes, pixels * sizeof(ptrdiff_t))
    job.terms = reserve(&job.scratch_bytes, rows * sizeof(ptrdiff_t))
    job.panel = reserve(&job.scratch_bytes, pixels * width * size)
    job.sums = reserve(&job.scratch_bytes, ceil_div(panels, job.filter_parts) * job.panel_sums)
    return job


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t width = panel_width(job.at.kernels), i, whole, group
    cdef Range channels, filters
    for i in range(tasks.start, tasks.start + tasks.size):
        whole = i // job.filter_parts
        group = whole // job.channel_parts
        channels = share(job.channels, job.channel_parts, whole % job.channel_parts)
        filters = aligned_share(job.filters, job.filter_parts, i % job.filter_parts, width)
        filters.start += group * job.filters
        sum_block(job, group, channels, filters, scratch)


cdef void sum_block(
    const Job* job, Py_ssize_t group, Range channels, Range filters, char* scratch
) noexcept nogil:
    cdef const InputTiles* b = &job.tiles
    cdef const Kernels* kernels = job.at.kernels
    cdef Py_ssize_t size = kernels.itemsize, width = panel_width(kernels), index, i
    cdef Range lanes, inputs = Range(group * job.channels + channels.start, channels.size)
    cdef Matrix dw = Matrix(NULL, job.channels * b.g.taps, NULL)
    cdef Patch patch
    cdef Panel p = blank_panel()
    p.a, p.b, p.count = scratch + job.tile, scratch + job.panel, channels.size * b.g.taps
    p.rows, p.terms = <ptrdiff_t*>(scratch + job.terms), <ptrdiff_t*>(scratch + job.pixels)
    list_terms(b, channels.size, <ptrdiff_t*>p.rows, False)
    for index in range(b.cuts.patches):
        patch = patch_at(&b.g, &b.cuts, index)
        list_pixels(b, &patch, <ptrdiff_t*>p.terms)
        if index == 0 or b.cuts.patches > b.cuts.images:  # the padding has moved
            clear_tiles(b, &job.at, channels.size, <char*>p.a)
        fill_tiles(b, &job.at, &patch, inputs, <char*>p.a)
        p.depth, p.b_block = patch.pixels, patch.pixels * BLOCK_LANES
        for i in range(ceil_div(filters.size, width)):
            lanes = elements_of(Range(i, 1), width, filters.size)
            lanes.start += filters.start
            place_outputs(job, &p, &patch, lanes)
            p.c = Matrix(scratch + job.sums + i * job.panel_sums, width, NULL)
            p.finish = adding(p.c.data if index % SUMMED_BLOCKS else NULL)
            kernels.panel(&p)
            if index + 1 == b.cuts.patches or (index + 1) % SUMMED_BLOCKS == 0:
                dw.data = job.at.w + (lanes.start * dw.stride + channels.start * b.g.taps) * size
                kernels.transpose(&dw, &p.c, p.count, lanes.size, index >= SUMMED_BLOCKS)


cdef void place_outputs(const Job* job, Panel* p, const Patch* patch, Range filters) noexcept nogil:
    """Fill the panel's b from dy."""
    cdef Py_ssize_t block_bytes = p.b_block * job.at.kernels.itemsize, i
    cdef Matrix block = Matrix(<char*>p.b, BLOCK_LANES, NULL)
    cdef Range lanes
    p.columns = filters.size
    for i in range(ceil_div(filters.size, BLOCK_LANES)):
        lanes = elements_of(Range(i, 1), BLOCK_LANES, filters.size)
        lanes.start += filters.start
        if lanes.size % job.at.kernels.lanes:
            memset(block.data, 0, block_bytes)
        move_outputs(&job.tiles.g, &job.at, patch, lanes, block, True)
        block.data += block_bytes
