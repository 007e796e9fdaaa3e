/* Vectors of `real`, in the vector extensions of GCC and Clang. All that differs between
 * instruction sets is in this file. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* which would take the count of 16 for a factor, and keep the sums in memory */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#if REAL_BITS == 32
typedef float real;
typedef int32_t whole;
#define BY_TYPE(for_float, for_double) for_float
#else
typedef double real;
typedef int64_t whole;
#define BY_TYPE(for_float, for_double) for_double
#endif

#define LANES (VECTOR_BYTES * 8 / REAL_BITS)
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef whole mask __attribute__((vector_size(VECTOR_BYTES)));

/* EACH_LANE(f, x) is the list f(0, x), f(1, x), ... */
#define LANES_2(f, x, i) f((i), x), f((i + 1), x)
#define LANES_4(f, x, i) LANES_2(f, x, i), LANES_2(f, x, i + 2)
#define LANES_8(f, x, i) LANES_4(f, x, i), LANES_4(f, x, i + 4)
#if LANES == 2
#define EACH_LANE(f, x) LANES_2(f, x, 0)
#elif LANES == 4
#define EACH_LANE(f, x) LANES_4(f, x, 0)
#elif LANES == 8
#define EACH_LANE(f, x) LANES_8(f, x, 0)
#else
#define EACH_LANE(f, x) LANES_8(f, x, 0), LANES_8(f, x, 8)
#endif
#define SAME(i, x) (x)
#define PLUS(i, x) (i + (x))
#define FLIP(i, x) (i ^ (x) % LANES)

/* Lane i of the result is lane f(i, x) of a and b laid end to end. */
#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (mask){EACH_LANE(f, x)})
#endif

/* x86 shuffles are cheap within each 16 bytes of a vector, which hold GROUP lanes. ZIP interleaves
 * the first or the second halves of two vectors' groups. */
enum { GROUP = 16 / sizeof(real), HALF_GROUP = GROUP / 2 };
#define ZIP(i, half) (i / GROUP * GROUP + (half) * HALF_GROUP + i % GROUP / 2 + i % 2 * LANES)

#if defined(__AVX512F__) && VECTOR_BYTES == 64
#define X86(name) BY_TYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#elif defined(__AVX2__) && VECTOR_BYTES == 32
#define X86(name) BY_TYPE(_mm256_##name##_ps, _mm256_##name##_pd)
#elif defined(__SSE2__) && VECTOR_BYTES == 16
#define X86(name) BY_TYPE(_mm_##name##_ps, _mm_##name##_pd)
#endif
#ifdef X86
#include <immintrin.h>
#endif

INLINE vec splat(real x) { return (vec){EACH_LANE(SAME, x)}; }
INLINE mask first_lanes(ptrdiff_t n) { return (mask){EACH_LANE(PLUS, 0)} < (whole)n; }
INLINE vec choose(mask m, vec a, vec b) { return (vec)((m & (mask)a) | (~m & (mask)b)); }

