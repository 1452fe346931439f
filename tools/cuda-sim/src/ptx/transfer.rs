//! Loads, stores, asynchronous copies, atomics and the instructions that order them.

use super::decode::{Form, Place};
use super::lanewise::operation;
use super::parse::type_bits;
use crate::fault::{Result, fail};
use crate::machine::{Block, Lanes, Operation, PendingCopy, Slot, Warp, lanes_in, with_stand_ins};

#[derive(Clone, Copy, PartialEq)]
enum Space {
    Parameter,
    Shared,
    Global,
    /// Global memory that no kernel is writing: `.nc` demands that, and our kernels stream only weights past L1.
    ReadOnly,
}

/// What a load or store moves in each lane.
struct Transfer {
    space: Space,
    base: Slot,
    offset: i64,
    registers: Vec<Slot>,
    signed: bool,
}

pub fn decode(form: &Form) -> Result<Operation> {
    let action = |f: fn(&mut Warp, &mut Block, u32)| {
        Ok(operation(move |warp, block, mask| {
            f(warp, block, mask);
            Ok(())
        }))
    };
    match form.words[..] {
        ["ld" | "st", ..] => load_or_store(form),
        ["cp", "async", "ca" | "cg", "shared", "global"] => copy_async(form),
        ["cp", "async", "commit_group"] => action(|warp, _, _| warp.committed += 1),
        ["cp", "async", "wait_group"] => {
            let allowed = form.literal(0)? as u32;
            Ok(operation(move |warp, block, _| {
                while let Some(copy) = warp.copies.pop_front() {
                    if copy.group + allowed >= warp.committed {
                        warp.copies.push_front(copy);
                        break;
                    }
                    block.shared.finish_copy(warp.index, &copy);
                }
                Ok(())
            }))
        }
        ["atom", "global" | "shared", "add", "u32"] => atomic(form, |old, operand| old.wrapping_add(operand)),
        ["atom", "global", "inc", "u32"] => atomic(form, |old, limit| if old >= limit { 0 } else { old + 1 }),
        ["membar", "gl"] | ["fence", "acq_rel" | "sc", "gpu"] => action(|_, block, _| block.global.fence()),
        ["griddepcontrol", "wait"] => action(|warp, block, mask| {
            warp.early &= !mask;
            block.waited = true;
        }),
        ["griddepcontrol", "launch_dependents"] => action(|_, _, _| {}),
        ["cp", "async", "bulk", "prefetch", "L2", "global"] => {
            let [Place::Address(base, offset), Place::One(bytes)] = form.places[..] else { return form.unsupported() };
            Ok(operation(move |warp, block, mask| {
                let addresses = warp.addresses(base, offset);
                lanes_in(mask).try_for_each(|lane| block.global.prefetch_bulk(addresses[lane], warp.get(bytes)[lane]))
            }))
        }
        ["prefetch", "global", "L1" | "L2"] => {
            let [Place::Address(base, offset)] = form.places[..] else { return form.unsupported() };
            Ok(operation(move |warp, block, mask| {
                let addresses = warp.addresses(base, offset);
                lanes_in(mask).try_for_each(|lane| block.global.prefetch(addresses[lane], 1))
            }))
        }
        _ => form.unsupported(),
    }
}

fn load_or_store(form: &Form) -> Result<Operation> {
    let [verb, ref modifiers @ .., kind] = form.words[..] else { return form.unsupported() };
    let mut space = Space::Global;
    for modifier in modifiers {
        match *modifier {
            "param" => space = Space::Parameter,
            "shared" | "shared::cta" => space = Space::Shared,
            "nc" | "L1::no_allocate" => space = Space::ReadOnly,
            "global" | "v2" | "v4" | "cg" => {}
            _ => return form.unsupported(),
        }
    }
    let (("ld", [data, Place::Address(base, offset)]) | ("st", [Place::Address(base, offset), data])) =
        (verb, &form.places[..])
    else {
        return form.unsupported();
    };
    let Some(bits) = type_bits(kind) else { return form.unsupported() };
    let halves = |slot: &Slot| [Slot { wide: false, ..*slot }, slot.high()];
    let registers = if bits == 64 { data.slots().iter().flat_map(halves).collect() } else { data.slots().to_vec() };
    let (element_bytes, signed) = (bits.min(32) as usize / 8, kind.starts_with('s'));
    let transfer = Transfer { space, base: *base, offset: *offset, registers, signed };
    // Of what is narrower than a word, our kernels move only single unsigned values.
    if element_bytes < 4 && (signed || transfer.registers.len() > 1) {
        return form.unsupported();
    }
    Ok(match (verb, transfer.registers.len() * element_bytes) {
        ("ld", _) if space == Space::Parameter && element_bytes == 4 => transfer.load_parameters(),
        _ if space == Space::Parameter => return form.unsupported(),
        ("ld", 2) => transfer.load::<2>(),
        ("ld", 4) => transfer.load::<4>(),
        ("ld", 8) => transfer.load::<8>(),
        ("ld", 16) => transfer.load::<16>(),
        ("st", 1) if space == Space::Global => transfer.store::<1>(),
        ("st", 2) => transfer.store::<2>(),
        ("st", 4) => transfer.store::<4>(),
        ("st", 8) => transfer.store::<8>(),
        ("st", 16) => transfer.store::<16>(),
        _ => return form.unsupported(),
    })
}

