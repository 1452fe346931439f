//! What the programs need beyond the public API: measuring, and looking inside a run. It may change in any release.

#[cfg(feature = "cli")]
pub mod bench;
#[cfg(feature = "convert")]
pub mod demo;
#[cfg(feature = "cli")]
pub mod eval;
#[cfg(feature = "hub")]
pub(crate) mod locate;
#[cfg(feature = "cli")]
pub mod prompts;
#[cfg(feature = "cli")]
pub mod terminal;

pub use m3_model::Family;

#[cfg(feature = "hub")]
pub use self::locate::{locate, locate_to_run};
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub use crate::hardware::child::{answer as try_driver, start_with as isolate_drivers_with};
pub use crate::hardware::survey::{Found, survey};

/// The version and, where it is known, the commit: `0.1.0 (abc1234)`.
pub const VERSION: &str = env!("M3_VERSION");

/// For forcing, tracing and profiling.
pub fn engine(model: &mut crate::Model) -> &mut m3_runtime::music3::Engine {
    &mut model.engine
}
