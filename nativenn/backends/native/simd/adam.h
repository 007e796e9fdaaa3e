/* Adam's whole update in one pass. */

static void adam(void *dst, const void *grad, void *moms, void *vels, void *max_vels,
                 ptrdiff_t count, const AdamSettings *s) {
    const real beta1 = s->beta1, rest1 = 1 - s->beta1, beta2 = s->beta2, rest2 = 1 - s->beta2;
    const real eps = s->eps, step_size = s->step_size, vel_scale = s->vel_scale;
    const real decay = s->decay, shrink = s->shrink;
    EACH_VECTOR(count, {
        const vec p = load_n((real *)dst + i, n);
        vec g = load_n((const real *)grad + i, n);
        if (decay != 0) g += decay * p;
        const vec m = beta1 * load_n((real *)moms + i, n) + rest1 * g;
        vec v = beta2 * load_n((real *)vels + i, n) + rest2 * g * g;
        store_n((real *)moms + i, m, n);
        store_n((real *)vels + i, v, n);
        if (max_vels) {
            v = maximum(load_n((real *)max_vels + i, n), v);
            store_n((real *)max_vels + i, v, n);
        }
        store_n((real *)dst + i, shrink * p - step_size * (m / (root(v) * vel_scale + eps)), n);
    });
}
