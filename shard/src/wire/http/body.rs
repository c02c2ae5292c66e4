//! Takes the framing off a message body, however its bytes are split.

use super::Malformed;

/// Bounds one chunk's size line with its extensions, and all the trailers together.
const MAX_OVERHEAD_BYTES: u32 = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

impl Framing {
    pub fn length(self) -> Option<u64> {
        match self {
            Self::Length(length) => Some(length),
            Self::Chunked | Self::UntilClose => None,
        }
    }
}

pub struct BodyDecoder {
    state: BodyState,
    /// Data bytes left in the body or chunk, or the chunk size read so far.
    remaining: u64,
    /// Framing bytes since the last data.
    overhead: u32,
}

/// The states from `SizeStart` on follow the chunked grammar of 9112 §7.1.
#[derive(Clone, Copy, PartialEq)]
enum BodyState {
    Sized,
    UntilClose,
    SizeStart,
    Size,
    AfterSize,
    Extension,
    SizeLf,
    Data,
    DataCr,
    DataLf,
    TrailerStart,
    Trailer,
    TrailerLf,
    FinalLf,
    Done,
}

impl BodyDecoder {
    pub fn new(framing: Framing) -> Self {
        let state = match framing {
            Framing::Length(0) => BodyState::Done,
            Framing::Length(_) => BodyState::Sized,
            Framing::Chunked => BodyState::SizeStart,
            Framing::UntilClose => BodyState::UntilClose,
        };
        Self { state, remaining: framing.length().unwrap_or(0), overhead: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.state == BodyState::Done
    }

    /// Whether the end of the connection is the end of the body, and not a truncation.
    pub fn ends_at_close(&self) -> bool {
        self.state == BodyState::UntilClose
    }

    /// Passes each run of data to `sink`, and returns the bytes used: all, unless the body ended.
    pub fn decode(&mut self, input: &[u8], mut sink: impl FnMut(&[u8])) -> Result<usize, Malformed> {
        let mut rest = input;
        while let Some(&byte) = rest.first() {
            match self.state {
                BodyState::Done => break,
                BodyState::UntilClose => {
                    sink(rest);
                    rest = &[];
                }
                BodyState::Sized | BodyState::Data => {
                    let length = self.remaining.min(rest.len() as u64) as usize;
                    let (data, after) = rest.split_at(length);
                    sink(data);
                    rest = after;
                    self.overhead = 0;
                    self.remaining -= data.len() as u64;
                    if self.remaining == 0 {
                        self.state = if self.state == BodyState::Sized { BodyState::Done } else { BodyState::DataCr };
                    }
                }
                BodyState::SizeStart if let Some((data, after)) = split_plain_chunk(rest) => {
                    sink(data);
                    rest = after;
                    self.overhead = 0;
                }
                _ => {
                    self.state = self.step(byte)?;
                    rest = &rest[1..];
                }
            }
        }
        Ok(input.len() - rest.len())
    }

    fn step(&mut self, byte: u8) -> Result<BodyState, Malformed> {
        self.overhead += 1;
        if self.overhead > MAX_OVERHEAD_BYTES {
            return Err(Malformed("chunk extensions or trailers are longer than 8 KiB"));
        }
        if matches!(self.state, BodyState::SizeStart | BodyState::Size)
            && let Some(digit) = char::from(byte).to_digit(16)
        {
            let shifted = self.remaining.checked_mul(16).ok_or(Malformed("a chunk size overflows"))?;
            self.remaining = shifted + u64::from(digit);
            return Ok(BodyState::Size);
        }
        Ok(match (self.state, byte) {
            (BodyState::Size | BodyState::AfterSize, b' ' | b'\t') => BodyState::AfterSize,
            (BodyState::Size | BodyState::AfterSize, b';') => BodyState::Extension,
            (BodyState::Size | BodyState::AfterSize | BodyState::Extension, b'\r') => BodyState::SizeLf,
            (BodyState::SizeStart | BodyState::Size | BodyState::AfterSize, _) => {
                return Err(Malformed("a chunk size is not hexadecimal digits and CRLF"));
            }
            (BodyState::SizeLf, b'\n') if self.remaining == 0 => BodyState::TrailerStart,
            (BodyState::SizeLf, b'\n') => BodyState::Data,
            (BodyState::DataCr, b'\r') => BodyState::DataLf,
            (BodyState::DataLf, b'\n') => BodyState::SizeStart,
            (BodyState::TrailerStart, b'\r') => BodyState::FinalLf,
            (BodyState::Trailer, b'\r') => BodyState::TrailerLf,
            (BodyState::TrailerLf, b'\n') => BodyState::TrailerStart,
            (BodyState::FinalLf, b'\n') => BodyState::Done,
            (BodyState::Extension, _) if byte != b'\n' => BodyState::Extension,
            (BodyState::TrailerStart | BodyState::Trailer, _) if byte != b'\n' => BodyState::Trailer,
            _ => return Err(Malformed("a line of the chunked body does not end in CRLF")),
        })
    }
}

/// The data of a whole chunk of up to 64 KiB with no extension, as nearly every event is, and what follows it.
fn split_plain_chunk(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut size = 0;
    for (digits, &byte) in input.iter().take(5).enumerate() {
        let Some(digit) = char::from(byte).to_digit(16) else {
            let (data, after) = input[digits..].strip_prefix(b"\r\n")?.split_at_checked(size)?;
            return if size == 0 { None } else { Some((data, after.strip_prefix(b"\r\n")?)) };
        };
        size = 16 * size + digit as usize;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The data, the bytes used and whether the body ended.
    type Decoded = Result<(Vec<u8>, usize, bool), Malformed>;

    fn decode_pieces<'a>(framing: Framing, pieces: impl IntoIterator<Item = &'a [u8]>) -> Decoded {
        let mut decoder = BodyDecoder::new(framing);
        let mut data = Vec::new();
        let mut used = 0;
        for piece in pieces {
            used += decoder.decode(piece, |run| data.extend_from_slice(run))?;
        }
        Ok((data, used, decoder.is_done()))
    }

    /// Decodes `wire`, and checks that no split changes the result.
    fn decode(framing: Framing, wire: &[u8]) -> Decoded {
        let whole = decode_pieces(framing, [wire]);
        for at in 0..wire.len().min(200) {
            assert_eq!(decode_pieces(framing, [&wire[..at], &wire[at..]]), whole, "split at {at}");
        }
        assert_eq!(decode_pieces(framing, wire.chunks(1)), whole);
        whole
    }

    #[test]
    fn extensions_and_trailers_are_dropped_and_the_next_message_is_left() {
        let wire = b"3 ;a=\"b\"\r\nabc\r\nA\r\n0123\r\n6789\r\n00\r\nx: y\r\n\r\nNEXT";
        assert_eq!(decode(Framing::Chunked, wire), Ok((b"abc0123\r\n6789".to_vec(), wire.len() - 4, true)));
        assert_eq!(decode(Framing::Length(3), b"abcNEXT"), Ok((b"abc".to_vec(), 3, true)));
    }

    #[test]
    fn a_truncated_body_is_not_done() {
        assert_eq!(decode(Framing::Chunked, b"1\r\na\r\n0\r\n"), Ok((b"a".to_vec(), 9, false)));
        assert_eq!(decode(Framing::Length(3), b"ab"), Ok((b"ab".to_vec(), 2, false)));
    }

    #[test]
    fn ambiguous_chunks_are_refused() {
        let endless_extension = format!("1;{}", "x".repeat(9000));
        let endless_trailers = format!("0\r\n{}", "a: b\r\n".repeat(2000));
        let cases = ["\r\n", "+1\r\n", "0x1\r\n", "1 1\r\n", "1\na", "1;a\nb\r\n", "1\r\nab", "1\r\na\n", "0\r\n\n"];
        for wire in cases.into_iter().chain(["10000000000000000\r\n", &endless_extension, &endless_trailers]) {
            assert!(decode(Framing::Chunked, wire.as_bytes()).is_err(), "{wire:?}");
        }
    }

    #[test]
    fn random_bytes_decode_alike_however_they_are_split() {
        let mut random = fastrand::Rng::with_seed(2);
        let pieces = ["1\r\na\r\n", "0\r\n", "\r\n", "2", ";", "\r", "\n", " ", "f"];
        for _ in 0..2000 {
            let wire: String = (0..6).filter_map(|_| random.choice(pieces)).collect();
            let _ = decode(Framing::Chunked, wire.as_bytes());
        }
    }
}
