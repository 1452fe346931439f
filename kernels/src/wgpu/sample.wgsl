// A workgroup draws one take's code. It finds the candidates' threshold a byte at a time, from histograms of the
// logits' bits. All its atomics are on integers, so their order does not matter.

#include "random.wgsl"

const NONE = 0xffffffffu;
// The columns of a Sampler.
const SEED = 0u;
const STEP = 2u;
const FIRST_STOP = 3u;
const TOP_K = 4u;
const GUIDANCE = 5u;
const STOPPED_AT = 6u;
const FAULT = 7u;

var<workgroup> histogram: array<atomic<u32>, 256>;
// The sums of 16 bins each. This and the next are atomic for the reason that reduce.wgsl gives.
var<workgroup> coarse: array<atomic<u32>, 16>;
// The threshold's bytes so far, and the weight that is still needed among the logits that have them.
var<workgroup> found: array<atomic<u32>, 2>;
var<workgroup> is_broken: atomic<u32>;
var<workgroup> highest: atomic<u32>;
var<workgroup> best: atomic<u32>;
// Of the complement, so that zero can stand for none.
var<workgroup> winner: atomic<u32>;
var<private> take: u32;
var<private> allowed: u32;
var<private> guidance: f32;

fn guided(code: u32) -> f32 {
    #if GUIDED
    let unconditional = logits(2 * take + 1, code);
    return fma(logits(2 * take, code) - unconditional, guidance, unconditional);
    #else
    return logits(take, code) * p.inverse_temperature;
    #endif
}

// An integer in the order of the floats, the same for both zeros.
fn key_of(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits | 0x80000000, ~bits, bits > 0x80000000);
}

fn float_of(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffff, key >= 0x80000000));
}

fn rank_of(code: u32) -> u32 {
    return key_of({{ "logits(2 * take, code)" if RANKS_CONDITIONAL else "guided(code)" }});
}

// The highest key at which the logits from there up have enough weight. By count, that is `wanted` of them. By mass,
// it is more than top-p of the probability of those from `least` up, in fixed point.
fn threshold(thread: u32, by_mass: bool, least: u32, wanted: u32) -> u32 {
    var state = vec2(0, wanted);
    for (var byte = 0u; byte < 4; byte++) {
        let shift = 24 - 8 * byte;
        atomicStore(&histogram[thread], 0);
        workgroupBarrier();
        let top = float_of(atomicLoad(&highest));
        for (var code = thread; code < allowed; code += THREADS) {
            let key = rank_of(code);
            if key >= least && ((key ^ state.x) >> shift) < 256 {
                var weight = 1u;
                if by_mass {
                    weight = u32(exp(max(float_of(key) - top, -80.0)) * (4e9 / f32(wanted)) + 0.5);
                }
                atomicAdd(&histogram[(key >> shift) & 255], weight);
            }
        }
        workgroupBarrier();
        if thread < 16 {
            var sum = 0u;
            for (var bin = 0u; bin < 16; bin++) {
                sum += atomicLoad(&histogram[16 * thread + bin]);
            }
            atomicStore(&coarse[thread], sum);
        }
        workgroupBarrier();
        var above = 0u;
        var total = 0u;
        for (var i = 0u; i < 16; i++) {
            let sixteen = atomicLoad(&coarse[i]);
            total += sixteen;
            above += select(0, sixteen, i > thread / 16);
            above += select(0, atomicLoad(&histogram[thread / 16 * 16 + i]), i > thread % 16);
        }
        if by_mass && byte == 0 {
            state.y = min(u32(p.top_p * f32(total)) + 1, total);
        }
        if above < state.y && state.y <= above + atomicLoad(&histogram[thread]) {
            atomicStore(&found[0], state.x | (thread << shift));
            atomicStore(&found[1], state.y - above);
        }
        workgroupBarrier();
        state = vec2(atomicLoad(&found[0]), atomicLoad(&found[1]));
    }
    return state.x;
}

fn run(group: vec3<u32>, thread: u32) {
    take = group.x;
    guidance = bitcast<f32>(samplers(take, GUIDANCE));
    let step = samplers(take, STEP);
    allowed = p.logits_cols - u32(p.has_stop != 0 && step < samplers(take, FIRST_STOP));
    if thread == 0 {
        atomicStore(&is_broken, 0);
        atomicStore(&highest, 0);
        atomicStore(&best, 0);
        atomicStore(&winner, 0);
    }
    workgroupBarrier();

    var own_highest = 0u;
    for (var code = thread; code < p.logits_cols; code += THREADS) {
        if !is_finite(vec4(guided(code))).x {
            atomicStore(&is_broken, 1);
        } else if code < allowed {
            own_highest = max(own_highest, rank_of(code));
        }
    }
    atomicMax(&highest, own_highest);

    let count = min(samplers(take, TOP_K), allowed);
    var least = threshold(thread, false, 0, count);
    #if NUCLEUS
    // Ties can make more candidates than top-k, so the fixed point leaves room for all codes.
    least = threshold(thread, true, least, allowed);
    #endif

    let stream = stream_of(vec2(samplers(take, SEED), samplers(take, SEED + 1)), step, p.codebook);
    var own_best = vec2(0u);
    for (var code = thread; code < allowed; code += THREADS) {
        if rank_of(code) >= least {
            let score = key_of(guided(code) + gumbel(stream, code));
            own_best = select(own_best, vec2(score, code), score > own_best.x);
        }
    }
    atomicMax(&best, own_best.x);
    workgroupBarrier();
    if own_best.x == atomicLoad(&best) {
        atomicMax(&winner, ~own_best.y);
    }
    workgroupBarrier();

    if thread == 0 {
        let is_running = samplers(take, STOPPED_AT) == NONE;
        var code = select(forced(take, 0), ~atomicLoad(&winner), forced(take, 0) == NONE);
        if atomicLoad(&is_broken) != 0 {
            code = 0;
            if is_running && samplers(take, FAULT) == NONE {
                set_samplers(take, FAULT, p.codebook);
            }
        } else if p.has_stop != 0 && code == p.logits_cols - 1 {
            code = 0;
            if is_running {
                set_samplers(take, STOPPED_AT, step);
            }
        }
        set_codes(take << GUIDED, 0, code);
        set_codes((take << GUIDED) + GUIDED, 0, code);
    }
}
