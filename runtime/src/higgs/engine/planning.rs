//! The memory that speaking takes, from dry runs of the code that does it, and how many pieces fit at once.

use anyhow::{Result, bail, ensure};
use m3_message::{Field, message};

use super::{Engine, STOCK_ROWS, STOCK_TEXT};
use crate::arithmetic::KvType;
use crate::higgs::codec;
use crate::higgs::kv_cache::{KvCache, Layout, Seat};
use crate::higgs::playback::STREAMED;
use crate::higgs::prompt::Token;
use crate::higgs::report::Probe;
use crate::higgs::request::{Cast, Request};
use crate::higgs::script::Script;
use crate::higgs::step::{Lane, Step};
use crate::higgs::talker::CHUNK;
use crate::higgs::voice::{Reference, Source};
use crate::memory::{Size, available, dependable};

/// Lengths are rounded up to this, so that one layout serves many requests.
const GROWTH: usize = 128;

/// The voices whose keys and values stay between requests, if memory allows.
const KEPT_VOICES: usize = 4;

/// What some requests ask of the device.
#[derive(Clone, Copy, Default)]
pub struct Need {
    /// With all the lanes that they could use.
    layout: Layout,
    /// The longest pass over a prompt.
    tokens: usize,
    /// The most that a piece takes, prompt and rows.
    pub positions: usize,
    /// The peak while clips are encoded, with no cache.
    pub encoding_bytes: u64,
}

impl Need {
    /// Of requests that run together. They share the lanes that the widest asks for, but each can have one.
    pub fn of_all(needs: &[Self]) -> Self {
        let most = |part: fn(&Self) -> usize| needs.iter().map(part).max().unwrap_or(1);
        let lanes = most(|need| need.layout.lanes).max(needs.len());
        let layout = Layout {
            voices: needs.iter().map(|need| need.layout.voices).sum::<usize>().min(lanes),
            voice_cells: most(|need| need.layout.voice_cells),
            lanes,
            lane_cells: most(|need| need.layout.lane_cells),
        };
        Self { layout, tokens: most(|need| need.tokens), ..Self::default() }
    }

    fn with_lanes(&self, lanes: usize) -> Layout {
        Layout { lanes, voices: self.layout.voices.min(lanes), ..self.layout }
    }
}

impl Engine {
    /// The most bytes that a request allocates, and the most positions that a piece of it takes.
    pub fn plan(&self, request: &Request) -> Result<(u64, usize)> {
        let (script, cast) = self.tokenizer().parse(request)?;
        let need = self.need(request, &script, &cast)?;
        Ok((self.bytes(self.choose_layout(&need)?, &need)?, need.positions))
    }

    /// The most bytes that some requests allocate together.
    pub(super) fn plan_batch(&self, requests: &[&Request]) -> Result<u64> {
        let need = |request: &&Request| {
            self.tokenizer().parse(request).and_then(|(script, cast)| self.need(request, &script, &cast))
        };
        let need = Need::of_all(&requests.iter().map(need).collect::<Result<Vec<_>>>()?);
        self.bytes(self.choose_layout(&need)?, &need)
    }

    /// Fails as [`speak`](Self::speak) would if a request does not fit in memory, even a piece at a time.
    pub fn ensure_fits(&self, request: &Request) -> Result<()> {
        let (script, cast) = self.tokenizer().parse(request)?;
        self.ensure_room(&self.need(request, &script, &cast)?)
    }

    pub(super) fn ensure_room(&self, need: &Need) -> Result<()> {
        let bytes = self.bytes(need.with_lanes(1), need)?;
        if let Some(available) = available(self.device(), self.memory_limit)?.filter(|&available| available < bytes) {
            let (variant, needed, available) = (self.weights().name(), Size(bytes), Size(available));
            let lack = format!("not enough memory: variant {variant} needs {needed}, with {available} available; ");
            let mut refusal = message!(DoesNotFit, lack, "a lower ", Field::MaxRows);
            if self.kv_type != KvType::Q8_0 {
                refusal = refusal.then(", loading the model with ").then((Field::KvType, KvType::Q8_0));
            }
            bail!(refusal.then(" or a shorter clip needs less, and `m3-convert --type q4_k` makes a smaller variant"));
        }
        Ok(())
    }

