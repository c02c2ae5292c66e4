//! A TLS session as bytes in and bytes out, shared by a connection's two directions.

use std::cell::RefCell;
use std::io::{self, BufRead, Write};
use std::rc::Rc;

#[derive(Clone)]
pub struct TlsSession(Rc<RefCell<rustls::Connection>>);

impl TlsSession {
    pub fn new(connection: impl Into<rustls::Connection>) -> Self {
        let mut connection = connection.into();
        // Each write is sent before the next is made, which is the bound.
        connection.set_buffer_limit(None);
        Self(Rc::new(RefCell::new(connection)))
    }

    pub fn is_handshaking(&self) -> bool {
        self.0.borrow().is_handshaking()
    }

    /// Appends whatever plain text `wire` completes, and says whether the peer has closed.
    pub fn decrypt(&self, mut wire: &[u8], plain: &mut Vec<u8>) -> io::Result<bool> {
        let mut connection = self.0.borrow_mut();
        while !wire.is_empty() {
            connection.read_tls(&mut wire)?;
            let state = connection.process_new_packets().map_err(io::Error::other)?;
            let mut reader = connection.reader();
            while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
                let length = bytes.len();
                plain.extend_from_slice(bytes);
                reader.consume(length);
            }
            if state.peer_has_closed() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Replaces the plain text in `buffer` by all that the session has to send.
    pub fn encrypt(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let mut connection = self.0.borrow_mut();
        connection.writer().write_all(buffer)?;
        buffer.clear();
        while connection.wants_write() {
            connection.write_tls(buffer)?;
        }
        Ok(())
    }

    pub fn close(&self) {
        self.0.borrow_mut().send_close_notify();
    }
}
