//! From the model that a user names to a package, with a look at any download first.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use m3_model::hub::{Address, Found};
use m3_model::{Weights, folders};
use m3_runtime::estimate;
use m3_runtime::music3::Engine;
use tempfile::TempDir;

use super::Package;
use crate::order::LoadOptions;
use crate::{DitArithmetic, Family, KvType, Loading, Message, Options, Preview, Request, demo, locate};

/// The model that a user asks for.
#[derive(Clone, Copy)]
pub enum ModelName<'a> {
    /// Where `m3-convert` writes by default.
    Default,
    /// The built-in toy.
    Demo,
    /// As for [`Model::locate`](crate::Model::locate).
    Named(&'a Path),
}

/// A model whose variant has been chosen, and whose weights may have yet to be fetched.
pub struct Located {
    /// The folder or the address.
    pub name: PathBuf,
    found: Found,
    family: Option<Family>,
    demo: Option<Arc<TempDir>>,
}

impl Located {
    /// With no `family`, a named model may be of either, and any other is for songs.
    pub fn find(
        model: ModelName,
        family: Option<Family>,
        options: &Options,
        listener: impl FnMut(Loading),
    ) -> Result<Self> {
        let usual = family.unwrap_or(Family::Music3);
        let demo = matches!(model, ModelName::Demo).then(|| demo::package(usual)).transpose()?;
        let name = match (model, &demo) {
            (ModelName::Named(name), _) => name.into(),
            (_, Some(demo)) => demo.path().into(),
            _ => folders::package(usual),
        };
        Ok(Self { found: locate::find(&name, family, options, listener)?, name, family, demo: demo.map(Arc::new) })
    }

    /// Weights that are planned for as those of a song model's download would be, and its bytes.
    fn hollow(&self, mut listener: impl FnMut(Loading)) -> Result<Option<(Weights, u64)>> {
        let Some(download) = self.found.download(&mut listener)? else { return Ok(None) };
        let Some(design) = download.design.music3() else { return Ok(None) };
        let types = |component, name: &str, shape: &[usize]| download.variant.usual_type(component, name, shape);
        Ok(Some((estimate::hollow_music3(&download.variant.name, design, &types)?, download.bytes)))
    }

    /// What a request would take and whether it would fit, if the model has yet to be fetched.
    pub fn preview(
        &self,
        options: &Options,
        request: &Request,
        listener: impl FnMut(Loading),
        notify: impl FnMut(&Message),
    ) -> Result<Option<(Preview, Result<()>)>> {
        let Some((weights, bytes)) = self.hollow(listener)? else { return Ok(None) };
        let request = estimate::stand_in(request)?;
        let engine = crate::model::open_engine(weights, options, &request, notify)?;
        Ok(Some((Preview::new(&engine, &request, Some(bytes))?, engine.ensure_fits(&request))))
    }

    /// Fetches what is missing, and sets `options.variant` to the variant that was found.
    pub fn fetch(self, load: &LoadOptions, options: &mut Options, listener: impl FnMut(Loading)) -> Result<Package> {
        let is_named = load.variant.is_some() || Address::parse(&self.name)?.is_some_and(|it| it.variant.is_some());
        let mut package = Package::new(locate::fetch(self.found, options, listener)?, load.clone());
        package.variant = options.variant.clone();
        package.load.variant = options.variant.clone().filter(|_| is_named);
        package.demo = self.demo;
        // Opening it as the family that was asked for says what it is, and what to do.
        package.family = self.family.unwrap_or(package.family);
        Ok(package)
    }
}

impl Package {
    /// Finds a model for a front end that knows no request yet. It fetches none with which the device could make no song.
    pub fn find(
        model: ModelName,
        family: Option<Family>,
        load: &LoadOptions,
        mut listener: impl FnMut(Loading),
    ) -> Result<Self> {
        let mut options = load.options();
        let located = Located::find(model, family, &options, &mut listener)?;
        if !options.no_download
            && let Some((weights, _)) = located.hollow(&mut listener)?
        {
            let mut least = Request::new("a", "a");
            least.settings.duration = Some(1.0);
            least.dit_arithmetic = Some(DitArithmetic::Stored);
            least.kv_type = Some(KvType::Q8_0);
            m3_hardware::ensure_room(&options, |devices| Engine::new(weights.clone(), devices)?.ensure_fits(&least))?;
        }
        located.fetch(load, &mut options, listener)
    }
}
