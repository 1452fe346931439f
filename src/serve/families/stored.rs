//! The common fields of a job that is stored in a folder.

use anyhow::{Context, Result};

use crate::audio::{Cover, Tags};
use crate::order::{Common, fields};
use crate::serve::job::Job;

/// In a job's folder.
pub const COVER_FILE: &str = "cover";

impl Common {
    pub(in crate::serve) fn of(job: &Job) -> Result<Self> {
        job.look(|state| fields::read(&state.record.request))
    }

    /// Makes these the job's, as it is stored.
    pub(in crate::serve) fn keep(&mut self, tags: &Tags) {
        self.title = tags.title.clone();
        self.artist = tags.artist.clone();
        self.album = tags.album.clone();
        self.cover = tags.cover.as_ref().map(|_| true.into());
    }

    /// Those that a job was given, or none if its files are to have none.
    pub(in crate::serve) fn tags_of(job: &Job) -> Result<Option<Tags>> {
        let common = Self::of(job)?;
        if common.tags == Some(false) {
            return Ok(None);
        }
        let mut tags = common.names();
        if common.cover.is_some() {
            tags.cover = Some(Cover::new(&job.attachment(COVER_FILE)?.context("the job's cover is missing")?)?);
        }
        Ok(Some(tags))
    }
}
