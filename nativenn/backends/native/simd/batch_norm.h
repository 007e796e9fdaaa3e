/* Batch normalisation of rows, with a channel in each lane. */

enum { SUMMED_ROWS = 8 }; /* between one update of the sums in memory and the next */

/* dy, or 0 where the clip has changed y. For a vector of either width. */
#define UNCLIPPED(dy, y, low, high)                                                                \
    ((__typeof__(dy))((__typeof__(y < y))dy & ~((y <= low) | (y >= high))))

INLINE wide load_wide_n(const char *tensor, ptrdiff_t at, ptrdiff_t n) {
    if (__builtin_constant_p(n)) return load_wide((const real *)tensor + at);
    const vec part = load_part((const real *)tensor + at, n);
    wide v;
    UNROLLED for (int i = 0; i < WIDE_LANES; i++) v[i] = part[i];
    return v;
}

INLINE void sum_band(double *sums, double *products, const double *centres, Batch b, ptrdiff_t at,
                     ptrdiff_t end, ptrdiff_t n) {
    const double low = (real)b.low, high = (real)b.high;
    wide centre, sum, product;
    memcpy(&centre, centres, sizeof centre);
    memcpy(&sum, sums, sizeof sum), memcpy(&product, products, sizeof product);
    for (; at < end; at += b.columns) {
        const wide d = load_wide_n(b.x, at, n) - centre;
        wide g = b.dy ? load_wide_n(b.dy, at, n) : d;
        if (b.y) {
            const wide y = load_wide_n(b.y, at, n);
            g = UNCLIPPED(g, y, low, high);
        }
        sum += g, product += g * d;
    }
    memcpy(sums, &sum, sizeof sum), memcpy(products, &product, sizeof product);
}

INLINE void sum_bands(double *sums, double *products, const double *centres, Batch b,
                      ptrdiff_t first, ptrdiff_t end) {
    for (; first < end; first += SUMMED_ROWS) {
        const ptrdiff_t at = first * b.columns, stop = MIN(first + SUMMED_ROWS, end) * b.columns;
        ptrdiff_t i = 0;
#define SUM_BAND(n) sum_band(sums + i, products + i, centres + i, b, at + i, stop, n)
        for (; i + WIDE_LANES <= b.columns; i += WIDE_LANES) SUM_BAND(WIDE_LANES);
        if (i < b.columns) SUM_BAND(b.columns - i);
    }
}

static void batch_sums(double *sums, double *products, const double *centres, const Batch *batch,
                       ptrdiff_t first, ptrdiff_t end) {
    const Batch only_x = {.x = batch->x, .columns = batch->columns};
    if (batch->dy) sum_bands(sums, products, centres, *batch, first, end);
    else sum_bands(sums, products, centres, only_x, first, end);
}

#define COLUMN(vector) load_n((const real *)b.vector + i, n)
#define ELEMENT(tensor) load_n((const real *)b.tensor + at + i, n)
#define EACH_ELEMENT(...)                                                                          \
    for (ptrdiff_t at = first * b.columns; at < end * b.columns; at += b.columns)                  \
        EACH_VECTOR(b.columns, __VA_ARGS__)

static void batch_normalise(void *out, const Batch *batch, ptrdiff_t first, ptrdiff_t end) {
    const Batch b = *batch;
    const vec low = splat(b.low), high = splat(b.high);
    EACH_ELEMENT({
        vec v = (ELEMENT(x) - COLUMN(mean)) * COLUMN(scale) + COLUMN(shift);
        if (b.residual) v += ELEMENT(residual);
        store_n((real *)out + at + i, choose(v > high, high, greater(low, v)), n);
    });
}

static void batch_grad(void *dx, const Batch *batch, ptrdiff_t first, ptrdiff_t end) {
    const Batch b = *batch;
    const vec low = splat(b.low), high = splat(b.high);
    EACH_ELEMENT({
        vec g = ELEMENT(dy);
        if (b.y) {
            const vec y = ELEMENT(y);
            g = UNCLIPPED(g, y, low, high);
        }
        if (b.slope) g -= COLUMN(shift) + (ELEMENT(x) - COLUMN(mean)) * COLUMN(slope);
        store_n((real *)dx + at + i, g * COLUMN(scale), n);
    });
}
