/* The register tiles of matrix products. Their shapes are constants after inlining, so the
 * compiler unrolls the loops over them and keeps every sum in a register. */

enum { TILE_COLUMNS = TILE_VECTORS * LANES, MOST_VECTORS = 8, DOT_COLUMNS = 4 };
/* From so many terms on, a tile has time to fetch ahead, and to fetch where it will store. */
enum { FETCHING_DEPTH = 16, STORING_DEPTH = 64, LINE_BYTES = 64 };
/* Evenly spaced terms are taken so many at a time, at constant offsets. That saves a tenth of the
 * instructions, which set the pace when another thread shares the core. For SSE2 and NEON, GCC
 * would spill the sums of such a loop. */
enum { UNROLLS = VECTOR_BYTES > 16, UNROLLED_TERMS = 8 };

/* A TileRow, with its rows looked up. */
typedef struct {
    const real *a[TILE_ROWS];
    real *c[TILE_ROWS];
    real alpha, beta, floor;
} Rows;

INLINE Rows rows_of(const TileRow *s, int rows) {
    Rows found;
    UNROLLED for (int r = 0; r < rows; r++) {
        found.a[r] = row_of(&s->a, r);
        found.c[r] = row_of(&s->c, r);
    }
    found.alpha = s->epilogue.alpha;
    found.beta = s->epilogue.beta;
    found.floor = s->epilogue.relu ? 0 : -INFINITY;
    return found;
}

#define EACH_SUM                                                                                   \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
#define LANES_OF(v) ((v) == vectors - 1 ? last : LANES)
#define IN_BLOCKS(column, block) ((column) / BLOCK_LANES * (block) + (column) % BLOCK_LANES)

INLINE void fetch_meanwhile(const TileRow *s, const Rows *at, size_t column, int rows,
                            int vectors) {
    at = hidden(at);
    if (s->depth >= STORING_DEPTH) EACH_SUM if (v * VECTOR_BYTES % LINE_BYTES == 0)
        __builtin_prefetch(at->c[r] + column + v * LANES, 1);
    for (ptrdiff_t i = 0; i < s->ahead.size; i += LINE_BYTES)
        __builtin_prefetch(s->ahead.start + column / TILE_COLUMNS * s->ahead.size + i, 0, 2);
}

typedef vec TileSums[THIN_TILE_ROWS][MOST_VECTORS];

/* Adds one term to a tile of whole vectors, in an unrolled loop. Its b has blocks so far apart. */
INLINE void add_term(TileSums sum, const real *const *a, ptrdiff_t k, const real *b,
                     ptrdiff_t block, int rows) {
    vec part[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) part[v] = load(b + IN_BLOCKS(v * LANES, block));
    const int vectors = TILE_VECTORS;
    EACH_SUM sum[r][v] = accumulated(sum[r][v], splat(a[r][k]), part[v]);
}

/* Adds the terms of a whole tile and a packed b, and returns how many. A few may be left. */
INLINE ptrdiff_t add_packed_terms(TileSums sum, const Rows *at, const real *b, ptrdiff_t depth,
                                  ptrdiff_t step) {
    const ptrdiff_t count = depth & -UNROLLED_TERMS;
    const real *end = b + count * TILE_COLUMNS;
    for (ptrdiff_t k = 0; b != end; k = hidden_index(k))
        UNROLLED for (int i = 0; i < UNROLLED_TERMS; i++, k += step, b += TILE_COLUMNS) {
            if (!__builtin_constant_p(step)) k = hidden_index(k);
            add_term(sum, at->a, k, b, BLOCK_LANES, TILE_ROWS);
        }
    return count;
}

