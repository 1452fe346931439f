// Matrix products for a few rows, bound by reading the weights.
//
// A block takes one band of 16 outputs for up to 32 rows. Its warps share the band's tiles, and their sums are added
// in a fixed order. Under SwiGLU, half the warps take the gate's band and half the other's. Each warp decodes weights
// to halves in registers and multiplies on the tensor cores, so 32 rows cost no more decoding than one. A matrix with
// too few bands to fill a card has each band's tiles shared between several blocks, which lie along the grid's z.
#include "linear.cuh"
#include "split.cuh"

constexpr int MAX_WARPS = 8, MAX_SPLITS = 4;

// Each warp's 16 sums for each row, padded to keep an mma's lanes in different banks.
template <int ROWS>
using Partial = float[MAX_WARPS][ROWS][20];

// The tiles that a warp takes: every `parts`-th chunk of a band, from chunk `part`.
struct Share {
    u32 projection, band, part, parts;

    DEVICE Share(const Linear& op) {
        const bool gated = op.activation == SWIGLU;
        const u32 first = op.projection_of_block(), warps = blockDim.x / 32 >> gated;
        band = blockIdx.y - op.projections[first].first_block;
        projection = gated ? warp_id() % 2 : first;
        part = blockIdx.z * warps + (warp_id() >> gated);
        parts = gridDim.z * warps;
    }

    // The one that this thread finishes.
    DEVICE u32 output() const { return 16 * band + threadIdx.x % 16; }
};

// The sums of a block's even warps, and of its odd ones.
template <int ROWS>
DEVICE float2 add_warps(const Partial<ROWS>& partial, u32 row) {
    float2 sums = {};
    UNROLL for (u32 warp = 0; warp < MAX_WARPS; warp++) {
        if (32 * warp < blockDim.x) (warp % 2 ? sums.y : sums.x) += partial[warp][row][threadIdx.x % 16];
    }
    return sums;
}

DEVICE float2* share_of(const Linear& op, u32 split, u32 row) {
    return op.shares + ((u64(split) * op.rows + row) * gridDim.y + blockIdx.y) * 16 + threadIdx.x % 16;
}

DEVICE float2 add_splits(const Linear& op, u32 row) {
    float2 shares[MAX_SPLITS], sums = {};
    UNROLL for (u32 z = 0; z < MAX_SPLITS; z++) shares[z] = load_coherent(share_of(op, min(z, gridDim.z - 1), row));
    UNROLL for (u32 z = 0; z < MAX_SPLITS; z++) {
        if (z < gridDim.z) sums.x += shares[z].x, sums.y += shares[z].y;
    }
    return sums;
}

// The input's tiles, of 64 halves, that lie before a row. As many `Runs` do.
DEVICE u32 first_tile_of(const Linear& op, u32 row) { return row * u32(op.input.stride / 128); }

// What the RMS norm multiplies a row by, from half a warp.
DEVICE float gain_of(const Linear& op, u32 row) {
    const Runs* runs = op.runs + first_tile_of(op, row);
    float sum = 0.0f;
    ROLLED for (u32 first = threadIdx.x % 16; first / 4 * 4 < op.input_tiles; first += 64) {
        UNROLL for (int step = 0; step < 4; step++) {
            const u32 at = first + 16 * step, tile = at / 4 * 4;
            const Runs own = tile < op.input_tiles ? runs[at] : Runs{};
            UNROLL for (int i = 0; i < 4; i++) sum += tile + i < op.input_tiles ? own.squares[i] : 0.0f;
        }
    }
    return norm_gain(lanes_sum<16>(sum) / op.norm_width, op.eps);
}

