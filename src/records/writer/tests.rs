use std::fs;

use jiff::Timestamp;
use shard::reporting::journal::{OnFailure, Unavailable};
use tempfile::TempDir;

use super::*;
use crate::records::line::tests::record;
use crate::records::segment::Segment;

fn segments(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn ids(folder: &Path) -> Vec<u128> {
    let text: String = segments(folder).iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    let id = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["id"].as_str().unwrap().to_owned();
    let mut ids: Vec<_> = text.lines().map(|line| u128::from_str_radix(&id(line), 16).unwrap()).collect();
    ids.sort_unstable();
    ids
}

fn without_threads(capacity: u64, on_failure: OnFailure) -> (TempDir, Shared) {
    let folder = TempDir::new().unwrap();
    let shared = Shared::new(folder.path().to_owned(), Journal::new(capacity, on_failure));
    (folder, shared)
}

fn shared_record(id: u128) -> Arc<shard::reporting::record::Record> {
    Arc::new(record(id))
}

#[test]
fn two_writers_in_one_folder_keep_every_record_of_every_thread() {
    let folder = TempDir::new().unwrap();
    let config = UsageConfig { path: Some(folder.path().to_owned()), ..UsageConfig::default() };
    let writers = [(); 2].map(|()| JournalWriter::start(&config, "../gate way").unwrap().unwrap());
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let journal = writers[thread as usize % 2].journal();
            scope.spawn(move || {
                for id in 0..1000 {
                    journal.reserve().unwrap().write(shared_record(id * 4 + thread));
                }
            });
        }
    });
    for writer in writers {
        writer.close().unwrap();
        assert_eq!((writer.status().written, writer.status().waiting), (2000, 0));
    }
    assert_eq!(ids(folder.path()), (0..4000).collect::<Vec<_>>());
}

#[test]
fn closing_names_the_requests_that_it_leaves_unrecorded() {
    let folder = TempDir::new().unwrap();
    let config = UsageConfig { path: Some(folder.path().to_owned()), ..UsageConfig::default() };
    let writer = JournalWriter::start(&config, "gw").unwrap().unwrap();
    let _open = writer.journal().reserve().unwrap();
    assert!(writer.close().unwrap_err().to_string().contains("1 requests still open"));
}

#[test]
fn a_full_disk_refuses_new_requests_and_keeps_the_records_of_those_let_in() {
    let (folder, shared) = without_threads(10, OnFailure::Refuse);
    let mut appender = Appender::new(&shared, "gw");
    let first = shared.journal.reserve().unwrap();
    let second = shared.journal.reserve().unwrap();
    let segment = appender.segment.insert(Segment::create(folder.path(), "gw", Timestamp::now()).unwrap());
    let full = Arc::new(File::options().write(true).open("/dev/full").unwrap());
    let file = std::mem::replace(&mut segment.file, full);

    first.write(shared_record(1));
    assert!(appender.drain().unwrap_err().to_string().contains("No space left"));
    assert_eq!(shared.journal.reserve().err(), Some(Unavailable));
    second.write(shared_record(2));
    assert_eq!((shared.waiting(), shared.journal.refused()), (2, 1));

    appender.segment.as_mut().unwrap().file = file;
    appender.drain().unwrap();
    assert_eq!((ids(folder.path()), shared.journal.held()), (vec![1, 2], 0));
    assert!(shared.journal.reserve().is_ok());
}

#[test]
fn a_stalled_writer_refuses_new_requests_until_it_comes_round() {
    let (_folder, shared) = without_threads(10, OnFailure::Refuse);
    for _ in 0..5 {
        shared.health.handle_tick();
    }
    assert!(shared.journal.reserve().is_ok());
    shared.health.handle_tick();
    assert!(shared.journal.reserve().is_err());
    assert!(shared.health.problem().unwrap().contains("stalled"));
    Appender::new(&shared, "gw").drain().unwrap();
    assert!(shared.journal.reserve().is_ok());
}

#[test]
fn room_is_bounded_and_comes_back_from_a_slot_that_is_dropped() {
    let journal = Journal::new(1, OnFailure::Refuse);
    let slot = journal.reserve().unwrap();
    assert!(journal.reserve().is_err());
    drop(slot);
    journal.reserve().unwrap().write(shared_record(1));
    assert!(journal.reserve().is_err());
}

#[test]
fn serving_through_a_failure_keeps_what_fits_and_counts_the_rest() {
    let (folder, shared) = without_threads(3, OnFailure::Serve);
    shared.health.report(Duty::Write, Some("full".to_owned()));
    for id in 0..5 {
        shared.journal.reserve().unwrap().write(shared_record(id));
    }
    Appender::new(&shared, "gw").drain().unwrap();
    assert_eq!((ids(folder.path()), shared.journal.dropped(), shared.journal.held()), (vec![0, 1, 2], 2, 0));
}

#[test]
fn a_segment_that_is_deleted_full_or_of_a_past_hour_gets_a_successor() {
    let (folder, shared) = without_threads(10, OnFailure::Refuse);
    let mut appender = Appender::new(&shared, "gw");
    let write = |appender: &mut Appender, id| {
        shared.journal.reserve().unwrap().write(shared_record(id));
        appender.drain().unwrap();
    };
    write(&mut appender, 1);
    fs::remove_file(&segments(folder.path())[0]).unwrap();
    write(&mut appender, 2);
    appender.segment.as_mut().unwrap().bytes = 1 << 30;
    write(&mut appender, 3);
    appender.segment = Some(Segment::create(folder.path(), "gw", Timestamp::UNIX_EPOCH).unwrap());
    write(&mut appender, 4);
    let lines = |path: &PathBuf| fs::read_to_string(path).unwrap().lines().count();
    assert_eq!(segments(folder.path()).iter().map(lines).collect::<Vec<_>>(), [0, 1, 1, 1]);
    assert_eq!(ids(folder.path()), [2, 3, 4]);
}
