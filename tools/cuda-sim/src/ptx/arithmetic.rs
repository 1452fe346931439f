//! Integer, logical and floating-point instructions. Approximate functions are computed exactly.

use super::decode::Form;
use super::lanewise::{Value, binary, on_halves, on_registers, ternary, unary};
use crate::fault::Result;
use crate::machine::Operation;

pub fn decode(form: &Form) -> Result<Operation> {
    let Some((&kind, words)) = form.words.split_last() else { return form.unsupported() };
    match (words, kind) {
        (["selp"], "b64" | "u64" | "s64") => ternary(form, |a: u64, b: u64, p: bool| if p { a } else { b }),
        (["selp"], _) => ternary(form, |a: u32, b: u32, p: bool| if p { a } else { b }),
        (["setp", test] | ["setp", test, "ftz"], _) => match kind {
            "f32" => compare::<f32>(form, test),
            "s16" => compare::<i16>(form, test),
            "s32" => compare::<i32>(form, test),
            "s64" => compare::<i64>(form, test),
            "u16" | "b16" => compare::<u16>(form, test),
            "u32" | "b32" => compare::<u32>(form, test),
            "u64" | "b64" => compare::<u64>(form, test),
            _ => form.unsupported(),
        },
        (_, "f32") => float(form, words),
        (["add"] | ["add", "rn"], "f16x2") => on_halves(form, |a, b, _| a + b),
        (["sub"] | ["sub", "rn"], "f16x2") => on_halves(form, |a, b, _| a - b),
        (["mul"] | ["mul", "rn"], "f16x2") => on_halves(form, |a, b, _| a * b),
        (["fma", "rn"], "f16x2") => on_halves(form, f32::mul_add),
        (_, "b64" | "u64" | "s64") => integer64(form, words, kind == "s64"),
        (_, "b32" | "u32" | "s32" | "pred") => integer32(form, words, kind == "s32"),
        (_, "b16" | "u16" | "s16") => integer16(form, words, kind == "s16"),
        _ => form.unsupported(),
    }
}

fn compare<T: Value + PartialOrd>(form: &Form, test: &str) -> Result<Operation> {
    let (test, unordered) = test.strip_suffix('u').map_or((test, test == "nan"), |test| (test, true));
    let (less, equal, greater) = match test {
        "lt" | "lo" => (true, false, false),
        "le" | "ls" => (true, true, false),
        "eq" => (false, true, false),
        "ne" => (true, false, true),
        "ge" | "hs" => (false, true, true),
        "gt" | "hi" => (false, false, true),
        "num" => (true, true, true),
        "nan" => (false, false, false),
        _ => return form.unsupported(),
    };
    binary(form, move |a: T, b: T| {
        let (lt, eq, gt) = (a < b, a == b, a > b);
        (lt & less) | (eq & equal) | (gt & greater) | (!(lt | eq | gt) & unordered)
    })
}

fn float(form: &Form, words: &[&str]) -> Result<Operation> {
    let words: Vec<&str> = words.iter().copied().filter(|w| !["rn", "ftz", "approx", "full"].contains(w)).collect();
    match words[..] {
        ["add"] => binary(form, |a: f32, b: f32| a + b),
        ["sub"] => binary(form, |a: f32, b: f32| a - b),
        ["mul"] => binary(form, |a: f32, b: f32| a * b),
        ["div"] => binary(form, |a: f32, b: f32| a / b),
        ["min"] => binary(form, f32::min),
        ["max"] => binary(form, f32::max),
        ["fma"] => ternary(form, f32::mul_add),
        ["neg"] => unary(form, |a: f32| -a),
        ["abs"] => unary(form, f32::abs),
        ["rcp"] => unary(form, f32::recip),
        ["sqrt"] => unary(form, f32::sqrt),
        ["rsqrt"] => unary(form, |a: f32| a.sqrt().recip()),
        ["ex2"] => unary(form, f32::exp2),
        ["lg2"] => unary(form, f32::log2),
        ["sin"] => unary(form, f32::sin),
        _ => form.unsupported(),
    }
}

