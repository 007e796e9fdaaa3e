/* What the machine can do at best: multiply-adds in registers, and copying. */
#include <string.h>

typedef float vec __attribute__((vector_size(VECTOR_BYTES)));
enum { CHAINS = 12 };

/* Each thread does steps * CHAINS vector multiply-adds. */
float multiply_add(long steps, float factor, int threads) {
    float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
    {
        vec sums[CHAINS];
        for (int c = 0; c < CHAINS; c++) sums[c] = (vec){0} + factor * c;
        for (long i = 0; i < steps; i++)
            _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++)
                sums[c] = sums[c] * factor + factor;
        for (int c = 0; c < CHAINS; c++)
            for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) total += sums[c][lane];
    }
    return total;
}

void copy(char *to, const char *from, long size, int threads) {
#pragma omp parallel for num_threads(threads)
    for (long i = 0; i < size / VECTOR_BYTES; i++)
        memcpy(to + i * VECTOR_BYTES, from + i * VECTOR_BYTES, VECTOR_BYTES);
}
