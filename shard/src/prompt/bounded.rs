//! Output that refuses to grow past a limit.

use std::io::{self, Write};

pub struct BoundedBuffer {
    bytes: Vec<u8>,
    limit: usize,
}

impl BoundedBuffer {
    pub fn new(capacity: usize, limit: usize) -> Self {
        Self { bytes: Vec::with_capacity(capacity), limit }
    }

    pub fn into_string(self) -> Option<String> {
        String::from_utf8(self.bytes).ok()
    }
}

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + bytes.len() > self.limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
