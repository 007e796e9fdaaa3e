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

/* The smallest element is minus the largest of the negated ones. */
INLINE vec negated_if(bool least, vec v) {
    return (vec)((mask)v ^ (mask)splat(least ? -0.0 : 0.0));
}

static double extreme(const void *data, ptrdiff_t count, int least) {
    const real *x = data;
    vec top = splat(-INFINITY), second = top;
    for (; count >= 2 * LANES; count -= 2 * LANES, x += 2 * LANES) {
        top = maximum(top, negated_if(least, load(x)));
        second = maximum(second, negated_if(least, load(x + LANES)));
    }
    EACH_VECTOR(count, {
        top = maximum(top, choose(first_lanes(n), negated_if(least, load_n(x + i, n)), top));
    });
    top = maximum(top, second);
    FOLD(top, maximum);
    return negated_if(least, top)[0];
}

static ptrdiff_t find(const void *data, ptrdiff_t count, double value) {
    EACH_VECTOR(count, {
        const vec v = load_n((const real *)data + i, n);
        const mask found = (v == (real)value) | (v != v);
        if (any(found)) return MIN(i + first_set(found), count - 1);
    });
    return count - 1;
}

/* Runs a statement for each band of `height` rows, which start at row[0], row[1], ... The results
 * so far are read and written once per band, and each row is read from left to right. */
enum { BAND = 8 };
#define BANDS_OF(rows, ...)                                                                        \
    for (; first + rows <= end; first += rows) {                                                   \
        const int height = rows;                                                                   \
        const real *row[rows];                                                                     \
        UNROLLED for (int r = 0; r < height; r++) row[r] = row_of(x, first + r);                   \
        __VA_ARGS__;                                                                               \
    }
#define EACH_BAND(...) BANDS_OF(BAND, __VA_ARGS__) BANDS_OF(1, __VA_ARGS__)
#define EACH_LATER_ROW UNROLLED for (int r = 1; r < height; r++)

static void column_sums(double *sums, const Matrix *x, ptrdiff_t first, ptrdiff_t end,
                        ptrdiff_t columns) {
    EACH_BAND({
        ptrdiff_t i = 0;
        for (; i + WIDE_LANES <= columns; i += WIDE_LANES) {
            wide band = load_wide(row[0] + i), total;
            EACH_LATER_ROW band += load_wide(row[r] + i);
            memcpy(&total, sums + i, sizeof total);
            total += band;
            memcpy(sums + i, &total, sizeof total);
        }
        for (; i < columns; i++) {
            double band = row[0][i];
            EACH_LATER_ROW band += row[r][i];
            sums[i] += band;
        }
    })
}

static void column_extremes(void *extremes, const Matrix *x, ptrdiff_t first, ptrdiff_t end,
                            ptrdiff_t columns, int least) {
    real *tops = extremes;
    EACH_BAND(EACH_VECTOR(columns, {
        vec top = negated_if(least, load_n(tops + i, n));
        for (int r = 0; r < height; r++)
            top = maximum(top, negated_if(least, load_n(row[r] + i, n)));
        store_n(tops + i, negated_if(least, top), n);
    }))
}
