/* Products whose a is scattered. The sums of a tile stay in registers, as in product.h. */

INLINE void descend(Panel p, int rows, int vectors, bool by_lane) {
    const int width = vectors * LANES;
    real *c = (real *)p.c;
    for (ptrdiff_t top = 0; top < p.count; top += rows, c += rows * width) {
        const real *a[THIN_TILE_ROWS], *b = (const real *)p.b;
        UNROLLED for (int r = 0; r < rows; r++) a[r] = hidden((const real *)p.a + p.rows[top + r]);
        vec sum[THIN_TILE_ROWS][TILE_VECTORS];
        EACH_SUM sum[r][v] = splat(0);
        _Pragma("GCC unroll 4") for (ptrdiff_t k = 0; k < p.depth; k++, b += width) {
            const ptrdiff_t term = p.terms[k];
            vec part[TILE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) part[v] = load(b + v * LANES);
            EACH_SUM sum[r][v] += (by_lane ? load(a[r] + term) : splat(a[r][term])) * part[v];
        }
        if (p.add) EACH_SUM sum[r][v] += load(c + r * width + v * LANES);
        if (p.bias) EACH_SUM sum[r][v] += load((const real *)p.bias + v * LANES);
        if (p.relu) EACH_SUM sum[r][v] = greater(splat(0), sum[r][v]);
        EACH_SUM store(c + r * width + v * LANES, sum[r][v]);
    }
}

static void panel(const Panel *p) {
    if (p->vectors == 1) descend(*p, THIN_TILE_ROWS, 1, false);
    else if (p->vectors == TILE_VECTORS) descend(*p, TILE_ROWS, TILE_VECTORS, false);
    else if (TILE_VECTORS > 2 && p->vectors == 2) descend(*p, TILE_ROWS, 2, false);
    else if (TILE_VECTORS > 3) descend(*p, TILE_ROWS, 3, false);
}

static void lanewise(const Panel *p) { descend(*p, THIN_TILE_ROWS, 1, true); }
