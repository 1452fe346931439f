//! MP4 files are nested *atoms*: a length, a name of four letters, and a body. Numbers are big-endian.

pub mod read;
mod write;

pub use self::write::M4a;
