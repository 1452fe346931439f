//! What is said of an order while it is made, as JSON.

use std::io;

use serde_json::{Value, json};

use super::fields::{Fault, Wording, at_fault};
use crate::{Cancelled, Error, Event, Kind, Message, Outlook, speech};

pub fn notice(notice: &Message, wording: Wording) -> Value {
    if let Some((done, total)) = notice.count() {
        return progress("selftest", done as u64, total as u64, Some(done as f64 / total as f64), None);
    }
    let field = notice.field().map(|field| wording(field, None));
    json!({"event": "notice", "kind": notice.kind().name(), "field": field, "message": notice.worded(wording)})
}

/// `kind` is for an error that has none of its own.
pub fn error(error: &Error, kind: Kind, wording: Wording) -> Value {
    let is_missing = |cause: &io::Error| cause.kind() == io::ErrorKind::NotFound;
    let missing = kind == Kind::Invalid && error.chain().filter_map(|cause| cause.downcast_ref()).any(is_missing);
    let kind = match Message::kind_of(error) {
        Some(own) => own,
        None if missing => Kind::NotFound,
        None if error.is::<Fault>() => Kind::Invalid,
        None => kind,
    };
    let kind = if error.is::<Cancelled>() { "cancelled" } else { kind.name() };
    let message = Message::word_error(error, wording);
    json!({"event": "error", "kind": kind, "field": at_fault(error, wording), "message": message})
}

/// `done` and `total` are of the stage, and `fraction` of all the work.
pub fn progress(stage: &str, done: u64, total: u64, fraction: Option<f64>, seconds_left: Option<f64>) -> Value {
    json!({
        "event": "progress", "stage": stage, "done": done, "total": total,
        "fraction": fraction.filter(|it| it.is_finite()).map(|it| it.min(1.0)), "seconds_left": seconds_left,
    })
}

/// Words a song's progress and notices.
#[derive(Default)]
pub struct SongTeller {
    /// The last stage, for the outlook that follows it.
    stage: (&'static str, usize, usize),
}

impl SongTeller {
    pub fn tell(&mut self, event: &Event, wording: Wording) -> Option<Value> {
        match *event {
            Event::Message(message) => Some(notice(message, wording)),
            Event::Progress { stage, done, total } => {
                self.stage = (stage.name(), done, total);
                None
            }
            Event::Outlook(Outlook { made, composed, length, seconds_left, .. }) => {
                let (stage, done, total) = self.stage;
                // Composing and rendering count half each, so that it also moves while they take turns.
                let fraction = length.map(|length| (made + composed) / (2.0 * length));
                Some(progress(stage, done as u64, total as u64, fraction, seconds_left))
            }
            _ => None,
        }
    }
}

/// Words the progress and the notices of speech.
pub fn of_speech(event: &speech::Event, wording: Wording) -> Option<Value> {
    match *event {
        speech::Event::Message(message) => Some(notice(message, wording)),
        speech::Event::Progress { piece, pieces, .. } => {
            Some(progress("speak", piece as u64, pieces as u64, Some(piece as f64 / pieces as f64), None))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Field;

    #[test]
    fn the_self_tests_count_is_progress_and_no_warning() {
        let said =
            [Message::from("checking"), Message::from("checking").counting(1, 4)].map(|it| notice(&it, Field::as_name));
        assert_eq!((&said[0]["event"], &said[1]), (&json!("notice"), &progress("selftest", 1, 4, Some(0.25), None)));
    }
}
