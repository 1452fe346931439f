// Guidance, top-k, top-p and the draw, bound by latency. A block takes one take.
//
// The k-th highest logit is found a byte at a time from histograms, and the draw is the candidate with the highest
// logit plus Gumbel noise. Top-p is the same search, with each code counted as its probability in fixed point. None of
// this depends on the order in which threads run.
#include "common.cuh"

constexpr u32 NONE = 0xffffffff;

struct Sampler {
    u32 seed[2], step, first_stop, top_k;
    float guidance;
    u32 stopped_at, fault;
};

struct Sample {
    Rows<const float> logits;
    Rows<const u32> forced;
    Rows<u32> codes;
    Sampler* samplers;
    u32 count, ranks_guided, has_stop, codebook;
    u32 rows;  // of a take; with one there is no guidance, but a temperature
    float inverse_temperature, top_p;
    u32 padding;
};

// As in random.rs.
DEVICE u64 mix(u64 value) {
    value += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

DEVICE float gumbel(u64 stream, u32 code) {
    return -logf(-logf((float(u32(mix(stream ^ code) >> 41)) + 0.5f) * 0x1p-23f));
}

// An integer that sorts as the float does. Both zeros give the same.
DEVICE u32 sort_key(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

// Every warp finds the bin that holds the `rank`-th highest, and makes `rank` count within that bin.
DEVICE u32 find_bin(const u32 (&histogram)[256], u32& rank) {
    u32 counts[8], own = 0;
    UNROLL for (int i = 0; i < 8; i++) own += counts[i] = histogram[8 * lane_id() + i];
    u32 from_here = own;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const u32 higher = __shfl_down_sync(WARP, from_here, step);
        from_here += lane_id() + step < 32 ? higher : 0;
    }
    u32 left = rank - (from_here - own), bin = 7;
    UNROLL for (int i = 7; i > 0; i--) {
        if (bin == i && left > counts[i]) left -= counts[i], bin--;
    }
    const u32 owner = __popc(__ballot_sync(WARP, from_here >= rank)) - 1;
    rank = __shfl_sync(WARP, left, owner);
    return 8 * owner + __shfl_sync(WARP, bin, owner);
}

// The highest score in the warp, with the lowest code among equals.
DEVICE void keep_best(float& score, u32& code) {
    UNROLL for (int step = 16; step > 0; step /= 2) {
        const float other = __shfl_xor_sync(WARP, score, step);
        const u32 other_code = __shfl_xor_sync(WARP, code, step);
        if (other > score || (other == score && other_code < code)) score = other, code = other_code;
    }
}

KERNEL(1024) sample(ARGUMENTS Sample op) {
    __shared__ __align__(16) u32 histograms[8][256];
    __shared__ float best_scores[32];
    __shared__ u32 best_codes[32], faulty, total_mass;
    for (u32 i = threadIdx.x; i < (op.top_p < 1.0f ? 8 : 4) * 256; i += blockDim.x) histograms[i / 256][i % 256] = 0;
    if (threadIdx.x == 0) faulty = total_mass = 0;
    take_turn();
    __syncthreads();

    const u32 take = blockIdx.x;
    const Sampler sampler = op.samplers[take];
    const u32 forced = *op.forced[take], allowed = op.count - (op.has_stop && sampler.step < sampler.first_stop);
    const float scale = op.rows == 2 ? sampler.guidance : op.inverse_temperature;
    // Calls `body(code, sort key, guided logit)`, with four codes' loads in flight at a time.
    const auto each_code = [&](auto body) {
        ROLLED for (u32 first = threadIdx.x; first < op.count; first += 4 * blockDim.x) {
            float conditional[4], unconditional[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const u32 code = min(first + i * blockDim.x, op.count - 1);
                conditional[i] = op.logits[op.rows * take][code];
                unconditional[i] = op.rows == 2 ? op.logits[2 * take + 1][code] : 0.0f;
            }
            UNROLL for (int i = 0; i < 4; i++) {
                const float guided = unconditional[i] + (conditional[i] - unconditional[i]) * scale;
                body(first + i * blockDim.x, sort_key(op.ranks_guided ? guided : conditional[i]), guided);
            }
        }
    };

    // The key of the `rank`-th highest, where a code counts `weight(key, guided logit)` times.
    const auto select = [&](u32 first_histogram, u32 rank, auto weight) {
        u32 found = 0, known = 0;
        ROLLED for (int byte = 3; byte >= 0; byte--) {
            auto& histogram = histograms[first_histogram + byte];
            each_code([&](u32 code, u32 key, float guided) {
                if (code >= allowed || (key & known) != found) return;
                atomicAdd(&histogram[key >> 8 * byte & 255], weight(key, guided));
            });
            __syncthreads();
            found |= find_bin(histogram, rank) << 8 * byte;
            known |= 255u << 8 * byte;
        }
        return found;
    };
    // Gives every thread the block's best.
    const auto share_best = [&](float& score, u32& code) {
        keep_best(score, code);
        if (lane_id() == 0) best_scores[warp_id()] = score, best_codes[warp_id()] = code;
        __syncthreads();
        const u32 warp = min(lane_id(), blockDim.x / 32 - 1);
        score = best_scores[warp], code = best_codes[warp];
        keep_best(score, code);
    };

    u32 threshold = select(0, min(sampler.top_k, allowed), [](u32, float) { return 1u; });
    if (op.top_p < 1.0f) {
        float highest = minus_infinity();
        u32 unused = 0;
        each_code([&](u32 code, u32, float guided) { highest = code < allowed ? fmaxf(highest, guided) : highest; });
        share_best(highest, unused);
        const float unit = 0x80000000u / op.count;
        const auto mass = [&](u32 key, float guided) {
            return key < threshold ? 0 : u32(unit * fast_exp2(LOG2_E * (guided - highest)));
        };
        u32 own = 0;
        each_code([&](u32 code, u32 key, float guided) { own += code < allowed ? mass(key, guided) : 0; });
        atomicAdd(&total_mass, own);
        __syncthreads();
        threshold = select(4, min(u32(op.top_p * total_mass) + 1, total_mass), mass);
    }

    const u64 stream = mix(mix(sampler.seed[0] | u64(sampler.seed[1]) << 32) ^ (u64(sampler.step) << 32 | op.codebook));
    float best = minus_infinity();
    u32 drawn = NONE;
    each_code([&](u32 code, u32 key, float guided) {
        if (!(fabsf(guided) < -minus_infinity())) faulty = 1;
        if (code >= allowed || key < threshold) return;
        const float score = guided + gumbel(stream, code);
        if (score > best) best = score, drawn = code;
    });
    share_best(best, drawn);
    if (threadIdx.x > 0) return;

    const u32 code = forced == NONE ? drawn : forced;
    const bool running = sampler.stopped_at == NONE, stops = op.has_stop && code == op.count - 1;
    if (running && faulty && sampler.fault == NONE) op.samplers[take].fault = op.codebook;
    if (running && !faulty && stops) op.samplers[take].stopped_at = sampler.step;
    *op.codes[op.rows * take] = *op.codes[op.rows * (take + 1) - 1] = faulty || stops ? 0 : code;
}
