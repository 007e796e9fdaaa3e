/* Products whose a is scattered. The sums of a tile stay in registers, as in product.h. */

INLINE bool clips(const Finish *f) { return f->low > -INFINITY || f->high < INFINITY; }
INLINE vec clipped(vec v, real low, real high) {
    return lesser(splat(high), greater(splat(low), v));
}

/* Finishes the n elements that lie `at` in c, from that column on. */
INLINE void finish(real *c, ptrdiff_t at, ptrdiff_t column, vec v, ptrdiff_t n, const Finish *f) {
    if (f->addend) v += load_part((const real *)f->addend + at, n);
    if (f->bias) v += load_part((const real *)f->bias + column, n);
    store_part(c + at, clipped(v, f->low, f->high), n);
}

/* Some rows and columns of a panel. */
typedef struct {
    ptrdiff_t top, end, column, columns;
    Ahead ahead;
    ptrdiff_t run; /* that the next tile fetches from */
} Descent;

static __attribute__((noinline)) void finish_ragged(const Panel *p, const Descent *d, ptrdiff_t top,
                                                    ptrdiff_t rows, const vec *sums) {
    for (ptrdiff_t r = top; r < top + rows; r++) {
        const ptrdiff_t at = row_offset(&p->c, r) + d->column;
        for (ptrdiff_t j = 0; j < d->columns; j += LANES)
            finish((real *)p->c.data, at + j, d->column + j, *sums++, MIN(d->columns - j, LANES),
                   &p->finish);
    }
}

/* A long sum leaves time to fetch what it will be added to, and where it will be stored. */
enum { LONG_DEPTH = 128 };
INLINE void fetch_results(const Panel *p, ptrdiff_t top, int rows, ptrdiff_t column, int vectors) {
    const real *c = (const real *)p->c.data, *addend = (const real *)p->finish.addend;
    for (int r = 0; r < rows; r++) {
        const ptrdiff_t at = row_offset(&p->c, top + r) + column;
        UNROLLED for (int j = 0; j < vectors * LANES; j += 64 / sizeof(real)) {
            __builtin_prefetch(c + at + j);
            if (addend) __builtin_prefetch(addend + at + j);
        }
    }
}

/* Consecutive terms fetch ahead once for so many, if that passes over no cache line. */
enum { TERMS_PER_FETCH = 4 };

/* A last tile that has too few rows repeats one, and does not store it. */
INLINE void descend(const Panel *p, Descent *d, int rows, int vectors, bool by_lane) {
    const ptrdiff_t b_step = by_lane ? p->b_step : BLOCK_LANES, block = p->b_block;
    const real *addend = (const real *)p->finish.addend, *bias = (const real *)p->finish.bias;
    const bool clip = clips(&p->finish);
    for (ptrdiff_t top = d->top; top < d->end; top += rows) {
        const ptrdiff_t last = MIN(rows, d->end - top) - 1, ahead_step = d->ahead.step;
        const real *a[THIN_TILE_ROWS], *b = (const real *)p->b + IN_BLOCKS(d->column, block);
        UNROLLED for (int r = 0; r < rows; r++)
            a[r] = hidden((const real *)p->a + by_lane * d->column + p->rows[top + MIN(r, last)]);
        uintptr_t ahead = (uintptr_t)d->ahead.start + d->run * d->ahead.stride;
        if (++d->run >= d->ahead.runs) d->run = 0, d->ahead.start += p->depth * ahead_step;

        TileSums sum;
        EACH_SUM sum[r][v] = splat(0);
        if (!by_lane && p->depth >= LONG_DEPTH) fetch_results(p, top, last + 1, d->column, vectors);
        const ptrdiff_t *term = p->terms, *end = term + p->depth;
        const bool unrolls = UNROLLS && !by_lane && vectors == TILE_VECTORS && rows > FLAT_ROWS;
        if (unrolls && p->consecutive && ahead_step * TERMS_PER_FETCH <= LINE_BYTES) {
            const ptrdiff_t count = p->depth & -UNROLLED_TERMS;
            for (ptrdiff_t k = 0; k != count; k = hidden_index(k + UNROLLED_TERMS))
                UNROLLED for (int i = 0; i < UNROLLED_TERMS; i++, b += BLOCK_LANES) {
                    if (i % TERMS_PER_FETCH == 0) {
                        __builtin_prefetch((const void *)ahead, 0, 2);
                        ahead += ahead_step * TERMS_PER_FETCH;
                    }
                    add_term(sum, a, k + i, b, block, rows);
                }
            term += count;
        }
        _Pragma("GCC unroll 2") for (; term != end; term++, b += b_step, ahead += ahead_step) {
            const ptrdiff_t k = *term;
            vec part[MOST_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++)
                part[v] = load(b + IN_BLOCKS(v * LANES, block));
            if (!by_lane && vectors > 1 && rows > FLAT_ROWS)
                __builtin_prefetch((const void *)ahead, 0, 2);
            EACH_SUM sum[r][v] += (by_lane ? load(a[r] + k + v * LANES) : splat(a[r][k])) * part[v];
        }

        if (d->columns < vectors * LANES) {
            vec spilled[THIN_TILE_ROWS * TILE_VECTORS];
            EACH_SUM spilled[r * vectors + v] = sum[r][v];
            finish_ragged(p, d, top, last + 1, spilled);
            continue;
        }
        ptrdiff_t at[THIN_TILE_ROWS];
        UNROLLED for (int r = 0; r < rows; r++)
            at[r] = row_offset(&p->c, top + MIN(r, last)) + d->column;
        if (addend) EACH_SUM sum[r][v] += load(addend + at[r] + v * LANES);
        if (bias) EACH_SUM sum[r][v] += load(bias + d->column + v * LANES);
        if (clip) EACH_SUM sum[r][v] = clipped(sum[r][v], p->finish.low, p->finish.high);
        real *c = (real *)p->c.data;
        EACH_SUM store(c + at[r] + v * LANES, sum[r][v]);
    }
}

