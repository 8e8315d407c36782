/* Chooses among the instruction sets at run time. */
#include "kernels/kernels.h"

#include "os.h"

const pt_kernels *pt_isa(size_t index) {
    const pt_kernels *usable[3];
    size_t count = 0;
#if defined(__x86_64__)
    /* Every processor with these two also has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
            usable[count++] = &pt_kernels_avx512;
        usable[count++] = &pt_kernels_avx2;
    }
#elif defined(__aarch64__)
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
