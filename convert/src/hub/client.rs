//! HTTP for the hub: the token, redirects, retries, and downloads that resume and are checked.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde_json::Value;
use sha2::Digest;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{RemoteFile, cache, variable};
use crate::files;
use crate::options::{Event, Listener};

/// Tries in a row that get nowhere. The pause before each is twice the one before.
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 10;

/// Marks a failure that may well not happen again.
#[derive(Debug)]
pub struct Transient;

impl std::fmt::Display for Transient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the transfer failed")
    }
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    pub fn from_environment() -> Self {
        #[allow(deprecated, reason = "the successor is a large C library that every install would have to compile")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("m3/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = variable("HF_TOKEN").or_else(|| files::read_text(&cache::home().join("token")).ok());
        Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.map(|token| token.trim().into()),
        }
    }

    /// Follows redirects itself, so that the token goes to the endpoint's own scheme, host and port and nowhere else.
    fn get(&self, path: &str, from: u64) -> Result<Response<Body>> {
        let home = origin(&self.endpoint).context("HF_ENDPOINT")?;
        let mut url = format!("{}/{path}", self.endpoint);
        for _ in 0..=MOST_REDIRECTS {
            let here = origin(&url)?;
            let mut request = self.agent.get(&url);
            if let Some(token) = self.token.as_ref().filter(|_| here == home) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            let response = request.call().with_context(|| format!("no answer from {here}")).context(Transient)?;
            let status = response.status();
            match status.as_u16() {
                200 | 206 => return Ok(response),
                301..=303 | 307 | 308 => {
                    url = resolve(&url, header(&response, "location").context("a redirect leads nowhere")?)?
                }
                401 | 403 => bail!("{here} answers {status}; check the id, and set HF_TOKEN if the model is gated"),
                404 => bail!("{here} answers {status}; check the id"),
                408 | 429 | 500.. => return Err(anyhow!("{here} answers {status}").context(Transient)),
                _ => bail!("{here} answers {status}"),
            }
        }
        bail!("it redirects more than {MOST_REDIRECTS} times")
    }

    pub fn json(&self, path: &str, listener: Listener) -> Result<Value> {
        let text = retry(|| 0, listener, |_| self.get(path, 0)?.body_mut().read_to_vec().context(Transient))?;
        serde_json::from_slice(&text)
            .with_context(|| format!("{} does not answer as a Hugging Face hub", self.endpoint))
    }

    /// Completes the file at `partial`. One with the wrong hash is deleted, and fetched once more from the start.
    pub fn download(&self, path: &str, file: &RemoteFile, partial: &Path, listener: Listener) -> Result<()> {
        let len = || partial.metadata().map_or(0, |metadata| metadata.len());
        let mut counted = len();
        for _ in 0..2 {
            retry(len, listener, |listener| self.append(path, file, partial, &mut counted, listener))?;
            if hash_of(partial, file)? == file.hash {
                return Ok(());
            }
            fs::remove_file(partial)?;
        }
        bail!("twice it arrived with another hash than the hub lists; check any proxy or mirror in between")
    }

    /// `counted` is how much of the file the listener has been told of.
    fn append(
        &self,
        path: &str,
        file: &RemoteFile,
        partial: &Path,
        counted: &mut u64,
        listener: Listener,
    ) -> Result<()> {
        let cannot_write = || format!("cannot write {}", partial.display());
        let mut out = File::options().create(true).append(true).open(partial).with_context(cannot_write)?;
        let mut len = out.metadata()?.len();
        if len >= file.size {
            return Ok(());
        }
        let response = self.get(path, len)?;
        if response.status() == 206 {
            let range = header(&response, "content-range").unwrap_or_default();
            ensure!(
                range.starts_with(&format!("bytes {len}-")),
                "asked for the bytes from {len}, the server sent `{range}`"
            );
        } else {
            (out, len) = (File::create(partial).with_context(cannot_write)?, 0);
        }
        let (mut body, mut buffer) = (response.into_body().into_reader().take(file.size - len), vec![0; 1 << 20]);
        while len < file.size {
            let read = body.read(&mut buffer).context(Transient)?;
            if read == 0 {
                return Err(anyhow!("it ended after {len} of {} bytes", file.size).context(Transient));
            }
            out.write_all(&buffer[..read]).with_context(cannot_write)?;
            len += read as u64;
            listener(Event::Advance { file: file.name.clone(), bytes: len.saturating_sub(*counted) });
            *counted = len.max(*counted);
        }
        out.sync_all().with_context(cannot_write)
    }
}

/// Repeats `attempt` after transient failures, for as long as `progress` keeps reaching new heights.
fn retry<T>(
    progress: impl Fn() -> u64,
    listener: Listener,
    mut attempt: impl FnMut(Listener) -> Result<T>,
) -> Result<T> {
    let (mut furthest, mut failures) = (progress(), 0);
    loop {
        let error: Error = match attempt(listener) {
            Err(error) if error.is::<Transient>() => error,
            outcome => return outcome,
        };
        failures = if progress() > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(progress());
        if failures == TRIES {
            return Err(error);
        }
        listener(Event::Notice(format!("{error:#}; trying again")));
        std::thread::sleep(FIRST_PAUSE * (1 << (failures - 1)));
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `scheme://host[:port]`.
fn origin(url: &str) -> Result<String> {
    let uri: Uri = url.parse().ok().context("it is not a URL")?;
    let (Some(scheme @ ("http" | "https")), Some(host)) = (uri.scheme_str(), uri.host()) else {
        bail!("it is not an http:// or https:// URL")
    };
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    Ok(format!("{scheme}://{}{port}", host.to_lowercase()))
}

/// Where a `Location` leads from `url`.
fn resolve(url: &str, location: &str) -> Result<String> {
    let without_query = url.split('?').next().unwrap_or(url);
    Ok(match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{}:{location}", url.split(':').next().unwrap_or_default()),
        _ if location.starts_with('/') => origin(url)? + location,
        _ => format!("{}/{location}", without_query.rsplit_once('/').unwrap_or_default().0),
    })
}

/// The hub knows large files by their SHA-256, and the others by their Git object id.
fn hash_of(path: &Path, file: &RemoteFile) -> Result<String> {
    if file.hash.len() == 64 {
        return files::sha256_of_file(path);
    }
    let mut hasher = sha1::Sha1::new_with_prefix(format!("blob {}\0", file.size));
    files::stream(path, |piece| hasher.update(piece))?;
    Ok(files::hex(&hasher.finalize()))
}
