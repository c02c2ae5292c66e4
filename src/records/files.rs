//! Finds a journal's segments, and reads their lines whatever they are compressed or encoded with.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use walkdir::WalkDir;

use crate::records::line::MAX_LINE_BYTES;
use crate::records::segment;

const STDIN: &str = "-";
/// How files of bzip2, xz, zip and lz4 start.
const UNSUPPORTED: [&[u8]; 4] = [b"BZh", b"\xfd7zX", b"PK\x03\x04", b"\x04\x22\x4d\x18"];

/// A file that is named is always read. In a folder, one that is passed over gets a warning.
pub fn find(journals: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for journal in journals {
        if journal.is_dir() {
            let warn = |path: &Path| eprintln!("warning: {} is skipped: it is not a *.jsonl file", path.display());
            let mut segments = segments_in(journal, warn)?;
            if segments.is_empty() {
                eprintln!("warning: {} holds no segment", journal.display());
            }
            paths.append(&mut segments);
        } else {
            paths.push(journal.clone());
        }
    }
    Ok(paths)
}

pub fn segments_in(folder: &Path, on_skipped: impl Fn(&Path)) -> Result<Vec<PathBuf>> {
    let is_hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name().min_depth(1).into_iter();
    let mut paths = Vec::new();
    for entry in walk.filter_entry(|entry| !is_hidden(entry) && entry.file_name() != "lost+found") {
        let entry = entry.map_err(|error| anyhow!("cannot list {}: {error}", folder.display()))?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is_named_as_segment = name.contains(".jsonl") || name.contains(".ndjson");
        if entry.file_type().is_file() && is_named_as_segment {
            paths.push(entry.into_path());
        } else if !entry.file_type().is_dir() {
            on_skipped(entry.path());
        }
    }
    Ok(paths)
}

/// Gives each line with its number. One that is too long is given once, cut just over the limit.
pub fn for_each_line_in(name: &str, content: impl Read, mut each: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
    let context = || format!("cannot read {name}");
    let mut reader = BufReader::with_capacity(256 << 10, decode(content).with_context(context)?);
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        let length =
            reader.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line).with_context(context)?;
        if length == 0 {
            break;
        }
        each(number, &line)?;
        if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") {
            reader.skip_until(b'\n').with_context(context)?;
        }
    }
    Ok(())
}

pub fn open(path: &Path) -> Result<impl Read> {
    decode(open_undecoded(path)?)
}

pub fn open_undecoded(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == STDIN { Box::new(io::stdin()) } else { Box::new(segment::open(path)?.file) })
}

/// The content says how a file is compressed. Its name may be wrong, and a pipe has none.
fn decode<'a>(mut source: impl Read + 'a) -> Result<impl Read + 'a> {
    let mut magic = Vec::new();
    source.by_ref().take(4).read_to_end(&mut magic)?;
    ensure!(!UNSUPPORTED.iter().any(|start| magic.starts_with(start)), "only gzip and zstd are read; unpack it first");

    let source = Cursor::new(magic.clone()).chain(source);
    let bytes: Box<dyn Read + 'a> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(source)),
        // The second is a skippable frame, which `pzstd` starts with.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::new(source)?),
        _ => Box::new(source),
    };
    // PowerShell's `>` writes UTF-16.
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))
}
