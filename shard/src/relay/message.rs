//! The HTTP request that takes an [`Order`] to a replica.

use super::order::Order;
use crate::api::call::Change;
use crate::io::socket::Pieces;
use crate::table::pool::Endpoint;
use crate::wire::http::fields::write_field;

impl Order {
    /// The HTTP request for one replica, with `more` changes to its body, and our own `traceparent` if we trace it.
    pub(super) fn message(&self, endpoint: &Endpoint, more: &[Change], traceparent: Option<&str>) -> Pieces {
        let changes = more.iter().chain(&self.output_limit.changes).chain(&self.changes);
        let mut pieces = self.call.pieces(changes, &self.replacements);
        let body_bytes: usize = pieces.iter().map(|piece| piece.len()).sum();

        let mut head = Vec::with_capacity(endpoint.headers.len() + self.headers.len() + 256);
        for part in ["POST ", &endpoint.base_path, self.call.route.path, " HTTP/1.1\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        head.extend_from_slice(&endpoint.headers);
        head.extend_from_slice(&self.headers);
        if let Some(traceparent) = traceparent {
            write_field(&mut head, "traceparent", traceparent);
        }
        let [media_type, boundary] = self.call.content_type();
        for part in ["via: 1.1 expediter\r\ncontent-type: ", media_type, boundary, "\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        write_field(&mut head, "content-length", itoa::Buffer::new().format(body_bytes));
        head.extend_from_slice(b"\r\n");
        pieces.push_front(head.into());
        pieces
    }
}
