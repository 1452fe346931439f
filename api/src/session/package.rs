//! A package on disk, and the defaults that hold for it.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use m3_model::package;
use tempfile::TempDir;

use crate::order::{Job, LoadOptions, Order};
use crate::{Family, Field, Options, message};

/// A folder of variants, with the options that it was opened with. Clones are cheap, and can go to other threads.
#[derive(Clone)]
pub struct Package {
    /// The folder.
    pub dir: PathBuf,
    /// The kind of model in it.
    pub family: Family,
    pub(super) load: LoadOptions,
    /// For jobs that come to no other.
    pub(super) variant: Option<String>,
    /// The demo's package lasts as long as its folder is held.
    pub(super) demo: Option<Arc<TempDir>>,
}

impl Package {
    /// What is amiss with the folder shows when a [`Session`](super::Session) opens it.
    pub fn new(dir: impl Into<PathBuf>, load: LoadOptions) -> Self {
        let dir = dir.into();
        Self { family: package::family(&dir), dir, variant: load.variant.clone(), load, demo: None }
    }

    /// Those of a job that asks for nothing.
    pub fn default_options(&self) -> Options {
        let mut options = self.load.options();
        options.variant = self.variant.clone();
        options
    }

    /// Whether it is the built-in toy, converted for this run.
    pub fn is_demo(&self) -> bool {
        self.demo.is_some()
    }

    /// Their names, with the default first.
    pub fn variants(&self) -> Result<Vec<String>> {
        let others = crate::variants(&self.dir)?.into_iter().filter(|name| Some(name) != self.variant.as_ref());
        Ok(self.variant.clone().into_iter().chain(others).collect())
    }

    /// What to tell users in place of the real model's licence, if it is a toy.
    pub fn toy_notice(&self) -> Option<&'static str> {
        package::toy_notice(&self.dir, self.variant.as_deref())
    }

    /// What users must be told of the model: its licence, or that it is a toy.
    pub fn notice(&self) -> &'static str {
        self.toy_notice().unwrap_or(crate::licence(self.family))
    }

    /// Does what [`Order::resolve`] does, and settles the variant: a recipe's counts only if the package has it.
    pub fn resolve(&self, order: Order) -> Result<Job> {
        let mut job = order.resolve(&self.load)?;
        let Options { variant, preferred_variant, .. } = &mut job.options;
        let variants = self.variants()?;
        let unknown = || message!(Invalid, Field::Variant, format!(" must be one of: {}", variants.join(", ")));
        *variant = variant.take().map(|name| package::or_calibrated(&variants, &name).into());
        ensure!(variant.as_ref().is_none_or(|name| variants.contains(name)), unknown());
        let of_recipe = preferred_variant.take().filter(|name| variants.contains(name));
        *variant = variant.take().or(of_recipe).or(self.variant.clone());
        Ok(job)
    }
}
