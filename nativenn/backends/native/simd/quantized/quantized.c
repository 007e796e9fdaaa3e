/* The one source of the micro-kernels for fewer bits. setup.py compiles it per instruction set,
 * and defines TABLE (the name to export), VECTOR_BYTES, TILE_VECTORS and BYTE_DOT. */
#define REAL_BITS 32
#include "quantized.h"

#include "../kernels.h"
#include "../vector.h"

#include "bytes.h"
#include "rounding.h"
#include "tiles.h"
#if BYTE_PAIRS
#include "split.h"
#endif

#define INPUT_BYTES(kind) [kind] = IS_FLOAT(kind) ? 4 : IS_WIDENED(kind) ? 2 : 1

const QuantizedKernels TABLE = {
    .input_bytes = {INPUT_BYTES(BFLOAT16), INPUT_BYTES(FLOAT16), INPUT_BYTES(INT8),
                    INPUT_BYTES(INT4), INPUT_BYTES(EXACT)},
    .exact_offset = DOT_OFFSET,
    .tile = {bfloat16_tile, float16_tile, int8_tile, int4_tile, exact_tile},
    .stage = stage,
#if BYTE_PAIRS
    .split_tile = split_tile,
    .split_stage = split_stage,
#endif
    .finish = finish,
    .join = join,
    .quantize = quantize,
    .quantize_as = quantize_as,
    .span = span,
    .requantize = requantize,
    .widen = widen,
};
