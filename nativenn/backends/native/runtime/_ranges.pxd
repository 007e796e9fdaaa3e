# Cutting work and memory into parts.

cdef enum:
    CACHE_LINE = 64
    LINE_ELEMENTS = 16  # a whole number of cache lines, in either float type

cdef struct Range:
    Py_ssize_t start, size


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t unit) noexcept nogil:
    return ceil_div(a, unit) * unit


cdef inline Py_ssize_t gcd(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a


cdef inline Range share(Py_ssize_t n, Py_ssize_t parts, Py_ssize_t i) noexcept nogil:
    """Part i of n things in nearly equal parts."""
    if parts == 1:
        return Range(0, n)
    cdef Py_ssize_t each = n // parts, extra = n % parts
    return Range(i * each + min(i, extra), each + (i < extra))


cdef inline Range elements_of(Range units, Py_ssize_t unit, Py_ssize_t n) noexcept nogil:
    """Those of n elements that lie in some units of `unit` elements."""
    cdef Py_ssize_t start = min(units.start * unit, n)
    return Range(start, min(units.size * unit, n - start))


cdef inline Range aligned_share(
    Py_ssize_t n, Py_ssize_t parts, Py_ssize_t i, Py_ssize_t unit
) noexcept nogil:
    """As `share`, with every part starting at a multiple of `unit`."""
    return elements_of(share(ceil_div(n, unit), parts, i), unit, n)


cdef inline Py_ssize_t balancing_parts(
    Py_ssize_t tasks, int threads, Py_ssize_t most
) noexcept nogil:
    """Into how many parts to cut each of a few tasks, for the threads to get equal shares."""
    return max(min(threads // gcd(tasks, threads), most), 1) if tasks < 12 * threads else 1


cdef inline Py_ssize_t even_step(Py_ssize_t n, Py_ssize_t most, Py_ssize_t unit) noexcept nogil:
    """A block size of about `most` or less, in whole units, that leaves no small last block."""
    if n <= most:
        return max(n, 1)
    return round_up(ceil_div(n, ceil_div(n, most)), unit)


cdef inline Range inside(
    Py_ssize_t start, Py_ssize_t step, Py_ssize_t count, Py_ssize_t size
) noexcept nogil:
    """Those i below `count` for which 0 <= start + i * step < size."""
    cdef Py_ssize_t first = ceil_div(-start, step) if start < 0 else 0
    if start + (count - 1) * step >= size:
        count = ceil_div(size - start, step) if start < size else 0
    return Range(first, count - first) if first < count else Range(0, 0)


cdef inline Py_ssize_t reserve(Py_ssize_t* total, Py_ssize_t size) noexcept nogil:
    """Add `size` bytes to a scratch area of `total` bytes, and return where they start."""
    cdef Py_ssize_t start = total[0]
    total[0] += round_up(size, CACHE_LINE)
    return start
