// Reads the one layout that serves every kernel; weights.rs writes and describes it.
//
// A tile is 16 rows by 64 columns. Lane 4g + t owns columns 16t to 16t + 15 of rows g and g + 8, which is an mma
// operand as it stands: the order of columns within a product is free, as long as the activations follow it.
#pragma once
#include "common.cuh"

// In the order of DType::GGML.
enum Type : u32 { F32, F16, BF16, Q8_0, Q6_K, Q5_K, Q5_0, Q4_K, Q4_0 };
constexpr int TYPE_BITS[] = {32, 16, 16, 8, 6, 5, 5, 4, 4};

struct Weights {
    const u8* data;
    const float* row_scales;  // of q8_r
    u64 band_bytes;
    Type type;
    u32 tiles;  // in a band

    DEVICE const u8* band(u32 index) const { return data + index * band_bytes; }
};

DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// (bits & mask) | base, as the one instruction that the compiler does not find by itself.
DEVICE u32 splice(u32 bits, u32 mask, u32 base) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(base));
    return bits;
}

// The half 1024 has a last place of 1, so an integer spliced into it becomes a half with no conversion.
constexpr u32 BOTH = 0x10001, HALF_1024 = 0x6400 * BOTH, HALF_1 = 0x3c00 * BOTH, HALF_SIGN = 0x8000 * BOTH;

// Takes 1024 and `offset` away again.
DEVICE u32 unbias(u32 spliced, u32 offset) { return fma_halves(spliced, HALF_1, (0xe400 + offset) * BOTH); }

// The same for integers spliced in four bits higher: a sixteenth, less 64 and `offset`.
DEVICE u32 unbias_high(u32 spliced, u32 offset) {
    return fma_halves(spliced, 0x2c00 * BOTH, (0xd400 + 16 * offset) * BOTH);
}

// One lane's share of a tile.
template <Type TYPE>
struct Tile {
    static constexpr int BITS = TYPE_BITS[TYPE];
    static constexpr bool QUANTIZED = BITS <= 8, HAS_MIN = TYPE == Q4_K || TYPE == Q5_K;
    static constexpr int WORDS = BITS < 8 ? 4 : BITS, HIGH_WORDS = BITS - WORDS;
    static constexpr int HEADER_WORDS = HAS_MIN ? 2 : TYPE == Q6_K;
    static constexpr int BYTES = 128 * BITS + (QUANTIZED ? 64 : 0);
    // How many make 64 bytes or more a lane. A band is a whole number of these.
    static constexpr int CHUNK = BITS < 8 ? 4 : BITS == 8 ? 2 : 1;

    // A K-quant's scales of scales, which four tiles share: d for both rows, then dmin.
    struct Header {
        u32 words[2] = {};

        DEVICE void load(const u8* band, u32 tiles, u32 tile, u32 lane) {
            if constexpr (HEADER_WORDS > 0) {
                const u32 offset = tiles * BYTES + (tile / 4 * 8 + lane / 4) * 4 * HEADER_WORDS;
                load_weights<HEADER_WORDS>(words, band + offset);
            }
        }
    };

    u32 words[WORDS], high[2], scales;

    DEVICE void load(const u8* tile, u32 lane) {
        UNROLL for (int plane = 0; plane < WORDS / 4; plane++) {
            load_weights<4>(words + 4 * plane, tile + 512 * plane + 16 * lane);
        }
        if constexpr (HIGH_WORDS > 0) load_weights<HIGH_WORDS>(high, tile + 512 + 4 * HIGH_WORDS * lane);
        if constexpr (QUANTIZED) load_weights<1>(&scales, tile + 128 * BITS + lane / 2 * 4);
    }

    // Columns 2 pair and 2 pair + 1 of one of the lane's two rows, as halves: weights, or a block's exact integers.
    DEVICE u32 codes(int row, int pair) const {
        const u32 offset = HAS_MIN ? 0 : 1 << (BITS - 1) % 8;
        if constexpr (BITS == 16) {
            return words[8 * row + pair];
        } else if constexpr (BITS == 8) {
            return unbias(__byte_perm(words[4 * row + pair / 2], 0x64, pair % 2 ? 0x4342 : 0x4140), offset);
        } else {
            const int place = pair % 2 * 4;  // odd pairs are read where they lie, which saves a shift
            u32 bits = splice(words[2 * row + pair / 4] >> (pair & 2) * 4, 15 * BOTH << place, HALF_1024);
            if constexpr (HIGH_WORDS > 0) {
                const int at = (8 * row + pair) * HIGH_WORDS, shift = at % 16 - (4 + place);
                const u32 moved = shift >= 0 ? high[at / 16] >> (shift & 31) : high[at / 16] << (-shift & 31);
                bits = splice(moved, ((1 << HIGH_WORDS) - 1) * BOTH << (4 + place), bits);
            }
            return place ? unbias_high(bits, offset) : unbias(bits, offset);
        }
    }

