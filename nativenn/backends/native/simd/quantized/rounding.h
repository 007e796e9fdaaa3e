/* From floats to bytes, and back. */

/* Adding this rounds a small float to the nearest integer, with ties to even, in its last bits. */
#define ROUNDER 0x1.8p23f
INLINE words nearest(vec v) { return (words)(v + ROUNDER) - (words)splat(ROUNDER); }

/* Its last byte is rint(v) + zero, with v held within two small limits. NaN gives `zero`. */
INLINE words rounded_within(vec v, vec low, vec high, int zero) {
    return (words)((vec)((mask)lesser(greater(v, low), high) & (v == v)) + ROUNDER) + zero;
}

/* The same, within the 256 numbers from `lowest`. */
INLINE words to_levels(vec v, int zero, int lowest) {
    return rounded_within(v, splat(lowest - zero), splat(lowest + 255 - zero), zero);
}

INLINE int lowest_of(Element element) { return element == AS_INT8 ? -128 : 0; }
INLINE vec clipped(vec v, vec low, vec high) { return lesser(high, greater(low, v)); }

/* Magnitudes are compared as integers, among which NaN is the largest. */
INLINE mask magnitude(vec v) { return (mask)v & INT32_MAX; }
INLINE mask larger(mask a, mask b) {
#if defined(X86) && VECTOR_BYTES == 64
    return (mask)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(X86) && VECTOR_BYTES == 32
    return (mask)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (mask)choose(a > b, (vec)a, (vec)b);
#endif
}
INLINE mask added(mask a, mask b) { return (mask)((words)a + (words)b); }

INLINE uint32_t word_sum(words v) {
    mask sums = (mask)v;
    FOLD(sums, added);
    return sums[0];
}

INLINE vec at_least_smallest(mask peaks) { return (vec)larger(peaks, (mask)splat(0x1p-100f)); }
/* The difference turns an infinity into NaN. */
INLINE vec scale_for(vec peaks) { return peaks / 127 + (peaks - peaks); }

INLINE void quantize_block(char *to, Block *block, const float *x, ptrdiff_t count, int factor) {
    mask top = {0};
    EACH_VECTOR(count, top = larger(top, magnitude(load_n(x + i, n))));
    FOLD(top, larger);
    const vec peak = at_least_smallest(top), inverse = splat(127 / peak[0]);
    words sum = {0};
    if (count % BLOCK_TERMS) memset(to + count / BLOCK_TERMS * BLOCK_TERMS, 0, BLOCK_TERMS);
    EACH_VECTOR(count, {
        const words levels = nearest(load_n(x + i, n) * inverse);
        store_bytes(to + i, levels);
        sum += levels;
    });
    *block = (Block){peak[0] / 127 + (peak[0] - peak[0]), word_sum(sum) * factor};
}

/* Lane i of the result combines all lanes of v[i], which is cheaper than a fold for each. */
#define EVERY_OTHER(i, first) (2 * i + (first))
#define FOLD_EACH(v, f)                                                                            \
    UNROLLED for (int left = LANES / 2; left; left /= 2) UNROLLED for (int j = 0; j < left; j++)   \
        v[j] = f(SHUFFLE(v[2 * j], v[2 * j + 1], EVERY_OTHER, 0),                                  \
                 SHUFFLE(v[2 * j], v[2 * j + 1], EVERY_OTHER, 1))

/* Up to LANES whole blocks, which share their folds and divisions. */
INLINE void quantize_blocks(char *to, Block *blocks, const float *x, int count, int factor) {
    mask each[LANES];
    UNROLLED for (int b = 0; b < LANES; b++) {
        each[b] = (mask){0};
        if (b < count) UNROLLED for (int i = 0; i < BLOCK_TERMS; i += LANES)
            each[b] = larger(each[b], magnitude(load(x + b * BLOCK_TERMS + i)));
    }
    FOLD_EACH(each, larger);
    const vec peaks = at_least_smallest(each[0]), scales = scale_for(peaks);
    float inverses[LANES];
    store(inverses, 127 / peaks);
    const float *inverse = hidden(inverses);
    UNROLLED for (int b = 0; b < LANES; b++) {
        each[b] = (mask){0};
        if (b < count) UNROLLED for (int i = 0; i < BLOCK_TERMS; i += LANES) {
            /* The rounder's bits lie above the byte, and leave the sums below. */
            const vec levels = load(x + b * BLOCK_TERMS + i) * inverse[b] + ROUNDER;
            store_bytes(to + b * BLOCK_TERMS + i, (words)levels);
            each[b] = added(each[b], (mask)levels);
        }
    }
    FOLD_EACH(each, added);
    const words sums = ((words)each[0] - (words)splat(ROUNDER) * BLOCK_TERMS) * factor;
    for (int b = 0; b < count; b++) blocks[b] = (Block){scales[b], sums[b]};
}

static void quantize(char *to, Block *blocks, const float *x, ptrdiff_t count, int is_whole,
                     int factor) {
    while (!is_whole && count >= BLOCK_TERMS) {
        const int some = MIN(count / BLOCK_TERMS, LANES), terms = some * BLOCK_TERMS;
        quantize_blocks(to, blocks, x, some, factor);
        to += terms, x += terms, count -= terms, blocks += some;
    }
    if (count) quantize_block(to, blocks, x, count, factor);
}

