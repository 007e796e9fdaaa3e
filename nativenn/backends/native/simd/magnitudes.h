/* The sizes of values, from which conv/_outliers.pxd and conv/_filter_outliers.pxd decide where
 * Winograd's method is accurate enough. */

INLINE real capped_rectangle(const Pixels *p, ptrdiff_t rows, ptrdiff_t columns, const real *gains,
                             real cap) {
    vec sum = splat(0);
    EACH_VECTOR(p->channels, {
        vec channel = splat(0);
        for (ptrdiff_t row = 0; row < rows; row++) {
            const real *x = (const real *)p->data + row * p->stride + i;
            for (ptrdiff_t column = 0; column < columns; column++)
                channel += absolute(load_n(x + column * p->channels, n));
        }
        sum += lesser(splat(cap), channel * load_n(gains + i, n));
    });
    return lane_sum(sum);
}

static double capped_sum(const Pixels *p, const void *gains, double cap) {
    if (p->rows == 2 && p->columns == 2) return capped_rectangle(p, 2, 2, gains, cap);
    if (p->rows == 1 && p->columns == 2) return capped_rectangle(p, 1, 2, gains, cap);
    return capped_rectangle(p, p->rows, p->columns, gains, cap);
}

INLINE vec zipped_peak(vec a, vec b) {
    return greater(SHUFFLE(a, b, ZIP, 0), SHUFFLE(a, b, ZIP, 1));
}

/* Lane i of the result is the largest lane of v[i], for i below 4. */
INLINE vec lane_peaks(const vec *v) {
    vec peaks = zipped_peak(zipped_peak(v[0], v[2]), zipped_peak(v[1], v[3]));
    FOLD_STEP(peaks, greater, 4);
    FOLD_STEP(peaks, greater, 8);
    return peaks;
}

#define EACH_PIXEL UNROLLED for (int k = 0; k < SURVEYED_PIXELS; k++)

static double survey(void *peaks, const Tallies *tallies, const void *x, ptrdiff_t pixels,
                     ptrdiff_t channels) {
    real *tops = (real *)tallies->tops;
    real *counts = (real *)tallies->even_counts, *sums = (real *)tallies->even_sums;
    vec total = splat(0);
    for (ptrdiff_t next = 0; next < pixels; next += SURVEYED_PIXELS) {
        /* The last group overlaps the one before it, or else repeats a pixel. */
        const ptrdiff_t first = next ? MIN(next, pixels - SURVEYED_PIXELS) : 0;
        const real *pixel[SURVEYED_PIXELS];
        vec peak[SURVEYED_PIXELS];
        EACH_PIXEL pixel[k] = (const real *)x + MIN(first + k, pixels - 1) * channels;
        EACH_PIXEL peak[k] = splat(0);
        EACH_VECTOR(channels, {
            vec sum = splat(0), least = splat(INFINITY);
            EACH_PIXEL {
                const vec size = absolute(load_n(pixel[k] + i, n));
                fetch(pixel[k] + i, 2 * SURVEYED_PIXELS * channels);
                sum += size, least = lesser(size, least), peak[k] = greater(size, peak[k]);
            }
            const mask even = least * EVEN_RANGE > sum;
            store(tops + i, greater(sum, load(tops + i)));
            store(counts + i, load(counts + i) + one_if(even));
            store(sums + i, load(sums + i) + (vec)(even & (mask)sum));
            total += sum;
        });
        UNROLLED for (int k = 0; k < SURVEYED_PIXELS; k += 4) {
            const vec found = lane_peaks(peak + k);
            memcpy((real *)peaks + first + k, &found, 4 * sizeof(real));
        }
    }
    return lane_sum(total);
}
