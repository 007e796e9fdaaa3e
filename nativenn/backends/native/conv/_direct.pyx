"""Convolution with one filter in each lane, which reads single elements of the input.

It reads them from an input tile (see _input_tiles.pyx), so the input is copied once, not once for
each tap. In exchange, the filters are transposed on their way in and the sums on their way out,
which repays itself where there are many pixels and each has many terms.
"""

from libc.string cimport memcpy, memset

from .._geometry cimport Patch, patch_at
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport Range, aligned_share, balancing_parts, ceil_div, even_step, reserve
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport THIN_TILE_ROWS, Kernels, Matrix, Panel
from ._input_tiles cimport (
    MAX_TAPS, InputTiles, clear_tiles, fill_tiles, input_tiles_for, is_compact, list_pixels,
    list_terms, move_outputs,
)
from ._panels cimport panel_speed, rows_at, select_panel

cdef enum:
    MIN_PIXELS = 128  # of a patch
    MAX_PIXELS = 1024
    DEPTH = 256  # terms in a block of channels, whose panel of filters stays in the L1 cache
    TILE_BYTES = 256 << 10  # this and the next share the L2 cache
    SUM_BYTES = 256 << 10

cdef struct Job:
    Operands at
    InputTiles tiles
    bint flipped
    Py_ssize_t channels, filters  # of one group
    Py_ssize_t parts  # a task is one patch, one group and one of these parts of its filters
    Py_ssize_t channel_step
    Py_ssize_t panel_sums  # the bytes of one panel's sums
    Py_ssize_t tile, pixels, terms, panel, bias, sums  # where each lies in scratch memory


cdef double speed(const Operands* at, const Geometry* g) noexcept:
    """Estimate the share of the arithmetic peak that `forward` reaches; 0 if it cannot run."""
    cdef double terms = g.channels // at.groups * g.taps
    cdef double pixels = min(g.batch * g.out_volume, MAX_PIXELS)
    if not (terms and 1 < g.taps <= MAX_TAPS and is_compact(g, MIN_PIXELS)):
        return 0
    cdef double peak = panel_speed(at.kernels, g.out_channels // at.groups)
    return peak * terms / (terms + 20) * pixels / (pixels + 12)


cdef int forward(Engine engine, const Operands* at, const Geometry* g, bint flipped) except -1:
    """With `flipped`, the filters are those of the convolution that `g` is the reverse of."""
    cdef Py_ssize_t size = at.kernels.itemsize, width = at.kernels.tile_columns
    cdef Py_ssize_t pixels = MAX_PIXELS, total = 0
    cdef Job job
    job.at, job.flipped = at[0], flipped
    job.channels, job.filters = g.channels // at.groups, g.out_channels // at.groups
    job.channel_step = even_step(job.channels, max(DEPTH // g.taps, 1), 1)
    while pixels > MIN_PIXELS and not (
        is_compact(g, pixels)
        and job.channel_step * input_tiles_for(g, pixels, False, 1).size * size <= TILE_BYTES
    ):
        pixels //= 2
    job.tiles = input_tiles_for(g, pixels, False, 1)

    cdef double work = <double>g.batch * g.out_volume * g.channels * g.taps * job.filters
    cdef int threads = engine.threads_for(work, PRODUCT_GRAIN)
    cdef Py_ssize_t panels = ceil_div(job.filters, width), depth = job.channel_step * g.taps
    cdef Py_ssize_t whole = job.tiles.cuts.patches * at.groups
    pixels = job.tiles.pixels + THIN_TILE_ROWS
    job.panel_sums = (patch_at(g, &job.tiles.cuts, 0).pixels + THIN_TILE_ROWS) * width * size
    job.parts = ceil_div(panels, max(SUM_BYTES // job.panel_sums, 1))
    job.parts *= balancing_parts(whole * job.parts, threads, panels // job.parts)

    job.tile = reserve(&total, job.channel_step * job.tiles.size * size)
    job.pixels = reserve(&total, pixels * sizeof(ptrdiff_t))
    job.terms = reserve(&total, (depth + THIN_TILE_ROWS) * sizeof(ptrdiff_t))
    job.panel = reserve(&total, depth * width * size)
    job.bias = reserve(&total, width * size)
    job.sums = reserve(&total, max(SUM_BYTES, pixels * width * size))
    parallel_for(run_tasks, &job, whole * job.parts, threads, scratch_for(threads, total), work)
    return 0


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t i, whole
    cdef Patch patch
    cdef Range filters
    list_terms(&job.tiles, job.channel_step, <ptrdiff_t*>(scratch + job.terms), job.flipped)
    for i in range(tasks.start, tasks.start + tasks.size):
        whole = i // job.parts
        patch = patch_at(&job.tiles.g, &job.tiles.cuts, whole // job.at.groups)
        filters = aligned_share(job.filters, job.parts, i % job.parts, job.at.kernels.tile_columns)
        sum_patch(job, &patch, whole % job.at.groups, filters, scratch)


cdef void sum_patch(
    const Job* job, const Patch* patch, Py_ssize_t group, Range filters, char* scratch
) noexcept nogil:
    cdef const Kernels* kernels = job.at.kernels
    cdef Py_ssize_t size = kernels.itemsize, width = kernels.tile_columns, done = 0, i
    cdef Range block, inputs, lanes
    cdef Panel p
    p.a, p.b, p.count = scratch + job.tile, scratch + job.panel, patch.pixels
    p.rows, p.terms = <ptrdiff_t*>(scratch + job.pixels), <ptrdiff_t*>(scratch + job.terms)
    list_pixels(&job.tiles, patch, <ptrdiff_t*>p.rows)
    clear_tiles(&job.tiles, &job.at, job.channel_step, <char*>p.a)
    while done < job.channels:
        block = Range(done, min(job.channel_step, job.channels - done))
        inputs = Range(group * job.channels + done, block.size)
        fill_tiles(&job.tiles, &job.at, patch, inputs, <char*>p.a)
        p.depth, p.add = block.size * job.tiles.g.taps, done > 0
        done += block.size
        for i in range(ceil_div(filters.size, width)):
            lanes = select_panel(&p, kernels, filters, i)
            p.c = scratch + job.sums + i * job.panel_sums
            pack_filters(job, &p, group, lanes, block)
            lanes.start += group * job.filters
            p.bias, p.relu = NULL, job.at.relu and done == job.channels
            if job.at.bias and done == job.channels:
                p.bias = <char*>memset(scratch + job.bias, 0, width * size)
                memcpy(<char*>p.bias, job.at.bias + lanes.start * size, lanes.size * size)
            kernels.panel(&p)
            if done == job.channels:
                move_outputs(&job.tiles.g, &job.at, patch, lanes, rows_at(p.c, &p, kernels), False)


cdef void pack_filters(
    const Job* job, const Panel* p, Py_ssize_t group, Range filters, Range channels
) noexcept nogil:
    cdef const Kernels* kernels = job.at.kernels
    cdef Py_ssize_t size = kernels.itemsize, taps = job.tiles.g.taps, c
    cdef Matrix target = rows_at(p.b, p, kernels), source
    cdef char* w = job.at.w + group * job.filters * job.channels * taps * size
    if not job.flipped:
        w += (filters.start * job.channels + channels.start) * taps * size
        source = Matrix(w, job.channels * taps, NULL)
        kernels.transpose(&target, &source, filters.size, p.depth, 0)
        return
    for c in range(channels.start, channels.start + channels.size):
        source = Matrix(w + (c * job.filters + filters.start) * taps * size, taps, NULL)
        kernels.transpose(&target, &source, filters.size, taps, 0)
        target.data += taps * target.stride * size
