//! A voice in a recipe. Whoever has a recording's codes can clone it, and recipes get shared. So unless they are asked for,
//! a recipe has only their hash, and they stay in a private folder.

use std::io::{BufRead, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use m3_message::{Field, message};
use serde::{Deserialize, Serialize};

use super::delay::Codes;
use super::recipe::{FORMAT, Line};
use super::script::Role;
use super::voice::{Reference, Voice};

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedVoice {
    pub name: Role,
    /// Of the request's own voice, its name in a voices folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clip: Option<String>,
    /// Whether the model made it up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    stock: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    transcript: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    codes: Option<Vec<Codes>>,
    /// In place of those two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

fn private_file(sha256: &str) -> Result<PathBuf> {
    m3_files::inside(&m3_model::folders::cache("voices"), &format!("{sha256}.json"))
}

impl SavedVoice {
    pub fn new(name: Role, voice: &Voice, Reference { transcript, codes }: Reference) -> Self {
        let clip = voice.name.clone().filter(|_| name.is_none());
        Self { name, clip, stock: !voice.is_cloned(), transcript: Some(transcript), codes: Some(codes), sha256: None }
    }

    /// None if its codes are neither in the recipe nor on this machine.
    pub fn voice(&self) -> Option<Voice> {
        let Reference { transcript, codes } = match (&self.codes, &self.sha256) {
            (Some(codes), _) => {
                Reference { transcript: self.transcript.clone().unwrap_or_default(), codes: codes.clone() }
            }
            (None, sha256) => {
                let json = m3_files::read_text(&private_file(sha256.as_ref()?).ok()?).ok()?;
                serde_json::from_str(&json).ok().filter(|_| Some(m3_files::sha256(&json)) == *sha256)?
            }
        };
        Some(Voice { transcript, name: self.clip.clone(), ..Voice::from_codes(codes) })
    }

    /// What a recipe has in place of its codes.
    pub fn hash(&self) -> Option<String> {
        let mut hidden = self.clone();
        hidden.hide(false).ok().and(hidden.sha256)
    }

    fn hide(&mut self, stow: bool) -> Result<()> {
        let Some(codes) = self.codes.take_if(|_| !self.stock) else { return Ok(()) };
        let json = serde_json::to_vec(&Reference { transcript: self.transcript.take().unwrap_or_default(), codes })?;
        let file = private_file(self.sha256.insert(m3_files::sha256(&json)))?;
        let cure =
            || message!(Output, "cannot keep the voice in m3's cache; put it in the recipe with ", Field::KeepVoices);
        if stow { m3_files::write_private(&file, &json).with_context(cure) } else { Ok(()) }
    }
}

/// Copies lines of a recipe, with hashes in place of the recorded voices. With `stow`, this machine keeps those.
pub fn hide_voices(lines: impl BufRead, out: &mut impl Write, stow: bool) -> Result<()> {
    for line in lines.lines() {
        let line = line?;
        let line = match line.contains("\"voice\"").then(|| serde_json::from_str(&line)) {
            Some(Ok(Line::Voice(mut voice))) => voice.hide(stow).map(|()| Line::Voice(voice).to_json())?,
            // Format 1 has no place for a hash.
            _ => line.replace("{\"m3_speech_recipe\":1,", &format!("{{\"m3_speech_recipe\":{FORMAT},")) + "\n",
        };
        out.write_all(line.as_bytes())?;
    }
    Ok(())
}
