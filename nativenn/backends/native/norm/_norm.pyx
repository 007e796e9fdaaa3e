"""Batch normalisation. The mean is subtracted before anything else, so a large one does no harm.

Where channels are last, or their planes are small, the tensor is a matrix with a sample in each
row, and threads share out the rows. Otherwise a task takes one channel through all its passes.
"""

cimport numpy as np
from cython cimport floating
from libc.math cimport INFINITY, isfinite, sqrt
from libc.string cimport memcpy, memset

from .._arrays cimport bulk_of, data_of, for_type, layout_of, size_of
from .._sums cimport ROW_BLOCK, Layout, sum_channels
from ..runtime._engine cimport CHEAP_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, round_up, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport Body, parallel_for
from ..simd._kernels cimport Batch, Kernels

cdef enum:
    SMALL_PLANE = 64
    ENOUGH_ROWS = 16  # to repay giving each column of a small plane its channel's numbers

cdef enum:  # the vectors in scratch memory. Each task has its own copy of the first four
    SUMS, PRODUCTS, RECENT_SUMS, RECENT_PRODUCTS, CENTRES, MEAN, SCALE, SHIFT, SLOPE, VECTORS

cdef struct Job:  # the tensors that a pass lacks are NULL
    const Kernels* kernels
    Layout layout
    Batch batch
    void* out
    void* mean
    void* var
    void* weight
    void* dweight
    void* dbias
    double eps
    bint training, by_rows
    int threads
    double* vectors
    Py_ssize_t length  # of each vector

np.import_array()


def moments(Engine engine not None, np.ndarray mean, np.ndarray var, np.ndarray x):
    cdef Job job
    _memory = prepare(&job, engine, x, 1)
    job.mean, job.var = data_of(mean), data_of(var)
    if not job.by_rows:
        body = for_type(x, <Body>channel_moments[float], <Body>channel_moments[double])
        parallel_for(body, &job, job.layout.channels, job.threads)
    elif job.kernels.itemsize == sizeof(float):
        single_moments(&job, <float*>job.mean, <float*>job.var, <float*>job.batch.x)
    else:
        double_moments(&job, <double*>job.mean, <double*>job.var)


def normalise(
    Engine engine not None,
    np.ndarray out,
    np.ndarray x,
    np.ndarray mean,
    np.ndarray var,
    np.ndarray weight,
    np.ndarray bias,
    double eps,
    int axis=1,
    np.ndarray residual=None,
    tuple clip=(-INFINITY, INFINITY),
):
    """Only channels on the last axis may have a residual or a clip."""
    if size_of(out) == 0:
        return
    cdef Job job
    _memory = prepare(&job, engine, x, axis)
    job.out, job.batch.residual = data_of(out), data_of(residual)
    job.batch.low, job.batch.high = clip
    cdef Py_ssize_t n = job.layout.channels
    cdef void* scales = vector(&job, SCALE)
    if job.kernels.itemsize == sizeof(float):
        find_scales(<float*>scales, <float*>weight.data, <float*>var.data, eps, n)
    else:
        find_scales(<double*>scales, <double*>weight.data, <double*>var.data, eps, n)
    job.batch.mean = per_column(&job, MEAN, mean.data)
    job.batch.scale = per_column(&job, SCALE, scales)
    job.batch.shift = per_column(&job, SHIFT, bias.data)
    if job.by_rows:
        parallel_for(normalise_rows, &job, job.layout.outer, job.threads)
    else:
        body = for_type(x, <Body>normalise_planes[float], <Body>normalise_planes[double])
        parallel_for(body, &job, job.layout.outer * n, job.threads)


def backward(
    Engine engine not None,
    np.ndarray dx,
    np.ndarray dweight,
    np.ndarray dbias,
    np.ndarray dy,
    np.ndarray x,
    np.ndarray mean,
    np.ndarray var,
    np.ndarray weight,
    double eps,
    bint training,
    int axis=1,
    np.ndarray y=None,
    tuple clip=(-INFINITY, INFINITY),
):
    """Only channels on the last axis may have a y and its clip."""
    cdef Job job
    _memory = prepare(&job, engine, x, axis)
    job.out, job.dweight, job.dbias = data_of(dx), data_of(dweight), data_of(dbias)
    job.batch.dy, job.batch.y, job.weight = data_of(dy), data_of(y), data_of(weight)
    job.mean, job.var, job.eps, job.training = data_of(mean), data_of(var), eps, training
    job.batch.low, job.batch.high = clip
    if not job.by_rows:
        body = for_type(x, <Body>channel_gradients[float], <Body>channel_gradients[double])
        parallel_for(body, &job, job.layout.channels, job.threads)
    elif job.kernels.itemsize == sizeof(float):
        row_gradients(&job, <float*>job.mean)
    else:
        row_gradients(&job, <double*>job.mean)