/* One tile of `rows` by `vectors`, whose last vector has `last` lanes. */
INLINE void tile(const TileRow *s, const Rows *at, const real *b, ptrdiff_t column, int rows,
                 int vectors, ptrdiff_t last, ptrdiff_t step, bool packed) {
    if (s->depth >= FETCHING_DEPTH) fetch_meanwhile(s, at, column, rows, vectors);
    ptrdiff_t done = 0;
    TileSums sum;
    EACH_SUM sum[r][v] = splat(0);
    if (packed) done = add_packed_terms(sum, at, b, s->depth, step);
    const ptrdiff_t *offset = s->b.offsets + done, *end = s->b.offsets + s->depth;
    _Pragma("GCC unroll 2") for (ptrdiff_t k = done * step; offset != end; offset++, k += step) {
        const real *row = b + *offset;
        vec part[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) part[v] = load_n(row + v * LANES, LANES_OF(v));
        EACH_SUM sum[r][v] += splat(at->a[r][k]) * part[v];
    }

    /* Read only now, what the epilogue needs takes no registers from the loop. */
    const Rows late = *(const Rows *)hidden(at);
    const real *row_bias = (const real *)s->epilogue.row_bias;
    const real *column_bias = (const real *)s->epilogue.column_bias;
    if (late.alpha != 1) EACH_SUM sum[r][v] *= late.alpha;
    if (row_bias) EACH_SUM sum[r][v] += row_bias[r];
    if (column_bias) EACH_SUM sum[r][v] += load_n(column_bias + column + v * LANES, LANES_OF(v));
    if (s->epilogue.beta == 0) {
        if (s->epilogue.relu) EACH_SUM sum[r][v] = greater(splat(0), sum[r][v]);
        EACH_SUM store_n(late.c[r] + column + v * LANES, sum[r][v], LANES_OF(v));
        return;
    }
    /* Each vector is stored before the next is loaded, since rows may overlap. */
    EACH_SUM {
        real *c = late.c[r] + column + v * LANES;
        vec total = sum[r][v] + late.beta * load_n(c, LANES_OF(v));
        store_n(c, greater(splat(late.floor), total), LANES_OF(v));
    }
}

/* Whole tiles of a packed b. In a loop, they would lose a register to what the compiler hoists. */
#define PACKED_TILE(name, step)                                                                    \
    static __attribute__((noinline)) void name(const TileRow *s, const Rows *at, const real *b,    \
                                               ptrdiff_t column) {                                 \
        tile(s, at, b, column, TILE_ROWS, TILE_VECTORS, LANES, step, true);                        \
    }
PACKED_TILE(plain_tile, 1)
PACKED_TILE(transposed_tile, s->term_stride)

INLINE void sweep(const TileRow *s, int rows) {
    const Rows at = rows_of(s, rows);
    const real *b = (const real *)s->b.data;
    const ptrdiff_t columns = s->columns, step = s->term_stride;
    ptrdiff_t j = 0;

    if (UNROLLS && rows == TILE_ROWS && s->b.stride == TILE_COLUMNS)
        for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS, b += s->panel_stride)
            (step == 1 ? plain_tile : transposed_tile)(s, &at, b, j);

    /* With one or two rows, only a wider tile has enough sums to hide the latency of adding. */
    const int wide = MOST_VECTORS / rows;
    if (wide > TILE_VECTORS && wide % TILE_VECTORS == 0 && s->panel_stride == TILE_COLUMNS)
        for (; j + wide * LANES <= columns; j += wide * LANES, b += wide * LANES)
            tile(s, &at, b, j, rows, wide, LANES, step, false);

    for (; j + TILE_COLUMNS <= columns; j += TILE_COLUMNS, b += s->panel_stride)
        tile(s, &at, b, j, rows, TILE_VECTORS, LANES, step, false);

    const ptrdiff_t left = columns - j;
#define RAGGED(vectors)                                                                            \
    if (vectors <= TILE_VECTORS && (left + LANES - 1) / LANES == vectors)                          \
    tile(s, &at, b, j, rows, vectors, left - (vectors - 1) * LANES, step, false)
    RAGGED(1);
    RAGGED(2);
    RAGGED(3);
    RAGGED(4);
}

