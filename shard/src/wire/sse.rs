//! Server-sent events (WHATWG HTML §9.2.5–6): splitting a stream into events, and writing them.

use memchr::{memchr, memchr2};

const BOM: &[u8] = b"\xef\xbb\xbf";

/// Keeps idle connections open through other proxies (§9.2.7).
pub const KEEP_ALIVE: &[u8] = b": keep-alive\n\n";

#[derive(Debug, PartialEq)]
pub struct EventTooLarge;

/// Yields each event's name, which may be empty, and its data, however the input is split.
/// Comments and other fields are dropped.
pub struct EventSplitter {
    max_event_bytes: usize,
    /// An unfinished line.
    line: Vec<u8>,
    /// The name of an unfinished event.
    name: Vec<u8>,
    /// The data lines of an unfinished event, each with its LF.
    data: Vec<u8>,
    /// The last line ended in CR, so an LF that comes next belongs to it.
    after_cr: bool,
    is_first_line: bool,
}

impl EventSplitter {
    pub fn new(max_event_bytes: usize) -> Self {
        Self {
            max_event_bytes,
            line: Vec::new(),
            name: Vec::new(),
            data: Vec::new(),
            after_cr: false,
            is_first_line: true,
        }
    }

    pub fn split(&mut self, mut input: &[u8], mut on_event: impl FnMut(&[u8], &[u8])) -> Result<(), EventTooLarge> {
        while !input.is_empty() {
            if self.after_cr {
                self.after_cr = false;
                if input[0] == b'\n' {
                    input = &input[1..];
                    continue;
                }
            }
            let end = memchr2(b'\n', b'\r', input);
            let (line, rest) = input.split_at(end.unwrap_or(input.len()));
            if self.data.len() + self.line.len() + line.len() > self.max_event_bytes {
                return Err(EventTooLarge);
            }
            input = match (line.strip_prefix(b"data: "), rest) {
                // What vLLM sends: a whole one-line event, which needs no copy.
                (Some(data), [b'\n', b'\n', rest @ ..]) if self.line.is_empty() && self.data.is_empty() => {
                    self.is_first_line = false;
                    on_event(&self.name, data);
                    self.name.clear();
                    rest
                }
                (_, [ending, rest @ ..]) => {
                    self.after_cr = *ending == b'\r';
                    let mut start = std::mem::take(&mut self.line);
                    if start.is_empty() {
                        self.end_line(line, &mut on_event);
                    } else {
                        start.extend_from_slice(line);
                        self.end_line(&start, &mut on_event);
                    }
                    rest
                }
                (_, []) => {
                    self.line.extend_from_slice(line);
                    rest
                }
            };
        }
        Ok(())
    }

    /// Whether the next byte begins an event.
    pub fn is_between_events(&self) -> bool {
        self.line.is_empty() && self.data.is_empty() && self.name.is_empty() && !self.after_cr
    }

    /// The memory that an unfinished event takes.
    pub fn held_bytes(&self) -> usize {
        self.line.capacity() + self.data.capacity() + self.name.capacity()
    }

    fn end_line(&mut self, mut line: &[u8], on_event: &mut impl FnMut(&[u8], &[u8])) {
        if self.is_first_line {
            self.is_first_line = false;
            line = line.strip_prefix(BOM).unwrap_or(line);
        }
        if line.is_empty() {
            let data_lines = std::mem::take(&mut self.data);
            if let Some((_newline, data)) = data_lines.split_last() {
                on_event(&self.name, data);
            }
            self.name.clear();
            return;
        }
        let (field, value) = match memchr(b':', line) {
            Some(colon) => (&line[..colon], &line[colon + 1..]),
            None => (line, &[][..]),
        };
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match field {
            b"data" => {
                self.data.extend_from_slice(value);
                self.data.push(b'\n');
            }
            b"event" => value.clone_into(&mut self.name),
            _ => {}
        }
    }
}

