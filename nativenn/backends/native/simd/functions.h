/* The element-wise functions. Each is a row of the table at the end, and at most a formula above
 * it. A formula covers the ordinary range, and leaves the rare lanes outside it to libm. */
#include <float.h>

#define LIBM(name) BY_TYPE(name##f, name)

/* Replaces each lane of `result` that is not `ordinary` with an expression of `lane`. */
#define MEND(result, ordinary, expression)                                                         \
    do {                                                                                           \
        const mask rare = ~(ordinary);                                                             \
        if (__builtin_expect(any(rare), 0))                                                        \
            for (int lane = 0; lane < LANES; lane++)                                               \
                if (rare[lane]) result[lane] = expression;                                         \
    } while (0)

INLINE vec absolute(vec x) { return (vec)((mask)x ^ sign_of(x)); }
INLINE vec with_sign_of(vec x, vec v) { return (vec)((mask)v | sign_of(x)); }
INLINE vec one_if(mask m) { return (vec)(m & (mask)splat(1)); }

/* From WHOLE on every number is an integer, so adding it rounds to the nearest even one. */
INLINE vec round_of(vec x) {
    static const real WHOLE = BY_TYPE(0x1p23, 0x1p52);
    const vec size = absolute(x);
    return choose(size < WHOLE, with_sign_of(x, (size + WHOLE) - WHOLE), x);
}

INLINE vec floor_of(vec x) {
    const vec nearest = round_of(x);
    return nearest - one_if(nearest > x);
}

INLINE mask is_positive_normal(vec x) {
    return (x >= BY_TYPE(FLT_MIN, DBL_MIN)) & (x <= BY_TYPE(FLT_MAX, DBL_MAX));
}

/* c[0] + c[1] x + ..., for an even count of terms. The even and the odd ones go side by side. */
INLINE vec polynomial(vec x, const real *c, int terms) {
    vec even = splat(c[terms - 2]), odd = splat(c[terms - 1]);
    UNROLLED for (int k = terms - 4; k >= 0; k -= 2) {
        even = even * (x * x) + c[k];
        odd = odd * (x * x) + c[k + 1];
    }
    return odd * x + even;
}

/* The same with fewer operations, for where other work fills the waits. */
INLINE vec horner(vec x, const real *c, int terms) {
    vec sum = splat(c[terms - 1]);
    UNROLLED for (int k = terms - 2; k >= 0; k--) sum = sum * x + c[k];
    return sum;
}

INLINE vec expm1_of(vec x) {
    vec q = greater(splat(LOWEST), x), rounded;
    reduce(&q, &rounded, 1);
    vec result = with_sign_of(x, power_of_two(rounded) * q + (power_of_two(rounded) - 1));
    MEND(result, x < HIGHEST - 2, LIBM(expm1)(x[lane]));
    return result;
}

/* With a positive, normal x = 2^k m and m within a factor of sqrt(2) of 1, returns log(m). That is
 * 2 atanh(s), where s = f / (2 + f) and f = m - 1. */
INLINE vec log_of_mantissa(vec x, vec *k) {
    static const real ATANH[] = {2. / 3,  2. / 5,  2. / 7,  2. / 9,  2. / 11,
                                 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21};
    const bits one = (bits)splat(1), lowest = (bits)splat(0.7071067811865476);
    const bits exponent = ((bits)x + (one - lowest)) >> MANTISSA;
    *k = (vec)(exponent + (bits)splat(ROUNDER - BIAS)) - ROUNDER;
    const vec f = (vec)((bits)x - (exponent << MANTISSA) + one) - 1, s = f / (2 + f);
    return f - s * (f - s * s * polynomial(s * s, ATANH, BY_TYPE(4, 10)));
}

INLINE vec log_plus(vec x, vec small) {
    vec k;
    const vec rest = log_of_mantissa(x, &k);
    return k * LN2_HIGH + (rest + (k * LN2_LOW + small));
}

INLINE vec log_of(vec x) {
    vec result = log_plus(x, splat(-0.0));
    MEND(result, is_positive_normal(x), LIBM(log)(x[lane]));
    return result;
}

