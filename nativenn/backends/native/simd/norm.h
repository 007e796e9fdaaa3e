/* Normalising a line of elements, and its gradients. */

/* The mean is in two parts, since float32 cannot hold all the digits of a large one. */
#define STANDARDISE                                                                                \
    const real high = line->mean, low = line->mean - high, inverse = line->inverse;                \
    const real *const x = (const real *)line->x, *const weight = (const real *)line->weight
#define XHAT ((load_n(x + i, n) - high - low) * inverse)

INLINE double wide_sum(const wide sums[WAYS]) {
    const wide all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double even = all[0], odd = all[1];
    UNROLLED for (int i = 2; i < WIDE_LANES; i += 2) even += all[i], odd += all[i + 1];
    return even + odd;
}

static void deviations(double sums[2], const void *data, ptrdiff_t count, double centre) {
    const real *x = data;
    wide first[WAYS] = {{0}}, second[WAYS] = {{0}};
    ptrdiff_t i = 0;
    for (; i + WAYS * WIDE_LANES <= count; i += WAYS * WIDE_LANES)
        UNROLLED for (int w = 0; w < WAYS; w++) {
            const wide d = load_wide(x + i + w * WIDE_LANES) - centre;
            first[w] += d, second[w] += d * d;
        }
    for (; i + WIDE_LANES <= count; i += WIDE_LANES) {
        const wide d = load_wide(x + i) - centre;
        first[0] += d, second[0] += d * d;
    }
    double total = wide_sum(first), squares = wide_sum(second);
    for (; i < count; i++) total += x[i] - centre, squares += (x[i] - centre) * (x[i] - centre);
    sums[0] += total, sums[1] += squares;
}

static void normalise(void *out, const Line *line, const void *shift) {
    STANDARDISE;
    const real *const bias = shift;
    const ptrdiff_t size = line->size;
    real *const y = out;
    if (line->shared) {
        const real w = *weight, b = *bias;
        EACH_VECTOR(size, store_n(y + i, XHAT * w + b, n));
    } else if (bias) {
        EACH_VECTOR(size, store_n(y + i, XHAT * load_n(weight + i, n) + load_n(bias + i, n), n));
    } else {
        EACH_VECTOR(size, store_n(y + i, XHAT * load_n(weight + i, n), n));
    }
}

static void norm_sums(double sums[2], void *dweight, void *dbias, const Line *line,
                      const void *upstream) {
    STANDARDISE;
    const real *const dy = upstream;
    const ptrdiff_t size = line->size;
    const bool shared = line->shared;
    real *const dw = dweight, *const db = dbias;
    vec first = splat(0), second = first;
    EACH_VECTOR(size, {
        const vec xhat = n == LANES ? XHAT : choose(first_lanes(n), XHAT, splat(0));
        vec g = load_n(dy + i, n);
        if (!shared) {
            store_n(dw + i, load_n(dw + i, n) + g * xhat, n);
            store_n(db + i, load_n(db + i, n) + g, n);
            g *= load_n(weight + i, n);
        }
        first += g, second += g * xhat;
    });
    sums[0] += lane_sum(first), sums[1] += lane_sum(second);
}

static void norm_grad(void *out, const Line *line, const void *upstream, const double means[2]) {
    STANDARDISE;
    const real *const dy = upstream, shift = means[0], slope = means[1];
    const ptrdiff_t size = line->size;
    const bool shared = line->shared;
    EACH_VECTOR(size, {
        const vec g = load_n(dy + i, n) * (shared ? splat(*weight) : load_n(weight + i, n));
        store_n((real *)out + i, (g - shift - XHAT * slope) * inverse, n);
    });
}
