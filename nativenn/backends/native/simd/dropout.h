/* Dropout's mask. The leading 31 bits of a hash decide all but one element in two billion, and the
 * last step of `mixed` leaves those bits as they are. So the vectors find only them. */

typedef uint32_t halves __attribute__((vector_size(VECTOR_BYTES)));

INLINE longs nearly_mixed(longs z) {
    z = (z ^ z >> 30) * FIRST_MIXER;
    return (z ^ z >> 27) * SECOND_MIXER;
}

#if REAL_BITS == 32
/* A vector of elements needs two of hashes. Of each four elements, a has two and b the next two. */
#define HASHED_BY(i) (i / 2 * 4 + i % 2)
#define HALF(i, upper) (i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * LANES + (upper))
#define HALVES(a, b, upper) (halves) SHUFFLE((vec)a, (vec)b, HALF, upper)

/* What the product with a factor has in its upper half, beyond the lower halves' product. */
INLINE halves cross_terms(longs a, longs b, uint64_t factor) {
    return HALVES(a, b, 1) * (uint32_t)factor + HALVES(a, b, 0) * (uint32_t)(factor >> 32);
}

/* Products of 64-bit lanes are made of smaller ones, which a and b share in wide vectors. */
INLINE mask leading_bits(longs a) {
    longs b = a + 2 * DROPOUT_STEP;
    if (LANES == 4) return (mask)(HALVES(nearly_mixed(a), nearly_mixed(b), 1) >> 1);
    a ^= a >> 30, b ^= b >> 30;
    const vec cross = (vec)cross_terms(a, b, FIRST_MIXER);
    a = lower_product(a, FIRST_MIXER) + (longs)SHUFFLE(splat(0), cross, ZIP, 0);
    b = lower_product(b, FIRST_MIXER) + (longs)SHUFFLE(splat(0), cross, ZIP, 1);
    a ^= a >> 27, b ^= b >> 27;
    const halves upper = HALVES(lower_product(a, SECOND_MIXER), lower_product(b, SECOND_MIXER), 1);
    return (mask)((upper + cross_terms(a, b, SECOND_MIXER)) >> 1);
}
#else
#define HASHED_BY(i) i
INLINE mask leading_bits(longs z) { return (mask)(nearly_mixed(z) >> 33); }
#endif

static __attribute__((noinline, cold)) mask kept_exactly(const Dropout *d, uint64_t state) {
    mask kept = {0};
    for (int lane = 0; lane < LANES; lane++, state += DROPOUT_STEP)
        if (mixed(state) >> 11 >= d->threshold) kept[lane] = -1;
    return kept;
}

/* The marks of the n elements from the i-th on. A short vector has a part of a byte. */
INLINE void store_marks(uint8_t *marks, size_t i, unsigned found, ptrdiff_t n) {
    found &= (1u << n) - 1;
    marks[i / 8] = LANES < 8 && i % 8 ? marks[i / 8] | found << i % 8 : found;
    if (LANES > 8 && n > 8) marks[i / 8 + 1] = found >> 8;
}

INLINE whole load_marks(const uint8_t *marks, size_t i, ptrdiff_t n) {
    if (LANES < 8) return marks[i / 8] >> i % 8;
    return marks[i / 8] | (LANES > 8 && n > 8 ? marks[i / 8 + 1] << 8 : 0);
}

INLINE void draw(void *out, const void *x, uint8_t *marks, ptrdiff_t length, const Dropout *d,
                 uint64_t first) {
    const whole bar = MIN(d->threshold >> 22, INT32_MAX);
    const mask factor = (mask)splat(d->factor);
    longs z;
    UNROLLED for (int i = 0; i < VECTOR_BYTES / 8; i++) z[i] = HASHED_BY(i) * DROPOUT_STEP;
    z += d->key + (first + 1) * DROPOUT_STEP;
    EACH_VECTOR(length, {
        const mask leading = leading_bits(z);
        const mask kept = any(leading == bar) ? kept_exactly(d, z[0]) : leading > bar;
        const vec scale = (vec)(factor & kept);
        z += LANES * DROPOUT_STEP;
        store_n((real *)out + i, x ? load_n((const real *)x + i, n) * scale : scale, n);
        if (marks) store_marks(marks, i, bits_of(kept), n);
    });
}

static void dropout(void *out, const void *x, uint8_t *marks, ptrdiff_t length, const Dropout *d,
                    uint64_t first) {
    if (marks) draw(out, x, marks, length, d, first);
    else draw(out, x, NULL, length, d, first);
}

#define OWN_BIT(i, _) (1 << i)
static void drop_by(void *out, const void *x, const uint8_t *marks, ptrdiff_t length,
                    double factor) {
    const mask own = {EACH_LANE(OWN_BIT, 0)};
    EACH_VECTOR(length, {
        const vec scale = (vec)((mask)splat(factor) & ((own & load_marks(marks, i, n)) == own));
        store_n((real *)out + i, load_n((const real *)x + i, n) * scale, n);
    });
}
