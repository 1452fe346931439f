// Cooperative matrices of SIDE by SIDE, and how a workgroup's work is dealt out to its subgroups.
//
// The work is cut into a block for every 32 threads. If the driver has made subgroups of 64, each takes two, in TURNS.

alias Left = coop_mat{{ SIDE }}x{{ SIDE }}<f16, A>;
alias Right = coop_mat{{ SIDE }}x{{ SIDE }}<f16, B>;
alias Sums = coop_mat{{ SIDE }}x{{ SIDE }}<f32, C>;
const BLOCKS = THREADS / 32;

fn has_turn(turn: u32) -> bool {
    let working = min(subgroups, BLOCKS >> DOUBLED);
    // Where the compiler knows the number of subgroups, this is a constant.
    return turn * working < BLOCKS && (subgroups == working || subgroup < working);
}

fn block_of(turn: u32) -> u32 {
    return subgroup + turn * (BLOCKS / 2);
}

// Where a right operand of some `size` keeps a value. Both are given as depth and column. A thread holds a run of the
// depth in matrices of 16, and neighbouring columns in Apple's of 8, and should find them side by side. Lines are 16
// bytes longer than their values, so that they start in different banks.
fn right_stride(size: vec2<u32>) -> u32 {
    return size.{{ "x" if SIDE == 16 else "y" }} + 8;
}

fn right_place(size: vec2<u32>, depth: u32, col: u32) -> u32 {
    return {{ "col * right_stride(size) + depth" if SIDE == 16 else "depth * right_stride(size) + col" }};
}