/// Writes only `data` lines with LF, the one form that every SDK reads.
pub fn write_event(out: &mut Vec<u8>, data: &[u8]) {
    write_joined_event(out, data, &[]);
}

/// Writes one event whose data is `start` followed by `end`.
pub fn write_joined_event(out: &mut Vec<u8>, start: &[u8], end: &[u8]) {
    out.reserve(start.len() + end.len() + "data: \n\n".len());
    out.extend_from_slice(b"data: ");
    for mut rest in [start, end] {
        while let Some(end) = memchr(b'\n', rest) {
            out.extend_from_slice(&rest[..end]);
            out.extend_from_slice(b"\ndata: ");
            rest = &rest[end + 1..];
        }
        out.extend_from_slice(rest);
    }
    out.extend_from_slice(b"\n\n");
}

pub fn write_named_event(out: &mut Vec<u8>, name: &[u8], data: &[u8]) {
    if !name.is_empty() {
        out.extend_from_slice(b"event: ");
        out.extend_from_slice(name);
        out.push(b'\n');
    }
    write_event(out, data);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split_pieces<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<String>, Result<(), EventTooLarge>) {
        let mut splitter = EventSplitter::new(24);
        let mut events = Vec::new();
        let mut keep =
            |name: &[u8], data: &[u8]| events.push(String::from_utf8_lossy(&[name, data].concat()).into_owned());
        let result = pieces.into_iter().try_for_each(|piece| splitter.split(piece, &mut keep));
        (events, result)
    }

    /// Splits `wire`, and checks that no cut changes the result.
    fn events(wire: &str) -> Result<Vec<String>, EventTooLarge> {
        let wire = wire.as_bytes();
        let whole = split_pieces([wire]);
        for at in 0..wire.len() {
            assert_eq!(split_pieces([&wire[..at], &wire[at..]]), whole, "cut at {at}");
        }
        assert_eq!(split_pieces(wire.chunks(1)), whole);
        let (events, result) = whole;
        result?;
        Ok(events)
    }

    #[test]
    fn every_line_ending_and_one_bom_are_understood() {
        let wire = "\u{feff}data: é\r\n\r\ndata:b\r\rdata:  c\n\n\u{feff}data: lost\n\n";
        assert_eq!(events(wire).unwrap(), ["é", "b", " c"]);
    }

    #[test]
    fn data_lines_join_and_everything_else_is_dropped() {
        let wire = ": hello\n\nid: 1\ndata: a\nretry: 5\ndata\ndata: b\n\nevent: x\n\ndata: unfinished\n";
        assert_eq!(events(wire).unwrap(), ["a\n\nb"]);
    }

    #[test]
    fn a_name_belongs_to_one_event() {
        let wire = "event: a\ndata: 1\n\ndata: 2\n\nevent: lost\n\ndata: 3\n\ndata: 4\r\nevent: x\r\nevent:b\r\n\r\n";
        assert_eq!(events(wire).unwrap(), ["a1", "2", "3", "b4"]);
    }

    #[test]
    fn an_event_is_bounded_whether_in_one_line_or_many() {
        assert_eq!(events(&format!("data: {}\n\n", "x".repeat(30))), Err(EventTooLarge));
        assert_eq!(events(&"data: xx\n".repeat(30)), Err(EventTooLarge));
    }

    #[test]
    fn written_events_read_back_the_same() {
        let mut random = fastrand::Rng::with_seed(3);
        let pieces = ["data: ", "data", ":", "\n", "\n\n", "\r", "\r\n", "é", " ", "\u{feff}"];
        for _ in 0..2000 {
            let wire: String = (0..8).filter_map(|_| random.choice(pieces)).collect();
            for data in events(&wire).unwrap_or_default().iter().filter(|data| data.len() < 12) {
                let mut out = Vec::new();
                write_event(&mut out, data.as_bytes());
                assert_eq!(split_pieces([&out[..]]).0, std::slice::from_ref(data));
            }
        }
    }
}
