//! The songs that `eval` and `calibrate` run: built-in prompts, or the user's recipes.

use std::path::PathBuf;

use anyhow::Result;
use m3_api::{Family, Options, session};
use m3_measure::Material;

use crate::terminal::show_loading;

#[derive(clap::Args)]
#[group(id = "material")]
pub struct Args {
    /// A package's folder, or a hub model to fetch: OWNER/NAME[@REVISION][:VARIANT] or its page's address
    /// [default: where m3-convert writes]
    #[arg(long, value_name = "MODEL")]
    pub model: Option<PathBuf>,
    /// Use these songs' text and codes, in place of the built-in prompts
    #[arg(long = "recipe", value_name = "RECIPE", num_args = 1..)]
    pub recipes: Vec<PathBuf>,
    /// The most seconds of each song [default: 15, but for one long song of calibrate's own]
    #[arg(long, value_name = "TIME", value_parser = m3_api::parse_time)]
    pub duration: Option<f64>,
    /// Denoising steps for each window [default: for eval, the recipe's or the preset's; for calibrate, 8]
    #[arg(long, value_name = "N")]
    pub steps: Option<usize>,
}

impl Args {
    pub fn material(&self) -> Material {
        Material { recipes: self.recipes.clone(), duration: self.duration, steps: self.steps }
    }

    /// The folder of the variant that `options` name, once it has been fetched.
    pub fn locate(&self, family: Option<Family>, options: &mut Options) -> Result<PathBuf> {
        session::locate(&self.model.clone().unwrap_or_else(m3_api::default_model_dir), family, options, show_loading())
    }
}