    pub(super) fn need(&self, request: &Request, script: &Script, cast: &Cast) -> Result<Need> {
        let (tokenizer, pattern) = (self.tokenizer(), self.tokenizer().pattern);
        let blank = |transcript: &str, rows: usize| Reference {
            transcript: transcript.into(),
            codes: vec![vec![0; pattern.codebooks]; rows - pattern.lag()],
        };
        let (mut references, mut encoding_bytes) = (Vec::new(), 0);
        for voice in cast.values() {
            references.push(match (self.known(voice), &voice.source) {
                (Some(reference), _) => reference,
                (None, Source::Clip(clip)) => {
                    let device = self.device().dry_run();
                    let _networks = self.load(&device)?;
                    let codes = codec::encode(&device, self.weights(), clip, None)?;
                    encoding_bytes = device.peak_bytes().max(encoding_bytes);
                    Reference { transcript: voice.transcript.clone(), codes }
                }
                (None, _) => blank(STOCK_TEXT, STOCK_ROWS),
            });
        }
        let lead = script.lead().filter(|_| !cast.contains_key(&None));
        if let Some(lead) = lead.filter(|_| script.pieces.len() > 1) {
            references.push(blank(&script.pieces[lead].text, request.max_rows));
            references.extend(request.recipe.as_ref().map(|it| it.own_voice(lead, request)).transpose()?.flatten());
        }
        let mut voice_cells = tokenizer.shared_part(None)?.len();
        for reference in &references {
            voice_cells = voice_cells.max(tokenizer.shared_part(Some(reference))?.len());
        }
        let (mut pieces, mut text_cells) = (0, 1);
        for (_, passage) in script.pieces.iter().enumerate().filter(|&(piece, _)| request.lacks(piece)) {
            (pieces, text_cells) = (pieces + 1, text_cells.max(tokenizer.own_part(&passage.text)?.len()));
        }

        let positions = voice_cells + text_cells + request.max_rows;
        let most = self.weights().configs().language_model.max_position_embeddings;
        let too_many = format!("the request takes {positions} positions, and the model has {most}; lower ");
        ensure!(positions <= most, message!(Invalid, too_many, Field::MaxRows));
        let layout = Layout {
            voices: (cast.len() + usize::from(lead.is_some())).max(1),
            voice_cells: voice_cells.next_multiple_of(GROWTH),
            lanes: pieces.clamp(1, request.batch),
            lane_cells: (text_cells + request.max_rows).next_multiple_of(GROWTH),
        };
        Ok(Need { layout, tokens: voice_cells.max(text_cells).min(CHUNK), positions, encoding_bytes })
    }

    /// The cache as it is, or else one with room for more voices than are needed now, or else as many lanes as fit.
    pub(super) fn choose_layout(&self, need: &Need) -> Result<Layout> {
        let mut choices = Vec::new();
        if let Some(cache) = &self.cache {
            let wanted = need.with_lanes(need.layout.lanes);
            let roomy = Layout {
                voices: wanted.voices.max(KEPT_VOICES.min(cache.held_voices() + 1)),
                voice_cells: wanted.voice_cells.max(cache.layout.voice_cells),
                ..wanted
            };
            choices.extend(Some(cache.layout).filter(|now| now.covers(&roomy)).into_iter().chain([roomy]));
        }
        choices.extend((2..=need.layout.lanes).rev().map(|lanes| need.with_lanes(lanes)));
        let room = dependable(self.device(), self.memory_limit)?.unwrap_or(u64::MAX);
        for layout in choices {
            if self.bytes(layout, need)? <= room {
                return Ok(layout);
            }
        }
        Ok(need.with_lanes(1))
    }

    fn bytes(&self, layout: Layout, need: &Need) -> Result<u64> {
        let (device, pattern, request) = (self.device().dry_run(), self.tokenizer().pattern, Request::new(""));
        let (talker, decoder) = self.load(&device)?;
        let cache = KvCache::new(&talker, layout, None)?;
        cache.prefill(&talker, &vec![Token::Text(0); need.tokens], cache.span(Seat::default(), 0))?;
        let lane = |_| Lane::new(&talker, &request, 0, Seat::default(), vec![Token::Text(0)]);
        let mut lanes = Vec::from_iter((0..layout.lanes).map(lane));
        let _step = Step::new(&talker, &cache, &Vec::from_iter(&mut lanes), Probe::default())?;
        let frames = STREAMED[1] + 2 * decoder.context();
        decoder.decode(&vec![vec![0; pattern.codebooks]; frames], 0..frames)?;
        Ok(device.peak_bytes().max(need.encoding_bytes))
    }
}
