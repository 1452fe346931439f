//! `m3-run serve`.

use std::env;
use std::net::{AddrParseError, IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result};
use m3_server::{Server, Settings};

use super::args::{Resident, count};
use super::{print, usage};
use crate::terminal::say;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  m3-run serve --demo\n  m3-run serve --demo --speech\n  m3-run serve --speech --voices voices"
)]
pub struct Args {
    /// The address to listen on; any but loopback needs an API key, or --no-api-key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// The port; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// The folder for jobs, songs and recipes
    #[arg(long, value_name = "DIR", default_value = "m3-songs")]
    songs: PathBuf,
    /// Draw a seed for a song that the speech route is given none for; by default it is 0, as on the official server
    #[arg(long)]
    random_seeds: bool,
    /// A folder of adapters, which jobs may use by name
    #[arg(long, value_name = "DIR", conflicts_with_all = ["speech", "voices"])]
    adapters: Option<PathBuf>,
    /// The key that clients must send as a bearer token [default: $M3_API_KEY, which other users cannot see]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Let anyone who can reach --host use the server
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// A name that clients know the server by, besides localhost and IP addresses; repeatable
    #[arg(long, value_name = "NAME", value_parser = name)]
    allow_host: Vec<String>,
    /// A web origin whose pages may call the server, such as http://localhost:5173; repeatable
    #[arg(long, value_name = "URL", value_parser = origin)]
    allow_origin: Vec<String>,
    /// The most requests that may wait; more get status 429
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(10_000))]
    queue: usize,
    #[command(flatten)]
    resident: Resident,
}

pub fn run(args: &Args) -> Result<()> {
    let key = args.key()?;
    args.adapters
        .iter()
        .try_for_each(|folder| m3_api::Adapter::list(folder).map(drop))
        .context("cannot use --adapters")?;
    let address = SocketAddr::new(args.host, args.port);
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; choose another --port or --host"))?;
    let (package, voices) = args.resident.find(false)?;
    let settings = Settings {
        package,
        adapters: args.adapters.clone(),
        voices,
        folder: args.songs.clone(),
        key,
        hosts: args.allow_host.clone(),
        origins: args.allow_origin.clone(),
        queue: args.queue,
        batch: args.resident.batch,
        random_seeds: args.random_seeds,
        log: |line| say(line),
    };
    let server = Server::open(settings)?;
    let _ = ctrlc::set_handler(server.stopper());
    let address = format!("http://{}", listener.local_addr()?);
    if print(&address).is_err() {
        say(format_args!("note: standard output is closed; listening on {address} all the same"));
    }
    server.run(listener)
}

impl Args {
    fn key(&self) -> Result<Option<String>> {
        let inherited = || env::var("M3_API_KEY").ok().filter(|key| !key.is_empty() && !self.no_api_key);
        self.check_key(self.api_key.clone().or_else(inherited))
    }

    fn check_key(&self, key: Option<String>) -> Result<Option<String>> {
        match key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(usage("the API key must be printable ASCII, with no spaces"))
            }
            None if !self.host.is_loopback() && !self.no_api_key => Err(usage(format!(
                "--host {} lets other machines in; set M3_API_KEY or --api-key, or give --no-api-key to go without",
                self.host
            ))),
            key => Ok(key),
        }
    }
}

fn address(text: &str) -> Result<IpAddr, AddrParseError> {
    if text == "localhost" { Ok(Ipv4Addr::LOCALHOST.into()) } else { text.parse() }
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_bare = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    is_bare.then(|| text.to_owned()).ok_or("give a bare name, such as songs.example.com, with no scheme or port")
}

/// As browsers send it: no path, and no default port.
fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim_end_matches('/').to_lowercase();
    let (scheme, host) = text.split_once("://").unwrap_or_default();
    let host = host.trim_end_matches(if scheme == "https" { ":443" } else { ":80" });
    let is_bare = !host.is_empty()
        && format!("{scheme}{host}").bytes().all(|it| it.is_ascii_alphanumeric() || b"-.:[]".contains(&it));
    is_bare.then(|| format!("{scheme}://{host}")).ok_or("give a scheme and a host, such as http://localhost:5173")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::run::commands::{Cli, Command};

    #[test]
    fn only_loopback_goes_without_a_key_unasked() {
        let starts = |words: &str| match Cli::parse_from(format!("m3-run serve {words}").split_whitespace()).command {
            Some(Command::Serve(args)) => args.check_key(args.api_key.clone()).is_ok(),
            _ => unreachable!(),
        };
        for words in ["", "--host localhost", "--host ::1", "--host 0.0.0.0 --api-key k", "--host :: --no-api-key"] {
            assert!(starts(words), "{words}");
        }
        for words in ["--host 0.0.0.0", "--host ::", "--host 192.0.2.1", "--host 0.0.0.0 --api-key="] {
            assert!(!starts(words), "{words}");
        }
    }
}
