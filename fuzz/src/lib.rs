//! What the fuzzer asks of each hand-written parser that takes bytes. `FUZZ_PARSER` chooses which.
//! ZMTP's framing is left out, since it reads from a socket.
//!
//! Besides not panicking, a parser must give the same result wherever its input is cut, and a
//! reading, a splice and a depth of JSON must agree with serde_json.
//!
//! The main workspace compiles this file too, as an example, so it must not use libFuzzer.

// These two are compiled in, which spares instrumenting the whole program.
#[path = "../../src/fleet/kv_events/decode.rs"]
pub mod kv_events;
#[path = "../../src/fleet/scrape.rs"]
pub mod scrape;

use std::sync::LazyLock;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use shard::api::dialect::Dialect;
use shard::api::stream::{EventStream, ShownUsage};
use shard::wire::http::body::{BodyDecoder, Framing};
use shard::wire::http::multipart;
use shard::wire::http::{request, response};
use shard::wire::json::{Json, JsonReader, Object, is_deeper_than};

const LIMIT: usize = 2048;

/// Takes the input, and where to cut it.
type Parser = fn(&[u8], usize);

static PARSER: LazyLock<Parser> = LazyLock::new(|| match std::env::var("FUZZ_PARSER").as_deref() {
    Ok("request") => request,
    Ok("chunks") => chunks,
    Ok("response") => response,
    Ok("events") => events,
    Ok("splice") => splice,
    Ok("depth") => depth,
    Ok("multipart") => form,
    Ok("metrics") => metrics,
    Ok("kv-events") => kv_batch,
    other => panic!("FUZZ_PARSER is {other:?}"),
});

pub fn check(input: &[u8]) {
    let cut = input.iter().map(|byte| usize::from(*byte)).sum::<usize>() % (input.len() + 1);
    PARSER(input, cut)
}

fn request(input: &[u8], cut: usize) {
    let whole = request::parse(input, 0, LIMIT);
    let split = match request::parse(&input[..cut], 0, LIMIT) {
        Ok(None) => request::parse(input, cut, LIMIT),
        early => early,
    };
    // A fault in a head that is still arriving may be found only when the head is whole.
    assert!(split == whole || (split == Ok(None) && whole.is_err()), "{split:?} {whole:?}");
}

fn form(input: &[u8], _cut: usize) {
    let _ = multipart::parse(b"multipart/form-data; boundary=b", &input.to_vec().into());
}

fn metrics(input: &[u8], _cut: usize) {
    let _ = scrape::parse(&String::from_utf8_lossy(input));
}

fn kv_batch(input: &[u8], _cut: usize) {
    let _ = kv_events::decode(input, &mut None, |owner| owner.adapter.or(owner.salt).map_or(0, str::len) as u64);
}

fn response(input: &[u8], cut: usize) {
    let early = response::parse(&input[..cut]);
    let whole = response::parse(input);
    assert!(early == Ok(None) || early == whole, "{early:?} {whole:?}");
}

fn chunks(input: &[u8], cut: usize) {
    let decode = |pieces: &[&[u8]]| {
        let mut decoder = BodyDecoder::new(Framing::Chunked);
        let mut data = Vec::new();
        let used: Result<usize, _> =
            pieces.iter().map(|piece| decoder.decode(piece, |run| data.extend_from_slice(run))).sum();
        (used, data, decoder.is_done())
    };
    assert_eq!(decode(&[input]), decode(&[&input[..cut], &input[cut..]]));
}

fn events(input: &[u8], cut: usize) {
    for dialect in [Dialect::Chat, Dialect::Responses, Dialect::Messages] {
        let relay = |pieces: &[&[u8]]| {
            let mut stream = EventStream::new(dialect, LIMIT, ShownUsage::None, 2, 2);
            let mut out = Vec::new();
            for piece in pieces {
                stream.handle_bytes(piece, &mut out);
            }
            let ending = stream.progress.ending.map(|ending| ending.map_err(|error| error.code));
            (stream.progress.tally.tokens(|_| None), stream.progress.usage, ending, out)
        };
        assert_eq!(relay(&[input]), relay(&[&input[..cut], &input[cut..]]));
    }
}

fn depth(input: &[u8], _cut: usize) {
    fn levels(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(levels).max().unwrap_or(0),
            Value::Object(members) => 1 + members.values().map(levels).max().unwrap_or(0),
            _ => 0,
        }
    }
    // The guard comes before any parser, so it also meets what is not JSON.
    is_deeper_than(input, 3);
    // Under its private key, serde_json reads a string as more JSON.
    if String::from_utf8_lossy(input).contains("$serde_json") {
        return;
    }
    let Ok(value) = serde_json::from_slice::<Value>(input) else { return };
    let levels = levels(&value);
    let rewritten = value.to_string();
    assert!(!is_deeper_than(rewritten.as_bytes(), levels));
    // The input may be deeper than its value, which has lost all but the last of duplicate keys.
    assert!(levels == 0 || [input, rewritten.as_bytes()].iter().all(|json| is_deeper_than(json, levels - 1)));
}

fn splice(input: &[u8], _cut: usize) {
    let Ok(text) = str::from_utf8(input) else { return };
    let is_valid = JsonReader::whole(text, usize::MAX, JsonReader::skip).is_some();
    assert_eq!(is_valid, serde_json::from_str::<IgnoredAny>(text).is_ok());
    if is_valid {
        assert_eq!(Json(text.trim_ascii()).string().map(String::from), serde_json::from_str(text).ok());
    }
    let Ok(object) = Object::parse(text) else { return };
    let _ = object.integer("n");
    let _ = object.boolean("stream");
    let _ = object.string("model");
    let mut spliced = String::new();
    object.splice(&[("priority", &[]), ("model", &["\"m\""])], |piece| spliced.push_str(piece));
    assert!(Object::parse(&spliced).is_ok_and(|object| !object.has("priority")));
    if let Ok(mut expected) = serde_json::from_slice::<Map<String, Value>>(input) {
        expected.remove("priority");
        expected.insert("model".into(), "m".into());
        assert_eq!(serde_json::from_str::<Map<String, Value>>(&spliced).unwrap(), expected);
    }
}