/* Each height is a function of its own, which keeps register allocation simple. */
#define SWEEP(rows)                                                                                \
    static void sweep_##rows(const TileRow *s) { sweep(s, rows); }
SWEEP(1) SWEEP(2) SWEEP(3) SWEEP(4) SWEEP(5) SWEEP(6)

static void tile_row(const TileRow *s) {
    static void (*const sweeps[])(const TileRow *) = {sweep_1, sweep_2, sweep_3,
                                                    sweep_4, sweep_5, sweep_6};
    sweeps[s->rows - 1](s);
}

typedef vec DotSums[DOT_ROWS][DOT_COLUMNS];

INLINE void dot_step(DotSums sum, const Rows *at, const real **b, ptrdiff_t k, int rows,
                     int vectors, ptrdiff_t n) {
    vec a[DOT_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) a[r] = in_register(load_n(at->a[r] + k, n));
    UNROLLED for (int v = 0; v < vectors; v++) {
        const vec part = in_register(load_n(b[v] + k, n));
        UNROLLED for (int r = 0; r < rows; r++) sum[r][v] += a[r] * part;
    }
}

/* The dot products of `rows` rows of a with `vectors` rows of b, a vector of terms at a time. */
INLINE void dot_tile(const TileRow *s, const Rows *at, ptrdiff_t column, int rows, int vectors) {
    const real *b[DOT_COLUMNS];
    UNROLLED for (int v = 0; v < vectors; v++) b[v] = row_of(&s->b, column + v);
    DotSums sum, second;
    EACH_SUM sum[r][v] = second[r][v] = splat(0);
    ptrdiff_t k = 0;
    if (rows * vectors <= 4) {
        for (; k + 2 * LANES <= s->depth; k += 2 * LANES) {
            dot_step(sum, at, b, k, rows, vectors, LANES);
            dot_step(second, at, b, k + LANES, rows, vectors, LANES);
        }
        EACH_SUM sum[r][v] += second[r][v];
    }
    for (; k + LANES <= s->depth; k += LANES) dot_step(sum, at, b, k, rows, vectors, LANES);
    if (k < s->depth) dot_step(sum, at, b, k, rows, vectors, s->depth - k);

    const real *row_bias = (const real *)s->epilogue.row_bias;
    const real *column_bias = (const real *)s->epilogue.column_bias;
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v += GROUP) {
        const int n = MIN(vectors - v, GROUP);
        real *c = at->c[r] + column + v;
        vec total = at->alpha * lane_sums(sum[r] + v, n);
        if (row_bias) total += row_bias[r];
        if (column_bias) total += load_part(column_bias + column + v, n);
        if (s->epilogue.beta != 0) total += at->beta * load_part(c, n);
        total = greater(splat(at->floor), total);
        memcpy(c, &total, n * sizeof(real));
    }
}

INLINE void dot_sweep(const TileRow *s, int rows) {
    const Rows at = rows_of(s, rows);
    for (ptrdiff_t j = 0, left; (left = s->columns - j) > 0;) {
        /* Ending in tiles of three is quicker than ending in a tile of one or two. */
        const int vectors = left == 5 || left == 6 || left == 9 ? 3 : MIN(left, DOT_COLUMNS);
        for (ptrdiff_t i = 0; i < vectors * s->ahead.size; i += LINE_BYTES)
            __builtin_prefetch(s->ahead.start + j * s->ahead.size + i, 0, 2);
        if (vectors == 4) dot_tile(s, &at, j, rows, 4);
        else if (vectors == 3) dot_tile(s, &at, j, rows, 3);
        else if (vectors == 2) dot_tile(s, &at, j, rows, 2);
        else dot_tile(s, &at, j, rows, 1);
        j += vectors;
    }
}

static void dots(const TileRow *s) {
    if (s->rows == 3) dot_sweep(s, 3);
    else if (s->rows == 2) dot_sweep(s, 2);
    else dot_sweep(s, 1);
}
