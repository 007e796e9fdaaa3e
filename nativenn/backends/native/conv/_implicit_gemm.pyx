"""Convolution as matrix products, one patch of the output and one block of channels at a time.

With `cols` the im2col matrix of a patch (see _patches.pyx), the three passes are the three forms
of GEMM: y = w @ cols, cols = w.T @ dy, and dw += dy @ cols.T. Filters are read in place.
"""

from libc.string cimport memcpy, memset

from .._geometry cimport Patch, patch_at
from ..gemm._product cimport Product, Workspace, multiply
from ..runtime._engine cimport PRODUCT_GRAIN
from ..runtime._ranges cimport Range, balancing_parts, ceil_div, even_step, reserve, share
from ..runtime._scratch cimport Scratch, scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Epilogue, Matrix, Spacing, Span
from ._patches cimport Patching, blank_columns, col2im, im2col, outputs, stage, patching_for

cdef enum:
    SHALLOW = 200  # taps in a block of channels, where the block's copies and panels fill the cache
    DEEP = 512
    SUMMED_PATCHES = 256  # that go into one sum, so that a filter gradient does not drift
    PARTIAL_BYTES = 256 << 10  # up to this size, each thread may sum a filter gradient of its own

cdef struct Job
ctypedef void (*Task)(const Job*, Py_ssize_t, Py_ssize_t, Py_ssize_t, char*) noexcept nogil

cdef struct Job:
    Task task
    Operands at
    Patching patching
    Py_ssize_t channels, filters  # of one group
    double work
    int threads
    # A task is one of `batches` ranges of patches, one group, and one of `parts` ranges of the
    # group's filters (forward) or channels (backward).
    Range patches
    Py_ssize_t batches, parts
    Py_ssize_t workspace, partial, scratch_bytes, scratch_stride
    char* first_scratch


cdef double forward_speed(const Operands* at, const Geometry* g) noexcept:
    """Estimate the share of the arithmetic peak that `forward` reaches."""
    cdef double filters = g.out_channels // at.groups, terms = g.channels // at.groups * g.taps
    return 0.87 * filters / (filters + 4) * terms / (terms + 6) * g.w.out / (g.w.out + 0.7)


cdef double reverse_speed(const Operands* at, const Geometry* g) noexcept:
    """Estimate that of `forward` with `flipped`, which first copies the filters one by one."""
    cdef double pixels = g.batch * g.out_volume
    return forward_speed(at, g) * pixels / (pixels + 256) if g.taps > 1 and g.channels else 0


cdef double input_speed(const Operands* at, const Geometry* g) noexcept:
    """Estimate the share of the arithmetic peak that `backward_input` reaches."""
    cdef double filters = g.out_channels // at.groups
    return 0.85 * filters / (filters + 12 + 4.0 * at.kernels.lanes / g.w.size)


cdef double filter_speed(const Operands* at, const Geometry* g) noexcept:
    """Estimate the share of the arithmetic peak that `backward_filter` reaches."""
    cdef double filters = g.out_channels // at.groups
    return 0.87 * filters / (filters + 9)


cdef int forward(Engine engine, const Operands* at, const Geometry* g, bint flipped) except -1:
    """With `flipped`, the filters are those of the convolution that `g` is the reverse of."""
    cdef Job job = job_for(engine, at, g, SHALLOW if g.batch * g.out_volume >= 128 else DEEP)
    cdef Py_ssize_t size = g.out_channels * job.channels * g.taps * at.kernels.itemsize
    cdef Py_ssize_t copy = reserve(&job.scratch_bytes, flipped * size)
    cdef Scratch scratch = scratch_for(job.threads, job.scratch_bytes)
    if flipped:
        job.at.w = scratch.part(0) + copy
        flip(&job, at.w, at.kernels.itemsize)
    return run(&job, forward_task, job.patches.size, job.filters, scratch)


