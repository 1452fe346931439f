//! Finding a package, on the hub if need be.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use m3_model::hub::{self, Found, Missing, Wanted};
use m3_runtime::{estimate, memory};

use crate::{Family, Loading, Message, Options};

/// The length of audio that a variant must hold in memory, all of it resident, to count as fitting. Longer songs
/// still run, staged.
const SECONDS: f64 = 180.0;

/// Does what [`Model::locate`](crate::Model::locate) does, for a `family` or for either.
pub fn locate(
    model: &Path,
    family: Option<Family>,
    options: &mut Options,
    mut listener: impl FnMut(Loading),
) -> Result<PathBuf> {
    fetch(find(model, family, options, &mut listener)?, options, listener)
}

/// Chooses a variant, and fetches no weights.
pub(crate) fn find(
    model: &Path,
    family: Option<Family>,
    options: &Options,
    mut listener: impl FnMut(Loading),
) -> Result<Found> {
    let opened = LazyCell::new(|| m3_hardware::open_device(options, |_| ()));
    let device = || opened.as_ref().map_err(Message::copy_of);
    let usage = estimate::Usage { seconds: SECONDS, dit_arithmetic: options.dit_arithmetic, kv_type: options.kv_type };
    let wanted = Wanted {
        family,
        variant: options.variant.as_deref(),
        preferred: options.preferred_variant.as_deref(),
        memory: &|| memory::dependable(device()?, options.memory_limit),
        measure: &|design, types| estimate::peak_bytes(device()?, design, types, usage),
    };
    hub::locate(model, &wanted, &mut listener)
}

/// Sets `options.variant` to the variant that was found.
pub(crate) fn fetch(found: Found, options: &mut Options, mut listener: impl FnMut(Loading)) -> Result<PathBuf> {
    let local = found.fetch(if options.no_download { Missing::Report } else { Missing::Fetch }, &mut listener)?;
    options.variant = local.variant;
    Ok(local.path)
}
