"""Working memory for the threads of one call."""

import threading

from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from cpython.pyport cimport PY_SSIZE_T_MAX

from ._ranges cimport CACHE_LINE, round_up

cdef extern from *:
    const bint IS_CHECKED "NATIVENN_CHECKED"

cdef enum:
    MOST_KEPT = 4 << 20  # bytes per part that a calling thread keeps between calls


cdef class Scratch:
    """Equal parts of memory, one for each thread, each on cache lines of its own."""

    def __dealloc__(self):
        PyMem_RawFree(self.memory)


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
