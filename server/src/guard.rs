//! Who may ask: checks of the Host, the Origin and the API key.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode};
use sha2::{Digest, Sha256};

use super::error::{Refusal, Reply};

const COOKIE: &str = "m3_reader";

pub struct Guard {
    pub key: Option<String>,
    pub names: Vec<String>,
    pub origins: Vec<String>,
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Compares digests, so that the time taken tells nothing of the secret.
fn is_secret(given: &str, secret: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(secret)
}

/// Browsers send a host's cookies to all its ports, so the cookie is not the key, and only reads.
fn reader_cookie(key: &str) -> String {
    let digest = Sha256::new().chain_update(COOKIE).chain_update(key).finalize();
    format!("{COOKIE}={}", hex::encode(digest))
}

impl Guard {
    /// A web page can point a name of its own at this machine, but it cannot own an address, or `localhost`.
    pub fn check_host(&self, headers: &HeaderMap) -> Reply<()> {
        let authority = header(headers, "host").and_then(|host| host.parse::<Authority>().ok());
        let name = authority
            .as_ref()
            .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "the request needs a Host header"))?
            .host();
        let mut names = self.names.iter().map(String::as_str).chain(["localhost"]);
        if name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || names.any(|known| known.eq_ignore_ascii_case(name))
        {
            return Ok(());
        }
        let message = format!("this server does not answer to the name {name}; start it with --allow-host {name}");
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    pub fn check_origin(&self, headers: &HeaderMap) -> Reply<()> {
        let is_own = |origin: &str| origin.split_once("://").map(|(_, host)| host) == header(headers, "host");
        // A browser sends no Origin for what another page merely embeds, but it does say so here.
        let is_embedded = matches!(header(headers, "sec-fetch-site"), Some("cross-site" | "same-site"));
        let origin = header(headers, "origin");
        if self.origins.iter().any(|allowed| origin == Some(allowed)) || (origin.is_none_or(is_own) && !is_embedded) {
            return Ok(());
        }
        Err(Refusal::new(StatusCode::FORBIDDEN, "other sites' pages may not use this server without --allow-origin"))
    }

    pub fn check_key(&self, method: &Method, headers: &HeaderMap) -> Reply<()> {
        let Some(key) = &self.key else { return Ok(()) };
        let credentials = header(headers, "authorization").and_then(|value| value.split_once(' '));
        let mut cookies = header(headers, "cookie").filter(|_| method.is_safe()).unwrap_or_default().split(';');
        if credentials.is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && is_secret(token, key))
            || cookies.any(|cookie| is_secret(cookie.trim(), &reader_cookie(key)))
        {
            return Ok(());
        }
        Err(Refusal::new(StatusCode::UNAUTHORIZED, "send the server's API key, as `Authorization: Bearer KEY`"))
    }

    /// For the page's audio and event streams, to which it cannot add a header.
    pub fn cookie(&self) -> Option<String> {
        self.key.as_ref().map(|key| format!("{}; Path=/; HttpOnly; SameSite=Strict", reader_cookie(key)))
    }
}
