// A workgroup normalises one row, if it has a gain. With `row_scale` it writes the row as halves for gemm.wgsl, divided
// by the power of two that brings its largest value into the top of their range.

#include "reduce.wgsl"
#if GROUP
#include "quantize.wgsl"
#endif

var<private> mean: f32;
var<private> inverse: f32;

fn centred(row: u32, quad: u32) -> vec4<f32> {
    return select(vec4(0.0), input(row, quad) - mean, 4 * quad + vec4(0u, 1, 2, 3) < vec4(p.input_cols));
}

fn normalized(row: u32, quad: u32) -> vec4<f32> {
    #if "gain" in names
    return centred(row, quad) * inverse * gain(0, quad){{ " + shift(0, quad)" if "shift" in names else "" }};
    #else
    return input(row, quad);
    #endif
}

fn run(group: vec3<u32>, thread: u32) {
    let row = group.x;
    let quads = (p.input_cols + 3) / 4;

    #if "shift" in names
    var sums = vec4(0.0);
    for (var quad = thread; quad < quads; quad += THREADS) {
        sums += input(row, quad);
    }
    mean = sum_of(workgroup_sum(sums, thread)) / f32(p.input_cols);
    #endif

    #if "gain" in names
    var squares = vec4(0.0);
    for (var quad = thread; quad < quads; quad += THREADS) {
        let x = centred(row, quad);
        squares = fma(x, x, squares);
    }
    inverse = inverse_deviation(sum_of(workgroup_sum(squares, thread)), p.input_cols, p.eps);
    #endif

    #if GROUP
    quantize(row, thread);
    #elif "row_scale" in names
    var largest = vec4(0.0);
    for (var quad = thread; quad < quads; quad += THREADS) {
        largest = max(largest, abs(normalized(row, quad)));
    }
    // Whatever max made of a NaN, the NaN itself goes on through pack_halves.
    let scales = scales_for_halves(workgroup_max(largest, thread));
    if thread == 0 {
        set_row_scale(row, 0, scales.y);
    }
    for (var octet = thread; octet < quads / 2; octet += THREADS) {
        let left = pack_halves(scales.x * normalized(row, 2 * octet));
        set_output(row, octet, vec4(left, pack_halves(scales.x * normalized(row, 2 * octet + 1))));
    }
    #else
    for (var quad = thread; quad < quads; quad += THREADS) {
        set_output(row, quad, normalized(row, quad));
    }
    #endif
}
