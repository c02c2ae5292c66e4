//! Lists, reads, downloads and deletes a tenant's files.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use serde_json::{Value, json};
use shard::api::error::{ApiError, Code, quote};
use shard::batches::desk::Response;
use shard::batches::pipe;

use super::call::{Call, Failure};
use super::limits::MAX_FILES;
use super::listing::Listing;
use crate::batches::context::on_disk;
use crate::batches::file::StoredFile;
use crate::batches::store::{Shelf, disk};

const PIECE_BYTES: usize = 256 << 10;

/// Another tenant's file is as unknown as one that never was.
pub fn find(shelf: &Shelf, id: &str) -> Result<StoredFile, Failure> {
    shelf.file(id)?.ok_or_else(|| not_found(id))
}

fn not_found(id: &str) -> Failure {
    ApiError::new(Code::FileNotFound, format!("There is no file {}.", quote(id))).into()
}

pub async fn list(call: &Call) -> Result<Value, Failure> {
    let listing = Listing::parse(&call.inquiry.query, MAX_FILES, MAX_FILES)?;
    let list = move |shelf: &Shelf| {
        let is_wanted = |file: &StoredFile| listing.purpose.as_ref().is_none_or(|purpose| *purpose == file.purpose);
        let show = |id: &str| Ok(shelf.file(id)?.filter(is_wanted).map(|file| file.show(shelf.keep_seconds)));
        Ok(listing.page(shelf.file_ids()?, show)?)
    };
    call.on_shelf(list).await
}

pub async fn read(call: &Call, id: &str) -> Result<Value, Failure> {
    let id = id.to_owned();
    call.on_shelf(move |shelf| Ok(find(shelf, &id)?.show(shelf.keep_seconds))).await
}

pub async fn delete(call: &Call, id: &str) -> Result<Value, Failure> {
    let id = id.to_owned();
    let delete = move |shelf: &Shelf| {
        find(shelf, &id)?;
        shelf.lock()?.delete_file(&id)?;
        Ok(json!({"id": id, "object": "file", "deleted": true}))
    };
    call.on_shelf(delete).await
}

pub async fn download(call: &mut Call, id: &str) -> Result<(), Failure> {
    let id = id.to_owned();
    let open = move |shelf: &Shelf| {
        find(shelf, &id)?;
        let file = disk::if_present(File::open(shelf.content(&id)))?.ok_or_else(|| not_found(&id))?;
        Ok((file.metadata()?.len(), Arc::new(file)))
    };
    let (length, file) = call.on_shelf(open).await?;
    let (mut writer, content) = pipe::pipe();
    call.respond(Response::File { length, content });
    loop {
        let file = Arc::clone(&file);
        let piece = on_disk(move || read_piece(&file)).await?;
        if piece.is_empty() {
            writer.end();
            return Ok(());
        }
        writer.write(piece.into()).await?;
    }
}

fn read_piece(file: &File) -> io::Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    file.take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
    Ok(piece)
}
