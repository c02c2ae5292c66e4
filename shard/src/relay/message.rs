//! The HTTP request that takes an [`Order`] to a replica.

use super::order::Order;
use crate::api::call::Change;
use crate::io::socket::Pieces;
use crate::table::pool::Endpoint;
use crate::wire::http::fields::write_field;

impl Order {
    /// The HTTP request for one replica, with `more` changes to its body, under our `span` of a trace.
    pub(super) fn message(&self, endpoint: &Endpoint, more: &[Change], span: Option<(u128, u64)>) -> Pieces {
        let mut pieces =
            self.call.pieces(more.iter().chain(&self.output_limit.changes).chain(&self.changes), &self.replacements);
        let mut head = Vec::with_capacity(endpoint.headers.len() + self.headers.len() + 256);
        for part in ["POST ", &endpoint.base_path, self.call.route.path, " HTTP/1.1\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        head.extend_from_slice(&endpoint.headers);
        head.extend_from_slice(&self.headers);
        span.inspect(|(trace, span)| write_field(&mut head, "traceparent", format!("00-{trace:032x}-{span:016x}-01")));
        let [media_type, boundary] = self.call.content_type();
        for part in ["via: 1.1 expediter\r\ncontent-type: ", media_type, boundary, "\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        write_field(&mut head, "content-length", itoa::Buffer::new().format(length));
        head.extend_from_slice(b"\r\n");
        pieces.push_front(head.into());
        pieces
    }
}
