/* exp and its kin. With x = n ln 2 + r and |r| <= ln(2) / 2, exp(x) = 2^n (1 + q), where q is the
 * Taylor series of exp(r) - 1, cut where its terms fall below the rounding unit. */

typedef BY_TYPE(uint32_t, uint64_t) bits __attribute__((vector_size(VECTOR_BYTES)));

enum { MANTISSA = BY_TYPE(23, 52), BIAS = BY_TYPE(127, 1023), DEGREE = BY_TYPE(7, 13) };

/* Adding this rounds to a whole number, and leaves that number plus BIAS in the lowest bits. */
static const real ROUNDER = BY_TYPE(0x1.8p23, 0x1.8p52) + BIAS;
static const real LOG2_E = 1.4426950408889634;
/* ln 2 in two parts. The first is so short that n times it is exact. */
static const real LN2_HIGH = BY_TYPE(0x1.63p-1, 0x1.62e42fefp-1);
static const real LN2_LOW = BY_TYPE(-2.1219444005469057e-4, 7.440617110012397e-11);
/* Below the first, exp is subnormal; above the second, it is infinite. */
static const real LOWEST = BY_TYPE(-87.3365447, -708.396418532264);
static const real HIGHEST = BY_TYPE(89, 710);
static const real INVERSE_FACTORIALS[] = {
    1,          1,           1. / 2,       1. / 6,        1. / 24,        1. / 120,      1. / 720,
    1. / 5040,  1. / 40320,  1. / 362880,  1. / 3628800,  1. / 39916800,  1. / 479001600,
    1. / 6227020800};

INLINE vec power_of_two(vec rounded) { return (vec)((bits)rounded << MANTISSA); }

/* Returns q, and sets `rounded` to n + ROUNDER. */
INLINE vec reduce(vec x, vec *rounded) {
    *rounded = x * LOG2_E + ROUNDER;
    const vec n = *rounded - ROUNDER, r = (x - n * LN2_HIGH) - n * LN2_LOW;
    vec series = splat(INVERSE_FACTORIALS[DEGREE]);
    UNROLLED for (int k = DEGREE - 1; k >= 2; k--) series = series * r + INVERSE_FACTORIALS[k];
    return series * (r * r) + r;
}

/* For x <= 0 or NaN. */
INLINE vec exp_negative(vec x) {
    vec rounded;
    const vec q = reduce(x, &rounded), scale = power_of_two(rounded);
    return (vec)((mask)(scale * q + scale) & ~(x < LOWEST));
}

INLINE vec exp_any(vec x) {
    vec rounded;
    const vec q = reduce(choose(x > HIGHEST, splat(HIGHEST), x), &rounded);
    /* 2^n can overflow where the result does not, so a factor of 2 stays out of it. */
    const vec spare = choose(x > 0, splat(1), splat(0));
    const vec y = ((q + 1) * (spare + 1)) * power_of_two(rounded - spare);
    return (vec)((mask)y & ~(x < LOWEST));
}

INLINE mask sign_of(vec x) { return (mask)x & (mask)splat(-0.0); }
INLINE vec minus_abs(vec x) { return (vec)((mask)x | (mask)splat(-0.0)); }

INLINE vec sigmoid_of(vec x) {
    const vec e = exp_negative(minus_abs(x));
    return choose(x < 0, e, splat(1)) / (1 + e);
}

/* From t = exp(-2|x|) - 1, which keeps its digits near 0. Beyond |x| = 20, tanh rounds to 1. */
INLINE vec tanh_of(vec x) {
    vec rounded;
    const vec q = reduce(greater(splat(-40), 2 * minus_abs(x)), &rounded);
    const vec scale = power_of_two(rounded), t = scale * q + (scale - 1), y = t / (2 + t);
    return (vec)(((mask)y ^ sign_of(y)) | sign_of(x));
}

#define MAP(name, f)                                                                               \
    static void name(void *out, const void *x, ptrdiff_t count) {                                  \
        EACH_VECTOR(count, store_n((real *)out + i, f(load_n((const real *)x + i, n)), n));        \
    }
MAP(map_exp, exp_any)
MAP(map_sigmoid, sigmoid_of)
MAP(map_tanh, tanh_of)

static double exp_below(void *out, const void *x, double top, ptrdiff_t count) {
    vec total = splat(0);
    EACH_VECTOR(count, {
        const vec e = exp_negative(load_n((const real *)x + i, n) - (real)top);
        if (out) store_n((real *)out + i, e, n);
        total += (vec)((mask)e & first_lanes(n));
    });
    return lane_sum(total);
}
