//! Notices, progress and errors as JSON, for the front ends that answer another program.

use std::io;

use serde_json::{Value, json};

use super::Event;
use crate::order::json::{Fault, Wording, at_fault};
use crate::{Cancelled, Error, Kind, Message};

/// None for a part of a take.
pub fn event(event: Event, wording: Wording) -> Option<Value> {
    match event {
        Event::Notice(message) => Some(notice(message, wording)),
        Event::Progress(it) => {
            let seconds_left = it.outlook.and_then(|outlook| outlook.seconds_left);
            Some(progress(it.stage.name(), it.done as u64, it.total as u64, it.fraction(), seconds_left))
        }
        Event::Take(..) => None,
    }
}

/// One that only counts the self-test's cases becomes progress.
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
