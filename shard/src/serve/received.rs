//! A request's body as it came, which may be compressed.

use bytes::Bytes;

use crate::api::call::Call;
use crate::api::error::{ApiError, Code};
use crate::api::route::Route;
use crate::buffers::{Buffer, Overflow, Share};
use crate::prompt::give_way;
use crate::settings::Limits;
use crate::wire::http::coding::{Coding, WINDOW_BYTES};

/// A template may take time in the square of the messages, and a small body can hold hundreds.
const MAX_QUICK_OBJECTS: usize = 128;
/// What is decompressed in one turn of a worker.
const TURN_BYTES: usize = 256 << 10;

pub struct Received {
    pub bytes: Bytes,
    pub coding: Option<Coding>,
    pub multipart_type: Vec<u8>,
}

impl Received {
    /// Whether a shard may read the body by itself.
    pub fn is_quick_to_read(&self, max_bytes: usize) -> bool {
        self.bytes.len() <= max_bytes
            && self.coding.is_none()
            && self.multipart_type.is_empty()
            && memchr::memchr_iter(b'{', &self.bytes).count() <= MAX_QUICK_OBJECTS
    }

    pub async fn read(self, route: &'static Route, limits: &Limits, share: &Share) -> Result<Call, ApiError> {
        let Self { mut bytes, coding, multipart_type } = self;
        if let Some(coding) = coding {
            bytes = Box::pin(decompress(coding, &bytes, limits.max_body, share)).await?;
        }
        Call::read(route, &multipart_type, bytes, limits.max_json_depth)
    }
}

async fn decompress(coding: Coding, compressed: &[u8], max_body: usize, share: &Share) -> Result<Bytes, ApiError> {
    let overflow = |why| ApiError::overflow(why, Code::BodyTooLarge, "body", max_body);
    let damaged = |cause| ApiError::new(Code::InvalidHttp, format!("The body cannot be decompressed: {cause}."));
    let mut window = share.sibling();
    let mut body = Buffer::new(share.sibling(), None, max_body);
    if !window.resize(WINDOW_BYTES) {
        return Err(overflow(Overflow::NoRoom));
    }
    let mut decoder = coding.decoder(compressed).map_err(damaged)?;
    let mut piece = vec![0; TURN_BYTES];
    while let length @ 1.. = decoder.read(&mut piece).map_err(damaged)? {
        body.push(&piece[..length]);
        body.spare().map_err(overflow)?;
        give_way().await;
    }
    Ok(body.freeze())
}
