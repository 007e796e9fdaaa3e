# Sharing out a filter gradient with channels last. A task sums one block of it over one *batch*,
# which is a share of the pixels. The first batch sums into the gradient, and each other into a
# copy, and those are added in order.

from ..runtime._engine cimport CHEAP_GRAIN
from ..runtime._ranges cimport (
    LINE_ELEMENTS, Range, aligned_share, balancing_parts, ceil_div, elements_of, reserve, share
)
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport BLOCK_LANES, Kernels, Matrix

cdef struct Shares:
    const Kernels* kernels
    char* dw
    Py_ssize_t groups, channels, filters, taps  # channels and filters are those of one group
    Py_ssize_t units, width  # what the pixels come in, and the filters
    Py_ssize_t batches, channel_parts, filter_parts
    char* copies
    Py_ssize_t copy_stride

cdef struct Share:
    char* dw  # at the group's first filter
    Py_ssize_t group
    Range units, channels, filters


cdef inline Py_ssize_t gradient_bytes(const Shares* s) noexcept:
    return s.groups * s.filters * s.channels * s.taps * s.kernels.itemsize


cdef inline void balance(Shares* s, int threads) noexcept:
    """Make more parts until the threads have equal work."""
    cdef Py_ssize_t tasks = s.groups * s.channel_parts * s.filter_parts
    s.filter_parts *= balancing_parts(
        tasks * s.batches, threads, ceil_div(s.filters, s.width) // s.filter_parts
    )
    tasks = s.groups * s.channel_parts * s.filter_parts
    s.channel_parts *= balancing_parts(
        tasks * s.batches, threads, s.channels // BLOCK_LANES // s.channel_parts
    )


cdef inline Share share_at(const Shares* s, Py_ssize_t task) noexcept nogil:
    cdef Share own
    own.filters = aligned_share(s.filters, s.filter_parts, task % s.filter_parts, s.width)
    task //= s.filter_parts
    own.channels = aligned_share(s.channels, s.channel_parts, task % s.channel_parts, unit_of(s))
    task //= s.channel_parts
    own.group, task = task % s.groups, task // s.groups
    own.units = share(s.units, s.batches, task)
    own.dw = s.copies + task * s.copy_stride if task else s.dw
    own.dw += own.group * s.filters * s.channels * s.taps * s.kernels.itemsize
    return own


cdef inline Py_ssize_t unit_of(const Shares* s) noexcept nogil:
    return BLOCK_LANES if s.channels >= BLOCK_LANES * s.channel_parts else 1


cdef inline Py_ssize_t most_channels(const Shares* s) noexcept nogil:
    return aligned_share(s.channels, s.channel_parts, 0, unit_of(s)).size


cdef inline void deliver(
    const Shares* s, const Share* own, Range filters, Range channels, const Matrix* sums, bint add
) noexcept nogil:
    """`sums` has a row for each of these channels and taps."""
    cdef Matrix dw = Matrix(own.dw, s.channels * s.taps, NULL)
    dw.data += (filters.start * dw.stride + channels.start * s.taps) * s.kernels.itemsize
    s.kernels.transpose(&dw, sums, channels.size * s.taps, filters.size, add)


cdef inline Scratch scratch_for_shares(Shares* s, int threads, Py_ssize_t own, Py_ssize_t shared):
    """Each thread gets `own` bytes. The `shared` bytes follow the last thread's part."""
    cdef Py_ssize_t copy = reserve(&own, gradient_bytes(s) if s.batches > 1 else 0)
    cdef Scratch scratch = scratch_for(threads + ceil_div(shared, own), own)
    s.copies, s.copy_stride = scratch.part(0) + copy, scratch.stride
    return scratch


cdef inline int run_shares(
    Body body, Shares* s, int threads, Scratch scratch, double work
) except -1:
    """Run `body`, which casts `s` to the larger struct whose first member it is."""
    cdef Py_ssize_t n = s.groups * s.filters * s.channels * s.taps
    cdef Py_ssize_t tasks = s.batches * s.groups * s.channel_parts * s.filter_parts
    parallel_for(body, s, tasks, threads, scratch, work)
    if s.batches == 1:
        return 0
    threads = min(threads, n * s.batches // (2 * CHEAP_GRAIN) + 1)
    return parallel_for(add_copies, s, ceil_div(n, LINE_ELEMENTS), threads)


cdef inline void add_copies(const void* context, Range lines, char* _) noexcept nogil:
    cdef const Shares* s = <Shares*>context
    cdef Range own = elements_of(lines, LINE_ELEMENTS, s.groups * s.filters * s.channels * s.taps)
    cdef Py_ssize_t at = own.start * s.kernels.itemsize, i
    for i in range(1, s.batches):
        s.kernels.add(s.dw + at, s.dw + at, s.copies + i * s.copy_stride + at, NULL, own.size)
