"""Depthwise convolution of images. With one filter per channel there is no matrix to multiply, so
the window slides over a padded copy of one plane at a time, with one output in each lane.
"""

from cython.parallel cimport prange
from libc.string cimport memset

from ._engine cimport PRODUCT_GRAIN, Scratch, borrow
from ._geometry cimport reach, reversed_geometry
from ._kernels cimport MAX_WINDOW_TAPS, Kernels, Spacing, Window
from ._ranges cimport Range, inside, round_up, share

cdef enum:
    MAX_PLANE = 1 << 18
    SUMMED_SIZE = 4096  # products of one tap that are summed before they move to float64

cdef struct Job:
    const Kernels* kernels
    Geometry g
    Py_ssize_t pitch, plane_bytes
    Range down, across  # the part of the padded copy that the input fills
    ptrdiff_t offsets[MAX_WINDOW_TAPS]
    int threads


cdef bint suits(const Geometry* g, Py_ssize_t groups) noexcept:
    cdef double height = g.h.size + g.h.before + g.h.after + (g.h.kernel - 1) * g.h.dilation
    cdef double width = g.w.size + g.w.before + g.w.after + (g.w.kernel - 1) * g.w.dilation
    return (
        1 < groups == g.channels == g.out_channels
        and g.d.size + g.d.before + g.d.after == 1
        and g.taps <= MAX_WINDOW_TAPS
        and width <= SUMMED_SIZE
        and height * width <= MAX_PLANE
    )


cdef int set_up(Job* job, Engine engine, const Geometry* g, size_t size, bint flipped) except -1:
    cdef Py_ssize_t height = reach(&g.h, g.h.out), width = reach(&g.w, g.w.out), tap, ky, kx
    job.kernels, job.g, job.pitch = engine.kernels(size), g[0], round_up(width, 8)
    job.plane_bytes = height * job.pitch * size
    for tap in range(g.taps):
        ky, kx = tap // g.w.kernel * g.h.dilation, tap % g.w.kernel * g.w.dilation
        job.offsets[g.taps - 1 - tap if flipped else tap] = ky * job.pitch + kx
    job.down = inside(-g.h.before, 1, height, g.h.size)
    job.across = inside(-g.w.before, 1, width, g.w.size)
    cdef double work = 4.0 * g.batch * g.channels * g.out_volume * g.taps
    job.threads = engine.threads_for(work, PRODUCT_GRAIN)
    return 0


cdef inline Spacing windows_of(
    const Job* job, floating* y, floating* x, Py_ssize_t plane, char* padded
) noexcept nogil:
    """Copy a plane of x into the middle of `padded`, and pair each output with its window."""
    cdef const Geometry* g = &job.g
    cdef Range down = job.down, across = job.across
    cdef Spacing s = Spacing(NULL, NULL, job.pitch, g.w.size, 1, down.size, across.size)
    if down.size and across.size:
        x += plane * g.volume + (down.start - g.h.before) * g.w.size + across.start - g.w.before
        s.dense = <char*>(<floating*>padded + down.start * job.pitch + across.start)
        s.spaced = <char*>x
        job.kernels.gather(&s)
    y += plane * g.out_volume
    return Spacing(<char*>y, padded, g.w.out, g.h.stride * job.pitch, g.w.stride, g.h.out, g.w.out)


cdef int forward(
    Engine engine, Geometry* g, floating* y, floating* x, floating* w, floating* bias, bint relu
) except -1:
    cdef Job job
    set_up(&job, engine, g, sizeof(floating), False)
    return slide(&job, y, x, w, bias, relu)


cdef int backward_input(
    Engine engine, Geometry* g, floating* dx, floating* dy, floating* w
) except -1:
    cdef Geometry back = reversed_geometry(g)
    cdef Job job
    set_up(&job, engine, &back, sizeof(floating), True)
    return slide(&job, dx, dy, w, <floating*>NULL, False)


cdef int slide(
    const Job* job, floating* y, floating* x, floating* w, floating* bias, bint relu
) except -1:
    cdef Scratch scratch = borrow(job.threads, job.plane_bytes)
    cdef Window window = Window(&job.offsets[0], job.g.taps)
    cdef const Window* taps = &window
    cdef Py_ssize_t worker, plane, c
    cdef Range planes
    cdef Spacing s
    for worker in prange(job.threads, nogil=True, schedule="static", num_threads=job.threads):
        memset(scratch.part(worker), 0, job.plane_bytes)
        planes = share(job.g.batch * job.g.channels, job.threads, worker)
        for plane in range(planes.start, planes.start + planes.size):
            s, c = windows_of(job, y, x, plane, scratch.part(worker)), plane % job.g.channels
            job.kernels.window_weigh(&s, taps, w + c * taps.count, bias[c] if bias else 0, relu)
    return 0


cdef int backward_filter(
    Engine engine, Geometry* g, floating* dw, floating* x, floating* dy
) except -1:
    cdef Job job
    set_up(&job, engine, g, sizeof(floating), False)
    cdef Scratch scratch = borrow(job.threads, job.plane_bytes)
    cdef Py_ssize_t worker
    for worker in prange(job.threads, nogil=True, schedule="static", num_threads=job.threads):
        correlate(&job, dw, x, dy, share(g.channels, job.threads, worker), scratch.part(worker))
    return 0


cdef void correlate(
    const Job* job, floating* dw, floating* x, floating* dy, Range channels, char* padded
) noexcept nogil:
    cdef const Geometry* g = &job.g
    cdef Window window = Window(&job.offsets[0], g.taps)
    cdef double totals[MAX_WINDOW_TAPS]
    cdef Py_ssize_t band = SUMMED_SIZE // g.w.out, c, image, left, tap
    cdef Spacing s
    memset(padded, 0, job.plane_bytes)
    for c in range(channels.start, channels.start + channels.size):
        memset(totals, 0, g.taps * sizeof(double))
        for image in range(g.batch):
            s, left = windows_of(job, dy, x, image * g.channels + c, padded), g.h.out
            while left:
                s.rows = min(left, band)
                job.kernels.window_correlate(&s, &window, totals)
                s.dense += s.rows * s.dense_stride * sizeof(floating)
                s.spaced += s.rows * s.spaced_stride * sizeof(floating)
                left -= s.rows
        for tap in range(g.taps):
            dw[c * g.taps + tap] = <floating>totals[tap]
