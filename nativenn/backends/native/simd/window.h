/* Pooling, with one window in each lane. */

#define TAP(t) read_row(at, r, taps.offsets[t])

INLINE void max_of(Stack at, Window taps) {
    vec best[STACK_ROWS];
    EACH_ROW best[r] = TAP(0);
    for (ptrdiff_t t = 1; t < taps.count; t++) EACH_ROW best[r] = maximum(best[r], TAP(t));
    EACH_ROW write_row(at, r, best[r]);
}

static void window_max(const Spacing *spacing, const Window *window) {
    const Window taps = *window;
    BY_STEP(EACH_STACK, spacing, max_of(at, taps));
}

/* The first of equal maxima wins, and the last NaN. */
INLINE void find_winners(vec *winners, Stack at, Window taps) {
    vec best[STACK_ROWS], number = splat(0);
    EACH_ROW best[r] = TAP(0), winners[r] = number;
    for (ptrdiff_t t = 1; t < taps.count; t++) {
        number += 1;
        EACH_ROW {
            const vec v = TAP(t);
            winners[r] = greater(winners[r], (vec)(((v > best[r]) | (v != v)) & (mask)number));
            best[r] = maximum(best[r], v);
        }
    }
}

static void window_argmax(const Spacing *spacing, const Window *window) {
    const Window taps = *window;
    vec winners[STACK_ROWS];
    BY_STEP(EACH_STACK, spacing, {
        find_winners(winners, at, taps);
        EACH_ROW write_row(at, r, winners[r]);
    });
}

INLINE void route(Stack at, Window taps, real *dx) {
    vec winners[STACK_ROWS], dy[STACK_ROWS], number = splat(0);
    find_winners(winners, at, taps);
    EACH_ROW dy[r] = as_loaded(load_n(at.dense + r * at.dense_stride, at.n));
    for (ptrdiff_t t = 0; t < taps.count; t += 2, number += 2) EACH_ROW {
        real *to = dx + taps.offsets[t] + r * at.spaced_stride;
        const vec left = (vec)((winners[r] == number) & (mask)dy[r]);
        const vec right = (vec)((winners[r] == number + 1) & (mask)dy[r]);
        store_n(to, SHUFFLE(left, right, ZIP, 0), MIN(2 * at.n, LANES));
        if (2 * at.n > LANES) store_n(to + LANES, SHUFFLE(left, right, ZIP, 1), 2 * at.n - LANES);
    }
}

static void window_route(const Spacing *spacing, const Window *window, void *dx) {
    const Spacing s = *spacing;
    const Window taps = *window;
    EACH_STACK(s, 2, route(at, taps, (real *)dx + (at.spaced - (real *)s.spaced)));
}

INLINE void credit(Stack at, Window taps, real *dx, ptrdiff_t first, ptrdiff_t end, bool add) {
    vec winners[STACK_ROWS], dy[STACK_ROWS], number = splat(first);
    find_winners(winners, at, taps);
    EACH_ROW dy[r] = load_n(at.dense + r * at.dense_stride, at.n);
    for (ptrdiff_t t = first; t < end; t++, number += 1) EACH_ROW {
        real *to = dx + taps.offsets[t] + r * at.spaced_stride;
        const vec won = (vec)((winners[r] == number) & (mask)dy[r]);
        store_n(to, add ? load_n(to, at.n) + won : won, at.n);
    }
}

static void window_credit(const Spacing *spacing, const Window *window, void *dx, ptrdiff_t first,
                          ptrdiff_t end, int add) {
    const Spacing s = *spacing;
    const Window taps = *window;
    ptrdiff_t top = 0;
#define CREDIT(height)                                                                             \
    for (; top + height <= s.rows; top += height)                                                  \
        EACH_VECTOR(s.columns, AT(s, 1, height, i, n, {                                            \
            credit(at, taps, (real *)dx + (at.spaced - (real *)s.spaced), first, end, add);        \
        }))
    CREDIT(STACK_ROWS);
    CREDIT(1);
}

INLINE void mean_of(Stack at, Window taps, real divisor) {
    vec total[STACK_ROWS];
    EACH_ROW total[r] = TAP(0);
    for (ptrdiff_t t = 1; t < taps.count; t++) EACH_ROW total[r] += TAP(t);
    EACH_ROW write_row(at, r, total[r] / divisor);
}

static void window_mean(const Spacing *spacing, const Window *window, double divisor) {
    const Window taps = *window;
    BY_STEP(EACH_STACK, spacing, mean_of(at, taps, divisor));
}
