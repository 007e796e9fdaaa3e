from .._geometry cimport Cuts, Geometry, Patch
from ..runtime._ranges cimport Range
from ..simd._kernels cimport Kernels, Matrix

cdef struct Patching:
    const Kernels* kernels
    Geometry g
    bint padded, in_place
    Cuts cuts
    Py_ssize_t channel_step  # channels that one matrix shows
    Py_ssize_t copies, offsets, stage, scratch_bytes  # where each lies in scratch memory

cdef Patching patching_for(
    const Kernels* kernels, const Geometry* g, Py_ssize_t groups, Py_ssize_t depth
) noexcept nogil

cdef Matrix im2col(
    const Patching* t, const Patch* patch, const char* x, Range channels, char* scratch
) noexcept nogil
cdef Matrix blank_columns(
    const Patching* t, const Patch* patch, Range channels, char* scratch
) noexcept nogil
cdef void col2im(
    const Patching* t, const Patch* patch, char* dx, Range channels, char* scratch
) noexcept nogil

cdef Matrix outputs(
    const Patching* t, const Patch* patch, char* y, Range filters, char* scratch
) noexcept nogil
cdef void stage(
    const Patching* t, const Patch* patch, char* y, Range filters, char* scratch, bint inward
) noexcept nogil
