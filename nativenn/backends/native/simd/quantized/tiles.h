/* Products of a few rows of inputs by panels of weights, and what becomes of their sums.
 *
 * A step reads one lane of each filter. It takes some passes, each of which multiplies a part of
 * the lane by four bytes of each row. The sums of a block stay in registers, and are then added to
 * the tile's in memory, which leaves all the registers to the tile.
 *
 * With AVX-512's VNNI, the products are so quick that those additions would cost a fifth more. There
 * a tile is summed in narrow parts, which leave registers for its own sums too. */

enum { MOST_VECTORS = 4, PANEL_VECTORS = PANEL_FILTERS / LANES, STEP_BYTES = 4 * PANEL_FILTERS };
/* Few rows are bound by memory, and fetch each panel this many bytes ahead. */
enum { STREAM_AHEAD = 1024 };

#define IS_FLOAT(kind) ((kind) == BFLOAT16 || (kind) == FLOAT16)
#define IS_WIDENED(kind) (!IS_FLOAT(kind) && !BYTE_DOT && (!BYTE_PAIRS || (kind) == EXACT))
#define HAS_BLOCKS(kind) ((kind) == INT8 || (kind) == INT4)
#define IS_NARROW(kind, rows) (HAS_BLOCKS(kind) && BYTE_DOT && VECTOR_BYTES == 64 && (rows) > 2)

INLINE words weights_of(const char *p, int pass, WeightKind kind) {
    if (kind == BFLOAT16) return load_halves(p) << 16;
    if (kind == FLOAT16) return (words)load_float16(p);
    const halves lane = (halves)load_words(p);
    if (kind == INT4 && IS_WIDENED(kind)) return (words)(lane >> (pass % 2 * 8 + pass / 2 * 4) & 15);
    if (kind == INT4) return (words)(lane >> 4 * pass & 0x0f0f);
    if (IS_WIDENED(kind)) return (words)(pass ? lane >> 8 : lane & 255);
    return (words)lane ^ DOT_OFFSET * 0x01010101u;
}

INLINE words accumulate(words sum, words w, words x, WeightKind kind) {
    if (IS_FLOAT(kind)) return float_dot(sum, w, x);
    if (IS_WIDENED(kind)) return pair_dot(sum, w, x);
    if (BYTE_DOT) return byte_dot(sum, w, x);
    return kind == INT4 ? nibble_dot(sum, w, x) : wide_pairs(sum, w, x, &SHORT_ONES);
}

INLINE vec block_sum(words held, WeightKind kind) {
    held = in_turn(held);
    return to_float(kind == INT4 && BYTE_PAIRS ? add_halves(held) : held);
}

/* The columns of a tile share out the panel that it fetches ahead. This is a number, since it may
 * pass the end of the weights. */
INLINE uintptr_t share_ahead(const ByteTile *t, ptrdiff_t column) {
    return (uintptr_t)t->ahead + (size_t)(column * t->panel_bytes) / BYTE_TILE_COLUMNS;
}

/* A part is some vectors of columns from `column`, in panels that lie `apart` from each other. */
#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
#define SUM_AT                                                                                     \
    (sums + r * BYTE_TILE_COLUMNS + v / PANEL_VECTORS * apart * PANEL_FILTERS + v % PANEL_VECTORS * LANES)
#define ADD_TO_SUM(a, b)                                                                           \
    if (is_narrow) totals[r][v] = multiply_add(a, b, totals[r][v]);                                \
    else store(SUM_AT, multiply_add(a, b, load(SUM_AT)))

