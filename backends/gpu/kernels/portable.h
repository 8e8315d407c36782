/* All that differs between CUDA and OpenCL 1.2. Every other kernel file builds as both.
 *
 * The words are OpenCL's: a *group* of GROUP *items* shares local memory. Groups are laid out in up
 * to three dimensions, and items in one.
 *
 * No kernel returns before a barrier, even as a whole group: PoCL 3.1 miscompiles that. */

#ifdef __CUDACC__

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long Address;

#define KERNEL extern "C" __global__ __launch_bounds__(GROUP) void
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define GROUP_ARRAY __shared__ __align__(16)
#define ITEM ((int)threadIdx.x)
#define GROUP_X ((int)blockIdx.x)
#define GROUP_Y ((int)blockIdx.y)
#define GROUP_Z ((int)blockIdx.z)
#define BARRIER() __syncthreads()
#define as_float __int_as_float
#define as_int __float_as_int

/* Clusters lie in a pool of several buffers. Here an address is a pointer into any of them. */
#define POOL_PARAMETERS
#define LOCATE(address) ((const uchar *)(address))

/* The compiler merges two plain loads of one address, which it does not do for __ldg. */
template <class T> FUNCTION T READ_WEIGHTS(const T *pointer) {
    __builtin_assume(__isGlobal(pointer));
    return *pointer;
}

FUNCTION float from_half(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

FUNCTION void store_half(ushort *place, float value) {
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    *place = bits;
}

/* __dp4a is volatile, so no load would move across it. */
FUNCTION int add_byte_products(int a, int b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

/* Every item gets the sum. scratch: [GROUP] */
FUNCTION float group_sum(float value, float *scratch) {
    for (int apart = 16; apart; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
    BARRIER();
    if (ITEM % 32 == 0) scratch[ITEM / 32] = value;
    BARRIER();
    value = ITEM % 32 < GROUP / 32 ? scratch[ITEM % 32] : 0;
    for (int apart = 16; apart; apart /= 2) value += __shfl_xor_sync(~0u, value, apart);
    return value;
}

#else

typedef long Address;

#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define GROUP_ARRAY __local __attribute__((aligned(16)))
#define ITEM ((int)get_local_id(0))
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((int)get_group_id(1))
#define GROUP_Z ((int)get_group_id(2))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define READ_WEIGHTS(pointer) (*(pointer))

/* Here an address is the index of a buffer, above 48 bits of offset. */
#define POOL_BUFFER(index) GLOBAL const uchar *pool##index,
#define POOL_PARAMETERS \
    POOL_BUFFER(0) POOL_BUFFER(1) POOL_BUFFER(2) POOL_BUFFER(3) POOL_BUFFER(4) \
    POOL_BUFFER(5) POOL_BUFFER(6) POOL_BUFFER(7) POOL_BUFFER(8) POOL_BUFFER(9)
#define IF_IN(address, index) (address) >> 48 == index ? pool##index:
#define LOCATE(a) \
    ((IF_IN(a, 0) IF_IN(a, 1) IF_IN(a, 2) IF_IN(a, 3) IF_IN(a, 4) IF_IN(a, 5) IF_IN(a, 6) IF_IN(a, 7) \
      IF_IN(a, 8) pool9) + ((a) & 0xFFFFFFFFFFFF))

FUNCTION float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }

FUNCTION void store_half(GLOBAL ushort *place, float value) { vstore_half(value, 0, (GLOBAL half *)place); }

FUNCTION int add_byte_products(int a, int b, int sum) {
    const int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
    return sum + products.x + products.y + products.z + products.w;
}

FUNCTION float group_sum(float value, LOCAL float *scratch) {
    BARRIER();
    scratch[ITEM] = value;
    BARRIER();
    if (ITEM < 16) {
        for (int other = ITEM + 16; other < GROUP; other += 16) value += scratch[other];
        scratch[ITEM] = value;
    }
    BARRIER();
    float sum = 0;
    for (int other = 0; other < 16; other++) sum += scratch[other];
    return sum;
}

#endif

/* 32 neighbouring items multiply 16 rows of `a` by 8 rows of `b`, over 16 bytes. Rows start `stride`
 * words apart. With i = ITEM % 32, an item adds to the sums of a's rows i / 4 and i / 4 + 8, each
 * with b's rows 2 * (i % 4) and the next. From Ampere on, that is one tensor-core instruction. */
FUNCTION void add_tile_products(LOCAL const int *a, LOCAL const int *b, int stride, int *sums) {
    const int row = ITEM % 32 / 4, column = ITEM % 4;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    const int own = row * stride + column;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a[own]), "r"(a[own + 8 * stride]), "r"(b[own]));
#else
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int4 x = *(LOCAL const int4 *)(a + (row + i / 2 * 8) * stride);
        const int4 y = *(LOCAL const int4 *)(b + (2 * column + i % 2) * stride);
        sums[i] = add_byte_products(x.x, y.x, add_byte_products(x.y, y.y, sums[i]));
        sums[i] = add_byte_products(x.z, y.z, add_byte_products(x.w, y.w, sums[i]));
    }
#endif
}
