//! The recipe of some speech: all that it takes to finish it, to make it again, or to redo a piece.
//!
//! A book has hundreds of megabytes of codes, so the file is JSON Lines and is only ever added to. A header, the voices
//! and the pieces come first, and then a take for each piece as it is drawn. A later line overrules an earlier one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use m3_audio::{Container, Format, Tags};
use m3_files::{name_of, sha256};
use m3_kernels::{Device, Precision};
use m3_message::{Field, Message, message};
use m3_model::higgs::Weights;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::delay::Codes;
use super::request::{Cast, Request};
use super::saved_voice::SavedVoice;
use super::script::{Passage, Role, Script};
use super::voice::Reference;
use crate::arithmetic::{Backend, KvType};

pub const FORMAT: u32 = 2;

/// The longest line holds a cover.
const MAX_LINE_BYTES: u64 = 32 << 20;
const MAX_PAUSE_SECONDS: f32 = 60.0;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    m3_speech_recipe: u32,
    made_by: String,
    pieces: usize,
    end_pause_s: f32,
    #[serde(flatten)]
    sampling: Sampling,
    variant: String,
    /// The SHA-256 of each of the variant's files, where the package lists it.
    files: BTreeMap<String, Option<String>>,
    /// `OWNER/NAME@COMMIT`, if they came from the hub.
    #[serde(skip_serializing_if = "Option::is_none")]
    hub: Option<String>,
    backend: Backend,
    precision: Precision,
    kv_type: KvType,
    /// Of the pieces, the voices and the sampling, to know the same request by.
    request_sha256: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Sampling {
    seed: u64,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    max_rows: usize,
}

impl Sampling {
    fn of(&Request { seed, temperature, top_k, top_p, max_rows, .. }: &Request) -> Self {
        Self { seed, temperature, top_k, top_p, max_rows }
    }
}

/// The codes that were kept for a piece.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Take {
    /// The piece's, from 1.
    pub number: usize,
    /// How many the piece has had, this and any later bad ones included.
    pub draws: u32,
    pub ended: bool,
    /// Part of the hash of what it says, by which an edit of its piece is known. Format 1 has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text_sha256: Option<String>,
    pub codes: Vec<Codes>,
    #[serde(skip)]
    pub prompt_tokens: usize,
    #[serde(skip)]
    pub kept_tokens: usize,
}

/// What a run sets out to draw, if that is not what the header says. It holds until the audio is whole.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The pieces to redo, from 1.
    redo: BTreeSet<usize>,
    #[serde(flatten)]
    sampling: Sampling,
}

/// How a run wrote its audio, so that the next can write the same bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Output {
    pub speed: Option<f32>,
    #[serde(flatten)]
    pub format: Format,
    #[serde(flatten)]
    pub tags: Tags,
    /// The name of their file, if it is beside the recipe.
    pub subtitles: Option<String>,
    /// Of the line that `m3-run batch` made it for, by which a later run knows that the line is done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_sha256: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Line {
    Voice(SavedVoice),
    Piece {
        number: usize,
        text: String,
        voice: Role,
        pause_s: f32,
        heading: bool,
    },
    Take(Take),
    Run(Run),
    /// A run begins to write this.
    Output(Box<Output>),
    /// The audio file is whole.
    Done {
        #[serde(skip_serializing_if = "Option::is_none")]
        audio_sha256: Option<String>,
    },
}

impl Line {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain data") + "\n"
    }
}

impl Take {
    pub fn hash_of(piece: &Passage) -> Option<String> {
        Some(sha256(&piece.text)[..8].into())
    }

    /// The take as a clip. Cut short, it has not said its text.
    pub fn as_reference(&self, script: &Script) -> Reference {
        let transcript = if self.ended { &script.pieces[self.number - 1].text[..] } else { "" };
        Reference { transcript: transcript.into(), codes: self.codes.clone() }
    }
}

