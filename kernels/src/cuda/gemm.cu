// Matrix products for many rows, in f16 with f32 sums.
#include "gemm.cuh"

// A window's 1,380 rows make 15, 16 and 20 blocks of these, so one of them suits most counts of multiprocessors.
KERNEL(128, 2) gemm_96(ARGUMENTS Gemm op) { gemm<float, 4, 12>(op); }
KERNEL(128, 2) gemm_88(ARGUMENTS Gemm op) { gemm<float, 4, 11>(op); }
KERNEL(128, 2) gemm_72(ARGUMENTS Gemm op) { gemm<float, 4, 9>(op); }
// For products so small that those would leave most of the card idle.
KERNEL(128, 4) gemm_8(ARGUMENTS Gemm op) { gemm<float, 4, 1>(op); }
