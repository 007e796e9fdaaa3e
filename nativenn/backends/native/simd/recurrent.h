/* One sample's step of a recurrent layer, after its product. The gates are activated in whole
 * passes, since the chain of steps for a single vector would mostly wait. */

#define UNPACK                                                                                     \
    const ptrdiff_t units = s->units, hidden = s->hidden, part = s->part;                          \
    real *const x = (real *)s->x, *const y = (real *)s->y, *const h = (real *)s->h;                \
    real *const saved = (real *)s->saved
#define GET(row) load_n((row) + i, n)
#define PUT(row, value) store_n((row) + i, value, n)
#define SIGMOID(row, count) map_sigmoid(row, row, NULL, NULL, count)
#define TANH(row, count) map_tanh(row, row, NULL, NULL, count)

static void lstm_step(const Step *s) {
    UNPACK;
    real *const p = (real *)s->p, *const c = (real *)s->c;
    real *const in = p, *const forget = p + units, *const g = p + 2 * units, *const o = g + units;
    for (int k = 0; k < 4; k++) map_add(p + k * units, p + k * units, x + k * hidden, NULL, units);
    SIGMOID(in, 2 * units), TANH(g, units), SIGMOID(o, units);
    if (saved) {
        const real *const rows[] = {h, c, in, forget, g, o};
        for (int k = 0; k < 6; k++) map_copy(saved + k * part, rows[k], NULL, NULL, units);
    }
    EACH_VECTOR(units, PUT(c, GET(forget) * GET(c) + GET(in) * GET(g)));
    map_tanh(g, c, NULL, NULL, units);
    map_multiply(y, o, g, NULL, units);
}

static void lstm_step_back(const Step *s) {
    UNPACK;
    real *const c = (real *)s->c;
    const real *const old = saved + part, *const in = old + part, *const forget = in + part;
    const real *const cand = forget + part, *const out = cand + part;
    EACH_VECTOR(units, PUT(x, GET(forget) * GET(old) + GET(in) * GET(cand)));
    TANH(x, units);
    EACH_VECTOR(units, {
        const vec t = GET(x), a = GET(in), f = GET(forget), g = GET(cand), o = GET(out);
        const vec dh = GET(h) + GET(y), dc = GET(c) + dh * o * (1 - t * t);
        PUT(x, dc * g * (a * (1 - a)));
        PUT(x + hidden, dc * GET(old) * (f * (1 - f)));
        PUT(x + 2 * hidden, dc * a * (1 - g * g));
        PUT(x + 3 * hidden, dh * t * (o * (1 - o)));
        PUT(c, dc * f);
        PUT(h, splat(0));
    });
}

static void gru_step(const Step *s) {
    UNPACK;
    real *const p = (real *)s->p;
    real *const r = p, *const z = p + units, *const product = z + units;
    for (int k = 0; k < 2; k++) map_add(p + k * units, p + k * units, x + k * hidden, NULL, units);
    SIGMOID(r, 2 * units);
    EACH_VECTOR(units, PUT(y, GET(x + 2 * hidden) + GET(r) * GET(product)));
    TANH(y, units);
    if (saved) {
        const real *const rows[] = {h, r, z, y, product};
        for (int k = 0; k < 5; k++) map_copy(saved + k * part, rows[k], NULL, NULL, units);
    }
    EACH_VECTOR(units, PUT(y, (1 - GET(z)) * GET(y) + GET(z) * GET(h)));
}

static void gru_step_back(const Step *s) {
    UNPACK;
    real *const p = (real *)s->p;
    EACH_VECTOR(units, {
        const vec r = GET(saved + part), z = GET(saved + 2 * part), fresh = GET(saved + 3 * part);
        const vec dh = GET(h) + GET(y), dn = dh * (1 - z) * (1 - fresh * fresh);
        const vec dr = dn * GET(saved + 4 * part) * (r * (1 - r));
        const vec dz = dh * (GET(saved) - fresh) * (z * (1 - z));
        PUT(x, dr), PUT(x + hidden, dz), PUT(x + 2 * hidden, dn);
        PUT(p, dr), PUT(p + hidden, dz), PUT(p + 2 * hidden, dn * r);
        PUT(h, dh * z);
    });
}
