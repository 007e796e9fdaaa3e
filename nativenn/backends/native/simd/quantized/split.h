/* Exact products of any bytes, by x86's saturating instruction.
 *
 * Eight inputs make two steps, and four of them meet in each int16. If the positive ones of such
 * four sum to at most 127, and the negative ones to at least -127, no weights can overflow it.
 * Networks' inputs lie so near their zero point that this nearly always holds. Any other eight
 * are split: their last three bits stay in the row, and the others become an Overflow. */

enum { KEPT_BITS = 3, EIGHTS = 32 };
static const words OVERFLOW_FACTORS = {EACH_LANE(SAME, 0x00010001 << KEPT_BITS)};

/* Stores a vector of unsigned inputs less their centre. Returns two set bits for each eight that
 * must be split. */
INLINE uint64_t centre_vector(char *to, words v, words centres, words *sum) {
    const words ones = all_words(0x01010101);
    const words above = byte_pairs(excess(v, centres), ones);
    const words below = byte_pairs(excess(centres, v), ones);
    store_words(to, (words)((bytes)v - (bytes)centres));
    *sum = pair_dot(*sum, (words)((shorts)above - (shorts)below), SHORT_ONES);
    const words fours =
        (above + SHUFFLE(above, above, FLIP, 1)) | (below + SHUFFLE(below, below, FLIP, 1));
    return bits_of((mask)(fours & 0xff80ff80) > 0);
}

/* The row has each input less the centre, as its last eight bits. */
INLINE void split_eight(char *row, Overflow *overflow, int centre) {
    typedef uint8_t eight_bytes __attribute__((vector_size(8)));
    typedef int16_t eight_shorts __attribute__((vector_size(16)));
    eight_bytes low;
    memcpy(&low, row, 8);
    const eight_shorts whole =
        __builtin_convertvector(low + (uint8_t)centre, eight_shorts) - (int16_t)centre;
    const eight_bytes high = __builtin_convertvector(whole >> KEPT_BITS, eight_bytes);
    low &= (1 << KEPT_BITS) - 1;
    memcpy(row, &low, 8);
    memcpy(overflow->inputs, &high, 8);
}

static uint32_t split_stage(char *to, const char *x, ptrdiff_t count, int flip, Splitting *splitting) {
    const int centre = splitting->centre + 128, row = splitting->row;
    const words flips = all_words((flip ^ 128) * 0x01010101u);
    const words centres = all_words(centre * 0x01010101u);
    Overflow *next = splitting->overflows;
    words sum = {0};
    for (ptrdiff_t first = 0; first < count; first += 8 * EIGHTS) {
        const ptrdiff_t end = MIN(count, first + 8 * EIGHTS);
        uint64_t large = 0;
        ptrdiff_t i = first;
        for (; i + VECTOR_BYTES <= end; i += VECTOR_BYTES)
            large |= centre_vector(to + i, load_words(x + i) ^ flips, centres, &sum) << (i - first) / 4;
        if (i < end) {
            words last = centres ^ flips;
            memcpy(&last, x + i, end - i);
            large |= centre_vector(to + i, last ^ flips, centres, &sum) << (i - first) / 4;
        }
        for (large &= 0x5555555555555555; large; large &= large - 1, next++) {
            next->row = row, next->step = first / 4 + __builtin_ctzll(large);
            split_eight(to + 4 * (ptrdiff_t)next->step, next, centre);
        }
    }
    splitting->overflows = next;
    return word_sum(sum);
}

