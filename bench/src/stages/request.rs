//! The stages of a streamed chat request of 1,800 tokens, in the order that it meets them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use expediter::cli::rig::LoadedTokenizer;
use loadgen::load::Plan;
use loadgen::workload::{Arrivals, Mix, Size, Source, Workload};
use scheduler::blocks;
use scheduler::quota::Limiter;
use shard::api::call::{Call, Change};
use shard::api::dialect::Dialect;
use shard::api::route::Route;
use shard::api::stream::{EventStream, ShownUsage};
use shard::buffers::{BufferedBytes, Share};
use shard::prompt::{self, Form};
use shard::settings::Limits;
use shard::wire::http::body::{BodyDecoder, Framing};
use shard::wire::http::{reply, request, response};
use shard::wire::json::Object;

use super::Args;
use super::contention::{self, CONTRACT, NOW, Shard};
use crate::busy_pool::BusyPool;
use crate::rig::{self, MODEL};

const PROMPT_TOKENS: u32 = 1_800;
const RESPONSE_HEAD: &[u8] = b"HTTP/1.1 200 OK\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n\
    content-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n";
const EVENT: &str = concat!(
    r#"data: {"id":"chatcmpl-9d2c41f07be3a865","object":"chat.completion.chunk","created":1767225600,"#,
    r#""model":"simulated","choices":[{"index":0,"delta":{"content":" river"},"logprobs":null,"#,
    r#""finish_reason":null,"token_ids":null}]}"#,
    "\n\n"
);

/// The results are unwrapped, so that no stage is timed on a quick way out.
pub fn time_stages(args: &Args) -> Result<()> {
    let LoadedTokenizer { tokenizer, prose, .. } = args.tokenizer.load()?;
    ensure!(tokenizer.template_problem().is_none(), "the tokenizer has no chat template that works");
    let tokenizer = Arc::new(tokenizer);
    let limits = Limits::default();
    let bodies = |mix| {
        let workload = Workload::new(Source::Mix(mix), Arrivals::Even(1.0), 1);
        let mut requests = workload.requests();
        let plan = Plan::new(Vec::new(), MODEL.to_owned(), workload, Arc::clone(&prose), args.duration);
        move || String::from_utf8_lossy(&plan.body(&requests.next().expect("a mix has no end"))).into_owned()
    };
    let shared = Mix::fixed(PROMPT_TOKENS, 300);
    let unique = Mix { system_tokens: 0, question: Size::Exactly(PROMPT_TOKENS), ..shared };
    let body = bodies(shared)();
    let nothing = || ();

    let whole = rig::chat_request(0, "accept: application/json\r\nuser-agent: OpenAI/Python\r\n", &body);
    args.time("request head, with the key's digest", nothing, |()| {
        request::parse(whole.as_bytes(), 0, limits.max_head).expect("it is valid").expect("it is whole")
    });
    args.time("JSON read", bodies(shared), |body| {
        let text = str::from_utf8(body.as_bytes()).expect("it is text");
        Object::within(text, limits.max_json_depth).expect("it is JSON").boolean("stream")
    });
    let call = Call::read(Route::at("/v1/chat/completions").expect("it is a route"), &[], body.clone().into(), 128)
        .expect("it is valid");
    args.time("JSON splice", nothing, |()| call.pieces([Change::set("model", r#""served""#)].iter(), &[]));

    let settings =
        prompt::Settings { root: blocks::root(MODEL, None), media_tokens: 0, max_tokens: usize::MAX, hurry: None };
    let mut share = Share::new(&BufferedBytes::default(), None, usize::MAX);
    for (prompts, mix) in [("shared", shared), ("unique", unique)] {
        args.time(&format!("tokenizing {prompts} prompts, with parsing and hashing"), bodies(mix), |body| {
            let fields = Object::parse(body).expect("it is JSON");
            let measured = prompt::finish(prompt::measure(Ok(&tokenizer), Form::Chat, &fields, settings, &mut share));
            assert_eq!(measured.expect("it has no limit").fallback, None);
        });
    }
    let ids = Vec::from_iter(0..PROMPT_TOKENS);
    args.time("hashing", || &ids, |ids| Vec::from_iter(blocks::hash_tokens(settings.root, ids)));

    let limiter = Limiter::new(CONTRACT);
    args.time("quota, reserved and settled", shard::clock::now, |&now| contention::spend(&limiter, now));
    let pool = BusyPool::new(NOW);
    let mut shard = Shard::new(1);
    args.time("routing among 64 replicas, charged and released", nothing, |()| shard.route(&pool));

    args.time("response head", nothing, |()| {
        response::parse(RESPONSE_HEAD).expect("it is valid").expect("it is whole")
    });
    let mut ready = Vec::new();
    let mut out = Vec::new();
    let mut decoder = BodyDecoder::new(Framing::Chunked);
    let chunk = format!("{:x}\r\n{EVENT}\r\n", EVENT.len()).into_bytes();
    args.time("a token's chunk, decoded", || &chunk, |chunk| decoder.decode(chunk, |_| {}).expect("it is valid"));
    let mut events = None;
    let mut relayed = 0;
    args.time(
        "a token's chunk and event, relayed",
        || &chunk,
        |chunk| {
            // A stream's tally of text depends on its length, so each is as long as the usual answer.
            if relayed % 300 == 0 {
                events = None;
            }
            relayed += 1;
            let events =
                events.get_or_insert_with(|| EventStream::new(Dialect::Chat, limits.max_event, ShownUsage::None, 1, 1));
            decoder.decode(chunk, |bytes| events.handle_bytes(bytes, &mut ready)).expect("it is valid");
            out.clear();
            let end = reply::write_chunk_size(&mut out, ready.len(), false);
            out.append(&mut ready);
            out.extend_from_slice(end);
            assert_eq!(out.len(), chunk.len());
        },
    );
    Ok(())
}
