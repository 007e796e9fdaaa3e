/* Moves that need shuffles: transposing, and reading or writing every second element. */

/* x86 shuffles are cheap within each 16 bytes of a vector, which hold GROUP lanes. */
enum { GROUP = 16 / sizeof(real) };
#define ZIP(i, half) (i / GROUP * GROUP + (half) * GROUP / 2 + i % GROUP / 2 + i % 2 * LANES)
#define KEEP_LOW(i, h) (i & (h) ? LANES + (i ^ (h) % LANES) : i)
#define KEEP_HIGH(i, h) (i & (h) ? LANES + i : i ^ (h) % LANES)

/* Swaps the off-diagonal blocks of h by h lanes. */
#define EXCHANGE(h)                                                                                \
    if (GROUP <= h && h < LANES) UNROLLED for (int i = 0; i < LANES; i++) if (!(i & h)) {          \
        const vec a = v[i], b = v[i ^ h % LANES];                                                  \
        v[i] = SHUFFLE(a, b, KEEP_LOW, h);                                                         \
        v[i ^ h % LANES] = SHUFFLE(a, b, KEEP_HIGH, h);                                            \
    }

INLINE void transpose_vectors(vec v[LANES]) {
    /* Zipping the two halves of each GROUP vectors, log2(GROUP) times, transposes each group. */
    UNROLLED for (int round = 1; round < GROUP; round *= 2) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            const int low = i / GROUP * GROUP + i % GROUP / 2;
            zipped[i] = SHUFFLE(v[low], v[low + GROUP / 2], ZIP, 0);
            zipped[i + 1] = SHUFFLE(v[low], v[low + GROUP / 2], ZIP, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
    EXCHANGE(2) EXCHANGE(4) EXCHANGE(8)
}

INLINE void transpose_tile(real *dst, ptrdiff_t stride, const real **src, ptrdiff_t column,
                           ptrdiff_t rows, ptrdiff_t columns, bool add, real beta) {
    vec v[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = load_n(src[i] + column, columns);
    transpose_vectors(v);
    UNROLLED for (int j = 0; j < LANES; j++) if (j < columns) {
        real *to = dst + (column + j) * stride;
        store_n(to, add ? v[j] + beta * load_n(to, rows) : v[j], rows);
    }
}

/* dst has no table of offsets. */
static void transpose(const Matrix *dst, const Matrix *src, ptrdiff_t rows, ptrdiff_t columns,
                      double beta) {
    const ptrdiff_t stride = dst->stride;
    for (ptrdiff_t top = 0; top < rows; top += LANES) {
        const ptrdiff_t height = MIN(rows - top, LANES);
        real *to = (real *)dst->data + top;
        const real *from[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) from[i] = row_of(src, top + MIN(i, height - 1));
        if (height == LANES && beta == 0)
            EACH_VECTOR(columns, transpose_tile(to, stride, from, i, LANES, n, false, 0));
        else
            EACH_VECTOR(columns, transpose_tile(to, stride, from, i, height, n, beta != 0, beta));
    }
}

#define EVERY_SECOND(i, _) (2 * i + (i >= LANES / 2))
#define SPACED(i, step) (i < n ? p[i * (step)] : 0)

/* Loads p[0], p[step], ..., n of them, and touches nothing beyond the last. */
INLINE vec load_spaced(const real *p, ptrdiff_t step, ptrdiff_t n) {
    if (step == 1) return load_n(p, n);
    if (step != 2) return (vec){EACH_LANE(SPACED, step)};
    const ptrdiff_t span = 2 * n - 1;
    const vec low = load_n(p, MIN(span, LANES));
    const vec high = load_n(p + LANES - 1, span > LANES ? span - LANES + 1 : 0);
    return SHUFFLE(low, high, EVERY_SECOND, 0);
}

/* Sets each vector of `dense` to an expression of p, step and n: see load_spaced. A row's last
 * vector overlaps the one before it, which is quicker than masking. */
#define FILL_ROWS(s, spacing, ...)                                                                 \
    for (ptrdiff_t r = 0; r < (s).rows; r++) {                                                     \
        real *to = (real *)(s).dense + r * (s).dense_stride;                                       \
        const real *from = (const real *)(s).spaced + r * (s).spaced_stride, *p = from;            \
        const ptrdiff_t step = spacing, end = (s).columns - LANES;                                 \
        if (end < 0) {                                                                             \
            const ptrdiff_t n = (s).columns;                                                       \
            store_part(to, __VA_ARGS__, n);                                                        \
            continue;                                                                              \
        }                                                                                          \
        const ptrdiff_t n = LANES;                                                                 \
        for (ptrdiff_t i = 0; i < end; i += LANES, p += LANES * step) store(to + i, __VA_ARGS__);  \
        p = from + end * step;                                                                     \
        store(to + end, __VA_ARGS__);                                                              \
    }

/* FILL_ROWS, compiled apart for the steps that have vector loads. */
#define FILL(spacing, ...)                                                                         \
    do {                                                                                           \
        const Spacing s = *(spacing);                                                              \
        if (s.step == 1) FILL_ROWS(s, 1, __VA_ARGS__)                                              \
        else if (s.step == 2) FILL_ROWS(s, 2, __VA_ARGS__)                                         \
        else FILL_ROWS(s, s.step, __VA_ARGS__)                                                     \
    } while (0)

static void gather(const Spacing *spacing) { FILL(spacing, load_spaced(p, step, n)); }

#define SPREAD(i, half) (i % 2 * LANES + (half) * LANES / 2 + i / 2)

/* Adds v to every second one of `span` elements. The others get -0, which changes nothing. */
INLINE void add_spread(real *p, vec v, ptrdiff_t span) {
    const vec nothing = splat(-0.0);
    const ptrdiff_t low = MIN(span, LANES), high = span - low;
    store_n(p, load_n(p, low) + SHUFFLE(v, nothing, SPREAD, 0), low);
    if (high) store_n(p + LANES, load_n(p + LANES, high) + SHUFFLE(v, nothing, SPREAD, 1), high);
}

static void scatter_add(const Spacing *spacing) {
    const Spacing s = *spacing;
    const ptrdiff_t end = s.columns - LANES;
    for (ptrdiff_t r = 0; r < s.rows; r++) {
        real *to = (real *)s.spaced + r * s.spaced_stride;
        const real *from = (const real *)s.dense + r * s.dense_stride;
        ptrdiff_t i = 0;
        if (s.step == 1 && end >= 0) {
            const vec last = load(to + end) + load(from + end);
            for (; i < end; i += LANES) store(to + i, load(to + i) + load(from + i));
            store(to + end, last);
        } else if (s.step == 2 && end >= 0) {
            for (; i < end; i += LANES) add_spread(to + 2 * i, load(from + i), 2 * LANES);
            add_spread(to + 2 * i, load_part(from + i, s.columns - i), 2 * (s.columns - i) - 1);
        } else {
            for (; i < s.columns; i++) to[i * s.step] += from[i];
        }
    }
}

enum { BLEND_VECTORS = 4, BLEND_BLOCK = 64 };

/* `vectors` of n lanes each. A long sum goes in blocks, so that it does not drift. */
INLINE void blend_tile(real *to, const real *from, ptrdiff_t stride, const ptrdiff_t *indices,
                       const real *weights, ptrdiff_t first, ptrdiff_t taps, int vectors,
                       ptrdiff_t n) {
    vec total[BLEND_VECTORS], sum[BLEND_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) total[v] = sum[v] = splat(-0.0);
    for (ptrdiff_t t = 0; t < taps; t++) {
        const real *row = from + (indices[t] - first) * stride;
        UNROLLED for (int v = 0; v < vectors; v++)
            sum[v] += weights[t] * load_n(row + v * LANES, n);
        if (__builtin_expect(t % BLEND_BLOCK == BLEND_BLOCK - 1, 0))
            UNROLLED for (int v = 0; v < vectors; v++) total[v] += sum[v], sum[v] = splat(0);
    }
    UNROLLED for (int v = 0; v < vectors; v++)
        store_n(to + v * LANES, taps ? total[v] + sum[v] : splat(0), n);
}

/* Neither matrix has a table of offsets. */
static void blend(const Matrix *dst, const Matrix *src, const Taps *all, ptrdiff_t first,
                  ptrdiff_t rows, ptrdiff_t columns) {
    const real *from = (const real *)src->data;
    const ptrdiff_t stride = src->stride, wide = BLEND_VECTORS * LANES;
    const ptrdiff_t end = columns / wide * wide;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const ptrdiff_t start = all->starts[r], taps = all->starts[r + 1] - start;
        const ptrdiff_t *indices = all->indices + start;
        const real *weights = (const real *)all->weights + start;
        real *to = (real *)dst->data + r * dst->stride;
        for (ptrdiff_t j = 0; j < end; j += wide)
            blend_tile(to + j, from + j, stride, indices, weights, first, taps, BLEND_VECTORS, LANES);
        EACH_VECTOR(columns - end, blend_tile(to + end + i, from + end + i, stride, indices, weights,
                                              first, taps, 1, n));
    }
}
