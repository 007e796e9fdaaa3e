"""Convolution as matrix products, one patch of the output and one block of channels at a time.

With `cols` the im2col matrix of a patch (see _patches.pyx), the three passes are the three forms
of GEMM: y = w @ cols, cols = w.T @ dy, and dw += dy @ cols.T. Filters are read in place.
"""

from cython cimport floating
from libc.string cimport memset

from . cimport _depthwise, _direct
from ._engine cimport PRODUCT_GRAIN, Engine, Scratch, borrow, spread
from ._geometry cimport Geometry, Patch, geometry_of, is_reversible, patch_at, reversed_geometry
from ._kernels cimport Epilogue, Matrix
from ._patches cimport Tiling, blank_strips, fold, lower, outputs, stage, tiling_for
from ._product cimport Product, Workspace, multiply
from ._ranges cimport Range, address, balancing_parts, ceil_div, even_step, reserve, share

cdef enum:
    SHALLOW = 200  # taps in a block of channels, where the block's strips and panels fill the cache
    DEEP = 512
    SUMMED_PATCHES = 256  # that go into one sum, so that a filter gradient does not drift
    PARTIAL_BYTES = 256 << 10  # up to this size, each thread may sum a filter gradient of its own

cdef struct Job
ctypedef void (*Task)(const Job*, Py_ssize_t, Py_ssize_t, Py_ssize_t, char*) noexcept nogil

cdef struct Job:
    Task task
    Tiling tiling
    Py_ssize_t groups, channels, filters  # the last two per group
    char* x
    char* w
    char* y
    const char* bias
    bint relu
    double work
    int threads
    # A task is one of `batches` ranges of patches, one group, and one of `parts` ranges of the
    # group's filters (forward) or channels (backward).
    Range patches
    Py_ssize_t batches, parts
    Py_ssize_t workspace, partial, scratch_bytes, scratch_stride
    char* first_scratch


def forward(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] x,
    const floating[::1] w,
    const floating[::1] bias,
    bint relu,
    tuple x_shape,
    tuple y_shape,
    window,
    Py_ssize_t groups,
):
    if out.shape[0] == 0:
        return
    cdef Geometry g = geometry_of(x_shape, y_shape, window)
    if _depthwise.suits(&g, groups):
        _depthwise.forward(engine, &g, &out[0], address(x), address(w), address(bias), relu)
        return
    if _direct.suits(engine.kernels(sizeof(floating)), &g, groups):
        _direct.convolve(
            engine, &g, groups, &out[0], address(x), address(w), address(bias), relu, False
        )
        return
    cdef Py_ssize_t depth = SHALLOW if g.batch * g.out_volume >= 128 else DEEP
    cdef Job job = job_for(engine, address(x), address(w), &out[0], &g, groups, depth)
    job.bias, job.relu = <char*>address(bias), relu
    run(&job, forward_task, job.patches.size, job.filters, borrow(job.threads, job.scratch_bytes))


def backward_input(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] dy,
    const floating[::1] w,
    tuple x_shape,
    tuple y_shape,
    window,
    Py_ssize_t groups,
):
    if out.shape[0] == 0:
        return
    cdef Geometry g = geometry_of(x_shape, y_shape, window)
    if _depthwise.suits(&g, groups) and is_reversible(&g):
        _depthwise.backward_input(engine, &g, &out[0], address(dy), address(w))
        return
    cdef Geometry back = reversed_geometry(&g)
    if is_reversible(&g) and _direct.suits(engine.kernels(sizeof(floating)), &back, groups):
        _direct.convolve(
            engine, &back, groups, &out[0], address(dy), address(w), <floating*>NULL, False, True
        )
        return
    cdef Job job = job_for(engine, &out[0], address(w), address(dy), &g, groups, DEEP)
    # The patches of one image add to the same inputs, so one task has them all.
    cdef Scratch scratch = borrow(job.threads, job.scratch_bytes)
    run(&job, input_task, job.tiling.cuts.images, job.channels, scratch)


