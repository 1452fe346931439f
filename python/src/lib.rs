//! The native half of the Python package. Options come as JSON, and all work is a [`Task`] that answers in JSON, so
//! that what Python users see is written in Python, in `m3/`.

#![forbid(unsafe_code)]

mod save;
mod session;
mod task;

use std::ffi::OsString;
use std::io::Write;

use m3::order::json;
use m3::{Caption, Field, Kind, VERSION};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use self::task::Task;

/// A field as a keyword.
fn as_keyword(field: Field, value: Option<&str>) -> String {
    let name = match field {
        Field::From => "from_",
        Field::Continue => "continue_",
        Field::Out => "path",
        _ => field.name(),
    };
    value.map_or_else(|| name.into(), |value| format!("{name}={value}"))
}

/// Samples, from the bytes of a NumPy array.
fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
}

/// Does the work of `m3-convert`. The result is what that would print.
#[pyfunction]
fn convert(words: Vec<OsString>) -> PyResult<Task> {
    Task::spawn(Kind::Invalid, |outbox| {
        let printed = m3_cli::convert::call(words, VERSION, outbox.loading()).map_err(|error| match error.downcast() {
            // The rest is about a command line's usage.
            Ok::<clap::Error, _>(misuse) => {
                let text = misuse.to_string();
                let reason = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
                anyhow::anyhow!("{reason}")
            }
            Err(error) => error,
        });
        Ok(printed?.into())
    })
}

/// Raises a `ValueError` with the message and any field that is at fault.
#[pyfunction]
fn caption(fields: &str) -> PyResult<String> {
    let write = || json::read::<Caption>(&serde_json::from_str(fields)?)?.text();
    write().map_err(|error| {
        let field = error.downcast_ref::<m3::Message>().and_then(m3::Message::field).map(Field::name);
        PyValueError::new_err((error.to_string(), field))
    })
}

/// Runs one of the programs, and returns its exit status.
#[pyfunction]
fn main(py: Python, words: Vec<OsString>, converts: bool) -> u8 {
    let status =
        py.detach(|| if converts { m3_cli::convert::main(words, VERSION) } else { m3_cli::run::main(words, VERSION) });
    // As the end of a Rust program would. If nobody is reading, nothing is lost.
    let _ = std::io::stdout().flush();
    status
}

/// Names the command of the child process that tries a GPU's driver. It must call `try_driver`.
#[pyfunction]
fn isolate_drivers(program: OsString, arguments: Vec<OsString>) {
    m3::drivers::start_with(program, arguments);
}

/// Never returns.
#[pyfunction]
fn try_driver() {
    m3::drivers::answer()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{caption, convert, isolate_drivers, main, save::save, session::Session, task::Task, try_driver};

    #[pymodule_export]
    const BUILD: &str = m3::VERSION;
}
