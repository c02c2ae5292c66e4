use std::io::Write;

use serde_json::{Value, json};

use super::*;
use crate::config::usage::Prices;
use crate::records::report::period::month;
use crate::records::report::{Dimension, Query, Totalling, sheets};

const SEGMENT: &str = "20261130T230000.000Z-g-00000001.jsonl";
const ALL: [Dimension; 4] = [Dimension::Key, Dimension::User, Dimension::Model, Dimension::Day];

fn random_line(random: &mut fastrand::Rng, number: u32) -> String {
    let mut pick = |options: Value| options[random.usize(..options.as_array().unwrap().len())].clone();
    let mut record = json!({
        "v": 1, "id": format!("{number:032x}"), "tenant": pick(json!(["acme", "acme", "zed"])),
        "time": pick(json!(["2026-11-29T10:00:00Z", "2026-11-30T23:59:59.999Z", "2026-12-01T00:00:00Z"])),
        "key_id": pick(json!(["k1", "k2"])), "user": pick(json!([null, "a\"\n"])), "tier": pick(json!([null, "flex"])),
        "pool": pick(json!(["p", "p", null])), "model": "m", "adapter": pick(json!([null, null, "lora"])),
        "outcome": pick(json!(["completed", "cancelled"])), "estimated": pick(json!([false, true])),
        "count": pick(json!([null, 3])), "input_tokens": pick(json!([0, 70])), "output_tokens": pick(json!([0, 9])),
        "cached_tokens": pick(json!([null, 16, 900])), "audio_seconds": pick(json!([null, 2])),
    });
    if record["pool"].is_null() {
        record["input_tokens"] = 0.into();
        record["output_tokens"] = 0.into();
        record["audio_seconds"] = Value::Null;
    }
    let is_rerun = number.is_multiple_of(20);
    if is_rerun {
        record["agent"] = "batch_1".into();
    }
    format!("{record}\n").repeat(if is_rerun { 2 } else { 1 })
}

/// Also gives the number of lines that were totalled.
fn report(by: &[Dimension], feed: impl FnOnce(EachFile)) -> (Value, usize) {
    let prices: Prices = toml::from_str(
        "pools.p = { input = 1, cached = 0.1, output = 7 }
         from.2026-11-30.adapters.lora = { input = 2, output = 3 }",
    )
    .unwrap();
    let period = month("2026-11").unwrap();
    let query = Query { period, tenant: Some("acme"), by, skip_damaged: false, memory_bytes: 1 << 20 };
    let mut totalling = Totalling::new(&query, &prices);
    let mut lines = 0;
    feed(&mut |name, content| {
        let text = std::io::read_to_string(content)?;
        lines += text.lines().count();
        totalling.read(name, text.as_bytes())
    });
    let (totals, _) = totalling.finish().unwrap();
    (json!(sheets::totals_by(by, &totals, &prices).unwrap()), lines)
}

fn from_index(index: &Index, by: &[Dimension]) -> (Value, usize) {
    let inventory = Inventory::of_folder(&index.folder).unwrap();
    let by_user = by.contains(&Dimension::User);
    report(by, |each| index.send_summaries(&inventory, month("2026-11").unwrap(), "acme", by_user, each).unwrap())
}

#[test]
fn summaries_total_as_the_records_do_while_a_segment_grows_and_once_it_is_compressed() {
    let folder = tempfile::tempdir().unwrap();
    let index = Index::new(folder.path());
    let path = folder.path().join(SEGMENT);
    let mut segment = File::create(&path).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let journal: String = (0..3_000).map(|number| random_line(&mut random, number)).collect();

    let mut written = 0;
    for end in [100, 9_999, 10_000, 300_001, journal.len()] {
        segment.write_all(&journal.as_bytes()[written..end]).unwrap();
        written = end;
        let whole_lines = &journal[..journal[..end].rfind('\n').unwrap_or(0)];
        for by in [&ALL[..], &[Dimension::Key]] {
            let (expected, _) = report(by, |each| each("journal", &mut whole_lines.as_bytes()).unwrap());
            assert_eq!(from_index(&index, by).0, expected, "{end}");
        }
    }
    let (before, lines) = from_index(&index, &[Dimension::Key]);
    assert!(lines < 400, "{lines}");

    std::fs::write(segment::compressed(&path), zstd::encode_all(journal.as_bytes(), 1).unwrap()).unwrap();
    assert_eq!(from_index(&index, &[Dimension::Key]).0, before);
    std::fs::remove_file(&path).unwrap();
    assert_eq!(from_index(&index, &[Dimension::Key]).0, before);

    std::fs::remove_file(segment::compressed(&path)).unwrap();
    index.keep_up().unwrap();
    let left: i64 = index.open().unwrap().query_row("SELECT count(*) FROM summaries", [], |row| row.get(0)).unwrap();
    assert_eq!(left, 0);
}

#[test]
fn a_corrupt_index_is_begun_again() {
    let folder = tempfile::tempdir().unwrap();
    let index = Index::new(folder.path());
    std::fs::write(folder.path().join(FILE_NAME), "x".repeat(4096)).unwrap();
    let outcome = index.keep_up();
    assert!(outcome.is_err());
    index.drop_if_corrupt(&outcome);
    index.keep_up().unwrap();
}
