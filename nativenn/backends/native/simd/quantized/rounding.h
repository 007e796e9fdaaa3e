/* From floats to bytes, and back. */

/* Rounds a small float to the nearest integer, with ties to even. NaN gives a last byte of 0. */
INLINE words nearest(vec v) {
#if defined(X86) && VECTOR_BYTES == 64
    return (words)_mm512_cvtps_epi32(v);
#elif defined(X86) && VECTOR_BYTES == 32
    return (words)_mm256_cvtps_epi32(v);
#else
    const vec rounder = splat(0x1.8p23f); /* whose last bit is worth 1 */
    return ((words)(v + rounder) - (words)rounder) & (words)(v == v);
#endif
}

INLINE vec clipped(vec v, vec low, vec high) { return lesser(high, greater(low, v)); }
INLINE int lowest_of(Element element) { return element == AS_INT8 ? -128 : 0; }

/* rint(v), held so that with `zero` it is one of the 256 numbers from `lowest`. */
INLINE words to_levels(vec v, int zero, int lowest) {
    return nearest(clipped(v, splat(lowest - zero), splat(lowest + 255 - zero)));
}

/* Stores `count` bytes. The expression gives each vector, as in EACH_VECTOR, without `zero`. */
#define STORE_EACH_BYTE(to, count, zero, ...)                                                      \
    do {                                                                                           \
        ptrdiff_t done = 0;                                                                        \
        for (; done + BLOCK_TERMS <= (count); done += BLOCK_TERMS) {                               \
            words run[RUN_VECTORS];                                                                \
            UNROLLED for (int j = 0; j < RUN_VECTORS; j++) {                                       \
                const ptrdiff_t i = done + j * LANES, n = LANES;                                   \
                run[j] = __VA_ARGS__;                                                              \
            }                                                                                      \
            store_byte_run((to) + done, run, zero);                                                \
        }                                                                                          \
        for (ptrdiff_t i = done; i < (count); i += LANES) {                                        \
            const ptrdiff_t n = MIN((count) - i, LANES);                                           \
            store_n_bytes((to) + i, (__VA_ARGS__) + (zero), n);                                    \
        }                                                                                          \
    } while (0)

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
INLINE vec scale_for(vec peaks) { return peaks / (float)PEAK_LEVEL + (peaks - peaks); }

/* The largest magnitudes among two vectors' terms, and among the sums of their pairs. */
#define IN_GROUPS(i, first) (i / GROUP * GROUP + i % 2 * 2 + (first) + i / 2 % 2 * LANES)
INLINE mask peaks_of(vec a, vec b) {
    const vec sums = SHUFFLE(a, b, IN_GROUPS, 0) + SHUFFLE(a, b, IN_GROUPS, 1);
    return larger(larger(magnitude(a), magnitude(b)), magnitude(sums));
}

INLINE mask block_peaks(const float *x) {
    mask top = peaks_of(load(x), load(x + LANES));
    UNROLLED for (int i = 2 * LANES; i < BLOCK_TERMS; i += 2 * LANES)
        top = larger(top, peaks_of(load(x + i), load(x + i + LANES)));
    return top;
}

/* Stores the levels of a whole block, and returns their sums in lanes. */
INLINE words round_block(char *to, const float *x, float inverse) {
    words levels[RUN_VECTORS], sum = {0};
    UNROLLED for (int i = 0; i < RUN_VECTORS; i++) {
        levels[i] = nearest(load(x + i * LANES) * inverse);
        sum += levels[i];
    }
    store_byte_run(to, levels, 0);
    return sum;
}

/* With BYTE_PAIRS, int4's start is that of one int16. Its products add at most 15 * 8 * 127 to it,
 * and it is at most 8 * 16 * 127. */
INLINE words starts_of(words sums, WeightKind kind) {
    if (kind == INT8) return sums * (uint32_t)(DOT_OFFSET - 128);
    return -(8 * sums) & (BYTE_PAIRS ? 0xffff : UINT32_MAX);
}

INLINE void quantize_block(char *to, Block *block, const float *x, ptrdiff_t count, WeightKind kind) {
    const ptrdiff_t whole = count / BLOCK_TERMS * BLOCK_TERMS;
    float last[BLOCK_TERMS];
    mask top = {0};
    if (whole < count) {
        memset(last, 0, sizeof last);
        top = block_peaks(memcpy(last, x + whole, (count - whole) * sizeof(float)));
    }
    for (ptrdiff_t i = 0; i < whole; i += BLOCK_TERMS) top = larger(top, block_peaks(x + i));
    FOLD(top, larger);
    const float peak = at_least_smallest(top)[0], inverse = PEAK_LEVEL / peak;
    words sum = whole < count ? round_block(to + whole, last, inverse) : (words){0};
    for (ptrdiff_t i = 0; i < whole; i += BLOCK_TERMS) sum += round_block(to + i, x + i, inverse);
    *block = (Block){peak / PEAK_LEVEL + (peak - peak), starts_of(all_words(word_sum(sum)), kind)[0]};
}

