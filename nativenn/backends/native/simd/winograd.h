/* Winograd's transforms, with one channel or filter in each lane.
 *
 * A tile of `size` values is taken at the points 0, pairs of +p and -p, and infinity. The two of a
 * pair share their even and their odd terms. These points lose fewer digits than 1, 2, 3 do. */

typedef struct {
    int size;
    real point[3];
    real all[4];       /* the coefficients, in x^2, of the product of x^2 - p^2 over the pairs */
    real others[3][3]; /* the same without one pair */
    real scale[4];     /* 1 over the product of a point's distances: for 0, then for each pair */
} Points;

#define SIX_POINTS(p, q, a, b)                                                                     \
    {6, {p, q}, {a * b, -(a + b), 1}, {{-b, 1}, {-a, 1}},                                          \
     {1 / (a * b), 0.5 / (a * (a - b)), 0.5 / (b * (b - a))}}
static const Points FOUR = {4, {1}, {-1, 1}, {{1}}, {-1, 0.5}};
static const Points SIX = SIX_POINTS(0.625, 1.5, 0.390625, 2.25);
static const Points EIGHT = {
    8, {1, 0.5, 2}, {-1, 5.25, -5.25, 1}, {{1, -4.25, 1}, {4, -5, 1}, {0.25, -1.25, 1}},
    {-1, -2. / 9, 32. / 45, 1. / 90},
};

enum { MOST_POINTS = 8 };
typedef enum { INPUT, SCALED, PLAIN } Kind; /* the literature's B, G and A */

#define EACH_PAIR UNROLLED for (int pair = 0; pair < points->size / 2 - 1; pair++)

/* What value j of a tile adds to the first point of a pair. */
INLINE real weight(const Points *points, Kind kind, int pair, int j) {
    const real p = points->point[pair];
    if (kind == INPUT) return points->others[pair][(j - 1) / 2] * (j % 2 ? p : 1);
    const real power = (j > 0 ? p : 1) * (j > 1 ? p : 1) * (j > 2 ? p : 1) * (j > 3 ? p : 1);
    return kind == SCALED ? power * points->scale[1 + pair] : power;
}

/* From n values to one at each point. */
INLINE void evaluate(vec *out, const vec *in, const Points *points, Kind kind, int n) {
    const int last = points->size - 1, first = kind == INPUT, end = kind == INPUT ? last : n;
    EACH_PAIR {
        vec half[2];
        UNROLLED for (int j = first; j < end; j++) {
            const vec term = weight(points, kind, pair, j) * in[j];
            half[j % 2] = j < first + 2 ? term : half[j % 2] + term;
        }
        out[2 * pair + 1] = half[0] + half[1], out[2 * pair + 2] = half[0] - half[1];
    }
    out[0] = kind == INPUT ? in[n - 2] : kind == SCALED ? points->scale[0] * in[0] : in[0];
    out[last] = in[n - 1];
    if (kind == INPUT) EACH_PAIR {
        out[0] += points->all[pair] * in[2 * pair];
        out[last] += points->all[pair] * in[2 * pair + 1];
    }
}

/* The transpose of that. */
INLINE void combine(vec *out, const vec *in, const Points *points, Kind kind, int n) {
    EACH_PAIR {
        const vec plus = in[2 * pair + 1], minus = in[2 * pair + 2];
        const vec half[2] = {plus + minus, plus - minus};
        UNROLLED for (int j = 0; j < n; j++) {
            const vec term = weight(points, kind, pair, j) * half[j % 2];
            out[j] = pair ? out[j] + term : term;
        }
    }
    out[0] += kind == SCALED ? points->scale[0] * in[0] : in[0];
    out[n - 1] += in[points->size - 1];
}

#define ROLLED _Pragma("GCC unroll 1")

INLINE void fetch(const real *p, ptrdiff_t ahead) {
    __builtin_prefetch((const void *)((uintptr_t)p + ahead * sizeof(real)), 0, 2);
}

INLINE vec largest_size(const vec *v, int n) {
    vec largest = absolute(v[0]);
    UNROLLED for (int i = 1; i < n; i++) largest = greater(absolute(v[i]), largest);
    return largest;
}