cdef Scratch prepare(Job* job, Engine engine, np.ndarray x, int axis):
    """Start a job, and return its scratch memory, which the caller must keep alive."""
    cdef Layout layout = layout_of(x, axis)
    memset(job, 0, sizeof(Job))
    job.kernels, job.layout = engine.kernels(np.PyArray_TYPE(x)), layout
    job.threads = engine.threads_for(bulk_of(x), CHEAP_GRAIN)
    job.by_rows = size_of(x) and layout.inner < SMALL_PLANE
    job.by_rows = job.by_rows and layout.outer >= min(layout.inner, ENOUGH_ROWS)
    if job.by_rows:
        job.threads = min(job.threads, layout.outer)
    job.batch.x = data_of(x)
    job.batch.columns = layout.channels * (layout.inner if job.by_rows else 1)
    job.length = round_up(job.batch.columns, LINE_ELEMENTS)
    cdef Py_ssize_t count = VECTORS + (job.threads - 1) * CENTRES * job.by_rows
    cdef Scratch scratch = scratch_for(1, count * job.length * sizeof(double))
    job.vectors = <double*>scratch.part(0)
    return scratch


cdef inline double* vector(const Job* job, int which, Py_ssize_t part=0) noexcept nogil:
    if part:
        which += VECTORS + (part - 1) * CENTRES
    return job.vectors + which * job.length


cdef void find_scales(
    floating* scales, floating* weight, floating* var, double eps, Py_ssize_t n
) noexcept:
    cdef Py_ssize_t c
    for c in range(n):
        scales[c] = <floating>(weight[c] / sqrt(var[c] + eps))


cdef inline void find_factors(
    const Job* job, Py_ssize_t c, double total, double product,
    floating* scale, floating* shift, floating* slope,
) noexcept nogil:
    """Turn a channel's sums of dy and of dy * (x - mean) into the factors of `batch_grad`."""
    cdef double count = job.layout.outer * job.layout.inner
    cdef double inverse = 1 / sqrt((<floating*>job.var)[c] + job.eps)
    (<floating*>job.dbias)[c] = <floating>total
    (<floating*>job.dweight)[c] = <floating>(product * inverse if count else 0)
    scale[0], shift[0] = <floating>((<floating*>job.weight)[c] * inverse), <floating>(total / count)
    slope[0] = <floating>(product * inverse * inverse / count)


# By rows

cdef char* per_column(const Job* job, int which, const void* per_channel) noexcept:
    """Return an entry for each column: those given, or their copies in the vector `which`."""
    if job.batch.columns == job.layout.channels:
        return <char*>per_channel
    if job.kernels.itemsize == sizeof(float):
        repeat(<float*>vector(job, which), <float*>per_channel, job.layout)
    else:
        repeat(vector(job, which), <double*>per_channel, job.layout)
    return <char*>vector(job, which)


cdef void repeat(floating* out, const floating* entries, Layout layout) noexcept:
    """Repeat each channel's entry for all of its plane. `out` may be `entries`."""
    cdef Py_ssize_t c, i
    cdef floating entry
    for c in reversed(range(layout.channels)):
        entry = entries[c]
        for i in range(c * layout.inner, (c + 1) * layout.inner):
            out[i] = entry


cdef int sum_rows(const Job* job) except -1:
    """Given each channel's entry of CENTRES, which this uses up, find its SUMS and PRODUCTS."""
    cdef Py_ssize_t n = job.batch.columns, inner = job.layout.inner, part, c, i
    cdef double* centres = vector(job, CENTRES)
    cdef double* sums = vector(job, SUMS)
    cdef double* products = vector(job, PRODUCTS)
    cdef double total, product
    if inner > 1:
        repeat(centres, centres, job.layout)
    memset(centres + n, 0, (job.length - n) * sizeof(double))
    parallel_for(sum_parts, job, job.threads, job.threads)
    for part in range(1, job.threads):
        add_sums(job, sums, vector(job, SUMS, part))
    for c in range(job.layout.channels if inner > 1 else 0):
        total = product = 0
        for i in range(c * inner, (c + 1) * inner):
            total, product = total + sums[i], product + products[i]
        sums[c], products[c] = total, product
    return 0


