//! Formats, as bytes in and out. Nothing here touches a socket.

pub mod digest;
pub mod http;
pub mod json;
pub mod proxy;
pub mod sse;
pub mod token;
