//! The usage journal: writing it, shipping it and totalling it. `docs/billing.md` is its manual.

mod config;
mod line;
mod money;
pub mod report;
mod segment;
mod ship;
mod writer;

pub use self::config::Cost;
pub use self::config::UsageConfig;
pub use self::money::Money;
pub use self::writer::JournalWriter;
