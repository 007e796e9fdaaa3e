/* The atomic operations of the thread pool. All are sequentially consistent. */
#include <stddef.h>

typedef struct {
    ptrdiff_t value;
} Atomic;

static inline ptrdiff_t load(Atomic *a) { return __atomic_load_n(&a->value, __ATOMIC_SEQ_CST); }

/* These two return the old value. */
static inline ptrdiff_t exchange(Atomic *a, ptrdiff_t value) {
    return __atomic_exchange_n(&a->value, value, __ATOMIC_SEQ_CST);
}
static inline ptrdiff_t increment(Atomic *a) {
    return __atomic_fetch_add(&a->value, 1, __ATOMIC_SEQ_CST);
}

/* Returns whether it held `old`. If not, it stays as it is. */
static inline int replace(Atomic *a, ptrdiff_t old, ptrdiff_t value) {
    return __atomic_compare_exchange_n(&a->value, &old, value, 0, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

/* Tells the core that this thread only polls. */
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
