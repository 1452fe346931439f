//! The little that a converter must know of a `tokenizer.json`, and how to rebuild one from its vocabulary.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_files as files;
use serde::Deserialize;
use serde_json::{Value, json};

const STOP: &str = "<|audio_end|>";

/// The first added token. All that follow it in the vocabulary are added too.
pub const END_OF_TEXT: &str = "<|endoftext|>";

/// The tokens that a prompt is built from, with their ids in the released model.
pub const CONTROL_TOKENS: [(&str, usize); 9] = [
    ("<|im_start|>", 151_644),
    ("<|im_end|>", 151_645),
    ("<|audio_cfg|>", 151_654),
    ("<|audio_start|>", 151_669),
    (STOP, 151_670),
    ("<|caption_start|>", 151_671),
    ("<|caption_end|>", 151_672),
    ("<|lyrics_start|>", 151_673),
    ("<|lyrics_end|>", 151_674),
];

/// Tokens in the released tokenizer.
pub const RELEASED_LEN: usize = 151_675;

/// Qwen2's rule for splitting text into words.
const WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Music 3's.
#[derive(Clone, Default)]
pub struct Tokenizer {
    pub json: String,
    /// The row of the stop token.
    pub stop: usize,
    /// The row of semantic code 0: the one after the last token.
    pub first_code: usize,
}

impl Tokenizer {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(files::read_text(path)?).with_context(|| format!("in {}", path.display()))
    }

    pub fn parse(json: String) -> Result<Self> {
        let (added, first_code) = added_tokens(&json)?;
        let id = |token: &str| {
            added
                .get(token)
                .copied()
                .with_context(|| format!("it has no {token} token, so it is not Music 3's tokenizer"))
        };
        for (token, released) in CONTROL_TOKENS {
            let id = id(token)?;
            ensure!(
                first_code != RELEASED_LEN || id == released,
                "{token} is {id}, but the model knows it as {released}"
            );
        }
        Ok(Self { stop: id(STOP)?, first_code, json })
    }
}

/// The ids of a `tokenizer.json`'s added tokens, and the id after its last token.
pub fn added_tokens(json: &str) -> Result<(BTreeMap<String, usize>, usize)> {
    #[derive(Deserialize)]
    struct File {
        added_tokens: Vec<Added>,
        model: Model,
    }
    #[derive(Deserialize)]
    struct Added {
        id: u32,
        content: String,
    }
    #[derive(Deserialize)]
    struct Model {
        vocab: HashMap<String, u32>,
    }

    let file: File = serde_json::from_str(json).context("it is not a valid tokenizer.json")?;
    let last = file.added_tokens.iter().map(|token| token.id).chain(file.model.vocab.into_values()).max().unwrap_or(0);
    Ok((file.added_tokens.into_iter().map(|token| (token.content, token.id as usize)).collect(), last as usize + 1))
}

/// The `tokenizer.json` of a byte-level BPE with Qwen2's settings. Each merge is two tokens joined by a space.
pub fn build(tokens: &[&str], merges: &[&str]) -> Result<String> {
    let position = |wanted| tokens.iter().position(|&token| token == wanted);
    let first_added = position(END_OF_TEXT).with_context(|| format!("the vocabulary has no {END_OF_TEXT}"))?;
    let ordinary = position("<tool_call>").zip(position("</think>")).map_or(0..0, |(first, last)| first..last + 1);
    let added = |(id, content)| {
        json!({
            "id": id, "content": content, "special": !ordinary.contains(&id),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let vocab: Value = tokens[..first_added].iter().copied().zip(0..).collect();
    let merges: Option<Vec<_>> = merges.iter().map(|merge| merge.split_once(' ')).collect();
    let byte_level = |on| json!({"type": "ByteLevel", "add_prefix_space": on, "trim_offsets": on, "use_regex": on});
    let mut json = json!({
        "version": "1.0", "truncation": null, "padding": null,
        "added_tokens": tokens.iter().enumerate().skip(first_added).map(added).collect::<Value>(),
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": false},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false},
        ]},
        "post_processor": byte_level(false),
        "decoder": byte_level(true),
        "model": {
            "type": "BPE", "dropout": null, "unk_token": null, "continuing_subword_prefix": "",
            "end_of_word_suffix": "", "fuse_unk": false, "byte_fallback": false, "ignore_merges": false,
            "vocab": vocab, "merges": merges.context("a merge is not two tokens joined by a space")?,
        },
    });
    json.sort_all_objects();
    Ok(json.to_string())
}

/// The reverse of [`build`]. An id that no token has gets an empty one.
pub fn tokens_and_merges(json: &[u8]) -> Result<[Vec<String>; 2]> {
    let file: Value = serde_json::from_slice(json)?;
    let vocab = file["model"]["vocab"].as_object().into_iter().flatten().map(|(token, id)| (Some(&token[..]), id));
    let added = file["added_tokens"].as_array().into_iter().flatten().map(|it| (it["content"].as_str(), &it["id"]));
    let by_id: BTreeMap<_, _> = vocab.chain(added).filter_map(|(token, id)| Some((id.as_u64()?, token?))).collect();
    let ids = by_id.last_key_value().map_or(0, |(last, _)| last + 1);
    let merge = |merge: &Value| match merge {
        Value::Array(pair) => Some(format!("{} {}", pair.first()?.as_str()?, pair.get(1)?.as_str()?)),
        _ => merge.as_str().map(String::from),
    };
    let merges = file["model"]["merges"].as_array().into_iter().flatten().map(merge).collect::<Option<_>>();
    let tokens = (0..ids).map(|id| by_id.get(&id).copied().unwrap_or_default().into());
    Ok([tokens.collect(), merges.context("a merge of the tokenizer is not two tokens")?])
}

/// A `tokenizer.json` with each byte at its own value, and then some `special` tokens.
pub fn of_bytes(special: impl IntoIterator<Item = &'static str>) -> String {
    // Byte-level BPE spells a byte that does not print as the next unused character from U+0100.
    let mut spare = '\u{100}'..;
    let spell = |byte| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF => char::from(byte).to_string(),
        _ => spare.next().into_iter().collect(),
    };
    let bytes: Vec<String> = (0..=255).map(spell).collect();
    let mut tokens: Vec<&str> = bytes.iter().map(String::as_str).collect();
    [END_OF_TEXT].into_iter().chain(special).for_each(|token| tokens.push(token));
    build(&tokens, &[]).expect("the vocabulary is well formed")
}