def backward_filter(
    Engine engine not None,
    floating[::1] out,
    const floating[::1] x,
    const floating[::1] dy,
    tuple x_shape,
    tuple y_shape,
    window,
    Py_ssize_t groups,
):
    cdef Py_ssize_t n = out.shape[0], batches = 1, turn, batch, i
    if n == 0 or dy.shape[0] == 0:
        out[:] = 0
        return
    cdef Geometry g = geometry_of(x_shape, y_shape, window)
    if _depthwise.suits(&g, groups):
        _depthwise.backward_filter(engine, &g, &out[0], address(x), address(dy))
        return
    cdef Job job = job_for(engine, address(x), &out[0], address(dy), &g, groups, DEEP)
    cdef bint small = n * sizeof(floating) <= PARTIAL_BYTES
    if small and job.patches.size >= 4 * job.threads:
        batches = job.threads
    # The first batch sums into out. Each other one has a sum of its own, added in a fixed order.
    cdef Py_ssize_t turns = ceil_div(job.patches.size, batches * SUMMED_PATCHES)
    job.partial = reserve(&job.scratch_bytes, n * sizeof(floating) if small or turns > 1 else 0)
    cdef Scratch scratch = borrow(job.threads, job.scratch_bytes)
    cdef const floating* partial
    job.first_scratch, job.scratch_stride = scratch.part(0), scratch.stride
    for turn in range(turns):
        job.patches = share(job.tiling.cuts.patches, turns, turn)
        run(&job, filter_task, batches, job.channels, scratch)
        for batch in range(turn == 0, batches):
            partial = <floating*>(scratch.part(batch) + job.partial)
            for i in range(n):
                out[i] += partial[i]


cdef Job job_for(
    Engine engine,
    floating* x,
    floating* w,
    floating* y,
    const Geometry* g,
    Py_ssize_t groups,
    Py_ssize_t depth,
) except *:
    cdef Job job
    job.tiling = tiling_for(engine.kernels(sizeof(floating)), g, groups, depth)
    job.groups, job.channels, job.filters = groups, g.channels // groups, g.out_channels // groups
    job.x, job.w, job.y = <char*>x, <char*>w, <char*>y
    job.work = <double>g.batch * g.out_volume * g.channels * g.taps * max(job.filters, 4)
    job.threads = engine.threads_for(job.work, PRODUCT_GRAIN)
    job.patches, job.scratch_bytes = Range(0, job.tiling.cuts.patches), job.tiling.scratch_bytes
    job.workspace = reserve(&job.scratch_bytes, sizeof(Workspace))
    return job


