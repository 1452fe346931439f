// What every shader starts with: its constants, its parameters, a function to read or write each operand, and the entry
// point, which calls the shader's own `run`.
//
// Operands that lie in one buffer share one binding, as wgpu refuses a buffer that is bound both ways. A binding is an
// array of 16-byte vectors if all its operands allow that, and of words if not.

#if HALVES
enable f16;
#endif
#if SIDE
enable wgpu_cooperative_matrix;
// A whole subgroup takes the same branch, which naga cannot see.
diagnostic(off, derivative_uniformity);
#endif

#for name, value in constants
const {{ name }} = {{ value }}u;
#endfor

struct Parameters {
#for name, type in parameters
    {{ name }}: {{ type }},
#endfor
}

@group(0) @binding(0) var<uniform> p: Parameters;

#for binding in bindings
@group(0) @binding({{ loop.index }}) var<storage, {{ "read_write" if binding.written else "read" }}>
    buffer_{{ loop.index0 }}: array<{{ "vec4<u32>" if binding.vectors else "u32" }}>;
#endfor

#for operand in operands
#set name, buffer = operand.name, "buffer_" ~ operand.binding
#set start = "p." ~ name ~ "_start + row * p." ~ name ~ "_stride"

#if operand.element in ["f32", "u32"]
fn {{ name }}(row: u32, col: u32) -> {{ operand.element }} {
    return bitcast<{{ operand.element }}>({{ buffer }}[{{ start }} + col]);
}
#if operand.written
fn set_{{ name }}(row: u32, col: u32, value: {{ operand.element }}) {
    {{ buffer }}[{{ start }} + col] = bitcast<u32>(value);
}
#endif

#elif bindings[operand.binding].vectors
fn {{ name }}(row: u32, quad: u32) -> {{ operand.element }} {
    return bitcast<{{ operand.element }}>({{ buffer }}[{{ start }} + quad]);
}
#if operand.written
fn set_{{ name }}(row: u32, quad: u32, value: {{ operand.element }}) {
    {{ buffer }}[{{ start }} + quad] = bitcast<vec4<u32>>(value);
}
#endif

#else
// The last quad of a row may be short. What it lacks reads as zero.
fn {{ name }}(row: u32, quad: u32) -> vec4<f32> {
    let cols = 4 * quad + vec4(0u, 1, 2, 3);
    let at = {{ start }} + min(cols, vec4(p.{{ name }}_cols - 1));
    let words = vec4({{ buffer }}[at.x], {{ buffer }}[at.y], {{ buffer }}[at.z], {{ buffer }}[at.w]);
    return bitcast<vec4<f32>>(select(vec4(0u), words, cols < vec4(p.{{ name }}_cols)));
}
#if operand.written
fn set_{{ name }}(row: u32, quad: u32, value: vec4<f32>) {
    #for i in range(4)
    if 4 * quad + {{ i }} < p.{{ name }}_cols {
        {{ buffer }}[{{ start }} + 4 * quad + {{ i }}] = bitcast<u32>(value[{{ i }}]);
    }
    #endfor
}
#endif
#endif
#endfor

#if SIDE
var<private> subgroup: u32;
var<private> subgroups: u32;
#endif

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    #if SIDE
    @builtin(subgroup_id) own: u32,
    @builtin(subgroup_size) size: u32,
    #endif
) {
    #if SIDE
    // AMD's compiler knows their size, though not their number.
    subgroups = THREADS / size;
    subgroup = {{ "subgroups - 1 - own" if MIRRORED else "own" }};
    #endif
    run(group, {{ "THREADS - 1 - thread" if MIRRORED else "thread" }});
}

// Under fast math a comparison may assume that there is no NaN, so this looks at the exponent's bits. The mask
// comes from a parameter, or the compiler would know the test for what it is.
fn is_finite(x: vec4<f32>) -> vec4<bool> {
    let mask = vec4(p.nan & 0x7f800000u);
    return (bitcast<vec4<u32>>(x) & mask) != mask;
}

// `value`, or NaN where `source` is not finite. WGSL has no NaN constant, so it comes as a parameter.
fn unless_broken(source: vec4<f32>, value: vec4<f32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(select(vec4(p.nan), bitcast<vec4<u32>>(value), is_finite(source)));
}

// Drivers differ in what exp gives beyond f32's range.
fn silu(x: vec4<f32>) -> vec4<f32> {
    return x / (1.0 + exp(min(-x, vec4(80.0))));
}

// A sum of squares that has overflowed must not pass for a scale of zero.
fn inverse_deviation(squares: f32, count: u32, eps: f32) -> f32 {
    return unless_broken(vec4(squares), vec4(inverseSqrt(squares / f32(count) + eps))).x;
}

fn sum_of(x: vec4<f32>) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}

// `sums + weights * x`, in one order. A driver may still regroup it, which the self-test would show.
fn accumulate(sums: vec4<f32>, weights: mat4x4<f32>, x: vec4<f32>) -> vec4<f32> {
    return fma(weights[3], x.wwww, fma(weights[2], x.zzzz, fma(weights[1], x.yyyy, fma(weights[0], x.xxxx, sums))));
}

// The low halves of four words, and their high halves.
fn unpack_pairs(words: vec4<u32>) -> mat2x4<f32> {
    return transpose(mat4x2(
        unpack2x16float(words.x), unpack2x16float(words.y), unpack2x16float(words.z), unpack2x16float(words.w),
    ));
}

fn unpack_halves(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

// The power of two that brings a row's `largest` magnitudes into the top of the halves' range, and its inverse. The
// lower limit keeps that of a row of zeros finite, even times a norm's factor.
fn scales_for_halves(largest: vec4<f32>) -> vec2<f32> {
    let exponents = bitcast<vec4<u32>>(largest) >> vec4(23u);
    let exponent = clamp(max(max(exponents.x, exponents.y), max(exponents.z, exponents.w)), 64, 254) - 14;
    return bitcast<vec2<f32>>(vec2(254 - exponent, exponent) << vec2(23u));
}

// Rounds to the nearest half, and gives NaN beyond their range. Drivers differ in both, so it is done on the bits.
fn pack_halves(x: vec4<f32>) -> vec2<u32> {
    let bits = bitcast<vec4<u32>>(x);
    let nearest = bitcast<vec4<f32>>((bits + 0xfffu + ((bits >> vec4(13u)) & vec4(1u))) & vec4(0xffffe000u));
    let nan = select(vec4(0u), vec4(0x7e00u), (bits & vec4(0x7fffffffu)) >= vec4(0x477ff000u));
    return vec2(pack2x16float(nearest.xy), pack2x16float(nearest.zw)) | nan.xz | (nan.yw << vec2(16u));
}
