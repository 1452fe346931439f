// The arguments of the attention kernels, and what they do to a new token's heads.
#pragma once
#include "output.cuh"

// Halves in the cache, and prepared queries, are divided by this. It is ops::CACHE_HEADROOM.
constexpr float CACHE_HEADROOM = 16.0f;
// Below any score, and finite, so that a softmax with no keys yet needs no special case.
constexpr float LOWEST = -3e38f;

struct Span {
    u32 shared_start, shared_len, own_start, own_len;

    DEVICE u32 past() const { return shared_len + own_len; }
    DEVICE u32 cell(u32 position) const {
        return position + (position < shared_len ? shared_start : own_start - shared_len);
    }
};

DEVICE void store_cached(float* at, float value) { *at = value; }
DEVICE void store_cached(u16* at, float value) { *at = to_half(value * (1.0f / CACHE_HEADROOM)); }

// A warp stores 32 values of a head, of which this lane has number `i`.
template <class T>
DEVICE void store_in_cell(T* cell, u32 dim, u32 i, float value) {
    store_cached(cell + i, value);
}

// A q8_0 cell is a head's codes, each plus 128, and then the f16 scale of each 32. It has room for at least four scales.
DEVICE void store_in_cell(u8* cell, u32 dim, u32 i, float value) {
    const u16 scale = to_half(lanes_peak(value) / 127);
    const float code = fminf(fmaxf(value / from_half(scale), -127.0f), 127.0f);
    cell[i] = __float_as_uint(code + (ROUNDER + 128));
    // The later scales too, so that none is left undefined.
    if (lane_id() >= i / 32 && lane_id() < max(dim / 32, 4)) ((u16*)(cell + dim))[lane_id()] = scale;
}

// A cached value, still to be multiplied by `Eight::SCALE`.
DEVICE float from_cached(float value) { return value; }
DEVICE float from_cached(u16 value) { return from_half(value); }

// Eight values of a key or a value, as they lie in the cache.
template <class T>
struct alignas(16) Eight {
    static constexpr float SCALE = sizeof(T) == 2 ? CACHE_HEADROOM : 1.0f;
    u32 words[2 * sizeof(T)];

    static DEVICE Eight of(const float* values) {
        Eight eight;
        UNROLL for (int i = 0; i < 2 * sizeof(T); i++) {
            if constexpr (sizeof(T) == 2) eight.words[i] = to_halves(values[2 * i] / SCALE, values[2 * i + 1] / SCALE);
            else eight.words[i] = __float_as_uint(values[i]);
        }
        return eight;
    }

    // Piece `piece` of one of a head's `cells`.
    static DEVICE Eight load(const T* cells, u32 cell, u32 piece, u32 dim, u32) {
        return ((const Eight*)cells)[cell * (dim / 8) + piece];
    }

    DEVICE float operator[](int i) const {
        if constexpr (sizeof(T) == 2) return half_of(words[i / 2], i % 2);
        else return __uint_as_float(words[i]);
    }
};

template <>
struct Eight<u8> {
    static constexpr float SCALE = 1.0f;
    uint2 codes;
    u16 scale;

    static DEVICE Eight load(const u8* cells, u32 cell, u32 piece, u32 dim, u32 cell_bytes) {
        const u32 at = cell * cell_bytes;
        return {*(const uint2*)(cells + (at + 8 * piece)), *(const u16*)(cells + (at + dim + piece / 4 * 2))};
    }

    // Spliced into 2^23, a code becomes a float with no conversion, which is slow.
    DEVICE float operator[](int i) const {
        const float spliced = __uint_as_float(__byte_perm(i < 4 ? codes.x : codes.y, 0x4b000000, 0x7440 + i % 4));
        return (spliced - (0x800000 + 128)) * from_half(scale);
    }
};

struct Attention {
    Rows<const float> qkv;
    Rows<const float> rope;
    const float* norms[2];  // of queries, of keys
    const Span* spans;
    u8* cache;  // [keys, values][cache_heads][cells][cell_bytes]
    Output output;
    u16* queries;   // [rows][heads][dim], prepared for flash attention
    float* shares;  // each split's part of the result
    u32* arrivals;  // of splits; zero between launches
    float eps[2];
    float scale;  // log2(e) / sqrt(dim)
    u32 heads, cache_heads, dim, rotary, cells, tokens, causal;
    u32 stores_tokens;  // whether `attend` also fills the cache
    u32 cell_bytes;

    // `head` counts the heads of keys, then those of values.
    template <class T>
    DEVICE T* cached(u32 head, u32 cell = 0) const {
        return (T*)(cache + (u64(head) * cells + cell) * cell_bytes);
    }

    // Where a head of a row of `qkv` goes once it is prepared: among `queries`, or in the cache.
    template <class T>
    DEVICE T* prepared(u32 row, u32 head) const {
        if (head < heads) return (T*)queries + (u64(row) * heads + head) * dim;
        const Span span = spans[row / tokens];
        return cached<T>(head - heads, span.cell(span.past() + row % tokens));
    }

    // A warp normalises and rotates one head of a row of `qkv`, and calls `emit(index, value)` for each value.
    template <class Emit>
    DEVICE void prepare_head(u32 row, u32 head, u32 position, Emit emit) const {
        const float* raw = qkv[row] + head * dim;
        const bool is_key = head >= heads, is_value = head >= heads + cache_heads;
        const float* norm = is_value ? nullptr : norms[is_key];
        float gain = 1.0f;
        if (norm) {
            float squares = 0.0f;
            _Pragma("unroll 4") for (u32 i = lane_id(); i < dim; i += 32) squares = fmaf(raw[i], raw[i], squares);
            gain = norm_gain(lanes_sum(squares) / dim, eps[is_key]);
        }
        const auto normalised = [&](u32 i) { return norm ? raw[i] * gain * norm[i] : raw[i]; };
        const u32 half = is_value ? 0 : rotary / 2;
        // Loads first: `emit` stores, and the compiler would not move a load above it.
        float values[8];
        UNROLL for (int step = 0; step < 8; step++) {
            const u32 i = 32 * step + lane_id();
            if (32 * step >= dim) break;
            values[step] = normalised(i);
            if (i < 2 * half) {
                const u32 angle = i < half ? i : i - half;
                const float other = i < half ? -normalised(i + half) : normalised(angle);
                values[step] = fmaf(values[step], rope[position][angle], other * rope[position][half + angle]);
            }
        }
        UNROLL for (int step = 0; step < 8; step++) {
            if (32 * step >= dim) break;
            emit(32 * step + lane_id(), values[step]);
        }
    }
};
