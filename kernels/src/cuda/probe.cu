// Kernels that do nothing but meet one limit of the card, so that the others can be measured against it.
#include "common.cuh"

struct Probe {
    u8* data;
    u32 rounds;
    u32 never;  // no result equals this, but the compiler cannot know, and so keeps the work
};

// Each thread reads 64 bytes a round, as the matrix products do.
KERNEL(256) read_memory(ARGUMENTS Probe op) {
    const u8* address = op.data + u64(blockIdx.x) * op.rounds * 64 * blockDim.x + 16 * threadIdx.x;
    u32 folded = 0;
    ROLLED for (u32 round = 0; round < op.rounds; round++) {
        u32 words[16];
        UNROLL for (int i = 0; i < 4; i++, address += 16 * blockDim.x) load_weights<4>(words + 4 * i, address);
        UNROLL for (int i = 0; i < 16; i++) folded |= words[i];
    }
    if (folded == op.never) *(u32*)op.data = folded;
}

// Each warp makes eight independent 16x8x16 products a round.
KERNEL(256) multiply(ARGUMENTS Probe op) {
    // Halves between 1 and 2 in size with varied bits: zeros would draw less power, and so run at a higher clock.
    const auto operand = [](u32 i) { return ((threadIdx.x * 20 + i) * 0x9e3779b9 & 0x83ff83ff) | 0x3c003c00; };
    const u32 a[4] = {operand(0), operand(1), operand(2), operand(3)};
    float sums[8][4] = {}, total = 0.0f;
    _Pragma("unroll 4") for (u32 round = 0; round < op.rounds; round++) {
        UNROLL for (int i = 0; i < 8; i++) mma(sums[i], a, operand(4 + 2 * i), operand(5 + 2 * i));
    }
    UNROLL for (int i = 0; i < 32; i++) total += sums[i / 4][i % 4];
    if (__float_as_uint(total) == op.never) *(float*)op.data = total;
}
