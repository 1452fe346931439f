//! Finding a package, on the hub if need be.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use m3_model::Family;
use m3_model::hub::{self, Wanted};
use m3_runtime::{estimate, memory};

use crate::{Loading, Message, Options};

/// The length of audio that a variant must hold in memory, all of it resident, to count as fitting. Longer songs
/// still run, staged.
const SECONDS: f64 = 180.0;

/// See [`Model::locate`](crate::Model::locate). With no `family`, either will do.
pub fn locate(
    model: &Path,
    family: Option<Family>,
    options: &mut Options,
    listener: impl FnMut(Loading),
) -> Result<PathBuf> {
    let asked = options.clone();
    let opened = LazyCell::new(|| asked.open_device());
    let device = || opened.as_ref().map_err(Message::copy_of);
    let usage = estimate::Usage { seconds: SECONDS, dit_arithmetic: asked.dit_arithmetic, kv_type: asked.kv_type };
    let wanted = Wanted {
        family,
        variant: asked.variant.as_deref(),
        preferred: asked.preferred_variant.as_deref(),
        memory: &|| memory::dependable(device()?, asked.memory_limit),
        measure: &|design, types| estimate::peak_bytes(device()?, design, types, usage),
        may_fetch: !asked.no_download,
    };
    let found = hub::locate(model, &wanted, listener)?;
    options.variant = found.variant;
    Ok(found.path)
}
