/* Dropout's mask. Its hash has 64 bits, so float32 needs two vectors of them for one of its own. */

typedef uint64_t hashes __attribute__((vector_size(VECTOR_BYTES)));
enum { HASHES = VECTOR_BYTES / 8 };

#define UPPER_HALVES(i, _) (2 * i + 1)

/* Lanes whose elements are dropped come out negative. */
INLINE mask margin(hashes z, uint64_t threshold) {
    MIX(z);
    return (mask)((z >> 11) - threshold);
}

static void dropout(void *out, const void *x, ptrdiff_t length, const Dropout *d, uint64_t first) {
    const uint64_t threshold = d->threshold, step = DROPOUT_STEP * HASHES;
    const vec factor = splat(d->factor);
    hashes z;
    UNROLLED for (int i = 0; i < HASHES; i++) z[i] = d->key + (first + i + 1) * DROPOUT_STEP;
    EACH_VECTOR(length, {
        mask signs = margin(z, threshold);
        if (HASHES < LANES) signs = SHUFFLE(signs, margin(z += step, threshold), UPPER_HALVES, 0);
        z += step;
        const vec kept = choose(signs < 0, splat(0), factor);
        store_n((real *)out + i, x ? load_n((const real *)x + i, n) * kept : kept, n);
    });
}
