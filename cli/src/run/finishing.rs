//! The options for a file's level, rate and tags, which every command that writes audio has.

use std::path::PathBuf;

use anyhow::Result;
use m3_api::audio::Cover;
use m3_api::order::FileOptions;

use super::flags::Flags;
use super::usage;

#[derive(clap::Args)]
#[group(id = "finishing")]
#[command(next_help_heading = "Level, rate and tags")]
#[command(mut_arg("normalize", |arg| arg.num_args(0..=1).default_missing_value("-1").conflicts_with("loudness")))]
pub struct Args {
    #[command(flatten)]
    file: Flags<FileOptions>,
    /// A JPEG or PNG image of up to 10 MB, for the file's tags
    #[arg(long, value_name = "IMAGE")]
    pub cover: Option<PathBuf>,
    /// Write no tags, not even the lyrics and the note that a model made it
    #[arg(long, conflicts_with_all = ["title", "artist", "album", "cover", "tag"])]
    no_tags: bool,
    /// Discard any file that the output replaces, which otherwise moves to m3-replaced/ beside it
    #[arg(long, help_heading = "Output")]
    pub overwrite: bool,
}

impl Args {
    /// With the cover read. A stream refuses what needs a whole file.
    pub fn read(&self, is_stream: bool) -> Result<FileOptions> {
        let mut file = self.file.0.clone();
        let whole = [
            ("--normalize", file.normalize.is_some()),
            ("--loudness", file.loudness.is_some()),
            ("--title", file.title.is_some()),
            ("--artist", file.artist.is_some()),
            ("--album", file.album.is_some()),
            ("--tag", file.tag.is_some()),
            ("--cover", self.cover.is_some()),
        ];
        if let Some((option, _)) = whole.iter().find(|&&(_, is_given)| is_given && is_stream) {
            return Err(usage(format!("{option} needs a whole file, so it cannot go with --out -")));
        }
        file.cover = self.cover.as_ref().map(Cover::read).transpose()?;
        file.tags = self.no_tags.then_some(false);
        Ok(file)
    }
}
