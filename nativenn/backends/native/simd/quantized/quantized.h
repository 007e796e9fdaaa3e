/* The micro-kernels for weights of fewer bits. Their floats are float32. */
#ifndef NATIVENN_QUANTIZED_H
#define NATIVENN_QUANTIZED_H
#include <stddef.h>
#include <stdint.h>

enum { BYTE_TILE_ROWS = 6, BYTE_TILE_COLUMNS = 64, PANEL_FILTERS = 16, BLOCK_TERMS = 32 };
enum { SPLIT_ROWS = 4 };   /* of a tile of split.h */
enum { PEAK_LEVEL = 126 }; /* as in traits/quantized.py */

/* The formats of weights. EXACT is int8's layout, with sums that stay integers. */
typedef enum { BFLOAT16, FLOAT16, INT8, INT4, EXACT, WEIGHT_KINDS } WeightKind;
typedef enum { AS_FLOAT, AS_UINT8, AS_INT8, AS_INT32 } Element;

/* Some quantised inputs: their scale, and for EXACT the sum of their int8 values. For the other
 * kinds, `sum` is what a tile's sums start from, to take the weights' offset out of them. */
typedef struct {
    float scale;
    uint32_t sum;
} Block;

/* The high bits of eight inputs of EXACT, which split.h took out of a row of a tile. */
typedef struct {
    uint32_t row, step;
    char inputs[8];
} Overflow;

/* What `split_stage` needs besides a row. */
typedef struct {
    int centre;          /* is taken off each input, as int8 */
    int row;             /* within its tile */
    Overflow *overflows; /* where the next one goes */
} Splitting;

typedef struct {
    ptrdiff_t rows, columns; /* at most BYTE_TILE_ROWS and, but for one row, BYTE_TILE_COLUMNS */
    const char *x;           /* floats, int8, or what `stage` has widened */
    ptrdiff_t x_stride;
    const Block *blocks;
    ptrdiff_t blocks_per_row;
    const char *w; /* the first panel */
    ptrdiff_t panel_bytes, steps, block_steps;
    const float *scales; /* the first panel's for each block, or NULL */
    const char *ahead;   /* weights to fetch for a later tile, at the pace of one panel */
    void *sums;          /* BYTE_TILE_COLUMNS floats for each row, or int32 for EXACT */
    const Overflow *overflows, *overflows_end;
} ByteTile;

/* What becomes of the sums of a tile's columns. */
typedef struct {
    float scales[BYTE_TILE_COLUMNS], bias[BYTE_TILE_COLUMNS];
    /* For EXACT, each sum first gains its factor times the row's sum, and its constant. A row whose
     * scale is NaN has NaN for floats. */
    uint32_t factors[BYTE_TILE_COLUMNS], constants[BYTE_TILE_COLUMNS];
    char *out;
    const float *residual; /* or NULL */
    ptrdiff_t stride;      /* of those two, in elements */
    Element element;
    float low, high; /* which for bytes leave room for `out_zero` */
    int out_zero;
} Ending;

/* Floats, or bytes that stand for (byte - zero) * scale. */
typedef struct {
    char *data;
    Element element;
    float scale;
    int zero;
} Values;

typedef void (*Tiler)(const ByteTile *);

typedef struct {
    /* The bytes of one input in a tile. Where that is 2, rows go through `stage`. */
    int input_bytes[WEIGHT_KINDS];
    /* EXACT's tile takes this off each unsigned weight. */
    int exact_offset;
    Tiler tile[WEIGHT_KINDS];
    void (*finish)(const ByteTile *, const Ending *, int is_exact);
    /* Copies runs of at least one byte, which lie `stride` apart, end to end. */
    void (*join)(char *to, const char *from, ptrdiff_t runs, ptrdiff_t bytes, ptrdiff_t stride);
    /* Quantises a row in blocks of BLOCK_TERMS, or whole, and pads it with zeros to such blocks. */
    void (*quantize)(char *to, Block *, const float *x, ptrdiff_t count, int is_whole, WeightKind);
    /* Quantises to int8, and says whether there was a NaN. */
    int (*quantize_as)(char *to, const float *x, ptrdiff_t count, float scale, int zero);
    /* Copies bytes as int8 with the bits of `flip` inverted, or widens them, and returns their sum.
     * It writes zeros up to a whole vector, of at most 64 inputs. */
    uint32_t (*stage)(char *to, const char *x, ptrdiff_t count, int flip);
    /* A quicker tile for EXACT while few inputs are large, and its `stage`. They may be NULL. */
    Tiler split_tile;
    uint32_t (*split_stage)(char *to, const char *x, ptrdiff_t count, int flip, Splitting *);
    /* Finds the least and the greatest of 0 and the numbers. */
    void (*span)(float range[2], const float *x, ptrdiff_t count);
    /* Elements `start` to `start + count`. `b->data` may be NULL. */
    void (*requantize)(const Values *out, const Values *a, const Values *b, float low, float high,
                       ptrdiff_t start, ptrdiff_t count);
    /* Widens the first terms of the filter whose first lane is at `w`. */
    void (*widen)(float *to, const char *w, ptrdiff_t count, WeightKind, const float *scales,
                  ptrdiff_t scale_stride);
} QuantizedKernels;
#endif
