/* The two kernels that measure a GPU's ceilings. */
#include "loads.h"

namespace {

constexpr int READ_THREADS = 512, LOADS = 4;

/* Two blocks to a multiprocessor. In each round, a warp multiplies 16 rows by COLUMNS columns over
 * STEPS steps of 32 bytes. */
constexpr int THREADS = 256, COLUMNS = 128, STEPS = 4, ROUNDS = 2048, SUMS = COLUMNS / 2;

__global__ void __launch_bounds__(READ_THREADS) read_all(uint4 *memory) {
    const uint4 *mine = memory + size_t(blockIdx.x) * READ_THREADS * LOADS + threadIdx.x;
    uint32_t folded = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const uint4 loaded = mine[i * READ_THREADS];
        folded ^= loaded.x ^ loaded.y ^ loaded.z ^ loaded.w;
    }
    /* Not so for poisoned memory, but the compiler must keep the loads. */
    if (folded == 1)
        memory->x = folded;
}

/* Finite operands with random signs and mantissas, since power, and so speed, depends on them. */
template <bool FP8>
__device__ uint32_t operands(uint32_t index) {
    uint32_t x = (index + 1) * 0x9e3779b1U;
    x = (x ^ x >> 15) * 0x85ebca6bU;
    x ^= x >> 13;
    return FP8 ? x & 0xbfbfbfbfU : (x & 0x81ff81ffU) | 0x3e003e00U;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define WGMMA(shape_and_types, transposition)                                                      \
    asm volatile("wgmma.mma_async.sync.aligned." shape_and_types " {"                              \
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "          \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, "     \
                 "%31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, "     \
                 "%46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, "     \
                 "%61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1" transposition ";"            \
                 : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

template <bool FP8>
__device__ __forceinline__ void wgmma(float (&d)[SUMS], const uint32_t (&a)[4], uint64_t b) {
    if constexpr (FP8)
        WGMMA("m64n128k32.f32.e4m3.e4m3", "");
    else
        WGMMA("m64n128k16.f32.bf16.bf16", ", 0");
}

/* Keeps the compiler from moving a use of the sums past the asynchronous instructions. */
__device__ __forceinline__ void pin(float (&d)[SUMS]) {
    asm volatile("" : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)::"memory");
}

/* wgmma takes its second operand only from shared memory: here COLUMNS swizzled rows of 128 B. */
template <bool FP8>
__device__ __forceinline__ void spin(float (&d)[SUMS], const uint32_t (&a)[STEPS][4]) {
    constexpr int WORDS = COLUMNS * STEPS * 8;
    __shared__ __align__(1024) uint32_t tile[WORDS];
    for (int i = threadIdx.x; i < WORDS; i += THREADS)
        tile[i] = operands<FP8>(~i);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    const uint64_t address = __cvta_generic_to_shared(tile) & 0x3ffff;
    const uint64_t b = address >> 4 | 1ULL << 16 | (1024ULL >> 4) << 32 | 1ULL << 62;
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++) {
        pin(d);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            wgmma<FP8>(d, a[step], b + 2 * step);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        /* The multiprocessor's three other warpgroups keep the tensor cores busy meanwhile. */
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin(d);
    }
}

#else

#define MMA(shape_and_types)                                                                       \
    asm volatile("mma.sync.aligned." shape_and_types                                               \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <bool FP8>
__device__ __forceinline__ void mma(float *d, const uint32_t (&a)[4], const uint32_t *b) {
#if __CUDA_ARCH__ >= 890
    if constexpr (FP8)
        MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
    else
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
#else
    /* Without FP8 instructions, the same work takes two of 16 bits. */
    for (int half = 0; half <= FP8; half++)
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
#endif
}

template <bool FP8>
__device__ __forceinline__ void spin(float (&d)[SUMS], const uint32_t (&a)[STEPS][4]) {
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++)
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n++)
                mma<FP8>(d + 4 * n, a[step], a[n % STEPS] + n / STEPS % 2 * 2);
}

#endif

template <bool FP8>
__global__ void __launch_bounds__(THREADS, 2) multiply_all(float *sink) {
    uint32_t a[STEPS][4];
    float d[SUMS], total = 0.0f;
#pragma unroll
    for (int i = 0; i < STEPS * 4; i++)
        a[i / 4][i % 4] = operands<FP8>(threadIdx.x * STEPS * 4 + i);
#pragma unroll
    for (int i = 0; i < SUMS; i++)
        d[i] = float(i);
    spin<FP8>(d, a);
#pragma unroll
    for (int i = 0; i < SUMS; i++)
        total += d[i];
    if (total == 1.0f)
        *sink = total;
}

} // namespace

void cuda_launch_read(const machine *m, void *memory, size_t bytes) {
    const auto blocks = unsigned(bytes / (sizeof(uint4) * READ_THREADS * LOADS));
    read_all<<<blocks, READ_THREADS, 0, cudaStream_t(m->stream)>>>(static_cast<uint4 *>(memory));
}

void cuda_launch_multiply(const machine *m, int bits, void *sink, double *flops) {
    const int blocks = 2 * m->device.multiprocessors, depth = STEPS * 32 * 8 / bits;
    const auto kernel = bits == 8 ? multiply_all<true> : multiply_all<false>;
    kernel<<<blocks, THREADS, 0, cudaStream_t(m->stream)>>>(static_cast<float *>(sink));
    *flops = 2.0 * blocks * (THREADS / 32) * ROUNDS * 16 * COLUMNS * depth;
}