// Adds up the sums and finishes the op.
template <int ROWS>
DEVICE void finish(const Linear& op, const Share& share, const Partial<ROWS>& partial) {
    const float weight = op.output.handover.weight_of(share.output());
    __syncthreads();
    const bool gated = op.activation == SWIGLU;
    const u32 first_row = blockIdx.x * ROWS, rows = min(ROWS, op.rows - first_row);
    // Half a warp takes a row. Both halves always run, as they shuffle.
    const auto each_row = [&](auto body) {
        ROLLED for (u32 pair = 2 * warp_id(); pair < rows; pair += blockDim.x / 16) {
            const u32 local = pair + lane_id() / 16;
            body(min(local, rows - 1), local < rows);
        }
    };
    if (gridDim.z > 1) {
        each_row([&](u32 local, bool exists) {
            if (exists) *share_of(op, blockIdx.z, first_row + local) = add_warps<ROWS>(partial, local);
        });
        if (!arrives_last(op.arrivals + blockIdx.x * gridDim.y + blockIdx.y, gridDim.z)) return;
    }

    const Projection& projection = op.projections[op.projection_of_block()];
    const u32 output = share.output(), column = projection.first_column + output;
    each_row([&](u32 local, bool exists) {
        const u32 row = first_row + local;
        const bool wanted = exists && output < projection.outputs;
        const float added = op.residual.data && wanted ? op.residual[row % op.residual_rows][column] : 0.0f;
        const float gain = op.norm_width ? gain_of(op, row) : 1.0f;
        const float2 sums = gridDim.z > 1 ? add_splits(op, row) : add_warps<ROWS>(partial, local);
        float value = fmaf(gated ? sums.x : sums.x + sums.y, gain, bias_of(projection, output));
        if (op.activation != NONE) value = silu(value);
        if (gated) value *= fmaf(sums.y, gain, bias_of(op.projections[1], output));
        op.output.store_for_gemv(row, column, value + added, weight, wanted);
    });
}

// What one request brings into L2, at the least.
constexpr u32 FETCHED = 64;

DEVICE void prefetch_to_l2(const u8* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A warp asks for weights to be brought into L2. That takes no registers.
template <u32 BYTES>
DEVICE void prefetch(const u8* address) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(BYTES));
#else
    UNROLL for (u32 first = 0; first < BYTES; first += 32 * FETCHED) {
        if (first + FETCHED * lane_id() < BYTES) prefetch_to_l2(address + first + FETCHED * lane_id());
    }
#endif
}

// Where launches cannot overlap, memory would be idle from one GEMV's last blocks to the next one's first. So the last
// blocks fetch the start of the next matrix.
DEVICE void prefetch_next(const Linear& op) {
    const u32 from_end = (gridDim.z - blockIdx.z) * gridDim.y - 1 - blockIdx.y;
    const u32 offset = FETCHED * (from_end * blockDim.x + threadIdx.x);
    if (offset < op.next_bytes && blockIdx.x == 0) prefetch_to_l2(op.next_weights + offset);
}

DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// A warp's products for eight rows. In each tile, a lane has one run of one row. An mma needs one scale for a whole
// row, so runs and sums are brought to the largest scale so far.
struct Group {
    u32 start;  // the first tile of the lane's row
    float scale = scale_for(0.0f), sums[4] = {};
    u32 factors[2];  // for the runs of a chunk, as halves

    DEVICE const uint4* halves(const Linear& op, u32 tile) const {
        return (const uint4*)op.input.data + 8 * u64(start + tile) + lane_id() % 4 * 2;
    }

    // A lane's sums are of other rows than its runs, so it asks those rows' lanes.
    DEVICE void multiply_sums(float factor) {
        UNROLL for (int row = 0; row < 2; row++) {
            const float own = __shfl_sync(WARP, factor, lane_id() % 4 * 8 + 4 * row);
            sums[row] *= own, sums[row + 2] *= own;
        }
    }

    template <int TILES>
    DEVICE void begin_chunk(const Linear& op, u32 first) {
        struct alignas(4 * TILES) Scales {
            float of[TILES];
        };
        const Runs& runs = op.runs[start + first / 4 * 4 + lane_id() % 4];
        const Scales own = ((const Scales*)runs.scales)[first % 4 / TILES];
        float scales[4] = {}, largest = scale;
        UNROLL for (int i = 0; i < TILES; i++) largest = fmaxf(largest, scales[i] = own.of[i]);
        largest = lanes_max<4>(largest);
        const float inverse = inverse_of_scale(largest);
        UNROLL for (int i = 0; i < 2; i++) factors[i] = to_halves(scales[2 * i] * inverse, scales[2 * i + 1] * inverse);
        multiply_sums(scale * inverse);
        scale = largest;
    }

