/* The backward pass of attention, for one query. */

static void score_grads(void *scores, void *grads, const void *kept, ptrdiff_t length, double top,
                        double inverse, double delta) {
    real *const p = scores, *const d = grads;
    vec v[CHAINS];
    EACH_CHAIN(length, {
        /* The scores were computed anew, and rounding may have left one above the old maximum. */
        EACH v[c] = -greater(splat(0), (real)top - load_n(p + at + c * LANES, n));
        exp_negative(v, count);
        EACH {
            const ptrdiff_t j = at + c * LANES;
            const vec weight = v[c] * (real)inverse;
            const vec factor = kept ? load_n((const real *)kept + j, n) : splat(1);
            store_n(d + j, weight * (load_n(d + j, n) * factor - (real)delta), n);
            store_n(p + j, weight * factor, n);
        }
    });
}