impl Header {
    pub fn new(
        weights: &Weights,
        device: &Device,
        kv_type: KvType,
        request: &Request,
        script: &Script,
        cast: &Cast,
    ) -> Self {
        let sampling @ Sampling { temperature, top_k, top_p, max_rows, .. } = Sampling::of(request);
        let voices = Vec::from_iter(cast.iter().map(|(role, voice)| (role, voice.source.hash(), &voice.transcript)));
        let all = (&script.pieces, script.end_pause_s, voices, temperature, top_k, top_p, max_rows);
        Self {
            m3_speech_recipe: FORMAT,
            made_by: format!("m3 {}", env!("CARGO_PKG_VERSION")),
            pieces: script.pieces.len(),
            end_pause_s: script.end_pause_s,
            sampling,
            variant: weights.name().into(),
            files: weights.files().map(|file| (file.name.clone(), file.sha256.clone())).collect(),
            hub: weights.hub_address(),
            backend: Backend::of(device),
            precision: device.precision(),
            kv_type,
            request_sha256: sha256(serde_json::to_vec(&all).expect("plain data")),
        }
    }

    fn model(&self) -> Value {
        // A file may have been renamed since.
        let files = BTreeSet::from_iter(self.files.iter().map(|(name, hash)| hash.as_ref().unwrap_or(name)));
        json!([self.variant, files, self.backend, self.precision, self.kv_type])
    }

    /// Whether they have the same text, voices and sampling, and whether they have the same weights and arithmetic.
    pub fn likeness(&self, other: &Self) -> (bool, bool) {
        (self.request_sha256 == other.request_sha256, self.model() == other.model())
    }

    /// A notice, if `now` has other weights or arithmetic.
    pub fn difference(&self, now: &Self) -> Option<Message> {
        let Self { variant, backend, precision, kv_type, .. } = self;
        let then = format!("variant {variant} on {backend}, in the {precision} precision with a {kv_type} cache");
        let notice = format!("the recipe was made with other weights or arithmetic ({then}), so samples may differ");
        (self.model() != now.model()).then(|| message!(Mismatch, notice))
    }

    /// The lines before any take.
    pub fn opening(&self, script: &Script, voices: Vec<SavedVoice>) -> String {
        let piece =
            |(number, Passage { text, voice, pause_s, heading })| Line::Piece { number, text, voice, pause_s, heading };
        let lines = voices.into_iter().map(Line::Voice).chain((1..).zip(script.pieces.iter().cloned()).map(piece));
        lines.fold(serde_json::to_string(self).expect("plain data") + "\n", |json, line| json + &line.to_json())
    }
}

/// A recipe's file, which has been checked. Its codes stay on disk, and clones are cheap.
#[derive(Clone)]
pub struct Recipe(Arc<Contents>);

struct Contents {
    path: PathBuf,
    file: Mutex<BufReader<File>>,
    /// Without a last line that was cut off as it was written.
    len: u64,
    header: Header,
    script: Arc<Script>,
    voices: BTreeMap<Role, SavedVoice>,
    /// Those of them that are on this machine.
    cast: Cast,
    /// By piece, where its latest take is in the file, and its draws.
    takes: BTreeMap<usize, (u64, u32)>,
    /// The pieces whose latest take says something else.
    edited: BTreeSet<usize>,
    /// One that was stopped, and the pieces that it has yet to redo.
    stopped: Option<(Run, BTreeSet<usize>)>,
    output: Option<Box<Output>>,
    is_finished: bool,
    audio_sha256: Option<String>,
    has_redos: bool,
}

fn read_line(file: &mut BufReader<File>) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    file.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    ensure!((line.len() as u64) < MAX_LINE_BYTES, "it has a line of over {MAX_LINE_BYTES} bytes");
    Ok(line)
}

fn read_header(line: &[u8]) -> Result<Header> {
    let value: Value =
        serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line)).unwrap_or_default();
    match value["m3_speech_recipe"].as_u64() {
        Some(1 | 2) => Header::deserialize(value).context("line 1"),
        Some(format) => bail!("it has format {format}, and this release reads up to {FORMAT}; update m3"),
        None => bail!("it is not a recipe of speech; give the .jsonl file that `m3-run speak` wrote beside the audio"),
    }
}

