//! `multipart/form-data` (RFC 7578).
//!
//! A form is written again with a boundary and headers of our own, so a replica cannot find other parts
//! in it than we did. The values are never copied.

use bytes::Bytes;
use memchr::memmem;
use ring::rand::{SecureRandom, SystemRandom};

use super::Malformed;
use super::fields::HeaderFields;
use crate::wire::digest::hex;

/// The engine's forms have about thirty fields.
const MAX_PARTS: usize = 128;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct FormPart {
    pub name: String,
    /// Present for a file.
    pub file_name: Option<String>,
    pub value: Bytes,
}

pub fn parse(content_type: &[u8], body: &Bytes) -> Result<Vec<FormPart>, Malformed> {
    let boundary = parameter(content_type, "boundary").filter(|boundary| !boundary.is_empty());
    let boundary = boundary.ok_or(Malformed("Content-Type must be multipart/form-data, with a boundary"))?;
    let delimiter = [b"\r\n--", boundary].concat();
    let find_delimiter =
        |rest: &[u8]| memmem::find(rest, &delimiter).ok_or(Malformed("its closing boundary is missing"));
    // The first delimiter needs no line break before it.
    let mut rest = match body.strip_prefix(&delimiter[2..]) {
        Some(rest) => rest,
        None => &body[find_delimiter(body)? + delimiter.len()..],
    };
    let mut parts = Vec::new();
    while !rest.starts_with(b"--") {
        let end = find_delimiter(rest)?;
        parts.push(parse_part(body, &rest[..end])?);
        if parts.len() > MAX_PARTS {
            return Err(Malformed("it has more than 128 parts"));
        }
        rest = &rest[end + delimiter.len()..];
    }
    Ok(parts)
}

/// `part` is what lies between two delimiters of `body`.
fn parse_part(body: &Bytes, part: &[u8]) -> Result<FormPart, Malformed> {
    let part = part.strip_prefix(b"\r\n").ok_or(Malformed("a boundary is not on a line of its own"))?;
    let mut headers = [httparse::EMPTY_HEADER; 8];
    let Ok(httparse::Status::Complete((length, headers))) = httparse::parse_headers(part, &mut headers) else {
        return Err(Malformed("a part's headers are invalid"));
    };
    let disposition = HeaderFields(headers).first("content-disposition").unwrap_or_default();
    let name = parameter(disposition, "name").ok_or(Malformed("a part has no name"))?;
    let file_name = parameter(disposition, "filename").or(parameter(disposition, "filename*"));
    Ok(FormPart { name: safe_name(name), file_name: file_name.map(safe_name), value: body.slice_ref(&part[length..]) })
}

/// A boundary that no client can guess, and so none can put in a value.
pub fn new_boundary() -> String {
    let mut random = [0; 16];
    SystemRandom::new().fill(&mut random).expect("the kernel gives random bytes");
    hex(&random)
}

/// The pieces of a form.
pub fn write(boundary: &str, parts: impl Iterator<Item = FormPart>) -> impl Iterator<Item = Bytes> {
    let pieces = parts.flat_map(move |FormPart { name, file_name, value }| {
        let file_name = match file_name {
            Some(name) => format!("; filename=\"{name}\""),
            None => String::new(),
        };
        let head = format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"{file_name}\r\n\r\n");
        [head.into(), value, "\r\n".into()]
    });
    pieces.chain([format!("--{boundary}--\r\n").into()])
}

/// The value of a header's parameter, without its quotes.
fn parameter<'a>(header: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    for parameter in header.split(|&byte| byte == b';').skip(1) {
        let Some(equals) = memchr::memchr(b'=', parameter) else { continue };
        let name = parameter[..equals].trim_ascii();
        if !name.eq_ignore_ascii_case(wanted.as_bytes()) {
            continue;
        }
        let value = parameter[equals + 1..].trim_ascii();
        return match value.strip_prefix(b"\"") {
            Some(inside) => Some(inside.strip_suffix(b"\"").unwrap_or(inside)),
            None => Some(value),
        };
    }
    None
}

/// The name, with nothing in it that any parser would give a meaning.
fn safe_name(name: &[u8]) -> String {
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.[] ".contains(&byte);
    name.iter().take(MAX_NAME_BYTES).map(|&byte| if is_safe(byte) { char::from(byte) } else { '_' }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TYPE: &[u8] = b"Multipart/Form-Data; charset=utf-8; Boundary=\"b 1\"";
    const FORM: &str = "preamble\r\n--b 1\r\ncontent-disposition: form-data; filename=\"a;\\\".wav\"; name=file\r\n\
        Content-Type: audio/wav\r\n\r\nRIFF\r\n--b 2\r\n\r\n--b 1\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nm\r\n--b 1--";

    #[test]
    fn a_form_that_is_written_again_reads_the_same() {
        let parts = parse(TYPE, &FORM.into()).unwrap();
        let file = FormPart { name: "file".into(), file_name: Some("a".into()), value: "RIFF\r\n--b 2\r\n".into() };
        assert_eq!(parts, [file, FormPart { name: "model".into(), file_name: None, value: "m".into() }]);
        let written = Vec::from_iter(write("c", parts.iter().cloned())).concat();
        assert_eq!(parse(b"multipart/form-data;boundary=c", &written.into()), Ok(parts));
    }

    #[test]
    fn a_form_that_is_cut_or_damaged_never_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for at in 0..FORM.len() {
            assert!(parse(TYPE, &FORM[..at].into()).is_err(), "{at}");
            let mut damaged = FORM.as_bytes().to_vec();
            damaged[at] = *random.choice(b"\r\n-\";=\xff").unwrap();
            assert!(parse(TYPE, &damaged.into()).ok().is_none_or(|parts| parts.len() <= 2));
        }
    }
}
