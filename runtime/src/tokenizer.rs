//! Text to ids, in a way that users' text cannot become a control token.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use tokenizers::{AddedVocabulary, Tokenizer};

/// A `tokenizer.json` without its added tokens.
pub struct PlainTokenizer {
    inner: Tokenizer,
    /// The id after the last token, added ones included.
    pub len: usize,
}

impl PlainTokenizer {
    /// Also returns the added tokens.
    pub fn parse(json: &str) -> Result<(Self, BTreeMap<String, u32>)> {
        let mut inner: Tokenizer = json
            .parse()
            .map_err(|error| anyhow!("the package's tokenizer is damaged ({error}); convert the model again"))?;
        let added = inner.get_added_tokens_decoder().into_iter().map(|(id, token)| (token.content, id)).collect();
        let len = inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        inner.with_added_vocabulary(AddedVocabulary::new()).with_padding(None);
        inner.with_truncation(None).map_err(|error| anyhow!(error))?;
        Ok((Self { inner, len }, added))
    }

    /// The byte after each token of a text.
    pub fn ends(&self, text: &str) -> Result<Vec<usize>> {
        let encoding = self.inner.encode(text, false).map_err(|error| anyhow!(error))?;
        Ok(encoding.get_offsets().iter().map(|&(_, end)| end).collect())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }
}