cdef void flip(const Job* job, const char* w, Py_ssize_t size) noexcept:
    """Swap the filters and the channels of each group, and reverse the taps."""
    cdef Py_ssize_t taps = job.patching.g.taps, i, k, tap, end
    for i in range(job.at.groups * job.channels):
        for k in range(job.filters):
            end = (i // job.channels * job.filters + k) * job.channels + i % job.channels + 1
            for tap in range(1, taps + 1):
                memcpy(job.at.w + (end * taps - tap) * size, w, size)
                w += size


cdef int backward_input(Engine engine, const Operands* at, const Geometry* g) except -1:
    cdef Job job = job_for(engine, at, g, DEEP)
    # The patches of one image add to the same inputs, so one task has them all.
    cdef Scratch scratch = scratch_for(job.threads, job.scratch_bytes)
    run(&job, input_task, job.patching.cuts.images, job.channels, scratch)
    return 0


cdef int backward_filter(Engine engine, const Operands* at, const Geometry* g) except -1:
    cdef Job job = job_for(engine, at, g, DEEP)
    cdef Py_ssize_t n = g.out_channels * job.channels * g.taps, size = at.kernels.itemsize
    cdef Py_ssize_t batches = 1, turn, batch
    cdef bint small = n * size <= PARTIAL_BYTES
    if small and job.patches.size >= 4 * job.threads:
        batches = job.threads
    # The first batch sums into w. Each other one has a sum of its own, added in a fixed order.
    cdef Py_ssize_t turns = ceil_div(job.patches.size, batches * SUMMED_PATCHES)
    job.partial = reserve(&job.scratch_bytes, n * size if small or turns > 1 else 0)
    cdef Scratch scratch = scratch_for(job.threads, job.scratch_bytes)
    cdef Spacing partial = Spacing(NULL, at.w, 0, 0, 1, 1, n)
    job.first_scratch, job.scratch_stride = scratch.part(0), scratch.stride
    for turn in range(turns):
        job.patches = share(job.patching.cuts.patches, turns, turn)
        run(&job, filter_task, batches, job.channels, scratch)
        for batch in range(turn == 0, batches):
            partial.dense = scratch.part(batch) + job.partial
            at.kernels.scatter_add(&partial)
    return 0


cdef Job job_for(Engine engine, const Operands* at, const Geometry* g, Py_ssize_t depth) except *:
    cdef Job job
    job.at, job.patching = at[0], patching_for(at.kernels, g, at.groups, depth)
    job.channels, job.filters = g.channels // at.groups, g.out_channels // at.groups
    job.work = <double>g.batch * g.out_volume * g.channels * g.taps * max(job.filters, 4)
    job.threads = engine.threads_for(job.work, PRODUCT_GRAIN)
    job.patches, job.scratch_bytes = Range(0, job.patching.cuts.patches), job.patching.scratch_bytes
    job.workspace = reserve(&job.scratch_bytes, sizeof(Workspace))
    return job


cdef int run(
    Job* job, Task task, Py_ssize_t batches, Py_ssize_t divisible, Scratch scratch
) except -1:
    """Run all tasks. If they are few, each is cut further so that the threads get equal shares."""
    cdef Py_ssize_t whole = batches * job.at.groups
    job.batches, job.parts = batches, balancing_parts(whole, job.threads, divisible)
    job.task = task
    return parallel_for(run_tasks, job, whole * job.parts, job.threads, scratch, job.work)


cdef void run_tasks(const void* context, Range tasks, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Py_ssize_t i, whole
    for i in range(tasks.start, tasks.start + tasks.size):
        whole = i // job.parts
        job.task(job, whole // job.at.groups, whole % job.at.groups, i % job.parts, scratch)


cdef inline Range next_channels(const Job* job, Range channels, Py_ssize_t done) noexcept nogil:
    """The next block of `channels`, which are cut into nearly equal blocks."""
    cdef Py_ssize_t left = channels.size - done
    return Range(channels.start + done, min(even_step(left, job.patching.channel_step, 1), left))


cdef inline Matrix weights(
    const Job* job, char* w, Py_ssize_t group, Range filters, Range channels
) noexcept nogil:
    cdef Py_ssize_t taps = job.patching.g.taps, stride = job.channels * taps
    cdef Py_ssize_t start = filters.start * stride + (channels.start - group * job.channels) * taps
    return Matrix(w + start * job.patching.kernels.itemsize, stride, NULL)


cdef inline Range part_in_group(
    const Job* job, Py_ssize_t size, Py_ssize_t group, Py_ssize_t part
) noexcept nogil:
    cdef Range within = share(size, job.parts, part)
    return Range(group * size + within.start, within.size)


cdef void forward_task(
    const Job* job, Py_ssize_t batch, Py_ssize_t group, Py_ssize_t part, char* scratch
) noexcept nogil:
    cdef const Patching* t = &job.patching
    cdef Patch patch = patch_at(&t.g, &t.cuts, batch)
    cdef Range filters = part_in_group(job, job.filters, group, part)
    cdef Range channels = Range(group * job.channels, job.channels), block
    cdef Py_ssize_t done = 0
    cdef Product p
    p.ahead = Span(NULL, 0)
    p.kernels, p.trans_a, p.trans_b, p.m, p.n = t.kernels, False, False, filters.size, patch.pixels
    p.c = outputs(t, &patch, job.at.y, filters, scratch)
    while True:
        block = next_channels(job, channels, done)
        p.a, p.k = weights(job, job.at.w, group, filters, block), block.size * t.g.taps
        p.b = im2col(t, &patch, job.at.x, block, scratch)
        p.epilogue = Epilogue(1, done > 0, NULL, NULL, False)
        done += block.size
        if done == channels.size:
            p.epilogue.relu = job.at.finish.low == 0
            if job.at.finish.bias:
                p.epilogue.row_bias = job.at.finish.bias + filters.start * t.kernels.itemsize
        multiply(&p, <Workspace*>(scratch + job.workspace))
        if done == channels.size:
            break
    stage(t, &patch, job.at.y, filters, scratch, False)


cdef void input_task(
    const Job* job, Py_ssize_t batch, Py_ssize_t group, Py_ssize_t part, char* scratch
) noexcept nogil:
    cdef const Patching* t = &job.patching
    cdef Range patches = share(t.cuts.patches, job.batches, batch)
    cdef Range filters = Range(group * job.filters, job.filters)
    cdef Range channels = part_in_group(job, job.channels, group, part), block
    cdef Py_ssize_t channel_bytes = t.g.volume * t.kernels.itemsize, index, image, done
    cdef Patch patch = patch_at(&t.g, &t.cuts, patches.start)
    for image in range(0 if t.in_place else patch.images.size):
        index = (patch.images.start + image) * t.g.channels + channels.start
        memset(job.at.x + index * channel_bytes, 0, channels.size * channel_bytes)

    cdef Product p
    p.ahead = Span(NULL, 0)
    p.kernels, p.trans_a, p.trans_b, p.k = t.kernels, True, False, filters.size
    p.epilogue = Epilogue(1, not t.in_place, NULL, NULL, False)
    for index in range(patches.start, patches.start + patches.size):
        patch, done = patch_at(&t.g, &t.cuts, index), 0
        stage(t, &patch, job.at.y, filters, scratch, True)
        p.b, p.n = outputs(t, &patch, job.at.y, filters, scratch), patch.pixels
        while done < channels.size:
            block = next_channels(job, channels, done)
            p.a, p.m = weights(job, job.at.w, group, filters, block), block.size * t.g.taps
            if t.in_place:
                p.c = im2col(t, &patch, job.at.x, block, scratch)
            else:
                p.c = blank_columns(t, &patch, block, scratch)
            multiply(&p, <Workspace*>(scratch + job.workspace))
            if not t.in_place:
                col2im(t, &patch, job.at.x, block, scratch)
            done += block.size


cdef void filter_task(
    const Job* job, Py_ssize_t batch, Py_ssize_t group, Py_ssize_t part, char* scratch
) noexcept nogil:
    cdef const Patching* t = &job.patching
    cdef Range patches = share(job.patches.size, job.batches, batch)
    cdef Range filters = Range(group * job.filters, job.filters)
    cdef Range channels = part_in_group(job, job.channels, group, part), block
    patches.start += job.patches.start
    cdef char* partial = job.first_scratch + batch * job.scratch_stride + job.partial
    cdef char* dw = partial if patches.start else job.at.w
    cdef Py_ssize_t index, done
    cdef Patch patch
    cdef Product p
    p.ahead = Span(NULL, 0)
    p.kernels, p.trans_a, p.trans_b, p.m = t.kernels, False, True, filters.size
    for index in range(patches.start, patches.start + patches.size):
        patch, done = patch_at(&t.g, &t.cuts, index), 0
        stage(t, &patch, job.at.y, filters, scratch, True)
        p.a, p.k = outputs(t, &patch, job.at.y, filters, scratch), patch.pixels
        p.epilogue = Epilogue(1, index > patches.start, NULL, NULL, False)
        while done < channels.size:
            block = next_channels(job, channels, done)
            p.b, p.n = im2col(t, &patch, job.at.x, block, scratch), block.size * t.g.taps
            p.c = weights(job, dw, group, filters, block)
            multiply(&p, <Workspace*>(scratch + job.workspace))
            done += block.size