cdef void sum_parts(const void* context, Range parts, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t part, first, end
    cdef double* sums
    cdef Range rows
    for part in range(parts.start, parts.start + parts.size):
        rows = share(job.layout.outer, job.threads, part)
        first, end = rows.start, rows.start + rows.size
        while first < end:
            sums = vector(job, SUMS if first == rows.start else RECENT_SUMS, part)
            memset(sums, 0, 2 * job.length * sizeof(double))
            job.kernels.batch_sums(
                sums, sums + job.length, vector(job, CENTRES), &job.batch,
                first, min(first + ROW_BLOCK, end),
            )
            if first > rows.start:
                add_sums(job, vector(job, SUMS, part), sums)
            first += ROW_BLOCK


cdef void add_sums(const Job* job, double* totals, const double* more) noexcept nogil:
    """The products follow the sums, and are added too."""
    cdef Py_ssize_t i
    for i in range(2 * job.length):
        totals[i] += more[i]


cdef int single_moments(const Job* job, float* mean, float* var, const float* x) except -1:
    """Take one pass, centred on an element of each channel. float64 has digits to spare there."""
    cdef Py_ssize_t c, inner = job.layout.inner
    cdef double fraction = 1.0 / (job.layout.outer * inner), offset, square
    for c in range(job.layout.channels):
        vector(job, CENTRES)[c] = mean[c] = x[c * inner] if isfinite(x[c * inner]) else 0
    sum_rows(job)
    for c in range(job.layout.channels):
        offset = vector(job, SUMS)[c] * fraction
        square = vector(job, PRODUCTS)[c] * fraction - offset * offset
        mean[c], var[c] = <float>(mean[c] + offset), <float>(0 if square < 0 else square)
    return 0


cdef int double_moments(const Job* job, double* mean, double* var) except -1:
    cdef Py_ssize_t c, n = job.layout.channels
    cdef double count = job.layout.outer * job.layout.inner
    memset(vector(job, CENTRES), 0, n * sizeof(double))
    sum_rows(job)
    for c in range(n):
        mean[c] = vector(job, SUMS)[c] / count
    memcpy(vector(job, CENTRES), mean, n * sizeof(double))
    sum_rows(job)
    for c in range(n):
        var[c] = vector(job, PRODUCTS)[c] / count
    return 0


cdef void normalise_rows(const void* context, Range rows, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    job.kernels.batch_normalise(job.out, &job.batch, rows.start, rows.start + rows.size)


cdef int row_gradients(Job* job, floating* mean) except -1:
    cdef floating* scales = <floating*>vector(job, SCALE)
    cdef floating* shifts = <floating*>vector(job, SHIFT)
    cdef floating* slopes = <floating*>vector(job, SLOPE)
    cdef Py_ssize_t c
    for c in range(job.layout.channels):
        vector(job, CENTRES)[c] = mean[c]
    sum_rows(job)
    for c in range(job.layout.channels):
        find_factors(
            job, c, vector(job, SUMS)[c], vector(job, PRODUCTS)[c],
            scales + c, shifts + c, slopes + c,
        )
    job.batch.scale = per_column(job, SCALE, scales)
    if job.training:
        job.batch.mean = per_column(job, MEAN, mean)
        job.batch.shift = per_column(job, SHIFT, shifts)
        job.batch.slope = per_column(job, SLOPE, slopes)
    return parallel_for(go_back, job, job.layout.outer, job.threads)


cdef void go_back(const void* context, Range rows, char* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    job.kernels.batch_grad(job.out, &job.batch, rows.start, rows.start + rows.size)


# By planes

cdef void channel_moments(const void* context, Range channels, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floating* x = <floating*>job.batch.x
    cdef double count = job.layout.outer * job.layout.inner, mean, square
    cdef Py_ssize_t c
    for c in range(channels.start, channels.start + channels.size):
        sum_channels(job.kernels, &mean, x, NULL, <floating*>NULL, NULL, job.layout, Range(c, 1))
        mean /= count
        sum_channels(job.kernels, &square, x, &mean, x, &mean, job.layout, Range(c, 1))
        (<floating*>job.mean)[c] = <floating>mean
        (<floating*>job.var)[c] = <floating>(square / count)


cdef void normalise_planes(const void* context, Range planes, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floating* out = <floating*>job.out
    cdef floating* x = <floating*>job.batch.x
    cdef Py_ssize_t inner = job.layout.inner, plane, c, i
    cdef floating mean, scale, shift
    for plane in range(planes.start, planes.start + planes.size):
        c = plane % job.layout.channels
        mean, scale = (<floating*>job.batch.mean)[c], (<floating*>job.batch.scale)[c]
        shift = (<floating*>job.batch.shift)[c]
        for i in range(plane * inner, (plane + 1) * inner):
            out[i] = (x[i] - mean) * scale + shift


cdef void channel_gradients(const void* context, Range channels, floating* _) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef floating* dx = <floating*>job.out
    cdef floating* dy = <floating*>job.batch.dy
    cdef floating* x = <floating*>job.batch.x
    cdef Layout layout = job.layout
    cdef bint training = job.training
    cdef double zero = 0, centre, total, product
    cdef floating mean, scale, shift, slope
    cdef Py_ssize_t c, o, i, at
    for c in range(channels.start, channels.start + channels.size):
        centre = mean = (<floating*>job.mean)[c]
        sum_channels(job.kernels, &total, dy, NULL, <floating*>NULL, NULL, layout, Range(c, 1))
        sum_channels(job.kernels, &product, dy, &zero, x, &centre, layout, Range(c, 1))
        find_factors(job, c, total, product, &scale, &shift, &slope)
        for o in range(layout.outer if layout.inner else 0):
            at = (o * layout.channels + c) * layout.inner
            for i in range(at, at + layout.inner):
                dx[i] = scale * (dy[i] - (shift + (x[i] - mean) * slope) if training else dy[i])
