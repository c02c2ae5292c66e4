//! Streams a multipart upload to its tenant's shelf.

use std::fs::{self, File};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use multer::{Field, Multipart};
use serde_json::Value;
use shard::api::error::{ApiError, Code, clip};
use shard::batches::pipe::PipeReader;

use super::call::{Call, Failure, invalid};
use super::limits;
use crate::batches::context::on_disk;
use crate::batches::file::{INPUT_PURPOSE, StoredFile};
use crate::batches::id;
use crate::batches::store::{Shelf, disk};

/// What a form may be longer than its file before it is refused from its head.
const FORM_BYTES: u64 = 16 << 10;
/// The parser holds all that it has not yet found to be part of the file.
const MAX_UNWRITTEN_BYTES: u64 = 4 << 20;
const MAX_FIELD_BYTES: usize = 256;

/// A file with no entry yet. Its length reserves its room, on every gateway.
struct Draft {
    id: String,
    file: Arc<File>,
    reserved_bytes: u64,
    max_file: u64,
    max_per_tenant: u64,
    /// Of the body, and of the file in it.
    read_bytes: AtomicU64,
    written_bytes: AtomicU64,
}

#[derive(Default)]
struct Form {
    filename: Option<String>,
    has_purpose: bool,
    anchor: Option<String>,
    seconds: Option<String>,
}

pub async fn upload(call: &mut Call) -> Result<Value, Failure> {
    let Ok(boundary) = multer::parse_boundary(String::from_utf8_lossy(&call.inquiry.multipart_type)) else {
        return Err(malformed("its Content-Type must be multipart/form-data, with a boundary"));
    };
    let draft = reserve(call).await?;
    let outcome = receive(call, &draft, boundary).await;
    if outcome.is_err() {
        call.on_shelf(move |shelf| Ok(disk::remove(&shelf.content(&draft.id))?)).await?;
    }
    outcome
}

async fn reserve(call: &Call) -> Result<Draft, Failure> {
    let max_file = call.context.config.max_file.0 as u64;
    let max_per_tenant = call.context.max_per_tenant();
    let length = call.inquiry.length;
    let least_bytes = length.unwrap_or(0).saturating_sub(FORM_BYTES);
    if least_bytes > max_file {
        return Err(too_large(max_file));
    }
    let reserve = move |shelf: &Shelf| {
        let shelf = shelf.lock()?;
        let free_bytes = limits::free_bytes(&shelf, max_per_tenant)?;
        if least_bytes > free_bytes {
            return Err(limits::no_room(max_per_tenant));
        }
        let reserved_bytes = length.unwrap_or(max_file).min(max_file).min(free_bytes);
        let id = id::new(id::FILE)?;
        let file = Arc::new(disk::create(&shelf.content(&id))?);
        file.set_len(reserved_bytes)?;
        let read_bytes = AtomicU64::new(0);
        let written_bytes = AtomicU64::new(0);
        Ok(Draft { id, file, reserved_bytes, max_file, max_per_tenant, read_bytes, written_bytes })
    };
    call.on_shelf(reserve).await
}

async fn receive(call: &mut Call, draft: &Draft, boundary: String) -> Result<Value, Failure> {
    let mut body = call.body();
    let form = read_form(&mut body, draft, boundary).await?;
    // Only a body that has come whole makes a file.
    while draft.read(&mut body).await.map_err(malformed)?.is_some() {}

    let filename = form.filename.ok_or_else(|| invalid("file", "given"))?;
    if !form.has_purpose {
        return Err(wrong_purpose());
    }
    let mut lifetime = None;
    if form.anchor.is_some() || form.seconds.is_some() {
        let seconds = form.seconds.and_then(|text| text.parse().ok());
        lifetime = Some(limits::lifetime("expires_after", form.anchor.as_deref(), seconds)?);
    }
    let stored = StoredFile {
        id: draft.id.clone(),
        filename,
        purpose: INPUT_PURPOSE.to_owned(),
        bytes: draft.written_bytes.load(Relaxed),
        created_at: id::unix_now(),
        lifetime,
    };
    let file = Arc::clone(&draft.file);
    let save = move |shelf: &Shelf| {
        file.set_len(stored.bytes)?;
        file.sync_data()?;
        let shelf = shelf.lock()?;
        // A sweep takes an upload that stalled for long enough for an abandoned one.
        fs::metadata(shelf.content(&stored.id))?;
        shelf.save_file(&stored)?;
        Ok(stored.show(shelf.keep_seconds))
    };
    call.on_shelf(save).await
}

