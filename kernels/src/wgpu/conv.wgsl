// A convolution as an implicit GEMM, in f32. A workgroup takes ROWS rows and 8 * QUADS quads of outputs. For every 16
// input channels it puts the rows that it needs into workgroup memory, past the Snake, and all taps read them there.
// A thread takes every 16th row and every eighth quad.

#set rows, quads = range(ROWS // 16), range(QUADS)
var<workgroup> window: array<vec4<f32>, 4 * (ROWS + MOST_REACH)>;

#if "alpha" in names
// A driver's sin is accurate only near zero. sin² has the period pi, so whole turns of that are taken out first.
fn snake(x: vec4<f32>, alphas: vec4<f32>) -> vec4<f32> {
    let turns = alphas * x * 0.3183098861837907;
    let angle = (turns - round(turns)) * 3.141592653589793;
    let square = angle * angle;
    var series = vec4(1.0 / 6227020800.0);
    #for factorial in [-39916800, 362880, -5040, 120, -6, 1]
    series = fma(series, square, vec4(1.0 / {{ factorial }}.0));
    #endfor
    return fma(series * series, square / (alphas + 1e-9), x);
}
#endif

fn activated(row: u32, quad: u32) -> vec4<f32> {
    // A row before the first wraps around to a large number.
    if row >= p.input_rows || 4 * quad >= p.input_cols {
        return vec4(0.0);
    }
    return {{ "snake(input(row, quad), alpha(0, quad))" if "alpha" in names else "input(row, quad)" }};
}

fn run(group: vec3<u32>, thread: u32) {
    let first_row = group.y * ROWS;
    let own_quad = group.x * 8 * QUADS + thread % 8;
    let input_quads = (p.input_cols + 3) / 4;
    #for quad in quads
    let quad_{{ quad }} = min(own_quad + {{ 8 * quad }}, (p.output_cols - 1) / 4);
    #for row in rows
    var sums_{{ row }}_{{ quad }} = vec4(0.0);
    #endfor
    #endfor

    for (var first = 0u; first < input_quads; first += 4) {
        for (var at = thread; at < 4 * (ROWS + (p.taps - 1) * p.dilation); at += THREADS) {
            window[at] = activated(p.origin + first_row + at / 4, first + at % 4);
        }
        workgroupBarrier();
        for (var tap = 0u; tap < p.taps; tap++) {
            for (var part = 0u; part < min(4, input_quads - first); part++) {
                let channel = 4 * (tap * input_quads + first + part);
                #for quad in quads
                let weights_{{ quad }} = mat4x4(
                    #for i in range(4)
                    taps(channel + {{ i }}, quad_{{ quad }}),
                    #endfor
                );
                #endfor
                #for row in rows
                let x_{{ row }} = window[4 * ({{ 16 * row }} + thread / 8 + tap * p.dilation) + part];
                #for quad in quads
                sums_{{ row }}_{{ quad }} = accumulate(sums_{{ row }}_{{ quad }}, weights_{{ quad }}, x_{{ row }});
                #endfor
                #endfor
            }
        }
        workgroupBarrier();
    }

    var all = array(
        #for row in rows
        #for quad in quads
        sums_{{ row }}_{{ quad }},
        #endfor
        #endfor
    );
    for (var i = 0u; i < ROWS / 16 * QUADS; i++) {
        let row = first_row + i / QUADS * 16 + thread / 8;
        let quad = own_quad + i % QUADS * 8;
        if row < p.output_rows && 4 * quad < p.output_cols {
            set_output(row, quad, all[i] + bias(0, quad){{ " + residual(row, quad)" if "residual" in names else "" }});
        }
    }
}
