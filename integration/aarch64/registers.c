/* Functions that keep known values in registers, and return how many of them have changed. */
#include <stdint.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <time.h>

/* x0 to x4 and x8 are for the arguments, the flag and the buffer. */
#define GENERAL "5,6,7,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,30"
#define VECTORS "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
#define EACH(numbers, instruction) ".irp n," numbers "\n" instruction "\n.endr\n"
#define FILL_GENERAL EACH(GENERAL, "ldr x\\n, [x3, 8*\\n]") "cmp x3, x3\n"
#define SAVE_GENERAL EACH(GENERAL, "str x\\n, [x4, 8*\\n]") "cset x5, ne\nstr x5, [x4]\n"
#define FILL_NEON EACH(VECTORS, "ldr q\\n, [x3, 256 + 16*\\n]")
#define SAVE_NEON EACH(VECTORS, "str q\\n, [x4, 256 + 16*\\n]")
#define FILL_SVE EACH(VECTORS, "ldr z\\n, [x3, 16 + \\n, mul vl]") "ldr p7, [x3, 255, mul vl]\n"
#define SAVE_SVE EACH(VECTORS, "str z\\n, [x4, 16 + \\n, mul vl]") "str p7, [x4, 255, mul vl]\n"
#define SPIN "1: ldrb w1, [x0]\ncbz w1, 1b\n"
#define CHANGED                                                                                      \
    "x5", "x6", "x7", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16", "x17", "x18", "x19",    \
        "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x30", "v8", "v9", "v10",     \
        "v11", "v12", "v13", "v14", "v15", "cc", "memory"

enum { WORDS = 2048 };
static uint64_t before[WORDS], after[WORDS];

/* Fills the registers from `before`, runs `code`, and saves them over a copy of that. */
#define CHANGES_IN(code, first, number)                                                              \
    ({                                                                                               \
        for (int index = 1; index < WORDS; index++)                                                  \
            before[index] = 0x9e3779b97f4a7c15 * index;                                              \
        memcpy(after, before, sizeof after);                                                         \
        register uintptr_t x0 __asm__("x0") = (uintptr_t)(first), x1 __asm__("x1") = 0;              \
        register uint64_t *x3 __asm__("x3") = before, *x4 __asm__("x4") = after;                     \
        register long x8 __asm__("x8") = number;                                                     \
        __asm__ volatile(".arch_extension sve\n" code                                                \
                         : "+r"(x0), "+r"(x1), "+r"(x8)                                              \
                         : "r"(x3), "r"(x4)                                                          \
                         : CHANGED);                                                                 \
        int changes = number && x0 != 0;                                                             \
        for (int index = 0; index < WORDS; index++)                                                  \
            changes += before[index] != after[index];                                                \
        changes;                                                                                     \
    })

int spin_until(const char *flag) {
    if (getauxval(AT_HWCAP) & HWCAP_SVE)
        return CHANGES_IN(FILL_SVE FILL_GENERAL SPIN SAVE_GENERAL SAVE_SVE, flag, 0);
    return CHANGES_IN(FILL_NEON FILL_GENERAL SPIN SAVE_GENERAL SAVE_NEON, flag, 0);
}

/* A sleep that fails also counts. */
int sleep_for(int seconds) {
    struct timespec time = {seconds, 0};
    return CHANGES_IN(FILL_NEON FILL_GENERAL "svc 0\n" SAVE_GENERAL SAVE_NEON, &time, SYS_nanosleep);
}
