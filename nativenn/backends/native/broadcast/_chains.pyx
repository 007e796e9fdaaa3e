"""Runs all steps of a chain on one block after another, so that their values stay in the L1 cache.

Inputs of the full size, and outputs, are used where they lie. Other inputs are expanded.
"""

cimport numpy as np
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from .._arrays cimport bulk_of, size_of
from .._axes cimport Axes, StridedAxis, Cursor, add_axis, advance, seek
from ..runtime._engine cimport CHEAP_GRAIN, COSTLY_GRAIN, Engine
from ..runtime._ranges cimport LINE_ELEMENTS, Range, ceil_div, elements_of, reserve
from ..runtime._scratch cimport scratch_for
from ..runtime._thread_pool cimport parallel_for
from ..simd._kernels cimport Function, Kernels

cdef enum:
    BLOCK_BYTES = 2048

cdef enum Kind:
    WHOLE  # has an element for each of the result's
    PERIODIC  # repeats within a block, so it is expanded only once
    BROADCAST
    REGISTER

cdef struct Slot:
    Kind kind
    char* data
    Py_ssize_t buffer  # where its part of the scratch starts
    Py_ssize_t period
    Axes axes

cdef struct Instruction:  # a row of a program
    Py_ssize_t function, result, a, b, c

cdef struct Job:
    const Kernels* kernels
    const Instruction* program
    Slot* slots
    Py_ssize_t steps, count, size, block

np.import_array()


def function_names(Engine engine not None):
    cdef const Function* function = engine.for_float.functions
    names = []
    while function.name:
        names.append(function.name.decode("ascii"))
        function += 1
    return names


def run(Engine engine not None, np.ndarray program not None, tuple out, tuple inputs):
    cdef np.ndarray result = out[0]
    cdef Job job = Job(
        engine.kernels(np.PyArray_TYPE(result)), <Instruction*>program.data, NULL,
        program.shape[0], 0, size_of(result), 0,
    )
    cdef Py_ssize_t cost = 0, i
    if job.size == 0:
        return
    for i in range(job.steps):
        job.count = max(job.count, job.program[i].result + 1)
        costly = job.kernels.functions[job.program[i].function].costly
        cost += CHEAP_GRAIN // COSTLY_GRAIN if costly else 1
    cdef int threads = engine.threads_for(bulk_of(result) * cost, CHEAP_GRAIN)
    job.slots = <Slot*>PyMem_Malloc(job.count * sizeof(Slot))
    if job.slots == NULL:
        raise MemoryError
    try:
        scratch = scratch_for(threads, lay_out(&job, inputs + out, result))
        parallel_for(run_blocks, &job, ceil_div(job.size, LINE_ELEMENTS), threads, scratch)
    finally:
        PyMem_Free(job.slots)


cdef Py_ssize_t lay_out(Job* job, tuple tensors, np.ndarray result) except -1:
    """Fill in the slots and the block's length, and return the bytes of scratch that they need."""
    cdef Py_ssize_t total = 0, itemsize = job.kernels.itemsize, i
    cdef bint in_blocks = job.steps > 1
    cdef Slot* slot
    job.block = BLOCK_BYTES // itemsize
    reserve(&total, job.count * sizeof(char*))
    for i in range(job.count):
        slot = &job.slots[i]
        slot.kind, slot.period = REGISTER, 1
        if i < len(tensors):
            describe(slot, tensors[i], result, job.block)
        if slot.kind != WHOLE:
            slot.buffer = reserve(&total, (job.block + slot.period - 1) * itemsize)
            in_blocks = True
    if not in_blocks:
        job.block = job.size
    return total


cdef void describe(Slot* slot, np.ndarray t, np.ndarray result, Py_ssize_t block) noexcept:
    cdef Py_ssize_t stride = np.PyArray_ITEMSIZE(t), period = 1, size = 1
    cdef int i, own
    slot.data, slot.kind, slot.axes.count = t.data, WHOLE, 0
    if size_of(t) == size_of(result):
        return
    for i in reversed(range(result.ndim)):
        own = i - (result.ndim - t.ndim)
        size *= result.shape[i]
        if own >= 0 and t.shape[own] > 1:
            add_axis(&slot.axes, StridedAxis(result.shape[i], 0, stride))
            stride, period = stride * t.shape[own], size
        else:
            add_axis(&slot.axes, StridedAxis(result.shape[i], 0, 0))
    slot.kind = BROADCAST
    if period <= block:
        slot.kind, slot.period = PERIODIC, period


cdef void run_blocks(const void* context, Range lines, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef char** places = <char**>scratch
    cdef Range part = elements_of(lines, LINE_ELEMENTS, job.size), block = Range(part.start, 0)
    cdef const Instruction* step
    cdef Py_ssize_t end = part.start + part.size, i
    for i in range(job.count):
        if job.slots[i].kind == PERIODIC:
            repeat(job.kernels, &job.slots[i], scratch, min(part.size, job.block))
    while block.start < end:
        block.size = min(job.block, end - block.start)
        for i in range(job.count):
            places[i] = locate(job.kernels, &job.slots[i], scratch, block)
        for i in range(job.steps):
            step = &job.program[i]
            job.kernels.functions[step.function].map(
                places[step.result], places[step.a], places[step.b], places[step.c], block.size
            )
        block.start += block.size


cdef inline char* locate(
    const Kernels* kernels, const Slot* slot, char* scratch, Range block
) noexcept nogil:
    """Return the address of a slot's elements for one block, which are contiguous."""
    if slot.kind == WHOLE:
        return slot.data + block.start * kernels.itemsize
    if slot.kind == BROADCAST:
        return expand(kernels, slot, scratch + slot.buffer, block, True)
    if slot.period > 1:
        return scratch + slot.buffer + block.start % slot.period * kernels.itemsize
    return scratch + slot.buffer


cdef void repeat(
    const Kernels* kernels, const Slot* slot, char* scratch, Py_ssize_t n
) noexcept nogil:
    """Repeat an input's period until a block of n elements can start anywhere in the first."""
    cdef char* buffer = scratch + slot.buffer
    cdef Py_ssize_t done = slot.period * kernels.itemsize, end = done + (n - 1) * kernels.itemsize
    if slot.period == 1:
        kernels.fill(buffer, slot.data, n)
        return
    expand(kernels, slot, buffer, Range(0, slot.period), False)
    while done < end:
        memcpy(buffer + done, buffer, min(done, end - done))
        done *= 2


cdef char* expand(
    const Kernels* kernels, const Slot* slot, char* buffer, Range block, bint may_stay
) noexcept nogil:
    """Copy a block's elements to `buffer`. If they `may_stay`, contiguous ones are not copied."""
    cdef StridedAxis inner = slot.axes.axis[0]
    cdef Cursor at
    seek(&at, &slot.axes, block.start)
    cdef Py_ssize_t skipped = at.index[0], done = 0, n
    if may_stay and inner.src and skipped + block.size <= inner.length:
        return slot.data + at.src
    while done < block.size:
        n = min(inner.length - skipped, block.size - done)
        if inner.src:
            memcpy(buffer + done * kernels.itemsize, slot.data + at.src, n * kernels.itemsize)
        else:
            kernels.fill(buffer + done * kernels.itemsize, slot.data + at.src, n)
        at.src -= skipped * inner.src
        done, skipped = done + n, 0
        advance(&at, &slot.axes, 1)
    return buffer
