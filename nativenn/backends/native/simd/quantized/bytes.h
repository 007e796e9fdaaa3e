/* Vectors of narrow numbers. All that differs between instruction sets is in this file.
 *
 * Weights are unsigned and inputs signed, so that the weights' offset comes out with the inputs'
 * sum. With BYTE_DOT, one instruction adds four products of bytes to each lane. With BYTE_PAIRS,
 * x86's older one adds two to each int16, so the inputs must be small enough not to saturate it.
 * With neither, both factors are widened to 16 bits. */
#define BYTE_PAIRS (!BYTE_DOT && VECTOR_BYTES > 16)
#ifdef __aarch64__
#include <arm_neon.h>
#endif

typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t bytes __attribute__((vector_size(VECTOR_BYTES)));

INLINE words load_words(const void *p) {
    words v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE void store_words(void *p, words v) { memcpy(p, &v, sizeof v); }
INLINE words all_words(uint32_t x) { return (words){EACH_LANE(SAME, x)}; }
INLINE vec to_float(words v) { return __builtin_convertvector((mask)v, vec); }

INLINE words broadcast(const char *p) {
    uint32_t x;
    memcpy(&x, p, sizeof x);
    return all_words(x);
}

/* This file is compiled without contraction, since the exact kernels round each step. */
INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(X86) && defined(__FMA__)
    return X86(fmadd)(a, b, c);
#elif defined(__aarch64__) && VECTOR_BYTES == 16
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

/* The products are written in assembly, because GCC copies each sum to and fro around the
 * intrinsics, and then runs out of registers. */
INLINE words float_dot(words sum, words w, words x) {
#if defined(X86) && defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
#else
    return (words)multiply_add((vec)w, (vec)x, (vec)sum);
#endif
}

#if BYTE_DOT && defined(__ARM_FEATURE_DOTPROD)
enum { DOT_OFFSET = 128 }; /* its factors are both signed, so it takes int8 weights less this */
INLINE words byte_dot(words sum, words w, words x) {
    return (words)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
}
#else
enum { DOT_OFFSET = 0 };
INLINE words byte_dot(words sum, words w, words x) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#else /* a stand-in, with which the checked build runs these paths on any CPU */
    for (int shift = 0; shift < 32; shift += 8)
        sum += (w >> shift & 255) * (words)((mask)(x << (24 - shift)) >> 24);
#endif
    return sum;
}
#endif

/* Adds two products of int16 to each lane. */
INLINE words pair_dot(words sum, words w, words x) {
#if defined(X86) && VECTOR_BYTES > 16
    words products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products)
            : "v"(w), "v"(x));
    return sum;
#elif defined(X86)
    return (words)in_register((vec)(sum + (words)_mm_madd_epi16((__m128i)w, (__m128i)x)));
#elif defined(__aarch64__) && VECTOR_BYTES == 16
    const int16x8_t a = (int16x8_t)w, b = (int16x8_t)x;
    return sum + (words)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
    return sum + (words)(((mask)w >> 16) * ((mask)x >> 16)) +
           (words)(((mask)(w << 16) >> 16) * ((mask)(x << 16) >> 16));
#endif
}

/* byte_pairs sums two products of bytes in each int16. nibble_dot adds those to int16 sums, which
 * hold a block of int4: 16 products of at most 15 * 127. wide_pairs adds them to int32 sums, and
 * two_pairs does so for two vectors at once, times the int16 `factors`. `volatile` keeps them in
 * the order of the source, which needs the fewest registers. */
#if BYTE_PAIRS && defined(X86)
INLINE words byte_pairs(words w, words x) {
    words sums;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(w), "v"(x));
    return sums;
}
INLINE words nibble_dot(words sum, words w, words x) {
    words products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(w), "v"(x));
    return sum;
}
INLINE words wide_pairs(words sum, words w, words x, const words *factors) {
    words products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(w), "v"(x), "m"(*factors));
    return sum;
}
INLINE words two_pairs(words sum, const words w[2], const words x[2], const words *factors) {
    words first, second;
    __asm__ volatile("vpmaddubsw %4, %3, %1\n\tvpmaddubsw %6, %5, %2\n\tvpaddw %2, %1, %1\n\t"
                     "vpmaddwd %7, %1, %1\n\tvpaddd %1, %0, %0"
                     : "+v"(sum), "=&v"(first), "=&v"(second)
                     : "v"(w[0]), "v"(x[0]), "v"(w[1]), "v"(x[1]), "m"(*factors));
    return sum;
}
#else /* stand-ins, which saturate and wrap as the instructions do */
__attribute__((noinline, unused)) static words byte_pairs(words w, words x) {
    shorts sums;
    for (int i = 0; i < 2 * LANES; i++) {
        const int sum = ((bytes)w)[2 * i] * (int8_t)((bytes)x)[2 * i] +
                        ((bytes)w)[2 * i + 1] * (int8_t)((bytes)x)[2 * i + 1];
        sums[i] = sum < INT16_MIN ? INT16_MIN : MIN(sum, INT16_MAX);
    }
    return (words)sums;
}
INLINE words nibble_dot(words sum, words w, words x) {
    return (words)((halves)sum + (halves)byte_pairs(w, x));
}
INLINE words wide_pairs(words sum, words w, words x, const words *factors) {
    return pair_dot(sum, byte_pairs(w, x), *factors);
}
INLINE words two_pairs(words sum, const words w[2], const words x[2], const words *factors) {
    return pair_dot(sum, nibble_dot(byte_pairs(w[0], x[0]), w[1], x[1]), *factors);
}
#endif
static const words SHORT_ONES = {EACH_LANE(SAME, 0x00010001)};

