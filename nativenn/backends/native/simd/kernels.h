/* The micro-kernels, as Cython sees them: one table per instruction set and float type.
 * Every length, stride and offset counts elements of the table's type. */
#ifndef NATIVENN_KERNELS_H
#define NATIVENN_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum { TILE_ROWS = 6, THIN_TILE_ROWS = 9, DOT_ROWS = 3, MAX_WINDOW_TAPS = 256 };
enum { BLOCK_LANES = 16 }; /* of packed filters, and of all that is laid out like them */
enum { FLAT_ROWS = 2, FLAT_COLUMNS = 4 * BLOCK_LANES }; /* the most of a `panel` tile for few rows */

/* Contiguous rows: row i starts at offsets[i], or at i * stride if there is no such table. */
typedef struct {
    char *data;
    ptrdiff_t stride;
    const ptrdiff_t *offsets;
} Matrix;

static inline ptrdiff_t row_offset(const Matrix *m, ptrdiff_t i) {
    return m->offsets ? m->offsets[i] : i * m->stride;
}

/* What becomes of a product p: c = relu(alpha * p + biases + beta * c). */
typedef struct {
    double alpha, beta;                 /* c is not read if beta is 0 */
    const char *row_bias, *column_bias; /* either may be null */
    int relu;
} Epilogue;

/* Some bytes of memory. */
typedef struct {
    const char *start;
    ptrdiff_t size;
} Span;

/* A few rows of a product: one row of register tiles. */
typedef struct {
    Matrix a, b, c;
    ptrdiff_t rows, columns, depth;
    ptrdiff_t panel_stride; /* from one panel of tile_columns columns of b to the next */
    ptrdiff_t term_stride;  /* along a row of a, which is 1 unless a is transposed */
    Epilogue epilogue;
    Span ahead; /* what the first tile fetches into the cache. Each other takes as much after it */
} TileRow;

/* What becomes of a sum s: clip(s + addend + bias, low, high). */
typedef struct {
    const char *addend; /* laid out like the result, which it may be; or null */
    const char *bias;   /* one for each column, or null */
    double low, high;
} Finish;

/* Runs of memory to fetch into the cache meanwhile. The tiles take the runs in turn, and go `step`
 * further with each term. These count bytes. */
typedef struct {
    const char *start; /* null for none */
    ptrdiff_t runs, stride, step;
} Ahead;

/* A product whose a is scattered: its element (i, k) is at rows[i] + terms[k]. b comes in blocks of
 * BLOCK_LANES columns, the last one filled up, which lie b_block apart. */
typedef struct {
    const char *a, *b;
    Matrix c;
    const ptrdiff_t *rows, *terms;
    ptrdiff_t count, depth, columns;
    ptrdiff_t b_block, b_step; /* only `lanewise` has a step from row to row of a block */
    int consecutive;           /* whether terms[k] is known to be k, which is quicker */
    Finish finish;
    Ahead ahead;
} Panel;

/* One row of a depthwise 3x3 convolution with channels last, whose stride is 1 or 2. */
typedef struct {
    const char *inputs[3]; /* the rows that it reads, or null for those in the padding */
    const char *filters;   /* packed */
    char *out;
    ptrdiff_t channels, width, outputs, stride, before;
    int flipped;
    Finish finish;
} DepthwiseRow;

/* One tile and its spectrum, `length` lanes of each. Both come in blocks of BLOCK_LANES. */
typedef struct {
    char *tile, *spectrum;
    ptrdiff_t rows[8], columns[8]; /* an element is at their sum, or absent if one is negative */
    ptrdiff_t plane;               /* from one frequency to the next */
    ptrdiff_t length, tile_block, spectrum_block;
    ptrdiff_t ahead; /* from each element to one that is fetched into the cache meanwhile */
    int line;        /* whether the tile is one column, and not a square */
    Finish finish;   /* of a tile that is written */
    unsigned skipped; /* a bit for each output that is not written: 4 * row + column */
} Transform;
/* For inputs, it returns the sum over the lanes of each one's largest size, passing over NaN. */
typedef double (*ToSpectrum)(const Transform *);
/* It returns how many lanes it wrote. For outputs, it stops before a vector whose sums hold NaN or
 * are so large that they may have overflowed. */
