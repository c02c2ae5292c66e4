//! A batch's input file: its lines, what each asks for, and the order in which to run them.

mod lines;
mod plan;
mod prefix;
mod request;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

pub use self::lines::Position;
pub use self::plan::{Plan, Rules};
pub use self::request::Request;
use super::batch::Flaw;
use super::store::disk;

pub struct Input(File);

impl Input {
    /// Lines are read where they lie, so a file in UTF-16, as PowerShell saves it, is first replaced by its UTF-8.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let mut start = [0; 2];
        file.read_at(&mut start, 0)?;
        if !matches!(start, [0xff, 0xfe] | [0xfe, 0xff]) {
            return Ok(Self(file));
        }
        let draft = path.with_extension("draft");
        let mut converted = disk::create(&draft)?;
        io::copy(&mut DecodeReaderBytesBuilder::new().strip_bom(true).build(file), &mut converted)?;
        converted.sync_data()?;
        fs::rename(draft, path)?;
        Ok(Self(File::open(path)?))
    }

    /// Call this once, since it reads the file from start to end.
    pub fn plan(&self, rules: &Rules) -> io::Result<Result<Plan, Vec<Flaw>>> {
        plan::make(&self.0, rules)
    }

    /// For a line that is in the plan.
    pub fn with_request<T>(&self, position: Position, read: impl FnOnce(Request) -> T) -> io::Result<T> {
        let mut line = vec![0; position.length];
        self.0.read_exact_at(&mut line, position.offset)?;
        match Request::parse(&line) {
            Ok(request) => Ok(read(request)),
            Err(_) => Err(io::Error::other(format!("line {} has changed since it was checked", position.number))),
        }
    }
}
