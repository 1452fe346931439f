// What follows the sums of a Linear: bias, activation and residual.

// `up` counts only if the product is gated.
#for product in range(PRODUCTS)
fn finish_{{ product }}(row: u32, quad: u32, sums: vec4<f32>, up: vec4<f32>) {
    if row >= p.rows || 4 * quad >= p.output_{{ product }}_cols {
        return;
    }
    var value = sums;
    #if "bias_" ~ product in names
    value += bias_{{ product }}(0, quad);
    #endif
    #if SILU
    value = silu(value);
    #endif
    #if GATED
    value *= up{{ " + bias_1(0, quad)" if "bias_1" in names else "" }};
    #endif
    #if "residual_" ~ product in names
    value += residual_{{ product }}((p.first_residual + row) % p.residual_rows, quad);
    #endif
    set_output_{{ product }}(row, quad, value);
}
#endfor