async fn read_form(body: &mut PipeReader, draft: &Draft, boundary: String) -> Result<Form, Failure> {
    let pieces = futures_util::stream::try_unfold(body, move |body| async move {
        // The parser reads for as long as pieces are ready, and a fast client always has the next one ready.
        tokio::task::yield_now().await;
        io::Result::Ok(draft.read(body).await?.map(|piece| (piece, body)))
    });
    let mut parts = Multipart::new(pieces, boundary);
    let mut form = Form::default();
    while let Some(field) = parts.next_field().await.map_err(unreadable)? {
        match field.name().unwrap_or_default() {
            "file" if form.filename.is_some() => return Err(invalid("file", "given only once")),
            "file" => {
                form.filename = Some(clip(field.file_name().unwrap_or("upload.jsonl")).to_owned());
                draft.write(field).await?;
            }
            "purpose" => {
                if read_text(field).await? != INPUT_PURPOSE {
                    return Err(wrong_purpose());
                }
                form.has_purpose = true;
            }
            "expires_after[anchor]" => form.anchor = Some(read_text(field).await?),
            "expires_after[seconds]" => form.seconds = Some(read_text(field).await?),
            _ => {}
        }
    }
    Ok(form)
}

async fn read_text(field: Field<'_>) -> Result<String, Failure> {
    let bytes = field.bytes().await.map_err(unreadable)?;
    Ok(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_FIELD_BYTES)]).trim().to_owned())
}

impl Draft {
    async fn read(&self, body: &mut PipeReader) -> io::Result<Option<Bytes>> {
        if self.read_bytes.load(Relaxed) - self.written_bytes.load(Relaxed) > MAX_UNWRITTEN_BYTES {
            return Err(io::Error::other("it holds over 4 MiB that is not the file"));
        }
        let piece = body.read().await.map_err(io::Error::other)?;
        self.read_bytes.fetch_add(piece.as_ref().map_or(0, Bytes::len) as u64, Relaxed);
        Ok(piece)
    }

    async fn write(&self, mut field: Field<'_>) -> Result<(), Failure> {
        while let Some(piece) = field.chunk().await.map_err(unreadable)? {
            let length = self.written_bytes.load(Relaxed) + piece.len() as u64;
            if length > self.max_file {
                return Err(too_large(self.max_file));
            }
            if length > self.reserved_bytes {
                return Err(limits::no_room(self.max_per_tenant));
            }
            let file = Arc::clone(&self.file);
            on_disk(move || (&*file).write_all(&piece)).await?;
            self.written_bytes.store(length, Relaxed);
        }
        Ok(())
    }
}

fn too_large(max_file: u64) -> Failure {
    let message = format!("The file is over max_file, {max_file} bytes.");
    ApiError::new(Code::FileTooLarge, message).with_param("file").into()
}

fn wrong_purpose() -> Failure {
    invalid("purpose", "`batch`, since this gateway keeps files only for batches")
}

fn unreadable(error: multer::Error) -> Failure {
    match error {
        multer::Error::StreamReadFailed(cause) => malformed(cause),
        error => malformed(error),
    }
}

fn malformed(cause: impl ToString) -> Failure {
    ApiError::new(Code::InvalidField, format!("The upload is not a valid form: {}.", clip(&cause.to_string()))).into()
}