static int quantize_as(char *to, const float *x, ptrdiff_t count, float scale, int zero) {
    mask spoiled = {0};
    EACH_VECTOR(count, {
        const vec v = load_n(x + i, n);
        spoiled |= v != v;
        store_n_bytes(to + i, to_levels(v / scale, zero, -128), n);
    });
    return any(spoiled);
}

/* Widened, each four inputs lie as 0, 2, 1, 3: the order in which a mask and a shift give up the
 * weights. */
#define ALTERNATE(i, half) ((half) * LANES / 2 + i / 2 + i % 2 * LANES)
INLINE words stage_vector(char *to, words v, words sum) {
    if (BYTE_DOT) {
        store_words(to, v);
        return byte_dot(sum, all_words(0x01010101), v);
    }
    const shorts even = (shorts)((halves)v << 8) >> 8, odd = (shorts)v >> 8;
    store_words(to, SHUFFLE((words)even, (words)odd, ALTERNATE, 0));
    store_words(to + VECTOR_BYTES, SHUFFLE((words)even, (words)odd, ALTERNATE, 1));
    return pair_dot(sum, all_words(0x00010001), (words)(even + odd));
}

static uint32_t stage(char *to, const char *x, ptrdiff_t count, int flip) {
    const int width = BYTE_DOT ? 1 : 2;
    const words flips = all_words(flip * 0x01010101u);
    words sum = {0};
    ptrdiff_t i = 0;
    for (; i + VECTOR_BYTES <= count; i += VECTOR_BYTES)
        sum = stage_vector(to + i * width, load_words(x + i) ^ flips, sum);
    if (i < count) {
        words last = flips;
        memcpy(&last, x + i, count - i);
        sum = stage_vector(to + i * width, last ^ flips, sum);
    }
    return word_sum(sum);
}

static void join(char *to, const char *from, ptrdiff_t runs, ptrdiff_t bytes, ptrdiff_t stride) {
    for (ptrdiff_t i = 0; i < runs; i++) copy_run(to + i * bytes, from + i * stride, bytes);
}

static void span(float range[2], const float *x, ptrdiff_t count) {
    enum { CHAINS = 4 };
    vec low[CHAINS] = {0}, high[CHAINS] = {0};
    for (; count >= CHAINS * LANES; count -= CHAINS * LANES, x += CHAINS * LANES)
        UNROLLED for (int c = 0; c < CHAINS; c++) {
            const vec v = load(x + c * LANES);
            low[c] = lesser(v, low[c]), high[c] = greater(v, high[c]);
        }
    vec least = lesser(lesser(low[0], low[1]), lesser(low[2], low[3]));
    vec most = greater(greater(high[0], high[1]), greater(high[2], high[3]));
    EACH_VECTOR(count, least = lesser(load_n(x + i, n), least), most = greater(load_n(x + i, n), most));
    FOLD(least, lesser);
    FOLD(most, greater);
    range[0] = least[0], range[1] = most[0];
}

INLINE vec meant(const Values *t, ptrdiff_t at, ptrdiff_t n) {
    if (t->element == AS_FLOAT) return load_n((const float *)t->data + at, n);
    const int shift = -lowest_of(t->element);
    return to_float((load_n_bytes(t->data + at, n) ^ shift) - (t->zero + shift)) * t->scale;
}

static void requantize(const Values *result, const Values *first, const Values *second, float low,
                       float high, ptrdiff_t start, ptrdiff_t count) {
    const Values out = *result, a = *first, b = *second;
    EACH_VECTOR(count, {
        vec v = meant(&a, start + i, n);
        if (b.data) v += meant(&b, start + i, n);
        v = clipped(v, splat(low), splat(high));
        if (out.element == AS_FLOAT) store_n((float *)out.data + start + i, v, n);
        else {
            const words levels = to_levels(v / out.scale, out.zero, lowest_of(out.element));
            store_n_bytes(out.data + start + i, levels, n);
        }
    });
}

/* A filter's lanes are first collected, a block at a time, and then widened as vectors. */
static void widen(float *to, const char *w, ptrdiff_t count, WeightKind kind, const float *scales,
                  ptrdiff_t scale_stride) {
    for (ptrdiff_t first = 0; first < count; first += BLOCK_TERMS) {
        const ptrdiff_t terms = MIN(count - first, BLOCK_TERMS);
        char codes[2 * BLOCK_TERMS] = {0};
        if (kind == INT8)
            for (int i = 0; i < BLOCK_TERMS; i += 4, w += 4 * PANEL_FILTERS) memcpy(codes + i, w, 4);
        else if (kind == INT4)
            for (int i = 0; i < BLOCK_TERMS; i += 8, w += 4 * PANEL_FILTERS) {
                const uint32_t lane = broadcast(w)[0];
                const uint32_t nibbles[2] = {lane & 0x0f0f0f0f, lane >> 4 & 0x0f0f0f0f};
                memcpy(codes + i, nibbles, 8);
            }
        else
            for (int i = 0; i < terms; i++, w += 2 * PANEL_FILTERS) memcpy(codes + 2 * i, w, 2);
        EACH_VECTOR(terms, {
            vec v;
            if (kind == BFLOAT16) v = (vec)(load_halves(codes + 2 * i) << 16);
            else if (kind == FLOAT16) v = load_float16(codes + 2 * i);
            else v = to_float(load_bytes(codes + i) - (kind == INT8 ? 128 : 8)) * *scales;
            store_n(to + first + i, v, n);
        });
        if (scales) scales += scale_stride;
    }
}
