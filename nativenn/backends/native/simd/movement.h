/* Moves that need shuffles: transposing, and reading or writing every second element. */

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
            zipped[i] = SHUFFLE(v[low], v[low + HALF_GROUP], ZIP, 0);
            zipped[i + 1] = SHUFFLE(v[low], v[low + HALF_GROUP], ZIP, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
    EXCHANGE(2) EXCHANGE(4) EXCHANGE(8)
}

/* The tile of src that starts at that row and column. */
INLINE void transpose_tile(Matrix dst, Matrix src, ptrdiff_t top, ptrdiff_t left, ptrdiff_t rows,
                           ptrdiff_t columns, bool add, real beta) {
    vec v[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
        v[i] = load_n(row_of(&src, top + MIN(i, rows - 1)) + left, columns);
    transpose_vectors(v);
    UNROLLED for (int j = 0; j < LANES; j++) if (j < columns) {
        real *to = row_of(&dst, left + j) + top;
        store_n(to, add ? v[j] + beta * load_n(to, rows) : v[j], rows);
    }
}

INLINE Matrix moved(Matrix m, ptrdiff_t rows, ptrdiff_t columns) {
    if (m.offsets) m.offsets += rows;
    else columns += rows * m.stride;
    m.data += columns * sizeof(real);
    return m;
}

/* Tiles over `length` elements down or across. The last one overlaps the one before it. */
INLINE void transpose_line(Matrix dst, Matrix src, ptrdiff_t line, ptrdiff_t length, bool down) {
    src = moved(src, !down * line, down * line), dst = moved(dst, down * line, !down * line);
    for (ptrdiff_t left = length - LANES;; ) {
        transpose_tile(dst, src, 0, 0, LANES, LANES, false, 0);
        if (!left) return;
        const ptrdiff_t step = MIN(left, LANES);
        src = moved(src, down * step, !down * step), dst = moved(dst, !down * step, down * step);
        left -= step;
    }
}

/* These two tell the compiler whether a matrix has a table. */
INLINE Matrix regular(const Matrix *m) { return (Matrix){m->data, m->stride, NULL}; }
INLINE Matrix listed(const Matrix *m) {
    if (!m->offsets) __builtin_unreachable();
    return *m;
}

/* At most one of the matrices has a table of offsets. */
static void transpose(const Matrix *dst, const Matrix *src, ptrdiff_t rows, ptrdiff_t columns,
                      double beta) {
    if (beta != 0 || rows < LANES || columns < LANES) {
        const Matrix to = *dst, from = *src;
        for (ptrdiff_t top = 0; top < rows; top += LANES) {
            const ptrdiff_t height = MIN(rows - top, LANES);
            EACH_VECTOR(columns, transpose_tile(to, from, top, i, height, n, beta != 0, beta));
        }
        return;
    }
    /* A vector's worth of long rows fits in the ways of a cache, whatever their stride. */
    const bool down = columns <= TILE_VECTORS * LANES && rows > columns && !dst->offsets;
    const ptrdiff_t lines = down ? columns : rows;
    for (ptrdiff_t i = 0; i < lines; i += LANES) {
        const ptrdiff_t line = MIN(i, lines - LANES);
        if (down && src->offsets) transpose_line(regular(dst), listed(src), line, rows, true);
        else if (down) transpose_line(regular(dst), regular(src), line, rows, true);
        else if (dst->offsets) transpose_line(listed(dst), regular(src), line, columns, false);
        else transpose_line(regular(dst), *src, line, columns, false);
    }
}

/* With a step of 2, lanes come in an order that needs no shuffle across groups: each group has
 * HALF_GROUP elements from the first half, then as many from the second. Lane-wise work needs no
 * other order, so `in_order` runs once on its result, and `as_loaded` is its inverse. */
#define IS_LATE(i) (i % GROUP / HALF_GROUP)
#define EVERY_SECOND(i, _) (i / GROUP * GROUP + i % HALF_GROUP * 2 + IS_LATE(i) * (LANES + 1))
#define HELD_BY(i, _) (IS_LATE(i) * LANES / 2 + i / GROUP * HALF_GROUP + i % HALF_GROUP)
#define HOLDER_OF(i, _)                                                                            \
    (i % (LANES / 2) / HALF_GROUP * GROUP + i / (LANES / 2) * HALF_GROUP + i % HALF_GROUP)
#define SPACED(i, step) (i < n ? p[i * (step)] : 0)

INLINE vec in_order(vec v, ptrdiff_t step) { return step == 2 ? SHUFFLE(v, v, HOLDER_OF, 0) : v; }
INLINE vec as_loaded(vec v) { return SHUFFLE(v, v, HELD_BY, 0); }

/* Loads p[0], p[step], ..., n of them, and touches nothing beyond the last. */
INLINE vec load_spaced(const real *p, ptrdiff_t step, ptrdiff_t n) {
    if (step == 1) return load_n(p, n);
    if (step != 2) return (vec){EACH_LANE(SPACED, step)};
    const ptrdiff_t span = 2 * n - 1;
    const vec low = load_n(p, MIN(span, LANES));
    const vec high = load_n(p + LANES - 1, span > LANES ? span - LANES + 1 : 0);
    return SHUFFLE(low, high, EVERY_SECOND, 0);
}

/* The same vector in each of `rows` rows of a Spacing. */
typedef struct {
    real *dense, *spaced;
    ptrdiff_t dense_stride, spaced_stride, step, n;
    int rows;
} Stack;

enum { STACK_ROWS = 4 };

#define EACH_ROW UNROLLED for (int r = 0; r < at.rows; r++)

INLINE vec read_row(Stack at, int r, ptrdiff_t offset) {
    return load_spaced(at.spaced + offset + r * at.spaced_stride, at.step, at.n);
}

INLINE void write_row(Stack at, int r, vec v) {
    store_n(at.dense + r * at.dense_stride, in_order(v, at.step), at.n);
}

/* Runs a statement for each Stack `at`. A row's last vector overlaps the one before it, which is
 * quicker than masking, so the statement must not mind running twice on an element. */
#define AT(s, spacing, height, column, lanes, ...)                                                 \
    do {                                                                                           \
        const Stack at = {(real *)s.dense + top * s.dense_stride + (column),                       \
                          (real *)s.spaced + top * s.spaced_stride + (column) * (spacing),         \
                          s.dense_stride, s.spaced_stride, spacing, lanes, height};                \
        __VA_ARGS__;                                                                               \
    } while (0)
#define ACROSS(s, spacing, height, ...)                                                            \
    for (; top + height <= s.rows; top += height)                                                  \
        if (s.columns < LANES) AT(s, spacing, height, 0, s.columns, __VA_ARGS__);                  \
        else                                                                                       \
            for (ptrdiff_t i = 0; i < s.columns; i += LANES)                                       \
                AT(s, spacing, height, MIN(i, s.columns - LANES), LANES, __VA_ARGS__)
#define EACH_STACK(s, spacing, ...)                                                                \
    do {                                                                                           \
        ptrdiff_t top = 0;                                                                         \
        ACROSS(s, spacing, STACK_ROWS, __VA_ARGS__);                                               \
        ACROSS(s, spacing, 1, __VA_ARGS__);                                                        \
    } while (0)

/* Runs a macro of (s, step, ...), compiled apart for the steps that have vector loads. */
#define BY_STEP(loop, spacing, ...)                                                                \
    do {                                                                                           \
        const Spacing s = *(spacing);                                                              \
        if (s.step == 1) loop(s, 1, __VA_ARGS__);                                                  \
        else if (s.step == 2) loop(s, 2, __VA_ARGS__);                                             \
        else loop(s, s.step, __VA_ARGS__);                                                         \
    } while (0)

static void fill(void *out, const void *element, ptrdiff_t length) {
    const vec v = splat(*(const real *)element);
    EACH_VECTOR(length, store_n((real *)out + i, v, n));
}

static void gather(const Spacing *spacing) {
    BY_STEP(EACH_STACK, spacing, EACH_ROW write_row(at, r, read_row(at, r, 0)));
}

#define SPREAD(i, half) (i % 2 * LANES + (half) * LANES / 2 + i / 2)

/* Adds v to every second one of `span` elements. The others get -0, which changes nothing. */
INLINE void add_spread(real *p, vec v, ptrdiff_t span) {
    const vec nothing = splat(-0.0);
    const ptrdiff_t low = MIN(span, LANES), high = span - low;
    store_n(p, load_n(p, low) + SHUFFLE(v, nothing, SPREAD, 0), low);
    if (high) store_n(p + LANES, load_n(p + LANES, high) + SHUFFLE(v, nothing, SPREAD, 1), high);
}

/* Short rows go in pieces, since a masked store would hold up the load of the next row. */
#define ADD_PIECE(length)                                                                          \
    if (length < LANES && s.columns & length) {                                                    \
        real __attribute__((vector_size(length * sizeof(real)))) a, b;                             \
        memcpy(&a, to + i, sizeof a), memcpy(&b, from + i, sizeof b);                              \
        a += b;                                                                                    \
        memcpy(to + i, &a, sizeof a), i += length;                                                 \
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
        } else if (s.step == 1) {
            ADD_PIECE(8) ADD_PIECE(4) ADD_PIECE(2)
            if (s.columns & 1) to[i] += from[i];
        } else if (s.step == 2 && end >= 0) {
            for (; i < end; i += LANES) add_spread(to + 2 * i, load(from + i), 2 * LANES);
            add_spread(to + 2 * i, load_part(from + i, s.columns - i), 2 * (s.columns - i) - 1);
        } else {
            for (; i < s.columns; i++) to[i * s.step] += from[i];
        }
    }
}

