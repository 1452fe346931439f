//! Turns a scalar function into an operation on 32 lanes, in the host's vector instructions.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::decode::Form;
use crate::fault::Result;
use crate::machine::{Block, Lanes, Operation, Slot, Warp};

/// Boxes an operation. On x86-64 it is compiled for AVX2, which `cuInit` requires of the host.
pub fn operation(f: impl Fn(&mut Warp, &mut Block, u32) -> Result + Send + Sync + 'static) -> Operation {
    #[cfg(target_arch = "x86_64")]
    {
        // A closure inherits the features of the function that defines it.
        #[target_feature(enable = "avx2,fma,f16c")]
        fn vectorised(f: impl Fn(&mut Warp, &mut Block, u32) -> Result + Send + Sync + 'static) -> Operation {
            Box::new(move |warp, block, mask| f(warp, block, mask))
        }
        // SAFETY: no module loads before `cuInit`, which fails on a host without these features.
        unsafe { vectorised(f) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    Box::new(f)
}

/// Boxes an operation that only touches registers.
pub fn on_registers(f: impl Fn(&mut Warp, u32) + Send + Sync + 'static) -> Operation {
    operation(
        #[inline(always)]
        move |warp, _, mask| {
            f(warp, mask);
            Ok(())
        },
    )
}

/// What a register can hold. A 64-bit value takes two slots, low half first; a true predicate is all ones.
pub trait Value: Copy + 'static {
    const WIDE: bool;
    fn from_halves(low: u32, high: u32) -> Self;
    fn bits(self) -> u64;
}

macro_rules! integer_values {
    ($($kind:ty),*) => {$(
        impl Value for $kind {
            const WIDE: bool = <$kind>::BITS == 64;
            #[inline(always)]
            fn from_halves(low: u32, high: u32) -> Self {
                (u64::from(high) << 32 | u64::from(low)) as Self
            }
            #[inline(always)]
            fn bits(self) -> u64 {
                self as u64
            }
        }
    )*};
}
integer_values!(u16, i16, u32, i32, u64, i64);

impl Value for f32 {
    const WIDE: bool = false;
    #[inline(always)]
    fn from_halves(low: u32, _: u32) -> Self {
        f32::from_bits(low)
    }
    #[inline(always)]
    fn bits(self) -> u64 {
        self.to_bits().into()
    }
}

impl Value for bool {
    const WIDE: bool = false;
    #[inline(always)]
    fn from_halves(low: u32, _: u32) -> Self {
        low != 0
    }
    #[inline(always)]
    fn bits(self) -> u64 {
        if self { u32::MAX.into() } else { 0 }
    }
}

/// Sets `d` to `f(a, b, c)` in the active lanes.
#[inline(always)]
fn apply<A: Value, B: Value, C: Value, D: Value>(
    [d, a, b, c]: [Slot; 4],
    f: impl Fn(A, B, C) -> D + Send + Sync + 'static,
) -> Operation {
    on_registers(
        #[inline(always)]
        move |warp, mask| {
            let halves = |slot: Slot, wide| (warp.get(slot), warp.get(if wide { slot.high() } else { slot }));
            let (a, b, c) = (halves(a, A::WIDE), halves(b, B::WIDE), halves(c, C::WIDE));
            let (mut low, mut high) = ([0; 32], [0; 32]);
            for i in 0..32 {
                let (a, b) = (A::from_halves(a.0[i], a.1[i]), B::from_halves(b.0[i], b.1[i]));
                let bits = f(a, b, C::from_halves(c.0[i], c.1[i])).bits();
                (low[i], high[i]) = (bits as u32, (bits >> 32) as u32);
            }
            warp.set(d, &low, mask);
            if D::WIDE {
                warp.set(d.high(), &high, mask);
            }
        },
    )
}

pub fn unary<A: Value, D: Value>(form: &Form, f: impl Fn(A) -> D + Send + Sync + 'static) -> Result<Operation> {
    let [d, a] = form.scalars()?;
    Ok(apply([d, a, a, a], move |a, _: u32, _: u32| f(a)))
}

pub fn binary<A: Value, B: Value, D: Value>(
    form: &Form,
    f: impl Fn(A, B) -> D + Send + Sync + 'static,
) -> Result<Operation> {
    let [d, a, b] = form.scalars()?;
    Ok(apply([d, a, b, b], move |a, b, _: u32| f(a, b)))
}

pub fn ternary<A: Value, B: Value, C: Value, D: Value>(
    form: &Form,
    f: impl Fn(A, B, C) -> D + Send + Sync + 'static,
) -> Result<Operation> {
    Ok(apply(form.scalars()?, f))
}

/// The 64 halves in a register, lane by lane.
#[inline(always)]
pub fn widen(lanes: &Lanes) -> [f32; 64] {
    let mut values = [0.0; 64];
    bytemuck::cast_slice::<u32, f16>(lanes).convert_to_f32_slice(&mut values);
    values
}

/// The inverse of [`widen`], rounding to nearest.
#[inline(always)]
pub fn narrow(values: &[f32; 64]) -> Lanes {
    let mut lanes = [0; 32];
    bytemuck::cast_slice_mut::<u32, f16>(&mut lanes).convert_from_f32_slice(values);
    lanes
}

/// Arithmetic on pairs of halves. An instruction with two sources gets its second one twice.
pub fn on_halves(form: &Form, f: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static) -> Result<Operation> {
    let [d, a, b, c] = form.scalars().or_else(|_| form.scalars().map(|[d, a, b]| [d, a, b, b]))?;
    Ok(on_registers(
        #[inline(always)]
        move |warp, mask| {
            let (a, b, c) = (widen(warp.get(a)), widen(warp.get(b)), widen(warp.get(c)));
            warp.set(d, &narrow(&from_fn(|i| f(a[i], b[i], c[i]))), mask);
        },
    ))
}
