//! From a client's fields to what a job stores, and from that to the job that a session runs.
//!
//! A client names no file. It sends a recipe, a clip or a cover whole, or points to a take on this server.

use anyhow::{Context, Result, bail, ensure};
use m3_api::audio::{Cover, Tags};
use m3_api::order::json::{self, Fault, Object};
use m3_api::order::{self, Content, Edit, FileOptions, Order, Work};
use m3_api::speech::{self, Voice};
use m3_api::{Destination, Recipe, message};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::catalogue::{Catalogue, MANUAL, Prompter};
use crate::error::{Refusal, in_job};
use crate::job::{Job, take_file};
use crate::queue::Queue;
use crate::record::{Admitted, CLIP_FILE, COVER_FILE, NOTES_FILE, SOURCE_FILE};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Sources {
    /// A song to render again.
    replay: Option<Source>,
    /// A song to keep up to `from`, and go on with.
    r#continue: Option<Source>,
    /// A song whose span between `from` and `to` is drawn again.
    replace: Option<Source>,
    /// With false, an edit's format, level, names and cover are only those that it gives, and not its source's.
    #[schemars(extend("default" = true))]
    inherit: Option<bool>,
}

/// A take on this server, or a whole recipe.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a job and a take, or with a recipe")]
struct Source {
    job: Option<String>,
    #[schemars(range(min = 1), extend("default" = 1))]
    take: Option<usize>,
    // The job keeps it in a file of its own.
    #[serde(skip_serializing)]
    recipe: Option<Object>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct SentCover {
    /// A JPEG or PNG of up to 10 MB, as a data: URL in base64. A job that has one shows true.
    #[schemars(extend("type" = ["string", "boolean", "null"]))]
    cover: Option<Value>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct SentClip {
    /// A clip of the voice to clone, as a data: URL in base64.
    voice_ref: Option<String>,
}

impl Sources {
    fn given(&self) -> Result<Option<(Edit, &Source)>> {
        Edit::one_of([&self.replay, &self.r#continue, &self.replace].map(Option::as_ref))
    }
}

impl Source {
    fn recipe(&self, queue: &Queue) -> Result<Recipe> {
        match (&self.job, &self.recipe) {
            (Some(id), None) => {
                let (job, take) = queue.take(id, self.take.or(Some(1)))?;
                ensure!(job.file(take, "json").exists(), Refusal::missing("that take has no recipe yet"));
                Ok(Recipe::read(job.file(take, "json")).map_err(Refusal::internal)?)
            }
            (None, Some(recipe)) => {
                Recipe::from_json(&serde_json::to_string(recipe)?).context("cannot read the recipe")
            }
            _ => bail!("replay, continue and replace take either a job and a take, or a recipe"),
        }
    }
}

/// Takes `cover` out of a client's fields.
pub fn sent_cover(fields: &mut Object) -> Result<Option<Cover>> {
    let Some(url) = json::take::<SentCover>(fields)?.cover else { return Ok(None) };
    let bytes = url.as_str().and_then(json::data_url).and_then(Result::ok);
    Cover::new(&bytes.ok_or_else(|| Fault::new("cover", "send the cover as data:image/jpeg;base64,..."))?).map(Some)
}

/// What a job was given for its files, with its cover.
pub fn file_options(job: &Job) -> Result<FileOptions> {
    let mut file: FileOptions = job.request()?;
    if job.request::<SentCover>()?.cover.is_some() {
        file.cover = Some(Cover::new(&job.attachment(COVER_FILE)?.context("the job's cover is missing")?)?);
    }
    Ok(file)
}

/// Gives `file` the names and the cover of `tags`, where it has none.
fn inherit(file: &mut FileOptions, tags: Tags) {
    file.title = file.title.take().or(tags.title);
    file.artist = file.artist.take().or(tags.artist);
    file.album = file.album.take().or(tags.album);
    file.cover = file.cover.take().or(tags.cover);
}

/// Leaves a recipe as if its audio had never been given a format, a level, names or a cover.
fn forget_file(recipe: &mut Recipe) {
    (recipe.sample_format, recipe.sample_rate) = (None, None);
    (recipe.normalize_db, recipe.loudness_lufs, recipe.true_peak_db) = (None, None, None);
    if let Some(tags) = &mut recipe.tags {
        (tags.title, tags.artist, tags.album, tags.cover_sha256) = (None, None, None, None);
    }
}

impl Catalogue {
    /// Checks a new job, and fills in what depends on chance or on the server's options, so that it runs the same after a
    /// restart.
    pub fn admit(&self, mut fields: Object, queue: &Queue) -> Result<Admitted> {
        let mut order = Order::take(self.package.family, &mut fields)?;
        order.file.cover = sent_cover(&mut fields)?;
        let mut attachments = Vec::new();
        let mut stored = Object::new();
        match &mut order.content {
            Content::Song(song) => {
                let sources: Sources = json::take(&mut fields)?;
                json::ensure_empty(&fields, MANUAL)?;
                if let Some((edit, source)) = sources.given()? {
                    let (mut recipe, inherits) = (source.recipe(queue)?, sources.inherit != Some(false));
                    if !inherits {
                        forget_file(&mut recipe);
                    }
                    let named = recipe.tags.clone().unwrap_or_default();
                    // The job's own come first, as it may have been renamed since its recipe was written.
                    let parent = source.job.as_ref().and_then(|id| file_options(&*queue.get(id).ok()?).ok());
                    if let Some(mut tags) = parent.filter(|_| inherits).and_then(|file| file.given_tags().ok()?) {
                        // An empty title, since the recipe's would stand in for none.
                        tags.title = tags.title.or(named.title.as_ref().map(|_| String::new()));
                        inherit(&mut order.file, tags);
                    }
                    inherit(&mut order.file, Tags::named(named.title, named.artist, named.album));
                    attachments.push((SOURCE_FILE, recipe.to_json().into()));
                    let job = source.job.as_ref().and_then(|id| queue.get(id).ok());
                    let take = source.take.unwrap_or(1).saturating_sub(1);
                    let lrc = job.and_then(|job| m3_files::read_text(&job.file(take, "lrc")).ok());
                    song.source = Some(order::Source { edit, recipe, path: None, lrc });
                    // The job keeps the whole lyrics and the times, as its source may be deleted before it runs.
                    let notes = String::from_iter(song.place()?.iter().map(|notice| notice.worded(in_job) + "\n"));
                    attachments.extend((!notes.is_empty()).then(|| (NOTES_FILE, notes.into())));
                }
                song.offered_adapters = Some(self.adapters());
                stored = json::object(sources);
            }
            Content::Speech(speech) => {
                let SentClip { voice_ref } = json::take(&mut fields)?;
                json::ensure_empty(&fields, MANUAL)?;
                if let Some(url) = voice_ref {
                    let sent = "send it as data:audio/wav;base64,...; this server opens no path and no other URL";
                    let read = |bytes: Vec<u8>| Ok((Voice::decode(bytes.clone())?, bytes));
                    let clip = json::data_url(&url).context(sent).and_then(|bytes| read(bytes?));
                    let (voice, bytes) = clip.context("cannot use the reference clip")?;
                    speech.clip = Some(voice);
                    attachments.push((CLIP_FILE, bytes));
                }
                speech.voices = self.voices.clone();
            }
        }
        stored.extend(order.fields());
        stored.insert("cover".into(), order.file.cover.as_ref().map(|_| true).into());
        attachments.extend(order.file.cover.as_ref().map(|cover| (COVER_FILE, cover.bytes().into())));

        let order::Job { work, options, .. } = self.package.resolve(order)?;
        match (&self.prompter, &work) {
            (Prompter::Songs(prompter), Work::Song(request)) => {
                prompter.prompt(request)?;
                let wordless =
                    request.sung_lyrics().is_none().then_some("the song has no words to sync; leave out lrc");
                if let Some(why) = self.cannot_sync.as_deref().or(wordless).filter(|_| request.lrc) {
                    bail!(Refusal::field("lrc", why));
                }
                stored.insert("caption".into(), request.caption.clone().into());
                stored.insert("lyrics".into(), request.lyrics.clone().into());
            }
            (Prompter::Speech(prompter), Work::Speech(request)) => drop(prompter.pieces(request)?),
            _ => unreachable!("the order is of the package's family"),
        }
        let seeds = work.seeds();
        stored.insert("seed".into(), seeds[0].into());
        stored.insert("variant".into(), options.variant.into());
        stored.insert("precision".into(), options.precision.to_string().into());
        Ok(Admitted { fields: stored, seeds, attachments, submission: None, song: None })
    }

    /// What a stored job is to make. Speech that the server was stopped in goes on from its recipe.
    pub fn resolve(&self, job: &Job) -> Result<order::Job> {
        let mut order = Order::take(self.package.family, &mut job.request()?)?;
        order.file = file_options(job)?;
        match &mut order.content {
            Content::Song(song) => {
                if let Some((edit, Source { job: id, take, .. })) = job.request::<Sources>()?.given()? {
                    let json = job.attachment(SOURCE_FILE)?.with_context(|| format!("{SOURCE_FILE} is missing"))?;
                    let name = take_file(take.unwrap_or(1).saturating_sub(1), "json");
                    let path = id.as_ref().map(|id| job.folder.with_file_name(id).join(name));
                    song.source = Some(order::Source {
                        edit,
                        recipe: Recipe::from_json(&String::from_utf8(json)?)?,
                        path,
                        lrc: None,
                    });
                    song.overrides.seed.take_if(|_| edit == Edit::Replay);
                }
                // A stored job shows the lyrics and the seed that it came to have.
                song.overrides.instrumental = false;
                song.offered_adapters = Some(self.adapters());
            }
            Content::Speech(speech) => {
                let audio = job.file(0, order.file.given_format().container.extension());
                let saved = Destination::recipe_of(self.package.family, &audio);
                speech.replay = job.call.is_none().then(|| speech::Recipe::read(saved).ok()).flatten();
                if speech.replay.is_some() {
                    speech.overrides = Default::default();
                } else {
                    speech.clip = job.attachment(CLIP_FILE)?.map(Voice::decode).transpose()?;
                    speech.voices = self.voices.clone();
                }
            }
        }
        let mut resolved = self.package.resolve(order)?;
        if let Some(notes) = resolved.source.as_ref().map(|_| job.attachment(NOTES_FILE)).transpose()?.flatten() {
            resolved.notices.extend(String::from_utf8(notes)?.lines().map(|note| message!(Text, note)));
        }
        if let Work::Speech(request) = &mut resolved.work {
            request.live = job.call.as_ref().is_some_and(|call| call.is_streamed);
            // In the job's folder, they go when the job does. The recipe that a client gets has only their hashes.
            request.keep_voices = true;
        }
        let takes = job.look(|state| state.record.takes.len());
        ensure!(resolved.work.seeds().len() == takes, "its record has the wrong number of takes");
        Ok(resolved)
    }
}