INLINE void split_steps(words held[][MOST_VECTORS], const char *x, ptrdiff_t x_stride, const char *w,
                        ptrdiff_t second, ptrdiff_t w_stride, int rows, int vectors) {
    words weights[MOST_VECTORS][2];
    UNROLLED for (int v = 0; v < vectors; v++) {
        const char *p = w + v / PANEL_VECTORS * w_stride + v % PANEL_VECTORS * VECTOR_BYTES;
        if (rows == 1 && v % PANEL_VECTORS == 0) UNROLLED for (int step = 0; step < 2; step++)
            __builtin_prefetch((const void *)((uintptr_t)p + STREAM_AHEAD + step * STEP_BYTES));
        weights[v][0] = load_words(p), weights[v][1] = load_words(p + second);
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        const words inputs[2] = {broadcast(x + r * x_stride), broadcast(x + r * x_stride + 4)};
        UNROLLED for (int v = 0; v < vectors; v++)
            held[r][v] = two_pairs(held[r][v], weights[v], inputs, &SHORT_ONES);
    }
}

/* An odd last step is paired with itself, and with inputs of zero. */
INLINE void split_part(const ByteTile *t, ptrdiff_t column, ptrdiff_t apart, int rows, int vectors) {
    const ptrdiff_t x_stride = t->x_stride, w_stride = apart * t->panel_bytes;
    const char *x = t->x, *w = t->w + column / PANEL_FILTERS * t->panel_bytes;
    const char *end = w + t->steps / 2 * 2 * STEP_BYTES;
    uintptr_t ahead = share_ahead(t, column);
    float *sums = (float *)t->sums + column;
    words held[SPLIT_ROWS][MOST_VECTORS];
    EACH_SUM held[r][v] = (words){0};
    /* Whole tiles take four eights in a turn, since the loop's own instructions would show. */
    UNROLLED for (int eights = rows == SPLIT_ROWS ? 4 : 1; eights; eights /= 4)
        while (end - w >= eights * 2 * STEP_BYTES) {
            const int fetched = eights * 2 * vectors * LANES;
            if (rows > 1) UNROLLED for (int line = 0; line < fetched; line += 64)
                __builtin_prefetch((const void *)(ahead + line), 0, 2);
            ahead += fetched;
            UNROLLED for (int i = 0; i < 2 * eights; i += 2)
                split_steps(held, x + 4 * i, x_stride, w + i * STEP_BYTES, STEP_BYTES, w_stride, rows,
                            vectors);
            x += 8 * eights, w += eights * 2 * STEP_BYTES;
        }
    if (t->steps % 2) split_steps(held, x, x_stride, w, 0, w_stride, rows, vectors);
    EACH_SUM store_words(SUM_AT, held[r][v]);
}

INLINE void add_overflows(const ByteTile *t, ptrdiff_t panels) {
    const ptrdiff_t panel_bytes = t->panel_bytes, steps = t->steps;
    const char *first = t->w;
    float *all_sums = t->sums;
    for (const Overflow *o = t->overflows, *end = t->overflows_end; o != end; o++) {
        const words inputs[2] = {broadcast(o->inputs), broadcast(o->inputs + 4)};
        const ptrdiff_t second = o->step + 1 < steps ? STEP_BYTES : 0;
        const char *w = first + (ptrdiff_t)o->step * STEP_BYTES;
        float *sums = all_sums + o->row * BYTE_TILE_COLUMNS;
        _Pragma("GCC unroll 4") for (int panel = 0; panel < panels; panel++, w += panel_bytes)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++, sums += LANES) {
                const char *p = w + v * VECTOR_BYTES;
                const words weights[2] = {load_words(p), load_words(p + second)};
                store_words(sums, two_pairs(load_words(sums), weights, inputs, &OVERFLOW_FACTORS));
            }
    }
}

static void split_tile(const ByteTile *t) {
    switch (t->rows) {
    case 1: EACH_PART(split_part, t, 1, MOST_VECTORS); break;
    case 2: EACH_PART(split_part, t, 2, TILE_VECTORS); break;
    case 3: EACH_PART(split_part, t, 3, TILE_VECTORS); break;
    default: EACH_PART(split_part, t, SPLIT_ROWS, TILE_VECTORS);
    }
    if (t->columns == BYTE_TILE_COLUMNS) add_overflows(t, BYTE_TILE_COLUMNS / PANEL_FILTERS);
    else add_overflows(t, (t->columns + PANEL_FILTERS - 1) / PANEL_FILTERS);
}
