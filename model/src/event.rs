//! What a caller hears while a model is fetched, converted or opened.

use m3_message::Message;

/// Progress, and things that the user should be told.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// Something that the user should know.
    Notice(Message),
    /// The result will be worse than it need be.
    Warning(Message),
    /// A long task begins, with this many bytes to get through.
    Begin { task: &'static str, bytes: u64 },
    /// So many more bytes of the task are done, the last of them in `file`.
    Advance { file: String, bytes: u64 },
}

impl Event {
    /// A notice, from a message or from text.
    pub fn notice(message: impl Into<Message>) -> Self {
        Self::Notice(message.into())
    }
}

pub type Listener<'a> = &'a mut dyn FnMut(Event);