/* Lane i of the result combines all lanes of v[i], which is cheaper than a fold for each. */
#define EVERY_OTHER(i, first) (2 * i + (first))
#define FOLD_EACH(v, f)                                                                            \
    UNROLLED for (int left = LANES / 2; left; left /= 2) UNROLLED for (int j = 0; j < left; j++)   \
        v[j] = f(SHUFFLE(v[2 * j], v[2 * j + 1], EVERY_OTHER, 0),                                  \
                 SHUFFLE(v[2 * j], v[2 * j + 1], EVERY_OTHER, 1))

/* Up to LANES whole blocks, which share their folds and divisions. */
INLINE void quantize_blocks(char *to, Block *blocks, const float *x, int count, WeightKind kind) {
    mask each[LANES];
    UNROLLED for (int b = 0; b < LANES; b++)
        each[b] = b < count ? block_peaks(x + b * BLOCK_TERMS) : (mask){0};
    FOLD_EACH(each, larger);
    const vec peaks = at_least_smallest(each[0]), scales = scale_for(peaks);
    float inverses[LANES];
    store(inverses, (float)PEAK_LEVEL / peaks);
    const float *inverse = hidden(inverses);
    UNROLLED for (int b = 0; b < LANES; b++) {
        each[b] = (mask){0};
        if (b < count) each[b] = (mask)round_block(to + b * BLOCK_TERMS, x + b * BLOCK_TERMS, inverse[b]);
    }
    FOLD_EACH(each, added);
    const words sums = starts_of((words)each[0], kind);
    for (int b = 0; b < count; b++) blocks[b] = (Block){scales[b], sums[b]};
}

static void quantize(char *to, Block *blocks, const float *x, ptrdiff_t count, int is_whole,
                     WeightKind kind) {
    while (!is_whole && count >= BLOCK_TERMS) {
        const int some = MIN(count / BLOCK_TERMS, LANES), terms = some * BLOCK_TERMS;
        quantize_blocks(to, blocks, x, some, kind);
        to += terms, x += terms, count -= terms, blocks += some;
    }
    if (count) quantize_block(to, blocks, x, count, kind);
}

INLINE words noting_nan(vec v, float scale, int zero, mask *spoiled) {
    *spoiled |= v != v;
    return to_levels(v / scale, zero, -128);
}

static int quantize_as(char *to, const float *x, ptrdiff_t count, float scale, int zero) {
    mask spoiled = {0};
    STORE_EACH_BYTE(to, count, zero, noting_nan(load_n(x + i, n), scale, zero, &spoiled));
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
    return pair_dot(sum, SHORT_ONES, (words)(even + odd));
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

INLINE vec meant_by_bytes(const Values *t, ptrdiff_t at, ptrdiff_t n) {
    const int shift = -lowest_of(t->element);
    return to_float((load_n_bytes(t->data + at, n) ^ shift) - (t->zero + shift)) * t->scale;
}

INLINE vec meant(const Values *t, ptrdiff_t at, ptrdiff_t n) {
    return t->element == AS_FLOAT ? load_n((const float *)t->data + at, n) : meant_by_bytes(t, at, n);
}

INLINE vec clipped_sum(const Values *a, const Values *b, float low, float high, ptrdiff_t at,
                       ptrdiff_t n) {
    const vec first = meant(a, at, n);
    return clipped(b->data ? first + meant(b, at, n) : first, splat(low), splat(high));
}

/* A residual block's sum. Division keeps the order, so the clip can follow it. */
INLINE void add_bytes(Values out, Values a, Values b, float low, float high, ptrdiff_t start,
                      ptrdiff_t count) {
    const int lowest = lowest_of(out.element) - out.zero;
    const vec least = clipped(splat(low / out.scale), splat(lowest), splat(lowest + 255));
    const vec most = clipped(splat(high / out.scale), splat(lowest), splat(lowest + 255));
#define QUOTIENT ((meant_by_bytes(&a, start + i, n) + meant_by_bytes(&b, start + i, n)) / out.scale)
    STORE_EACH_BYTE(out.data + start, count, out.zero, nearest(clipped(QUOTIENT, least, most)));
}

static void requantize(const Values *result, const Values *first, const Values *second, float low,
                       float high, ptrdiff_t start, ptrdiff_t count) {
    const Values out = *result, a = *first, b = *second;
    const int lowest = lowest_of(out.element);
#define SUM clipped_sum(&a, &b, low, high, start + i, n)
    if (out.element == AS_FLOAT) EACH_VECTOR(count, store_n((float *)out.data + start + i, SUM, n));
    else if (a.element != AS_FLOAT && b.element != AS_FLOAT && out.scale > 0 && out.scale < INFINITY)
        add_bytes(out, a, b, low, high, start, count);
    else STORE_EACH_BYTE(out.data + start, count, out.zero, to_levels(SUM / out.scale, out.zero, lowest));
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
