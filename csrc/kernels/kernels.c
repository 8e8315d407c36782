/* Chooses among the instruction sets at run time. */
#include "kernels/kernels.h"

#include "os.h"

#if PT_HAS_AVX_VNNI
#include <cpuid.h>

static bool has_avx_vnni;

/* Once, as the module loads: in a virtual machine, each question to the processor goes to the host. */
__attribute__((constructor)) static void find_avx_vnni(void) {
#if defined(PT_VNNI_BY_AVX512)
    __builtin_cpu_init();
    has_avx_vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl");
#else
    unsigned features, other;
    has_avx_vnni = __get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1u << 4;
#endif
}
#endif

const pt_kernels *pt_isa(size_t index) {
    const pt_kernels *usable[4];
    size_t count = 0;
#if defined(__x86_64__)
    /* Every processor with these two also has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
            usable[count++] = &pt_kernels_avx512;
#if PT_HAS_AVX_VNNI
        if (has_avx_vnni) usable[count++] = &pt_kernels_avx_vnni;
#endif
        usable[count++] = &pt_kernels_avx2;
    }
#elif defined(__aarch64__)
#if PT_HAS_NEON_I8MM
    if (pt_os_has_neon_dot() && pt_os_has_neon_i8mm()) usable[count++] = &pt_kernels_neon_i8mm;
#endif
    if (pt_os_has_neon_dot()) usable[count++] = &pt_kernels_neon_dot;
    usable[count++] = &pt_kernels_neon;
#endif
    usable[count++] = &pt_kernels_portable;
    return index < count ? usable[index] : NULL;
}

const char *pt_isa_name(size_t index) {
    const pt_kernels *kernels = pt_isa(index);
    return kernels ? kernels->name : NULL;
}