    // A K-quant's integer scales for both rows, as halves: from the even bytes of `scales`, or the odd ones.
    DEVICE u32 small_scales(u32 odd) const {
        return unbias(splice(scales >> 8 * odd, 255 * BOTH, HALF_1024), HAS_MIN ? 0 : 128);
    }

    // The `a` operands of the four products that cover the tile.
    DEVICE void decode(const Header& header, u32 lane, u32 (&operands)[4][4]) const {
        u32 scale = 0, minimum = 0;
        if constexpr (QUANTIZED) scale = scales;
        if constexpr (HEADER_WORDS > 0) scale = multiply_halves(small_scales(HAS_MIN ? 0 : lane % 2), header.words[0]);
        if constexpr (HAS_MIN) minimum = multiply_halves(small_scales(1), header.words[1] ^ HALF_SIGN);
        UNROLL for (int row = 0; row < 2; row++) {
            const u32 pick = row ? 0x3232 : 0x1010;
            const u32 times = __byte_perm(scale, 0, pick), plus = __byte_perm(minimum, 0, pick);
            UNROLL for (int pair = 0; pair < 8; pair++) {
                const u32 value = codes(row, pair);
                operands[pair / 2][pair % 2 * 2 + row] =
                    HAS_MIN ? fma_halves(value, times, plus) : QUANTIZED ? multiply_halves(value, times) : value;
            }
        }
    }

    // The lane's two rows, as exactly the values that ggml decodes.
    DEVICE void decode(const Header& header, u32 lane, float (&values)[2][16]) const {
        UNROLL for (int row = 0; row < 2; row++) {
            float scale = 1.0f, minimum = 0.0f;
            if constexpr (QUANTIZED) scale = half_of(scales, row);
            if constexpr (HEADER_WORDS > 0) {
                scale = half_of(small_scales(HAS_MIN ? 0 : lane % 2), row) * half_of(header.words[0], row);
            }
            if constexpr (HAS_MIN) minimum = half_of(small_scales(1), row) * half_of(header.words[1], row);
            UNROLL for (int i = 0; i < 16; i++) {
                float& value = values[row][i];
                if constexpr (TYPE == F32) value = __uint_as_float(words[16 * row + i]);
                else if constexpr (TYPE == BF16) value = __uint_as_float(codes(row, i / 2) >> i % 2 * 16 << 16);
                else if constexpr (TYPE == F16) value = half_of(codes(row, i / 2), i % 2);
                else value = fmaf(half_of(codes(row, i / 2), i % 2), scale, -minimum);
            }
        }
    }
};

// Calls `body` with an empty tile of the given type. The fast precision stores every float matrix as f16.
template <class Body>
DEVICE void with_fast_type(Type type, Body body) {
    if (type == Q4_0) body(Tile<Q4_0>());
    else if (type == Q8_0) body(Tile<Q8_0>());
    else if (type == Q4_K) body(Tile<Q4_K>());
    else if (type == Q5_0) body(Tile<Q5_0>());
    else if (type == Q5_K) body(Tile<Q5_K>());
    else if (type == Q6_K) body(Tile<Q6_K>());
    else body(Tile<F16>());
}

// A lane's share of a tile of any type, in f32.
DEVICE void read_exact(const Weights& weights, u32 band, u32 index, u32 lane, float (&values)[2][16]) {
    const auto read = [&](auto tile) {
        typename decltype(tile)::Header header;
        header.load(weights.band(band), weights.tiles, index, lane);
        tile.load(weights.band(band) + index * tile.BYTES, lane);
        tile.decode(header, lane, values);
    };
    if (weights.type == F32) read(Tile<F32>());
    else if (weights.type == BF16) read(Tile<BF16>());
    else with_fast_type(weights.type, read);
}
