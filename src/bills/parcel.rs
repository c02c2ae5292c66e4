//! An answer as bytes: any number of files, and then either a receipt or the reason for its failure.

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read, Write};

use anyhow::{Error, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

const CHUNK_BYTES: usize = 64 << 10;
const MAX_FRAME_BYTES: usize = 1 << 20;

/// Each frame is one of these, four bytes of length, and its content.
const FILE_NAME: u8 = b'N';
/// An empty one ends the file.
const CHUNK: u8 = b'C';
const RECEIPT: u8 = b'R';
const FAILURE: u8 = b'F';

/// Takes a file's name and its content.
pub type EachFile<'a> = &'a mut dyn FnMut(&str, &mut dyn Read) -> Result<()>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Receipt {
    /// The gateways whose whole parts the answer has held.
    pub held: BTreeSet<String>,
    /// Why the sender's own part is not whole, if it is not.
    pub flaw: Option<String>,
}

pub enum AnswerFailure {
    /// The sender's part is missing.
    Missing(Error),
    /// The caller's own function has refused a file.
    Refused(Error),
}

pub fn write(out: &mut impl Write, answer: impl FnOnce(EachFile) -> Result<Receipt>) -> Result<()> {
    match answer(&mut |name, content| Ok(write_file(out, name, content)?)) {
        Ok(receipt) => write_frame(out, RECEIPT, &serde_json::to_vec(&receipt)?)?,
        Err(error) => write_frame(out, FAILURE, format!("{error:#}").as_bytes())?,
    }
    Ok(out.flush()?)
}

fn write_file(out: &mut impl Write, name: &str, content: &mut dyn Read) -> io::Result<()> {
    write_frame(out, FILE_NAME, name.as_bytes())?;
    let mut chunk = Vec::new();
    loop {
        chunk.clear();
        content.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
        write_frame(out, CHUNK, &chunk)?;
        if chunk.is_empty() {
            return Ok(());
        }
    }
}

fn write_frame(out: &mut impl Write, kind: u8, content: &[u8]) -> io::Result<()> {
    out.write_all(&[kind])?;
    out.write_all(&(content.len() as u32).to_le_bytes())?;
    out.write_all(content)
}

pub fn read(source: &mut impl Read, each: EachFile) -> Result<Receipt, AnswerFailure> {
    use AnswerFailure::{Missing, Refused};
    loop {
        let name = match read_frame(source).map_err(Missing)? {
            (FILE_NAME, name) => name,
            (RECEIPT, receipt) => return serde_json::from_slice(&receipt).map_err(|error| Missing(error.into())),
            _ => return Err(Missing(anyhow!("its answer cannot be read"))),
        };
        let mut file = FileReader { source, chunk: Cursor::default(), has_ended: false, failure: None };
        let outcome = each(&String::from_utf8_lossy(&name), &mut file);
        if outcome.is_ok() {
            let _ = io::copy(&mut file, &mut io::sink());
        }
        if let Some(failure) = file.failure {
            return Err(Missing(failure));
        }
        outcome.map_err(Refused)?;
    }
}

fn read_frame(source: &mut impl Read) -> Result<(u8, Vec<u8>)> {
    let mut head = [0; 5];
    source.read_exact(&mut head)?;
    let [kind, length @ ..] = head;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_FRAME_BYTES, "its answer cannot be read");
    let mut content = vec![0; length];
    source.read_exact(&mut content)?;
    if kind == FAILURE {
        bail!("{}", String::from_utf8_lossy(&content));
    }
    Ok((kind, content))
}

struct FileReader<'a, R> {
    source: &'a mut R,
    chunk: Cursor<Vec<u8>>,
    has_ended: bool,
    failure: Option<Error>,
}

impl<R: Read> Read for FileReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_used_up = self.chunk.position() == self.chunk.get_ref().len() as u64;
        if is_used_up && !self.has_ended && self.failure.is_none() {
            match read_frame(self.source) {
                Ok((CHUNK, chunk)) => {
                    self.has_ended = chunk.is_empty();
                    self.chunk = Cursor::new(chunk);
                }
                Ok(_) => self.failure = Some(anyhow!("its answer cannot be read")),
                Err(error) => self.failure = Some(error),
            }
        }
        if self.failure.is_some() {
            return Err(io::Error::other("the answer has failed"));
        }
        self.chunk.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parcel(ending: Result<Receipt>) -> Vec<u8> {
        let mut bytes = Vec::new();
        let answer = |each: EachFile| {
            each("unread", &mut &b"passed over"[..])?;
            each("empty", &mut io::empty())?;
            each("full", &mut &b"one\ntwo\n"[..])?;
            ending
        };
        write(&mut bytes, answer).unwrap();
        bytes
    }

    fn unpack(mut bytes: &[u8]) -> Result<(String, Receipt), String> {
        let mut text = String::new();
        let outcome = read(&mut bytes, &mut |name, content| {
            text += name;
            if name != "unread" {
                content.read_to_string(&mut text)?;
            }
            Ok(())
        });
        match outcome {
            Ok(receipt) => Ok((text, receipt)),
            Err(AnswerFailure::Missing(error)) => Err(error.to_string()),
            Err(AnswerFailure::Refused(error)) => panic!("{error}"),
        }
    }

    #[test]
    fn an_answer_that_is_cut_at_any_byte_is_missing() {
        let receipt = Receipt { held: ["other".to_owned()].into(), flaw: Some("gaps".to_owned()) };
        let whole = parcel(Ok(receipt.clone()));
        assert_eq!(unpack(&whole), Ok(("unreademptyfullone\ntwo\n".to_owned(), receipt)));
        for cut in 0..whole.len() {
            assert!(unpack(&whole[..cut]).is_err(), "{cut}");
        }
        assert_eq!(unpack(&parcel(Err(anyhow!("the disk has failed")))), Err("the disk has failed".to_owned()));
    }
}