impl Contents {
    fn read(file: File, path: &Path) -> Result<Self> {
        let mut file = BufReader::new(file);
        let first = read_line(&mut file)?;
        let (header, mut len) = (read_header(&first)?, first.len() as u64);
        let mut script = Script { end_pause_s: header.end_pause_s, ..Script::default() };
        let mut voices = BTreeMap::new();
        let mut takes = BTreeMap::new();
        let mut edited = BTreeSet::new();
        let mut output = None;
        let mut is_finished = false;
        let mut audio_sha256 = None;
        let mut has_redos = false;
        let mut stopped: Option<(Run, BTreeSet<usize>)> = None;
        for number in 2.. {
            let line = read_line(&mut file)?;
            match serde_json::from_slice(&line) {
                Err(_) if !line.ends_with(b"\n") => break,
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(error) => bail!("line {number} is damaged ({error}); mend or delete that line"),
                Ok(Line::Voice(voice)) => drop(voices.insert(voice.name.clone(), voice)),
                Ok(Line::Piece { number: own, text, voice, pause_s, heading }) => {
                    ensure!(own == script.pieces.len() + 1, "line {number} has piece {own} out of turn");
                    ensure!(
                        voice.is_none() || voices.contains_key(&voice),
                        "line {number} names a voice that has no line"
                    );
                    script.pieces.push(Passage { text, voice, pause_s, heading });
                }
                Ok(Line::Take(Take { number: own, draws, text_sha256, .. })) => {
                    let is_sound = (1..=script.pieces.len()).contains(&own) && (1..1 << 30).contains(&draws);
                    ensure!(is_sound, "line {number} is not the take of any piece");
                    has_redos |= takes.insert(own - 1, (len, draws)).is_some();
                    edited.remove(&(own - 1));
                    edited.extend(
                        (text_sha256.is_some() && text_sha256 != Take::hash_of(&script.pieces[own - 1]))
                            .then_some(own - 1),
                    );
                    stopped.iter_mut().for_each(|(_, left)| _ = left.remove(&(own - 1)));
                }
                Ok(Line::Run(run)) => {
                    let is_sound = run.redo.iter().all(|own| (1..=script.pieces.len()).contains(own));
                    ensure!(is_sound, "line {number} redoes a piece that there is not");
                    stopped = Some((run.clone(), run.redo.iter().map(|own| own - 1).collect()));
                }
                Ok(Line::Output(latest)) => (output, is_finished) = (Some(latest), false),
                Ok(Line::Done { audio_sha256: hash }) => {
                    stopped = None;
                    is_finished = true;
                    audio_sha256 = hash;
                }
            }
            len += line.len() as u64;
        }
        ensure!(script.pieces.len() == header.pieces, "it has {} of its {} pieces", script.pieces.len(), header.pieces);
        let mut pauses = script.pieces.iter().map(|piece| piece.pause_s).chain([script.end_pause_s]);
        ensure!(
            pauses.all(|pause| (0.0..=MAX_PAUSE_SECONDS).contains(&pause)),
            "a pause is not from 0 to {MAX_PAUSE_SECONDS} s"
        );
        Ok(Self {
            path: path.into(),
            file: file.into(),
            len,
            header,
            script: script.into(),
            cast: voices.iter().filter_map(|(role, saved)| Some((role.clone(), saved.voice()?))).collect(),
            voices,
            takes,
            edited,
            stopped,
            output,
            is_finished,
            audio_sha256,
            has_redos,
        })
    }
}

impl Recipe {
    /// Where the recipe of an audio file is: `chapter.flac.jsonl` for `chapter.flac`.
    pub fn path_for(audio: impl AsRef<Path>) -> PathBuf {
        let mut path = audio.as_ref().as_os_str().to_owned();
        path.push(".jsonl");
        path.into()
    }

