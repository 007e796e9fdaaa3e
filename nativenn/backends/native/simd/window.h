/* Pooling, with one window in each lane. */

#define TAP(t) load_spaced(p + offsets[t], step, n)
#define OVER_TAPS const real *p, ptrdiff_t step, ptrdiff_t n, const ptrdiff_t *offsets, ptrdiff_t taps

INLINE vec max_of(OVER_TAPS) {
    vec best = TAP(0);
    for (ptrdiff_t t = 1; t < taps; t++) best = maximum(best, TAP(t));
    return best;
}

/* The first of equal maxima wins, and the last NaN. */
INLINE vec argmax_of(OVER_TAPS) {
    vec best = TAP(0), winner = splat(0), number = splat(0);
    for (ptrdiff_t t = 1; t < taps; t++) {
        const vec v = TAP(t);
        number += 1;
        winner = greater(winner, (vec)(((v > best) | (v != v)) & (mask)number));
        best = maximum(best, v);
    }
    return winner;
}

INLINE vec sum_of(OVER_TAPS) {
    vec total = TAP(0);
    for (ptrdiff_t t = 1; t < taps; t++) total += TAP(t);
    return total;
}

static void window_max(const Spacing *spacing, const ptrdiff_t *offsets, ptrdiff_t taps) {
    FILL(spacing, max_of(p, step, n, offsets, taps));
}

static void window_argmax(const Spacing *spacing, const ptrdiff_t *offsets, ptrdiff_t taps) {
    FILL(spacing, argmax_of(p, step, n, offsets, taps));
}

static void window_mean(const Spacing *spacing, const ptrdiff_t *offsets, ptrdiff_t taps,
                        double divisor) {
    FILL(spacing, sum_of(p, step, n, offsets, taps) / (real)divisor);
}
