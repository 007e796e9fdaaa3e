/* Compares one build of the tiles for fewer bits with plain loops. It needs no Python, so
 * .ci/portability runs it under emulation for the instruction sets that the CPU lacks. */
#include "../../nativenn/backends/native/simd/quantized/quantized.c"

#include <stdio.h>
#include <stdlib.h>

enum { TERMS = 96, BLOCKS = TERMS / BLOCK_TERMS, ROWS = BYTE_TILE_ROWS, COLUMNS = BYTE_TILE_COLUMNS };

static float x[ROWS][TERMS], out[ROWS][COLUMNS], sums[ROWS][COLUMNS], ones[COLUMNS * BLOCKS];
static int w[COLUMNS][TERMS];
static char inputs[ROWS][4 * TERMS], packed[COLUMNS * TERMS * 2];
static Block blocks[ROWS * BLOCKS];
static Overflow overflows[ROWS * TERMS / 8];

/* Draws the weights, which are whole numbers, and returns a panel's bytes. */
static int pack(WeightKind kind) {
    const int panel_bytes = PANEL_FILTERS * TERMS * (IS_FLOAT(kind) ? 4 : kind == INT4 ? 1 : 2) / 2;
    memset(packed, 0, sizeof packed);
    for (int c = 0; c < COLUMNS; c++)
        for (int k = 0; k < TERMS; k++) {
            char *panel = packed + c / PANEL_FILTERS * panel_bytes;
            const int lane = c % PANEL_FILTERS, code = rand() % 256;
            w[c][k] = kind == INT4 ? code % 16 - 8 : code - 128;
            const uint32_t bits = ((words)splat(w[c][k]))[0];
            const uint16_t half = kind == BFLOAT16 || !bits
                                      ? bits >> 16
                                      : (bits >> 16 & 0x8000) | (((bits >> 13) - (112 << 10)) & 0x7fff);
            if (IS_FLOAT(kind)) memcpy(panel + k * 32 + lane * 2, &half, 2);
            else if (kind == INT4) panel[k / 8 * 64 + lane * 4 + k % 4] |= code % 16 << (k & 4);
            else panel[k / 4 * 64 + lane * 4 + k % 4] = code;
        }
    return panel_bytes;
}

/* Each block has a pair that sums to the peak, so that every scale is 1. EXACT's rows have parts
 * near their centre, and parts that span all bytes. */
static void draw_row(Splitting *splitting, WeightKind kind, bool splits) {
    const int r = splitting->row;
    char raw[TERMS], *to = TABLE.input_bytes[kind] == 1 && kind != EXACT ? inputs[r] : raw;
    for (int k = 0; k < TERMS; k++) {
        if (kind != EXACT) x[r][k] = k % BLOCK_TERMS < 2 ? PEAK_LEVEL / 2 : rand() % 127 - 63;
        else x[r][k] = k / 8 % 3 ? splitting->centre + rand() % 63 - 31 : rand() % 256 - 128;
    }
    if (IS_FLOAT(kind)) {
        memcpy(inputs[r], x[r], sizeof x[r]);
    } else if (kind == EXACT) {
        TABLE.quantize_as(to, x[r], TERMS, 1, 0);
        blocks[r].scale = 1;
        blocks[r].sum = splits ? TABLE.split_stage(inputs[r], to, TERMS, 0, splitting)
                               : TABLE.stage(inputs[r], to, TERMS, 0);
    } else {
        TABLE.quantize(to, blocks + r * BLOCKS, x[r], TERMS, 0, kind);
        if (to == raw) TABLE.stage(inputs[r], to, TERMS, 0);
    }
}

static bool is_right(WeightKind kind, int rows, int columns, bool splits) {
    Splitting splitting = {splits ? rand() % 193 - 96 : 0, 0, overflows};
    for (; splitting.row < rows; splitting.row++) draw_row(&splitting, kind, splits);
    const int panel_bytes = pack(kind), steps = panel_bytes / (IS_FLOAT(kind) ? 32 : 64);
    const ByteTile tile = {
        rows, columns, inputs[0], sizeof inputs[0], blocks, BLOCKS, packed, panel_bytes, steps,
        kind == EXACT ? steps : steps / BLOCKS, rows % 2 ? ones : NULL, packed, sums,
        overflows, splitting.overflows,
    };
    Ending ending = {.out = (char *)out, .stride = COLUMNS, .low = -INFINITY, .high = INFINITY};
    for (int c = 0; c < COLUMNS; c++)
        ending.scales[c] = 1, ending.factors[c] = TABLE.exact_offset - 128;
    (splits ? TABLE.split_tile : TABLE.tile[kind])(&tile);
    TABLE.finish(&tile, &ending, kind == EXACT);
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++) {
            float wanted = 0;
            for (int k = 0; k < TERMS; k++) wanted += (x[r][k] - splitting.centre) * w[c][k];
            if (out[r][c] != wanted) return false;
        }
    return true;
}

int main(void) {
    for (int i = 0; i < COLUMNS * BLOCKS; i++) ones[i] = 1;
    for (int kind = 0; kind < WEIGHT_KINDS; kind++)
        for (int rows = 1; rows <= ROWS; rows++)
            for (int columns = 1; columns <= COLUMNS; columns += 7)
                if (!is_right(kind, rows, columns, false) ||
                    (kind == EXACT && TABLE.split_tile && rows <= SPLIT_ROWS &&
                     !is_right(kind, rows, columns, true)))
                    return printf("kind %d is wrong at %d by %d\n", kind, rows, columns), 1;
    puts("the tiles are right");
}