INLINE double to_spectrum(const Transform *t, const Points *points, Kind kind, int n) {
    const int size = points->size, width = t->line ? 1 : n;
    const ptrdiff_t plane = t->plane;
    vec peaks = splat(0);
    for (ptrdiff_t lane = 0; lane < t->length; lane += LANES) {
        const ptrdiff_t lanes = kind == SCALED ? LANES : MIN(t->length - lane, LANES);
        const real *tile = (const real *)t->tile + IN_BLOCKS((size_t)lane, t->tile_block);
        real *to = (real *)t->spectrum + IN_BLOCKS((size_t)lane, t->spectrum_block);
        vec in[MOST_POINTS], out[MOST_POINTS], between[MOST_POINTS][MOST_POINTS], peak = splat(0);
        ROLLED for (int j = 0; j < width; j++) {
            const ptrdiff_t column = t->columns[j];
            UNROLLED for (int i = 0; i < n; i++) {
                const bool padding = kind != SCALED && (t->rows[i] | column) < 0;
                in[i] = padding ? splat(0) : load_n(tile + t->rows[i] + column, lanes);
                if (kind != SCALED && !padding) fetch(tile + t->rows[i] + column, t->ahead);
            }
            if (kind == INPUT) peak = greater(largest_size(in, n), peak);
            evaluate(out, in, points, kind, n);
            UNROLLED for (int i = 0; i < size; i++) between[i][j] = out[i];
        }
        if (t->line) ROLLED for (int i = 0; i < size; i++) store(to + i * plane, between[i][0]);
        else ROLLED for (int i = 0; i < size; i++) {
            evaluate(out, between[i], points, kind, n);
            UNROLLED for (int j = 0; j < size; j++, to += plane) store(to, out[j]);
        }
        peaks += peak;
    }
    return kind == INPUT ? lane_sum(peaks) : 0;
}

INLINE ptrdiff_t from_spectrum(const Transform *t, const Points *points, Kind kind, int n) {
    const int size = points->size, width = t->line ? 1 : n;
    const ptrdiff_t plane = t->plane;
    const Finish f = t->finish;
    const unsigned skipped = kind == PLAIN ? t->skipped : 0;
    for (ptrdiff_t lane = 0; lane < t->length; lane += LANES) {
        const ptrdiff_t lanes = MIN(t->length - lane, LANES);
        const ptrdiff_t start = IN_BLOCKS((size_t)lane, t->tile_block);
        const real *from = (const real *)t->spectrum + IN_BLOCKS((size_t)lane, t->spectrum_block);
        vec in[MOST_POINTS], out[MOST_POINTS], between[MOST_POINTS][MOST_POINTS];
        vec squares = splat(1); /* which never becomes subnormal, and slow */
        if (t->line) ROLLED for (int i = 0; i < size; i++) {
            between[0][i] = load(from + i * plane);
            squares += between[0][i] * between[0][i];
        }
        else ROLLED for (int i = 0; i < size; i++) {
            UNROLLED for (int j = 0; j < size; j++, from += plane) in[j] = load(from);
            combine(out, in, points, kind, n);
            UNROLLED for (int j = 0; j < n; j++) between[j][i] = out[j];
            /* Between them, these two hold every frequency of the row. */
            squares += out[0] * out[0];
            squares += out[n - 1] * out[n - 1];
        }
        if (kind == PLAIN && any(~(squares < INFINITY) & first_lanes(lanes))) return lane;
        ROLLED for (int j = 0; j < width; j++) {
            combine(out, between[j], points, kind, n);
            UNROLLED for (int i = 0; i < n; i++) {
                if ((t->rows[i] | t->columns[j]) < 0) continue;
                if (kind == PLAIN && skipped >> (4 * i + j) & 1) continue;
                const ptrdiff_t at = start + t->rows[i] + t->columns[j];
                finish((real *)t->tile, at, lane, out[i], lanes, &f);
                if (kind == PLAIN) fetch((real *)t->tile + at, t->ahead);
                if (kind == PLAIN && f.addend) fetch((const real *)f.addend + at, t->ahead);
            }
        }
    }
    return t->length;
}