/* What rounding 1 + x loses comes back through the derivative. */
INLINE vec log1p_of(vec x) {
    const vec sum = 1 + x;
    vec result = with_sign_of(x, log_plus(sum, (x - (sum - 1)) / sum));
    MEND(result, is_positive_normal(sum), LIBM(log1p)(x[lane]));
    return result;
}

/* x^y = 2^(k y) exp(y log m). The leading digits of y times k are exact, so the error does not grow
 * with k. Squares and cubes are products: they are common, and x may be negative. */
INLINE vec power_of(vec x, vec y) {
    const mask is_product = (y == 1) | (y == 2) | (y == 3);
    const vec product = x * choose(y > 1, x, splat(1)) * choose(y > 2, x, splat(1));
    if (!any(~is_product)) return product;
    vec k;
    const vec rest = log_of_mantissa(x, &k), leading = (vec)((bits)y >> 12 << 12);
    const vec rounded = k * leading + ROUNDER;
    const vec fraction = (k * leading - (rounded - ROUNDER)) + k * (y - leading);
    vec result = y * rest + fraction * (real)0.6931471805599453;
    exp_any(&result, 1);
    result = choose(is_product, product, result * power_of_two(rounded));
    const mask moderate = (absolute(y) <= 8) & (absolute(k * y) < (real)(BIAS - 8));
    MEND(result, is_product | (is_positive_normal(x) & moderate), LIBM(pow)(x[lane], y[lane]));
    return result;
}

/* sin(x + quarters pi / 2), from x = n pi / 2 + r and Taylor's series for |r| <= pi / 4. */
INLINE vec sine(vec x, int quarters, real (*exact)(real)) {
    static const real SIN[] = {
        1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
        -1. / 1307674368000};
    static const real COS[] = {
        -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600, -1. / 87178291200,
        1. / 20922789888000};
    /* Below the limit, n times each of the first two parts is exact. */
    static const real LIMIT = BY_TYPE(8192, 1e6);
    static const real HALF_PI[] = {BY_TYPE(0x1.92p0, 0x1.921fb544p0),
                                   BY_TYPE(0x1.fb4p-12, 0x1.0b4611a6p-34),
                                   BY_TYPE(7.549789954891882e-8, 2.0222662487959506e-21)};
    const vec rounded = x * (real)0.6366197723675814 + (ROUNDER - BIAS);
    const vec n = rounded - (ROUNDER - BIAS);
    const vec r = x - n * HALF_PI[0] - n * HALF_PI[1] - n * HALF_PI[2], square = r * r;
    const bits quadrant = (bits)rounded + quarters;
    vec result = choose((mask)-(quadrant & 1), 1 + square * polynomial(square, COS, BY_TYPE(4, 8)),
                        r * polynomial(square, SIN, BY_TYPE(6, 8)));
    result = (vec)((bits)result ^ quadrant >> 1 << (REAL_BITS - 1));
    MEND(result, absolute(x) < LIMIT, exact(x[lane]));
    return result;
}

/* atan |x| is 0, pi / 4 or pi / 2, plus Taylor's series for an r with |r| <= tan(pi / 8). */
INLINE vec atan_of(vec x) {
    static const real ATAN[] = {
        -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11, 1. / 13, -1. / 15, 1. / 17, -1. / 19, 1. / 21,
        -1. / 23, 1. / 25, -1. / 27, 1. / 29, -1. / 31, 1. / 33, -1. / 35, 1. / 37, -1. / 39,
        1. / 41};
    const vec t = absolute(x);
    const mask middle = t > (real)0.41421356237309503, far = t > (real)2.414213562373095;
    const vec over = choose(far, splat(-1), t - one_if(middle));
    const vec r = over / choose(far, t, choose(middle, t + 1, splat(1))), square = r * r;
    const vec rest = r + r * square * polynomial(square, ATAN, BY_TYPE(8, 20));
    return with_sign_of(x, (one_if(middle) + one_if(far)) * (real)0.7853981633974483 + rest);
}

