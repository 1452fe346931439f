//! A whole take as a file for release. It is encoded into a file with no name, on a thread of its own, and sent from there.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::sync::{Arc, Weak};

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{AppendHeaders, IntoResponse};
use m3_api::audio::{Container, Format, Tags, export_into};
use m3_api::order::FileOptions;
use m3_api::order::json::{self, Object};

use super::{OfTake, Server, audio, body};
use crate::catalogue::MANUAL;
use crate::error::{Refusal, Reply, in_job};
use crate::job::Job;
use crate::orders::{file_options, sent_cover};

pub async fn export(State(server): Server, OfTake(job, take): OfTake, request: Request) -> Reply {
    let read = move |_: &_, body| wanted(&job, take, body).map(|(format, tags)| (job, format, tags));
    let (job, format, tags) = body::handle(server.clone(), request, in_job, read).await?;
    let client = Arc::new(());
    let waits = Arc::downgrade(&client);
    let encode = move || {
        let file = tempfile::tempfile_in(&job.folder)?;
        let source = job.file(take, audio::container(&job)?.extension());
        let name = job.folder.join("export");
        let warnings = export_into(&source, Awaited(file.try_clone()?, waits), &name, format, tags.as_ref())?;
        let warnings = Vec::from_iter(warnings.iter().map(|it| super::warning(it.worded(in_job))));
        anyhow::Ok((AppendHeaders(warnings), audio::all_of(file, audio::media_type(format.container))?).into_response())
    };
    server.exports.spawn_blocking(encode).await.map_err(Refusal::internal)?.map_err(Refusal::internal)
}

fn wanted(job: &Job, take: usize, mut body: Object) -> Result<(Format, Option<Tags>)> {
    let mut wanted: FileOptions = json::take(&mut body)?;
    wanted.cover = sent_cover(&mut body)?;
    json::ensure_empty(&body, MANUAL)?;
    let is_done = job.look(|state| state.record.takes[take].done);
    ensure!(is_done, Refusal::new(StatusCode::CONFLICT, "that take is not whole"));
    let own = audio::container(job)?;
    let bare = Refusal::new(StatusCode::CONFLICT, "that take is bare samples; replay it in another format");
    ensure!(own != Container::Pcm, bare);
    wanted.format.get_or_insert(own);
    let format = wanted.given_format();
    let wants_tags = wanted.tags.take();
    let given = wanted.given_tags()?.unwrap_or_default();
    let own_tags = file_options(job)?.given_tags()?;
    let has_tags = wants_tags.unwrap_or(own_tags.is_some() || given != Tags::default());
    let mut tags = given.or(own_tags.unwrap_or_default());
    // The file may still have a title that the job no longer has.
    tags.title.get_or_insert_default();
    format.validate()?;

    Ok((format, has_tags.then_some(tags)))
}

/// A file that refuses more once its client has hung up, which ends the work.
struct Awaited(File, Weak<()>);

impl Write for Awaited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush().and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.upgrade().map(drop).ok_or(io::ErrorKind::BrokenPipe.into())
    }
}

impl Seek for Awaited {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}
