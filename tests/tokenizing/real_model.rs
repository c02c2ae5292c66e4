//! SmolLM2's tokenizer, which is downloaded on first use, against ids recorded from vLLM 0.33.

use serde::Deserialize;
use serde_json::value::RawValue;
use shard::api::route::Route;
use shard::prompt::{Form, Tokenizer};
use shard::wire::json::Object;

use crate::toy::{self, FIRST_MESSAGE};

fn load(chat_template: Option<&str>) -> Tokenizer {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let folder =
        runtime.block_on(expediter::fleet::hub::tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct")).unwrap();
    Tokenizer::load(&folder, chat_template).unwrap()
}

#[derive(Deserialize)]
struct Case {
    name: String,
    template: Option<String>,
    path: String,
    request: Box<RawValue>,
    prompt_token_ids: Vec<Vec<u32>>,
}

#[test]
fn every_recorded_request_gets_the_ids_that_vllm_gave_it() {
    let (plain, with_tools) = (load(None), load(Some(include_str!("tools-template.jinja"))));
    for line in include_str!("token-cases.jsonl").lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        let tokenizer = if case.template.as_deref() == Some("tools-template.jinja") { &with_tools } else { &plain };
        let body = Object::parse(case.request.get()).unwrap();
        let form = if case.path == "/v1/completions" { Form::Completion } else { Form::Chat };
        if form == Form::Chat {
            assert_eq!(tokenizer.encode_chat(&body).as_ref(), case.prompt_token_ids.first(), "{}", case.name);
        }
        let expected = toy::exactly(&case.prompt_token_ids);
        assert_eq!(crate::toy::measure(tokenizer, form, &body), expected, "{}", case.name);
    }
}

#[test]
fn responses_and_messages_get_the_counts_that_vllm_gave_them() {
    let tokenizer = load(Some(include_str!("tools-template.jinja")));
    for line in include_str!("converted-cases.jsonl").lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        let form = case["path"].as_str().and_then(Route::at).and_then(|route| route.form).unwrap();
        let measured = toy::measured(&tokenizer, form, case["request"].clone());
        let counted = (Some(measured.prompts[0].tokens.into()), measured.fallback);
        assert_eq!(counted, (case["prompt_tokens"].as_u64(), None), "{}", case["name"]);
    }
}

#[test]
fn the_cache_changes_no_id() {
    let words =
        "<|im_start|>,<|im_end|>,<|im_, ,  ,\n,\n\n,12,'s,\u{4},今日は,🦀,The quick brown fox, jumps over the dog";
    toy::assert_the_cache_changes_no_id(&load(Some(FIRST_MESSAGE)), &words.split(',').collect::<Vec<_>>());
}
