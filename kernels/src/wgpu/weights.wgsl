// Reads the layout that weights.rs describes. The unit is a patch of a strip: an octet in the GEMV, so that it reads whole
// words, and elsewhere a quad. Fetching it and decoding it are apart, so that a kernel can work on one patch while the
// next is on its way. A patch is found by its `run` of 32 columns, and by its place `at` in that.

#set quads = 2 if kernel == "gemv" else 1
// Each column is a vector of the four rows.
alias Patch = array<mat4x4<f32>, {{ quads }}>;

fn bytes_of(word: u32) -> vec4<f32> {
    return vec4<f32>((vec4(word) >> vec4(0u, 8, 16, 24)) & vec4(255u));
}

#for format in formats | map("last") | unique(attribute="name")
#set bits = format.bits
#set planes = (format.planes * quads + 1) // 2
struct Raw_{{ format.name }} {
    #for plane in range(planes)
    plane_{{ plane }}: vec4<u32>,
    #endfor
    high_bits: vec2<u32>,
    scales: vec2<u32>,
    header: vec4<u32>,
}

fn decode_{{ format.name }}(raw: Raw_{{ format.name }}, at: u32) -> Patch {
    // The pairs of columns in the octet that come before the patch.
    let before = at % {{ 2 // quads }} * 2;
    #if format.scales == "block"
    let scale = unpack_halves(raw.scales);
    #elif format.scales == "halves"
    let small = select(raw.scales.x, raw.scales.y, at * {{ quads }} >= 4);
    let scale = unpack_halves(raw.header.xy) * (bytes_of(small) - 128.0);
    #elif format.scales == "scale_and_min"
    let scale = unpack_halves(raw.header.xy) * bytes_of(raw.scales.x);
    let least = -unpack_halves(raw.header.zw) * bytes_of(raw.scales.y);
    #endif

    #for pair in range(2 * quads)
    #if format.scales
    // With the code in its mantissa from bit `place` up, a half is `base` + code. That takes no conversion of an integer. A
    // low place saves shifts, but only a scale as short as a block's gives exact products with so large a base.
    #set width = 8 if bits == 8 else 4
    #set place = pair * width % 8 if format.scales == "block" else 10 - bits
    #set base, shift = 2 ** (10 - place), place - pair * width % 16
    let low_{{ pair }} = (raw.plane_{{ pair * width // 16 }} >> vec4(before * {{ width % 8 }}))
        {{ "<<" if shift > 0 else ">>" }} vec4({{ shift | abs }}u);
    let codes_{{ pair }} = unpack_pairs(
        (low_{{ pair }} & vec4({{ (2 ** width - 1) * 2 ** place }}u * 0x10001))
        #for bit in range(format.high_bits)
        | (((vec4(raw.high_bits[{{ bit }}] >> before) >> vec4(0u, 4, 8, 12)) << vec4({{ place + 4 + bit - pair }}u))
            & vec4(0x10001u << {{ place + 4 + bit }}))
        #endfor
        | vec4(({{ 25 - place }}u << 10) * 0x10001)
    );
    #if format.scales == "scale_and_min"
    let offset_{{ pair }} = fma(vec4(-{{ base }}.0), scale, least);
    #else
    let offset_{{ pair }} = -{{ base + 2 ** (bits - 1) }}.0 * scale;
    #endif
    let pair_{{ pair }} =
        mat2x4(fma(codes_{{ pair }}[0], scale, offset_{{ pair }}), fma(codes_{{ pair }}[1], scale, offset_{{ pair }}));
    #elif format.name == "f16"
    let pair_{{ pair }} = unpack_pairs(raw.plane_{{ pair }});
    #elif format.name == "bf16"
    let pair_{{ pair }} = mat2x4(
        bitcast<vec4<f32>>(raw.plane_{{ pair }} << vec4(16u)),
        bitcast<vec4<f32>>(raw.plane_{{ pair }} & vec4(0xffff0000u)),
    );
    #else
    let pair_{{ pair }} =
        mat2x4(bitcast<vec4<f32>>(raw.plane_{{ 2 * pair }}), bitcast<vec4<f32>>(raw.plane_{{ 2 * pair + 1 }}));
    #endif
    #endfor
    return Patch(
        #for pair in range(0, 2 * quads, 2)
        mat4x4(pair_{{ pair }}[0], pair_{{ pair }}[1], pair_{{ pair + 1 }}[0], pair_{{ pair + 1 }}[1]),
        #endfor
    );
}
#endfor

#for name, format in formats
#set planes = (format.planes * quads + 1) // 2
#set buffer = "buffer_" ~ (operands | selectattr("name", "eq", name) | first).binding
// The vector at which a strip starts. Past the edge the last strip repeats, and a kernel drops its results.
fn start_of_{{ name }}(strip: u32) -> u32 {
    return p.{{ name }}_start + min(strip, p.{{ name }}_rows - 1) * p.{{ name }}_stride;
}

fn pair_of_{{ name }}(start: u32, pair: u32) -> vec2<u32> {
    return vec2({{ buffer }}[start + pair / 2][pair % 2 * 2], {{ buffer }}[start + pair / 2][pair % 2 * 2 + 1]);
}

fn fetch_{{ name }}(start: u32, run: u32, at: u32) -> Raw_{{ format.name }} {
    let octet = at / {{ 2 // quads }};
    let first_plane = at % 2 * {{ format.planes - planes }};
    var raw: Raw_{{ format.name }};
    #for plane in range(planes)
    raw.plane_{{ plane }} = {{ buffer }}[start + ((first_plane + {{ plane }}) * p.octets + 4 * run + octet)];
    #endfor
    #for bit in range(format.high_bits)
    raw.high_bits[{{ bit }}] = {{ buffer }}[start + {{ 4 * format.planes + bit }} * (p.octets / 4) + run][octet];
    #endfor
    // In pairs of words.
    let scales = {{ 4 * format.planes + format.high_bits }} * (p.octets / 2);
    let headers = scales + p.octets / 4;
    #if format.scales
    raw.scales = pair_of_{{ name }}(start, scales + run);
    #endif
    #if format.scales == "scale_and_min"
    raw.header = {{ buffer }}[start + headers / 2 + run / 8];
    #elif format.scales == "halves"
    raw.header = vec4(pair_of_{{ name }}(start, headers + run / 8), 0, 0);
    #endif
    return raw;
}
#endfor
