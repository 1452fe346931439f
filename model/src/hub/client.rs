//! HTTP for the hub: the token, redirects, paged listings, and downloads that resume and are checked.
//!
//! The `hf-hub` crate (1.0) would not do. Over plain HTTP it neither resumes a download nor checks its hash, it caches a
//! storage host's error page as the file, and it does not wait out a rate limit. `tests/convert/hub.rs` has these cases.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::address::Address;
use super::file::{HashKind, RemoteFile, is_hash};
use super::reason::status_and_reason;
use super::retry::{BRIEF, PATIENT, Transient, retry};
use super::settings::{self, Token};
use crate::{Event, Listener};

const TIMEOUT: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 10;
/// The hub lists 1,000 files on a page, and allows a repository 100,000.
const MOST_PAGES: usize = 1000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<Token>,
    is_token_rejected: Cell<bool>,
    has_answered: Cell<bool>,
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
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT));
        Self {
            agent: config.build().new_agent(),
            endpoint: settings::endpoint(),
            token: settings::token(),
            is_token_rejected: false.into(),
            has_answered: false.into(),
        }
    }

    fn patience(&self) -> Duration {
        if self.has_answered.get() { PATIENT } else { BRIEF }
    }

    /// Follows redirects itself, so that the token goes to the endpoint's own scheme, host and port and nowhere else.
    fn get(&self, url: &str, from: u64, listener: Listener) -> Result<Response<Body>> {
        let home = origin(&self.endpoint).context("HF_ENDPOINT")?;
        let mut url = url.to_owned();
        for _ in 0..=MOST_REDIRECTS {
            let here = origin(&url)?;
            let proxy = settings::proxy(&url.parse()?)?;
            let route = proxy.as_ref().map(|proxy| format!(" through the proxy {}:{}", proxy.host(), proxy.port()));
            let mut request = self.agent.get(&url).config().proxy(proxy).build();
            let token = self.token.as_ref().filter(|_| here == home && !self.is_token_rejected.get());
            if let Some(token) = token {
                request = request.header("Authorization", format!("Bearer {}", token.secret));
            }
            if from > 0 {
                request = request.header("Range", format!("bytes={from}-"));
            }
            let silence = || format!("no answer from {here}{}", route.unwrap_or_default());
            let response = request.call().with_context(silence).context(Transient::default())?;
            self.has_answered.set(true);
            let status = response.status();
            match status.as_u16() {
                200 | 206 => return Ok(response),
                301..=303 | 307 | 308 => {
                    url = resolve(&url, header(&response, "location").context("a redirect leads nowhere")?)?;
                    continue;
                }
                _ => {}
            }
            let transient = Transient::told(response.headers());
            let answer = status_and_reason(response, token.map(|token| token.secret.as_str()));
            match (status.as_u16(), token) {
                // An expired token shuts even public repositories.
                (401, Some(Token { source, .. })) => {
                    self.is_token_rejected.set(true);
                    let notice = format!("{here} rejects the token in {source} with {answer}; trying without it");
                    listener(Event::notice(notice));
                }
                (401 | 403, _) if here == home => bail!("{here} answers {answer}; {}", self.cure_for(status)),
                (404, _) => bail!("{here} answers {answer}; check the id and the revision"),
                (408 | 429 | 500.., _) => return Err(anyhow!("{here} answers {answer}").context(transient)),
                _ => bail!("{here} answers {answer}"),
            }
        }
        bail!("it redirects more than {MOST_REDIRECTS} times")
    }

    /// The hub answers alike for a repository that is missing and one that is closed.
    fn cure_for(&self, status: StatusCode) -> String {
        let access = match &self.token {
            None => "set HF_TOKEN".into(),
            Some(Token { source, .. }) if status == 401 => format!("renew the token in {source}, or set HF_TOKEN"),
            Some(Token { source, .. }) => format!("ask on its page for access for the token in {source}"),
        };
        format!("check the id, and if the model is gated or private, {access}")
    }

    /// Also returns the next page's address.
    fn json(&self, url: &str, is_needed: bool, listener: Listener) -> Result<(Value, Option<String>)> {
        let patience = || if is_needed { self.patience() } else { BRIEF };
        let attempt = |listener: Listener| {
            let mut response = self.get(url, 0, listener)?;
            let next = next_page(&response).map(|link| resolve(url, link)).transpose()?;
            Ok((response.body_mut().read_to_vec().context(Transient::default())?, next))
        };
        let (text, next) = retry(patience, || 0, listener, attempt)?;
        Ok((serde_json::from_slice(&text).with_context(|| self.not_a_hub())?, next))
    }

    fn not_a_hub(&self) -> String {
        format!("{} does not answer as a Hugging Face hub", self.endpoint)
    }

    /// The commit that an address stands for, and its files. Unless the answer `is_needed`, an outage is not waited out.
    pub fn list(&self, address: &Address, is_needed: bool, listener: Listener) -> Result<(String, Vec<RemoteFile>)> {
        let api = format!("{}/api/models/{}", self.endpoint, address.id);
        let revision = utf8_percent_encode(address.revision(), ESCAPED);
        let (info, _) = self.json(&format!("{api}/revision/{revision}"), is_needed, listener)?;
        let commit = hash(&info["sha"]).context("the hub names no commit")?;

        let mut files = Vec::new();
        let mut url = format!("{api}/tree/{commit}?recursive=true&expand=false");
        for _ in 0..MOST_PAGES {
            let (page, next) = self.json(&url, is_needed, listener)?;
            for entry in page.as_array().with_context(|| self.not_a_hub())?.iter().filter(|it| it["type"] == "file") {
                let (name, size) =
                    entry["path"].as_str().zip(entry["size"].as_u64()).with_context(|| self.not_a_hub())?;
                // A large file's own `oid` is that of its pointer.
                let (oid, kind) = match entry.get("lfs").filter(|lfs| lfs.is_object()) {
                    Some(lfs) => (&lfs["oid"], HashKind::Content),
                    None => (&entry["oid"], HashKind::GitId),
                };
                files.push(RemoteFile { name: name.into(), size, hash: hash(oid), kind });
            }
            let Some(next) = next else { return Ok((commit, files)) };
            // Mirrors pass on the hub's own links, which their users may well be unable to reach.
            url = next.find("/api/models/").map_or(next.clone(), |path| self.endpoint.clone() + &next[path..]);
        }
        bail!("its list of files has over {MOST_PAGES} pages")
    }

    /// Completes the file at `partial`. One with the wrong hash is deleted, and fetched once more from the start.
    pub fn download(
        &self,
        id: &str,
        commit: &str,
        file: &RemoteFile,
        partial: &Path,
        listener: Listener,
    ) -> Result<()> {
        let name = Vec::from_iter(file.name.split('/').map(|part| utf8_percent_encode(part, ESCAPED).to_string()));
        let url = format!("{}/{id}/resolve/{commit}/{}", self.endpoint, name.join("/"));
        let len = || partial.metadata().map_or(0, |metadata| metadata.len());
        let mut counted = len();
        for _ in 0..2 {
            let attempt = |listener: Listener| self.append(&url, file, partial, &mut counted, listener);
            retry(|| self.patience(), len, listener, attempt)?;
            if file.matches(partial)? {
                return Ok(());
            }
            fs::remove_file(partial)?;
        }
        bail!("twice it arrived with another hash than the hub lists; check any proxy or mirror in between")
    }

    /// `counted` is how much of the file the listener has been told of.
    fn append(
        &self,
        url: &str,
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
        let response = self.get(url, len, listener)?;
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
            let read = body.read(&mut buffer).context(Transient::default())?;
            if read == 0 {
                return Err(anyhow!("it ended after {len} of {} bytes", file.size).context(Transient::default()));
            }
            out.write_all(&buffer[..read]).with_context(cannot_write)?;
            len += read as u64;
            listener(Event::Advance { file: file.name.clone(), bytes: len.saturating_sub(*counted) });
            *counted = len.max(*counted);
        }
        out.sync_all().with_context(cannot_write)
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

/// The address in `Link: <address>; rel="next"`.
fn next_page(response: &Response<Body>) -> Option<&str> {
    let headers = response.headers().get_all("link").into_iter().filter_map(|value| value.to_str().ok());
    let mut links = headers.flat_map(|header| header.split('<')).filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.replace('"', "").contains("rel=next")).map(|(address, _)| address)
}

fn hash(value: &Value) -> Option<String> {
    value.as_str().filter(|text| is_hash(text)).map(str::to_lowercase)
}
