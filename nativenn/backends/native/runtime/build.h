/* What only the preprocessor knows: the instruction sets that were built, and whether OpenMP was. */
#include "instruction_sets.h" /* written by setup.py */
#include "kernels.h"

typedef struct {
    const char *name;
    const Kernels *for_float, *for_double;
    int supported;
} InstructionSet;

#define DECLARE(name, supported) extern const Kernels nativenn_##name##_32, nativenn_##name##_64;
#define DESCRIBE(name, supported) {#name, &nativenn_##name##_32, &nativenn_##name##_64, supported},
EACH_INSTRUCTION_SET(DECLARE)

/* The one after the last has no name. */
static InstructionSet instruction_set(int index) {
    const InstructionSet all[] = {EACH_INSTRUCTION_SET(DESCRIBE){0}};
    return all[index];
}

#ifdef _OPENMP
#include <omp.h>
enum { HAS_OPENMP = 1 };
#else
enum { HAS_OPENMP = 0 };
#endif

/* GCC's OpenMP hangs in a forked child that inherits a pool without its threads. Clang's mends
 * that by itself. The pool comes back at the next parallel region. */
static void dismiss_threads(void) {
#if defined(_OPENMP) && !defined(KMP_VERSION_MAJOR)
    omp_pause_resource_all(omp_pause_soft);
#endif
}

#ifdef NATIVENN_CHECKED
enum { IS_CHECKED = 1 };
#else
enum { IS_CHECKED = 0 };
#endif