    DEVICE void add_tile(const Linear& op, u32 first, int tile, const u32 (&weights)[4][4]) {
        const u32 factor = both_halves(factors[tile / 2], tile % 2);
        UNROLL for (int half = 0; half < 2; half++) {
            const uint4 x = halves(op, first)[8 * tile + half];
            mma(sums, weights[2 * half], multiply_halves(x.x, factor), multiply_halves(x.y, factor));
            mma(sums, weights[2 * half + 1], multiply_halves(x.z, factor), multiply_halves(x.w, factor));
        }
    }
};

template <class T, int GROUPS>
DEVICE void accumulate(const Linear& op, const Share& share, Group (&groups)[GROUPS]) {
    const Weights& weights = op.projections[share.projection].weights;
    const u8* band = weights.band(share.band);
    const u32 lane = lane_id(), tiles = weights.tiles, stride = share.parts * T::CHUNK;
    const u32 start = share.part * T::CHUNK;
    ROLLED for (u32 first = start; first < tiles; first += stride) {
        const u8* address = band + first * T::BYTES;
        T chunk[T::CHUNK];
        typename T::Header header;
        header.load(band, tiles, first, lane);
        UNROLL for (int i = 0; i < T::CHUNK; i++) chunk[i].load(address + i * T::BYTES, lane);
        if (first + stride < tiles) prefetch<T::CHUNK * T::BYTES>(address + stride * T::BYTES);
        if (first < stride) await_previous_kernel();
        // The halves are read only once the scales have come. With more rows, L1 is too busy to ask it twice.
        if constexpr (GROUPS == 1) {
            UNROLL for (int i = 0; i < T::CHUNK; i++) prefetch_to_l1(groups[0].halves(op, first) + 8 * i);
        }
        // Without this the assembler puts some of those loads off until they are needed.
        __syncwarp();
        UNROLL for (Group& group : groups) group.begin_chunk<T::CHUNK>(op, first);
        UNROLL for (int i = 0; i < T::CHUNK; i++) {
            u32 operands[4][4];
            chunk[i].decode(header, lane, operands);
            UNROLL for (Group& group : groups) group.add_tile(op, first, i, operands);
        }
    }
    if (start >= tiles) await_previous_kernel();
}

template <int GROUPS>
DEVICE void gemv(const Linear& op) {
    __shared__ Partial<8 * GROUPS> partial;
    release_next_kernel();
    const Share share(op);
    op.output.handover.prefetch_weight(share.output());
    Group groups[GROUPS];
    UNROLL for (int g = 0; g < GROUPS; g++) {
        // Lanes with no row of their own repeat the last one, which costs no traffic.
        const u32 row = min(8 * (GROUPS * blockIdx.x + g) + lane_id() / 4, op.rows - 1);
        groups[g].start = first_tile_of(op, row);
    }
    with_fast_type(op.projections[share.projection].weights.type,
                   [&](auto tile) { accumulate<decltype(tile)>(op, share, groups); });
    prefetch_next(op);
    UNROLL for (int g = 0; g < GROUPS; g++) {
        groups[g].multiply_sums(groups[g].scale);
        UNROLL for (int i = 0; i < 4; i++) {
            partial[warp_id()][8 * g + lane_id() % 4 * 2 + i % 2][lane_id() / 4 + i / 2 * 8] = groups[g].sums[i];
        }
    }
    finish<8 * GROUPS>(op, share, partial);
}

KERNEL(32 * MAX_WARPS, 3) gemv_8(ARGUMENTS Linear op) { gemv<1>(op); }
KERNEL(32 * MAX_WARPS, 2) gemv_16(ARGUMENTS Linear op) { gemv<2>(op); }
KERNEL(32 * MAX_WARPS, 1) gemv_32(ARGUMENTS Linear op) { gemv<4>(op); }

// The exact precision, for any number of rows: the same division of work, in f32 throughout.
KERNEL(32 * MAX_WARPS, 2) gemv_exact(ARGUMENTS Linear op) {
    constexpr int ROWS = 8;
    __shared__ Partial<ROWS> partial;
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
    finish<ROWS>(op, share, partial);
}
