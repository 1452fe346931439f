//! A new title for a finished file, whose audio is not encoded again.

use std::fs::File;
use std::io::Seek;

use anyhow::{Result, bail};
use lofty::aac::AacFile;
use lofty::config::ParseOptions;
use lofty::file::FileType;
use lofty::flac::FlacFile;
use lofty::iff::wav::WavFile;
use lofty::mp4::Mp4File;
use lofty::mpeg::MpegFile;
use lofty::ogg::OpusFile;
use lofty::prelude::{Accessor, AudioFile};
use lofty::probe::Probe;

use super::write::options;

/// Changes each kind of tag that the file has, in place.
pub fn retitle(file: &mut File, title: Option<&str>) -> Result<()> {
    file.rewind()?;
    // By each format's own types, as lofty's general one drops the names that it does not know.
    match Probe::new(&mut *file).guess_file_type()?.file_type() {
        Some(FileType::Aac) => change(file, |it: &mut AacFile| set(it.id3v2_mut(), title)),
        Some(FileType::Flac) => change(file, |it: &mut FlacFile| set(it.vorbis_comments_mut(), title)),
        Some(FileType::Mp4) => change(file, |it: &mut Mp4File| set(it.ilst_mut(), title)),
        Some(FileType::Mpeg) => change(file, |it: &mut MpegFile| set(it.id3v2_mut(), title)),
        Some(FileType::Opus) => change(file, |it: &mut OpusFile| set(Some(it.vorbis_comments_mut()), title)),
        Some(FileType::Wav) => change(file, |it: &mut WavFile| {
            set(it.id3v2_mut(), title);
            set(it.riff_info_mut(), title);
        }),
        _ => bail!("it is not a kind of file that m3 writes tags in"),
    }
}

fn change<F: AudioFile>(file: &mut File, edit: impl FnOnce(&mut F)) -> Result<()> {
    file.rewind()?;
    let mut parsed = F::read_from(file, ParseOptions::new().read_properties(false))?;
    edit(&mut parsed);
    file.rewind()?;
    Ok(parsed.save_to(file, options())?)
}

fn set(tag: Option<&mut impl Accessor>, title: Option<&str>) {
    match (tag, title) {
        (Some(tag), Some(title)) => tag.set_title(title.into()),
        (Some(tag), None) => tag.remove_title(),
        (None, _) => {}
    }
}
