//! What a card can do and what each resource takes on it, worked out with no driver.

use super::chip::Chip;
use super::conv;
use super::kernel::cell_bytes;
use super::weights::Layout;
use crate::packing::held_as;
use crate::resource::Resource;
use crate::{Accuracy, Arithmetic, Capabilities, Operand, Precision, Queues};

/// The driver does not promise that all its free memory can be had, and under WSL it spills to the host without a word.
const SPARE_BYTES: u64 = 1 << 30;

pub fn capabilities(chip: &Chip, precision: Precision) -> Capabilities {
    let (products, accuracy) = match precision {
        Precision::Fast => (Operand::F16, Accuracy::F16),
        Precision::Exact => (Operand::F32, Accuracy::F32),
    };
    let emulates_matrix_units = products == Operand::F16 && !chip.has_tensor_cores();
    Capabilities {
        largest_buffer: chip.total_bytes,
        spare_bytes: SPARE_BYTES,
        uses_host_memory: false,
        queues: Queues::Concurrent,
        arithmetic: Arithmetic {
            step_products: products,
            bulk_products: products,
            emulates_matrix_units,
            int8_is_faster: chip.has_tensor_cores(),
        },
        accuracy,
    }
}

pub fn footprint(chip: &Chip, precision: Precision, resource: &Resource) -> u64 {
    let bytes = match *resource {
        Resource::Buffer { words } => 4 * words,
        Resource::Matrix { dtype, outputs, inputs } => Layout::new(held_as(dtype, precision), outputs, inputs).bytes(),
        Resource::Table { dtype, rows, width } => Layout::new(dtype, rows, width).bytes(),
        Resource::Filter { outputs, taps, inputs } => conv::Layout::new(chip, outputs, taps, inputs).bytes(),
        Resource::Cache { cells, heads, head_dim, quantized } => {
            2 * heads * cells * cell_bytes(precision, head_dim, quantized)
        }
    };
    bytes as u64
}
