//! Moves, packing and conversions.

use std::array::from_fn;

use super::decode::{Form, Place};
use super::lanewise::{Value, binary, narrow, on_registers, unary, widen};
use super::parse::type_bits;
use crate::fault::Result;
use crate::machine::Operation;

pub fn decode(form: &Form) -> Result<Operation> {
    match form.words[..] {
        ["mov", kind] => copy(form, kind),
        // Generic addresses are global ones. Those of shared memory fault if they are used without conversion.
        ["cvta", "global" | "shared", "u64"] | ["cvta", "to", "global" | "shared", "u64"] => unary(form, |a: u64| a),
        ["cvt", "f32", "f16"] => {
            let [d, a] = form.scalars()?;
            Ok(on_registers(
                #[inline(always)]
                move |warp, mask| {
                    let halves = widen(warp.get(a));
                    warp.set(d, &from_fn(|lane| halves[2 * lane].to_bits()), mask);
                },
            ))
        }
        ["cvt", "rn", "f16" | "f16x2", "f32"] => {
            let [d, high, low] = form.scalars().or_else(|_| form.scalars().map(|[d, a]| [d, a, a]))?;
            Ok(on_registers(
                #[inline(always)]
                move |warp, mask| {
                    let (low, high) = (warp.get(low), warp.get(high));
                    let pairs: [[u32; 2]; 32] = from_fn(|lane| [low[lane], high[lane]]);
                    warp.set(d, &narrow(bytemuck::cast_ref(&pairs)), mask);
                },
            ))
        }
        ["cvt", "rn", "f32", "s32"] => unary(form, |a: i32| a as f32),
        ["cvt", "rn", "f32", "u32"] => unary(form, |a: u32| a as f32),
        ["cvt", "rn", "f32", "s16"] => unary(form, |a: i16| f32::from(a)),
        ["cvt", "rn", "f32", "u16"] => unary(form, |a: u16| f32::from(a)),
        ["cvt", "rzi", "s32", "f32"] => unary(form, |a: f32| a as i32),
        ["cvt", "rzi", "u32", "f32"] => unary(form, |a: f32| a as u32),
        ["cvt", "rni", "f32", "f32"] => unary(form, f32::round_ties_even),
        ["cvt", to, from] if [to, from].iter().all(|kind| kind.starts_with(['u', 's'])) => resize(form, to, from),
        _ => form.unsupported(),
    }
}

fn copy(form: &Form, kind: &str) -> Result<Operation> {
    match (&form.places[..], type_bits(kind)) {
        ([Place::One(_), Place::One(_)], _) if kind == "pred" => unary(form, |a: bool| a),
        ([Place::One(_), Place::One(_)], Some(64)) => unary(form, |a: u64| a),
        ([Place::One(_), Place::One(_)], Some(_)) => unary(form, |a: u32| a),
        ([Place::One(_), Place::List(_)], Some(64)) => binary(form, u64::from_halves),
        ([Place::One(_), Place::List(_)], Some(32)) => binary(form, |low: u32, high: u32| low & 0xffff | high << 16),
        ([Place::List(_), Place::One(_)], Some(bits @ (32 | 64))) => {
            let [low, high, a] = form.scalars()?;
            Ok(on_registers(move |warp, mask| {
                let lower = *warp.get(a);
                let upper = if bits == 64 { *warp.get(a.high()) } else { lower.map(|bits| bits >> 16) };
                warp.set(low, &lower, mask);
                warp.set(high, &upper, mask);
            }))
        }
        _ => form.unsupported(),
    }
}

/// Between integer types: cut to the narrower one, then extend as that type does.
fn resize(form: &Form, to: &str, from: &str) -> Result<Operation> {
    let (Some(to_bits), Some(from_bits)) = (type_bits(to), type_bits(from)) else { return form.unsupported() };
    let (narrower, bits) = if from_bits < to_bits { (from, from_bits) } else { (to, to_bits) };
    let unused = 32_u32.saturating_sub(bits);
    match (bits, form.scalars::<2>()?[0].wide, narrower.starts_with('s')) {
        (64, ..) => unary(form, |a: u64| a),
        (_, true, true) => unary(form, move |a: i32| i64::from(a << unused >> unused)),
        (_, true, false) => unary(form, move |a: u32| u64::from(a << unused >> unused)),
        (_, false, true) => unary(form, move |a: i32| a << unused >> unused),
        (_, false, false) => unary(form, move |a: u32| a << unused >> unused),
    }
}
