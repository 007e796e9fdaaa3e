# Whether Winograd's method may take a filter gradient.
#
# Every tile adds to every result, and its rounding error follows its largest x times its largest
# dy, whichever taps pair those. So a survey of x and dy comes first, and asks two things:
#
# - Are those errors small beside what each tap is sure to sum? That is, for each pair of pixels
#   that are not all zero, the tile's weakest pixel of x times its weakest of dy. A pixel is as
#   strong as its largest channel.
# - Does a channel whose values are mostly even have a few that outweigh all the others? A channel
#   of a larger scale would hide those from the first test.
#
# The survey goes through *bands*, which are some rows of tiles of one image.

from libc.math cimport INFINITY, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memset

from .._geometry cimport Geometry, Operands
from ..runtime._ranges cimport (
    CACHE_LINE, Range, ceil_div, elements_of, inside, reserve, round_up, share
)
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport BLOCK_LANES, SURVEYED_PIXELS, Tallies
from ._tiling cimport ITEM, MAX_SPAN, Tiling, count_bits

cdef enum:
    MAX_TAPS = 25
    BAND_ROWS = 8  # the fewest rows of tiles in a band
    BAND_TILES = 64  # a band of a narrow image has more rows, up to so many tiles

cdef enum Verdict:
    EVEN  # Winograd's method may run
    UNEVEN  # the values are finite, but need the direct sum
    EXTREME  # there is NaN or an infinity, or a transform may overflow

cdef struct Findings:  # of some bands, at the start of their part of the scratch memory
    double errors, squared_errors  # the sums of each tile's largest x times its largest dy
    double sizes  # the sum of all absolute values
    double tap_sums[MAX_TAPS]  # what each tap is sure to sum
    double common_sum  # what every tap is sure to sum besides
    Py_ssize_t groups[2]  # of pixels that were tallied, in x and in dy

cdef struct Images:  # x or dy
    const char* data
    Py_ssize_t height, width, channels
    Py_ssize_t top, left  # the padding before the first row and column
    Py_ssize_t down, across  # the pixels of a tile
    Py_ssize_t tallies, peaks  # where each lies in a part of the scratch memory

cdef struct Survey:
    const Operands* at
    const Tiling* tiling
    Images images[2]
    Py_ssize_t band_rows, bands  # the rows of tiles in a band, and the bands in an image
    Py_ssize_t parts, stride  # each part of the bands has scratch memory of its own
    char* scratch

cdef struct Strength:  # of the pixels of one tile
    double weakest, strongest  # of those that are not all zero
    uint64_t nonzero  # a bit for each of those, with a byte for each row
    bint full  # whether that is every pixel


