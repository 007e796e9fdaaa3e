from .._geometry cimport Geometry, Operands, Patch
from ..runtime._engine cimport Engine
from ..runtime._ranges cimport Range
from ..runtime._thread_pool cimport Body
from ..simd._kernels cimport Panel
from ._input_tiles cimport InputTiles, Interior

cdef struct ChannelBlocks:
    Operands at
    InputTiles tiles
    Py_ssize_t count  # in an image
    Py_ssize_t regions
    Py_ssize_t tile, places, pixels, outputs, weights, scratch_bytes  # in scratch memory

cdef struct Region:
    const ChannelBlocks* blocks
    char* scratch
    Patch patch  # in the first image
    Interior interior
    Panel panel  # sums each pixel's taps

cdef bint is_depthwise(const Operands* at, const Geometry* g) noexcept
cdef double phases_of(const Geometry* g) noexcept nogil
cdef Py_ssize_t region_pixels(const Operands* at, const Geometry* g) noexcept
cdef ChannelBlocks channel_blocks_for(
    const Operands* at, const Geometry* g, Py_ssize_t pixels, Py_ssize_t outputs
) noexcept
cdef int run(
    Engine engine, Body body, const ChannelBlocks* job, Py_ssize_t tasks, const Geometry* g
) except -1

cdef Region enter(
    const ChannelBlocks* blocks, Py_ssize_t index, const ptrdiff_t* taps, char* scratch
) noexcept nogil
cdef Range channels_at(const ChannelBlocks* blocks, Py_ssize_t index) noexcept nogil
cdef void load_tile(const Region* r, Py_ssize_t image, Range channels) noexcept nogil
cdef void load_weights(const Region* r, Range channels, const ptrdiff_t* order) noexcept nogil
cdef void move_pixels(const Region* r, Py_ssize_t image, Range channels, bint inward) noexcept nogil
