from .._geometry cimport Cuts, Geometry, Operands, Patch
from ..runtime._ranges cimport Range
from ..simd._kernels cimport Matrix

cdef enum:
    MAX_TAPS = 512  # of a kernel whose table of terms is worth keeping

cdef struct InputTiles:
    Geometry g
    Cuts cuts
    Py_ssize_t pixels  # that a patch can have, whatever the batch
    Py_ssize_t column, row, plane, image  # the strides of a tile
    Py_ssize_t size  # from one tile to the next

cdef struct Interior:  # the part of one image's tile that is input, not padding
    Range deep, down, across
    Py_ssize_t source, target  # where it starts in a channel of the input, and in the tile

cdef bint is_compact(const Geometry* g, Py_ssize_t pixels) noexcept
cdef InputTiles input_tiles_for(
    const Geometry* g, Py_ssize_t pixels, bint one_image, Py_ssize_t unit
) noexcept
cdef Interior interior_of(const InputTiles* b, const Patch* patch) noexcept nogil
cdef void list_terms(
    const InputTiles* b, Py_ssize_t channels, ptrdiff_t* offsets, bint flipped
) noexcept nogil
cdef void list_pixels(const InputTiles* b, const Patch* patch, ptrdiff_t* offsets) noexcept nogil
cdef void clear_tiles(
    const InputTiles* b, const Operands* at, Py_ssize_t channels, char* tiles
) noexcept nogil
cdef void fill_tiles(
    const InputTiles* b, const Operands* at, const Patch* patch, Range channels, char* tiles
) noexcept nogil
cdef void move_outputs(
    const Geometry* g, const Operands* at, const Patch* patch, Range filters, Matrix pixels,
    bint inward,
) noexcept nogil