INLINE void tile_part(const ByteTile *t, ptrdiff_t column, ptrdiff_t apart, int rows, int vectors,
                      WeightKind kind) {
    const int lane_bytes = IS_FLOAT(kind) ? 2 : 4, step_bytes = lane_bytes * PANEL_FILTERS;
    const int passes = (kind == INT4 ? 2 : 1) * (IS_WIDENED(kind) ? 2 : 1);
    const bool has_blocks = HAS_BLOCKS(kind), is_narrow = IS_NARROW(kind, rows);
    /* Even a block that is a whole row is padded to a multiple of BLOCK_TERMS. */
    const int unrolled_steps = is_narrow ? BLOCK_TERMS / (4 * passes) : 1;
    const ptrdiff_t panel = column / PANEL_FILTERS, lane = column % PANEL_FILTERS;
    const ptrdiff_t x_stride = t->x_stride, w_stride = apart * t->panel_bytes;
    const ptrdiff_t per_row = t->blocks_per_row, scale_stride = apart * per_row * PANEL_FILTERS;
    const ptrdiff_t block_steps = kind == INT4 ? BLOCK_TERMS / 8 : t->block_steps;
    const char *x = t->x, *w = t->w + panel * t->panel_bytes + lane * lane_bytes;
    uintptr_t ahead = share_ahead(t, column);
    const Block *block = t->blocks;
    const float *scales = t->scales ? t->scales + panel * per_row * PANEL_FILTERS + lane : NULL;
    float *sums = (float *)t->sums + column;
    vec totals[BYTE_TILE_ROWS][MOST_VECTORS] = {0};
    if (!is_narrow && (kind != EXACT || !t->steps)) EACH_SUM store(SUM_AT, (vec){0});

    for (ptrdiff_t left = t->steps; left > 0; left -= block_steps) {
        words held[BYTE_TILE_ROWS][MOST_VECTORS];
        EACH_SUM held[r][v] = all_words(has_blocks ? block[r * per_row].sum : 0);
        const char *end = w + (has_blocks ? block_steps : MIN(left, block_steps)) * step_bytes;
        do UNROLLED for (int step = 0; step < unrolled_steps; step++) {
            if (rows > 2) __builtin_prefetch((const void *)ahead, 0, 2);
            ahead += step_bytes * vectors * LANES / BYTE_TILE_COLUMNS;
            UNROLLED for (int pass = 0; pass < passes; pass++) {
                words weights[MOST_VECTORS];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const char *p = w + v / PANEL_VECTORS * w_stride;
                    if (rows <= 2 && !pass && v % PANEL_VECTORS == 0)
                        __builtin_prefetch((const void *)((uintptr_t)p + STREAM_AHEAD));
                    if (rows > 2 && pass) p = hidden(p); /* loading again saves a register */
                    weights[v] = weights_of(p + v % PANEL_VECTORS * LANES * lane_bytes, pass, kind);
                }
                UNROLLED for (int r = 0; r < rows; r++) {
                    const words inputs = broadcast(x + r * x_stride + 4 * pass);
                    UNROLLED for (int v = 0; v < vectors; v++)
                        held[r][v] = accumulate(held[r][v], weights[v], inputs, kind);
                }
            }
            x += 4 * passes, w += step_bytes;
        } while (w != end);

        if (kind == EXACT) EACH_SUM store_words(SUM_AT, held[r][v]);
        else if (IS_FLOAT(kind)) EACH_SUM store(SUM_AT, (vec)in_turn(held[r][v]) + load(SUM_AT));
        else if (scales) {
            UNROLLED for (int r = 0; r < rows; r++) {
                const vec scale = splat(block[r * per_row].scale);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const float *panel_scales = scales + v / PANEL_VECTORS * scale_stride;
                    if (!r && v % PANEL_VECTORS == 0)
                        __builtin_prefetch((const void *)((uintptr_t)panel_scales + STREAM_AHEAD / 4));
                    const vec part = block_sum(held[r][v], kind) * scale;
                    const vec own = load(panel_scales + v % PANEL_VECTORS * LANES);
                    ADD_TO_SUM(part, own);
                }
            }
            scales += PANEL_FILTERS;
        } else UNROLLED for (int r = 0; r < rows; r++) {
            const vec scale = splat(block[r * per_row].scale);
            UNROLLED for (int v = 0; v < vectors; v++) {
                const vec part = block_sum(held[r][v], kind);
                ADD_TO_SUM(part, scale);
            }
        }
        if (has_blocks) block++;
        sums = (float *)hidden(sums); /* or the compiler would keep these in registers too */
    }
    if (is_narrow) EACH_SUM store(SUM_AT, totals[r][v]);
}

/* Runs `part` on `most` vectors at a time, and on single panels for the rest. One row's parts take
 * panels from far apart, so that the weights come in several long streams, as memory likes best. */
