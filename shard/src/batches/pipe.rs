//! Carries a body between two threads, one piece at a time and with no lock.

use bytes::Bytes;
use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;

/// The other end was dropped before the body's end.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the body was cut short")]
pub struct Broken;

struct Piece {
    /// `None` ends the body.
    bytes: Option<Bytes>,
    taken: oneshot::Sender<()>,
}

/// The channel never holds more than one piece, since a writer waits until each is taken.
pub struct PipeWriter(mpsc::UnboundedSender<Piece>);

pub struct PipeReader {
    pieces: mpsc::UnboundedReceiver<Piece>,
    has_ended: bool,
}

pub fn pipe() -> (PipeWriter, PipeReader) {
    let (sender, pieces) = mpsc::unbounded();
    (PipeWriter(sender), PipeReader { pieces, has_ended: false })
}

impl PipeWriter {
    pub async fn write(&mut self, bytes: Bytes) -> Result<(), Broken> {
        let (taken, receipt) = oneshot::channel();
        self.0.unbounded_send(Piece { bytes: Some(bytes), taken }).map_err(|_| Broken)?;
        receipt.await.map_err(|_| Broken)
    }

    pub fn end(self) {
        let (taken, _receipt) = oneshot::channel();
        let _ = self.0.unbounded_send(Piece { bytes: None, taken });
    }
}

impl PipeReader {
    /// Gives `None` at the body's end.
    pub async fn read(&mut self) -> Result<Option<Bytes>, Broken> {
        if self.has_ended {
            return Ok(None);
        }
        let Piece { bytes, taken } = self.pieces.next().await.ok_or(Broken)?;
        let _ = taken.send(());
        self.has_ended = bytes.is_none();
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_writer_waits_for_its_reader() {
        let (mut writer, mut reader) = pipe();
        let mut writing = pin!(writer.write("a".into()));
        assert_eq!(writing.as_mut().now_or_never(), None);
        assert_eq!(reader.read().now_or_never(), Some(Ok(Some("a".into()))));
        assert_eq!(writing.now_or_never(), Some(Ok(())));
    }

    #[test]
    fn a_dropped_writer_is_not_an_end() {
        let (writer, mut reader) = pipe();
        drop(writer);
        assert_eq!(reader.read().now_or_never(), Some(Err(Broken)));

        let (writer, mut reader) = pipe();
        writer.end();
        assert_eq!(reader.read().now_or_never(), Some(Ok(None)));
        assert_eq!(reader.read().now_or_never(), Some(Ok(None)));
    }
}