typedef ptrdiff_t (*FromSpectrum)(const Transform *);

/* The products at all frequencies of a few tiles' spectra and of one block of filters, which are
 * transformed on the way. A row is FEW_DEPTH long in `inputs`, and BLOCK_LANES in `sums`. */
enum { FEW_TILES = 4, FEW_DEPTH = 32 };
typedef struct {
    const char *inputs, *filters;
    char *sums;
    ptrdiff_t input_plane, sum_plane, channels;
    int add;
    Ahead ahead; /* one run */
} Spectra;

/* F(outputs, kernel): transforms of inputs, filters and outputs, and the last two transposed. */
typedef struct {
    ptrdiff_t outputs, kernel;
    ToSpectrum input, filter, output_grad;
    FromSpectrum output, filter_grad;
    void (*few_tiles)(const Spectra *); /* null without enough registers */
} Winograd;

/* A rectangle of pixels with channels last. */
typedef struct {
    const char *data;
    ptrdiff_t rows, columns, channels;
    ptrdiff_t stride; /* from one row to the next */
} Pixels;

/* What `survey` keeps for each channel, in arrays of whole vectors. It sums the absolute values of
 * groups of SURVEYED_PIXELS. A group is even if each value is more than 1 / EVEN_RANGE of that. */
enum { SURVEYED_PIXELS = 8, EVEN_RANGE = 1000 };
typedef struct {
    char *tops;                    /* the largest sum of any group */
    char *even_counts, *even_sums; /* the number of even groups, and the total of their sums */
} Tallies;

/* A block of contiguous rows, and one whose elements lie `step` apart along its rows. */
typedef struct {
    char *dense, *spaced;
    ptrdiff_t dense_stride, spaced_stride, step, rows, columns;
} Spacing;

/* Where a window's taps lie, from the element of `spaced` that it belongs to. */
typedef struct {
    const ptrdiff_t *offsets;
    ptrdiff_t count;
} Window;

/* A sparse matrix in compressed rows: row i has the entries from starts[i] to starts[i + 1]. */
typedef struct {
    const ptrdiff_t *starts, *indices;
    const char *weights;
} Taps;

typedef struct {
    double beta1, beta2, eps, step_size;
    double vel_scale;      /* undoes the bias of sqrt(vels) */
    double decay, shrink;  /* weight decay: added to the gradient, and as a factor of dst */
} AdamSettings;

/* The trait Dropout defines the mask. */
#define DROPOUT_STEP 0x9E3779B97F4A7C15u
#define FIRST_MIXER 0xBF58476D1CE4E5B9u
#define SECOND_MIXER 0x94D049BB133111EBu

static inline uint64_t mixed(uint64_t z) {
    z = (z ^ z >> 30) * FIRST_MIXER;
    z = (z ^ z >> 27) * SECOND_MIXER;
    return z ^ z >> 31;
}

typedef struct {
    uint64_t key, threshold;
    double factor;
} Dropout;

static inline Dropout dropout_of(double rate, uint64_t seed) {
    return (Dropout){mixed(seed), __builtin_ceil(rate * 0x1p53), rate < 1 ? 1 / (1 - rate) : 0};
}

/* Elements whose normalised values are xhat = (x - mean) * inverse. */
typedef struct {
    const char *x, *weight;
    ptrdiff_t size;
    double mean, inverse;
    double shift, slope; /* the means of dy * weight, and of that times xhat */
    int shared;          /* whether one weight and one bias serve them all */
} Line;

/* Tensors of contiguous rows, and vectors with an entry for each column. */
typedef struct {
    const char *x, *dy;
    const char *residual; /* may be null */
    const char *y;        /* unless it is null, dy counts as 0 where y <= low or y >= high */
    const char *mean, *scale, *shift, *slope;
    ptrdiff_t columns;
    double low, high;
} Batch;

