//! The requests of a batch: a file's all at once, and a pipe's as they come.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use m3_api::order::json::Object;
use m3_files::{decode_text, read_up_to};
use serde_json::{Deserializer, Value};

/// Some hundred thousand songs with their lyrics.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// A line may hold a clip or a cover, as the server's bodies may.
const MAX_LINE_BYTES: u64 = 48 << 20;
/// So many that a program may write all its requests before it reads an answer.
const MAX_WAITING: usize = 100_000;

pub struct Line {
    /// From 1. In a JSON document, the request's place among the others.
    pub number: usize,
    pub fields: Result<Object>,
}

pub enum Input {
    File(Vec<Line>),
    Pipe(Receiver<Line>),
}

/// `-` is standard input.
pub fn read(path: &Path) -> Result<Input> {
    let open = || {
        if path != Path::new("-") {
            return from_file(File::open(path)?);
        }
        // Elsewhere a pipe may pass for a file, whose end would be waited for.
        #[cfg(unix)]
        return from_file(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?.into());
        #[cfg(not(unix))]
        follow(io::stdin())
    };
    open().with_context(|| format!("cannot read the requests in {}", path.display()))
}

fn from_file(file: File) -> Result<Input> {
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a folder");
    if !metadata.is_file() {
        return follow(file);
    }
    let bytes = read_up_to(file, MAX_FILE_BYTES)?;
    let text = match decode_text(&bytes) {
        // JSON lines with a stray byte, which is the fault of one of them.
        Err(_) if bytes.starts_with(b"{\"") && !bytes.contains(&0) => return follow(io::Cursor::new(bytes)),
        text => text?,
    };
    Ok(Input::File(split(&text)))
}

fn follow(pipe: impl Read + Send + 'static) -> Result<Input> {
    let (sender, lines) = mpsc::sync_channel(MAX_WAITING);
    let mut pipe = BufReader::new(pipe);
    thread::Builder::new().name("input".into()).spawn(move || {
        for number in 1.. {
            let mut bytes = Vec::new();
            let text = match pipe.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes) {
                Ok(0) => return,
                Ok(len) if len as u64 == MAX_LINE_BYTES && !bytes.ends_with(b"\n") => {
                    let _ = pipe.skip_until(b'\n');
                    Err(anyhow!("the line is longer than {} MiB", MAX_LINE_BYTES >> 20))
                }
                Ok(_) => decode_text(&bytes).context("cannot read the line"),
                Err(error) => return drop(sender.send(Line { number, fields: Err(error.into()) })),
            };
            let is_blank = text.as_ref().is_ok_and(|text| text.trim().is_empty());
            if !is_blank && sender.send(Line { number, fields: text.and_then(|text| parse(&text)) }).is_err() {
                return;
            }
        }
    })?;
    Ok(Input::Pipe(lines))
}

fn object(value: Value) -> Result<Object> {
    let Value::Object(mut fields) = value else { anyhow::bail!("a request must be one JSON object") };
    // A table with gaps in a column of whole numbers, as pandas has it, writes 7 as 7.0.
    for value in fields.values_mut().filter(|value| value.is_f64()) {
        if let Some(whole) = value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e15) {
            *value = (whole as i64).into();
        }
    }
    Ok(fields)
}

fn parse(line: &str) -> Result<Object> {
    // Two files that were joined have the second's byte order mark here.
    let value = serde_json::from_str(line.trim_start_matches('\u{feff}').trim_end()).map_err(|error| {
        let cure =
            if error.is_eof() { "; keep each request on one line, with \\n for line breaks in text" } else { "" };
        anyhow!("the line is not valid JSON: {}{cure}", error.to_string().replace("line 1 column", "column"))
    });
    value.and_then(object)
}

/// JSON lines, or else a document: an array, or objects that are spread over lines.
fn split(text: &str) -> Vec<Line> {
    let written = || (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let lines = || Vec::from_iter(written().map(|(number, line)| Line { number, fields: parse(line) }));
    let places =
        |values: Vec<Value>| Vec::from_iter((1..).zip(values).map(|(number, it)| Line { number, fields: object(it) }));
    if let Ok(values) = serde_json::from_str(text) {
        return places(values);
    }
    // A document indents whatever it nests.
    if written().any(|(_, line)| line.starts_with('{') && parse(line).is_ok()) {
        return lines();
    }
    let goes_on = |(_, line): (usize, &str)| line.parse::<Value>().is_err_and(|error| error.is_eof());
    match Deserializer::from_str(text).into_iter().collect() {
        _ if !written().next().is_some_and(goes_on) => lines(),
        Ok(values) => places(values),
        Err::<_, serde_json::Error>(error) => {
            vec![Line { number: error.line(), fields: Err(anyhow!("the file is not valid JSON: {error}")) }]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_and_documents_are_told_apart() {
        for (text, expected) in [
            ("", ""),
            ("{\"a\":7.0}\n{\"a\":7.5}", "1:7 2:7.5"),
            ("{\"a\":1}\r\n\r\n\u{feff}{\"a\":2}", "1:1 3:2"),
            ("  {\"a\":1}\n\n  {\"a\":2}", "1:1 3:2"),
            ("{\n  \"a\": 1\n}\n", "1:1"),
            ("{\n  \"a\": 1\n}\n{\n  \"a\": 2\n}", "1:1 2:2"),
            ("[{\"a\":1}, 7, {\"a\":3}]", "1:1 2:bad 3:3"),
            ("[\n{\"a\":1},\n{\"a\":2}\n]", "1:1 2:2"),
            ("[\n  {\"a\":1},\n  {\"a\":2},\n]", "4:bad"),
            ("{\n[1]\n{\"a\":3}\n{\"a\":\nnull", "1:bad 2:bad 3:3 4:bad 5:bad"),
            ("words\nmore words", "1:bad 2:bad"),
        ] {
            let show =
                |Line { number, fields }| format!("{number}:{}", fields.map_or("bad".into(), |it| it["a"].to_string()));
            assert_eq!(Vec::from_iter(split(text).into_iter().map(show)).join(" "), expected, "{text}");
        }
    }
}
