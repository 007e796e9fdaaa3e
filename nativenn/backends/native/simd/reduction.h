/* Reductions of contiguous elements. */

enum { WIDE_LANES = VECTOR_BYTES / 8, WAYS = 4 };
typedef double wide __attribute__((vector_size(VECTOR_BYTES)));

INLINE wide load_wide(const real *p) {
    wide v;
    UNROLLED for (int i = 0; i < WIDE_LANES; i++) v[i] = p[i];
    return v;
}

INLINE double load_one(const real *p) { return *p; }

/* Returns the float64 sum of TERM(load, i) for i below n. */
#define RETURN_SUM(TERM, n)                                                                        \
    wide sums[WAYS] = {{0}};                                                                       \
    ptrdiff_t i = 0;                                                                               \
    for (; i + WAYS * WIDE_LANES <= n; i += WAYS * WIDE_LANES)                                     \
        UNROLLED for (int w = 0; w < WAYS; w++) sums[w] += TERM(load_wide, i + w * WIDE_LANES);    \
    for (; i + WIDE_LANES <= n; i += WIDE_LANES) sums[0] += TERM(load_wide, i);                    \
    const wide all = (sums[0] + sums[1]) + (sums[2] + sums[3]);                                    \
    double total = 0;                                                                              \
    for (; i < n; i++) total += TERM(load_one, i);                                                 \
    UNROLLED for (int lane = 0; lane < WIDE_LANES; lane++) total += all[lane];                     \
    return total

#define X(load, i) load((const real *)x + i)
#define Y(load, i) load((const real *)y + i)
#define PRODUCT(load, i) ((X(load, i) - x0) * (Y(load, i) - y0))
#define SQUARE(load, i) ((X(load, i) - Y(load, i)) * (X(load, i) - Y(load, i)))

static double sum(const void *x, ptrdiff_t n) { RETURN_SUM(X, n); }

static double dot(const void *x, double x0, const void *y, double y0, ptrdiff_t n) {
    RETURN_SUM(PRODUCT, n);
}

static double distance(const void *x, const void *y, ptrdiff_t n) { RETURN_SUM(SQUARE, n); }

static double largest(const void *data, ptrdiff_t count) {
    const real *x = data;
    vec top = splat(-INFINITY), second = top;
    for (; count >= 2 * LANES; count -= 2 * LANES, x += 2 * LANES) {
        top = greater(load(x), top);
        second = greater(load(x + LANES), second);
    }
    EACH_VECTOR(count, top = greater(choose(first_lanes(n), load_n(x + i, n), top), top));
    top = greater(second, top);
    FOLD(top, greater);
    return top[0];
}
