"""A backend's choice of instruction set and of thread count."""

from nativenn._cpus import cache_bytes
from nativenn._threads import threads_in_use

cimport cython

cdef extern from "instruction_sets.h":
    const bint HAS_THREADS "NATIVENN_THREADS"

    ctypedef struct InstructionSet:
        const char* name
        const Kernels* for_float
        const Kernels* for_double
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

    @property
    def threads(self):
        return threads_in_use(self.fixed_threads) if HAS_THREADS else 1

    cdef const Kernels* kernels(self, size_t itemsize) noexcept:
        return self.for_float if itemsize == sizeof(float) else self.for_double

    cdef int threads_for(self, double work, double grain) except -1:
        if work < 2 * grain:
            return 1
        return <int>min(work / grain, <double>self.threads)
