//! The environment variables that `huggingface_hub` reads, with its meanings, and the system's proxy.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use m3_files as files;
use ureq::Proxy;
use ureq::http::Uri;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(path.strip_prefix("~").ok().zip(std::env::home_dir()).map_or(path.clone(), |(rest, home)| home.join(rest)))
}

fn home() -> PathBuf {
    let cache = || path("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| cache().join("huggingface"))
}

pub fn cache_root() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

pub fn endpoint() -> String {
    variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim().trim_end_matches('/').into()
}

pub fn is_offline() -> bool {
    is_set("HF_HUB_OFFLINE")
}

pub struct Token {
    pub secret: String,
    /// The variable or the file that it came from.
    pub source: String,
}

pub fn token() -> Option<Token> {
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let given =
        ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().find_map(|name| Some((variable(name)?, name.into())));
    let (secret, source) = given.or_else(|| {
        let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
        Some((files::read_text(&file).ok()?, file.display().to_string()))
    })?;
    // Anything else cannot go in a header.
    let secret = String::from_iter(secret.chars().filter(char::is_ascii_graphic));
    (!secret.is_empty()).then_some(Token { secret, source })
}

/// The proxy for `url`: that of its scheme's variable, of `all_proxy`, or of the system's settings.
pub fn proxy(url: &Uri) -> Result<Option<Proxy>> {
    if let Some(proxy) = Matcher::from_system().intercept(url) {
        return for_ureq(&proxy).map(Some).with_context(|| format!("cannot use the proxy {}", proxy.uri()));
    }
    // The matcher passes over what it cannot read, and going without a proxy unasked would be a leak.
    let names = [url.scheme_str().unwrap_or_default(), "all"].map(|scheme| format!("{scheme}_proxy"));
    for name in names.into_iter().flat_map(|name| [name.to_uppercase(), name]) {
        let is_read =
            variable(&name).is_none_or(|value| Matcher::builder().all(value).build().intercept(url).is_some());
        ensure!(
            is_read,
            "{name} names no proxy that m3 can use; begin it with http://, https://, socks5:// or socks5h://"
        );
    }
    Ok(None)
}

fn for_ureq(proxy: &Intercept) -> Result<Proxy> {
    let uri = proxy.uri();
    let mut builder =
        Proxy::builder(uri.scheme_str().unwrap_or("http").try_into()?).host(uri.host().unwrap_or_default());
    if let Some(port) = uri.port_u16() {
        builder = builder.port(port);
    }
    let basic =
        proxy.basic_auth().and_then(|value| BASE64_STANDARD.decode(value.as_bytes().strip_prefix(b"Basic ")?).ok());
    let basic = String::from_utf8(basic.unwrap_or_default())?;
    if let Some((user, password)) = proxy.raw_auth().or(basic.split_once(':')) {
        builder = builder.username(user).password(password);
    }
    Ok(builder.build()?)
}
