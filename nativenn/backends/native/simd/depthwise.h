/* A depthwise 3x3 convolution with channels last. Its taps stay in registers along a row. */

typedef struct {
    const real *rows[3];
    ptrdiff_t steps[3], width, n;
    vec taps[3][3], column[3];
} Slider;

INLINE void slide_to(Slider *s, ptrdiff_t x) {
    if ((size_t)x >= (size_t)s->width) UNROLLED for (int i = 0; i < 3; i++) s->column[i] = splat(0);
    else UNROLLED for (int i = 0; i < 3; i++)
        s->column[i] = in_register(load_n(s->rows[i] + x * s->steps[i], s->n));
}

INLINE vec with_column(const Slider *s, int j, vec sum) {
    UNROLLED for (int i = 0; i < 3; i++) sum += s->column[i] * s->taps[i][j];
    return sum;
}

INLINE void slide(const DepthwiseRow *row, ptrdiff_t lane, ptrdiff_t n, int stride) {
    static const real padding[LANES];
    const ptrdiff_t channels = row->channels, first = -row->before;
    const real *taps = (const real *)row->filters + IN_BLOCKS(lane, 9 * BLOCK_LANES);
    const real *addend = (const real *)row->finish.addend, *bias = (const real *)row->finish.bias;
    const real low = row->finish.low, high = row->finish.high;
    Slider s = {.width = row->width, .n = n};
    UNROLLED for (int i = 0; i < 3; i++) {
        s.rows[i] = row->inputs[i] ? (const real *)row->inputs[i] + lane : padding;
        s.steps[i] = row->inputs[i] ? channels : 0;
        UNROLLED for (int j = 0; j < 3; j++)
            s.taps[i][j] = load(taps + (row->flipped ? 8 - 3 * i - j : 3 * i + j) * BLOCK_LANES);
    }
    const vec start = bias ? load_n(bias + lane, n) : splat(0);
    real *out = (real *)row->out;
    /* `nearly` lacks only its last column, and `begun` has only its first. */
    slide_to(&s, first);
    vec begun = with_column(&s, 0, start), nearly = begun;
    ptrdiff_t x = first + 1;
    for (ptrdiff_t at = lane, end = lane + row->outputs * channels; at < end; at += channels) {
        if (stride == 2 || at == lane) {
            slide_to(&s, x++);
            nearly = with_column(&s, 1, begun), begun = with_column(&s, 0, start);
        }
        slide_to(&s, x++);
        const vec sum = with_column(&s, 2, nearly);
        nearly = with_column(&s, 1, begun), begun = with_column(&s, 0, start);
        store_n(out + at, clipped(addend ? sum + load_n(addend + at, n) : sum, low, high), n);
    }
}

static void depthwise_row(const DepthwiseRow *row) {
    if (row->stride == 1) EACH_VECTOR(row->channels, slide(row, i, n, 1));
    else EACH_VECTOR(row->channels, slide(row, i, n, 2));
}
