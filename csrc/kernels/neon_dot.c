/* AArch64 with the dot-product extension. */
#include "kernels/kernels.h"

#if defined(__aarch64__)

#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "os.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#else
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#include "simd/neon_dot.h"

#define TABLE pt_kernels_neon_dot
#define NAME "neon_dot"
#include "simd/table.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
