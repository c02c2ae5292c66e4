//! `expediter usage`, on journals that the tests write.

use std::fs;
use std::io::Write;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{expediter, run};

const PRICES: &str = "
[pools.small]
api_key_file = 'not on this machine'
[usage]
path = 'usage'
[usage.prices.pools.small]
input = 0.1
cached = 0.01
output = '0.70'
[usage.prices.adapters.support]
input = 1
output = 2
[usage.costs.pools.small]
hourly = 1.25
target = 0.8
";

/// A folder with `expediter.toml`, whose journal is `usage`.
struct Books(TempDir);

impl Books {
    fn with(segment: impl AsRef<[u8]>) -> Self {
        let books = Self(TempDir::new().unwrap());
        books.save("expediter.toml", PRICES);
        books.save("usage/a.jsonl", segment);
        books
    }

    fn save(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn command(&self, arguments: &str) -> std::process::Command {
        let mut command = expediter();
        command.current_dir(&self.0).args(["usage", "--config", "expediter.toml"]).args(arguments.split_whitespace());
        command
    }

    #[track_caller]
    fn print(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn report(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.print(&format!("--format json {arguments}"))).unwrap()
    }

    #[track_caller]
    fn expect_error(&self, arguments: &str, expected: &str) {
        let (succeeded, printed) = run(&mut self.command(arguments));
        assert!(!succeeded && printed.contains(expected) && !printed.contains("TOTALS"), "{printed}");
    }
}

fn line(id: u32, fields: Value) -> String {
    let mut record = json!({
        "v": 1, "id": format!("{id:032x}"), "time": "2025-11-18T11:00:00.000Z", "tenant": "acme", "pool": "small",
        "model": "m", "adapter": null, "outcome": "completed", "input_tokens": 1000, "output_tokens": 100,
        "cached_tokens": null, "estimated": false, "duration_ms": 1.5,
    });
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    format!("{record}\n")
}

fn lines(ids: std::ops::Range<u32>) -> String {
    ids.map(|id| line(id, json!({}))).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

#[test]
fn a_bill_prices_input_cached_and_output_tokens_exactly() {
    let unbilled = json!({"outcome": "rejected", "pool": null, "model": "typo", "input_tokens": 0, "output_tokens": 0});
    let books = Books::with(
        [
            line(1, json!({"cached_tokens": 600})),
            line(2, json!({"outcome": "cancelled", "estimated": true, "output_tokens": 1})),
            line(3, json!({"adapter": "support", "cached_tokens": 600})),
            line(4, json!({"tenant": "zed", "adapter": "other", "time": "2025-11-19T00:30:00+01:00"})),
            line(5, unbilled),
        ]
        .concat(),
    );
    let expected = r#"tenant,model,adapter,day,requests,completed,cancelled,failed,rejected,estimated,input_tokens,cached_tokens,output_tokens,amount
"acme",,,"2025-11-18",1,0,0,0,1,0,0,,0,0.00
"acme","m",,"2025-11-18",2,1,1,0,0,1,2000,600,101,0.0002167
"acme","m","support","2025-11-18",1,1,0,0,0,0,1000,600,100,0.0012
"zed","m","other","2025-11-18",1,1,0,0,0,0,1000,,100,0.00017
"#;
    assert_eq!(books.print("--format csv"), expected);
    assert_eq!(books.report("")["bills"][0]["amount"], "0.0014167");
    let table = books.print("--tenant zed");
    assert!(
        table.contains("BILLS") && table.contains("0.00017") && !table.contains("acme") && !table.contains("POOLS")
    );
}

#[test]
fn a_pool_without_a_price_leaves_the_bill_blank_and_is_named() {
    let books = Books::with(lines(0..1) + &line(1, json!({"pool": "large"})));
    assert_eq!(books.report("")["bills"][0]["amount"], Value::Null);
    assert!(run(&mut books.command("")).1.contains("the pool \"large\""));
}

#[test]
fn a_pools_cost_per_million_stands_beside_its_target() {
    let books = Books::with(line(1, json!({"output_tokens": 45_000_000})));
    let expected = json!([{
        "pool": "small", "hours": "24.0000", "cost": "30.00", "output_tokens": 45_000_000,
        "cost_per_million": "0.6667", "target": "0.80", "meets_target": true,
    }]);
    assert_eq!(books.report("--from 2025-11-18 --to 2025-11-19")["pools"], expected);
    assert!(books.print("--month 2025-11 --format csv --only pools").ends_with("900.00,45000000,20.00,0.80,no\n"));
    assert_eq!(books.report("--month 2025-10")["pools"][0]["cost_per_million"], Value::Null);
}

#[test]
fn months_that_meet_share_no_record() {
    let times =
        ["2025-10-31T23:59:59.999Z", "2025-11-01T00:00:00Z", "2025-11-30T23:59:59.999Z", "2025-12-01T00:00:00Z"];
    let books = Books::with((0..).zip(times).map(|(id, time)| line(id, json!({"time": time}))).collect::<String>());
    for (month, counted) in [("2025-10", 1), ("2025-11", 2), ("2025-12", 1)] {
        assert_eq!(books.report(&format!("--month {month}"))["records"]["counted"], counted);
    }
}

#[test]
fn each_id_counts_once_across_plain_and_compressed_journals() {
    let odd_ids: String = (0..200).map(|id| line(0, json!({"id": format!("id-{}", id % 100)}))).collect();
    let books = Books::with(lines(0..1000) + &odd_ids);
    books.save("usage/old/b.jsonl.gz", [gzip(&lines(500..1200)), gzip(&lines(1200..1500))].concat());
    books.save("elsewhere", [zstd(&lines(1400..1600)), zstd(&lines(1600..2000))].concat());
    for memory in ["512MiB", "1"] {
        let report = books.report(&format!("usage elsewhere --memory {memory}"));
        assert_eq!((&report["records"]["counted"], &report["records"]["duplicates"]), (&json!(2100), &json!(700)));
        assert_eq!(report["bills"][0]["amount"], "0.357");
    }
}

#[test]
fn a_journal_reads_the_same_however_it_was_saved() {
    let clean = lines(0..2) + &line(2, json!({"tenant": "café"}));
    let books = Books::with(&clean);
    let expected = books.report("");
    let windows = format!("\u{feff}\r\n{} \r\n", clean.replace('\n', "\r\n\r\n"));
    let exported = clean.replace(":1000,", ":1000.0,").replace(":100,", ":\"100\",");
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        clean.trim_end().into(),
        clean.replace('\n', "\r").into(),
        gzip(&windows),
        windows.into(),
        utf16,
        exported.into(),
    ] {
        books.save("usage/a.jsonl", bytes);
        assert_eq!(books.report(""), expected);
    }
}

#[test]
fn a_torn_line_is_skipped_and_damage_stops_the_report() {
    let books = Books::with(&lines(0..3)[..lines(0..2).len() + 50]);
    books.save("usage/b.jsonl", lines(3..5));
    let records = &books.report("")["records"];
    assert_eq!((&records["counted"], &records["torn"]), (&json!(4), &json!(1)));

    for (damage, reason) in [
        (line(5, json!({"output_tokens": -1})), "`-1` is not a whole number"),
        (line(5, json!({"v": 2})), "the record is of version 2"),
        ("x".repeat(3 << 20) + "\n", "the line is longer"),
    ] {
        books.save("usage/b.jsonl", [lines(3..4), damage, lines(4..5)].concat());
        books.expect_error("", &format!("b.jsonl: line 2: {reason}"));
        assert_eq!(books.report("--skip-damaged")["records"]["counted"], 4);
    }
    for packed in [gzip(&lines(3..50)), zstd(&lines(3..50))] {
        books.save("usage/b.jsonl", &packed[..packed.len() - 10]);
        books.expect_error("--skip-damaged", "cannot read usage/b.jsonl");
    }
}

#[test]
fn odd_strings_stay_text_and_cost_no_neighbour() {
    let names = ["=1+1", " @SUM(A1)", "a\0b\nc\u{1b}[2J", "a\",b;=1", "SURROGATE"];
    let journal: String = (0..).zip(names).map(|(id, name)| line(id, json!({"tenant": name}))).collect();
    let books = Books::with(journal.replace("SURROGATE", r"\ud800"));
    let csv = books.print("--format csv --only bills");
    let shown: Vec<_> = csv.lines().skip(1).map(|row| row.split_once(",1,1,").unwrap().0).collect();
    assert_eq!(
        shown,
        [r#""' @SUM(A1)""#, r#""'=1+1""#, r#""\xed\xa0\x80""#, r#""a\u{0}b\nc\u{1b}[2J""#, r#""a"",b;=1""#]
    );
    assert!(!books.print("").contains(['\0', '\u{1b}']));
    assert_eq!(books.report("")["bills"][3]["tenant"], names[2]);
}

#[test]
fn a_mistake_is_named() {
    let books = Books::with(lines(0..1));
    books.expect_error("missing", "cannot read missing");
    books.expect_error("--from 01/02/2025", "as in 2026-11-01");
    books.expect_error("--from 2025-11-18 --to 2025-11-18", "--to must be after --from");
    books.save("expediter.toml", PRICES.replace("cached", "cache"));
    books.expect_error("", "line 8: unknown key `cache`; did you mean `cached`?");
    books.save("expediter.toml", PRICES.replace("0.70", "0,70"));
    books.expect_error("", "line 9: `0,70` is not an amount");
}
