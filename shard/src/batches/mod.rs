//! What passes between the shards and the thread that keeps batches, which alone touches their files.
//!
//! A client's call goes there as an [`Inquiry`](desk::Inquiry). A batch's [`Line`](line::Line) comes back on a
//! socket of its own, and is served as any other request is.

pub mod desk;
pub mod line;
pub mod pipe;
