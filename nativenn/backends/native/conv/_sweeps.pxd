from .._geometry cimport Axis, Cuts, Geometry, Patch
from ..runtime._ranges cimport Range
from ..simd._kernels cimport Kernels

cdef struct SweptAxis:  # one axis of a sweep
    Axis axis  # of the convolution
    bint backward
    Py_ssize_t sources, targets  # the lengths of what is read and of what is written
    Py_ssize_t cells, step, phases
    Py_ssize_t nearest, farthest  # of the taps' offsets
    Py_ssize_t most, extent  # the cells of a patch, and the length of a tile
    bint apart  # whether each tap has a copy of its own

cdef struct Sweep:
    const Kernels* kernels
    SweptAxis h, w
    Geometry grid  # whose outputs are the cells
    Cuts cuts
    Py_ssize_t pixels  # the cells that a patch can have, whatever the batch
    Py_ssize_t channels  # of the source
    bint in_place  # the source serves as the tile
    Py_ssize_t column, row, image, size  # the strides and the size of a tile

cdef Sweep sweep_of(const Kernels* kernels, const Geometry* g, bint backward) noexcept
cdef void cut(Sweep* s, Py_ssize_t pixels, int parts) noexcept
cdef void lay_out(Sweep* s, Py_ssize_t channels, bint in_place) noexcept
cdef Py_ssize_t phase_of(const Sweep* s, Py_ssize_t tap) noexcept nogil
cdef Py_ssize_t tap_in_tile(const Sweep* s, Py_ssize_t tap) noexcept nogil
cdef Py_ssize_t list_cells(
    const Sweep* s, const Patch* patch, Py_ssize_t phase, ptrdiff_t* sources, ptrdiff_t* targets,
    Py_ssize_t channels,
) noexcept nogil
cdef const char* tile_of(
    const Sweep* s, const Patch* patch, const char* source, Range channels, char* room
) noexcept nogil