/* The standard normal distribution has bell(t) * ratio(t) of its mass beyond t >= 0, where bell(t)
 * is exp(-t^2 / 2). At FAR that comes out as 0. */
static const real FAR = BY_TYPE(13.27, 38.6);
INLINE vec distance_of(vec x) { return -greater(splat(-FAR), minus_abs(x)); }

#if REAL_BITS == 32 /* minimax fits, within 9.2e-8 and 5.3e-9 */
INLINE vec bell(vec t) {
    static const real EXP2[] = {1, .693146978, .240222421, .0555073375, .00967151329, .00132647265};
    const vec y = t * t * (LOG2_E / -2), rounded = y + ROUNDER;
    return horner(y - (rounded - ROUNDER), EXP2, 6) * power_of_two(rounded);
}

INLINE vec ratio(vec t) {
    static const real OVER[] = {.5, .435000918, .180777127, .0397992584, .00399083863};
    static const real UNDER[] = {1, 1.66788664, 1.19233186, .462976398, .0997694737, .0100034025};
    return horner(t, OVER, 5) / horner(t, UNDER, 6);
}
#else
INLINE vec bell(vec t) {
    vec y = t * t / -2;
    exp_negative(&y, 1);
    return y;
}

/* With s = t / sqrt(2), it is P((s - 4) / (s + 4)) / (s + 4) / 2: a fit within 4.5e-17. */
INLINE vec ratio(vec t) {
    static const real P[] = {
        1.095995661000491, -.976548729080882, .7732087022652445, -.5408538313132373,
        .33085158787760494, -.17401093724002412, .07638151491798655, -.026370053335792152,
        .006112055561520028, -.0002809589361614694, -.0004550520984414161, .0001768133731608198,
        -3.637365139750899e-6, -1.8863385851451652e-5, 4.699378095850966e-6, 1.4309369258020254e-6,
        -8.525842337339482e-7, -8.629365949188262e-8, 1.2783129390278686e-7, 1.0239305427585203e-8,
        -1.511416736792333e-8, -3.2935294818640305e-9};
    const vec s = t * 0.7071067811865476, inverse = 1 / (s + 4);
    return polynomial(2 * s * inverse - 1, P, sizeof P / sizeof(real)) * inverse / 2;
}
#endif

/* Near 0, where 1 - erfc would cancel, it is Taylor's series. */
INLINE vec erf_of(vec x) {
    static const real ERF[] = {
        1, -1. / 3, 1. / 10, -1. / 42, 1. / 216, -1. / 1320, 1. / 9360, -1. / 75600, 1. / 685440,
        -1. / 6894720, 1. / 76204800, -1. / 918086400, 1. / 11975040000, -1. / 168129561600,
        1. / 2528170444800, -1. / 40537905408000};
    const vec t = absolute(x), square = t * t, far = distance_of(x * (real)1.4142135623730951);
    const vec near = t * ((real)1.1283791670955126 * polynomial(square, ERF, BY_TYPE(8, 16)));
    return with_sign_of(x, choose(t < (real)0.75, near, 1 - 2 * bell(far) * ratio(far)));
}

INLINE vec gelu_of(vec x) {
    const vec t = distance_of(x);
    return greater(splat(0), x) - t * ratio(t) * bell(t);
}

INLINE vec gelu_slope(vec x) {
    const vec t = distance_of(x), below = (ratio(t) - t * (real)0.3989422804014327) * bell(t);
    return choose(x < 0, below, 1 - below);
}

/* A row has the name in the traits' table; whether a few thousand elements repay a thread; and
 * either a formula in the operands A, B and C, or one of the functions of activation.h. */
