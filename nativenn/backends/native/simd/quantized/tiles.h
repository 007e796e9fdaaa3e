/* Products of a few rows of inputs by panels of weights, and what becomes of their sums.
 *
 * A step reads one lane of each filter. It takes some passes, each of which multiplies a part of
 * the lane by four bytes of each row. The sums of a block stay in registers, and are then added to
 * the tile's in memory, which leaves all the registers to the tile. */

enum { MOST_VECTORS = 4, PANEL_VECTORS = PANEL_FILTERS / LANES };
/* Few rows are bound by memory, and fetch each panel this many bytes ahead. */
enum { STREAM_AHEAD = 1024 };

#define IS_FLOAT(kind) ((kind) == BFLOAT16 || (kind) == FLOAT16)
#define IS_WIDENED(kind) (!IS_FLOAT(kind) && !BYTE_DOT && !((kind) == INT4 && NIBBLE_DOT))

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
    if (IS_FLOAT(kind)) return (words)multiply_add((vec)w, (vec)x, (vec)sum);
    if (IS_WIDENED(kind)) return pair_dot(sum, w, x);
    return kind == INT4 ? nibble_dot(sum, w, x) : byte_dot(sum, w, x);
}

INLINE void tile_part(const ByteTile *t, ptrdiff_t column, int rows, int vectors, WeightKind kind) {
    const int lane_bytes = IS_FLOAT(kind) ? 2 : 4, step_bytes = lane_bytes * PANEL_FILTERS;
    const int passes = (kind == INT4 ? 2 : 1) * (IS_WIDENED(kind) ? 2 : 1);
    const bool has_blocks = kind == INT8 || kind == INT4, in_shorts = kind == INT4 && NIBBLE_DOT;
    const ptrdiff_t panel = column / PANEL_FILTERS, lane = column % PANEL_FILTERS;
    const ptrdiff_t x_stride = t->x_stride, panel_bytes = t->panel_bytes;
    const ptrdiff_t per_row = t->blocks_per_row;
    const char *x = t->x, *w = t->w + panel * panel_bytes + lane * lane_bytes;
    /* As a number, since it may pass the end of the weights. */
    const uintptr_t ahead = (uintptr_t)t->ahead - (uintptr_t)w;
    const Block *block = t->blocks;
    const float *scales = t->scales ? t->scales + panel * per_row * PANEL_FILTERS + lane : NULL;
    float *sums = (float *)t->sums + column;
#define EACH_SUM UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
#define SUM_AT (sums + r * BYTE_TILE_COLUMNS + v * LANES)
    if (kind != EXACT || !t->steps) EACH_SUM store(SUM_AT, (vec){0});

    for (ptrdiff_t left = t->steps; left > 0; left -= t->block_steps) {
        words held[BYTE_TILE_ROWS][MOST_VECTORS];
        EACH_SUM held[r][v] = all_words(has_blocks && !in_shorts ? block[r * per_row].sum : 0);
        const char *end = w + MIN(left, t->block_steps) * step_bytes;
        do {
            if (rows > 2) __builtin_prefetch((const void *)((uintptr_t)w + ahead), 0, 2);
            UNROLLED for (int pass = 0; pass < passes; pass++) {
                words weights[MOST_VECTORS];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const char *p = w + v / PANEL_VECTORS * panel_bytes;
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

        if (in_shorts) EACH_SUM {
            const words start = all_words(block[r * per_row].sum);
            held[r][v] = pair_dot(start, held[r][v], all_words(0x00010001));
        }
        if (kind == EXACT) EACH_SUM store_words(SUM_AT, held[r][v]);
        else if (IS_FLOAT(kind)) EACH_SUM store(SUM_AT, load(SUM_AT) + (vec)held[r][v]);
        else if (scales) {
            EACH_SUM {
                const float *own = scales + v / PANEL_VECTORS * per_row * PANEL_FILTERS;
                const vec part = to_float(held[r][v]) * block[r * per_row].scale;
                store(SUM_AT, multiply_add(part, load(own + v % PANEL_VECTORS * LANES), load(SUM_AT)));
            }
            scales += PANEL_FILTERS;
        } else EACH_SUM {
            const vec scale = splat(block[r * per_row].scale);
            store(SUM_AT, multiply_add(to_float(held[r][v]), scale, load(SUM_AT)));
        }
        if (has_blocks) block++;
        sums = (float *)hidden(sums); /* or the compiler would keep these in registers too */
    }
}

/* One or two rows leave registers for more columns, which they need to hide their latency. */
INLINE void tile_of(const ByteTile *t, int rows, WeightKind kind) {
    const int most = rows <= 2 ? MOST_VECTORS : TILE_VECTORS, fewest = MIN(PANEL_VECTORS, most);
    ptrdiff_t column = 0;
    for (; t->columns - column > (most - fewest) * LANES; column += most * LANES)
        tile_part(t, column, rows, most, kind);
    if (fewest < most)
        for (; column < t->columns; column += fewest * LANES) tile_part(t, column, rows, fewest, kind);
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

INLINE words load_n_words(const int32_t *p, ptrdiff_t n) {
    words v = {0};
    memcpy(&v, p, n * sizeof *p);
    return v;
}

INLINE void finish_vector(const ByteTile *t, const Ending *e, ptrdiff_t i, ptrdiff_t n,
                          bool is_exact, Element element) {
    const vec scales = e->scales ? load_n(e->scales + i, n) : splat(1);
    const vec bias = e->bias ? load_n(e->bias + i, n) : splat(0);
    words factors = {0}, constants = {0};
    if (is_exact) {
        factors = DOT_OFFSET - load_n_words(e->w_zeros + i, n);
        constants = load_n_words(e->integer_bias + i, n) - load_n_words(e->totals + i, n) * e->x_zero;
    }
    for (ptrdiff_t r = 0; r < t->rows; r++) {
        const ptrdiff_t at = r * e->stride + i;
        words sums = load_words((const float *)t->sums + r * BYTE_TILE_COLUMNS + i);
        if (is_exact) sums += factors * t->blocks[r].sum + constants;
        if (element == AS_INT32) {
            memcpy((int32_t *)e->out + at, &sums, n * sizeof(int32_t));
            continue;
        }
        vec y = (is_exact ? to_float(sums) * (t->blocks[r].scale * scales) : (vec)sums * scales) + bias;
        if (e->residual) y += load_n(e->residual + at, n);
        y = clipped(y, splat(e->low), splat(e->high));
        if (element == AS_FLOAT) store_n((float *)e->out + at, y, n);
        else store_n_bytes(e->out + at, to_levels(y, e->out_zero, lowest_of(e->element)), n);
    }
}

static void finish(const ByteTile *tile, const Ending *ending) {
    /* Copies, which no store to the result can change. */
    const ByteTile t = *tile;
    const Ending e = *ending;
#define FINISH(...) EACH_VECTOR(t.columns, finish_vector(&t, &e, i, n, __VA_ARGS__))
    if (!e.w_zeros) FINISH(false, AS_FLOAT);
    else if (e.element == AS_FLOAT) FINISH(true, AS_FLOAT);
    else if (e.element == AS_INT32) FINISH(true, AS_INT32);
    else FINISH(true, AS_UINT8);
}