cdef void run(
    Job* job, Task task, Py_ssize_t batches, Py_ssize_t divisible, Scratch scratch
) noexcept:
    """Run all tasks. If they are few, each is cut further so that the threads get equal shares."""
    cdef Py_ssize_t whole = batches * job.groups
    job.batches, job.parts = batches, balancing_parts(whole, job.threads, divisible)
    job.task = task
    spread(run_tasks, job, whole * job.parts, job.threads, scratch, job.work)


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t i, whole
    for i in range(tasks.start, tasks.start + tasks.size):
        whole = i // job.parts
        job.task(job, whole // job.groups, whole % job.groups, i % job.parts, scratch)


cdef inline Range channel_block(const Job* job, Range channels, Py_ssize_t done) noexcept nogil:
    """The next block of `channels`, which are cut into nearly equal blocks."""
    cdef Py_ssize_t left = channels.size - done
    return Range(channels.start + done, min(even_step(left, job.tiling.channel_step, 1), left))


cdef inline Matrix weights(
    const Job* job, char* w, Py_ssize_t group, Range filters, Range channels
) noexcept nogil:
    cdef Py_ssize_t taps = job.tiling.g.taps, stride = job.channels * taps
    cdef Py_ssize_t start = filters.start * stride + (channels.start - group * job.channels) * taps
    return Matrix(w + start * job.tiling.kernels.itemsize, stride, NULL)


cdef inline Range part_in_group(
    const Job* job, Py_ssize_t size, Py_ssize_t group, Py_ssize_t part
) noexcept nogil:
    cdef Range within = share(size, job.parts, part)
    return Range(group * size + within.start, within.size)


cdef void forward_task(
    const Job* job, Py_ssize_t batch, Py_ssize_t group, Py_ssize_t part, char* scratch
) noexcept nogil:
    cdef const Tiling* t = &job.tiling
    cdef Patch patch = patch_at(&t.g, &t.cuts, batch)
    cdef Range filters = part_in_group(job, job.filters, group, part)
    cdef Range channels = Range(group * job.channels, job.channels), block
    cdef Py_ssize_t done = 0
    cdef Product p
    p.kernels, p.trans_a, p.trans_b, p.m, p.n = t.kernels, False, False, filters.size, patch.pixels
    p.c = outputs(t, &patch, job.y, filters, scratch)
    while True:
        block = channel_block(job, channels, done)
        p.a, p.k = weights(job, job.w, group, filters, block), block.size * t.g.taps
        p.b = lower(t, &patch, job.x, block, scratch)
        p.epilogue = Epilogue(1, done > 0, NULL, NULL, False)
        done += block.size
        if done == channels.size:
            p.epilogue.relu = job.relu
            if job.bias:
                p.epilogue.row_bias = job.bias + filters.start * t.kernels.itemsize
        multiply(&p, <Workspace*>(scratch + job.workspace))
        if done == channels.size:
            break
    stage(t, &patch, job.y, filters, scratch, False)


cdef void input_task(
    const Job* job, Py_ssize_t batch, Py_ssize_t group, Py_ssize_t part, char* scratch
) noexcept nogil:
    cdef const Tiling* t = &job.tiling
    cdef Range patches = share(t.cuts.patches, job.batches, batch)
    cdef Range filters = Range(group * job.filters, job.filters)
    cdef Range channels = part_in_group(job, job.channels, group, part), block
    cdef Py_ssize_t channel_bytes = t.g.volume * t.kernels.itemsize, index, image, done
    cdef Patch patch = patch_at(&t.g, &t.cuts, patches.start)
    for image in range(0 if t.in_place else patch.images.size):
        index = (patch.images.start + image) * t.g.channels + channels.start
        memset(job.x + index * channel_bytes, 0, channels.size * channel_bytes)

    cdef Product p
    p.kernels, p.trans_a, p.trans_b, p.k = t.kernels, True, False, filters.size
    p.epilogue = Epilogue(1, not t.in_place, NULL, NULL, False)
    for index in range(patches.start, patches.start + patches.size):
        patch, done = patch_at(&t.g, &t.cuts, index), 0
        stage(t, &patch, job.y, filters, scratch, True)
        p.b, p.n = outputs(t, &patch, job.y, filters, scratch), patch.pixels
        while done < channels.size:
            block = channel_block(job, channels, done)
            p.a, p.m = weights(job, job.w, group, filters, block), block.size * t.g.taps
            if t.in_place:
                p.c = lower(t, &patch, job.x, block, scratch)
            else:
                p.c = blank_strips(t, &patch, block, scratch)
            multiply(&p, <Workspace*>(scratch + job.workspace))
            if not t.in_place:
                fold(t, &patch, job.x, block, scratch)
            done += block.size


cdef void filter_task(
    const Job* job, Py_ssize_t batch, Py_ssize_t group, Py_ssize_t part, char* scratch
) noexcept nogil:
    cdef const Tiling* t = &job.tiling
    cdef Range patches = share(job.patches.size, job.batches, batch)
    cdef Range filters = Range(group * job.filters, job.filters)
    cdef Range channels = part_in_group(job, job.channels, group, part), block
    patches.start += job.patches.start
    cdef char* partial = job.first_scratch + batch * job.scratch_stride + job.partial
    cdef char* dw = partial if patches.start else job.w
    cdef Py_ssize_t index, done
    cdef Patch patch
    cdef Product p
    p.kernels, p.trans_a, p.trans_b, p.m = t.kernels, False, True, filters.size
    for index in range(patches.start, patches.start + patches.size):
        patch, done = patch_at(&t.g, &t.cuts, index), 0
        stage(t, &patch, job.y, filters, scratch, True)
        p.a, p.k = outputs(t, &patch, job.y, filters, scratch), patch.pixels
        p.epilogue = Epilogue(1, index > patches.start, NULL, NULL, False)
        while done < channels.size:
            block = channel_block(job, channels, done)
            p.b, p.n = lower(t, &patch, job.x, block, scratch), block.size * t.g.taps
            p.c = weights(job, dw, group, filters, block)
            multiply(&p, <Workspace*>(scratch + job.workspace))
            done += block.size