#if REAL_BITS == 32 && LANES == 16
/* One row of F(4, 3)'s frequencies. It is at the point p, or else `plain` and one row of taps. */
INLINE void few_in_row(const Spectra *s, int row, bool plain, real p, real scale) {
    enum { SIZE = 6, KERNEL = 3 };
    const real *taps = (const real *)s->filters + (row == SIZE - 1) * 2 * KERNEL * LANES, *x[SIZE];
    const ptrdiff_t step = s->ahead.step;
    uintptr_t ahead = (uintptr_t)s->ahead.start + row * FEW_DEPTH * step;
    vec sum[SIZE][FEW_TILES];
#define EACH_FREQUENCY UNROLLED for (int j = 0; j < SIZE; j++)
#define EACH_TILE UNROLLED for (int t = 0; t < FEW_TILES; t++)
    EACH_FREQUENCY EACH_TILE sum[j][t] = splat(0);
    EACH_FREQUENCY x[j] = (const real *)s->inputs + (row * SIZE + j) * s->input_plane;
    for (ptrdiff_t c = s->channels; c; c--, taps += KERNEL * KERNEL * LANES, ahead += step) {
        vec in[KERNEL], out[SIZE];
        UNROLLED for (int j = 0; j < KERNEL; j++) {
            const real *g = taps + j * LANES;
            in[j] = plain ? load(g) : load(g) + p * (load(g + 3 * LANES) + p * load(g + 6 * LANES));
        }
        evaluate(out, in, &SIX, PLAIN, KERNEL);
        EACH_FREQUENCY EACH_TILE sum[j][t] += x[j][t * FEW_DEPTH] * out[j];
        EACH_FREQUENCY x[j] = hidden(x[j] + 1);
        __builtin_prefetch((const void *)ahead, 0, 2);
        __builtin_prefetch((const void *)(ahead + step / 2), 0, 2);
    }
    EACH_FREQUENCY {
        real *to = (real *)s->sums + (row * SIZE + j) * s->sum_plane;
        const real factor = scale * (j < SIZE - 1 ? SIX.scale[(j + 1) / 2] : 1);
        EACH_TILE sum[j][t] *= factor;
        EACH_TILE store(to + t * LANES, s->add ? sum[j][t] + load(to + t * LANES) : sum[j][t]);
    }
}

static void few_tiles(const Spectra *s) {
    ROLLED for (int row = 0; row < 6; row++) {
        const real scale = row < 5 ? SIX.scale[(row + 1) / 2] : 1, p = SIX.point[row > 2];
        if (row % 5) few_in_row(s, row, false, row % 2 ? p : -p, scale);
        else few_in_row(s, row, true, 0, scale);
    }
}
#else
#define few_tiles NULL
#endif

#define TO_SPECTRUM(name, points, kind, n)                                                         \
    static double name(const Transform *t) { return to_spectrum(t, &points, kind, n); }
#define FROM_SPECTRUM(name, points, kind, n)                                                       \
    static ptrdiff_t name(const Transform *t) { return from_spectrum(t, &points, kind, n); }
#define TRANSFORMS(points, outputs, kernel)                                                        \
    TO_SPECTRUM(points##_input, points, INPUT, outputs + kernel - 1)                               \
    TO_SPECTRUM(points##_filter, points, SCALED, kernel)                                           \
    TO_SPECTRUM(points##_output_grad, points, PLAIN, outputs)                                      \
    FROM_SPECTRUM(points##_output, points, PLAIN, outputs)                                         \
    FROM_SPECTRUM(points##_filter_grad, points, SCALED, kernel)
#define ALGORITHM(points, outputs, kernel)                                                         \
    {outputs, kernel, points##_input, points##_filter, points##_output_grad, points##_output,      \
     points##_filter_grad, outputs == 4 && kernel == 3 ? few_tiles : NULL},
#define EACH_ALGORITHM(X) X(FOUR, 2, 3) X(SIX, 4, 3) X(EIGHT, 4, 5)

/* In float64, accuracy comes first. */
#if REAL_BITS == 32
EACH_ALGORITHM(TRANSFORMS)
static const Winograd WINOGRAD[] = {EACH_ALGORITHM(ALGORITHM){0}};
#else
static const Winograd WINOGRAD[] = {{0}};
#endif