impl Transfer {
    fn load_parameters(self) -> Operation {
        operation(
            #[inline(always)]
            move |warp, block, mask| {
                let addresses = with_stand_ins(warp.get(self.base), mask);
                if addresses != [addresses[0]; 32] {
                    fail!(LaunchFailed, "lanes read different parameters, which a card does one lane at a time");
                }
                let start = addresses[0].wrapping_add(self.offset as u32) as usize;
                let Some(bytes) = block.parameters.get(start..start + 4 * self.registers.len()) else {
                    fail!(IllegalAddress, "read past the kernel's parameters");
                };
                for (slot, word) in self.registers.iter().zip(bytes.as_chunks().0) {
                    self.deliver(warp, *slot, &[u32::from_le_bytes(*word); 32], mask);
                }
                Ok(())
            },
        )
    }

    /// Sets a register, extending the values if it is wider than they are.
    #[inline(always)]
    fn deliver(&self, warp: &mut Warp, slot: Slot, lanes: &Lanes, mask: u32) {
        warp.set(slot, lanes, mask);
        if slot.wide {
            warp.set(slot.high(), &lanes.map(|low| if self.signed { (low as i32 >> 31) as u32 } else { 0 }), mask);
        }
    }

    fn load<const N: usize>(self) -> Operation {
        operation(
            #[inline(always)]
            move |warp, block, mask| {
                let addresses = warp.addresses(self.base, self.offset);
                let data: [[u8; N]; 32] = match self.space {
                    Space::Shared => block.shared.load(warp.index, &addresses, mask)?,
                    space => block.global.load(&addresses, mask, warp.early & mask != 0, space == Space::ReadOnly)?,
                };
                for (index, slot) in self.registers.iter().enumerate() {
                    let mut lanes = [0; 32];
                    for (value, bytes) in lanes.iter_mut().zip(&data) {
                        *value = match bytes.as_chunks().0 {
                            [] => u16::from_le_bytes([bytes[0], bytes[1]]).into(),
                            words => u32::from_le_bytes(words[index % words.len()]),
                        };
                    }
                    self.deliver(warp, *slot, &lanes, mask);
                }
                Ok(())
            },
        )
    }

    fn store<const N: usize>(self) -> Operation {
        operation(
            #[inline(always)]
            move |warp, block, mask| {
                let mut data = [[0; N]; 32];
                for (index, slot) in self.registers.iter().enumerate() {
                    for (bytes, value) in data.iter_mut().zip(warp.get(*slot)) {
                        let width = N.min(4);
                        bytes[4 * index % N..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
                    }
                }
                let addresses = warp.addresses(self.base, self.offset);
                match self.space {
                    Space::Shared => block.shared.store(warp.index, &addresses, mask, &data),
                    _ => block.global.store(&addresses, mask, warp.early & mask != 0, &data),
                }
            },
        )
    }
}

/// A 16-byte `cp.async`. The source is read now and the target is written at the wait, the two extremes allowed.
fn copy_async(form: &Form) -> Result<Operation> {
    let [Place::Address(target, target_offset), Place::Address(source, source_offset), _, ref rest @ ..] =
        form.places[..]
    else {
        return form.unsupported();
    };
    if form.literal(2)? != 16 {
        return form.unsupported();
    }
    let source_bytes = rest.first().map(|place| place.slots()[0]);
    Ok(operation(
        #[inline(always)]
        move |warp, block, mask| {
            let reading = source_bytes.map_or(mask, |slot| {
                lanes_in(mask).fold(0, |set, lane| set | u32::from(warp.get(slot)[lane] != 0) << lane)
            });
            if source_bytes.is_some_and(|slot| lanes_in(reading).any(|lane| warp.get(slot)[lane] != 16)) {
                fail!(LaunchFailed, "the simulator copies all 16 bytes or none");
            }
            let sources = warp.addresses(source, source_offset);
            let data = block.global.load(&sources, reading, warp.early & mask != 0, false)?;
            let targets = warp.addresses(target, target_offset);
            block.shared.begin_copy(warp.index, &targets, mask)?;
            warp.copies.push_back(PendingCopy { group: warp.committed, targets, mask, data });
            Ok(())
        },
    ))
}

fn atomic(form: &Form, update: fn(u32, u32) -> u32) -> Result<Operation> {
    let [Place::One(d), Place::Address(base, offset), Place::One(operand)] = form.places[..] else {
        return form.unsupported();
    };
    let shared = form.words[1] == "shared";
    Ok(operation(move |warp, block, mask| {
        let (addresses, mut values) = (warp.addresses(base, offset), *warp.get(operand));
        for lane in lanes_in(mask) {
            let update = |old| update(old, values[lane]);
            values[lane] = if shared {
                block.shared.atomic(warp.index, lane, addresses[lane], update)?
            } else {
                block.global.atomic(addresses[lane], warp.early & mask != 0, update)?
            };
        }
        warp.set(d, &values, mask);
        Ok(())
    }))
}
