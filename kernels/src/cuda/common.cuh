// What every kernel shares: views, halves, warp reductions, asynchronous copies and the tensor-core product.
//
// No NVIDIA header is used, so NVRTC alone builds this. Files are compiled with --fmad=false: a product is fused only
// where fmaf says so, and so every instance of a template rounds alike.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
// Each kernel takes one struct, mirrored by its launcher. This lets it be indexed without a local copy.
#define ARGUMENTS const __grid_constant__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr u32 WARP = 0xffffffff;
// Adding this to a small float leaves the nearest integer in the sum's low bits.
constexpr float ROUNDER = 12582912.0f;
constexpr float LOG2_E = 1.44269504f;
// A multiprocessor has 64 kB of shared memory there, so two blocks fit only with 32 kB each. Copies are not
// asynchronous, so a stage less loses little.
#define IS_TURING (__CUDA_ARCH__ < 800)

// Rows of a buffer; null where an op has none. The stride has 64 bits, so offsets do too.
template <class T>
struct Rows {
    T* data;
    u64 stride;

    DEVICE T* operator[](u64 row) const { return data + row * stride; }
};

DEVICE u32 lane_id() { return threadIdx.x % 32; }
DEVICE u32 warp_id() { return threadIdx.x / 32; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// Programmatic dependent launch. A kernel lets the next one start at once; that one may fetch weights, but must wait
// before it writes anything or reads what a kernel wrote. Every kernel that can be launched early waits, so each also
// comes after all those before its predecessor.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void take_turn() {
    release_next_kernel();
    await_previous_kernel();
}

DEVICE u16 to_half(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

DEVICE float from_half(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE u32 to_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return to_half(low) | u32(to_half(high)) << 16;
#endif
}

// Half `index` of a pair.
DEVICE float half_of(u32 pair, int index) {
    u16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
    return from_half(index ? high : low);
}

// Half `index` of a pair, twice. The assembler folds these moves into an operand, which it does not do with a prmt.
DEVICE u32 both_halves(u32 pair, int index) {
    u16 low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(index ? high : low));
    return pair;
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float silu(float x) { return __fdividef(x, 1.0f + fast_exp2(-LOG2_E * x)); }

// Reductions over each aligned group of `LANES` lanes. Every lane gets the same bits.
template <int LANES = 32>
DEVICE float lanes_sum(float value) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(WARP, value, step);
    return value;
}

template <int LANES = 32>
DEVICE float lanes_max(float value) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(WARP, value, step));
    return value;
}

// Compared as bits, NaN is the largest magnitude, where fmaxf would drop it.
DEVICE float larger_magnitude(float magnitude, float value) {
    return __uint_as_float(max(__float_as_uint(magnitude), __float_as_uint(value) & 0x7fffffff));
}

DEVICE float lanes_peak(float value) {
    value = larger_magnitude(0.0f, value);
    UNROLL for (int step = 16; step > 0; step /= 2) value = larger_magnitude(value, __shfl_xor_sync(WARP, value, step));
    return value;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts a copy of 16 bytes to shared memory; of zeros unless `valid`. Before sm_80 it is a plain copy.
DEVICE void copy_async(void* target, const void* source, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
                 "r"(valid ? 16 : 0)
                 : "memory");
#else
    *(uint4*)target = valid ? *(const uint4*)source : uint4{0, 0, 0, 0};
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until the whole block's copies have landed, but for the last `PENDING` groups.
template <int PENDING>
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
    __syncthreads();
}

// c[16 x 8] += a[16 x 16] b[16 x 8], with f16 operands and f32 sums. Lane 4g + t holds
//   a: row g, then g + 8, at columns 2t and 2t + 1; then the same 8 columns on
//   b: column g at rows 2t and 2t + 1; then the same 8 rows on
//   c: row g at columns 2t and 2t + 1; then row g + 8
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int half = 0; half < 2; half++) {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                     : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

// The same with exact sums, and with two signed bytes wherever that has a half.
DEVICE void mma(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int i = 0; i < 4; i++) {
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                     : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
                     : "r"(a[i]), "r"(i / 2 ? b1 : b0));
    }
#endif
}

// Loads 1, 2 or 4 words of weights, without displacing activations from L1. Not through ld.global.nc, here or anywhere:
// the assembler moves such loads across await_previous_kernel, in either direction.
template <int WORDS>
DEVICE void load_weights(u32* words, const u8* address) {
    if constexpr (WORDS == 4) {
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(address));
    } else if constexpr (WORDS == 2) {
        asm volatile("ld.global.L1::no_allocate.v2.u32 {%0,%1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(address));
    } else {
        asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(words[0]) : "l"(address));
    }
}