/* Each shape is a function of its own, which keeps register allocation simple. */
#define DESCEND(name, rows, vectors, by_lane)                                                      \
    static __attribute__((noinline)) void name(const Panel *p, Descent *d) {                       \
        if (vectors <= TILE_VECTORS) descend(p, d, rows, MIN(vectors, TILE_VECTORS), by_lane);     \
    }
enum { LOW_ROWS = 4 };
DESCEND(descend_1, THIN_TILE_ROWS, 1, false)
DESCEND(descend_2, TILE_ROWS, 2, false)
DESCEND(descend_3, TILE_ROWS, 3, false)
DESCEND(descend_4, TILE_ROWS, 4, false)
DESCEND(descend_low_2, LOW_ROWS, 2, false)
DESCEND(descend_low_4, LOW_ROWS, 4, false)
DESCEND(descend_lanes, THIN_TILE_ROWS, 1, true)
DESCEND(descend_wide_lanes, TILE_ROWS, TILE_VECTORS, true)

/* One or two rows wait for b, which memory delivers best as several streams, with no prefetching.
 * So their tiles cross as many blocks as they have registers for, and narrow towards the end. */
enum { FLAT_VECTORS = MIN(FLAT_COLUMNS / LANES, MOST_VECTORS) };
#define FLAT(name, rows, vectors)                                                                  \
    static __attribute__((noinline)) void name(const Panel *p, Descent *d) {                       \
        d->columns = (vectors) * LANES;                                                            \
        for (; d->column + d->columns <= p->columns; d->column += d->columns)                      \
            descend(p, d, rows, vectors, false);                                                   \
    }
FLAT(cross_1, 1, FLAT_VECTORS)
FLAT(cross_1_half, 1, FLAT_VECTORS / 2)
FLAT(cross_2, 2, MIN(FLAT_VECTORS, 2 * TILE_VECTORS))

static void panel(const Panel *p) {
    static void (*const descents[])(const Panel *, Descent *) = {descend_1, descend_2, descend_3,
                                                                 descend_4};
    /* One or two low tiles at the end waste at most one row. */
    static const int low_rows[TILE_ROWS] = {0, 7, 8, 3, 4, 0};
    const ptrdiff_t high = p->count - MIN(low_rows[p->count % TILE_ROWS], p->count);
    Descent d = {.ahead = p->ahead};
    if (!d.ahead.start) d.ahead = (Ahead){p->b};
    d.end = p->count;
    if (p->count == 1) cross_1(p, &d), cross_1_half(p, &d);
    if (p->count == 2) cross_2(p, &d);
    for (ptrdiff_t left; (left = p->columns - d.column) > 0; d.column += d.columns) {
        /* Tiles of three vectors and two are quicker than of four and one. */
        const bool five = LANES == BLOCK_LANES && left > TILE_COLUMNS && left <= 5 * LANES;
        d.columns = MIN(left, five ? 3 * LANES : TILE_COLUMNS);
        const int vectors = (d.columns + LANES - 1) / LANES;
        d.top = 0, d.end = vectors % 2 ? p->count : high;
        descents[vectors - 1](p, &d);
        d.top = d.end, d.end = p->count;
        if (d.top < d.end) (vectors == 2 ? descend_low_2 : descend_low_4)(p, &d);
    }
}

static void lanewise(const Panel *p) {
    Descent d = {.end = p->count, .ahead = {p->b}};
    for (ptrdiff_t left; (left = p->columns - d.column) > 0; d.column += d.columns) {
        const bool wide = left >= TILE_COLUMNS && p->count > THIN_TILE_ROWS;
        d.columns = wide ? TILE_COLUMNS : MIN(left, LANES);
        (wide ? descend_wide_lanes : descend_lanes)(p, &d);
    }
}
