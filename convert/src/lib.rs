//! Source layouts -> canonical tensors -> spec rules -> package.
//!
//! [`convert`] turns any known checkpoint into a package, and [`verify`] and [`inspect`] check and describe what is
//! on disk. [`synthetic`] makes checkpoints of untrained weights.
//!
//! ```
//! # fn main() -> anyhow::Result<()> {
//! # let scratch = tempfile::tempdir()?;
//! # let (checkpoint, package) = (scratch.path().join("checkpoint"), scratch.path().join("package"));
//! use m3_convert::{Options, synthetic};
//!
//! synthetic::write_checkpoint(&checkpoint, &synthetic::tiny_configs(), &synthetic::tiny_tokenizer(), 0)?;
//! let mut options = Options::new([checkpoint], &package);
//! options.spec = "q4_0".into();
//! options.slim_head = true;
//! m3_convert::convert(&options, |_| {})?;
//! assert_eq!(m3_model::package::open(&package, None)?.name(), "q4_0-slim");
//! # Ok(())
//! # }
//! ```

mod audiocpp;
mod compare;
mod conversion;
mod encode;
mod fit;
mod importance;
mod inspect;
mod list;
mod options;
mod origin;
mod plan;
mod provenance;
mod publish;
mod remove;
mod report;
mod spec;
mod staging;
pub mod synthetic;
mod verify;

pub use compare::same_tensors;
pub use conversion::{convert, convert_all, default_folder, dry_run};
pub use fit::Fit;
pub use importance::{importance_file, moments_file};
pub use inspect::{Inspection, inspect};
pub use list::{Listing, list};
pub use m3_model::Event;
pub use m3_model::lora::Lora;
pub use m3_quant::DType;
pub use options::{KeepType, Options, VariantName};
pub use plan::{Plan, PlannedTensor};
pub use remove::{Removed, remove};
pub use report::Report;
pub use spec::shipped_specs;
pub use verify::{Verified, verify, verify_variant};
