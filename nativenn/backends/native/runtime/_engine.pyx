"""What every kernel runs on: an instruction set, threads and scratch memory."""

import os
import threading

from nativenn._threads import get_num_threads

cimport cython
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.pyport cimport PY_SSIZE_T_MAX
from cython.parallel cimport prange, threadid

from ._ranges cimport CACHE_LINE, round_up, share

cdef extern from "build.h":
    enum:
        HAS_OPENMP
        IS_CHECKED

    ctypedef struct InstructionSet:
        const char* name
        const Kernels* for_float
        const Kernels* for_double
        bint supported

    InstructionSet instruction_set(int index)
    void dismiss_threads()

cdef enum:
    MOST_KEPT = 4 << 20  # bytes of scratch memory per worker that a thread keeps between calls
    CHUNK_WORK = 4000000  # multiply-adds that a thread takes on at a time

OPENMP = bool(HAS_OPENMP)


def instruction_sets():
    """Map each instruction set in this build, slowest first, to whether this CPU can run it."""
    found = {}
    while instruction_set(len(found)).name:
        entry = instruction_set(len(found))
        found[entry.name.decode()] = entry.supported
    return found


@cython.final
cdef class Engine:
    """The kernels of one instruction set, and a thread count; 0 follows `get_num_threads`."""

    def __cinit__(self, str isa not None, int threads):
        known = instruction_sets()
        if not known.get(isa):
            why = "this CPU does not support" if isa in known else "this build does not have"
            usable = ", ".join(name for name in known if known[name])
            raise ValueError(f"{why} the instruction set {isa!r}; use one of {usable}")
        cdef InstructionSet entry = instruction_set(list(known).index(isa))
        self.isa, self.fixed_threads = isa, threads
        self.for_float, self.for_double = entry.for_float, entry.for_double

    @property
    def threads(self):
        return (self.fixed_threads or get_num_threads()) if HAS_OPENMP else 1

    cdef const Kernels* kernels(self, size_t itemsize) noexcept:
        return self.for_float if itemsize == sizeof(float) else self.for_double

    cdef int threads_for(self, double work, double grain) except -1:
        if work < 2 * grain:
            return 1
        return <int>min(work / grain, <double>self.threads)


@cython.final
cdef class Scratch:
    """Equal parts of memory, one for each worker, each on cache lines of its own."""

    def __dealloc__(self):
        PyMem_RawFree(self.memory)

    cdef char* part(self, Py_ssize_t index) noexcept nogil:
        return self.aligned + index * self.stride


cdef object kept = threading.local()


cdef Scratch scratch_for(Py_ssize_t parts, Py_ssize_t size):
    """Return `parts` areas of `size` bytes, which are this thread's until it asks again.

    Fresh memory costs a page fault per page, so a thread keeps its scratch between calls. The
    checked build does not: AddressSanitizer should see each call's own bounds.
    """
    if not 0 <= size < PY_SSIZE_T_MAX // 2 // parts:
        raise MemoryError("native: the scratch memory that this call needs overflows 64 bits")
    cdef Py_ssize_t stride = round_up(size, CACHE_LINE)
    cdef Scratch scratch = getattr(kept, "scratch", None)
    if scratch is None or scratch.capacity < parts * stride:
        scratch = Scratch()
        scratch.capacity = parts * stride
        scratch.memory = <char*>PyMem_RawMalloc(scratch.capacity + CACHE_LINE)
        if scratch.memory == NULL:
            raise MemoryError(f"native: cannot allocate {scratch.capacity} bytes of scratch memory")
        scratch.aligned = scratch.memory + CACHE_LINE - <size_t>scratch.memory % CACHE_LINE
        if stride <= MOST_KEPT and not IS_CHECKED:
            kept.scratch = scratch
    scratch.stride = stride
    return scratch


cdef void parallel_for(
    Body body, const void* job, Py_ssize_t tasks, int threads, Scratch scratch, double work=0
) noexcept:
    """Share out tasks, without the GIL. Each thread gets its part of `scratch`, if there is one.

    With much `work`, in multiply-adds, a quicker core takes more of the tasks.
    """
    cdef Py_ssize_t chunks = <Py_ssize_t>min(work / CHUNK_WORK, <double>tasks), stride = 0, i
    cdef char* first = NULL
    if tasks == 0:
        return
    if scratch is not None:
        first, stride = scratch.aligned, scratch.stride
    with nogil:
        if threads == 1:
            body(job, Range(0, tasks), first)
        elif chunks < 4 * threads:
            for i in prange(threads, schedule="static", num_threads=threads):
                body(job, share(tasks, threads, i), first + i * stride)
        else:
            for i in prange(chunks, schedule="dynamic", num_threads=threads):
                body(job, share(tasks, chunks, i), first + threadid() * stride)


def _before_fork():
    dismiss_threads()


os.register_at_fork(before=_before_fork)
