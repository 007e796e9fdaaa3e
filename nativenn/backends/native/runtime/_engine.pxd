from ..simd._kernels cimport Kernels
from ._ranges cimport Range

# The least work, in elements or multiply-adds, that repays waking one more thread.
cdef enum:
    CHEAP_GRAIN = 16384  # elements that are only moved or compared
    COSTLY_GRAIN = 4096  # elements that need exp, sqrt or a hash
    PRODUCT_GRAIN = 200000


cdef class Engine:
    cdef readonly str isa
    cdef int fixed_threads
    cdef const Kernels* for_float
    cdef const Kernels* for_double

    cdef const Kernels* kernels(self, size_t itemsize) noexcept
    cdef int threads_for(self, double work, double grain) except -1


cdef class Scratch:
    cdef char* memory
    cdef char* aligned
    cdef Py_ssize_t capacity, stride

    cdef char* part(self, Py_ssize_t index) noexcept nogil


cdef Scratch scratch_for(Py_ssize_t parts, Py_ssize_t size)

ctypedef void (*Body)(const void* job, Range tasks, char* scratch) noexcept nogil

cdef void parallel_for(
    Body body, const void* job, Py_ssize_t tasks, int threads, Scratch scratch, double work=*
) noexcept