cdef inline Verdict survey_values(const Operands* at, const Tiling* tiling, int threads) except *:
    cdef const Geometry* g = &tiling.g
    cdef Py_ssize_t total = round_up(sizeof(Findings), CACHE_LINE), pixels, i
    cdef Survey survey
    cdef Images* images
    survey.at, survey.tiling = at, tiling
    survey.band_rows = min(max(BAND_TILES // tiling.columns, BAND_ROWS), tiling.rows)
    survey.bands = ceil_div(tiling.rows, survey.band_rows)
    survey.parts = threads = min(threads, g.batch * survey.bands)
    survey.images[0] = Images(
        at.x, g.h.size, g.w.size, g.channels, g.h.before, g.w.before,
        tiling.down + g.h.kernel - 1, tiling.across + g.w.kernel - 1, 0, 0,
    )
    survey.images[1] = Images(
        at.y, g.h.out, g.w.out, g.out_channels, 0, 0, tiling.down, tiling.across, 0, 0
    )
    for i in range(2):
        survey.images[i].tallies = reserve(&total, 3 * tally_bytes(&survey.images[i]))
    for i in range(2):
        images = &survey.images[i]
        pixels = ((survey.band_rows - 1) * tiling.down + images.down) * images.width
        images.peaks = reserve(&total, (pixels + SURVEYED_PIXELS) * ITEM)
    cdef Scratch scratch = scratch_for(threads, total)
    survey.scratch, survey.stride = scratch.part(0), scratch.stride
    parallel_for(survey_parts, &survey, threads, threads)
    cdef Findings found = all_findings(&survey)
    if not (found.sizes < 1e30 and found.errors < 1e30):
        return EXTREME
    if errs_too_much(&found, g.taps) or has_outlier(&survey, 0) or has_outlier(&survey, 1):
        return UNEVEN
    return EVEN


cdef inline Findings* findings_of(const Survey* survey, Py_ssize_t part) noexcept nogil:
    return <Findings*>(survey.scratch + part * survey.stride)


cdef inline Py_ssize_t tally_bytes(const Images* images) noexcept nogil:
    return round_up(images.channels, BLOCK_LANES) * ITEM


cdef inline Tallies tallies_of(Findings* found, const Images* images) noexcept nogil:
    cdef char* start = <char*>found + images.tallies
    return Tallies(start, start + tally_bytes(images), start + 2 * tally_bytes(images))


cdef inline Findings all_findings(const Survey* survey) noexcept nogil:
    cdef Findings total = findings_of(survey, 0)[0]
    cdef const Findings* found
    cdef Py_ssize_t part, tap
    for part in range(1, survey.parts):
        found = findings_of(survey, part)
        total.errors += found.errors
        total.squared_errors += found.squared_errors
        total.sizes += found.sizes
        total.common_sum += found.common_sum
        for tap in range(MAX_TAPS):
            total.tap_sums[tap] += found.tap_sums[tap]
    return total


cdef inline bint errs_too_much(const Findings* found, Py_ssize_t taps) noexcept nogil:
    cdef double least = INFINITY
    cdef Py_ssize_t tap
    for tap in range(taps):
        least = min(least, found.tap_sums[tap] + found.common_sum)
    # An outlier costs up to 27 rounding units, and 110 with 5x5 filters, of the 1,678 allowed. The
    # rest is for channels that are weaker than their pixel. The tiles' errors add up as at random,
    # unless the tiles repeat.
    cdef double limit = 0.5 if taps == MAX_TAPS else 2
    return sqrt(found.squared_errors) > limit * least or found.errors > 16 * least


cdef inline bint has_outlier(const Survey* survey, int tensor) noexcept nogil:
    cdef const Images* images = &survey.images[tensor]
    cdef Py_ssize_t groups = 0, c, part
    cdef double top, even_count, even_sum
    # Batch norm spreads a little of each gradient over a channel that ReLU has left nearly empty.
    # So in dy, a few values that outweigh the others are common.
    cdef double limit = 300 if tensor else 6
    cdef Tallies own
    for part in range(survey.parts):
        groups += findings_of(survey, part).groups[tensor]
    for c in range(images.channels):
        top = even_count = even_sum = 0
        for part in range(survey.parts):
            own = tallies_of(findings_of(survey, part), images)
            top = max(top, (<float*>own.tops)[c])
            even_count += (<float*>own.even_counts)[c]
            even_sum += (<float*>own.even_sums)[c]
        if 2 * even_count >= groups and top > limit * even_sum:
            return True
    return False


cdef inline void survey_parts(const void* context, Range parts, char* unused) noexcept nogil:
    cdef const Survey* survey = <Survey*>context
    cdef Py_ssize_t part, i
    cdef Range bands, rows
    for part in range(parts.start, parts.start + parts.size):
        memset(findings_of(survey, part), 0, survey.images[0].peaks)
        bands = share(survey.tiling.g.batch * survey.bands, survey.parts, part)
        for i in range(bands.start, bands.start + bands.size):
            rows = elements_of(Range(i % survey.bands, 1), survey.band_rows, survey.tiling.rows)
            survey_band(survey, i // survey.bands, rows, findings_of(survey, part))


cdef inline void survey_band(
    const Survey* survey, Py_ssize_t image, Range rows, Findings* found
) noexcept nogil:
    cdef const Tiling* tiling = survey.tiling
    cdef Py_ssize_t top = rows.start * tiling.down, pixels, row, column, i
    cdef Py_ssize_t first[2]  # the first row of the band, in x and in dy
    cdef Strength strengths[2]
    cdef const Images* t
    cdef const char* data
    cdef Tallies tallies
    cdef Range own
    for i in range(2):
        t = &survey.images[i]
        own = inside(top - t.top, 1, (rows.size - 1) * tiling.down + t.down, t.height)
        first[i], pixels = top - t.top + own.start, own.size * t.width
        if not pixels:  # The band reads only padding.
            continue
        tallies = tallies_of(found, t)
        found.groups[i] += ceil_div(pixels, SURVEYED_PIXELS)
        data = t.data + (image * t.height + first[i]) * t.width * t.channels * ITEM
        found.sizes += survey.at.kernels.survey(
            <char*>found + t.peaks, &tallies, data, pixels, t.channels
        )
    for row in range(rows.start, rows.start + rows.size):
        for column in range(tiling.columns):
            for i in range(2):
                t = &survey.images[i]
                strengths[i] = strength_of(
                    t, <float*>(<char*>found + t.peaks), first[i], row * tiling.down - t.top,
                    column * tiling.across - t.left,
                )
            if strengths[0].nonzero and strengths[1].nonzero:
                add_tile(&tiling.g, &strengths[0], &strengths[1], found)


cdef inline Strength strength_of(
    const Images* t, const float* peaks, Py_ssize_t first, Py_ssize_t top, Py_ssize_t left
) noexcept nogil:
    """Measure the tile whose corner is at `top` and `left`. `peaks` start in row `first`."""
    cdef Py_ssize_t start = max(-left, 0), end = min(t.across, t.width - left), i, j
    cdef float weakest = INFINITY, strongest = 0, low, high
    cdef const float* row
    cdef uint64_t nonzero = 0, bits
    cdef Py_ssize_t full_rows = 0
    for i in range(max(-top, 0), min(t.down, t.height - top) if start < end else 0):
        row = peaks + (top + i - first) * t.width + left + start
        low = high = row[0]
        for j in range(1, end - start):
            low, high = min(low, row[j]), max(high, row[j])
        bits = (1 << end) - (1 << start)
        if low == 0:
            low = INFINITY
            for j in range(end - start):
                if row[j] == 0:
                    bits ^= 1 << (start + j)
                else:
                    low = min(low, row[j])
        full_rows += bits + 1 == <uint64_t>1 << t.across
        nonzero |= bits << (i * MAX_SPAN)
        weakest, strongest = min(weakest, low), max(strongest, high)
    return Strength(weakest, strongest, nonzero, full_rows == t.down)


cdef inline void add_tile(
    const Geometry* g, const Strength* x, const Strength* dy, Findings* found
) noexcept nogil:
    cdef double error = x.strongest * dy.strongest, term = x.weakest * dy.weakest
    cdef Py_ssize_t pairs, i, j
    found.errors += error
    found.squared_errors += error * error
    if x.full:
        found.common_sum += count_bits(dy.nonzero) * term
        return
    for i in range(g.h.kernel):
        for j in range(g.w.kernel):
            pairs = count_bits(x.nonzero >> (i * MAX_SPAN + j) & dy.nonzero)
            found.tap_sums[i * g.w.kernel + j] += pairs * term