#define EACH_PART(part, t, rows, most, ...)                                                        \
    do {                                                                                           \
        const ptrdiff_t width = (most) * LANES, step = (rows) == 1 ? PANEL_FILTERS : width;        \
        const ptrdiff_t parts = (t->columns + MIN(width, PANEL_FILTERS) - 1) / width;              \
        for (ptrdiff_t i = 0; i < parts; i++)                                                      \
            part(t, i * step, (rows) == 1 ? parts : 1, rows, most, ##__VA_ARGS__);                 \
        if (width > PANEL_FILTERS)                                                                 \
            for (ptrdiff_t at = parts * width; at < t->columns; at += PANEL_FILTERS)               \
                part(t, at, 1, rows, PANEL_VECTORS, ##__VA_ARGS__);                                \
    } while (0)

/* One or two rows leave registers for more columns, which they need to hide their latency. */
INLINE void tile_of(const ByteTile *t, int rows, WeightKind kind) {
    const int most = rows <= 2 ? MOST_VECTORS : IS_NARROW(kind, rows) ? 2 : TILE_VECTORS;
    EACH_PART(tile_part, t, rows, most, kind);
}

#define TILE(name, kind)                                                                           \
    static void name(const ByteTile *t) {                                                          \
        switch (t->rows) {                                                                         \
        case 1: tile_of(t, 1, kind); break;                                                        \
        case 2: tile_of(t, 2, kind); break;                                                        \
        case 3: tile_of(t, 3, kind); break;                                                        \
        case 4: tile_of(t, 4, kind); break;                                                        \
        case 5: tile_of(t, 5, kind); break;                                                        \
        default: tile_of(t, 6, kind);                                                              \
        }                                                                                          \
    }
TILE(bfloat16_tile, BFLOAT16)
TILE(float16_tile, FLOAT16)
TILE(int8_tile, INT8)
TILE(int4_tile, INT4)
TILE(exact_tile, EXACT)

INLINE words exact_sums(const Ending *e, const float *sums, Block row, ptrdiff_t i) {
    return load_words(e->factors + i) * row.sum + (load_words(e->constants + i) + load_words(sums + i));
}

INLINE vec scaled(const Ending *e, const float *sums, const float *residual, Block row, ptrdiff_t i,
                  ptrdiff_t n, bool is_exact) {
    const vec whole = is_exact ? to_float(exact_sums(e, sums, row, i)) : load(sums + i);
    const vec y = whole * load(e->scales + i) + load(e->bias + i);
    return residual ? y + load_n(residual + i, n) : y;
}

INLINE void finish_rows(const ByteTile *t, const Ending *restrict e, bool is_exact, Element element) {
    const ptrdiff_t size = element == AS_UINT8 ? 1 : 4, columns = t->columns, rows = t->rows;
    const vec low = splat(e->low), high = splat(e->high);
    const int zero = e->out_zero;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const float *sums = (const float *)t->sums + r * BYTE_TILE_COLUMNS;
        const float *residual = e->residual ? e->residual + r * e->stride : NULL;
        char *out = e->out + r * e->stride * size;
        const Block row = is_exact ? t->blocks[r] : (Block){0};
        /* The next tile's lines arrive while it is summed. */
        const ptrdiff_t next = rows * e->stride * size;
        UNROLLED for (int line = 0; line < BYTE_TILE_COLUMNS * size; line += 64) {
            __builtin_prefetch((const void *)((uintptr_t)out + next + line), 1);
            if (residual && element == AS_FLOAT)
                __builtin_prefetch((const void *)((uintptr_t)residual + next + line));
        }
#define SCALED(n) scaled(e, sums, residual, row, i, n, is_exact)
#define STORE_FLOATS(n) store_n((float *)out + i, clipped(SCALED(n), low, high), n)
#define STORE_BYTES(count) STORE_EACH_BYTE(out, count, zero, nearest(clipped(SCALED(n), low, high)))
        e = hidden(e); /* or the compiler would copy the columns' numbers to the stack */
        if (element == AS_UINT8 && columns == BYTE_TILE_COLUMNS && !residual)
            STORE_BYTES(BYTE_TILE_COLUMNS);
        else if (element == AS_UINT8) STORE_BYTES(columns);
        else if (element == AS_INT32)
            EACH_VECTOR(columns, store_n((float *)out + i, (vec)exact_sums(e, sums, row, i), n));
        else if (is_exact && row.scale != row.scale)
            EACH_VECTOR(columns, store_n((float *)out + i, splat(NAN), n));
        else if (columns == BYTE_TILE_COLUMNS)
            UNROLLED for (ptrdiff_t i = 0; i < BYTE_TILE_COLUMNS; i += LANES) STORE_FLOATS(LANES);
        else EACH_VECTOR(columns, STORE_FLOATS(n));
    }
}

static void finish(const ByteTile *t, const Ending *restrict e, int is_exact) {
    if (!is_exact) finish_rows(t, e, false, AS_FLOAT);
    else if (e->element == AS_FLOAT) finish_rows(t, e, true, AS_FLOAT);
    else if (e->element == AS_INT32) finish_rows(t, e, true, AS_INT32);
    else finish_rows(t, e, true, AS_UINT8);
}
