// Convolutions as an implicit matrix product in f32, bound by the FMA units.
//
// A block takes a tile of rows and outputs, and goes through the input channels a chunk at a time. It stages the
// chunk's rows once, with their halo and their Snake, and every tap reads them from shared memory.
#include "common.cuh"

constexpr int THREADS = 128;

struct Conv {
    Rows<const float> input;
    Rows<const float> residual;
    Rows<float> output;
    const float* alpha;
    const float* bias;
    const float4* filter;  // [tile of outputs][chunk][tap][channel of the chunk][output of the tile], padded with zeros
    long long origin;
    u32 input_rows, rows, inputs, outputs, taps, dilation;
    u32 chunk;  // channels: a power of two from 4 to 32
    u32 chunks;
};

DEVICE float snake(float x, float alpha, float inverse) {
    // The square of a sine repeats every pi, and the hardware's sine is good to 2^-21 within that. Pi is in two parts.
    const float angle = alpha * x, turns = rintf(angle * 0.318309886f);
    const float sine = __sinf(fmaf(turns, 8.74227766e-8f, fmaf(turns, -3.14159274f, angle)));
    return fmaf(sine * sine, inverse, x);
}

DEVICE void stage_rows(const Conv& op, float* staged, long long first_row, u32 rows, u32 chunk) {
    const u32 channel = chunk * op.chunk + threadIdx.x % op.chunk, step = THREADS / op.chunk;
    const bool real = channel < op.inputs;
    const float alpha = op.alpha && real ? op.alpha[channel] : 1.0f, inverse = 1.0f / (alpha + 1e-9f);
    constexpr int BATCH = 8;  // loads in flight
    ROLLED for (u32 first = threadIdx.x / op.chunk; first < rows; first += BATCH * step, staged += BATCH * THREADS) {
        float values[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const u64 row = first_row + (first + i * step);
            values[i] = real && first + i * step < rows && row < op.input_rows ? op.input[row][channel] : 0.0f;
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * step < rows) {
                staged[i * THREADS + threadIdx.x] = op.alpha ? snake(values[i], alpha, inverse) : values[i];
            }
        }
    }
}

// ACROSS threads share a row, each with QUADS times four outputs; a thread has DOWN rows.
template <int ACROSS, int QUADS, int DOWN>
DEVICE void conv(const Conv& op) {
    constexpr int WIDTH = ACROSS * QUADS, LINES = THREADS / ACROSS, ROWS = LINES * DOWN;
    extern __shared__ float4 shared[];
    const u32 filter_quads = op.taps * op.chunk * WIDTH, row_quads = op.chunk / 4;
    const u32 across = threadIdx.x % ACROSS, line = threadIdx.x / ACROSS, first_row = blockIdx.x * ROWS;
    float4* staged = shared + filter_quads;
    float sums[DOWN][4 * QUADS] = {};

    ROLLED for (u32 chunk = 0; chunk < op.chunks; chunk++) {
        const float4* filter = op.filter + u64(blockIdx.y * op.chunks + chunk) * filter_quads;
        _Pragma("unroll 2") for (u32 i = threadIdx.x; i < filter_quads; i += THREADS) {
            copy_async(shared + i, filter + i);
        }
        commit_copies();
        stage_rows(op, (float*)staged, op.origin + first_row, ROWS + (op.taps - 1) * op.dilation, chunk);
        await_copies<0>();
        const float4* weights = shared + across;
        ROLLED for (u32 tap = 0; tap < op.taps; tap++) {
            ROLLED for (u32 quad = 0; quad < row_quads; quad++, weights += 4 * WIDTH) {
                float4 x[DOWN];
                UNROLL for (int i = 0; i < DOWN; i++) {
                    x[i] = staged[(line + i * LINES + tap * op.dilation) * row_quads + quad];
                }
                UNROLL for (int j = 0; j < 4 * QUADS; j++) {
                    const float4 w = weights[j * ACROSS];
                    UNROLL for (int i = 0; i < DOWN; i++) {
                        const float values[4] = {x[i].x, x[i].y, x[i].z, x[i].w}, value = values[j / QUADS];
                        float* sum = sums[i] + j % QUADS * 4;
                        sum[0] = fmaf(value, w.x, sum[0]), sum[1] = fmaf(value, w.y, sum[1]);
                        sum[2] = fmaf(value, w.z, sum[2]), sum[3] = fmaf(value, w.w, sum[3]);
                    }
                }
            }
        }
        __syncthreads();
    }

    // The filter's outputs are interleaved, so that neighbouring lanes hold neighbouring outputs. All loads come before
    // any store, so that they can be in flight together although the residual may be the output.
    const u32 first = blockIdx.y * 4 * WIDTH + across;
    const auto each_sum = [&](auto body) {
        UNROLL for (int i = 0; i < DOWN; i++) {
            const u32 row = first_row + line + i * LINES;
            UNROLL for (int j = 0; j < 4 * QUADS; j++) {
                body(row, j * ACROSS, row < op.rows && first + j * ACROSS < op.outputs, sums[i][j]);
            }
        }
    };
    UNROLL for (int j = 0; j < 4 * QUADS; j++) {
        const float bias = op.bias[min(first + j * ACROSS, op.outputs - 1)];
        UNROLL for (int i = 0; i < DOWN; i++) sums[i][j] += bias;
    }
    if (op.residual.data) {
        each_sum([&](u32 row, int at, bool wanted, float& sum) {
            sum += wanted ? (op.residual[row] + first)[at] : 0.0f;
        });
    }
    each_sum([&](u32 row, int at, bool wanted, float& sum) {
        if (wanted) (op.output[row] + first)[at] = sum;
    });
}

// Named for their rows and outputs. Every width of the vocoder is a multiple of 96.
KERNEL(THREADS, 2) conv_128x96(ARGUMENTS Conv op) { conv<8, 3, 8>(op); }
KERNEL(THREADS, 4) conv_32x96(ARGUMENTS Conv op) { conv<8, 3, 2>(op); }
KERNEL(THREADS, 4) conv_512x4(ARGUMENTS Conv op) { conv<1, 1, 4>(op); }
