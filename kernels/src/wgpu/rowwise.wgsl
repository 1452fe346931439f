// The ops in which a thread makes one quad or one word of the output from the same place in the inputs.

#if kernel == "embed"
#include "weights.wgsl"
#elif kernel == "gelu"
// With Abramowitz and Stegun's 7.1.26 for the normal distribution's tail, which is within 1e-7.
fn activate(x: vec4<f32>) -> vec4<f32> {
    let z = min(abs(x) * 0.7071067811865476, vec4(9.0));
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = select(0.5 * series * exp(-z * z), vec4(0.0), z >= vec4(9.0));
    return x * select(1.0 - tail, tail, x < vec4(0.0));
}
#elif kernel == "elu"
fn activate(x: vec4<f32>) -> vec4<f32> {
    return select(exp(clamp(x, vec4(-80.0), vec4(0.0))) - 1.0, x, x > vec4(0.0));
}
#endif

fn run(group: vec3<u32>, thread: u32) {
    let row = (group.x * THREADS + thread) / p.width;
    let at = (group.x * THREADS + thread) % p.width;
    if row >= p.output_rows {
        return;
    }

    #if kernel in ["gelu", "elu"]
    let x = input(row, at);
    set_output(row, at, unless_broken(x, activate(x)));

    #elif kernel == "gate"
    set_output(row, at, silu(gate(row, at)) * up(row, at));

    #elif kernel == "blend"
    var sum = {{ "carried(row, at)" if "carried" in names else "vec4(0.0)" }};
    #for term in range(TERMS)
    sum = fma(vec4(weights(0, {{ term }})), term_{{ term }}(row, at), sum);
    #endfor
    set_output(row, at, sum);

    #elif kernel == "embed"
    var sum = {{ "carried(row, at)" if "carried" in names else "vec4(0.0)" }};
    #for name, format in formats
    // A large table is in parts, and only one has the entry. Before the part, this wraps around to a large number.
    let entry_{{ name }} = indices_{{ loop.index0 }}(row, 0) + p.first_row_{{ loop.index0 }};
    if entry_{{ name }} / 4 < p.{{ name }}_rows {
        let raw = fetch_{{ name }}(start_of_{{ name }}(entry_{{ name }} / 4), at / 8, at % 8);
        var rows = transpose(decode_{{ format.name }}(raw, at % 8)[0]);
        sum += rows[entry_{{ name }} % 4];
    }
    #endfor
    set_output(row, at, sum * p.scale);

    #elif kernel == "gather"
    let source = indices(row, 0) - p.first_row;
    if source < p.input_rows {
        set_output(row, at, input(source, at));
    }

    #elif kernel == "record"
    set_output(row, steps(row, 0) % (p.output_cols / p.width) * p.width + at, input(row, at));

    #elif kernel == "correlate"
    let i = at / p.side;
    let j = at % p.side;
    if j <= i && row * RUN + i < p.input_cols {
        var sum = 0.0;
        for (var line = 0u; line < p.input_rows; line++) {
            sum = fma(input(line, row * RUN + i), input(line, row * RUN + j), sum);
        }
        let place = i * (i + 1) / 2 + j;
        set_output(row, place, output(row, place) + sum);
    }

    #elif kernel == "increment"
    set_output(row, at, output(row, at) + 1);
    #endif
}
