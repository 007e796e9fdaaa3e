"""A backend's choice of instruction set and of thread count."""

from nativenn import _threads
from nativenn._cpus import cache_bytes

cimport cython
cimport numpy as np

cdef extern from "instruction_sets.h":
    const bint HAS_THREADS "NATIVENN_THREADS"

    ctypedef struct InstructionSet:
        const char* name
        const Kernels* for_float
        const Kernels* for_double
        const QuantizedKernels* quantized
        bint supported

    InstructionSet instruction_set(int index)

THREADED = HAS_THREADS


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
        self.isa, self.fixed_threads, self.cache = isa, threads, cache_bytes()
        self.for_float, self.for_double = entry.for_float, entry.for_double
        self.quantized = entry.quantized

    @property
    def threads(self):
        if not HAS_THREADS:
            return 1
        own = self.fixed_threads or _threads.scoped_count.get()
        if own:
            return min(own, _threads.limit or own)
        # Every kernel asks, and a call into Python would slow the small ones.
        return _threads.limit or _threads._count or _threads.get_num_threads()

    cdef const Kernels* kernels(self, int type_number) noexcept:
        return self.for_float if type_number == np.NPY_FLOAT else self.for_double

    cdef int threads_for(self, double work, double grain) except -1:
        if work < 2 * grain:
            return 1
        return <int>min(work / grain, <double>self.threads)
