//! Errors as clients get them, in the shape that OpenAI's clients read.

use std::io::{self, ErrorKind};

use anyhow::Error;
use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use m3_api::order::json::at_fault;
pub use m3_api::order::json::{Wording, in_job};
use m3_api::{Field, Kind, Message};
use schemars::JsonSchema;
use serde::Serialize;

const RETRY_SECONDS: u32 = 5;

pub type Reply<T = Response> = Result<T, Refusal>;

/// The speech route has OpenAI's names, and counts lengths in frames, 25 a second.
pub fn in_speech(field: Field, value: Option<&str>) -> String {
    let frames =
        value.and_then(|seconds| seconds.parse::<f64>().ok()).map(|seconds| format!(" {}", (25.0 * seconds).floor()));
    match field {
        Field::Duration | Field::MaxRows => format!("max_new_tokens{}", frames.unwrap_or_default()),
        Field::Lyrics | Field::Text => "input".into(),
        Field::Caption => "instructions".into(),
        Field::Instrumental => "the input \"[instrumental]\"".into(),
        Field::ReferenceText => "ref_text".into(),
        Field::KvType | Field::DitArithmetic => field.as_flag(value),
        _ => in_job(field, value),
    }
}

/// What is no fault of a job, and may pass. Jobs wait it out.
#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Shortage,
    Overwritten,
}

impl Trouble {
    pub fn of(error: &Error) -> Option<Self> {
        let is_shortage = |error: &io::Error| {
            // ENFILE and EMFILE have no kind, and `tempfile` hides their numbers in its text.
            let is_out_of_files =
                cfg!(unix) && [23, 24].iter().any(|code| error.to_string().contains(&format!("(os error {code})")));
            is_out_of_files
                || matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
        };
        let shortage =
            error.chain().filter_map(|cause| cause.downcast_ref()).any(is_shortage).then_some(Self::Shortage);
        shortage.or((Message::kind_of(error) == Some(Kind::Overwritten)).then_some(Self::Overwritten))
    }

    /// For anyone to read, so it names no file.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Shortage => "the server is short of disk space or of open files",
            Self::Overwritten => "a file of the model was written over, and is not whole yet",
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    status: StatusCode,
    pub message: String,
    /// The field at fault.
    param: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None }
    }

    pub fn missing(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn field(name: &str, message: impl Into<String>) -> Self {
        Self { param: Some(name.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// An error that is not a refusal already gets `status`, unless it may pass.
    pub fn of(error: Error, status: StatusCode, wording: Wording) -> Self {
        error.downcast().unwrap_or_else(|error: Error| Self {
            status: if Trouble::of(&error).is_some() { StatusCode::SERVICE_UNAVAILABLE } else { status },
            message: Message::word_error(&error, wording),
            param: at_fault(&error, wording),
        })
    }

    pub fn internal(error: impl Into<Error>) -> Self {
        Self::of(error.into(), StatusCode::INTERNAL_SERVER_ERROR, in_job)
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Problem {
    error: Fault,
}

#[derive(Serialize, JsonSchema)]
struct Fault {
    message: String,
    r#type: &'static str,
    /// The field at fault.
    param: Option<String>,
    code: u16,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        let error = Fault { message: self.message, r#type: kind, param: self.param, code: self.status.as_u16() };
        let mut response = (self.status, Json(Problem { error })).into_response();
        response.headers_mut().extend(match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((header::RETRY_AFTER, RETRY_SECONDS.into()))
            }
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}
