/* Activations. With x = n ln 2 + r and |r| <= ln(2) / 2, exp(x) = 2^n (1 + q), where q is a
 * polynomial for exp(r) - 1 whose relative error is below the rounding unit. */

typedef BY_TYPE(uint32_t, uint64_t) bits __attribute__((vector_size(VECTOR_BYTES)));

enum { MANTISSA = BY_TYPE(23, 52), BIAS = BY_TYPE(127, 1023) };

/* Adding this rounds to a whole number, and leaves that number plus BIAS in the lowest bits. */
static const real ROUNDER = BY_TYPE(0x1.8p23, 0x1.8p52) + BIAS;
static const real LOG2_E = 1.4426950408889634;
/* ln 2 in two parts. The first is so short that n times it is exact. */
static const real LN2_HIGH = BY_TYPE(0x1.63p-1, 0x1.62e42fefp-1);
static const real LN2_LOW = BY_TYPE(-2.1219444005469057e-4, 7.440617110012397e-11);
/* At the first, exp is subnormal; at the second, it is infinite. */
static const real LOWEST = BY_TYPE(-88, -709);
static const real HIGHEST = BY_TYPE(89, 710);
/* The coefficients of r, r^2, ... */
#if REAL_BITS == 32 /* a minimax fit, within 1.4e-8 */
static const real SERIES[] = {1, .49999997, .166665435, .0416672006, .00836658012, .00138825097};
#else /* Taylor's */
static const real SERIES[] = {
    1,          1. / 2,      1. / 6,       1. / 24,       1. / 120,       1. / 720, 1. / 5040,
    1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
#endif
enum { DEGREE = sizeof SERIES / sizeof(real) };

INLINE vec power_of_two(vec rounded) { return (vec)((bits)rounded << MANTISSA); }

/* The steps for one vector wait for each other, so the functions below take `count` vectors, up
 * to CHAINS, through each step side by side. They replace each vector with its result. */
enum { CHAINS = 4 };
#define EACH UNROLLED for (int c = 0; c < count; c++)

/* Replaces x with q, and sets `rounded` to n + ROUNDER. */
INLINE void reduce(vec *x, vec *rounded, int count) {
    vec series[CHAINS];
    EACH rounded[c] = x[c] * LOG2_E + ROUNDER;
    EACH x[c] -= (rounded[c] - ROUNDER) * LN2_HIGH;
    EACH x[c] -= (rounded[c] - ROUNDER) * LN2_LOW;
    EACH series[c] = splat(SERIES[DEGREE - 1]);
    UNROLLED for (int k = DEGREE - 2; k >= 0; k--) EACH series[c] = series[c] * x[c] + SERIES[k];
    EACH x[c] *= series[c];
}

/* For x <= 0 or NaN. At LOWEST, 2^n comes out as 0. */
INLINE void exp_negative(vec *x, int count) {
    vec rounded[CHAINS];
    EACH x[c] = greater(splat(LOWEST), x[c]);
    reduce(x, rounded, count);
    EACH x[c] = power_of_two(rounded[c]) * x[c] + power_of_two(rounded[c]);
}

INLINE void exp_any(vec *x, int count) {
    /* 2^n can overflow where the result does not, so a factor of 2 stays out of it. */
    vec rounded[CHAINS], spare[CHAINS];
    EACH spare[c] = choose(x[c] > 0, splat(1), splat(0));
    EACH x[c] = greater(splat(LOWEST), choose(x[c] > HIGHEST, splat(HIGHEST), x[c]));
    reduce(x, rounded, count);
    EACH x[c] = ((x[c] + 1) * (spare[c] + 1)) * power_of_two(rounded[c] - spare[c]);
}

INLINE mask sign_of(vec x) { return (mask)x & (mask)splat(-0.0); }
INLINE vec minus_abs(vec x) { return (vec)((mask)x | (mask)splat(-0.0)); }

INLINE void sigmoid_of(vec *x, int count) {
    vec e[CHAINS];
    EACH e[c] = minus_abs(x[c]);
    exp_negative(e, count);
    EACH x[c] = choose(x[c] < 0, e[c], splat(1)) / (1 + e[c]);
}

/* From t = exp(-2|x|) - 1, which keeps its digits near 0. */
INLINE void tanh_of(vec *x, int count) {
    vec t[CHAINS], rounded[CHAINS];
    EACH t[c] = greater(splat(LOWEST), 2 * minus_abs(x[c]));
    reduce(t, rounded, count);
    EACH t[c] = power_of_two(rounded[c]) * t[c] + (power_of_two(rounded[c]) - 1);
    EACH x[c] = (vec)((mask)((0 - t[c]) / (2 + t[c])) | sign_of(x[c]));
}

INLINE void relu_of(vec *x, int count) { EACH x[c] = greater(splat(0), x[c]); }

/* Runs a statement for each `count` vectors of `length` elements. They start at element `at`, and
 * each has n lanes. */
#define EACH_CHAIN(length, ...)                                                                    \
    do {                                                                                           \
        const ptrdiff_t end = length / (CHAINS * LANES) * (CHAINS * LANES);                        \
        for (ptrdiff_t at = 0; at < end; at += CHAINS * LANES) {                                   \
            const int count = CHAINS, n = LANES;                                                   \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        EACH_VECTOR(length - end, const ptrdiff_t at = end + i; const int count = 1; __VA_ARGS__); \
    } while (0)

static double exp_below(void *out, const void *x, double top, ptrdiff_t length) {
    vec total = splat(0), v[CHAINS];
    EACH_CHAIN(length, {
        EACH v[c] = load_n((const real *)x + at + c * LANES, n) - (real)top;
        exp_negative(v, count);
        if (out) EACH store_n((real *)out + at + c * LANES, v[c], n);
        EACH total += (vec)((mask)v[c] & first_lanes(n));
    });
    return lane_sum(total);
}
