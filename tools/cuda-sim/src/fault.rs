//! Broken rules, with the driver's status codes.

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    StubLibrary = 34,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidPtx = 218,
    UnsupportedPtxVersion = 222,
    InvalidHandle = 400,
    NotFound = 500,
    IllegalAddress = 700,
    MisalignedAddress = 716,
    LaunchFailed = 719,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
}

/// Boxed, so that the interpreter's results fit a register.
pub type Result<T = ()> = std::result::Result<T, Box<Fault>>;

#[derive(Clone, Debug)]
pub struct Fault {
    pub status: Status,
    pub message: String,
}

impl Fault {
    #[cold]
    pub fn new(status: Status, message: String) -> Box<Self> {
        Box::new(Fault { status, message })
    }

    /// Says where it happened.
    #[cold]
    pub fn at(&self, place: impl std::fmt::Display) -> Box<Self> {
        Fault::new(self.status, format!("{place}: {}", self.message))
    }
}

/// Returns a [`Fault`] with a [`Status`] and a formatted message.
macro_rules! fail {
    ($status:ident, $($message:tt)*) => {
        return Err($crate::fault::Fault::new($crate::fault::Status::$status, format!($($message)*)))
    };
}
pub(crate) use fail;
