//! The options for a file's level, rate and tags, which every command that writes audio has.

use std::path::PathBuf;

use anyhow::Result;

use super::{misuse, usage};
use crate::audio::{Cover, Format, Tags};

#[derive(clap::Args)]
#[group(id = "finishing")]
#[command(next_help_heading = "Level, rate and tags")]
pub struct Args {
    /// Bring the audio to this loudness, such as -14 for streaming services
    #[arg(long, value_name = "LUFS", allow_negative_numbers = true, conflicts_with = "normalize")]
    loudness: Option<f32>,
    /// With --loudness, a limiter keeps the true peak under this level [default: -1]
    #[arg(long, value_name = "DB", allow_negative_numbers = true)]
    true_peak: Option<f32>,
    /// Scale the audio so that its highest sample is at this level, in dBFS; this is not loudness
    #[arg(long, value_name = "DB", allow_negative_numbers = true, num_args = 0..=1, default_missing_value = "-1")]
    normalize: Option<f32>,
    /// Resample to this rate, such as 48000
    #[arg(long, value_name = "HZ")]
    sample_rate: Option<u32>,
    /// The title in the file's tags
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    /// The artist in the file's tags
    #[arg(long, value_name = "TEXT")]
    artist: Option<String>,
    /// The album in the file's tags
    #[arg(long, value_name = "TEXT")]
    album: Option<String>,
    /// A JPEG or PNG image of up to 10 MB, for the file's tags
    #[arg(long, value_name = "IMAGE")]
    pub cover: Option<PathBuf>,
    /// Write no tags, not even the lyrics and the note that a model made it
    #[arg(long, conflicts_with_all = ["title", "artist", "album", "cover"])]
    no_tags: bool,
}

impl Args {
    /// `format`, with the level and the rate that were asked for. It is not checked yet.
    pub fn format(&self, mut format: Format) -> Format {
        format.loudness = self.loudness;
        format.true_peak = self.true_peak;
        format.normalize = self.normalize;
        format.sample_rate = self.sample_rate;
        format
    }

    /// Those that were given, or none if the file is to have none at all.
    pub fn tags(&self) -> Result<Option<Tags>> {
        let mut tags = Tags::default();
        tags.title = self.title.clone();
        tags.artist = self.artist.clone();
        tags.album = self.album.clone();
        tags.validate().map_err(misuse)?;
        tags.cover = self.cover.as_ref().map(Cover::read).transpose()?;
        Ok((!self.no_tags).then_some(tags))
    }

    /// Refuses what `--out -` cannot have.
    pub fn check_for_stream(&self) -> Result<()> {
        let given = [
            ("--normalize", self.normalize.is_some()),
            ("--loudness", self.loudness.is_some()),
            ("--title", self.title.is_some()),
            ("--artist", self.artist.is_some()),
            ("--album", self.album.is_some()),
            ("--cover", self.cover.is_some()),
        ];
        match given.iter().find(|(_, is_given)| *is_given) {
            Some((option, _)) => Err(usage(format!("{option} needs a whole file, so it cannot go with --out -"))),
            None => Ok(()),
        }
    }
}
