"""Depthwise convolution. With one filter per channel there is no matrix to multiply.

Each channel takes one lane (see _bundles.pyx), so neither a stride nor a small image idles any.
"""

from cython cimport floating
from libc.string cimport memcpy, memset

from ..runtime._ranges cimport CACHE_LINE, Range, reserve
from ..simd._kernels cimport Panel
from ._boxes cimport is_compact, list_terms
from ._bundles cimport (
    Bundles, Region, bundle_at, bundles_for, enter, is_depthwise, load_box, load_weights,
    move_pixels, region_pixels, run,
)

cdef enum:
    SUMMED_PIXELS = 512  # that go into one sum, so that a filter gradient does not drift

cdef struct Job:
    Bundles bundles
    Py_ssize_t extra  # where the pass's own scratch memory starts


cdef bint suits(const Operands* at, const Geometry* g) noexcept:
    return is_depthwise(at, g) and is_compact(g, region_pixels(at, g))


cdef int forward(Engine engine, const Operands* at, const Geometry* g) except -1:
    cdef Job job = Job(bundles_for(at, g, region_pixels(at, g), 1), 0)
    job.extra = reserve(&job.bundles.scratch_bytes, CACHE_LINE)
    return run(engine, slide, &job.bundles, g.batch * job.bundles.count, g)


cdef void slide(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Operands* at = &job.bundles.at
    cdef Py_ssize_t size = at.kernels.itemsize, index, task, image
    cdef char* bias = <char*>memset(scratch + job.extra, 0, CACHE_LINE)
    cdef Region r
    cdef Range channels
    list_terms(&job.bundles.boxes, 1, <ptrdiff_t*>(scratch + job.bundles.taps), False)
    for index in range(job.bundles.regions):
        r = enter(&job.bundles, index, scratch)
        for task in range(tasks.start, tasks.start + tasks.size):
            image = task // job.bundles.count
            channels = bundle_at(&job.bundles, task % job.bundles.count)
            load_weights(&r, channels, NULL)
            if at.bias:
                memcpy(bias, at.bias + channels.start * size, channels.size * size)
                r.panel.bias = bias
            load_box(&r, image, channels)
            at.kernels.lanewise(&r.panel)
            move_pixels(&r, image, channels, False)


cdef int backward_filter(Engine engine, const Operands* at, const Geometry* g) except -1:
    """A task is one bundle of all the images, and has its totals in float64."""
    cdef Job job = Job(bundles_for(at, g, region_pixels(at, g), 1), 0)
    cdef Py_ssize_t totals = job.bundles.count * g.taps * at.kernels.lanes
    job.extra = reserve(&job.bundles.scratch_bytes, totals * sizeof(double))
    return run(engine, correlate, &job.bundles, job.bundles.count, g)


cdef void correlate(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    if job.bundles.at.kernels.itemsize == sizeof(float):
        correlate_into(<float*>job.bundles.at.w, job, tasks, scratch)
    else:
        correlate_into(<double*>job.bundles.at.w, job, tasks, scratch)


cdef void correlate_into(floating* dw, const Job* job, Range tasks, char* scratch) noexcept nogil:
    cdef const Bundles* bundles = &job.bundles
    cdef Py_ssize_t lanes = bundles.at.kernels.lanes, taps = bundles.boxes.g.taps
    cdef Py_ssize_t each = taps * lanes, index, image, i, c, tap
    cdef double* totals = <double*>(scratch + job.extra)
    cdef Range channels
    cdef Region r
    memset(totals, 0, tasks.size * each * sizeof(double))
    list_terms(&bundles.boxes, 1, <ptrdiff_t*>(scratch + bundles.taps), False)
    for index in range(bundles.regions):
        r = enter(bundles, index, scratch)
        for image in range(bundles.boxes.g.batch):
            for i in range(tasks.size):
                channels = bundle_at(bundles, tasks.start + i)
                load_box(&r, image, channels)
                move_pixels(&r, image, channels, True)
                add_products(&r, totals + i * each, <floating*>(scratch + bundles.weights))
    for i in range(tasks.size):
        channels = bundle_at(bundles, tasks.start + i)
        for c in range(channels.size):
            for tap in range(taps):
                dw[(channels.start + c) * taps + tap] = <floating>totals[i * each + tap * lanes + c]


cdef inline void add_products(const Region* r, double* totals, floating* sums) noexcept nogil:
    """This is the forward sum, with the pixels and the taps in each other's place."""
    cdef Py_ssize_t lanes = r.bundles.at.kernels.lanes, done = 0, i
    cdef Panel p = r.panel
    p.c, p.rows, p.count = <char*>sums, r.panel.terms, r.panel.depth
    while done < r.panel.count:
        p.b, p.terms = r.panel.c + done * lanes * sizeof(floating), r.panel.rows + done
        p.depth = min(r.panel.count - done, SUMMED_PIXELS)
        r.bundles.at.kernels.lanewise(&p)
        for i in range(p.count * lanes):
            totals[i] += sums[i]
        done += p.depth
