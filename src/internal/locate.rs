//! Finding a package, on the hub if need be.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use m3_model::hub::{self, Download, Found, Missing, Wanted};
use m3_model::{Family, Weights};
use m3_runtime::music3::Engine;
use m3_runtime::{estimate, memory};

use crate::{DitArithmetic, KvType, Loading, Message, Options, Request};

/// The length of audio that a variant must hold in memory, all of it resident, to count as fitting. Longer songs
/// still run, staged.
const SECONDS: f64 = 180.0;

/// See [`Model::locate`](crate::Model::locate). With no `family`, either will do.
pub fn locate(
    model: &Path,
    family: Option<Family>,
    options: &mut Options,
    mut listener: impl FnMut(Loading),
) -> Result<PathBuf> {
    fetch(find(model, family, options, &mut listener)?, options, listener)
}

/// The same, for a front end that knows no request yet. It fetches no model with which the device could make no song at all.
pub fn locate_to_run(
    model: &Path,
    family: Option<Family>,
    options: &mut Options,
    mut listener: impl FnMut(Loading),
) -> Result<PathBuf> {
    let found = find(model, family, options, &mut listener)?;
    if !options.no_download
        && let Some(download) = found.download(&mut listener)?
        && let Some(weights) = hollow(&download)?
    {
        let mut least = Request::new("a", "a");
        least.settings.duration = Some(1.0);
        least.dit_arithmetic = Some(DitArithmetic::Stored);
        least.kv_type = Some(KvType::Q8_0);
        options.ensure_room(|devices| Engine::new(weights.clone(), devices)?.ensure_fits(&least))?;
    }
    fetch(found, options, listener)
}

/// Chooses a variant, and fetches no weights.
pub fn find(
    model: &Path,
    family: Option<Family>,
    options: &Options,
    mut listener: impl FnMut(Loading),
) -> Result<Found> {
    let opened = LazyCell::new(|| options.open_device());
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
pub fn fetch(found: Found, options: &mut Options, mut listener: impl FnMut(Loading)) -> Result<PathBuf> {
    let local = found.fetch(if options.no_download { Missing::Report } else { Missing::Fetch }, &mut listener)?;
    options.variant = local.variant;
    Ok(local.path)
}

/// Weights that are planned for as those of a download would be. None for speech.
pub fn hollow(Download { variant, design, .. }: &Download) -> Result<Option<Weights>> {
    let types = |component, name: &str, shape: &[usize]| variant.usual_type(component, name, shape);
    design.music3().map(|design| estimate::hollow_music3(&variant.name, design, &types)).transpose()
}