/* The sum of each lane's two int16. */
INLINE words add_halves(words v) {
#if BYTE_PAIRS && defined(X86)
    __asm__("vpmaddwd %1, %0, %0" : "+v"(v) : "m"(SHORT_ONES));
    return v;
#else
    return pair_dot((words){0}, v, SHORT_ONES);
#endif
}

/* How far each unsigned byte of `a` lies above that of `b`, or else 0. */
INLINE words excess(words a, words b) {
#if defined(X86) && VECTOR_BYTES == 64
    return (words)_mm512_subs_epu8((__m512i)a, (__m512i)b);
#elif defined(X86) && VECTOR_BYTES == 32
    return (words)_mm256_subs_epu8((__m256i)a, (__m256i)b);
#else
    return (words)(((bytes)a - (bytes)b) & (bytes)((bytes)a > (bytes)b));
#endif
}

/* Keeps the compiler from starting on all of a tile's sums at once, for which it lacks registers. */
INLINE words in_turn(words v) {
#ifdef X86
    __asm__ volatile("" : "+v"(v) : : "memory");
#endif
    return v;
}

/* These read or write one 16-bit number, or one byte, for each lane. */
#define ELEMENT(i, p) (p)[i]
#if defined(X86) && VECTOR_BYTES == 64
INLINE words load_halves(const void *p) { return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE vec load_float16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE words load_bytes(const void *p) { return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
INLINE void store_bytes(void *p, words v) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v)); }
#elif defined(X86) && VECTOR_BYTES == 32
INLINE words load_halves(const void *p) { return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE vec load_float16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE words load_bytes(const void *p) {
    int64_t eight;
    memcpy(&eight, p, sizeof eight);
    return (words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(eight));
}
INLINE void store_bytes(void *p, words v) {
    const __m256i fours = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    const __m128i both =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
    memcpy(p, &both, LANES);
}
#else
INLINE words load_halves(const void *p) {
    uint16_t each[LANES];
    memcpy(each, p, sizeof each);
    return (words){EACH_LANE(ELEMENT, each)};
}
INLINE vec load_float16(const void *p) {
#if defined(__aarch64__) && VECTOR_BYTES == 16
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p)));
#else
    const words bits = load_halves(p), size = bits & 0x7fff;
    const words normal = ((size << 13) + (112 << 23)) | ((words)((mask)size >= 0x7c00) & 0x7f800000);
    const vec either = choose((mask)size < 0x400, to_float(size) * 0x1p-24f, (vec)normal);
    return (vec)((words)either | (bits ^ size) << 16);
#endif
}
INLINE words load_bytes(const void *p) { return (words){EACH_LANE(ELEMENT, (const uint8_t *)p)}; }
INLINE void store_bytes(void *p, words v) {
    UNROLLED for (int i = 0; i < LANES; i++) ((uint8_t *)p)[i] = v[i];
}
#endif

/* Stores the last bytes of `zero` plus RUN_VECTORS vectors, whose lanes fit int16 or are INT32_MIN. */
enum { RUN_VECTORS = BLOCK_TERMS / LANES };
INLINE void store_byte_run(char *p, const words *v, int zero) {
#if defined(X86) && VECTOR_BYTES == 32
    const halves first = (halves)_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]) & 255;
    const halves second = (halves)_mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]) & 255;
    const __m256i mixed = _mm256_packus_epi16((__m256i)first, (__m256i)second);
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store_words(p, (words)((bytes)_mm256_permutevar8x32_epi32(mixed, order) + (uint8_t)zero));
#else
    UNROLLED for (int i = 0; i < RUN_VECTORS; i++) store_bytes(p + i * LANES, v[i] + zero);
#endif
}

INLINE words load_n_bytes(const char *p, ptrdiff_t n) {
    if (n == LANES) return load_bytes(p);
    char part[LANES] = {0};
    return load_bytes(memcpy(part, p, n));
}

INLINE void store_n_bytes(char *p, words v, ptrdiff_t n) {
    char part[LANES];
    store_bytes(n == LANES ? p : part, v);
    if (n < LANES) memcpy(p, part, n);
}

/* Short runs are the common ones, for which a call of memcpy costs more than the copy. */
INLINE void copy_run(char *to, const char *from, ptrdiff_t count) {
#if defined(X86) && VECTOR_BYTES == 64
    for (; count > 64; count -= 64, to += 64, from += 64) store_words(to, load_words(from));
    const __mmask64 rest = UINT64_MAX >> (64 - count);
    _mm512_mask_storeu_epi8(to, rest, _mm512_maskz_loadu_epi8(rest, from));
#else
    if (count < 16 || count > 32) {
        memcpy(to, from, count);
    } else {
        memcpy(to, from, 16);
        memcpy(to + count - 16, from + count - 16, 16);
    }
#endif
}
