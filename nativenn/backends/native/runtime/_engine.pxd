from ..simd._kernels cimport Kernels
from ..simd._quantized cimport QuantizedKernels

# The least work, in elements or multiply-adds, that repays waking one more thread. The first is
# less than a lone call would want: a tensor that a product has shared out should stay on its cores.
cdef enum:
    CHEAP_GRAIN = 8192  # elements that are only moved or compared
    COSTLY_GRAIN = 4096  # elements that need exp, sqrt or a hash
    PRODUCT_GRAIN = 200000


cdef class Engine:
    cdef readonly str isa
    cdef int fixed_threads
    cdef Py_ssize_t cache  # the bytes of one core's L2 cache
    cdef const Kernels* for_float
    cdef const Kernels* for_double
    cdef const QuantizedKernels* quantized

    cdef const Kernels* kernels(self, int type_number) noexcept
    cdef int threads_for(self, double work, double grain) except -1
