"""Convolution with one filter in each lane, which reads single elements of the input.

It reads them from an input tile (see _input_tiles.pyx), so the input is copied once, not once for
each tap. In exchange, the filters are transposed on their way in and the sums on their way out,
which repays itself where there are many pixels and each has many terms.
"""

from .._geometry cimport Patch, patch_at
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport (
    Range, aligned_share, balancing_parts, ceil_div, elements_of, even_step, reserve
)
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Kernels, Matrix, Panel
from ._filters cimport Filters, filters_of, place_filters, place_transposed
from ._input_tiles cimport (
    MAX_TAPS, InputTiles, clear_tiles, fill_tiles, input_tiles_for, is_compact, list_pixels,
    list_terms, move_outputs,
)
from ._panels cimport blank_panel, finish_part, panel_speed, panel_width

cdef enum:
    MIN_PIXELS = 128  # of a patch
    MAX_PIXELS = 1024
    DEPTH = 256  # terms in a block of channels, whose panel of filters stays in the L1 cache
    TILE_BYTES = 256 << 10  # the input tiles and the sums share the L2 cache
    SUM_BYTES = 256 << 10

cdef struct Job:
    Operands at
    InputTiles tiles
    Filters w
    bint flipped
    Py_ssize_t channels, filters  # of one group
    Py_ssize_t parts  # a task is one patch, one group and one of these parts of its filters
    Py_ssize_t channel_step
    Py_ssize_t panel_sums  # the bytes of one panel's sums
    Py_ssize_t tile, pixels, terms, panel, sums  # where each lies in scratch memory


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
    cdef Py_ssize_t size = at.kernels.itemsize, width = panel_width(at.kernels)
    cdef Py_ssize_t pixels = MAX_PIXELS, total = 0
    cdef Job job
    job.at, job.flipped = at[0], flipped
    job.channels, job.filters = g.channels // at.groups, g.out_channels // at.groups
    job.w = filters_of(at, job.filters if flipped else job.channels, g.taps)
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
    pixels = job.tiles.pixels
    job.panel_sums = patch_at(g, &job.tiles.cuts, 0).pixels * width * size
    job.parts = ceil_div(panels, max(SUM_BYTES // job.panel_sums, 1))
    job.parts *= balancing_parts(whole * job.parts, threads, panels // job.parts)

    job.tile = reserve(&total, job.channel_step * job.tiles.size * size)
    job.pixels = reserve(&total, pixels * sizeof(ptrdiff_t))
    job.terms = reserve(&total, depth * sizeof(ptrdiff_t))
    job.panel = reserve(&total, depth * width * size)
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
        filters = aligned_share(job.filters, job.parts, i % job.parts, panel_width(job.at.kernels))
        sum_patch(job, &patch, whole % job.at.groups, filters, scratch)


cdef void sum_patch(
    const Job* job, const Patch* patch, Py_ssize_t group, Range filters, char* scratch
) noexcept nogil:
    cdef const Kernels* kernels = job.at.kernels
    cdef Py_ssize_t size = kernels.itemsize, width = panel_width(kernels), done = 0, i
    cdef Range block, inputs, lanes
    cdef Panel p = blank_panel()
    p.a, p.count = scratch + job.tile, patch.pixels
    p.rows, p.terms = <ptrdiff_t*>(scratch + job.pixels), <ptrdiff_t*>(scratch + job.terms)
    list_pixels(&job.tiles, patch, <ptrdiff_t*>p.rows)
    clear_tiles(&job.tiles, &job.at, job.channel_step, <char*>p.a)
    while done < job.channels:
        block = Range(done, min(job.channel_step, job.channels - done))
        inputs = Range(group * job.channels + done, block.size)
        fill_tiles(&job.tiles, &job.at, patch, inputs, <char*>p.a)
        p.depth = block.size * job.tiles.g.taps
        done += block.size
        for i in range(ceil_div(filters.size, width)):
            lanes = elements_of(Range(i, 1), width, filters.size)
            lanes.start += filters.start
            if job.flipped:
                place_transposed(&p, &job.w, lanes, inputs, NULL, scratch + job.panel)
            lanes.start += group * job.filters
            if not job.flipped:
                place_filters(&p, &job.w, lanes, block, scratch + job.panel)
            p.c = Matrix(scratch + job.sums + i * job.panel_sums, width, NULL)
            p.finish = finish_part(
                &job.at.finish, p.c.data, 0, lanes.start * size, not block.start,
                done == job.channels,
            )
            kernels.panel(&p)
            if done == job.channels:
                move_outputs(&job.tiles.g, &job.at, patch, lanes, p.c, False)
