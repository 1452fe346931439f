// The end of normalize.wgsl for gemm_int8.wgsl: the row is rotated in groups of GROUP columns, as m3-quant does it, and
// written as 8-bit codes with one scale. A thread takes a quad at a time.

var<workgroup> turned: array<vec4<f32>, THREADS>;

// Every thread must call it.
fn rotated(row: u32, quad: u32, thread: u32) -> vec4<f32> {
    let quads = p.input_cols / 4;
    let x = select(vec4(0.0), normalized(row, min(quad, quads - 1)), quad < quads);
    var y = (x + x.yxwz) + (x.zwxy - x.wzyx);
    #for stride in [1, 4, 16] if 4 * stride < GROUP
    turned[thread] = y;
    workgroupBarrier();
    y = (y + turned[thread ^ {{ stride }}]) + (turned[thread ^ {{ 2 * stride }}] - turned[thread ^ {{ 3 * stride }}]);
    workgroupBarrier();
    #endfor
    return y;
}

// The row is rotated twice, first for its peak. That is cheaper than keeping it.
fn quantize(row: u32, thread: u32) {
    // The largest magnitude, and then 1 if a value is not finite, which max may drop.
    var found = vec4(0.0);
    for (var first = 0u; first < p.input_cols / 4; first += THREADS) {
        let y = abs(rotated(row, first + thread, thread));
        found = max(found, vec4(max(max(y.x, y.y), max(y.z, y.w)), select(1.0, 0.0, all(is_finite(y))), 0.0, 0.0));
    }
    found = workgroup_max(found, thread);
    let step = found.x * (1.0 / 127.0);
    if thread == 0 {
        set_row_scale(row, 0, bitcast<f32>(select(bitcast<u32>(step * p.rotation_gain), p.nan, found.y > 0.0)));
    }
    let factor = select(0.0, 1.0 / step, step > 1e-30);
    for (var first = 0u; first < p.input_cols / 4; first += THREADS) {
        let y = clamp(rotated(row, first + thread, thread) * factor, vec4(-127.0), vec4(127.0));
        let codes = (bitcast<vec4<u32>>(vec4<i32>(round(y))) & vec4(255u)) << vec4(0u, 8, 16, 24);
        if first + thread < p.input_cols / 4 {
            set_output(row, first + thread, codes.x | codes.y | codes.z | codes.w);
        }
    }
}
