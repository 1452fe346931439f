//! The buffers that each resource takes, worked out with no adapter.
//!
//! Matrices, tables and filters that are too large for a binding are split between rows, and a KV cache between heads.
//! Ops on large buffers run in pieces.

use super::form::{Form, runs};
use super::{attention, conv, weights};
use crate::packing::held_as;
use crate::resource::Resource;

pub enum Layout {
    Buffer { words: usize },
    Weights(weights::Layout),
    Filter(conv::Layout),
    Cache { heads: usize, layout: attention::Layout },
}

impl Layout {
    pub fn new(form: &Form, resource: &Resource) -> Self {
        match *resource {
            Resource::Buffer { words } => Self::Buffer { words },
            Resource::Matrix { dtype, outputs, inputs } => {
                Self::Weights(weights::Layout::new(form, held_as(dtype, form.precision), outputs, inputs))
            }
            Resource::Table { dtype, rows, width } => Self::Weights(weights::Layout::new(form, dtype, rows, width)),
            Resource::Filter { outputs, taps, inputs } => Self::Filter(conv::Layout::new(form, outputs, taps, inputs)),
            Resource::Cache { cells, heads, head_dim, quantized } => {
                Self::Cache { heads, layout: attention::Layout::new(form, cells, head_dim, quantized) }
            }
        }
    }

    /// The words of each part.
    pub fn parts(&self) -> Vec<usize> {
        match self {
            Self::Buffer { words } => vec![words.next_multiple_of(4)],
            Self::Weights(layout) => layout.parts().map(|rows| layout.words(rows.len())).collect(),
            Self::Filter(layout) => {
                layout.parts().map(|outputs| layout.shape(outputs.len()).iter().product()).collect()
            }
            Self::Cache { heads, layout } => {
                runs(*heads, layout.part_heads).map(|heads| heads.len() * layout.head_words).collect()
            }
        }
    }

    /// With each part's share of the gap that buffers like it leave in a block.
    pub fn bytes(&self, form: &Form) -> u64 {
        let block = form.bounds.block_bytes;
        let taken = |bytes: u64| if bytes <= block { block / (block / bytes) } else { bytes };
        self.parts().into_iter().map(|words| taken(4 * words as u64)).sum()
    }
}