/* Some hidden units of one sample at one step. Gates lie `hidden` apart, and the parts of `saved`,
 * which may be null going forward, lie `part` apart.
 * Forward, p has the product, with its gates `units` apart, and is overwritten. y and c change.
 * Backward, all but `saved` are gradients: x and a GRU's p are written, and h and c are updated,
 * but for h's share through the product. */
typedef struct {
    char *x, *p, *y, *h, *c, *saved;
    ptrdiff_t units, hidden, part;
} Step;
typedef void (*Stepper)(const Step *);

/* out = f(a, b, c) for n elements. out may be any operand, and those that f lacks are not read. */
typedef void (*Map)(void *out, const void *a, const void *b, const void *c, ptrdiff_t n);

typedef struct {
    const char *name;
    Map map;
    int costly;
} Function;

typedef struct {
    ptrdiff_t itemsize, lanes, tile_columns;

    /* c = a @ b for up to TILE_ROWS rows. Rows of c may overlap. b must have offsets, which are
     * multiples of its stride unless that is 0. */
    void (*tile_row)(const TileRow *);
    /* c = a @ b, finished. */
    void (*panel)(const Panel *);
    /* The same where a has a whole row at each of its places, filled up to whole vectors, so that
     * each column is a product of its own. */
    void (*lanewise)(const Panel *);
    /* c = a @ b.T for up to DOT_ROWS rows. Here `ahead` is what each column fetches. */
    void (*dots)(const TileRow *);
    void (*depthwise_row)(const DepthwiseRow *);
    const Winograd *winograd; /* the list ends with an entry that has no outputs */

    /* These two measure absolute values for Winograd's method, and exist in float32 only. */
    /* The sum over the channels of min(gain * the channel's sum, cap). */
    double (*capped_sum)(const Pixels *, const void *gains, double cap);
    /* Stores each pixel's largest value, updates the tallies, and returns their total. `peaks` has
     * room for at least one group. */
    double (*survey)(void *peaks, const Tallies *, const void *x, ptrdiff_t pixels,
                     ptrdiff_t channels);

    /* dst = src.T + beta * dst, where src has that many rows and columns. */
    void (*transpose)(const Matrix *dst, const Matrix *src, ptrdiff_t rows, ptrdiff_t columns,
                      double beta);
    void (*fill)(void *out, const void *element, ptrdiff_t n);
    void (*gather)(const Spacing *);      /* dense = spaced */
    void (*scatter_add)(const Spacing *); /* spaced += dense */
    /* dst = taps @ src, where the first row of src has the index `first`. */
    void (*blend)(const Matrix *dst, const Matrix *src, const Taps *, ptrdiff_t first,
                  ptrdiff_t rows, ptrdiff_t columns);

    /* Each element of dense has a window of spaced. It becomes that window's maximum; the number
     * of the tap that has it; or its sum over `divisor`. */
    void (*window_max)(const Spacing *, const Window *);
    void (*window_argmax)(const Spacing *, const Window *);
    void (*window_mean)(const Spacing *, const Window *, double divisor);
    /* In dx, which is laid out like spaced, sets each window's winner to its element of dense and
     * its other taps to 0. Windows are two wide, with a step of 2, and do not overlap. */
    void (*window_route)(const Spacing *, const Window *, void *dx);
    /* Gives each element of dense to its window's winner in dx, and 0 to its other taps, of those
     * from `first` up to `end`. The step is 1, and only windows of different rows overlap. */
    void (*window_credit)(const Spacing *, const Window *, void *dx, ptrdiff_t first, ptrdiff_t end,
                          int add);

    /* Sums in float64: of x, of (x - x0) * (y - y0), and of (x - y)^2. */
    double (*sum)(const void *x, ptrdiff_t n);
    double (*dot)(const void *x, double x0, const void *y, double y0, ptrdiff_t n);
    double (*distance)(const void *x, const void *y, ptrdiff_t n);
    double (*largest)(const void *x, ptrdiff_t n); /* passes over NaN */
    /* The largest element, or the smallest if `least`; NaN if there is one. */
    double (*extreme)(const void *x, ptrdiff_t n, int least);
    /* The index of the first element that is `value` or NaN, or else of the last. */
    ptrdiff_t (*find)(const void *x, ptrdiff_t n, double value);
    /* These two fold the rows of x from `first` up to `end` into one that holds earlier results. */
    void (*column_sums)(double *sums, const Matrix *x, ptrdiff_t first, ptrdiff_t end,
                        ptrdiff_t columns);
    void (*column_extremes)(void *extremes, const Matrix *x, ptrdiff_t first, ptrdiff_t end,
                            ptrdiff_t columns, int least);

    const Function *functions; /* in the same order in every table; the last has no name */
    Map exp, log1p, add;
    /* Returns the sum of exp(x - top), for x <= top, and stores its terms unless out is null. */
    double (*exp_below)(void *out, const void *x, double top, ptrdiff_t n);

    /* Drops from the n elements at positions `first` and on. A null x stands for ones. Unless
     * `marks` is null, it gets a bit for each element, which is set if that is kept. */
    void (*dropout)(void *out, const void *x, uint8_t *marks, ptrdiff_t n, const Dropout *,
                    uint64_t first);
    void (*drop_by)(void *out, const void *x, const uint8_t *marks, ptrdiff_t n, double factor);
    /* With w = exp(scores - top) * inverse, sets grads = w * (grads * kept - delta) and scores =
     * w * kept. A null `kept` stands for ones. */
    void (*score_grads)(void *scores, void *grads, const void *kept, ptrdiff_t n, double top,
                        double inverse, double delta);

    /* Adds the sums of xhat and of its squares, for a `mean` of the table's type and an `inverse`
     * that is a power of two. Unless dy is null, it then adds those of g and of g * xhat, where g
     * is dy * weight, or dy alone if the weight is shared. */
    void (*deviations)(double sums[4], const Line *, const void *dy);
    /* out = xhat * weight + bias. Unless it is shared, the bias may be null. */
    void (*normalise)(void *out, const Line *, const void *bias);
    /* dx = (dy * weight - shift - xhat * slope) * inverse. Unless the weight is shared, dy * xhat
     * and dy are added to dweight and dbias. */
    void (*norm_grad)(void *dx, void *dweight, void *dbias, const Line *, const void *dy);

    /* These three take the rows from `first` up to `end`. With d = x - centres, the first adds the
     * columns' sums of dy and of dy * d. A null dy stands for d. Its arrays are whole vectors. */
    void (*batch_sums)(double *sums, double *products, const double *centres, const Batch *,
                       ptrdiff_t first, ptrdiff_t end);
    /* out = clip((x - mean) * scale + shift + residual). */
    void (*batch_normalise)(void *out, const Batch *, ptrdiff_t first, ptrdiff_t end);
    /* dx = (dy - shift - (x - mean) * slope) * scale, or dy * scale if slope is null. */
    void (*batch_grad)(void *dx, const Batch *, ptrdiff_t first, ptrdiff_t end);

    Stepper steps[2][2]; /* a GRU's and an LSTM's; forward and backward */

    void (*adam)(void *dst, const void *grad, void *moms, void *vels, void *max_vels, ptrdiff_t n,
                 const AdamSettings *);
} Kernels;

/* Subnormal numbers are very slow on some x86 CPUs, and optimizer state decays into them. The
 * first function makes this thread flush them to zero; the second undoes it, from its result. */
#ifdef __SSE2__
#include <xmmintrin.h>
static inline unsigned flush_subnormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON);
    return mode;
}
static inline void restore_subnormals(unsigned mode) { _mm_setcsr(mode); }
#else
static inline unsigned flush_subnormals(void) { return 0; }
static inline void restore_subnormals(unsigned mode) { (void)mode; }
#endif

#endif