enum { BLEND_VECTORS = 4, BLEND_BLOCK = 64 };

INLINE void blend_tile(real *to, const real *from, ptrdiff_t stride, const ptrdiff_t *indices,
                       const real *weights, ptrdiff_t taps, bool add, int vectors, ptrdiff_t n) {
    vec sum[BLEND_VECTORS];
#define EACH_PART UNROLLED for (int v = 0; v < vectors; v++)
#define TERM(t) (weights[t] * load_n(from + indices[t] * stride + v * LANES, n))
    EACH_PART sum[v] = TERM(0);
    for (ptrdiff_t t = 1; t < taps; t++) EACH_PART sum[v] += TERM(t);
    EACH_PART store_n(to + v * LANES, add ? sum[v] + load_n(to + v * LANES, n) : sum[v], n);
}

INLINE void blend_row(real *to, const real *from, ptrdiff_t stride, const ptrdiff_t *indices,
                      const real *weights, ptrdiff_t taps, bool add, ptrdiff_t columns) {
    const ptrdiff_t wide = BLEND_VECTORS * LANES;
    for (; columns >= wide; columns -= wide, to += wide, from += wide)
        blend_tile(to, from, stride, indices, weights, taps, add, BLEND_VECTORS, LANES);
    EACH_VECTOR(columns, blend_tile(to + i, from + i, stride, indices, weights, taps, add, 1, n));
}

/* Neither matrix has a table of offsets. A long sum goes in blocks, so that it does not drift. */
static void blend(const Matrix *dst, const Matrix *src, const Taps *matrix, ptrdiff_t first,
                  ptrdiff_t rows, ptrdiff_t columns) {
    const Taps all = *matrix;
    const ptrdiff_t stride = src->stride, dst_stride = dst->stride;
    const real *from = (const real *)src->data - first * stride;
    real *to = (real *)dst->data;
    for (ptrdiff_t r = 0; r < rows; r++, to += dst_stride) {
        const ptrdiff_t start = all.starts[r], end = all.starts[r + 1];
#define BLEND(t, taps, add)                                                                        \
    blend_row(to, from, stride, all.indices + t, (const real *)all.weights + t, taps, add, columns)
        if (end == start) memset(to, 0, columns * sizeof(real));
        else if (end - start == 1) BLEND(start, 1, false);
        else if (end - start == 2) BLEND(start, 2, false);
        else if (end - start <= BLEND_BLOCK) BLEND(start, end - start, false);
        else for (ptrdiff_t t = start; t < end; t += BLEND_BLOCK)
            BLEND(t, MIN(end - t, BLEND_BLOCK), t > start);
    }
}
