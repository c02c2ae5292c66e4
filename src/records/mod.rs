//! The usage journal: writing it, shipping it and totalling it. `docs/billing.md` is its manual.

mod archive;
pub mod crowd;
pub mod files;
pub mod find;
pub mod line;
pub mod report;
pub mod segment;
mod ship;
pub mod spans;
pub mod story;
mod writer;

pub use self::report::period::instant;
pub use self::writer::JournalWriter;