enum { CHEAP, COSTLY };
#define EACH_FUNCTION(FORMULA, CHAINED)                                                            \
    FORMULA(copy, CHEAP, A)                                                                        \
    FORMULA(negative, CHEAP, -A)                                                                   \
    FORMULA(abs, CHEAP, absolute(A))                                                               \
    FORMULA(sign, CHEAP, choose(absolute(A) > 0, with_sign_of(A, splat(1)), A))                    \
    FORMULA(floor, CHEAP, floor_of(A))                                                             \
    FORMULA(round, CHEAP, round_of(A))                                                             \
    FORMULA(add, CHEAP, A + B)                                                                     \
    FORMULA(subtract, CHEAP, A - B)                                                                \
    FORMULA(multiply, CHEAP, A * B)                                                                \
    FORMULA(divide, CHEAP, A / B)                                                                  \
    FORMULA(power, COSTLY, power_of(A, B))                                                         \
    FORMULA(maximum, CHEAP, maximum(A, B))                                                         \
    FORMULA(minimum, CHEAP, -maximum(-A, -B))                                                      \
    FORMULA(less, CHEAP, one_if(A < B))                                                            \
    FORMULA(less_equal, CHEAP, one_if(A <= B))                                                     \
    FORMULA(equal, CHEAP, one_if(A == B))                                                          \
    FORMULA(where, CHEAP, choose(A == 0, C, B))                                                    \
    /* These two stand for a `where` that picks one of the two operands of a `less`. */            \
    FORMULA(the_less, CHEAP, lesser(A, B))                                                         \
    FORMULA(the_more, CHEAP, greater(B, A))                                                        \
    FORMULA(sqrt, COSTLY, root(A))                                                                 \
    CHAINED(exp, COSTLY, exp_any)                                                                  \
    FORMULA(expm1, COSTLY, expm1_of(A))                                                            \
    FORMULA(log, COSTLY, log_of(A))                                                                \
    FORMULA(log1p, COSTLY, log1p_of(A))                                                            \
    FORMULA(sin, COSTLY, sine(A, 0, LIBM(sin)))                                                    \
    FORMULA(cos, COSTLY, sine(A, 1, LIBM(cos)))                                                    \
    FORMULA(atan, COSTLY, atan_of(A))                                                              \
    FORMULA(erf, COSTLY, erf_of(A))                                                                \
    FORMULA(gelu, COSTLY, gelu_of(A))                                                              \
    FORMULA(gelu_grad, COSTLY, B * gelu_slope(A))                                                  \
    CHAINED(relu, CHEAP, relu_of)                                                                  \
    FORMULA(relu_grad, CHEAP, choose(A <= 0, splat(0), B))                                         \
    CHAINED(sigmoid, COSTLY, sigmoid_of)                                                           \
    FORMULA(sigmoid_grad, CHEAP, B * (A * (1 - A)))                                                \
    CHAINED(tanh, COSTLY, tanh_of)                                                                 \
    /* Rounding the square on its own gives the same bits with and without FMA. */                 \
    FORMULA(tanh_grad, CHEAP, B * (1 - in_register(A * A)))

#define MAP(name)                                                                                  \
    static void map_##name(void *out, const void *a, const void *b, const void *c, ptrdiff_t length)
#define A load_n((const real *)a + i, n)
#define B load_n((const real *)b + i, n)
#define C load_n((const real *)c + i, n)
#define MAP_FORMULA(name, cost, formula)                                                           \
    MAP(name) { EACH_VECTOR(length, store_n((real *)out + i, formula, n)); }
#define MAP_CHAINED(name, cost, f)                                                                 \
    MAP(name) {                                                                                    \
        vec v[CHAINS];                                                                             \
        EACH_CHAIN(length, {                                                                       \
            EACH v[c] = load_n((const real *)a + at + c * LANES, n);                               \
            f(v, count);                                                                           \
            EACH store_n((real *)out + at + c * LANES, v[c], n);                                   \
        });                                                                                        \
    }
EACH_FUNCTION(MAP_FORMULA, MAP_CHAINED)
#undef A
#undef B
#undef C

#define TABLE_ROW(name, cost, _) {#name, map_##name, cost},
static const Function FUNCTIONS[] = {EACH_FUNCTION(TABLE_ROW, TABLE_ROW) {NULL, NULL, 0}};
