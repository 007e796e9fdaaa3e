# quantized/quantized.h, which says what these do.

from libc.stdint cimport uint32_t


cdef extern from "quantized/quantized.h":
    enum:
        BYTE_TILE_ROWS, BYTE_TILE_COLUMNS, PANEL_FILTERS, BLOCK_TERMS, SPLIT_ROWS

    ctypedef enum WeightKind:
        BFLOAT16, FLOAT16, INT8, INT4, EXACT

    ctypedef enum Element:
        AS_FLOAT, AS_UINT8, AS_INT8, AS_INT32

    ctypedef struct Block:
        float scale
        uint32_t sum

    ctypedef struct Overflow:
        pass

    ctypedef struct Splitting:
        int centre, row
        Overflow* overflows

    ctypedef struct ByteTile:
        ptrdiff_t rows, columns
        const char* x
        ptrdiff_t x_stride
        const Block* blocks
        ptrdiff_t blocks_per_row
        const char* w
        ptrdiff_t panel_bytes, steps, block_steps
        const float* scales
        const char* ahead
        void* sums
        const Overflow* overflows
        const Overflow* overflows_end

    ctypedef struct Ending:
        float scales[64]
        float bias[64]
        uint32_t factors[64]
        uint32_t constants[64]
        char* out
        const float* residual
        ptrdiff_t stride
        Element element
        float low, high
        int out_zero

    ctypedef struct Values:
        char* data
        Element element
        float scale
        int zero

    ctypedef void (*Tiler)(const ByteTile*) noexcept nogil

    ctypedef struct QuantizedKernels:
        int input_bytes[5]
        int exact_offset
        Tiler tile[5]
        void (*finish)(const ByteTile*, const Ending*, int) noexcept nogil
        void (*join)(char*, const char*, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*quantize)(char*, Block*, const float*, ptrdiff_t, int, WeightKind) noexcept nogil
        int (*quantize_as)(char*, const float*, ptrdiff_t, float, int) noexcept nogil
        uint32_t (*stage)(char*, const char*, ptrdiff_t, int) noexcept nogil
        Tiler split_tile
        uint32_t (*split_stage)(char*, const char*, ptrdiff_t, int, Splitting*) noexcept nogil
        void (*span)(float*, const float*, ptrdiff_t) noexcept nogil
        void (*requantize)(
            const Values*, const Values*, const Values*, float, float, ptrdiff_t, ptrdiff_t
        ) noexcept nogil
        void (*widen)(
            float*, const char*, ptrdiff_t, WeightKind, const float*, ptrdiff_t
        ) noexcept nogil
