/* Normalising a line of elements, and its gradients. */

#define X_AT(at) load_n((const real *)line.x + (at), n)
#define WEIGHT_AT(at) load_n((const real *)line.weight + (at), n)
#define DY_AT(at) load_n((const real *)dy + (at), n)

INLINE void sum_deviations(double sums[4], Line line, const void *dy, bool going_back) {
    const real scale = line.inverse, centre = line.mean * line.inverse;
    vec ways[2][4] = {{{0}}};
    EACH_CHAIN(line.size, EACH {
        const ptrdiff_t j = at + c * LANES;
        const vec all = X_AT(j) * scale - centre;
        const vec d = IS_WHOLE(n) ? all : choose(first_lanes(n), all, splat(0));
        vec *const sum = ways[c % 2];
        sum[0] += d, sum[1] += d * d;
        if (going_back) {
            const vec g = line.shared ? DY_AT(j) : DY_AT(j) * WEIGHT_AT(j);
            sum[2] += g, sum[3] += g * d;
        }
    });
    const int wanted = going_back ? 4 : 2, together = MIN(wanted, GROUP);
    UNROLLED for (int k = 0; k < wanted; k++) ways[0][k] += ways[1][k];
    UNROLLED for (int k = 0; k < wanted; k += together) {
        const vec totals = lane_sums(ways[0] + k, together);
        UNROLLED for (int lane = 0; lane < together; lane++) sums[k + lane] += totals[lane];
    }
}

static void deviations(double sums[4], const Line *line, const void *dy) {
    if (dy) sum_deviations(sums, *line, dy, true);
    else sum_deviations(sums, *line, dy, false);
}

/* The mean is in two parts, since float32 cannot hold all the digits of a large one. */
#define STANDARDISE(given)                                                                         \
    const Line line = *given;                                                                      \
    const real high = line.mean, inverse = line.inverse, low = (line.mean - high) * line.inverse
#define XHAT ((X_AT(i) - high) * inverse - low)

static void normalise(void *out, const Line *given, const void *shift) {
    STANDARDISE(given);
    const real *const bias = shift;
    real *const y = out;
    if (line.shared) {
        const real w = *(const real *)line.weight, b = *bias;
        EACH_VECTOR(line.size, store_n(y + i, XHAT * w + b, n));
    } else if (bias) {
        EACH_VECTOR(line.size, store_n(y + i, XHAT * WEIGHT_AT(i) + load_n(bias + i, n), n));
    } else {
        EACH_VECTOR(line.size, store_n(y + i, XHAT * WEIGHT_AT(i), n));
    }
}

static void norm_grad(void *out, void *dweight, void *dbias, const Line *given, const void *dy) {
    STANDARDISE(given);
    const real shift = line.shift, slope = line.slope;
    real *const dx = out, *const dw = dweight, *const db = dbias;
    if (line.shared) {
        const real w = *(const real *)line.weight;
        EACH_VECTOR(line.size, store_n(dx + i, (DY_AT(i) * w - shift - XHAT * slope) * inverse, n));
        return;
    }
    EACH_VECTOR(line.size, {
        const vec d = DY_AT(i), xhat = XHAT, g = d * WEIGHT_AT(i);
        store_n(dw + i, load_n(dw + i, n) + d * xhat, n);
        store_n(db + i, load_n(db + i, n) + d, n);
        store_n(dx + i, (g - shift - xhat * slope) * inverse, n);
    });
}