fn integer16(form: &Form, words: &[&str], signed: bool) -> Result<Operation> {
    match (words, signed) {
        // The upper half of the slot may hold anything: these carry nothing down from it.
        (["add" | "sub" | "neg" | "and" | "or" | "xor" | "not" | "shl"] | ["mul" | "mad", "lo"], _) => {
            integer32(form, words, signed)
        }
        (["shr"], false) => binary(form, |a: u16, n: u32| a.unbounded_shr(n)),
        (["shr"], true) => binary(form, |a: i16, n: u32| a.unbounded_shr(n)),
        (["mul", "wide"], false) => binary(form, |a: u16, b: u16| u32::from(a) * u32::from(b)),
        (["mul", "wide"], true) => binary(form, |a: i16, b: i16| i32::from(a) * i32::from(b)),
        _ => form.unsupported(),
    }
}

fn integer32(form: &Form, words: &[&str], signed: bool) -> Result<Operation> {
    match (words, signed) {
        (["add"], _) => binary(form, u32::wrapping_add),
        (["sub"], _) => binary(form, u32::wrapping_sub),
        (["neg"], _) => unary(form, u32::wrapping_neg),
        (["abs"], true) => unary(form, i32::wrapping_abs),
        (["mul", "lo"], _) => binary(form, u32::wrapping_mul),
        (["mad", "lo"], _) => ternary(form, |a: u32, b: u32, c: u32| a.wrapping_mul(b).wrapping_add(c)),
        (["mul", "hi"], false) => binary(form, |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        (["mul", "hi"], true) => binary(form, |a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32),
        (["mul", "wide"], false) => binary(form, |a: u32, b: u32| u64::from(a) * u64::from(b)),
        (["mul", "wide"], true) => binary(form, |a: i32, b: i32| i64::from(a) * i64::from(b)),
        (["mad", "wide"], false) => ternary(form, |a: u32, b: u32, c: u64| c.wrapping_add(u64::from(a) * u64::from(b))),
        (["mad", "wide"], true) => ternary(form, |a: i32, b: i32, c: i64| c.wrapping_add(i64::from(a) * i64::from(b))),
        (["div"], false) => binary(form, |a: u32, b: u32| a.checked_div(b).unwrap_or(u32::MAX)),
        (["div"], true) => binary(form, |a: i32, b: i32| a.checked_div(b).unwrap_or(-1)),
        (["rem"], false) => binary(form, |a: u32, b: u32| a.checked_rem(b).unwrap_or(u32::MAX)),
        (["rem"], true) => binary(form, |a: i32, b: i32| a.checked_rem(b).unwrap_or(-1)),
        (["min"], false) => binary(form, u32::min),
        (["min"], true) => binary(form, i32::min),
        (["max"], false) => binary(form, u32::max),
        (["max"], true) => binary(form, i32::max),
        (["and"], _) => binary(form, |a: u32, b: u32| a & b),
        (["or"], _) => binary(form, |a: u32, b: u32| a | b),
        (["xor"], _) => binary(form, |a: u32, b: u32| a ^ b),
        (["not"], _) if form.words[1] == "pred" => unary(form, |a: bool| !a),
        (["not"], _) => unary(form, |a: u32| !a),
        (["shl"], _) => binary(form, u32::unbounded_shl),
        (["shr"], false) => binary(form, u32::unbounded_shr),
        (["shr"], true) => binary(form, i32::unbounded_shr),
        (["shf", "l", "wrap"], _) => ternary(form, |a: u32, b: u32, n: u32| (join(a, b) << (n & 31) >> 32) as u32),
        (["shf", "r", "wrap"], _) => ternary(form, |a: u32, b: u32, n: u32| (join(a, b) >> (n & 31)) as u32),
        (["popc"], _) => unary(form, u32::count_ones),
        (["clz"], _) => unary(form, u32::leading_zeros),
        (["bfe"], false) => ternary(form, |a: u32, at: u32, n: u32| a.unbounded_shr(at & 255) & ones(n & 255)),
        (["bfe"], true) => ternary(form, |a: i32, at: u32, n: u32| {
            let unused = 32_u32.saturating_sub(n & 255);
            a.unbounded_shr(at & 255).unbounded_shl(unused).unbounded_shr(unused)
        }),
        (["bfi"], _) => insert_bits(form),
        (["prmt"], _) => ternary(form, permute),
        (["lop3"], _) => look_up(form),
        _ => form.unsupported(),
    }
}

fn integer64(form: &Form, words: &[&str], signed: bool) -> Result<Operation> {
    match (words, signed) {
        // The commonest of all, and far quicker in halves.
        (["add"], _) => binary(form, |a: u64, b: u64| {
            let low = (a as u32).wrapping_add(b as u32);
            join(low, ((a >> 32) as u32).wrapping_add((b >> 32) as u32).wrapping_add((low < a as u32).into()))
        }),
        (["sub"], _) => binary(form, u64::wrapping_sub),
        (["neg"], _) => unary(form, u64::wrapping_neg),
        (["mul", "lo"], _) => binary(form, u64::wrapping_mul),
        (["mad", "lo"], _) => ternary(form, |a: u64, b: u64, c: u64| a.wrapping_mul(b).wrapping_add(c)),
        (["and"], _) => binary(form, |a: u64, b: u64| a & b),
        (["or"], _) => binary(form, |a: u64, b: u64| a | b),
        (["xor"], _) => binary(form, |a: u64, b: u64| a ^ b),
        (["not"], _) => unary(form, |a: u64| !a),
        (["shl"], _) => binary(form, u64::unbounded_shl),
        (["shr"], false) => binary(form, u64::unbounded_shr),
        (["shr"], true) => binary(form, i64::unbounded_shr),
        (["bfi"], _) => insert_bits(form),
        _ => form.unsupported(),
    }
}

fn join(low: u32, high: u32) -> u64 {
    u64::from_halves(low, high)
}

fn ones(count: u32) -> u32 {
    !u32::MAX.unbounded_shl(count)
}

/// Each nibble of `selector` picks a byte, or with its top bit set, that byte's sign.
#[inline(always)]
fn permute(a: u32, b: u32, selector: u32) -> u32 {
    (0..4).fold(0, |result, i| {
        let nibble = selector >> (4 * i);
        let byte = ((if nibble & 4 == 0 { a } else { b }) >> (8 * (nibble & 3))) & 255;
        result | (if nibble & 8 == 0 { byte } else { (byte >> 7) * 255 }) << (8 * i)
    })
}

/// `bfi`, of either width.
fn insert_bits(form: &Form) -> Result<Operation> {
    let [d, a, b, ..] = form.scalars::<5>()?;
    let at = form.literal(3)? as u32;
    let field = (!u64::MAX.unbounded_shl(form.literal(4)? as u32)).unbounded_shl(at);
    Ok(on_registers(move |warp, mask| {
        let (a, b) = (warp.addresses(a, 0), warp.addresses(b, 0));
        let result: [u64; 32] = std::array::from_fn(|i| a[i].unbounded_shl(at) & field | b[i] & !field);
        warp.set(d, &result.map(|bits| bits as u32), mask);
        if d.wide {
            warp.set(d.high(), &result.map(|bits| (bits >> 32) as u32), mask);
        }
    }))
}

/// `lop3`: bit `4a + 2b + c` of the table is the result.
fn look_up(form: &Form) -> Result<Operation> {
    let ([d, a, b, c, _], table) = (form.scalars()?, form.literal(4)?);
    let rows: [u32; 8] = std::array::from_fn(|row| if table >> row & 1 == 1 { u32::MAX } else { 0 });
    Ok(on_registers(
        #[inline(always)]
        move |warp, mask| {
            let (a, b, c) = (warp.get(a), warp.get(b), warp.get(c));
            let choose = |bit: u32, zero: u32, one: u32| !bit & zero | bit & one;
            let mut result = [0; 32];
            for i in 0..32 {
                let by_c = |row: usize| choose(c[i], rows[row], rows[row + 1]);
                result[i] = choose(a[i], choose(b[i], by_c(0), by_c(2)), choose(b[i], by_c(4), by_c(6)));
            }
            warp.set(d, &result, mask);
        },
    ))
}
