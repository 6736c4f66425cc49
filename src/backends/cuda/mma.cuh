// One warp's tensor-core products: sums [16 x 8] += A [16 x 32 bytes] x B [8 x 32 bytes]^T.
#pragma once

#include "backends/cuda/ptx.cuh"

namespace moe {

#define MOE_MMA(name, shape_and_types)                                                             \
    MOE_DEVICE void name(float *sums, const uint32_t(&a)[4], uint32_t b0, uint32_t b1) {           \
        asm("mma.sync.aligned." shape_and_types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "        \
            "{%8, %9}, {%0, %1, %2, %3};"                                                          \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                       \
    }

MOE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16")
MOE_MMA(mma_f16, "m16n8k16.row.col.f32.f16.f16")
MOE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32")
#if __CUDA_ARCH__ >= 890
MOE_MMA(mma_e4m3, "m16n8k32.row.col.f32.e4m3.e4m3")
#else
// Selection never sends FP8 activations to these GPUs.
MOE_DEVICE void mma_e4m3(float *, const uint32_t (&)[4], uint32_t, uint32_t) {
    __trap();
}
#endif

#undef MOE_MMA

// Loads four 8 x 16-byte matrices as fragments; lane l gives the address of row l % 8 of matrix l
// / 8.
MOE_DEVICE void load_matrices(uint32_t address, uint32_t (&m)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
}

} // namespace moe
