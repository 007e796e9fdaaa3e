/* The instruction sets that were built. */
#include "each_instruction_set.h" /* written by setup.py */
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
