//! The CPU, with each instruction set that this processor has.

use m3_kernels::Precision;
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::suite::Scope;

fn every_instruction_set(precision: Precision) {
    for set in InstructionSet::available() {
        super::passes_the_suite(&cpu::open(set, precision, Some(3)).unwrap(), Scope::Full);
    }
}

#[test]
fn fast() {
    every_instruction_set(Precision::Fast);
}

#[test]
fn exact() {
    every_instruction_set(Precision::Exact);
}
