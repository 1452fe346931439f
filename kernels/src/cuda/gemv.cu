// Matrix products for a few rows, bound by reading the weights.
//
// A block takes one band of 16 outputs for up to 32 rows. Its warps share the band's tiles, and their sums are added
// in a fixed order. Under SwiGLU, half the warps take the gate's band and half the other's. Each warp decodes weights
// to halves in registers and multiplies on the tensor cores, so 32 rows cost no more decoding than one.
#include "linear.cuh"

constexpr int MAX_WARPS = 8;
constexpr int PITCH = 20;  // of 16 partial sums, to keep an mma's lanes in different banks

// The tiles that a warp takes: every `parts`-th chunk of a band, from chunk `part`.
struct Share {
    u32 projection, band, part, parts;

    DEVICE Share(const Linear& op) {
        const bool gated = op.activation == SWIGLU;
        const u32 first = op.projection_of_block();
        band = blockIdx.y - op.projections[first].first_block;
        projection = gated ? warp_id() % 2 : first;
        part = warp_id() >> gated;
        parts = blockDim.x / 32 >> gated;
    }
};

// Adds up the warps' sums and finishes the op.
template <int ROWS>
DEVICE void finish(const Linear& op, const Share& share, const float (&partial)[MAX_WARPS][ROWS][PITCH], bool scaled) {
    __syncthreads();
    const bool gated = op.activation == SWIGLU;
    const Projection& projection = op.projections[op.projection_of_block()];
    const u32 output = 16 * share.band + threadIdx.x % 16, column = projection.first_column + output;
    if (output >= projection.outputs) return;
    ROLLED for (u32 local = threadIdx.x / 16; local < ROWS; local += blockDim.x / 16) {
        const u32 row = blockIdx.x * ROWS + local;
        if (row >= op.rows) break;
        const float added = op.residual.data ? op.residual[row % op.residual_rows][column] : 0.0f;
        const float scale = !scaled ? 1.0f : op.row_scales ? op.row_scales[row] : HANDOVER_HEADROOM;
        float even = 0.0f, odd = 0.0f;
        UNROLL for (u32 warp = 0; warp < MAX_WARPS; warp++) {
            if (32 * warp < blockDim.x) (warp % 2 ? odd : even) += partial[warp][local][threadIdx.x % 16];
        }
        float value = fmaf(gated ? even : even + odd, scale, bias_of(projection, output));
        if (op.activation != NONE) value = silu(value);
        if (gated) value *= fmaf(odd, scale, bias_of(op.projections[1], output));
        op.output.store(row, column, value + added);
    }
}

// Asks for weights to be brought into L2. It takes no registers, and runs while the previous kernel does.
DEVICE void prefetch(const u8* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

template <class T, int GROUPS>
DEVICE void accumulate(const Linear& op, const Share& share, float (&sums)[GROUPS][4]) {
    const Weights& weights = op.projections[share.projection].weights;
    const u8* band = weights.band(share.band);
    const u32 lane = lane_id(), tiles = weights.tiles, stride = share.parts * T::CHUNK;
    const u32 start = share.part * T::CHUNK;
    u32 inputs[GROUPS];
    UNROLL for (int group = 0; group < GROUPS; group++) {
        // Lanes with no row of their own repeat the last one, which costs no traffic.
        const u32 row = min(8 * group + lane / 4, op.rows - 1 - 8 * GROUPS * blockIdx.x);
        inputs[group] = row * u32(op.input.stride) + lane % 4 * 32;
    }
    ROLLED for (u32 first = start; first < tiles; first += stride) {
        const u8 *address = band + first * T::BYTES, *input = op.input[8 * GROUPS * blockIdx.x] + first * 128;
        T chunk[T::CHUNK];
        typename T::Header header;
        header.load(band, tiles, first, lane);
        UNROLL for (int i = 0; i < T::CHUNK; i++) chunk[i].load(address + i * T::BYTES, lane);
        if (first + stride < tiles) prefetch(address + stride * T::BYTES, T::CHUNK * T::BYTES);
        if (first < stride) await_previous_kernel();
        // Without this the assembler puts some of those loads off until they are needed.
        __syncwarp();
        UNROLL for (int i = 0; i < T::CHUNK; i++) {
            u32 operands[4][4];
            chunk[i].decode(header, lane, operands);
            UNROLL for (int group = 0; group < GROUPS; group++) {
                UNROLL for (int half = 0; half < 2; half++) {
                    const uint4 x = ((const uint4*)(input + inputs[group]))[8 * i + half];
                    mma(sums[group], operands[2 * half], x.x, x.y);
                    mma(sums[group], operands[2 * half + 1], x.z, x.w);
                }
            }
        }
    }
    if (start >= tiles) await_previous_kernel();
}

template <int GROUPS>
DEVICE void gemv(const Linear& op) {
    __shared__ float partial[MAX_WARPS][8 * GROUPS][PITCH];
    release_next_kernel();
    const Share share(op);
    float sums[GROUPS][4] = {};
    with_fast_type(op.projections[share.projection].weights.type,
                   [&](auto tile) { accumulate<decltype(tile)>(op, share, sums); });
    UNROLL for (int group = 0; group < GROUPS; group++) {
        UNROLL for (int i = 0; i < 4; i++) {
            partial[warp_id()][8 * group + lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8] = sums[group][i];
        }
    }
    finish(op, share, partial, true);
}

KERNEL(32 * MAX_WARPS, 3) gemv_8(ARGUMENTS Linear op) { gemv<1>(op); }
KERNEL(32 * MAX_WARPS, 2) gemv_16(ARGUMENTS Linear op) { gemv<2>(op); }
KERNEL(32 * MAX_WARPS, 1) gemv_32(ARGUMENTS Linear op) { gemv<4>(op); }

// The exact precision, for any number of rows: the same division of work, in f32 throughout.
KERNEL(32 * MAX_WARPS, 2) gemv_exact(ARGUMENTS Linear op) {
    constexpr int ROWS = 8;
    __shared__ float partial[MAX_WARPS][ROWS][PITCH];
    take_turn();
    const Share share(op);
    const u32 lane = lane_id(), rows = min(ROWS, op.rows - blockIdx.x * ROWS);
    float sums[ROWS][2] = {};
    ROLLED for (u32 tile = share.part; tile < op.input_tiles; tile += share.parts) {
        float weights[2][16];
        read_exact(op.projections[share.projection].weights, share.band, tile, lane, weights);
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (row >= rows) break;
            const float4* input = (const float4*)op.input[blockIdx.x * ROWS + row] + 16 * tile + lane % 4 * 4;
            UNROLL for (int i = 0; i < 4; i++) {
                const float4 x = input[i];
                UNROLL for (int half = 0; half < 2; half++) {
                    const float* w = weights[half] + 4 * i;
                    float& sum = sums[row][half];
                    sum = fmaf(x.w, w[3], fmaf(x.z, w[2], fmaf(x.y, w[1], fmaf(x.x, w[0], sum))));
                }
            }
        }
    }
    UNROLL for (int i = 0; i < 2 * ROWS; i++) {
        const float sum = lanes_sum<4>(sums[i / 2][i % 2]);
        if (lane % 4 == 0) partial[warp_id()][i / 2][lane / 4 + i % 2 * 8] = sum;
    }
    finish(op, share, partial, false);
}
