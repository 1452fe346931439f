//! A new title for a finished file, whose audio is not encoded again.

use std::fs::File;
use std::io::Seek;

use anyhow::Result;
use lofty::prelude::{Accessor, TagExt, TaggedFileExt};
use lofty::probe::Probe;

use super::write::options;

/// Changes each kind of tag that the file has, in place.
pub fn retitle(file: &mut File, title: Option<&str>) -> Result<()> {
    file.rewind()?;
    for mut tag in Probe::new(&mut *file).guess_file_type()?.read()?.tags().iter().cloned() {
        match title {
            Some(title) => tag.set_title(title.into()),
            None => tag.remove_title(),
        }
        file.rewind()?;
        tag.save_to(file, options())?;
    }
    Ok(())
}