INLINE vec load(const real *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store(real *p, vec v) { memcpy(p, &v, sizeof v); }

/* Keeps GCC from loading a vector again for each use, which x86 invites. */
INLINE vec in_register(vec v) {
#ifdef X86
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* sum + a * b, in the register of the sum. GCC would often write it over a factor, and an unrolled
 * loop would then need moves and spills to restore its registers. */
INLINE vec accumulated(vec sum, vec a, vec b) {
#if defined(X86) && defined(__FMA__)
    __asm__("vfmadd231p" BY_TYPE("s", "d") " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* Hides how an index was found, or the compiler would step a pointer for each array. */
INLINE ptrdiff_t hidden_index(ptrdiff_t i) {
    __asm__("" : "+r"(i));
    return i;
}

/* Hides how a pointer was found, or the compiler would redo that sum for each use of it. */
INLINE const void *hidden(const void *p) {
    __asm__("" : "+r"(p));
    return p;
}

/* These two touch only the first n lanes' memory, for n from 0 to LANES. Other lanes load 0. */
#if defined(X86) && VECTOR_BYTES == 64
INLINE vec load_part(const real *p, ptrdiff_t n) { return X86(maskz_loadu)((1u << n) - 1, p); }
INLINE void store_part(real *p, vec v, ptrdiff_t n) { X86(mask_storeu)(p, (1u << n) - 1, v); }
#elif defined(X86) && VECTOR_BYTES == 32
INLINE vec load_part(const real *p, ptrdiff_t n) {
    return X86(maskload)(p, (__m256i)first_lanes(n));
}
/* In halves, quarters and eighths, since a masked store is slow on AMD CPUs. */
INLINE void store_part(real *p, vec v, ptrdiff_t n) {
    const size_t bytes = n * sizeof(real);
    char *to = (char *)p;
    __m128 rest = _mm256_castps256_ps128((__m256)v);
    if (bytes & 32) store(p, v);
    if (bytes & 16) {
        _mm_storeu_ps((float *)to, rest);
        rest = _mm256_extractf128_ps((__m256)v, 1), to += 16;
    }
    if (bytes & 8) {
        memcpy(to, &rest, 8);
        rest = _mm_movehl_ps(rest, rest), to += 8;
    }
    if (bytes & 4) memcpy(to, &rest, 4);
}
#else
#define IF_WITHIN(i, n) (i < n ? p[i] : 0)
INLINE vec load_part(const real *p, ptrdiff_t n) {
    return n == LANES ? load(p) : (vec){EACH_LANE(IF_WITHIN, n)};
}
INLINE void store_part(real *p, vec v, ptrdiff_t n) {
    if (n == LANES) store(p, v);
    else for (int i = 0; i < MIN(n, LANES); i++) p[i] = v[i];
}
#endif

/* As the two above, but with no masking where the compiler knows that n is LANES. */
#define IS_WHOLE(n) (__builtin_constant_p(n) && (n) == LANES)
INLINE vec load_n(const real *p, ptrdiff_t n) { return IS_WHOLE(n) ? load(p) : load_part(p, n); }
INLINE void store_n(real *p, vec v, ptrdiff_t n) {
    if (IS_WHOLE(n)) store(p, v);
    else store_part(p, v, n);
}

/* Runs a statement for each vector of `count` elements, with i its start and n its length. */
#define EACH_VECTOR(count, ...)                                                                    \
    do {                                                                                           \
        ptrdiff_t i = 0;                                                                           \
        for (; i + LANES <= (count); i += LANES) {                                                 \
            const ptrdiff_t n = LANES;                                                             \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if (i < (count)) {                                                                         \
            const ptrdiff_t n = (count) - i;                                                       \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* greater(a, b) is a > b ? a : b, and so b if either is NaN. So is lesser. */
#ifdef X86
INLINE vec greater(vec a, vec b) { return X86(max)(a, b); }
INLINE vec lesser(vec a, vec b) { return X86(min)(a, b); }
INLINE vec root(vec v) { return X86(sqrt)(v); }
#else
#define ROOT(i, v) BY_TYPE(sqrtf, sqrt)(v[i])
INLINE vec greater(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec lesser(vec a, vec b) { return choose(a < b, a, b); }
INLINE vec root(vec v) { return (vec){EACH_LANE(ROOT, v)}; }
#endif

/* The larger, or NaN if either is: a lane of all ones is a NaN. Of equals, `old` stays. */
INLINE vec maximum(vec old, vec v) { return (vec)((mask)greater(v, old) | (v != v)); }

/* The whole product of the lower 32 bits of each lane and those of the factor. */
typedef uint64_t longs __attribute__((vector_size(VECTOR_BYTES)));
INLINE longs lower_product(longs v, uint64_t factor) {
    const longs lower = (longs){0} + (uint32_t)factor;
#if defined(X86) && VECTOR_BYTES == 64
    return (longs)_mm512_mul_epu32((__m512i)v, (__m512i)lower);
#elif defined(X86) && VECTOR_BYTES == 32
    return (longs)_mm256_mul_epu32((__m256i)v, (__m256i)lower);
#else
    return (v & UINT32_MAX) * lower;
#endif
}

/* One bit for each lane of a mask. */
#if defined(X86) && VECTOR_BYTES == 64
INLINE unsigned bits_of(mask m) {
    return BY_TYPE(_mm512_test_epi32_mask, _mm512_test_epi64_mask)((__m512i)m, (__m512i)m);
}
#elif defined(X86)
INLINE unsigned bits_of(mask m) { return X86(movemask)((vec)m); }
#else
INLINE unsigned bits_of(mask m) {
    unsigned found = 0;
    UNROLLED for (int i = 0; i < LANES; i++) found |= m[i] & 1 << i;
    return found;
}
#endif
INLINE bool any(mask m) { return bits_of(m); }
INLINE int first_set(mask m) { return __builtin_ctz(bits_of(m)); }

/* Combines all lanes of v with the function f, into each of them. */
#define FOLD_STEP(v, f, distance)                                                                  \
    if (LANES > (distance)) v = f(v, SHUFFLE(v, v, FLIP, distance))
#define FOLD(v, f)                                                                                 \
    FOLD_STEP(v, f, 8);                                                                            \
    FOLD_STEP(v, f, 4);                                                                            \
    FOLD_STEP(v, f, 2);                                                                            \
    FOLD_STEP(v, f, 1)

INLINE vec plus(vec a, vec b) { return a + b; }
INLINE real lane_sum(vec v) {
    FOLD(v, plus);
    return v[0];
}

INLINE vec zipped_sum(vec a, vec b) { return SHUFFLE(a, b, ZIP, 0) + SHUFFLE(a, b, ZIP, 1); }

/* Lane i of the result is the lane_sum of v[i], for i below n, which is at most GROUP. */
INLINE vec lane_sums(const vec *v, int n) {
    const vec a = v[0], b = v[MIN(1, n - 1)], c = v[MIN(2, n - 1)], d = v[n - 1];
    vec sums = GROUP == 2 ? zipped_sum(a, b) : zipped_sum(zipped_sum(a, c), zipped_sum(b, d));
    FOLD_STEP(sums, plus, GROUP);
    FOLD_STEP(sums, plus, 2 * GROUP);
    return sums;
}

INLINE real *row_of(const Matrix *m, ptrdiff_t i) { return (real *)m->data + row_offset(m, i); }
