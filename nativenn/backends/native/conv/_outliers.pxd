# Which outputs Winograd's method may compute in the forward pass and the input gradient.
#
# The transforms mix all the pixels of a tile, and rely on what does not belong to a result to
# cancel. What is left is a rounding error of up to 100 units of the tile's *peak*, which is the sum
# over the channels of each one's largest value, times a weight. A result may err by 1e-4, or 1,678
# units, of the absolute terms of its own window. So each window must hold a sixteenth of the peak.
# That one rule covers outliers of any size and windows of zeros. The emptiest windows of a trained
# ResNet hold about a sixth.
#
# A window's terms are its values times weights, and some of those are small by chance. So a window
# needs its share from at least four channels. Channels that the filters all but ignore count less,
# and taps that they mask do not count.

from libc.math cimport fabsf, sqrt

from .._geometry cimport Geometry, Operands
from ..runtime._ranges cimport Range, ceil_div
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, Pixels, prefetch
from ._filters cimport Filters
from ._tiling cimport Corner, Tiling, input_pixels, output_bit

cdef enum:
    PEAK_SHARE = 16
    PEAK_SHARE_5X5 = 5  # these transforms round more, and the windows are larger
    LEAST_CHANNELS = 4
    SAMPLED_CHANNELS = 64  # for each of many threads. Each is a miss in the cache

cdef struct Weighting:  # how the values of a window count
    Range rows, columns  # of the taps that count
    const float* gains  # from 0 to 1, for each channel

cdef struct Sample:  # the first filters, since reading all would take as long as the pass
    const float* first  # the weight that meets the first channel of a window's first pixel
    Py_ssize_t filters, channels
    Py_ssize_t filter_step, channel_step, tap_step

cdef struct Measuring:
    Sample sample
    Py_ssize_t tap
    float* sums  # of the absolute weights that meet each channel at that tap


cdef inline Weighting weighting_of(
    const Filters* w, const Geometry* g, bint flipped, float* gains, int threads
) except *:
    """`gains` is room for a number for each channel."""
    cdef Sample sample = sample_of(w, g, flipped)
    cdef Weighting found = unmasked_taps(&sample, g)
    cdef Py_ssize_t row = found.rows.start + found.rows.size // 2, c
    cdef Py_ssize_t tap = row * g.w.kernel + found.columns.start + found.columns.size // 2
    cdef double squares = 0, typical
    cdef Measuring job = Measuring(sample, tap, gains)
    threads = min(threads, ceil_div(g.channels, SAMPLED_CHANNELS)) if threads > 2 else 1
    parallel_for(measure_channels, &job, g.channels, threads)
    for c in range(g.channels):
        squares += <double>gains[c] * gains[c]
    typical = sqrt(squares / g.channels)
    for c in range(g.channels):
        gains[c] = gains[c] / <float>typical if gains[c] < typical else 1
    found.gains = gains
    return found


cdef inline void measure_channels(const void* context, Range channels, char* _) noexcept nogil:
    cdef const Measuring* job = <Measuring*>context
    cdef const Sample* s = &job.sample
    cdef Py_ssize_t c
    for c in range(channels.start, channels.start + channels.size):
        prefetch(s.first + c * s.channel_step + job.tap * s.tap_step)
    for c in range(channels.start, channels.start + channels.size):
        job.sums[c] = absolute_sum(s, c, job.tap)


cdef inline Sample sample_of(const Filters* w, const Geometry* g, bint flipped) noexcept nogil:
    cdef const float* data = <float*>w.data
    cdef Py_ssize_t filters = min(g.out_channels, BLOCK_LANES), each = w.channels * w.taps
    if w.packed:
        return Sample(data, filters, g.channels, 1, w.taps * BLOCK_LANES, BLOCK_LANES)
    if flipped:
        return Sample(data + w.taps - 1, filters, g.channels, w.taps, each, -1)
    return Sample(data, filters, g.channels, each, w.taps, 1)


cdef inline float absolute_sum(const Sample* s, Py_ssize_t channel, Py_ssize_t tap) noexcept nogil:
    cdef const float* weights = s.first + channel * s.channel_step + tap * s.tap_step
    cdef float total = 0
    cdef Py_ssize_t k
    for k in range(s.filters):
        total += fabsf(weights[k * s.filter_step])
    return total


cdef inline Weighting unmasked_taps(const Sample* sample, const Geometry* g) noexcept nogil:
    """Find the largest rectangle of taps of which none is 0 throughout, or else take all."""
    cdef Weighting best = Weighting(Range(0, g.h.kernel), Range(0, g.w.kernel), NULL)
    cdef Py_ssize_t most = 0, row, column, width, height, c
    cdef Py_ssize_t runs[5][5]  # how many unmasked taps end at each tap, along its row
    for row in range(g.h.kernel):
        for column in range(g.w.kernel):
            runs[row][column] = 0
            for c in range(sample.channels):
                if absolute_sum(sample, c, row * g.w.kernel + column):
                    runs[row][column] = runs[row][column - 1] + 1 if column else 1
                    break
            width = g.w.kernel
            for height in range(1, row + 2):
                width = min(width, runs[row + 1 - height][column])
                if height * width > most:
                    most = height * width
                    best.rows = Range(row + 1 - height, height)
                    best.columns = Range(column + 1 - width, width)
    return best


cdef inline unsigned weak_windows(
    const Operands* at, const Tiling* tiling, const Weighting* weighting, Corner corner, double peak
) noexcept nogil:
    """Return the bits of those outputs of a tile whose windows hold too little of its peak."""
    cdef const Geometry* g = &tiling.g
    cdef double needed = peak / (PEAK_SHARE_5X5 if g.taps == 25 else PEAK_SHARE)
    cdef Py_ssize_t bottom = min(corner.top + tiling.down, g.h.out)
    cdef Py_ssize_t right = min(corner.left + tiling.across, g.w.out)
    # A few neighbouring windows have some pixels in common, and those are nearly always enough.
    cdef Py_ssize_t group = tiling.algorithm.kernel - 1, top = corner.top, left, i, j
    cdef Range rows, columns
    cdef unsigned weak = 0
    while top < bottom:
        rows, left = Range(top, min(group, bottom - top)), corner.left
        while left < right:
            columns = Range(left, min(group, right - left))
            if not all_hold(at, g, weighting, corner.image, rows, columns, needed):
                for i in range(top, top + rows.size):
                    for j in range(left, left + columns.size):
                        if not all_hold(
                            at, g, weighting, corner.image, Range(i, 1), Range(j, 1), needed
                        ):
                            weak |= output_bit(tiling, i - corner.top, j - corner.left)
            left += group
        top += group
    return weak


cdef inline bint all_hold(
    const Operands* at, const Geometry* g, const Weighting* weighting, Py_ssize_t image,
    Range rows, Range columns, double needed,
) noexcept nogil:
    """Whether the pixels that lie in the windows of all these outputs hold so much."""
    cdef Pixels shared = input_pixels(
        at.x, g, image, in_all(rows, weighting.rows), in_all(columns, weighting.columns)
    )
    return at.kernels.capped_sum(&shared, weighting.gains, needed / LEAST_CHANNELS) >= needed


cdef inline Range in_all(Range outputs, Range taps) noexcept nogil:
    """The padded inputs along one axis that all these outputs read through these taps."""
    return Range(outputs.start + outputs.size - 1 + taps.start, taps.size - outputs.size + 1)
