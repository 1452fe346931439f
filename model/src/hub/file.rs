//! A repository's file, and the hash by which the hub knows it.

use std::path::Path;

use anyhow::{Context, Result};
use m3_files as files;
use serde::{Deserialize, Serialize};
use sha2::Digest;

/// Digits in a SHA-1 and in a SHA-256.
const SHA1_LEN: usize = 40;
const SHA256_LEN: usize = 64;
/// The hub keeps no larger file in Git itself.
const LARGEST_IN_GIT: u64 = 10 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct RemoteFile {
    pub name: String,
    pub size: u64,
    /// In hex. It is also the name of the file's blob. The hub hides it from those who have no access to a gated model.
    pub hash: Option<String>,
    #[serde(skip)]
    pub kind: HashKind,
}

/// Length does not tell these apart, since a repository's Git ids are either SHA-1 or SHA-256.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum HashKind {
    /// The SHA-256 of a large file's bytes.
    Content,
    /// The id of a small file in Git, which hashes a header before the bytes.
    GitId,
    /// The cache does not record which it is.
    #[default]
    Either,
}

impl HashKind {
    /// As far as it can be told from the cache, for a file of `size` bytes in `commit`.
    pub fn of_blob(hash: &str, size: u64, commit: &str) -> Self {
        match hash.len() {
            SHA1_LEN => Self::GitId,
            SHA256_LEN if commit.len() == SHA1_LEN || size > LARGEST_IN_GIT => Self::Content,
            _ => Self::Either,
        }
    }
}

/// Whether it could be a commit's id, or a file's hash.
pub fn is_hash(text: &str) -> bool {
    matches!(text.len(), SHA1_LEN | SHA256_LEN) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl RemoteFile {
    pub fn blob(&self) -> Result<&str> {
        let cure = "if the model is gated, accept its terms on its page and set HF_TOKEN";
        self.hash.as_deref().with_context(|| format!("the hub lists no hash for {}; {cure}", self.name))
    }

    /// That of its bytes, if its hash is known to be that.
    pub fn sha256(&self) -> Option<&str> {
        self.hash.as_deref().filter(|_| self.kind == HashKind::Content)
    }

    /// Whether a local file has these very bytes.
    pub fn matches(&self, path: &Path) -> Result<bool> {
        let hash = self.blob()?;
        if self.kind != HashKind::GitId && files::sha256_of_file(path)? == hash {
            return Ok(true);
        }
        Ok(match (self.kind, hash.len()) {
            (HashKind::Content, _) => false,
            (_, SHA1_LEN) => self.git_id::<sha1::Sha1>(path)? == hash,
            _ => self.git_id::<sha2::Sha256>(path)? == hash,
        })
    }

    /// What a list of SHA-256s should say of the copy at `path`. A Git id cannot be turned into one, so a sound copy
    /// gets its own, and a damaged one the id, which it then fails to match.
    pub fn expected_sha256(&self, path: &Path) -> Option<String> {
        let hash = self.hash.as_deref().filter(|hash| is_hash(hash))?;
        if self.kind != HashKind::Content && self.matches(path).is_ok_and(|matches| matches) {
            return files::sha256_of_file(path).ok();
        }
        Some(hash.into())
    }

    fn git_id<Hasher: Digest>(&self, path: &Path) -> Result<String> {
        let mut hasher = Hasher::new_with_prefix(format!("blob {}\0", self.size));
        files::stream(path, |piece| hasher.update(piece))?;
        Ok(hex::encode(hasher.finalize()))
    }
}
