//! Source layouts -> canonical tensors -> spec rules -> package.
//!
//! [`convert`] turns any known checkpoint into a package, and [`verify`] and [`inspect`] check and describe what is
//! on disk.

mod audiocpp;
mod compare;
mod conversion;
mod cost_map;
mod encode;
mod fit;
pub mod importance;
mod inspect;
mod list;
mod minimaxmusic;
pub mod offers;
mod options;
mod origin;
mod plan;
mod provenance;
mod publish;
mod rebuild;
mod record;
mod remove;
mod report;
pub mod sensitivity;
mod spec;
mod staging;
pub mod synthetic;
mod verify;

pub use compare::same_tensors;
pub use conversion::{convert, convert_all, default_folder, dry_run};
pub use cost_map::CostMap;
pub use fit::{Budget, Fit};
pub use inspect::{Inspection, inspect};
pub use list::{Listing, list};
pub use m3_model::Event;
pub use m3_model::lora::Lora;
pub use m3_quant::DType;
pub use options::{KeepType, Layout, Options, VariantName};
pub use plan::{Plan, PlannedTensor};
pub use rebuild::{Rebuild, Rebuilt, is_local_toy, rebuild};
pub use remove::{Removed, remove};
pub use report::Report;
pub use spec::shipped_specs;
pub use verify::{Verified, verify};