    /// Reads a recipe of this or any earlier release.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || Self::checked(File::open(path)?, path);
        read().with_context(|| format!("cannot read the recipe {}", path.display()))
    }

    /// Reads one from the text of its file.
    pub fn from_text(text: &str) -> Result<Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(text.as_bytes()).and_then(|()| file.rewind())?;
        Self::checked(file, Path::new("")).context("cannot read the recipe")
    }

    fn checked(file: File, path: &Path) -> Result<Self> {
        let recipe = Self(Contents::read(file, path)?.into());
        // As text, since the fault is in the file and not in any option.
        recipe.replay().check_settings().map_err(|error| anyhow!("its settings are out of range: {error}"))?;
        Ok(recipe)
    }

    /// The text of its whole lines.
    pub fn to_text(&self) -> Result<String> {
        Ok(self.with_lines(|lines| Ok(io::read_to_string(lines)?))?.trim_end().to_owned() + "\n")
    }

    /// Hands its whole lines to `read`.
    pub fn with_lines<T>(&self, read: impl FnOnce(&mut dyn BufRead) -> Result<T>) -> Result<T> {
        let mut file = self.0.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.rewind()?;
        read(&mut (&mut *file).take(self.0.len))
    }

    /// A request for this speech again. Pieces that were saved are not drawn anew unless their text was edited, and the
    /// others come out as they would have. The recipe has its own text and voices, so the request's are not used.
    pub fn replay(&self) -> Request {
        let stopped = self.0.stopped.clone().map(|(run, left)| (run.sampling, left));
        let (Sampling { seed, temperature, top_k, top_p, max_rows }, mut redo) =
            stopped.unwrap_or((self.0.header.sampling, BTreeSet::new()));
        redo.extend(&self.0.edited);
        let speed = self.0.output.as_ref().and_then(|output| output.speed).unwrap_or(1.0);
        let recipe = Some(self.clone());
        Request { redo, seed, temperature, top_k, top_p, max_rows, speed, live: false, recipe, ..Request::new("") }
    }

    /// The lines that let a later run finish what `request` begins, if any are needed.
    pub(super) fn intent(&self, request: &Request, mut voices: Vec<SavedVoice>) -> String {
        let is_hidden = |role: &Role| self.0.voices[role].sha256.is_some();
        voices.retain(|it| !self.0.cast.contains_key(&it.name) || request.keep_voices && is_hidden(&it.name));
        let run =
            |it: &Request| Run { redo: it.redo.iter().map(|piece| piece + 1).collect(), sampling: Sampling::of(it) };
        let run = Some(run(request)).filter(|it| *it != run(&self.replay()));
        voices.into_iter().map(Line::Voice).chain(run.map(Line::Run)).map(|line| line.to_json()).collect()
    }

    /// What the user should know of the `voices` that stand in for those which are not on this machine.
    pub(super) fn notices(&self, request: &Request, voices: &[SavedVoice]) -> Vec<Message> {
        let of_missing = |own: &SavedVoice| {
            let name = own.name.as_ref().or(own.clip.as_ref()).map(|name| format!(" {name}")).unwrap_or_default();
            match voices.iter().find(|voice| voice.name == own.name) {
                Some(given) => (given.hash() != own.sha256).then(|| {
                    let other = format!(
                        "the clip for the recipe's voice{name} gives other codes or words than the one that it had"
                    );
                    message!(Mismatch, other, ", so new pieces may sound like someone else")
                }),
                None => request.keep_voices.then(|| {
                    message!(
                        Output,
                        Field::KeepVoices,
                        format!(" cannot keep the recipe's voice{name}, which is not on this machine")
                    )
                }),
            }
        };
        self.missing_voices().filter_map(of_missing).collect()
    }

    /// The same, but the pieces with these numbers, from 1, get a draw that they have not had yet. If a redo of
    /// these very pieces was stopped, it goes on.
    pub fn redo(&self, numbers: impl IntoIterator<Item = usize>) -> Result<Request> {
        let (mut request, pieces) = (self.replay(), self.pieces());
        let mut asked = BTreeSet::new();
        for number in numbers {
            let none = format!(" has {number}, but the recipe's pieces are numbered from 1 to {pieces}");
            ensure!((1..=pieces).contains(&number), message!(Invalid, Field::Redo, none));
            asked.insert(number);
        }
        if self.0.stopped.as_ref().is_none_or(|(run, _)| run.redo != asked) {
            request.redo.extend(asked.iter().map(|number| number - 1));
        }
        Ok(request)
    }

    /// The number of its pieces.
    pub fn pieces(&self) -> usize {
        self.0.header.pieces
    }

    /// How many of them have been drawn.
    pub fn saved_pieces(&self) -> usize {
        self.0.takes.len()
    }

    /// Whether the last run on it wrote its audio file to the end.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished
    }

    /// Whether some piece's text has been edited since it was drawn.
    pub fn has_edits(&self) -> bool {
        !self.0.edited.is_empty()
    }

    /// That of the audio file which it finished. Format 1 has none.
    pub fn audio_sha256(&self) -> Option<&str> {
        self.0.audio_sha256.as_deref()
    }

    /// The one that it was begun with.
    pub fn seed(&self) -> u64 {
        self.0.header.sampling.seed
    }

    /// Whether a piece has been redone or edited since `request` began it.
    pub fn is_revised(&self, request: &Request) -> bool {
        self.0.has_redos || request.parse().is_ok_and(|(script, _)| script.pieces != self.0.script.pieces)
    }

    /// Whether the voice of the pieces that name none is a recording's, and is not on this machine.
    pub fn lacks_own_voice(&self) -> bool {
        self.missing_voices().any(|voice| voice.name.is_none())
    }

    /// Whether it has only the hash of some voice.
    pub fn hides_voices(&self) -> bool {
        self.0.voices.values().any(|voice| voice.sha256.is_some())
    }

    pub(super) fn missing_voices(&self) -> impl Iterator<Item = &SavedVoice> {
        self.0.voices.values().filter(|voice| !self.0.cast.contains_key(&voice.name))
    }

    /// `OWNER/NAME@COMMIT`, if its weights came from the hub.
    pub fn hub(&self) -> Option<&str> {
        self.0.header.hub.as_deref()
    }

    /// The variant that began it. With that, and its precision and type of cache, it goes on as it would have.
    pub fn variant(&self) -> &str {
        &self.0.header.variant
    }

    /// See [`variant`](Self::variant).
    pub fn precision(&self) -> Precision {
        self.0.header.precision
    }

    /// See [`variant`](Self::variant).
    pub fn kv_type(&self) -> KvType {
        self.0.header.kv_type
    }

    /// That of its audio, if that has been written. The recipe's name says what kind of file it is.
    pub fn format(&self) -> Option<(Format, Option<Container>)> {
        Some((self.0.output.as_ref()?.format, Container::of(&self.0.path.with_extension("")).ok()))
    }

    /// Those of its audio, if that has any.
    pub fn tags(&self) -> Option<Tags> {
        Some(self.0.output.as_ref()?.tags.clone()).filter(|tags| *tags != Tags::default())
    }

    /// The subtitles that were written beside it.
    pub fn subtitles(&self) -> Option<PathBuf> {
        let name = self.0.output.as_ref()?.subtitles.as_ref().filter(|name| name_of(name.as_ref()) == **name)?;
        Some(self.0.path.with_file_name(name))
    }

    /// The hash of the line of a batch that it answers.
    pub fn order_sha256(&self) -> Option<&str> {
        self.0.output.as_ref()?.order_sha256.as_deref()
    }

    /// Whether it was read from this file.
    pub fn is_at(&self, path: &Path) -> bool {
        self.0.path.canonicalize().is_ok_and(|own| path.canonicalize().is_ok_and(|other| own == other))
    }

    pub(super) fn header(&self) -> &Header {
        &self.0.header
    }

    pub(super) fn script(&self) -> Arc<Script> {
        self.0.script.clone()
    }

    pub(super) fn cast(&self) -> Cast {
        self.0.cast.clone()
    }

    /// Of its whole lines.
    pub(super) fn bytes(&self) -> u64 {
        self.0.len
    }

    /// 0 for a piece with no take.
    pub(super) fn draws(&self, piece: usize) -> u32 {
        self.0.takes.get(&piece).map_or(0, |&(_, draws)| draws)
    }

    pub(super) fn take(&self, piece: usize) -> Result<Take> {
        let mut file = self.0.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.0.takes[&piece].0))?;
        match serde_json::from_slice(&read_line(&mut file)?) {
            Ok(Line::Take(take)) if take.number == piece + 1 => Ok(take),
            _ => bail!("{} was changed while it was in use", self.0.path.display()),
        }
    }

    /// For speech that was given no voice, the clip that holds its own: the lead's take. If the lead is being redone,
    /// another piece is a better guide than the take that went wrong. With neither, the seed decides again.
    pub(super) fn own_voice(&self, lead: usize, request: &Request) -> Result<Option<Reference>> {
        let script = &self.0.script;
        let kept =
            self.0.takes.keys().copied().filter(|&piece| script.pieces[piece].voice.is_none() && !request.lacks(piece));
        let piece = kept.min_by_key(|&piece| (piece != lead, script.pieces[piece].unfitness_to_lead()));
        piece.filter(|_| self.draws(lead) > 0).map(|piece| Ok(self.take(piece)?.as_reference(script))).transpose()
    }
}
