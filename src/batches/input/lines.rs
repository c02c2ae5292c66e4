//! Splits a file into lines, however it was saved, in bounded memory.

use std::io::{self, BufRead};

use memchr::memchr2;

const BOM: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    /// As an editor counts: from 1, and with the blank lines.
    pub number: u64,
    pub offset: u64,
    pub length: usize,
}

pub struct Lines<R> {
    reader: R,
    max_bytes: usize,
    text: Vec<u8>,
    number: u64,
    offset: u64,
    /// A line feed that comes next belongs to the last line's end.
    is_after_return: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R, max_bytes: usize) -> Self {
        Self { reader, max_bytes, text: Vec::new(), number: 0, offset: 0, is_after_return: false }
    }

    /// The next line that is not blank. One that is over the limit has its true length, but only part of its text.
    pub fn next_line(&mut self) -> io::Result<Option<(Position, &[u8])>> {
        while let Some(mut position) = self.read_line()? {
            // Files that were joined have a mark at the start of each.
            let start = if self.text.starts_with(BOM) { BOM.len() } else { 0 };
            position.offset += start as u64;
            position.length -= start;
            if position.length > self.max_bytes || !self.text[start..].trim_ascii().is_empty() {
                return Ok(Some((position, &self.text[start..])));
            }
        }
        Ok(None)
    }

    fn read_line(&mut self) -> io::Result<Option<Position>> {
        if std::mem::take(&mut self.is_after_return) && self.reader.fill_buf()?.first() == Some(&b'\n') {
            self.consume(1);
        }
        self.text.clear();
        self.number += 1;
        let mut position = Position { number: self.number, offset: self.offset, length: 0 };
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok((position.length > 0).then_some(position));
            }
            let end = memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            let room = self.max_bytes.saturating_add(BOM.len()) - self.text.len();
            self.text.extend_from_slice(&buffer[..length.min(room)]);
            position.length += length;
            if let Some(end) = end {
                self.is_after_return = buffer[end] == b'\r';
                self.consume(end + 1);
                return Ok(Some(position));
            }
            self.consume(length);
        }
    }

    fn consume(&mut self, bytes: usize) {
        self.reader.consume(bytes);
        self.offset += bytes as u64;
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    #[test]
    fn every_ending_gives_the_same_lines_wherever_a_read_stops() {
        let file = "\u{feff}one\r\n\r\n \t\ntwo\rthree\n\u{feff}\nfour".as_bytes();
        for capacity in 1..=file.len() {
            let mut lines = Lines::new(BufReader::with_capacity(capacity, file), 5);
            let mut seen = Vec::new();
            while let Some((position, text)) = lines.next_line().unwrap() {
                assert_eq!(&file[position.offset as usize..][..position.length], text);
                seen.push(format!("{} {}", position.number, str::from_utf8(text).unwrap()));
            }
            assert_eq!(seen, ["1 one", "4 two", "5 three", "7 four"]);
        }
    }

    #[test]
    fn a_long_line_is_measured_but_not_held() {
        let file = format!("{}\nb", "a".repeat(1000));
        let mut lines = Lines::new(file.as_bytes(), 10);
        let (position, text) = lines.next_line().unwrap().unwrap();
        assert_eq!((position.length, text.len()), (1000, 13));
        assert_eq!(lines.next_line().unwrap().unwrap().1, b"b");
    }
}
