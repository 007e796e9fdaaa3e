/* The instruction sets that were built. */
#include "each_instruction_set.h" /* written by setup.py */
#include "kernels.h"
#include "quantized/quantized.h"

typedef struct {
    const char *name;
    const Kernels *for_float, *for_double;
    const QuantizedKernels *quantized;
    int supported;
} InstructionSet;

/* The features that not every compiler's __builtin_cpu_supports knows. */
#if defined(__x86_64__)
#include <cpuid.h>
#define CPUID_BIT(name, leaf, subleaf, output, bit)                                                \
    static int name(void) {                                                                        \
        static int known = -1; /* since CPUID is slow in a virtual machine */                      \
        unsigned a, b, c, d;                                                                       \
        if (known < 0) known = __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d) && output >> bit & 1; \
        return known;                                                                              \
    }
CPUID_BIT(has_f16c, 1, 0, c, 29)
CPUID_BIT(has_avxvnni, 7, 1, a, 4)
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static int has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
#elif defined(__aarch64__) && defined(__APPLE__)
static int has_dotprod(void) { return 1; }
#else
static int has_dotprod(void) { return 0; }
#endif

#define DECLARE(name, floats, supported)                                                           \
    extern const Kernels nativenn_##floats##_32, nativenn_##floats##_64;                           \
    extern const QuantizedKernels nativenn_##name##_quantized;
#define DESCRIBE(name, floats, supported)                                                          \
    {#name, &nativenn_##floats##_32, &nativenn_##floats##_64, &nativenn_##name##_quantized, supported},
EACH_INSTRUCTION_SET(DECLARE)

/* The one after the last has no name. */
static InstructionSet instruction_set(int index) {
    const InstructionSet all[] = {EACH_INSTRUCTION_SET(DESCRIBE){0}};
    return all[index];
}
