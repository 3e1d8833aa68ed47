// What the library knows of its host: where Python keeps an array's address, and what the processor can run.
#include "plan.h"

static isize items_offset, data_offset;

// Python measures and checks both offsets, so the build needs no headers and one library serves every version.
EXPORT void lm_set_layout(isize tuple_items, isize array_data) {
    items_offset = tuple_items;
    data_offset = array_data;
}

char *buffer_at(Buffers buffers, isize slot) {
    const char *array = ((const char *const *)((const char *)buffers + items_offset))[slot];
    return *(char *const *)(array + data_offset);
}

#ifdef __x86_64__
#include <cpuid.h>

INLINE int has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

#ifdef __APPLE__
#include <stdio.h>
#include <sys/sysctl.h>

// macOS turns these registers on when a thread first uses one, so XCR0 does not show them yet.
// Before Darwin 21.3 (macOS 12.2) it could lose the mask registers when a thread was interrupted.
static int saves_avx512(unsigned saved) {
    int offered = 0, major = 0, minor = 0;
    char release[64] = "";
    sysctlbyname("hw.optional.avx512f", &offered, &(size_t){sizeof offered}, NULL, 0);
    sysctlbyname("kern.osrelease", release, &(size_t){sizeof release - 1}, NULL, 0);
    sscanf(release, "%d.%d", &major, &minor);
    return offered && (major > 21 || (major == 21 && minor >= 3));
}
#else
static int saves_avx512(unsigned saved) { return has(saved, 0xE0); }
#endif

// 0 for SSE2, 1 for AVX2 with FMA and F16C, 2 for AVX-512 F, DQ, BW and VL.
EXPORT int lm_level(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    // The operating system must also save the wider registers.
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has(saved, 0x06) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return 0;
    return saves_avx512(saved) && has(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) ? 2 : 1;
}

// For a processor of level 2. The answer is kept, since in a virtual machine the question takes microseconds.
int has_vnni(void) {
    static _Atomic int known = -1;
    unsigned a, b, c, d;
    if (known < 0) known = __get_cpuid_count(7, 0, &a, &b, &c, &d) && has(c, bit_AVX512VNNI);
    return known;
}
#else
EXPORT int lm_level(void) { return 0; }
#endif
